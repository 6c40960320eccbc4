"""What hand-written files and compilers use: `encode` takes it, or says where to go instead."""

import re

import pytest

from jitunwind import UnwindError
from jitunwind.asm import Assembler
from tests.support import cli, llvm


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "input.s").write_text(text)
        return path

    return save


@pytest.mark.parametrize(
    ("arch", "line", "cause"),
    [
        *(
            ("arm64", line, "preprocessor")
            for line in ("#ifdef A", " # ifndef A", "#if A; b:", '#include "a.h"', "# define AB 1")
        ),
        ("arm", "#  endif @ A", "preprocessor"),
        ("arm64", ".macro save a", "macros"),
        ("arm64", "function g, export=1", "macro"),
        ("arm", "PROLOG_PUSH {r4, lr}", "macro"),
        ("arm64", "count .req x9", "names for registers"),
        ("arm64", ".altmacro", "unknown directive"),
        ("arm64", "aese v1.16b, v2.16b", "extension"),
        ("arm64", "ldaddal w0, w1, [x2]", "extension"),
        ("arm64", "casp x0, x1, x2, x3, [x4]", "extension"),
        ("arm64", "pmull v0.1q, v1.1d, v2.1d", "extension"),
        ("arm64", "add z0.s, z0.s, z1.s", "extension"),
        ("arm64", "ld1w {z0.s}, p0/z, [x0]", "extension"),
        ("arm64", "fadd v0.8h, v0.8h, v1.8h", "extension"),
        ("arm64", "cntw x9, all, mul #2", "extension"),
    ],
)
def test_what_takes_a_full_assembler_points_to_the_object(saved, arch, line, cause):
    number, message = cli.refusal(saved(f"f: nop\n{line}\nb f\n"), arch)
    assert (number, cause in message) == (2, True)
    assert "`jitunwind verify` on the object" in message


@pytest.mark.parametrize("line", ["add x0, x1, #4097", "udf #65536", "ldr x0, [x1", "b.eq x0"])
def test_a_plain_mistake_does_not(saved, line):
    assert "object" not in cli.refusal(saved(f"f: nop\n{line}\nb f\n"), "arm64")[1]


def test_comments_that_look_like_the_preprocessor_stay_comments():
    asm = Assembler("arm64")
    asm.emit('# if x0 is zero\n# else\n# define it\n# 1 "f.S"\n#iffy\n/*\n#ifdef A\n*/ ret')
    assert asm.finish().hex() == "c0035fd6"
    with pytest.raises(UnwindError, match="preprocessor"):
        Assembler("arm64").emit("#ifdef A")


FRAMED = ".globl g; g: str x30, [sp, #-16]!; bl f; ldr x30, [sp], #16"
PICK = ".globl f; f: adr x9, table; ldr x9, [x9, x0, lsl #3]; br x9"
LEAVES = {
    "runs on": ("arm", ".globl f, h; f: movs r1, #1; h: str r1, [r0]; bx lr"),
    "runs on into a frame": ("arm64", f".globl f; f: mov x0, #1; {FRAMED}; ret"),
    "entered in its middle": ("arm64", f".globl f; f: mov x0, #1; 1: ret; {FRAMED}; b 1b"),
    "table of addresses": ("arm64", f"{PICK}; one: ret; two: ret; table: .xword one, two"),
    "computed jump": ("arm", "f: adr r1, 1f; add r1, r0; mov pc, r1; .align 2; 1: nop; bx lr"),
}


@pytest.mark.parametrize("case", LEAVES)
def test_a_frameless_leaf_never_stops_the_file(saved, case):
    arch, source = LEAVES[case]
    result = cli.jitunwind("encode", saved(source), "--arch", arch, "--format", "both")
    assert (result.status, result.errors) == (0, "")
    first = result.output.split("\n\n")[0]
    assert "prolog" not in first
    assert set(re.findall(r"caller's sp = (.*)", first)) == {"sp+0"}


@pytest.mark.parametrize("hidden", ["sub sp, sp, #16", ".word 0xd10043ff", ".inst 0xffffffff"])
def test_a_frame_that_only_a_jump_leads_to_makes_it_no_leaf(saved, hidden):
    source = f".globl f, g; f: cbz x0, 1f; br x0; {hidden}; 1: nop; g: ret"
    assert cli.jitunwind("encode", saved(source), "--arch", "arm64").status == 1


@pytest.mark.judge
@pytest.mark.parametrize("registers", ["q4", "q4-q7", "q4, q5"])
def test_q_registers_are_saved_as_their_halves(saved, registers):
    source = f""".seh_proc f; f: nop; .seh_nop; vpush {{{registers}}}
        .seh_save_fregs {{{registers}}}; .seh_endprologue; 1: b 1b; .seh_endproc\n"""
    (block,) = cli.encode(saved(source), "arm", "--layout", "coreclr")[0]["blocks"]
    assert bytes.fromhex(block["xdata"])[4:7] in llvm.object_file("arm", source)


def relocations_of_llvm(tmp_path, coff):
    (path := tmp_path / "f.obj").write_bytes(coff)
    listing = llvm.run("llvm-objdump-22", "-r", str(path), source=b"").decode()
    return re.findall(r"ARM64_(PAGE\w+|BRANCH26) +(\S+)", listing)


def relocations_of(functions):
    return [(it["kind"], it["symbol"]) for each in functions for it in each["relocations"]]


@pytest.mark.judge
def test_a_linker_is_given_the_alias(saved, tmp_path):
    source = """
        f: adrp x0, table; adrp x0, table + 4; adrp x0, .Lrow; adrp x0, outer; ret
        .section .rdata, "dr"; .Lstart: .xword 0, 1
        table = .Lstart + 8; .Lrow = table + 4; outer = elsewhere
    """
    (function,) = cli.encode(saved(source), "arm64")
    assert function["code"] == llvm.code("arm64", source).hex()
    expected = relocations_of_llvm(tmp_path, llvm.object_file("arm64", source))
    assert relocations_of([function]) == expected


@pytest.mark.judge
@pytest.mark.parametrize("flag", ["-mbranch-protection=standard", "--target=arm64ec-windows-msvc"])
def test_more_of_clangs_output(saved, tmp_path, flag):
    source = "void sink(void *), callback(void); int f(int n) { sink(callback); return n; }"
    functions = cli.encode(saved(llvm.compile_c("arm64", source, "-O2", flag)), "arm64")
    options = "--target=aarch64-windows-msvc", flag, "-O2", "-c", "-x", "c", "-", "-o", "-"
    coff = llvm.run("clang-22", *options, source=source.encode())
    assert all(bytes.fromhex(each["code"]) in coff for each in functions)
    assert relocations_of(functions) == relocations_of_llvm(tmp_path, coff)


@pytest.mark.judge
def test_negative_thumb_immediates_get_llvms_encoding():
    source = "".join(
        f"{verb} {registers}, #-{number}\n"
        for verb in ("add", "adds", "sub", "subs", "it eq; addeq")
        for registers in ("r0, r0", "r1, r5", "r9, r9", "r1, sp")
        for number in ((1,) if verb.endswith("s") else (1, 4, 30, 256, 4096))
    )
    asm = Assembler("arm")
    asm.emit(source)
    assert asm.finish().hex(" ", 2) == llvm.code("arm", source).hex(" ", 2)
