"""PDB files: one from dxc, and constructed ones that llvm-pdbutil reads too."""

import json
import re
import struct
import textwrap
import tracemalloc
from pathlib import Path

import pytest

import jitunwind as ju
from jitunwind.debug import dxil, roslyn
from jitunwind.debug._pdb import Pdb
from tests.support import bitcode, cli, llvm, pdb

SAMPLES = Path(__file__).parents[1] / "samples"
SHADER_PDB = (SAMPLES / "pdb" / "sep.pdb").read_bytes()
BLOB = (SAMPLES / "custom-debug-info.bin").read_bytes()
DOTNET_PDB = pdb.of_blob(BLOB)
BLOB_TEXT = """\
  state machine name (kind 4): ab
  using groups (kind 0): 2, 1
  dynamic locals (kind 5):
    d in slot 3, flags 01
  tuple names (kind 8):
    t in slot 1, no scope, elements (x, _)
"""


@pytest.fixture
def dump(tmp_path):
    def run(data, *options):
        (tmp_path / "input").write_bytes(data)
        return cli.jitunwind("dump", tmp_path / "input", *options)

    return run


def pdbutil(*arguments):
    return llvm.run("llvm-pdbutil-22", *arguments, source=b"").decode()


@pytest.mark.parametrize("data", [SHADER_PDB, DOTNET_PDB], ids=["dxc", "constructed"])
def test_streams_equal_those_of_llvm_pdbutil(data, tmp_path):
    (tmp_path / "in").write_bytes(data)
    for index in (1, 3, 5):
        pdbutil("export", f"--stream={index}", f"--out={tmp_path / 'out'}", tmp_path / "in")
        assert Pdb(data).take_stream(index) == (tmp_path / "out").read_bytes()


def test_llvm_pdbutil_finds_the_constructed_symbols(tmp_path):
    (tmp_path / "in").write_bytes(DOTNET_PDB)
    found = re.findall(
        r"Mod \d+ \| `(.*)`|\| S_(\w+)", pdbutil("dump", "--symbols", tmp_path / "in")
    )
    assert " ".join(map("".join, found)) == (
        "App.Program GMANPROC OEM OEM OEM END GMANPROC END App.Shape LMANPROC OEM END"
    )


def test_a_block_map_of_several_blocks():
    large = bytes(range(251)) * 34_000
    assert Pdb(pdb.container([large])).take_stream(0) == large


def test_the_pdb_of_a_shader(dump):
    info = dxil.read(SHADER_PDB)
    assert {"main", "inc"} <= {it.fields["name"] for it in info.nodes if it.kind == "DISubprogram"}
    source = (SAMPLES / "pdb" / "own.hlsl").read_text().splitlines()
    sine = info.stripped_locations["main"][7]
    assert source[sine.line - 1][sine.column - 1 :].startswith("sin(")
    text = dump(SHADER_PDB).output
    assert "     -      5  own.hlsl:11:9 in" in text
    assert "     7     11  own.hlsl:14:12 in" in text
    (main,) = json.loads(dump(SHADER_PDB, "--json").output)["functions"]
    assert main["debug_calls"] == [2, 3, 4, 5]
    assert main["stripped_locations"] == main["locations"][:2] + main["locations"][6:]


@pytest.mark.parametrize("block_size", [512, 4096])
def test_methods(block_size):
    run, constructor, size = roslyn.read_pdb(bytearray(pdb.of_blob(BLOB, block_size)))
    assert run == roslyn.Method(0x06000001, "App.Program", "Run", BLOB)
    assert run.custom_debug_info == roslyn.CustomDebugInfo.decode(BLOB)
    assert (constructor.blob, constructor.custom_debug_info.records) == (None, ())
    assert (size.module, size.name) == ("App.Shape", "Größe")
    assert size.custom_debug_info.records[0].value == run.token


def test_dump_of_a_blob(dump):
    assert dump(BLOB) == (0, f"Roslyn custom debug info, 4 records\n{BLOB_TEXT}", "")
    assert dump(b"\4\0\0\0").output == "Roslyn custom debug info, 0 records\n"
    _, groups, dynamic, _ = json.loads(dump(BLOB, "--json").output)["records"]
    assert (groups["kind"], groups["name"], groups["value"]) == (0, "using groups", [2, 1])
    assert dynamic["locals"] == [{"name": "d", "slot": 3, "flags": [False, True]}]
    others = [(3, pdb.words(2, 0, 0, 1, 15)), (6, b"\1\xff"), (77, b"")]
    blob = roslyn.CustomDebugInfo([roslyn.RawRecord(*each) for each in others]).encode()
    assert dump(blob).output.splitlines()[1:] == [
        "  hoisted local scopes (kind 3): no scope, IL 0x1..0x10",
        "  edit-and-continue local slots (kind 6): 01 ff",
        "  unknown (kind 77): empty",
    ]


def test_dump_of_methods(dump):
    assert dump(DOTNET_PDB).output == (
        "Windows PDB, 3 methods\n\n"
        f"module App.Program\n  method 0x06000001 Run\n{textwrap.indent(BLOB_TEXT, '  ')}"
        "  method 0x06000002 .ctor\n\n"
        "module App.Shape\n  method 0x06000003 Größe\n    forward to method (kind 1): 0x06000001\n"
    )


def test_a_damaged_blob_does_not_hide_the_other_methods(dump):
    data = pdb.of_blob(BLOB[:40])
    status, text, _ = dump(data)
    assert (status, text.splitlines()[0]) == (1, "Windows PDB, 3 methods, 1 bad")
    (run, _), (size,) = (it["methods"] for it in json.loads(dump(data, "--json").output)["modules"])
    assert run["problem"].startswith("record 2: it is cut short")
    assert (size["token"], size["records"][0]["value"]) == (0x06000003, 0x06000001)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_long_module_name_is_not_repeated(dump, options):
    data = pdb.of_modules({"C" * 10_000: pdb.symbols(*[(1, "f")] * 100)})
    assert 10_000 < len(dump(data, *options).output) < 20_000


def with_word(offset, value):
    return SHADER_PDB[:offset] + pdb.words(value) + SHADER_PDB[offset + 4 :]


def with_symbols(stream):
    return pdb.of_modules({"C": stream})


def with_modules(*modules):
    return pdb.container([b"", b"", b"", pdb.dbi(*modules), pdb.symbols((1, "f"))])


# In dxc's PDB, the block map is at 0x600 and the directory at 0x800.
REFUSED = {
    "portable PDB": b"BSJB\1\0\1\0",
    "not a Windows PDB": b"Microsoft C/C++ program database 2.00\r\n\x1aJG\0\0",
    "0 is not a valid block size": with_word(32, 0),
    "its header calls for 2199023255040": with_word(40, 0xFFFFFFFF),
    "its header calls for 4294967295": with_word(44, 0xFFFFFFFF),
    "the block map uses block 0 a second time": with_word(52, 0),
    "the directory uses block 3 a second time": with_word(0x600, 3),
    "counts 4294967295 streams": with_word(0x800, 0xFFFFFFFF),
    "PDB directory: it is cut short": with_word(0x818, 0xFFFFFFFE),
    "stream 5 uses block 6 a second time": with_word(0x824, 6),
    "7168 bytes, but stream 5 calls for 51200": with_word(0x824, 99),
    "no debug module.*-Zs": pdb.container([b""] * 5 + [bitcode.container(b"", b"SRCI")]),
    "no .NET method and no shader": with_modules(("native.obj", 0xFFFF, 0)),
    "has no .NET method": with_symbols(pdb.symbols()),
    "no stream 9": with_modules(("C", 9, 4)),
    "stream 4 uses block 4 a second time": with_modules(("C", 4, 4), ("D", 4, 4)),
    "symbols of 'C': it is cut short": with_modules(("C", 4, 0xFFFFFFFF)),
    "a symbol has a size of 0": with_symbols(pdb.words(4, 0)),
    "a method ends at 0x4": with_symbols(
        pdb.words(4) + pdb.symbol(pdb.S_GMANPROC, struct.pack("<4xI32x", 4))
    ),
    "inside another": with_symbols(pdb.symbols((1, "f", pdb.symbol(pdb.S_GMANPROC)))),
    "custom debug info twice": with_symbols(pdb.symbols((1, "f", pdb.attribute(BLOB) * 2))),
    'read its PDB, "sep.pdb"': (SAMPLES / "pdb" / "sep.dxil").read_bytes(),
    "record 2: it is cut short": BLOB[:50],
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, dump):
    status, output, errors = dump(REFUSED[message])
    assert (status, output) == (2, "")
    assert re.search(message, errors)


@pytest.mark.parametrize("read", [dxil.read, roslyn.read_pdb])
def test_false_sizes_and_loops_reserve_no_memory(read):
    tracemalloc.start()
    try:
        for data in filter(lambda data: data.startswith(pdb.MAGIC), REFUSED.values()):
            with pytest.raises(ju.UnwindError):
                read(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("read", "data"),
    [(dxil.read, SHADER_PDB), (roslyn.read_pdb, DOTNET_PDB)],
    ids=["dxc", "constructed"],
)
def test_every_truncation_is_refused(read, data):
    for size in range(16, len(data)):
        with pytest.raises(ju.UnwindError, match="cut short"):
            read(data[:size])


@pytest.mark.parametrize(
    ("read", "data", "message"),
    [
        (dxil.read, DOTNET_PDB, "`roslyn.read_pdb` takes"),
        (dxil.read, b"BSJB", "portable PDB"),
        (roslyn.read_pdb, SHADER_PDB, "`dxil.read` takes"),
        (roslyn.read_pdb, BLOB, "not a Windows PDB"),
        (roslyn.read_pdb, "app.pdb", "bytes of a PDB, not str"),
    ],
    ids=range(5),
)
def test_the_wrong_file_for_a_reader_is_named(read, data, message):
    with pytest.raises(ju.UnwindError, match=message):
        read(data)


@pytest.mark.parametrize("option", ["--name=main", "--address=0", "--at=0", "--gc"])
def test_options_for_code_are_refused_by_name(dump, option):
    for data in (SHADER_PDB, DOTNET_PDB, BLOB):
        status, output, errors = dump(data, option)
        assert (status, output) == (2, "")
        assert re.search(f"{option.partition('=')[0]}.* do not apply", errors)


def test_verify_points_to_dump():
    status, _, errors = cli.jitunwind("verify", SAMPLES / "pdb" / "sep.pdb")
    assert status == 2
    assert "it is a PDB file (`dump` shows" in errors
