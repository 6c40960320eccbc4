"""Unwind info from machine code alone."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitunwind as ju
from jitunwind._emit.codes import cached
from tests.support import binaries, emulate
from tests.support.build import assemble
from tests.support.effort import THOROUGH
from tests.support.generate import generate, replay
from tests.support.paths import binary_of, route, wine_is_right
from tests.support.verdicts import verdicts

CHAIN, UNCHAIN = "stp x29, x30, [sp, #-16]!; mov x29, sp", "ldp x29, x30, [sp], #16"
SAVE, LOAD = "str x30, [sp, #-16]!", "ldr x30, [sp], #16"
COOKIES = f"{SAVE}; blr x9; sub sp, sp, #32; nop; add sp, sp, #32; blr x10; {LOAD}; ret"


def spelled(block):
    record = block.decode()
    epilogs = [f"{e.start}: {' '.join(code.raw.hex() for code in e.codes)}" for e in record.epilogs]
    return " | ".join([" ".join(code.raw.hex() for code in record.prolog), *epilogs])


FUNCTIONS = {
    "a leaf": ("arm64", "cbz x0, 1f; ret; 1: nop; ret", " | 12: e4"),
    "a tail call": ("arm64", f"{CHAIN}; blr x0; {UNCHAIN}; .inst 0x14001000", "81 e1 | 12: 81 e4"),
    "a tail call to itself": ("arm64", f"1: {CHAIN}; blr x0; {UNCHAIN}; b 1b", "81 e1 | 12: 81 e4"),
    "alloca": (
        "arm64",
        f"{CHAIN}; sub sp, sp, x0; blr x1; mov sp, x29; {UNCHAIN}; ret",
        "81 e1 | 16: e1 81 e4",
    ),
    "a stack probe": (
        "arm64",
        f"{SAVE}; mov x15, #512; blr x9; sub sp, sp, x15, lsl #4; mov x17, #8192; "
        f"add sp, sp, x17; {LOAD}; ret",
        "d561 e3 e3 c200 | 16: e3 c200 d561 e4",
    ),
    "PAC": (
        "arm64",
        f"hint #27; {SAVE}; blr x0; {LOAD}; hint #31; ret",
        "fc d561 | 12: d561 fc e4",
    ),
    "unrelated instructions": (
        "arm64",
        f"cmp x0, #0; {SAVE}; mov x9, x0; str x19, [sp, #8]; mov x19, #1; ldr x19, [sp, #8]; "
        f"mov x0, #0; {LOAD}; ret",
        "e3 d561 e3 d001 | 20: d001 e3 d561 e4",
    ),
    "an early exit": (
        "arm64",
        f"cbz x0, 1f; {SAVE}; blr x0; {LOAD}; ret; 1: ret",
        "e3 d561 | 12: d561 e4 | 20: e4",
    ),
    "an early exit with a result": (
        "arm64",
        f"cbz x0, 1f; {SAVE}; blr x0; {LOAD}; ret; 1: mov x0, #0; ret",
        "e3 d561 | 12: d561 e4 | 20: e3 e4",
    ),
    "a Thumb early exit": (
        "arm",
        "cbz r0, 1f; push {r4, lr}; blx r1; pop {r4, pc}; 1: movs r0, #0; bx lr",
        "fb d4 | 6: d4 ff | 8: fb fd",
    ),
    "an exit before the prolog": (
        "arm64",
        f"cbnz x0, 1f; ret; 1: {SAVE}; blr x0; {LOAD}; ret",
        "e3 e3 d561 | 16: d561 e4",
    ),
    "a conditional exit before the prolog": (
        "arm",
        "cmp r0, #0; it eq; bxeq lr; push {r4, lr}; blx r1; pop {r4, pc}",
        "fb fb fb d4 | 10: d4 ff",
    ),
    "data before the prolog": (
        "arm64",
        f"b 1f; .long -1; 1: {SAVE}; blr x0; {LOAD}; ret",
        "e3 e3 d561 | 16: d561 e4",
    ),
    "two ways on from one epilog": (
        "arm64",
        f"{SAVE}; blr x0; {LOAD}; cbz x0, 1f; ret; 1: br x0",
        "d561 | 8: d561 e3 e4 | 20: e4",
    ),
    "data": (
        "arm64",
        f"{SAVE}; ldr x0, 1f; b 2f; 1: {LOAD}; ret; ret; {SAVE}; 2: {LOAD}; ret",
        "d561 | 20: e3 e4 | 28: d561 e4",
    ),
    "an epilog that only a funclet returns to": (
        "arm64",
        f"{SAVE}; blr x0; {LOAD}; ret; nop; {LOAD}; ret",
        "d561 | 8: d561 e4 | 20: d561 e4",
    ),
    "a jump table": (
        "arm64",
        f"{SAVE}; cmp w0, #1; b.hi 2f; adr x9, 1f; ldrsw x8, [x9, w0, uxtw #2]; add x8, x9, x8; "
        f"br x8; 1: .long 2f - 1b, 3f - 1b; 2: {LOAD}; ret; 3: {LOAD}; ret",
        "d561 | 36: d561 e4 | 44: d561 e4",
    ),
    "x29 as a plain register": (
        "arm64",
        f"stp x29, x30, [sp, #-32]!; add x29, sp, #16; mov x29, x0; {UNCHAIN[:-2]}32; ret",
        "83 | 12: 83 e4",
    ),
    "the address of a local": (
        "arm",
        "push {r4, lr}; sub sp, #8; mov r4, sp; movs r4, #0; add sp, #8; pop {r4, pc}",
        "d4 02 | 8: 02 d4 ff",
    ),
    "Thumb alloca": (
        "arm",
        "push {r7, lr}; mov r7, sp; sub.w sp, sp, r0; blx r1; mov sp, r7; pop {r7, pc}",
        "ed80 c7 | 10: c7 ed80 ff",
    ),
    "padding with an unused register": (
        "arm",
        "push {r4, r5, lr}; blx r0; pop {r3, r5, pc}",
        "d5 | 4: ed28 ff",
    ),
}


@pytest.mark.parametrize(("arch", "text", "expected"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_inferred(arch, text, expected):
    (block,) = ju.infer(arch, assemble(arch, text), layout="coreclr")
    assert spelled(block) == expected


def test_a_conditional_epilog():
    text = "push {r4, lr}; sub sp, #8; itt eq; addeq sp, #8; popeq {r4, pc}; udf #1"
    (epilog,) = ju.infer("arm", assemble("arm", text))[0].decode().epilogs
    assert (epilog.start, epilog.end, epilog.condition) == (6, 10, "eq")


def test_the_caller_states_what_a_helper_does():
    code, calls = assemble("arm64", COOKIES), {4: -16, 20: 16}
    blocks = ju.infer("arm64", code, helper_calls=calls)
    assert spelled(blocks[0]) == "d561 01 02 | 16: 02 01 d561 e4"
    assert ju.verify(code, blocks, helper_calls=calls).verdict == "proved"
    assert ju.verify(code, blocks).verdict == "unknown"


def test_a_long_function_is_split():
    code = assemble("arm64", f"{CHAIN}; .rept 30; nop; .endr; {UNCHAIN}; ret")
    assert [block.end for block in ju.infer("arm64", code, max_size=64)] == [64, 128, 136]


@pytest.mark.parametrize(
    ("text", "options", "offset", "message"),
    [
        (COOKIES, {}, 4, "may move sp: state how far"),
        (COOKIES, {"helper_calls": {8: -16}}, 8, "it is no call"),
        (COOKIES, {"helper_calls": {4: -8}}, 8, "no code raises sp by 24"),
        (COOKIES, {"helper_calls": [4]}, None, "must map"),
        ("sub sp, sp, x0; brk #1", {}, 0, "unknown amount; keep x29"),
        ("sub sp, sp, #32; add sp, sp, #16; ret", {}, 8, "the caller's sp is at sp.16"),
        (f"{SAVE}; blr x0", {}, 4, "return address lies outside"),
        (f"{SAVE}; .rept 8; nop; .endr; mov x19, #0; {LOAD}; ret", {}, 36, "x19"),
        (f"{SAVE}; adr x0, 1f; blr x1; {LOAD}; ret; 1: sub sp, sp, #32; nop; ret", {}, 28, "`ret`"),
        ("mov x9, x30; mov x30, #0; ret x9", {}, 8, "after `mov x30, #0`.* x30 is in x9"),
        ("mov x19, sp; sub sp, sp, x0; brk #1", {"preserved": ()}, 8, "sp at x19"),
        ("blr x0; brk #1", {"outermost": True}, None, "enter it with lr zero"),
        ("ret; .short 0", {}, None, "6 bytes"),
        ("", {}, None, "0 bytes"),
        ("ret", {"layout": "llvm"}, None, "unknown layout"),
    ],
)
def test_refused(text, options, offset, message):
    with pytest.raises(ju.UnwindError, match=message) as raised:
        ju.infer("arm64", assemble("arm64", text), **options)
    assert raised.value.offset == offset


@pytest.mark.judge
@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_generated_functions_unwind_under_wine(arch):
    tally = Counter()
    for seed in range(200 if THOROUGH else 60):
        function = generate(arch, seed)
        blocks = ju.infer(arch, function.code, max_size=64 if seed % 2 else None)
        found = list(verdicts(emulate.every_state(function), [(b.start, b) for b in blocks]))
        assert "wrong" not in found, function
        tally.update(found)
    assert tally["right"] > 0.9 * tally.total()


@pytest.mark.judge
@pytest.mark.parametrize(
    ("producer", "share", "stride"),
    [("ryujit", 1, 5), ("clang", 0.997, 2), ("rustc", 0.999, 4), ("msvc", 0.879, 1)],
)
def test_real_functions_get_their_producers_rules(producer, share, stride):
    """`python -m benchmarks.infer` takes every function."""
    functions = [f for f in binaries.functions(producer) if f.unwind.is_whole][::stride]
    if not THOROUGH:
        functions, share = functions[::8], 1 - 2 * (1 - share)
    results = [(f, *result) for f in functions if (result := binaries.inferred(f))]
    assert sum(offset is None for *_, offset in results) >= share * len(functions)
    binary = binary_of(producer)
    for function, block, offset in results:
        if offset is not None:
            path = route(binary.program, function.rva, function.rva + offset)
            assert wine_is_right(binary, path, block.shifted(function.rva)), hex(function.rva)


@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_threads_share_the_caches_safely(arch):
    functions = [generate(arch, seed) for seed in range(20)] * 4

    def encode(function):
        return replay(function, infer=True), ju.infer(arch, function.code)

    alone = list(map(encode, functions))
    cached.clear()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode, functions)) == alone
