"""The verifier on small functions: each kind of fault, and what must not be taken for one."""

import struct
import tracemalloc

import pytest

import jitunwind as ju
from tests.support.build import assemble, build
from tests.support.generate import generate, replay
from tests.support.paths import Run

CHAIN = "stp x29, x30, [sp, #-16]! => 81\nmov x29, sp => e1\n"
SAVE = "stp x19, x30, [sp, #-16]!"
PLAIN = "sub sp, sp, #16 => 01\nstp x19, x30, [sp] => d600\n"
UNCHAIN = "epilog\nldp x29, x30, [sp], #16 => 81\nret\n"
RESTORE = "epilog\nldp x19, x30, [sp] => d600\nadd sp, sp, #16 => 01\nret\n"
UNDECLARED = "ldp x19, x30, [sp]; add sp, sp, #16; ret"
PUSH, POP = "push {r4, lr} => d4\n", "epilog\npop {r4, pc} => d4\n"
WIDE_PUSH = "push.w {r4, lr} => a010\n"
IF_EQUAL = (
    "push {{r4, lr}} => d4\nsub sp, #8 => 02\n.short 0xbf04\n"
    "epilog {}\nadd sp, #8 => 02\npop {{r4, pc}} => d4\nudf #1"
)
SWITCH = (
    "cmp w0, #1; b.hi 9f; adr x9, 1f; ldrsw x8, [x9, w0, uxtw #2]; add x8, x9, x8; br x8; "
    "1: .long 2f - 1b, 3f - 1b; 2: {}; b 9f; 3: {}; 9:\n"
)
TBB = (
    "cmp r0, #1; bhi 9f; tbb [pc, r0]; 1: .byte (2f - 1b) / 2, (3f - 1b) / 2; 2: b 9f; 3: {}; 9:\n"
)


def verify(arch, listing):
    info, code = build(arch, listing, check=False)
    return ju.verify(code, info.allocate())


WRONG = {
    "a wrong register": ("arm64", "stp x21, x22, [sp, #-16]! => 22\nbrk #1", 4, "x19 is in x19"),
    "a wrong size": ("arm64", "sub sp, sp, #32 => 01\nbrk #1", 4, "at sp+32, but .* at sp+16"),
    "a missing code": ("arm64", CHAIN + "str x19, [sp, #-16]!; mov x19, #0; brk #1", 16, "x19"),
    "a missing epilog": ("arm64", PLAIN + UNDECLARED, 16, "takes for the body"),
    "an early epilog": (
        "arm64",
        PLAIN + RESTORE.replace("ldp x19, x30, [sp]", "nop; ldp x19, x30, [sp]"),
        16,
        "epilog",
    ),
    "sp moved in the body": (
        "arm64",
        PLAIN + "sub sp, sp, #16; add sp, sp, #16\n" + RESTORE,
        12,
        "sp",
    ),
    "alloca": ("arm64", PLAIN + "sub sp, sp, x0; brk #1", 12, "a varying distance"),
    "an unsaved register": (
        "arm64",
        PLAIN + "add x20, x20, #1\n" + RESTORE,
        12,
        "x20 is overwritten",
    ),
    "an unsaved float": ("arm64", PLAIN + "fadd s8, s0, s1\n" + RESTORE, 12, "d8"),
    "an unsaved lr": ("arm64", "blr x0\nepilog\nret", 4, "return address"),
    "an unsaved lr on one path": ("arm64", "cbz x0, 1f; blr x0; 1:\nepilog\nret", 8, "return"),
    "an unsaved frame pointer": ("arm64", "mov x29, sp => e1\nbrk #1", 4, "x29"),
    "a lost frame pointer": (
        "arm64",
        CHAIN + "mov x29, x0; nop\n" + UNCHAIN,
        12,
        "said to be at x29",
    ),
    "an overwritten slot": (
        "arm64",
        PLAIN + "strb w0, [sp, #15]\n" + RESTORE,
        12,
        "return address",
    ),
    "a fault on one path": ("arm64", PLAIN + "cbz x0, 1f; mov x21, #0; 1:\n" + RESTORE, 16, "x21"),
    "a return from the body": ("arm64", CHAIN + "ret", 8, "as the function is left"),
    "an unbalanced epilog": (
        "arm64",
        "sub sp, sp, #32 => 02\nepilog\nadd sp, sp, #16 => 01\nret",
        4,
        "sp",
    ),
    "alloca before a plain epilog": ("arm64", CHAIN + "sub sp, sp, x0\n" + UNCHAIN, 12, "varying"),
    "a missing pac_sign_lr": ("arm64", "hint #27 => e3\nbrk #1", 4, "is signed, but"),
    "a read outside the frame": ("arm64", "nop => e70010\nbrk #1", 4, "every saved register"),
    "a vector store on a slot": ("arm64", PLAIN + "st1 {v0.2d}, [sp]\n" + RESTORE, 12, "x19"),
    "an atomic on a slot": ("arm64", PLAIN + "stxr w1, x0, [sp]\n" + RESTORE, 12, "x19"),
    "a Thumb vector store on a slot": (
        "arm",
        PUSH + "vst1.32 {d0}, [sp]\n" + POP,
        6,
        "said to be saved",
    ),
    "realignment": ("arm64", CHAIN + "mov x9, sp; and sp, x9, #-64\n" + UNCHAIN, 16, "varying"),
    "a fault behind a doubt": (
        "arm64",
        PLAIN + "mov x9, sp; str x0, [x9]; mov x20, #0\n" + RESTORE,
        20,
        "x20",
    ),
    "a false machine frame": ("arm64", "=> e9\nnop\nepilog\nret", 0, "but it returns"),
    "a fault in a case": (
        "arm64",
        PLAIN + SWITCH.format("nop", "mov x20, #0") + RESTORE,
        52,
        "x20",
    ),
    "a fault in a Thumb case": ("arm", PUSH + TBB.format("movs r5, #0") + POP, 16, "r5"),
    "a narrow code on a wide push": (
        "arm",
        "push.w {r4, lr} => d4\nnop => fc\nnop; nop\n" + POP,
        4,
        "wrong size",
    ),
    "a tail call without a code": (
        "arm",
        WIDE_PUSH + "epilog\npop.w {r4, lr} => a010\nnop; bx r3",
        8,
        "sp",
    ),
    "a conditional clobber": ("arm", PUSH + "it eq; moveq r5, #0\n" + POP, 6, "r5"),
    "a skipped epilog": (
        "arm",
        IF_EQUAL.format("al"),
        8,
        "sp",
    ),
    "the opposite condition": (
        "arm",
        IF_EQUAL.format("ne"),
        8,
        "sp",
    ),
}


@pytest.mark.parametrize(("arch", "listing", "offset", "message"), WRONG.values(), ids=WRONG)
def test_wrong(arch, listing, offset, message):
    report = verify(arch, listing)
    assert (report.verdict, report.findings[0].offset) == ("wrong", offset)
    assert all(part in report.findings[0].message for part in message.split(".*"))


def test_a_finding_says_what_is_and_what_the_table_says():
    (finding,) = verify("arm64", "sub sp, sp, #32 => 01\nbrk #1").findings
    assert (finding.instruction, finding.expected, finding.found) == (
        "brk #1",
        "at sp+32",
        "at sp+16",
    )


PROVED = {
    "data that looks like code": ("arm64", PLAIN + f"b 1f; {SAVE}; ret; .long -1; 1:\n" + RESTORE),
    "a literal after a call": ("arm64", PLAIN + "ldr x0, 1f; blr x1; 1: .quad -1\n"),
    "alloca": ("arm64", CHAIN + "sub sp, sp, x0\nepilog\nmov sp, x29 => e1\n" + UNCHAIN[7:]),
    "a loop": ("arm64", PLAIN + "1: blr x19; subs x19, x19, #1; b.ne 1b\n" + RESTORE),
    "a size set before the epilog": (
        "arm64",
        "mov x9, #64 => e3\nsub sp, sp, x9 => 04\nmov x17, #64\nepilog\nadd sp, sp, x17 => 04\nret",
    ),
    "a trap after the last call": ("arm64", CHAIN + "blr x1; brk #1"),
    "a jump table": ("arm64", PLAIN + SWITCH.format("nop", "mov x19, #0") + RESTORE),
    "an index with a mask and a compare": (
        "arm64",
        PLAIN + "and w0, w0, #7\n" + SWITCH.format("nop", "mov x19, #0") + RESTORE,
    ),
    "the thread block": ("arm", PUSH + "mrc p15, 0, r4, c13, c0, 2\n" + POP),
    "a Thumb jump table": ("arm", PUSH + TBB.format("movs r4, #0") + POP),
    "a jump table and a constant": (
        "arm64",
        PLAIN + SWITCH.format("adr x0, 4f; b 9f; 4: .long 0xaa0003f4", "nop") + RESTORE,
    ),
    "a constant after a call": ("arm64", PLAIN + "adr x0, 1f; ldr w0, [x0]; blr x1; 1: .long -1"),
    "an undeclared pop": ("arm", PUSH + "movs r4, #0; pop {r4, pc}"),
    "a Thumb literal": (
        "arm",
        PUSH + "ldr r4, 1f; b 2f; .p2align 2; 1: .long 0xb500b500; 2:\n" + POP,
    ),
    "padding with an unused register": (
        "arm",
        "push {r4, r5, lr} => d5\nepilog\npop {r3, r5, pc} => ed28",
    ),
    "SVE": (
        "arm64",
        ".inst 0x043f57df => df02\n.inst 0xe58047e8 => e700c1\nfmov d8, x0\n"
        "epilog\n.inst 0x858047e8 => e700c1\n.inst 0x043f505f => df02\nret",
    ),
}


@pytest.mark.parametrize(("arch", "listing"), PROVED.values(), ids=PROVED)
def test_proved(arch, listing):
    assert verify(arch, listing) == ju.Report("proved", ())


UNKNOWN = {
    "a call at the end": ("arm64", CHAIN + "blr x1", "return address lies outside"),
    "a computed jump": ("arm64", PLAIN + "br x0\n" + RESTORE, "targets of `br x0`"),
    "a frameless computed jump": ("arm64", "br x0; mov x19, #0; ret", "only `br x0` may lead"),
    "an unknown size": ("arm64", "sub sp, sp, x9 => 02\nbrk #1", "unknown amount"),
    "a size that changes in a loop": (
        "arm64",
        CHAIN
        + "mov x9, #16; 1: sub sp, sp, x9; add sp, sp, #16; mov x9, #32; cbz x0, 1b\n"
        + UNCHAIN,
        "unknown distance",
    ),
    "a register that is put aside": (
        "arm64",
        PLAIN + "str x20, [x0]; ldr x20, [x0]\n" + RESTORE,
        "x20 is not known",
    ),
    "a frame pointer that is put aside": (
        "arm64",
        CHAIN + "str x29, [x0]; blr x1; ldr x29, [x0]; nop\n" + UNCHAIN,
        "said to be at x29",
    ),
    "arguments pushed for a call that throws": (
        "arm64",
        CHAIN + "cbz x0, 1f; str x0, [sp, #-16]!; blr x1; 1:\n" + UNCHAIN,
        "if every call returns",
    ),
    "lr left saved for a call that throws": (
        "arm64",
        PLAIN + "cbz x0, 1f; blr x1; 1: mov x0, #0\nepilog\nadd sp, sp, #16 => 01\nret",
        "if every call returns",
    ),
    "a jump by `ret`": ("arm64", PLAIN + "ret x9\n" + RESTORE, "targets of `ret x9`"),
    "an amount and its negative": (
        "arm64",
        CHAIN + "sub sp, sp, x0; neg x0, x0; sub sp, sp, x0\n" + UNCHAIN,
        "unknown distance",
    ),
    "a local routine that moves sp": (
        "arm64",
        CHAIN + "bl 1f; b 2f; 1: sub sp, sp, #16; ret; 2: add sp, sp, #16\n" + UNCHAIN,
        "its own function",
    ),
    "a helper elsewhere": ("arm64", PLAIN + "blr x9 => 01\nbrk #1", "cannot be followed"),
    "a cold part elsewhere": ("arm64", PLAIN + ".inst 0xb4008000\n" + RESTORE, "not here"),
    "a case inside an epilog": (
        "arm",
        PUSH + "sub sp, #8 => 02\n.short 0xf000, 0x0001, 0xe8df, 0xf000, 0x0201\n"  # and; tbb
        "epilog\nadd sp, #8 => 02\npop {r4, pc} => d4",
        "whose rule differs",
    ),
    "a case outside": (
        "arm64",
        PLAIN + SWITCH.replace("3f - 1b", "4096").format("", "") + RESTORE,
        "leads out",
    ),
    "a local call": ("arm64", PLAIN + "bl 1f; brk #1; 1: mov x20, #0; ret", "its own function"),
    "a constant or a return": (
        "arm64",
        PLAIN + "adr x0, 1f; blr x1; 1: .long -1",
        "a call's return",
    ),
    "no instruction": ("arm64", PLAIN + ".inst 0xffffffff\n" + RESTORE, "no known instruction"),
    "a machine frame": ("arm64", "=> e9\nbrk #1", "machine_frame"),
    "sp from elsewhere": (
        "arm64",
        CHAIN + "ldr x9, [x0]; mov sp, x9\n" + UNCHAIN,
        "unknown distance",
    ),
    "a pointer that may hit a slot": (
        "arm64",
        PLAIN + "mov x9, sp; str x0, [x9]\n" + RESTORE,
        "may hit",
    ),
    "a fault after a breakpoint": (
        "arm64",
        PLAIN + "brk #0xf000; mov x20, #0\n" + RESTORE,
        "debugger",
    ),
}


@pytest.mark.parametrize(("arch", "listing", "reason"), UNKNOWN.values(), ids=UNKNOWN)
def test_unknown(arch, listing, reason):
    report = verify(arch, listing)
    assert report.verdict == "unknown"
    assert reason in report.findings[0].message


@pytest.mark.parametrize(("pad", "verdict"), [("nop", "proved"), ("mov x20, #0", "unknown")])
def test_code_that_only_a_handler_leads_to_is_checked(pad, verdict):
    info, code = build("arm64", PLAIN + f"blr x0; b 1f; {pad}; 1:\n" + RESTORE)
    info.set_handler(0x100)
    assert ju.verify(code, info.allocate()).verdict == verdict


@pytest.mark.parametrize(("size", "verdict"), [(16, "proved"), (32, "wrong")])
def test_a_helper_that_moves_sp_is_followed(size, verdict):
    listing = PLAIN + ".inst 0x94000002 => 01\nbrk #1"
    info, code = build("arm64", listing)
    helper = assemble("arm64", f"sub sp, sp, #{size}; ret")
    assert ju.verify(code + helper, info.allocate()).verdict == verdict


@pytest.mark.judge
def test_a_misplaced_epilog_that_both_unwinders_get_right_is_not_wrong():
    """RyuJIT's tail call: the epilog is said to come last, but its `bx` has no code."""
    code = assemble("arm", "push.w {r4, lr}; nop; pop.w {r4, lr}; bx r3")
    block, run = (
        ju.Block("arm", 0, 12, xdata=bytes.fromhex("06002010 a010ffff")),
        Run("arm", [(0, code)]),
    )
    for pc in (0, 4, 6, 10):
        assert run.unwinds_rightly(pc, block)
        if pc < 10:
            run.step(pc)
    (finding,) = ju.verify(code, [block]).findings
    assert (finding.verdict, finding.offset) == ("unknown", 10)


def test_data_that_decodes_takes_no_memory_for_its_size():
    def peak(words):
        code = (
            struct.pack("<I", 0x14000001 + words) + b"\x12" * 4 * words + assemble("arm64", "ret")
        )
        block = ju.Block("arm64", 0, len(code), xdata=struct.pack("<II", 1 << 27 | words + 2, 0xE4))
        tracemalloc.start()
        try:
            report = ju.verify(code, [block])
            assert (report.verdict, report.unreached) == ("proved", (range(4, 4 + 4 * words),))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100_000) < 1.2 * peak(25_000)


def test_a_wrong_length():
    info, code = build("arm64", CHAIN + "nop\nbrk #1")
    (block,) = info.allocate()

    def resized(length, end):
        return [ju.Block("arm64", 0, end, xdata=bytes([length // 4]) + block.xdata[1:])]

    assert ju.verify(code, resized(16, 16)).verdict == "proved"
    for length, end in [(12, 16), (12, 12), (20, 20), (0, 0)]:
        report = ju.verify(code, resized(length, end))
        assert report.verdict == "wrong"
        assert "wrong length" in report.findings[0].message


@pytest.mark.parametrize(
    ("listing", "rest", "verdict"),
    [(CHAIN + "blr x0; nop", "brk #1", "wrong"), (".inst 0xb4000040; ret", "brk #1", "unknown")],
)
def test_code_that_is_left_over(listing, rest, verdict):
    info, code = build("arm64", listing)
    report = ju.verify(code + assemble("arm64", rest), info.allocate())
    assert (report.verdict, bool(report)) == (verdict, False)


def test_a_cold_part_that_nothing_reaches_is_tried():
    hot, code = build("arm64", PLAIN + RESTORE + "sub sp, sp, #32; brk #1")
    cold = hot.hot_cold_split_codes(20).allocate()
    assert ju.verify(code, [*hot.allocate(), cold[0].shifted(20)]).verdict == "unknown"


@pytest.mark.parametrize(
    ("word", "verdict"),
    [(0x00E00015, "proved"), (0x01600015, "wrong"), (0x00A00015, "wrong"), (0x00E00017, "wrong")],
)
def test_a_packed_word_must_match(word, verdict):
    _, code = build("arm64", CHAIN + "nop\n" + UNCHAIN)
    assert ju.verify(code, [ju.Block("arm64", 0, 20, packed=word)]).verdict == verdict


def test_a_cold_part_is_proved_only_with_its_function():
    hot, code = build("arm64", PLAIN + "nop\n" + RESTORE)
    cold = hot.hot_cold_split_codes(12).allocate()
    assert ju.verify(code, hot.allocate() + [b.shifted(12) for b in cold]).verdict == "proved"
    assert ju.verify(code[12:], cold).verdict == "unknown"
    assert ju.verify(code[:12], hot.allocate()).verdict == "unknown"


@pytest.mark.parametrize("arguments", [(b"", []), (b"", None), ("nop", "blocks"), (4, [])])
def test_bad_arguments(arguments):
    with pytest.raises(ju.UnwindError, match="must be"):
        ju.verify(*arguments)


@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_generated_functions_are_proved_whole_and_in_pieces(arch):
    for seed in range(120):
        function = generate(arch, seed)
        cut = function.cuts[seed % len(function.cuts)] if function.cuts else None
        for options in ({}, {"layout": "coreclr", "cold_at": cut, "max_fragment": 24}):
            blocks = [b.shifted(at - b.start) for at, b in replay(function, **options)]
            assert ju.verify(function.code, blocks).findings == (), (function, options)


def test_a_branch_into_the_middle_of_a_thumb_instruction():
    """`blo` goes back to the second half of a `movw`, which overwrites r4."""
    code = bytes.fromhex("06d0 7047 1576 40f20804 17a1 fcd3 f8d0")
    frameless = 1 | len(code) // 2 << 2 | 0xF << 16 | 1 << 13
    assert not ju.verify(code, [ju.Block("arm", 0, len(code), packed=frameless)])
