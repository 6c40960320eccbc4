"""Finds a frame for every instruction of a function that is taken to work.

The bytes do not show which calls return, nor what leads to a landing pad or to the cases of a table
elsewhere. So each way is tried, and only one in which no frame is lost is taken.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.losses import Loss, keeps_frame
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Paths
from jitunwind._analysis.state import State, join
from jitunwind._errors import UnwindError

_MAX_SUSPECTS = 8  # calls to try as the cause of one loss
_MAX_LOSSES = 64  # that are put down to calls, in one walk
_MAX_FRAMES = 16  # to try at one place
_MAX_MISSES = 32  # in one gap, after which it is taken for data
_MAX_REFUSALS = 64  # places that fit no frame, before later code is no longer asked
_MAX_TRIAL = 1 << 14  # instructions from a place in a gap, since data may well decode


class NeedsCareError(Exception):
    """A quick walk knows too little to refuse, or to rule out that a call returns."""


def cover(setting: Setting, entries: dict[int, State]) -> Analysis:
    """An analysis in which all code is reached. It raises where that cannot be done."""
    walk, refusal = reach(setting, entries)
    if not keeps_frame(walk):
        raise refusal or NeedsCareError
    analysis = Analysis(walk)
    try:
        _Gaps(analysis, *next(iter(entries.items()))).fill()
    except UnwindError as error:
        raise refusal or error from None  # the call did return, and has left this code behind
    return analysis


def reach(setting: Setting, entries: dict[int, State]) -> tuple[Walk, UnwindError | None]:
    """What the branches lead to, and why the frame is lost if every call returns."""

    def run(setting: Setting) -> Walk:
        walk = Walk(setting)
        for pc, state in entries.items():
            walk.enter(pc, state)
        return walk

    return _settled(setting, run)


def _settled(setting: Setting, run: Callable[[Setting], Walk]) -> tuple[Walk, UnwindError | None]:
    """A walk without the returns of calls that lose its frame, and the first such loss."""
    walk, refusal = run(setting), None
    for _ in range(_MAX_LOSSES * setting.careful):
        if keeps_frame(walk):
            break
        loss = Loss(walk)
        refusal = refusal or loss.error
        for call in islice(_suspects(walk, loss), _MAX_SUSPECTS):
            trial = run(replace(setting, no_return={*walk.no_return, call}))
            if keeps_frame(trial) or Loss(trial).pc != loss.pc:
                walk = trial
                break
        else:
            return walk, loss.error
    return walk, refusal


def _suspects(walk: Paths, loss: Loss) -> Iterator[int]:
    """Where a call's return meets another path, dropping it leaves no code unexplained."""
    program = walk.setting.program
    calls = [pc for pc in loss.calls() if pc not in walk.no_return and pc not in program.jumps]
    for pc in calls:
        after = program.past_nop(pc + program.instruction_at(pc).size)
        if after in walk.targets and pc in walk.states:
            yield pc
    yield from calls[:1]


class _Gaps:
    """Adds the code that no branch reaches to an analysis."""

    def __init__(self, analysis: Analysis, start: int, first: State) -> None:
        self._analysis, self._setting, self._first = analysis, analysis.reached.setting, first
        self._program, self._function = self._setting.program, self._setting.bounds(start)

    def fill(self) -> None:
        analysis, refusals = self._analysis, dict[int, UnwindError]()
        for gap in list(analysis.gaps(self._function or range(0), analysis.whole)):
            misses = 0
            for pc in analysis.starts(gap) if len(refusals) < _MAX_REFUSALS else ():
                try:
                    misses += not self._place(pc)
                except UnwindError as error:
                    refusals[pc], misses = error, misses + 1
                if misses >= _MAX_MISSES or len(refusals) >= _MAX_REFUSALS:
                    break
        for pc, refusal in refusals.items():
            if pc not in analysis.whole.states and pc not in analysis.whole.data:
                raise refusal  # no later code has led there either

    def _place(self, pc: int) -> bool:
        """Whether this is code. It raises if so, unless one rule serves all frames that fit."""
        frames, trials = self._frames(), dict[State, tuple[Walk, UnwindError | None]]()
        if allows := self._setting.may_start_in:
            frames = {state: at for state, at in frames.items() if allows(pc, state)} or frames

        def fits(state: State) -> bool:
            trials[state] = trials.get(state) or self._trial(pc, state)
            walk = trials[state][0]
            return self._fits(walk) and (state in frames or self._may_be_entry(pc, walk))

        for fitting in _narrowing(list(frames), self._first, fits, lambda state: trials[state][0]):
            if fitting and (common := reduce(join, fitting)).rule and fits(common):
                if len(fitting) < len(frames) and not self._setting.careful:
                    raise NeedsCareError  # a frame that was ruled out may be the right one
                self._analysis.adopt(trials[common][0])
                return True
        walk, refusal = trials[next(iter(frames), self._first)]
        if not fitting and not self._reads_as_code(pc, walk):
            return False
        if not self._setting.careful:
            raise NeedsCareError
        cause = f"nothing is seen to lead to `{self._program.instruction_at(pc).text}`"
        if fitting:
            ways = " or ".join(f"{frames[state]:#x}" for state in fitting[:2])
            cause += f", and it may run in the frame at {ways}"
        else:
            cause += f", and it fits no frame of this function ({refusal or 'it runs off the end'})"
        raise UnwindError(f"{cause}; say what does with `entries` or `jumps`", offset=pc)

    def _frames(self) -> dict[State, int]:
        """Those of the computed jumps and the calls, each with one place that has it."""
        whole = self._analysis.whole
        calls = {whole.states[pc]: pc for pc in reversed(whole.calls)}
        places = {state: pc for pc, state in self._analysis.open_jumps.items()}
        places |= {after_call(state): pc for state, pc in calls.items()}
        for by_depth in True, False:
            if len(frames := _one_for_each_rule(places, by_depth)) <= _MAX_FRAMES:
                return frames
        cause = "this function has too many frames to try them on code that nothing leads to"
        raise UnwindError(f"{cause}; say what does with `entries` or `jumps`")

    def _trial(self, pc: int, state: State) -> tuple[Walk, UnwindError | None]:
        base = self._analysis.whole
        return _settled(self._setting, lambda each: Walk(each, base, _MAX_TRIAL).enter(pc, state))

    def _fits(self, walk: Paths) -> bool:
        return keeps_frame(walk) and all(
            way_out.kind != "fall" or pc in self._analysis.whole.exits or self._may_end(walk, pc)
            for pc, way_out in walk.exits.items()
        )

    def _may_be_entry(self, pc: int, walk: Paths) -> bool:
        """Behind a call it takes a prolog to tell another function from a faulty epilog."""
        follows_call = self._analysis.whole.call_before(pc) is not None
        return not follows_call or any(state.slots for state in walk.states.values())

    def _may_end(self, walk: Paths, last: int) -> bool:
        return walk.call_before(walk.exits[last].target or 0) is not None

    def _reads_as_code(self, start: int, walk: Paths) -> bool:
        """Data hardly ever is valid instructions up to a call, a return or a branch to code.

        Behind a call less will do, or a fault there would be put down to a call that never returns.
        """
        instruction_at, whole = self._program.instruction_at, self._analysis.whole
        if any(instruction_at(pc).flow == "invalid" for pc in walk.doubts):
            return False
        returns = any(each.kind in ("return", "computed") for each in walk.exits.values())
        joins = not walk.targets.isdisjoint(whole.states)
        is_blamed = (
            call := whole.call_before(start)
        ) is not None and call not in self._program.jumps
        traps = any(instruction_at(pc).flow == "trap" for pc in walk.states)
        return returns or joins or bool(walk.calls) or (is_blamed and not traps)


def _one_for_each_rule(places: dict[State, int], by_depth: bool) -> dict[State, int]:
    """What the states with one rule have in common, and the first place of each."""
    by_rule: dict[object, tuple[State, int]] = {}
    for state, pc in places.items():
        if rule := (state := state.frame).rule:
            key = rule if by_depth else replace(rule, depth=None)
            known, first = by_rule.get(key, (state, pc))
            by_rule[key] = join(known, state), first
    return dict(by_rule.values())


def _narrowing(
    frames: list[State], first: State, fits: Callable[[State], bool], walk: Callable[[State], Paths]
) -> Iterator[list[State]]:
    """Ever fewer frames that some code may run in. If none fits, it may be another entry."""
    yield frames
    yield (frames := [*filter(fits, frames)] or [*filter(fits, [first])])
    yield (frames := [each for each in frames if _leaves_cleanly(walk(each))] or frames)
    yield [each for each in frames if not walk(each).no_return] or frames


def _leaves_cleanly(walk: Paths) -> bool:
    """Whether each branch out of the function that was not known before is a tail call."""
    known = walk.base.exits if walk.base else {}
    new = (way_out for pc, way_out in walk.exits.items() if pc not in known)
    return all(way_out.state.is_restored for way_out in new if way_out.kind == "jump")
