"""`allocate` reads the whole function: what it refuses and says, and the right way for each."""

import pytest

import jitunwind as ju
from jitunwind.asm import Assembler
from tests.support.build import assemble, build, play

CHAIN = "stp x29, x30, [sp, #-16]! => ?\n"
POINTER = CHAIN + "mov x29, sp => ?\n"
LEAVE = "epilog\nldp x29, x30, [sp], #16 => ?\nret\n"
RELEASE = "add sp, sp, #16 => ?\nret\n"
LATE_SAVE = POINTER + "stp x19, x20, [sp, #-16]! => ?\nnop\n"
EARLY = "cbz x0, #20 => ?\n" + CHAIN + "blr x1\n" + LEAVE
POLL = CHAIN + "nop\nepilog\nldp x29, x30, [sp], #16 => ?\ncbz x0, #8 => ?\nret\n"


@pytest.mark.parametrize(
    ("arch", "listing", "offset", "message"),
    [
        ("arm64", CHAIN + "nop\nldp x29, x30, [sp], #16\nret", 8, "call add_epilog before"),
        ("arm64", CHAIN + "nop\nret", 8, "`ret`.* starts with add_epilog"),
        ("arm64", "bti c\nstp x29, x30, [sp, #-16]!\nnop\nudf #0", 4, "`stp x29.*add_code"),
        ("arm64", CHAIN + "nop\nstr x0, [sp, #-16]!\nadd sp, sp, #16\n" + LEAVE, 8, "add_code"),
        ("arm64", LATE_SAVE + "sub sp, sp, #16\nudf #0", 16, "x19 is in x19, but is said"),
        ("arm64", CHAIN + "str x0, [sp, #8]\n" + LEAVE, 4, "return address is in x30, but"),
        ("arm64", POINTER + "mov x29, x0\nnop\n" + LEAVE, 8, "`mov x29, x0`"),
        ("arm64", "nop\nblr x1\nret", 4, "must save lr"),
        ("arm64", CHAIN + "mov x9, x19\nmov x19, #0\nmov x19, x9\n" + LEAVE, 8, "x19 is in x9"),
        ("arm64", EARLY + "ret", 20, "after `cbz x0.*call add_epilog"),
        ("arm64", POLL + "mov x0, #1\nret", 20, "after `cbz x0.*call add_epilog"),
        ("arm64", CHAIN + "cbz x0, #8\n" + LEAVE, 4, "middle of an epilog"),
        ("arm64", CHAIN + "cbz x0, #-4\n" + LEAVE, 4, "into the prolog"),
        ("arm64", CHAIN + "adr x9, #8\nmov x10, x9\nnop\n" + LEAVE[:-4] + "br x10", 12, "`br x10`"),
        ("arm64", CHAIN + "mov x9, #8\nb #8\nmov x9, #64\nstr x0, [sp, x9]\n" + LEAVE, 16, "`str"),
        ("arm64", POINTER + "add x9, x29, #16\nb #4\nmov sp, x9\nudf #0", 16, "`mov sp, x9`"),
        ("arm", "push {r4, lr} => ?\nnop\npop {r4, lr}\nbx lr", 4, "call add_epilog before"),
        ("arm", "push {r4, lr} => ?\nnop\npush {r0}\nnop\nudf #0", 4, "`push {r0}`.*add_code"),
    ],
)
def test_refused(arch, listing, offset, message):
    info, code = build(arch, listing)
    for _ in range(2):
        with pytest.raises(ju.UnwindError, match=message) as caught:
            info.allocate()
    assert caught.value.offset == offset
    trusted = build(arch, listing, check=False)[0].allocate()
    assert ju.verify(code, trusted).verdict == "wrong"


@pytest.mark.parametrize(
    "listing",
    [
        EARLY + "epilog\nret",
        POLL + "epilog\nmov x0, #1 => ?\nret",
        "cbnz x0, #8 => ?\nret => ?\n" + CHAIN + "blr x1\n" + LEAVE,
        f"sub sp, sp, #16 => ?\ncbz x0, #20 => ?\n{CHAIN}{LEAVE[:-4]}{RELEASE}epilog\n{RELEASE}",
    ],
)
def test_an_exit_with_less_than_the_whole_frame_is_an_epilog(listing):
    info, code = build("arm64", listing)
    assert ju.verify(code, info.allocate())


@pytest.mark.parametrize(
    "body",
    [
        "mov x0, x28\nadd x28, x28, #16\nmov x19, #0\n" + LEAVE,  # pinned registers
        "str x28, [sp, #-16]!\nadd x28, x28, #16\nldr x9, [sp], #16\nmov sp, x29\n" + LEAVE,
        "mov x9, x28\nadd x28, x28, #16\ncbz x0, #8\nmov x28, x9\n" + LEAVE,
        "bl #64",  # a call as the last instruction
        "br x1",
        "b #4096",  # to a part that lies elsewhere
        ".inst 0xffffffff\n" + LEAVE,
        "nop\nepilog\nldp x29, x30, [sp], #16 => ?\nb #0",  # not yet linked
    ],
)
def test_what_is_only_unknown_or_never_given_back_passes(body):
    assert build("arm64", POINTER + body)[0].allocate()


@pytest.mark.parametrize(
    "rest",
    [
        "bl #4096\nblr x1\nepilog\nbl #4096 => e1\n",
        "bl #4096 => 01\nblr x1\nepilog\nbl #4096 => e1\n",
        "bl #4096\nblr x1\nepilog\nbl #4096 => 01\n",
        "bl #4096\nsub sp, sp, #64\nblr x1\nepilog\nadd sp, sp, #64 => 04\nbl #4096 => 01\n",
    ],
)
def test_cookie_helpers_may_follow_the_frame_pointer(rest):
    info, code = build("arm64", POINTER + rest + "ldp x29, x30, [sp], #16 => 81\nret")
    assert ju.verify(code, info.allocate()).verdict != "wrong"


@pytest.mark.parametrize(
    "rest",
    [
        "nop\nepilog\npop.w {r4, lr} => ?\n.inst.w 0xf000b800\nnop\nudf #0",  # not yet linked
        "nop\nadr r0, 1f; bl #4096; .p2align 2; 1: .word 0x0040b084, 0x00401000",
    ],
)
def test_thumb_placeholders_and_aligned_data_pass(rest):
    assert build("arm", "push {r4, lr} => ?\n" + rest)[0].allocate()


PUSH_ARGUMENT = "nop\nstr x0, [sp, #-16]!\nblr x1\n"
SWITCH = (
    "cmp w0, #1; b.hi 2f; adr x9, 1f; ldrsw x8, [x9, w0, uxtw #2]; adr x10, {}; add x8, x10, x8"
)
SWITCH += "; br x8; 1: .long 0, 0; 2: nop\n"
THUMB, THUMB_LEAVE = "push {r4, lr} => ?\n", "epilog\npop {r4, pc} => ?"
AMBIGUOUS = {
    "a callee pops its argument": POINTER + PUSH_ARGUMENT + LEAVE,
    "of two callees, one does": POINTER + PUSH_ARGUMENT * 2 + "add sp, sp, #16\n" + LEAVE,
    "the prolog made room for it": POINTER + "sub sp, sp, #32 => ?\nblr x1\n" + LEAVE,
    "data that reads as an allocation": CHAIN + "blr x1\n.quad 0x7fffd10043ff\n" + LEAVE,
    "as a return": CHAIN + "blr x1\n.quad 0xd65f03c0\n" + LEAVE,
    "as a store over lr": CHAIN + "blr x1\n.long 0x12345678, 0xf90007e0, -1\n" + LEAVE,
    "as a write of x29": POINTER + "blr x1\n.quad 0x1234567d\nnop\n" + LEAVE,
    "as a branch into the prolog": POINTER + "blr x1\n.quad 0x17fffffd\n" + LEAVE,
    "text": POINTER + 'blr x1\n.ascii "a 12b 12c 12} 12"\nnop\n' + LEAVE,
    "an empty table that counts from the start": POINTER + SWITCH.format("#-24") + LEAVE,
    "or from the end": POINTER + SWITCH.format("#28") + LEAVE,
}
THUMB_AMBIGUOUS = {
    "a callee pops its arguments": "push {r7, lr} => ?\nmov r7, sp => ?\nnop\npush {r0, r1}\n"
    "blx r2\nepilog\npop {r7, pc} => ?",
    "data that reads as a push": THUMB + "blx r1\n.short 0xb401, 0\n" + THUMB_LEAVE,
    "a table of placeholders": THUMB + "cmp r0, #3; bhi 1f; tbb [pc, r0]; .byte 1, 0, 1, 0xb4; "
    "1: nop\n" + THUMB_LEAVE,
}


@pytest.mark.parametrize(
    ("arch", "listing"),
    [pytest.param("arm64", listing, id=name) for name, listing in AMBIGUOUS.items()]
    + [pytest.param("arm", listing, id=name) for name, listing in THUMB_AMBIGUOUS.items()],
)
def test_what_the_bytes_cannot_tell_passes(arch, listing):
    info, code = build(arch, listing)
    assert ju.verify(code, info.allocate()).verdict == "wrong", "this needs no excuse"


@pytest.mark.parametrize(
    "listing",
    [
        CHAIN + "blr x1\nldp x29, x30, [sp], #16\nret\nnop\n" + LEAVE,
        CHAIN + "blr x1\nstr x0, [sp, #-16]!\nadd sp, sp, #16\n" + LEAVE,
        CHAIN + "blr x1\nmov x9, x19\nmov x19, #0\nmov x19, x9\n" + LEAVE,
        CHAIN + "blr x1\nret",
        CHAIN + "blr x1\nsub sp, sp, #16\n" + LEAVE,
        CHAIN + "blr x1\nstr x0, [sp, #8]\n" + LEAVE + "\nudf #0",
        POINTER + "blr x1\nmov x29, x0\nnop\n" + LEAVE,
        CHAIN + "blr x1\n" + "nop\n" * 8 + "str x0, [sp, #8]\n" + LEAVE,
        POINTER + "blr x1\nnop\nnop\nmov x29, x0\nnop\n" + LEAVE,
        CHAIN + "cbz x0, #8\nblr x1\nstr x0, [sp, #8]\n" + LEAVE,
        CHAIN + "blr x1\n.long 0xd10043ff\nnop\nnop\nldp x29, x30, [sp], #16\nret",
        CHAIN + PUSH_ARGUMENT + LEAVE,
        POINTER + "blr x1\n" + "nop\n" * 8 + "sub sp, sp, #16\n" + LEAVE,
        POINTER + "nop\nsub sp, sp, x0\nblr x1\n" + LEAVE,
        POINTER + SWITCH.format("#-24") + "ldp x29, x30, [sp], #16\nret",
    ],
)
def test_a_call_or_a_table_excuses_nothing_else(listing):
    with pytest.raises(ju.UnwindError):
        build("arm64", listing)[0].allocate()


def test_a_signature_keeps_its_key():
    leave = "nop\nepilog\nhint #31 => fc\nret"
    with pytest.raises(ju.UnwindError, match="another key"):
        build("arm64", "hint #25 => fc\n" + leave)
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code)
    play(info, code, "arm64", "hint #27 => fc\n" + leave)
    info.close()
    code.patch(0, assemble("arm64", "hint #25; nop; hint #29"))
    with pytest.raises(ju.UnwindError, match="other key"):
        info.allocate()


def test_a_bit_test_in_a_prolog_still_reaches_far():
    asm = Assembler("arm64")
    info = ju.UnwindInfo("arm64", asm)
    asm.emit("str x30, [sp, #-16]!; tbz x0, #1, far")
    info.infer_codes()
    asm.emit("udf #0; .space 36000; far: udf #0")
    info.close()
    assert ju.verify(asm.finish(), info.allocate())


def test_a_pinned_register_excuses_nothing_else():
    info, _ = build("arm64", CHAIN + "add x28, x28, #16\nldp x29, x30, [sp], #16\nret")
    with pytest.raises(ju.UnwindError, match="add_epilog"):
        info.allocate()


@pytest.mark.parametrize("cold_at", [None, 8])
def test_each_fragment_checks_the_whole_function(cold_at):
    info, _ = build("arm64", CHAIN + "nop\nnop\nnop\nldp x29, x30, [sp], #16\nret")
    if cold_at:
        info.hot_cold_split_codes(cold_at)
    info.split(max_size=4)
    with pytest.raises(ju.UnwindError, match="add_epilog"):
        info.fragments[0].allocate()


def late_frame():
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code)
    play(info, code, "arm64", "sub sp, sp, #0 => ?\nnop\nepilog\nadd sp, sp, #0 => ?\nret")
    return info, code


def patch_size(code):
    code.patch(0, assemble("arm64", "sub sp, sp, #1024"))
    code.patch(8, assemble("arm64", "add sp, sp, #1024"))


def test_a_patch_is_seen_even_after_allocate():
    info, code = late_frame()
    info.close()
    info.allocate()
    patch_size(code)
    with pytest.raises(ju.UnwindError, match=r"`sub sp, sp, #1024`.*update_codes"):
        info.allocate()
    with pytest.raises(ju.UnwindError, match="must come before reserve"):
        info.update_codes()


@pytest.mark.parametrize("closes_first", [False, True])
def test_update_codes_takes_a_frame_size_that_is_known_last(closes_first):
    info, code = late_frame()
    if closes_first:
        info.close()
    patch_size(code)
    info.update_codes()
    if not closes_first:
        info.close()
    (block,) = info.allocate()
    assert block.packed == 1 | 4 << 2 | 1024 // 16 << 23  # flag, length and frame size


@pytest.mark.parametrize(
    ("arch", "prolog", "epilog"),
    [
        ("arm64", "cbz x0, out; stp x29, x30, [sp, #-16]!", "ldp x29, x30, [sp], #16; ret"),
        ("arm64", "tbz x0, #3, out; b.eq out; sub sp, sp, #16", "add sp, sp, #16; ret"),
        ("arm64", "sub sp, sp, #16", "add sp, sp, #16; cbz x0, 1f; mov x0, #1; 1: ret"),
        ("arm", "cmp r0, #0; beq out; push {r4, lr}", "pop {r4, pc}"),
        ("arm", "push {r4, lr}; ldr r4, =0x12345678; sub sp, #8", "add sp, #8; pop {r4, pc}"),
        ("arm", "push {r4, lr}; sub sp, #8", "add sp, #8; ldr r0, =0x12345678; pop {r4, pc}"),
    ],
)
def test_the_assembler_keeps_the_size_of_what_has_a_code(arch, prolog, epilog):
    asm = Assembler(arch)
    asm.emit("b.eq 9f; nop; nop; 9:" if arch == "arm64" else "beq 9f; nop; 9:")  # this shrinks
    info = ju.UnwindInfo(arch, asm)
    asm.emit(prolog)
    info.infer_codes()
    asm.emit("b 2f; 2: nop")
    info.add_epilog()
    asm.emit(epilog)
    info.infer_codes()
    if "out" in prolog:
        info.add_epilog()
        asm.emit("out: ret" if arch == "arm64" else "out: bx lr")
    info.close()
    info.reserve()
    code = asm.finish()
    assert ju.verify(code[info.start :], info.allocate())
