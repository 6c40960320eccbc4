"""Generated functions with any frame are run, and their rules unwind at every instruction.

A failure names its function, such as `program('arm64', 17)`, which has its `source`.
"""

import re

import pytest

import jitunwind as ju
from tests.support.any_frame import program, programs, traits_run
from tests.support.any_frame.machine import trace
from tests.support.any_frame.record import TRAITS
from tests.support.any_frame.rules import accepted, analyze, changed, forgetting
from tests.support.any_frame.unwinders import (
    blocks_in,
    dwarf_unwinder,
    mistakes,
    table_of,
    walker,
    wine_unwinder,
)
from tests.support.effort import THOROUGH
from tests.support.emulate import CALLEE_SAVED

SEEDS = {"arm64": 3000, "arm": 500} if THOROUGH else {"arm64": 50, "arm": 10}
BATCH = 250
BATCHES = {
    f"{arch}-{first}": (arch, range(first, min(first + BATCH, count)))
    for arch, count in SEEDS.items()
    for first in range(0, count, BATCH)
}
each_unwinder = pytest.mark.parametrize(
    "unwinder", [dwarf_unwinder, walker], ids=["pyelftools", "walk"]
)


@pytest.fixture(scope="module", params=BATCHES)
def batch(request):
    """The parts of each program."""
    results = {each: accepted(each) for each in programs(*BATCHES[request.param])}
    asked = sum(was_asked for _, was_asked in results.values())
    print(f"{len(results)} functions, of which {asked} need the targets of a jump that stays")
    return {each: parts for each, (parts, _) in results.items()}


def count_states(programs):
    return sum(len(trace(each).states) for each in programs)


def test_every_trait_is_executed(batch):
    (arch,) = {each.arch for each in batch}
    assert traits_run(batch) == TRAITS[arch]


def test_every_callee_saved_register_is_overwritten(batch):
    (arch,) = {each.arch for each in batch}
    assert set(CALLEE_SAVED[arch]) <= {
        name
        for each in batch
        for state, _ in trace(each).states
        for name, value in state.callers[0].items()
        if state.registers[name] != value
    }


def test_the_rules_are_proved(batch):
    for each, parts in batch.items():
        for part in parts:
            assert ju.verify(part.code, part.rules), each


@each_unwinder
def test_the_caller_is_recovered_at_every_instruction(batch, unwinder):
    found = {each: mistakes(each, unwinder(each, parts)) for each, parts in batch.items()}
    print(f"{count_states(found)} states")
    assert {each: wrong for each, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(100052, id="a subroutine saves lr below an alloca"),
        pytest.param(100065, id="a case lies below an alloca"),
        pytest.param(100147, id="a case with a call leads to a known side exit"),
    ],
)
def test_code_that_fits_a_wrong_frame_too(seed):
    each = program("arm64", seed)
    assert mistakes(each, dwarf_unwinder(each, analyze(each))) == {}


def test_the_walker_keeps_a_frame_pointer_that_is_not_preserved():
    each = program("arm64", 300413)
    assert "x29" not in each.preserved
    assert mistakes(each, walker(each, accepted(each)[0])) == {}


@pytest.mark.judge
def test_wine_recovers_the_caller_wherever_windows_can_say_the_rules(batch):
    found, refusals = {}, []
    for each, parts in batch.items():
        try:
            blocks = blocks_in(table_of(each, parts))
        except ju.UnwindError as error:
            refusals.append(str(error))
        else:
            found[each] = mistakes(each, wine_unwinder(each, blocks))
    print(f"{len(found)} functions have blocks, with {count_states(found)} states")
    assert {each: wrong for each, wrong in found.items() if wrong} == {}
    print(f"Traits without blocks: {sorted(traits_run(batch) - traits_run(found))}")
    assert len(found) >= len(batch) / 4
    for refusal in refusals:
        assert re.match(r"function at 0x\w+: offset 0x\w+: Windows cannot unwind \w+ `", refusal)


@each_unwinder
def test_a_rule_that_forgets_a_register_is_noticed(batch, unwinder):
    noticed, spoil = set(), forgetting("d11")
    for each, parts in [item for item in batch.items() if item[0].preserved is None][:6]:
        careless = [part._replace(rules=changed(part.rules, spoil)) for part in parts]
        noticed.update(*mistakes(each, unwinder(each, careless)).values())
    assert noticed == {"d11"}
