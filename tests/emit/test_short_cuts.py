"""Plain frames and the screen of a body only save time: the general checks must agree."""

import random

import numpy as np
import pytest

import jitunwind as ju
from jitunwind._emit import final, fragment, plain
from jitunwind._emit.codes import cached
from jitunwind._isa import ARM64
from jitunwind._isa.arm64.body import screen_for, sift, slot_bit
from jitunwind._isa.instruction import Access, Fill
from tests.support import binaries
from tests.support.build import assemble, build
from tests.support.effort import THOROUGH
from tests.support.generate import generate


def outcome(arch, prolog, body, epilog):
    code = ju.CodeBuffer()
    info = ju.UnwindInfo(arch, code)
    try:
        for part in (prolog, epilog):
            for instruction, unwind_code in part:
                code.write(instruction)
                if unwind_code:
                    info.add_code(unwind_code)
            if part is prolog:
                code.write(body)
                info.add_epilog()
        info.close()
        return info.allocate()
    except ju.UnwindError as error:
        return str(error)


def shuffled_frames(arch, count):
    """Generated frames in which some instructions, with their codes, are swapped or left out."""
    rng = random.Random(arch)
    functions = [generate(arch, seed) for seed in range(60)]
    lines = {
        function: [
            [(function.code[each.start : each.end], each.code) for each in part]
            for part in (function.prolog, function.epilogs[-1].instructions)
        ]
        for function in functions
    }
    for _ in range(count):
        parts = [list(part) for part in lines[rng.choice(functions)]]
        for _ in range(rng.choice([0, 1, 1, 2])):
            which = rng.randrange(2)
            other = rng.choice([parts, lines[rng.choice(functions)]])[which]
            at = rng.randrange(len(parts[which]) + 1)
            parts[which][at : at + rng.randrange(2)] = rng.sample(
                other, min(len(other), rng.randrange(2))
            )
        yield parts[0], assemble(arch, "nop"), parts[1]


@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_plain_frames_end_as_they_do_under_the_general_check(arch, monkeypatch):
    frames = list(shuffled_frames(arch, 800))
    quick = [outcome(arch, *frame) for frame in frames]
    monkeypatch.setattr(plain, "step_of", lambda *_: None)
    cached.clear()
    general = [outcome(arch, *frame) for frame in frames]
    cached.clear()
    assert quick == general
    assert 200 < sum(isinstance(each, str) for each in quick) < 600


FRAMES = [
    "",
    "sub sp, sp, #32",
    "stp x29, x30, [sp, #-32]!; str x19, [sp, #16]; mov x29, sp",
    "stp d8, d9, [sp, #-48]!; stp x29, x30, [sp, #16]; add x29, sp, #16; sub sp, sp, #16",
    "stp x29, x30, [sp, #-16]!; mov x29, sp; stp x19, x20, [sp, #-16]!",
]
UNDO = {"sub": "add", "stp": "ldp", "str": "ldr"}
BODIES = """
    nop; ret; br x9; br x30; blr x9; bl #4096; b #{d}; cbz x0, #{d}; b.ne #{d}; tbz x0, #1, #{d}
    adr x9, #{d}; mov x9, x{r}; mov x{r}, x9; mov x{r}, #1; add x{r}, sp, #{n}; mov sp, x9
    add x9, x29, #{n}; sub sp, sp, #{n}; add sp, sp, #{n}; sub sp, sp, x9; mov x9, #{n}; hint #27
    str x{r}, [sp, #{n}]; ldr x{r}, [sp, #{n}]; stur w0, [x29, #-{n}]; str q0, [x29, x9]; hint #31
    stp x0, x{r}, [x29, #{n}]; ldp x0, x{r}, [sp], #{n}; str x{r}, [sp, #-16]!; str x0, [x9]
    str d{f}, [sp, #{n}]; ldr d{f}, [sp, #{n}]; fmov d0, d{f}; fmov d{f}, d0; fmov x{r}, d0
    mov x9, #-{n}; sub x9, sp, #{n}; sub x9, sp, x9; mov x9, xzr; mov x10, x9; mov sp, x9
    stxr w{r}, x0, [x1]; stlr x0, [sp]; ldr x0, [x{r}], #8; st1 {{v0.2d, v1.2d}}, [sp]
"""


def undone(instruction):
    if instruction.startswith(("mov", "add")):
        return "sub sp, x29, #16" if "#16" in instruction else "mov sp, x29"
    return (UNDO[instruction[:3]] + instruction[3:]).replace(", #-", "], #").replace("]!", "")


def random_body(rng):
    forms = [each.strip() for each in BODIES.strip().replace("\n", ";").split(";")]
    operands = {"r": rng.choice([1, 19, 21, 29, 30]), "f": rng.choice([8, 10])}
    return [
        rng.choice(forms).format(d=4 * rng.randint(-5, 6), n=16 * rng.randrange(4), **operands)
        for _ in range(rng.randint(1, 4))
    ]


def random_functions(count):
    rng = random.Random(1)
    for _ in range(count):
        prolog = [*filter(None, rng.choice(FRAMES).split("; "))]
        epilog = [undone(each) for each in reversed(prolog)]
        if rng.random() < 0.5 and epilog[1:] and "x29, #16" in epilog[1]:
            del epilog[0]
        ending = rng.choice(["ret", "ret", "br x9", "b #-20", "b #4096"])
        lines = [*(f"{each} => ?" for each in prolog), "nop", *random_body(rng), "epilog"]
        yield "\n".join([*lines, *(f"{each} => ?" for each in epilog), ending])


@pytest.fixture
def verdicts(monkeypatch):
    """What the screen would have said of each function, which is analysed all the same."""
    screen, passed = final.is_harmless, []
    monkeypatch.setattr(fragment, "is_harmless", lambda *given: passed.append(screen(*given)))
    monkeypatch.setattr(final, "is_harmless", lambda *_: False)
    return passed


def passes_both(verdicts, emit, case):
    """Whether the screen passes a function. The analysis must then pass it too."""
    verdicts[:] = [False]
    try:
        emit(case)
    except ju.UnwindError as error:
        if verdicts[-1]:
            pytest.fail(f"{error}\n{case}")
    return verdicts[-1]


def allocate(listing):
    return build("arm64", listing)[0].allocate()


def test_what_the_screen_passes_the_analysis_passes_too(verdicts):
    passed = [
        passes_both(verdicts, allocate, listing)
        for listing in random_functions(6000 if THOROUGH else 800)
    ]
    assert 0.2 < sum(passed) / len(passed) < 0.8


PUSH, POP = "stp x29, x30, [sp, #-16]!", "ldp x29, x30, [sp], #16"
LARGE_FRAMES = [  # a prolog, the start of the body, and an epilog
    (
        f"{PUSH}; mov x15, #512; bl #4096; sub sp, sp, x15, lsl #4",
        "nop",
        f"add sp, sp, #8192; {POP}",
    ),
    (
        f"mov x9, #8192; sub sp, sp, x9; {PUSH}; mov x29, sp",
        "nop",
        f"{POP}; mov x9, #8192; add sp, sp, x9",
    ),
    (f"{PUSH}; mov x29, sp", "sub sp, sp, #32", f"add sp, sp, #32; {POP}"),
    (f"{PUSH}; mov x29, sp", "sub sp, sp, #4096; sub sp, sp, #16", f"mov sp, x29; {POP}"),
    (f"{PUSH}; mov x29, sp", "nop", "mov sp, x29; ldp x29, x30, [sp]; add sp, sp, #16"),
]


def large_frame(middle, prolog, body, epilog):
    def described(text):
        return [f"{each} => ?" for each in text.split("; ")]

    return [*described(prolog), *body.split("; "), *middle, "epilog", *described(epilog), "ret"]


@pytest.mark.parametrize("frame", LARGE_FRAMES)
def test_the_screen_takes_frames_that_are_not_plain(frame, verdicts):
    listing = "\n".join(large_frame(["bl #4096"], *frame))
    assert passes_both(verdicts, allocate, listing)


def test_the_analysis_agrees_on_frames_that_are_not_plain(verdicts):
    rng, passed = random.Random(2), []
    for _ in range(6000 if THOROUGH else 300):
        lines = large_frame(random_body(rng)[:2], *rng.choice(LARGE_FRAMES))
        if rng.random() < 0.5:
            at, other = rng.randrange(len(lines)), large_frame([], *rng.choice(LARGE_FRAMES))
            lines[at : at + rng.randrange(2)] = rng.sample(other, rng.randrange(2))
        listing = "\n".join(lines)
        passed.append(passes_both(verdicts, allocate, listing))
    assert 0.1 < sum(passed) / len(passed) < 0.8


@pytest.mark.parametrize("producer", ["ryujit", "clang", "rustc"])
def test_the_analysis_agrees_on_real_functions_with_a_word_changed(producer, verdicts):
    rng, passed = random.Random(producer), []
    functions = [each for each in binaries.plain_functions(producer) if len(each.code) < 400]
    for function in rng.choices(functions, k=10_000 if THOROUGH else 100):
        words = np.frombuffer(function.code, "<u4").copy()
        at = rng.choice(np.flatnonzero(list(screen_for(frozenset())(function.code))))
        flipped = words[at] ^ 1 << rng.randrange(32)
        words[rng.choice([at, rng.randrange(len(words))])] = rng.choice([flipped, words[at]])
        changed = function._replace(code=words.tobytes())
        passed.append(passes_both(verdicts, binaries.replay, changed))
    assert 0.2 < sum(passed) / len(passed) < 0.9


@pytest.mark.parametrize("saved", [(), ("x29", "x30"), ("x19", "x30", "d8")])
def test_a_word_that_is_no_suspect_concerns_no_frame(saved):
    rng = random.Random(len(saved))
    frame_fields = [0, 29, 31, 29 << 5, 31 << 5, 29 << 10, 29 << 16]
    words = [rng.getrandbits(32) for _ in range(6000)]
    words = [word & ~0x3FF | rng.choice(frame_fields) if word & 1 << 10 else word for word in words]
    raws = [word.to_bytes(4, "little") for word in words]
    guarded = {"sp", "x29"} | ({"x30"} - set(saved))
    for raw, suspect in zip(raws, screen_for(frozenset(saved))(b"".join(raws)), strict=True):
        instruction = ARM64.lift(raw)
        effect, jumps = instruction.effect, instruction.flow in ("branch", "jump")
        if jumps:
            assert sift(raw, [0], 0) == ([instruction.distance // 4], [], False)
        stores = isinstance(effect, Fill) or (isinstance(effect, Access) and not effect.load)
        concerns = jumps or instruction.leaves or guarded & instruction.writes
        assert suspect or not (concerns or (stores and effect.base in ("sp", "x29"))), raw.hex()


def test_sifting_leaves_each_store_to_what_is_guarded():
    rng, count = random.Random(3), 0
    for _ in range(6000):
        word = rng.getrandbits(32) & ~0x1A00_03E0 | rng.choice([0x2800_03A0, 0x3800_03E0])
        word ^= rng.choice([0, 0x40])
        instruction = ARM64.lift(raw := word.to_bytes(4, "little"))
        access, guards = instruction.effect, [ARM64.bits[name] for name in instruction.writes]
        if isinstance(access, Access) and not access.load:
            count += 1
            guards += [slot_bit(access.base, access.offset + n) for n in range(access.size)]
            guards += [ARM64.bits[ARM64.homes[name]] for name in access.registers if name]
        for guard in set(guards):
            assert sift(raw, [0], guard | ARM64.bits["sp"])[1] == [0], instruction.text
    assert count > 500
