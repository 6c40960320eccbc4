"""Constructed records, damaged input, and the command line."""

import json
import tracemalloc
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import jitunwind as ju
from jitunwind._cli import console, main
from jitunwind.debug import Location, dxil
from jitunwind.debug._dxil import bitstream
from tests.support import cli
from tests.support.bitcode import (
    LOCATION,
    METADATA,
    MODULE,
    RETURN,
    SAME_LOCATION,
    bitcode,
    block,
    container,
    every_kind,
    fixed,
    module,
    raw,
    record,
    string,
    vbr,
)

SAMPLES = Path(__file__).parents[1] / "samples"
FILE = [string("a.hlsl"), record(16, 0, 1, 0)]  # referred to as 2
RET = record(RETURN)

# A record's code and length, and the positions in it of LLVM's operands. 0 is a null operand.
OPERANDS = {
    "DISubrange": (13, 3, []),
    "DIEnumerator": (14, 3, [2]),
    "DIBasicType": (15, 6, [0, 0, 2]),
    "DIFile": (16, 3, [1, 2]),
    "DIDerivedType": (17, 12, [3, 5, 2, 6, 11]),
    "DICompositeType": (18, 16, [3, 5, 2, 6, 11, 13, 14, 15]),
    "DISubroutineType": (19, 3, [0, 0, 0, 0, 2, 0, 0, 0]),
    "DICompileUnit": (20, 15, [2, 3, 5, 7, 9, 10, 11, 12, 13]),
    "DISubprogram": (21, 19, [4, 1, 2, 2, 3, 6, 10, 15, 16, 17, 18]),
    "DILexicalBlock": (22, 5, [2, 1]),
    "DILexicalBlockFile": (23, 4, [2, 1]),
    "DINamespace": (24, 5, [2, 1, 3]),
    "DITemplateTypeParameter": (25, 3, [1, 2]),
    "DITemplateValueParameter": (26, 5, [2, 3, 4]),
    "DIGlobalVariable": (27, 11, [1, 2, 4, 6, 2, 3, 9, 10]),
    "DILocalVariable": (28, 9, [2, 3, 4, 6]),
    "DIObjCProperty": (30, 8, [1, 2, 4, 5, 7]),
    "DIImportedEntity": (31, 6, [2, 3, 5]),
    "DIModule": (32, 6, [1, 2, 3, 4, 5]),
}
SCOPES = {"DISubprogram": "1", "DILexicalBlock": "1", "DILexicalBlockFile": "1"}
SCOPES |= {"DILocalVariable": "2"}


def node(code, *numbers):
    """One node, in which the reference n leads to the string "n"."""
    strings = [string(str(n)) for n in range(1, 20)]
    return dxil.read(module([*strings, record(code, *numbers)])).nodes[0]


@pytest.mark.parametrize("kind", OPERANDS)
def test_operands_scope_and_length_of_each_kind(kind):
    code, length, positions = OPERANDS[kind]
    found = node(code, *range(length))
    assert (found.kind, found.distinct, found.scope) == (kind, False, SCOPES.get(kind))
    assert found.operands == tuple(str(at) if at else None for at in positions)
    assert node(code, 1, *range(1, length)).distinct
    for wrong in (length - 1 - (kind == "DICompileUnit"), length + 1 + (code == 28)):
        with pytest.raises(ju.UnwindError, match=f"a {kind} record has {wrong} operands"):
            node(code, *[0] * wrong)


@pytest.mark.parametrize(
    ("numbers", "fields"),
    [
        ((12, 0, 0xFFFF, 0, 1, 2, 0), {"tag": 0xFFFF, "header": "1", "operands": ("2", None)}),
        ((30, 0, 1, 2, 3, 4, 5, 6, 7), {"name": "1", "file": "2", "line": 3, "getter": "4"}),
        ((30, 0, 1, 2, 3, 4, 5, 6, 7), {"setter": "5", "attributes": 6, "type": "7"}),
        ((32, 0, 1, 2, 3, 4, 5), {"scope": "1", "name": "2", "configMacros": "3"}),
        ((32, 0, 1, 2, 3, 4, 5), {"includePath": "4", "isysroot": "5"}),
        ((13, 0, 2**64 - 1, 5), {"count": -1, "lowerBound": -3}),
        ((14, 0, 2**64 - 1, 0), {"value": -(2**63)}),
        ((15, 0, 2**32 + 36, 0, 2**40, 2**41, 2**32), {"tag": 36, "size": 2**40, "encoding": 0}),
        ((7, 0, 2**32 + 1, 65535, 0, 0), {"line": 1, "column": 65535, "scope": "1"}),
        ((7, 0, 1, 65536, 0, 0), {"column": 0}),
        ((7, 0, 1, 2**32 + 7, 0, 0), {"column": 7}),
        ((22, 0, 0, 0, 1, 65536), {"column": 65536}),
        ((20, *range(14)), {"imports": "13", "dwoId": 0}),
        ((20, *range(14), 2**63), {"dwoId": 2**63}),
        ((28, *range(9), 999), {"arg": 7, "flags": 8}),
        ((29, 0, 2**63, 0), {"elements": (2**63, 0)}),
    ],
)
def test_fields(numbers, fields):
    assert fields.items() <= node(*numbers).fields.items()


def test_operands_of_varying_number():
    assert node(7, 0, 1, 1, 4, 0).operands == ("5",)
    assert node(7, 0, 1, 1, 4, 4).operands == ("5", "4")
    assert node(12, 0, 1, 0, 1, 0, 3).operands == ("1", None, "3")


def test_each_function_has_metadata_of_its_own():
    def body(line):
        call = block(METADATA, record(7, 1, line, 0, 1, 0))
        return [call, RET, record(LOCATION, 9, 65536, 2, 3), RET, RET, record(SAME_LOCATION)]

    info = dxil.read(module(FILE, f=body(1), g=body(2)))
    file = info.nodes[0]
    assert [each.id for each in info.nodes] == [1, 2, 3]
    for name, line in [("f", 1), ("g", 2)]:
        place = Location("a.hlsl", 9, 0, file, Location("a.hlsl", line, 0, file))
        assert info.locations[name] == (place, None, place)


def inlined(depth):
    calls = [record(7, 1, 1, 1, 1, n + 2 if n else 0) for n in range(depth)]
    return module([*FILE, *calls], f=[RET, record(LOCATION, 1, 1, 2, depth + 2)])


def test_the_deepest_inlining_can_be_printed():
    assert repr(dxil.read(inlined(128))).count("Location(file=") == 129


def nested(depth):
    return block(99, nested(depth - 1)) if depth else record(1)


LITERAL = "1" + vbr(1, 8)
REFUSED = {
    "is empty": b"",
    "not str": "shader.dxil",
    "unlike a DXIL container": b"MZ\0\0",
    "no DXIL program.*-Zi": container(every_kind(), b"SHEX"),
    "no debug info.*-Zi": (SAMPLES / "shader-without-debug-info.dxil").read_bytes(),
    "not LLVM bitcode": container(b"text"),
    "later than": bitcode(block(13), block(MODULE)),
    "2 modules": bitcode(block(MODULE), block(MODULE)),
    "1 functions, but has 0 bodies": bitcode(block(MODULE, record(8, 0, 0, 0))),
    "more than 16 deep": bitcode(nested(17)),
    "more than 64 bits": module([record(29, 0, 2**64)]),
    "abbreviation 4 is not defined": module([raw(4, "")]),
    "over 256 abbreviations": module([raw(2, vbr(1, 5) + LITERAL)] * 257),
    "misplaced array": module([raw(2, vbr(2, 5) + LITERAL + "0" + fixed(3, 3))]),
    "more numbers than": module([raw(2, vbr(99, 5) + LITERAL * 99), *[raw(4, "")] * 99]),
    "not a byte": module([record(1, 256)]),
    "metadata record 33": module([record(33, 0)]),
    "metadata 4, but there are only 1": module([record(16, 0, 5, 0)]),
    "unknown tag 65536": module([record(12, 0, 65536, 0, 0)]),
    "unknown version 1": module([record(12, 0, 1, 1, 0)]),
    "needs at least 4": module([record(12, 0, 1, 0)]),
    "needs at least 1": module([record(29)]),
    "needs 5": module([record(7, 0, 1, 1, 0)]),
    "function record 55": module(FILE, f=[record(55)]),
    "before the first instruction": module(FILE, f=[record(LOCATION, 1, 1, 2, 0)]),
    "repeated before": module(FILE, f=[RET, record(SAME_LOCATION)]),
    "lacks operand 3": module(FILE, f=[RET, record(LOCATION, 1, 1, 2)]),
    "is not a node": module(FILE, f=[RET, record(LOCATION, 1, 1, 1, 0)]),
    "no DILocation": module(FILE, f=[RET, record(LOCATION, 1, 1, 2, 2)]),
    "in a cycle": module([record(7, 1, 1, 1, 0, 1)], f=[RET, record(LOCATION, 1, 1, 1, 1)]),
    "over 128 deep": inlined(129),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(ju.UnwindError, match=message):
        dxil.read(REFUSED[message])


def test_the_limit_on_records(monkeypatch):
    monkeypatch.setattr(bitstream, "MAX_ENTRIES", 10)
    with pytest.raises(ju.UnwindError, match="over 10 blocks and records"):
        dxil.read(every_kind())


@pytest.mark.parametrize("whole", [every_kind(), container(every_kind())], ids=["bare", "wrapped"])
def test_every_truncation_is_refused(whole):
    assert len({each.kind for each in dxil.read(whole).nodes}) == 22
    for size in range(len(whole)):
        with pytest.raises(ju.UnwindError):
            dxil.read(whole[:size])


def test_dump_of_the_sample():
    text = cli.jitunwind("dump", SAMPLES / "shader.dxil").output
    assert 'DIEnumerator(value: -1, name: "A")' in text
    assert "4  s.hlsl:4:60 in !28, inlined at s.hlsl:7:13 in !17\n" in text
    found = json.loads(cli.jitunwind("dump", SAMPLES / "shader.dxil", "--json").output)
    nodes = {each["id"]: each["fields"] for each in found["nodes"]}
    place = found["functions"][0]["locations"][4]
    assert (place["line"], place["column"], place["inlined_at"]["line"]) == (4, 60, 7)
    assert nodes[place["scope"]["node"]]["name"] == "mulk<float, 3>"


def test_cycles_and_terminal_escapes(tmp_path):
    name = "\x1b[2J\x9b\n"
    cycles = [record(22, 0, 3, 2, 1, 1), record(19, 0, 0, 5), record(5, 5, 4)]
    data = module([string(name), FILE[1], *cycles], **{name: [RET, record(LOCATION, 1, 1, 3, 0)]})
    _, scope, _ = dxil.read(data).nodes
    assert scope.scope == scope
    assert repr({scope}) == "{<DILexicalBlock !2>}"
    (tmp_path / "input").write_bytes(data)
    text = cli.jitunwind("dump", tmp_path / "input").output
    assert "!4 = distinct {!4, !3}\n" in text
    assert text.replace("\n", "").isprintable()
    found = json.loads(cli.jitunwind("dump", tmp_path / "input", "--json").output)
    assert found["functions"][0]["name"] == name


@pytest.mark.parametrize(
    ("command", "file", "options", "message"),
    [
        ("verify", "shader.dxil", [], "it is a shader container"),
        ("dump", "shader.dxil", ["--name", "main"], "do not apply to DXIL"),
        ("dump", "shader-without-debug-info.dxil", [], "dxc -Zi -Qembed_debug"),
    ],
)
def test_the_command_line_refuses(command, file, options, message):
    result = cli.jitunwind(command, SAMPLES / file, *options)
    assert (result.status, result.output) == (2, "")
    assert message in result.errors


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_dump_does_not_hold_its_listing_in_memory(tmp_path, monkeypatch, options):
    """A few bits repeat a location, with its file's name and its whole chain of inlined calls."""
    calls = [record(7, 0, 1, 1, 1, inlined_at) for inlined_at in (0, *range(3, 12))]
    body = [RET, record(LOCATION, 1, 1, 2, 12), *[RET, record(SAME_LOCATION)] * 200]
    (tmp_path / "in").write_bytes(module([string("f" * 4000), FILE[1], *calls], main=body))
    monkeypatch.setattr(console, "_CHUNK", 1 << 16)  # each read reserves this much
    cli.jitunwind("dump", SAMPLES / "shader.dxil")  # so that no import is measured
    with (tmp_path / "out").open("w") as output, redirect_stdout(output):
        tracemalloc.start()
        try:
            assert main(["dump", str(tmp_path / "in"), *options]) == 0
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 1 << 21 < 1 << 23 < (tmp_path / "out").stat().st_size
