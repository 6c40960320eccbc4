"""`dump` and `verify` on what real compilers, assemblers and linkers write."""

import json
from pathlib import Path

import pytest

from jitunwind._binaries.detect import read_binary
from tests.support import binaries, cli, judges, llvm, readobj
from tests.support.effort import THOROUGH

pytestmark = pytest.mark.judge

TESTS = Path(__file__).parents[1]
FRAMES = (TESTS / "sources" / "frames.c").read_text()


def dump(path, *options):
    result = cli.jitunwind("dump", path, "--json", *options)
    assert (result.status, result.errors) == (0, "")
    return json.loads(result.output)


def verify(path):
    result = cli.jitunwind("verify", path, "--json")
    report = json.loads(result.output)
    assert (result.status, result.errors) == (1 if report["wrong"] else 0, "")
    return report


def compiled(path, triple, source, *options):
    arguments = [f"--target={triple}", "-funwind-tables", *options, "-c", "-x", "c", "-"]
    llvm.run("clang-22", *arguments, "-o", path, source=source.encode())
    return path


def assembled(path, arch, source):
    path.write_bytes(llvm.object_file(arch, source))
    return path


def linked(path, *inputs):
    options = ["/dll", "/noentry", "/force:unresolved", "/opt:noref", f"/out:{path}"]
    llvm.run("lld-link-22", *options, *inputs, source=b"")
    return path


def check_against_readobj(path):
    """The number of entries, all of which agree."""
    found = dump(path)
    expected = readobj.entries(path, found["arch"], found["image_base"])
    for ours, theirs in zip(found["entries"], expected, strict=True):
        assert readobj.from_dump(ours, found["arch"]) == theirs
    return len(expected)


@pytest.mark.parametrize("producer", binaries.PRODUCERS if THOROUGH else ["msvc", "clang"])
def test_dump_agrees_with_readobj_on_a_real_binary(producer):
    assert check_against_readobj(judges.cached(f"{producer}.dll")) > 4000


@pytest.mark.parametrize("level", ["-O0", "-O2", "-Oz"])
def test_dump_agrees_with_readobj_on_a_thumb_dll(tmp_path, level):
    code = compiled(tmp_path / "frames.obj", llvm.TRIPLES["arm"], FRAMES, level)
    assert check_against_readobj(linked(tmp_path / "frames.dll", code)) >= 10


def test_dump_agrees_with_readobj_on_thumb_conditions_and_fragments(tmp_path):
    source = """
        .syntax unified; .thumb
        .seh_proc f
        f: push {r4, lr}; .seh_save_regs {r4, lr}; .seh_endprologue
        it ne; .seh_startepilogue_cond ne; popne {r4, pc}; .seh_save_regs {r4, lr}; .seh_endepilogue
        b g; .seh_endproc
        .seh_proc g
        g: .seh_save_regs {r4, lr}; .seh_endprologue_fragment
        .seh_startepilogue; pop {r4, pc}; .seh_save_regs {r4, lr}; .seh_endepilogue; .seh_endproc
    """
    path = linked(tmp_path / "f.dll", assembled(tmp_path / "f.obj", "arm", source))
    assert check_against_readobj(path) == 2


def without_addresses(entry):
    """What linking leaves alone. A branch's text and a handler's address change."""
    sequences = [entry["prolog"], *(epilog["codes"] for epilog in entry["epilogs"])]
    codes = [[(code["offset"], code["code"]) for code in codes] for codes in sequences]
    return entry["end"] - entry["start"], entry["packed"], codes, entry["handler"] is None


@pytest.mark.parametrize("arch", llvm.TRIPLES)
@pytest.mark.parametrize("sections", ["-fno-function-sections", "-ffunction-sections"])
def test_an_object_reads_like_the_image_that_is_linked_from_it(tmp_path, arch, sections):
    code = compiled(tmp_path / "frames.obj", llvm.TRIPLES[arch], FRAMES, "-O2", sections)
    image = linked(tmp_path / "frames.dll", code, "/debug:symtab")
    before, after = (
        {entry["name"]: without_addresses(entry) for entry in dump(path)["entries"]}
        for path in (code, image)
    )
    assert before == after
    assert {"fib", "local", "jump_table"} <= before.keys()
    report = verify(code)
    assert report["wrong"] == []
    assert report["proved"] + len(report["unknown"]) == len(before)


def test_a_handler_is_named(tmp_path):
    code = compiled(tmp_path / "frames.obj", llvm.TRIPLES["arm64"], FRAMES, "-O2")
    (entry,) = dump(code, "--name", "guarded")["entries"]
    assert entry["handler"] == {"address": 0, "name": "__C_specific_handler"}


def arm64_function(name, body=""):
    return f"""
        .seh_proc {name}
        {name}: sub sp, sp, #16
        .seh_stackalloc 16
        .seh_endprologue
        {body}
        brk #1
        .seh_endproc
    """


def test_an_entry_past_1_mib_is_relocated_against_a_label(tmp_path):
    source = arm64_function("near") + ".space 0x100000\n" + arm64_function("far")
    path = assembled(tmp_path / "far.obj", "arm64", source)
    assert "$L.text" in llvm.run("llvm-readobj-22", "-r", path, source=b"").decode()
    starts = {entry["name"]: entry["start"] for entry in dump(path)["entries"]}
    assert starts == {"near": 0, "far": 0x100008}


def test_a_bigobj():
    filler = "".join(f'.section .rdata${n},"dr"\n' for n in range(66000))
    data = llvm.object_file("arm64", filler + '.section .text$last,"xr"' + arm64_function("f"))
    assert data.startswith(b"\0\0\xff\xff")
    (entry,) = read_binary(data).entries
    assert (entry.names, entry.place, entry.problem) == (["f"], (".text$last", 66004, 0), None)


def test_more_relocations_than_a_header_can_count():
    binary = read_binary(llvm.object_file("arm64", ".rept 66000\nbl elsewhere\n.endr"))
    assert binary.program.relocated == dict.fromkeys(range(0, 4 * 66000, 4))


def test_arm64_relocations():
    source = """
        b there; bl elsewhere; b.eq there; cbz x0, there; tbz x0, #1, there
        adrp x0, table+0x1234; add x0, x0, :lo12:table+0x1234; adrp x0, elsewhere; adr x0, table-8
        .section .text$other,"xr"; nop; there: nop
        .section .rdata,"dr"; .word 0; table: .word 0
    """
    binary = read_binary(llvm.object_file("arm64", source.replace(";", "\n")))
    at = {name: address for address, names in binary.names.items() for name in names}
    assert binary.program.read(at["there"], 8) == bytes.fromhex("1f2003d5")
    assert binary.program.relocated == {
        **dict.fromkeys([0, 8, 12, 16], at["there"]),
        **dict.fromkeys([4, 28]),
        20: at["table"] + 0x1000,
        32: at["table"] - 8,
    }


def test_thumb_relocations():
    source = """
        .syntax unified; .thumb
        b.w there; bl there; bne.w there; bl elsewhere
        .section .text$other,"xr"; nop; there: nop
    """
    binary = read_binary(llvm.object_file("arm", source))
    (there,) = (address for address, names in binary.names.items() if "there" in names)
    assert binary.program.relocated == {0: there, 4: there, 8: there, 12: None}


CALLER = "int {0}(int (*call)(int)) {{ return call(1) + call(2); }}"
LEAF = "int {0}(int n) {{ volatile int a[8]; a[n] = n; return a[1]; }}"
LOAD_CONFIG = """
    .section .rdata,"dr"
    .globl _load_config_used
    .p2align 3
    _load_config_used: .word 0x140
    .space 0xc4
    .xword {0}
    .space 0x70
"""
HYBRID_METADATA = """
    .data
    .globl __chpe_metadata, __os_arm64x_dispatch_ret
    .p2align 3
    __os_arm64x_dispatch_ret: .xword 0
    __chpe_metadata: .word 1
    .rva __hybrid_code_map
    .word __hybrid_code_map_count
    .space 52
    .rva __arm64x_extra_rfe_table
    .word __arm64x_extra_rfe_table_size
    .space 24
"""


@pytest.mark.parametrize("machine", ["ARM64EC", "ARM64X"])
def test_a_hybrid_image_has_all_its_arm64_entries_and_no_x64_one(tmp_path, machine):
    def config(name, triple, source):
        options = [f"-triple={triple}-windows", "-filetype=obj", "-o", tmp_path / name]
        llvm.run("llvm-mc-22", *options, source=source.encode())
        return tmp_path / name

    inputs = [
        compiled(tmp_path / "ec.obj", "arm64ec-windows-msvc", LEAF.format("emulated"), "-O1"),
        compiled(tmp_path / "x64.obj", "x86_64-windows-msvc", CALLER.format("foreign"), "-O1"),
        config("hybrid.obj", "arm64ec", LOAD_CONFIG.format("__chpe_metadata") + HYBRID_METADATA),
    ]
    expected = {"#emulated", "$ientry_thunk$cdecl$i8$i8"}
    assert {entry["name"] for entry in dump(inputs[0])["entries"]} == expected
    if machine == "ARM64X":
        inputs.append(compiled(tmp_path / "a.obj", llvm.TRIPLES["arm64"], CALLER.format("native")))
        inputs.append(config("plain.obj", "aarch64", LOAD_CONFIG.format(0)))
        expected.add("native")
    path = linked(tmp_path / "hybrid.dll", f"/machine:{machine}", "/debug:symtab", *inputs)
    found = dump(path)
    assert found["machine"] == machine
    assert sorted(entry["name"] for entry in found["entries"]) == sorted(expected)
    assert verify(path)["wrong"] == []


# Every case that llvm-mc does not abort on.
LLVM_GETS_WRONG = [
    "arm-folded-with-vfp",
    "arm-pop-lr-then-bx",
    "arm64-locals-4096",
    "arm64-reversed-pair",
    "arm64-save-next-across-banks",
    "arm64-unbalanced-epilog",
]
LLVM_GETS_RIGHT = [
    "arm-cut-inside-prolog",
    "arm-huge-allocation",
    "arm-vpush",
    "arm64-call-at-end",
    "arm64-exactly-the-limit",
    "arm64-homed-arguments",
    "arm64-locals-512",
    "arm64-nops-in-prolog",
    "arm64-operand-equals-end",
    "arm64-over-1-mib",
    "arm64-r19r20-256",
    "arm64-sve",
]


def case(tmp_path, name, *, without=""):
    source = (TESTS / "cases" / f"{name}.s").read_text().replace(without, "")
    return assembled(tmp_path / f"{name}.obj", name.split("-")[0], source)


@pytest.mark.parametrize("name", LLVM_GETS_WRONG)
def test_what_llvm_mc_gets_wrong_is_reported(tmp_path, name):
    report = verify(case(tmp_path, name))
    assert (report["proved"], report["unknown"]) == (0, [])
    assert [(entry["start"], entry["name"]) for entry in report["wrong"]] == [(0, "f")]


@pytest.mark.parametrize("name", LLVM_GETS_RIGHT)
def test_what_llvm_mc_gets_right_is_proved(tmp_path, name):
    entries = 2 if name == "arm64-over-1-mib" else 1
    assert verify(case(tmp_path, name)) == {
        "proved": entries,
        "wrong": [],
        "unknown": [],
        "missing": [],
    }


def test_a_call_as_the_last_instruction_is_reported(tmp_path):
    (doubt,) = verify(case(tmp_path, "arm64-call-at-end", without="brk #1"))["unknown"]
    assert (doubt["offset"], doubt["findings"][0]["instruction"]) == (8, "blr x1")
