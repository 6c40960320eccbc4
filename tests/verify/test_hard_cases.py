"""Wrong tables that look right, and right ones that look wrong."""

import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest

import jitunwind as ju
from tests.support import llvm
from tests.support.build import assemble
from tests.support.cli import jitunwind

SOURCES = sorted((Path(__file__).parent / "sources").glob("*.s"))


@pytest.mark.judge
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_llvms_object_gets_the_verdict_that_its_source_names(path, tmp_path):
    source, target = path.read_text(), tmp_path / "f.obj"
    target.write_bytes(llvm.object_file(path.name.partition("-")[0], source))
    result = json.loads(jitunwind("verify", target, "--json").output)
    verdict = next(kind for kind in ("wrong", "unknown", "proved") if result[kind])
    assert verdict in source.splitlines()[0].partition("Verdict: ")[2].split(" or ")


# At some instruction of these, what a prolog would say of the frame is false.
DECEPTIVE = {
    "cpyfp, cpyfm and cpyfe of x19 to x21": (
        "arm64",
        ".long 0x191406b3, 0x195406b3, 0x199406b3; ret",
    ),
    "setp, setm and sete of x19 and x20": (
        "arm64",
        ".long 0x19c00693, 0x19c04693, 0x19c08693; ret",
    ),
    "ld64b of x16 to x23": ("arm64", ".long 0xf83fd010; ret"),
    "flags that change inside an IT block": (
        "arm",
        "mov r3, r4; mov r2, r4; cmp r0, r0; itte eq; moveq r3, #0; movseq.w r1, #1; movne r4, r3;"
        "nop; mov r4, r2; bx lr",
    ),
    "a store at a constant index": (
        "arm64",
        "stp x29, x30, [sp, #-16]!; sub sp, sp, #36864; mov x9, #36864; str x0, [sp, x9]; nop;"
        "str x29, [sp, x9]; add sp, sp, #36864; ldp x29, x30, [sp], #16; ret",
    ),
    "a post-indexed vector store": (
        "arm64",
        "stp x19, x20, [sp, #-16]!; mov x9, sp; st1 {v0.2d}, [x9], #16; nop; stp x19, x20, [sp];"
        "ldp x19, x20, [sp], #16; ret",
    ),
    "an unprivileged store": (
        "arm",
        "push {r4, lr}; mov r1, sp; ldr r2, [sp]; strt r0, [r1]; nop; str r2, [sp]; pop {r4, pc}",
    ),
}


@pytest.mark.parametrize(("arch", "text"), DECEPTIVE.values(), ids=DECEPTIVE)
def test_no_single_prolog_is_inferred_and_proved_for_a_frame_that_the_body_harms(arch, text):
    code, blocks = assemble(arch, text), []
    with suppress(ju.UnwindError):
        blocks = ju.infer(arch, code)
    assert len(blocks) != 1 or ju.verify(code, blocks).verdict != "proved"


def test_sp_moves_in_code_that_a_load_also_reads():
    body = "cbz x0, 1f; ldr w9, 2f; blr x1; 2: nop; sub sp, sp, #16; nop; add sp, sp, #16"
    code = assemble("arm64", f"stp x29, x30, [sp, #-16]!; {body}; 1: ldp x29, x30, [sp], #16; ret")
    assert "alloc_s 16" in ju.dump(code, ju.infer("arm64", code))


def verdict_of(arch, text, *, packed=None, xdata=None):
    code = assemble(arch, text)
    block = ju.Block(arch, 0, len(code), packed=packed, xdata=xdata and bytes.fromhex(xdata))
    return ju.verify(code, [block]).verdict


# Wine recovers the caller at every instruction of these.
RIGHT = {
    "a save after realigning sp": (
        "stp x29, x30, [sp, #-16]!; mov x29, sp; sub x9, sp, #64; and sp, x9, #-64; str x19, [sp];"
        "mov x19, #0; nop; ldr x19, [sp]; mov sp, x29; ldp x29, x30, [sp], #16; ret",
        {"xdata": "0b00e019 d000e3e3 e181e4d0 00e181e4"},
    ),
    "one loop that pushes and one that pops": (
        "stp x29, x30, [sp, #-16]!; mov x29, sp;"
        "mov x9, #3; 1: str x0, [sp, #-16]!; subs x9, x9, #1; b.ne 1b;"
        "mov x9, #3; 2: ldr x0, [sp], #16; subs x9, x9, #1; b.ne 2b; ldp x29, x30, [sp], #16; ret",
        {"packed": 0xE00031},
    ),
    "the upper half of v8": ("mov v8.d[1], x0; nop; ret", {"xdata": "03000008 e4e3e3e3"}),
}


@pytest.mark.parametrize(("text", "form"), RIGHT.values(), ids=RIGHT)
def test_a_right_table_is_not_called_wrong(text, form):
    assert verdict_of("arm64", text, **form) != "wrong"


def test_thumbs_stack_probe_takes_words_and_not_bytes():
    text = "push {r4, lr}; movw r4, #1024; blx r1; sub.w sp, sp, r4; blx r0; udf #249"
    assert verdict_of("arm", text, xdata="08000020 e900fbfc d4ffffff") != "proved"


@pytest.mark.parametrize(("reg", "verdict"), [(6, "proved"), (7, "unknown")])
def test_a_chained_packed_word_may_not_count_r11_in_reg(reg, verdict):
    text = "push.w {r4-r11, lr}; add.w r11, sp, #28; nop; pop.w {r4-r11, pc}"
    word = 1 | 7 << 2 | reg << 16 | 1 << 20 | 1 << 21  # Flag, length, Reg, L, C
    assert verdict_of("arm", text, packed=word) == verdict


@pytest.mark.parametrize("max_size", range(2, 24, 2))
def test_no_cut_is_inferred_inside_a_wide_instruction_that_follows_data(max_size):
    text = (
        "push {r4, lr}; b.w 1f; .short 0; .word -2;"
        "1: ldr.w r1, [sp, #4]; add.w r0, r1, r2; pop {r4, pc}"
    )
    code = assemble("arm", text)
    assert ju.verify(code, ju.infer("arm", code, max_size=max_size)).verdict == "proved"


def test_data_that_is_branched_over_takes_little_memory():
    text = "stp x29, x30, [sp, #-16]!; b 1f; .space 0x20000; 1: ldp x29, x30, [sp], #16; ret"
    code = assemble("arm64", text)
    tracemalloc.start()
    try:
        ju.infer("arm64", code)
        assert tracemalloc.get_traced_memory()[1] < 15 * len(code)
    finally:
        tracemalloc.stop()
