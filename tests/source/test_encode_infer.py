"""`jitunwind encode` without directives: plain source, machine code, and --annotate."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jitunwind import Block
from tests.support import cli, llvm
from tests.support.cli import COMMAND
from tests.support.inputs import C_SOURCE, EXAMPLES, PROLOGS, ROOT

CASES = Path(__file__).parents[1] / "cases"
PUSH, POP = "stp x29, x30, [sp, #-16]!", "ldp x29, x30, [sp], #16"
FRAMED = f"{PUSH}; mov x29, sp; blr x0; {POP}; ret"
FRAMED_CODE = bytes.fromhex("fd7bbfa9 fd030091 00003fd6 fd7bc1a8 c0035fd6")
FRAMED_WORD = 1 | 5 << 2 | 3 << 21 | 1 << 23  # packed: 5 instructions, CR=3, 16 bytes of frame
COOKIE = f"f: {PUSH}\nbl push_cookie\nblr x0\nbl pop_cookie\n{POP}\nret\n"
COOKIE_FLAGS = ("--helper", "push_cookie=-16", "--helper", "pop_cookie=16")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="input.s"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def stripped(source, keep="handler(?!data)"):
    return re.sub(rf"\.seh_(?!{keep})[^\n;]*", "", source)


def annotated(path, arch, *options):
    result = cli.jitunwind("encode", path, "--arch", arch, "--annotate", *options)
    assert (result.status, result.errors) == (0, "")
    return result.output


def essence(functions):
    return [(each["name"], each["code"], each["blocks"]) for each in functions]


@pytest.mark.parametrize("arch", EXAMPLES)
@pytest.mark.parametrize("keep", ["nothing", "proc|endproc"])
def test_the_examples_need_no_directives(saved, arch, keep):
    (described,) = cli.encode(EXAMPLES[arch], arch)
    (inferred,) = cli.encode(saved(stripped(EXAMPLES[arch].read_text(), keep)), arch)
    assert "inferred" not in described
    assert (inferred["inferred"], inferred["code"]) == (True, described["code"])
    assert inferred["blocks"] == described["blocks"]


@pytest.mark.parametrize(
    ("arch", "source", "expected"),
    [
        ("arm64", "f: nop; loop: cbnz x0, loop; ret; g: ret", {"f": (0, 12), "g": (12, 4)}),
        ("arm64", "f: b test; loop: nop; test: cbnz x0, loop; ret", {"f": (0, 16)}),
        ("arm64", "f: b g; g: ret; .globl g", {"f": (0, 4), "g": (4, 4)}),
        ("arm64", f"f: {PUSH}; bl g; {POP}; b g; g: ret", {"f": (0, 16), "g": (16, 4)}),
        ("arm64", "f: ret; f_end: .p2align 4; g: ret; g_end:", {"f": (0, 4), "g": (16, 4)}),
        ("arm64", "f: ret; .Lend: end: .globl g; g: also: ret", {"f": (0, 4), "g": (4, 4)}),
        ("arm64", "f: ldr x0, =0x123456789; ret", {"f": (0, 8)}),
        ("arm64", "f: ldr w0, n; ret; .globl n; n: .word 7; .space 64", {"f": (0, 8)}),
        ("arm64", "f: b on; n: .word 7; on: ret", {"f": (0, 12)}),
        ("arm64", "f: nop; .word 0xd65f03c0; .word 7", {"f": (0, 8)}),
        ("arm64", "f: ret; .rept 100000; .word 0; .endr", {"f": (0, 4)}),
        (
            "arm64",
            'f: ret; .data; d: .word 0; .section .x, "xr"; g: ret',
            {"f": (0, 4), "g": (0, 4)},
        ),
        (
            "arm64",
            "f: ret; g: .seh_proc g; .seh_endprologue; ret; .seh_endproc; h: ret",
            {"g": (4, 4)},
        ),
        ("arm", "f: it eq; bxeq lr; on: bx lr; g: bx lr", {"f": (0, 6), "g": (6, 2)}),
        (
            "arm",
            "f: cmp r0, #1; bhi 1f; tbb [pc, r0]; t: .byte (a - t) / 2, (b - t) / 2\n"
            "a: bx lr; b: nop; 1: bx lr; g: bx lr",
            {"f": (0, 16), "g": (16, 2)},
        ),
    ],
)
def test_where_functions_start_and_end(saved, arch, source, expected):
    functions = cli.encode(saved(source), arch)
    assert {f["name"]: (f["offset"], len(f["code"]) // 2) for f in functions} == expected


def test_an_inferred_function_keeps_its_handler(saved):
    source = f".seh_proc f; .seh_handler h, @except; f: {FRAMED}\n"
    (function,) = cli.encode(
        saved(source + ".seh_handlerdata; .word 7; .text; .seh_endproc"), "arm64"
    )
    record = Block("arm64", 0, 20, xdata=bytes.fromhex(function["blocks"][0]["xdata"])).decode()
    assert [code.name for code in record.prolog] == ["save_fplr_x", "set_fp"]
    assert (function["handler"]["symbol"], record.handler_data) == ("h", b"\7\0\0\0")


@pytest.mark.parametrize(
    ("arch", "source"),
    [
        ("arm64", f"f: {PUSH}; bl far; {POP}; b far"),
        ("arm", "f: push {r4, lr}; bl far; pop.w {r4, lr}; b far"),
    ],
)
def test_a_relocated_branch_is_a_tail_call(saved, arch, source):
    (function,) = cli.encode(saved(source), arch, "--layout", "coreclr")
    (block,) = function["blocks"]
    (epilog,) = Block(arch, 0, block["end"], xdata=bytes.fromhex(block["xdata"])).decode().epilogs
    assert (epilog.start, epilog.end) == (block["end"] - 8, block["end"])


@pytest.mark.parametrize(
    ("source", "options", "line", "cause"),
    [
        (
            "f: nop\nstp x20, x19, [sp, #-16]!\nmov x19, #0\nldp x20, x19, [sp], #16\nret",
            ("--annotate",),
            2,
            "cannot start a region",
        ),
        ("nop\nf: ret", (), 1, "belongs to no function"),
        (f"f: {PUSH}\n1: {POP}; ret\ng: b 1b", (), 3, "into the middle of `f`"),
        (f"f: {PUSH}\nbl 1f\n{POP}; ret\n1: ret", (), 2, "label that is not local"),
        (f"f: {PUSH}; adr x0, g; br x0\ng: ret", (), 2, "or a target of the indirect jump"),
        (f"f: {PUSH}; bl abort\ng: brk #1; .data; .quad g", (), 2, "where the call before it"),
        (f"f: {PUSH}\nmov x0, #1\n.globl g; g: b g", (), 2, "runs on into the next function"),
        ("c0035fd6", ("--input", "hex", "--helper", "8=16"), 1, "no call is here"),
        (".seh_proc f\n.p2align 4\nret\n.seh_endproc", ("--annotate",), 2, "llvm-mc aborts"),
        (".seh_proc f\nret\n.p2align 2\n.seh_endproc", ("--annotate",), 3, "llvm-mc aborts"),
        (COOKIE, ("--helper", "push_cooky=-16"), 1, "`push_cooky`, but no bl"),
        (f"f: {PUSH}\n.p2align 4\n{POP}; ret", ("--annotate",), 2, "llvm-mc aborts"),
        ("f:\n.inst 0xa9bf7bfd, 0xd63f0000, 0xa8c17bfd\nret", ("--annotate",), 2, "one by one"),
        (
            "f: n = 16; .rept 2\nsub sp, sp, #n\nn = n * 2; .endr; add sp, sp, #48; ret",
            ("--annotate",),
            2,
            "different directives",
        ),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(saved, source, options, line, cause):
    found_line, found_cause = cli.refusal(saved(source), "arm64", *options)
    assert cause in found_cause
    assert found_line == line


def test_a_helper_by_its_name_or_by_the_offset_of_its_call(saved):
    text = annotated(saved(COOKIE), "arm64", *COOKIE_FLAGS)
    assert "bl push_cookie\n.seh_stackalloc 16\n.seh_endprologue" in text
    assert ".seh_startepilogue\nbl pop_cookie\n.seh_stackalloc 16\n" in text
    (named,) = cli.encode(saved(COOKIE), "arm64", *COOKIE_FLAGS)
    code = "fd7bbfa9 00010094 00003fd6 00020094 fd7bc1a8 c0035fd6"
    options = ("--input", "hex", "--helper", "4=-16", "--helper", "0xc=16")
    assert cli.encode(saved(code), "arm64", *options)[0]["blocks"] == named["blocks"]


@pytest.mark.parametrize(
    "options",
    [
        ("--helper", "push_cookie"),
        ("--helper", "a=1", "--helper", "a=2"),
        ("--helper", "a=16", "--input", "hex"),
        ("--annotate", "--json"),
        ("--annotate", "--max-fragment", "8"),
    ],
)
def test_bad_usage(saved, options):
    result = cli.jitunwind("encode", saved(COOKIE), "--arch", "arm64", *options)
    assert (result.status, result.output) == (2, "")


@pytest.mark.parametrize(
    ("form", "content"),
    [
        ("binary", FRAMED_CODE),
        ("hex", FRAMED_CODE.hex()),
        ("hex", FRAMED_CODE.hex("\n", 4).upper().replace("\n", "\r\n").encode("utf-16")),
        ("hex", ", ".join(f"{byte:#04x}" for byte in FRAMED_CODE)),
    ],
)
def test_machine_code_needs_no_keystone(saved, monkeypatch, form, content):
    monkeypatch.setitem(sys.modules, "keystone", None)
    (function,) = cli.encode(saved(content, "my code.bin"), "arm64", "--input", form)
    block = {"start": 0, "end": 20, "xdata": None, "packed": FRAMED_WORD}
    assert essence([function]) == [("my_code", FRAMED_CODE.hex(), [block])]


@pytest.mark.parametrize("content", [FRAMED_CODE, b"\x10\xb5\x10\xbd", b"\x40\x1c\x70\x47", "10b5"])
def test_machine_code_without_the_flag_is_told_of_it(saved, content):
    assert "--input binary" in cli.refusal(saved(content), "arm")[1]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("\n0xd65f03c0", 2, "memory order"),
        ("c0035fd", 1, "two hex digits"),
        ("1f2003d5\n130080d2\nc0035fd6", 2, "offset 0x4: `mov x19, #0`"),
    ],
)
def test_wrong_hex(saved, content, line, cause):
    found_line, found_cause = cli.refusal(saved(content), "arm64", "--input", "hex")
    assert (found_line, cause in found_cause) == (line, True)


def test_annotating_keeps_every_byte_of_the_text():
    source = b"f:\t// caf\xe9\n\tsub sp, sp, #16 // \xc3\xa9\n\tnop; add sp, sp, #16; ret\n"
    assert subprocess.check_output([*COMMAND, "--annotate", "-"], input=source, cwd=ROOT) == (
        b"f:\t// caf\xe9\n\t.seh_proc f\n\tsub sp, sp, #16 // \xc3\xa9\n"
        b"\t.seh_stackalloc 16\n\t.seh_endprologue\n"
        b"\tnop; .seh_startepilogue; add sp, sp, #16; .seh_stackalloc 16; .seh_endepilogue; ret\n"
        b"    .seh_endproc\n"
    )


def assert_llvm_agrees(saved, arch, text, functions, code):
    """Gives what `verify` does not prove of llvm-mc's object."""
    assert llvm.text(arch, text).code == code
    again = cli.encode(saved(text, "annotated.s"), arch)
    assert not any("inferred" in function for function in again)
    assert essence(again) == essence(functions)
    result = cli.jitunwind("verify", saved(llvm.object_file(arch, text), "f.obj"), "--json")
    report = json.loads(result.output)
    assert report["proved"] or report["wrong"] or report["unknown"]
    return [finding["message"] for finding in report["wrong"] + report["unknown"]]


def round_trip(saved, arch, source):
    path = saved(source)
    text, functions = annotated(path, arch), cli.encode(path, arch)
    return assert_llvm_agrees(saved, arch, text, functions, llvm.code(arch, source))


@pytest.mark.judge
@pytest.mark.parametrize("arch", llvm.TRIPLES)
@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_clang_output_is_annotated(saved, arch, level):
    # Only the unwinder enters an __except block, so nothing shows which frame it has.
    c_source = C_SOURCE.read_text().partition("#ifdef __aarch64__")[0]
    assert round_trip(saved, arch, stripped(llvm.compile_c(arch, c_source, level))) == []


AWKWARD = [
    ("arm64", f"f: {FRAMED}; g: {FRAMED} /* a comment\nthat goes on */; h: ret // the end"),
    ("arm64", "f:\n.rept 3\nsub sp, sp, #16\n.endr\nnop\n.rept 3\nadd sp, sp, #16\n.endr\nret"),
    ("arm64", f"f: {PUSH}\n.rept 3\ncbz x0, 1f\n{POP}\nret\n1:\n.endr\nbrk #1"),
    ("arm64", f'.p2align 4\n"a b": {PUSH}; ldr x0, =0x123456789; {POP}; ret; .p2align 4'),
    ("arm64", f"f: {stripped(PROLOGS['arm64'])} 1: b 1b"),
    ("arm", f"f: {stripped(PROLOGS['arm'])} 1: b 1b"),
    ("arm", "f: push {r4, lr}; cmp r0, #0; it eq; popeq {r4, pc}; blx r0; pop {r4, pc} @ end"),
    ("arm", "f: push {r4, lr}; sub sp, #8; itt eq; addeq sp, #8; popeq {r4, pc}; udf #1"),
    ("arm", "g: bx lr; f: push {r4, lr}; blx r0; .p2align 4; pop.w {r4, lr}; b g; .globl g"),
]


@pytest.mark.judge
@pytest.mark.parametrize(("arch", "source"), AWKWARD)
def test_awkward_source_is_annotated(saved, arch, source):
    assert round_trip(saved, arch, source) == []


NOT_ANNOTATED = {
    "arm-over-512-kib": "cannot split Thumb code",
    "arm64-aligned-body": "llvm-mc aborts",
    "arm64-reversed-pair": "cannot start a region",
    "arm64-unbalanced-epilog": "one prolog cannot describe the frame",
}
# llvm-mc packs these, although some unwinder misreads the packed word.
PACKED_WRONGLY = {"arm-folded-with-vfp", "arm-pop-lr-then-bx", "arm64-locals-4096"}
SLOW = {"arm64-exactly-the-limit", "arm64-over-1-mib"}


@pytest.mark.judge
@pytest.mark.parametrize("name", sorted({path.stem for path in CASES.glob("*.s")} - SLOW))
def test_the_cases_are_annotated(saved, name):
    arch, source = name.split("-")[0], stripped((CASES / f"{name}.s").read_text())
    if name in NOT_ANNOTATED:
        assert NOT_ANNOTATED[name] in cli.refusal(saved(source), arch, "--annotate")[1]
    else:
        faults = round_trip(saved, arch, source)
        assert ["packed" in fault for fault in faults] == [True] * (name in PACKED_WRONGLY)


@pytest.mark.judge
@pytest.mark.parametrize("arch", EXAMPLES)
def test_machine_code_is_annotated(saved, arch):
    code = llvm.text(arch, EXAMPLES[arch].read_text()).code
    path = saved(code, "f.bin")
    text = annotated(path, arch, "--input", "binary")
    assert re.search(r"\.inst(\.w)? 0x\w{8} +(// stp x19, x20|@ push\.w \{r4)", text)
    assert (
        assert_llvm_agrees(saved, arch, text, cli.encode(path, arch, "--input", "binary"), code)
        == []
    )


def test_a_slow_path_outside_its_function_is_refused(tmp_path):
    path = tmp_path / "slow.s"
    lines = ["f: str x30, [sp, #-16]!", "cbz x0, slow", "ldr x30, [sp], #16; ret", ".globl slow"]
    path.write_text("\n".join([*lines, "slow: b abort"]))
    line, cause = cli.refusal(path, "arm64")
    assert (line, "continues in code that is not here" in cause) == (2, True)
