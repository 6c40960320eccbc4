"""Random changes to right CFI. Running the function, and pyelftools, say which ones do harm."""

from collections import Counter
from dataclasses import replace

import pytest

import jitunwind as ju
from jitunwind import dwarf
from jitunwind._analysis.program import Program, Segment
from jitunwind._verify.rules import verify_function
from tests.support.any_frame import program, trace
from tests.support.any_frame.rules import analyze, options
from tests.support.cfi_changes import Cfi, changes, harm
from tests.support.effort import THOROUGH
from tests.support.emulate import CALLEE_SAVED, CODE

# The largest functions would take most of the time.
SEEDS, CHANGES, MAX_SIZE = (range(500), 20, 480) if THOROUGH else (range(30), 12, 200)


def functions(arch):
    """Those with a caller, whose callees keep whatever they keep themselves."""
    for each in (program(arch, seed) for seed in SEEDS):
        is_kept = {*(each.preserved or ())} <= {*CALLEE_SAVED[arch]}
        if is_kept and not each.outermost and len(each.parts[0]) <= MAX_SIZE:
            yield each


def reports(function, code, rules):
    """With all that a JIT knows, and with only what a file shows, if that is enough."""
    told = options(replace(function, untold=frozenset()), function.parts[0])
    found = {"told": ju.verify(code, ju.Rules(rules.arch, len(code), dict(rules), **told))}
    if function.preserved is None and not function.entries and not function.helper_calls:
        file = Program(rules._arch, [Segment(CODE, code)], works=True)
        for name, calls_only in ("file", False), ("calls", True):
            found[name] = verify_function(file, CODE, rules, is_called=True, calls_only=calls_only)
    return found


def judged(function):
    """What became of each change."""
    part = analyze(replace(function, untold=frozenset()))[0]
    assert not harm(function, Cfi.of(part.rules)).anywhere
    assert all(each.verdict != "wrong" for each in reports(function, *part[1:]).values())
    ran = {state.offset for state, in_call in trace(function).states if not in_call}
    for number, cfi in enumerate(changes(part.rules, function.seed, CHANGES)):
        try:
            (fde,) = dwarf.read_eh_frame(cfi.arch, cfi)
        except ju.UnwindError:
            yield "refused"
            continue
        done = harm(function, cfi)
        yield "harms a call" if done.in_calls else "harmful" if done.anywhere else "harmless"
        for name, report in reports(function, part.code, fde.rules).items():
            case = f"change {number} of {function}, {name}"
            harmed = done.in_calls if name == "calls" else done.anywhere
            assert not (harmed and report), case
            assert not done.in_calls or any(each.affects_call for each in report.findings), case
            wrong = [each for each in report.findings if each.verdict == "wrong"]
            if not harmed and any(each.offset in ran for each in wrong):
                yield "wrong, but no harm was seen"
            elif not done.in_calls and any(
                each.affects_call and each.offset in ran for each in wrong
            ):
                yield "affects a call, but no harm was seen there"


@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_every_harmful_change_is_caught(arch):
    tally = Counter(outcome for each in functions(arch) for outcome in judged(each))
    assert min(tally[each] for each in ("harms a call", "harmful", "harmless")) > 10
    # The runs do not take every path.
    unseen = sum(count for outcome, count in tally.items() if "no harm was seen" in outcome)
    assert unseen <= 0.02 * tally.total()
