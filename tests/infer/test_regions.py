"""Where one prolog cannot describe a function, `infer` cuts it into regions."""

from collections import Counter
from dataclasses import replace

import pytest

import jitunwind as ju
from tests.support.any_frame import program
from tests.support.any_frame.rules import accepted, options
from tests.support.any_frame.unwinders import mistakes, wine_unwinder
from tests.support.build import assemble
from tests.support.effort import THOROUGH

SEEDS = {"arm64": 1000, "arm": 300} if THOROUGH else {"arm64": 40, "arm": 24}
CHAIN, UNCHAIN = "stp x29, x30, [sp, #-16]!; mov x29, sp", "ldp x29, x30, [sp], #16"
SAVE, LOAD = "stp x19, x20, [sp, #-16]!; mov x19, x0", "ldp x19, x20, [sp], #16"


def inferred(each, **form):
    """The blocks of all parts of a program."""
    parts, was_asked = accepted(each)
    each = replace(each, untold=frozenset()) if was_asked else each
    for span, part in zip(each.parts, parts, strict=True):
        given = options(each, span) | form
        if part.start:
            branch = each.side_exits[part.start]
            parent = next(other for other in reversed(parts) if other.start <= branch)
            given["parent"] = parent.rules.at(branch - parent.start)
        yield from (block.shifted(part.start) for block in ju.infer(each.arch, part.code, **given))


@pytest.mark.judge
@pytest.mark.parametrize("arch", SEEDS)
def test_wine_recovers_the_caller_at_every_instruction(arch):
    tally = Counter()
    for seed in range(SEEDS[arch]):
        each = program(arch, seed)
        form = {"layout": "coreclr", "max_size": 64} if seed % 3 == 2 else {}
        try:
            blocks = list(inferred(each, **form))
        except ju.UnwindError:
            continue
        wrong = mistakes(each, wine_unwinder(each, blocks)).keys()
        if arch == "arm":  # Wine takes the instruction after an epilog for part of it
            wrong -= {b.start + epilog.end for b in blocks for epilog in b.decode().epilogs}
        assert not wrong, each
        tally.update(regions=len(blocks) > len(each.parts), parents=len(each.parts) > 1)
    print(dict(tally))
    assert tally["regions"] >= SEEDS[arch] / 6
    assert tally["parents"] or arch == "arm"


@pytest.mark.parametrize(
    ("arch", "text"),
    [
        ("arm64", "stp x30, x19, [sp, #-16]!; mov x19, x0; blr x1; ldp x30, x19, [sp], #16; ret"),
        (
            "arm64",
            f"{CHAIN}; cbz x0, 1f; {SAVE}; blr x1; {LOAD}; {UNCHAIN}; ret; 1: blr x2; brk #1",
        ),
        ("arm64", f".rept 64; add x0, x0, #1; .endr; {CHAIN}; blr x1; {UNCHAIN}; ret"),
        (
            "arm",
            "push {r4, lr}; blx r0; push {r5}; mov r5, r0; pop {r5}; blx r1; udf #0",
        ),
    ],
)
def test_regions_cover_the_code_and_are_proved(arch, text):
    blocks = ju.infer(arch, code := assemble(arch, text))
    assert len(blocks) > 1
    assert [0, *(each.end for each in blocks)] == [*(each.start for each in blocks), len(code)]
    assert ju.verify(code, blocks)


def test_a_parent_is_the_phantom_prolog():
    parent = ju.Rule(("sp", 16), {"x30": -16})
    code = assemble("arm64", f"{SAVE}; blr x1; {LOAD}; ldr x30, [sp], #16; ret")
    record = ju.infer("arm64", code, parent=parent)[0].decode()
    assert [each.raw.hex() for each in record.phantom] == ["d561"]
    assert [each.step.registers for each in record.prolog] == [("x19", "x20")]


def test_a_register_that_need_not_be_kept_needs_no_code():
    code = assemble("arm64", "mov x9, x19; mov x19, #0; mov x19, x9; ret")
    with pytest.raises(ju.UnwindError, match=r"after `mov x19, #0`.*x19 is in x9.*`preserved`"):
        ju.infer("arm64", code)
    assert ju.infer("arm64", code, preserved=())[0].decode().prolog == ()
