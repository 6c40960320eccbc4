"""Finds a frame for every instruction of a function that is taken to work.

The bytes do not show which calls return, nor what leads to a landing pad or to the cases of a table
elsewhere. So each way is tried, and only one in which no frame is lost is taken.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.function import Analysis, on_landing
from jitunwind._analysis.losses import Loss, keeps_frame
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Paths
from jitunwind._analysis.state import State, join
from jitunwind._errors import UnwindError

_MAX_SUSPECTS = 8  # calls to try as the cause of one loss
_MAX_LOSSES = 64  # that are put down to calls, in one walk
_MAX_FRAMES = 16  # to try at one place
_MAX_MISSES = 32  # in one gap, after which it is taken for data
_MAX_TRIAL = 1 << 14  # instructions from a place in a gap, since data may well decode


class NeedsCareError(Exception):
    """A quick walk knows too little to refuse, or to rule out that a call returns."""


def cover(setting: Setting, entries: dict[int, State]) -> Analysis:
    """An analysis in which all code is reached. It raises where that cannot be done."""

    def walk_from_entries(setting: Setting) -> Walk:
        walk = Walk(setting)
        for pc, state in entries.items():
            walk.enter(pc, state)
        return walk

    walk, refusal = _settled(setting, walk_from_entries)
    if not keeps_frame(walk):
        raise refusal or NeedsCareError
    analysis = Analysis(walk)
    try:
        _Gaps(analysis, entries[0]).fill()
    except UnwindError as error:
        raise refusal or error from None  # the call did return, and has left this code behind
    if not setting.careful and analysis.whole.no_return:
        raise NeedsCareError
    return analysis


def _settled(setting: Setting, run: Callable[[Setting], Walk]) -> tuple[Walk, UnwindError | None]:
    """A walk without the returns of calls that lose its frame, and the last such loss."""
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

    def __init__(self, analysis: Analysis, first: State) -> None:
        self._analysis, self._setting, self._first = analysis, analysis.reached.setting, first
        self._program = self._setting.program

    def fill(self) -> None:
        analysis, whole = self._analysis, self._setting.bounds(0) or range(0)
        refusals: dict[int, UnwindError] = {}
        for gap in list(analysis.gaps(whole, analysis.whole)):
            for pc in islice(self._misses(gap, refusals), _MAX_MISSES):
                assert pc in gap
        for pc, refusal in refusals.items():
            if pc not in analysis.whole.states and pc not in analysis.whole.data:
                raise refusal

    def _misses(self, gap: range, refusals: dict[int, UnwindError]) -> Iterator[int]:
        for pc in self._analysis.starts(gap):
            try:
                if not self._place(pc):
                    yield pc
            except UnwindError as error:
                refusals[pc] = error  # unless later code turns out to lead here
                yield pc

    def _place(self, pc: int) -> bool:
        """Whether this is code. It raises if so, unless just one frame fits."""
        frames = self._frames()
        trials = {state: self._trial(pc, state) for state in frames}
        fitting = [state for state, (walk, _) in trials.items() if self._fits(walk)]
        if not fitting and self._first not in trials:
            trials[self._first] = self._trial(pc, self._first)
            fitting = [self._first] if self._fits(trials[self._first][0]) else []
        fitting = [state for state in fitting if _leaves_cleanly(trials[state][0])] or fitting
        if len(fitting) == 1:
            self._analysis.adopt(trials[fitting[0]][0])
            return True
        walk, refusal = next(iter(trials.values()))
        if not fitting and not self._reads_as_code(walk):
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
        whole, by_rule = self._analysis.whole, dict[object, tuple[State, int]]()
        calls = {whole.states[pc]: pc for pc in reversed(whole.calls)}
        places = {state: pc for pc, state in self._analysis.open_jumps.items()}
        for state, pc in (places | {after_call(state): pc for state, pc in calls.items()}).items():
            if rule := (state := on_landing(state)).rule:
                key = replace(rule, depth=None)
                known, first = by_rule.get(key, (state, pc))
                by_rule[key] = join(known, state), first
        if len(by_rule) > _MAX_FRAMES:
            cause = "this function has too many frames to try them on code that nothing leads to"
            raise UnwindError(f"{cause}; say what does with `entries` or `jumps`")
        return dict(by_rule.values())

    def _trial(self, pc: int, state: State) -> tuple[Walk, UnwindError | None]:
        base = self._analysis.whole
        return _settled(self._setting, lambda each: Walk(each, base, _MAX_TRIAL).enter(pc, state))

    def _fits(self, walk: Paths) -> bool:
        return keeps_frame(walk) and all(
            way_out.kind != "fall" or pc in self._analysis.whole.exits or self._may_end(walk, pc)
            for pc, way_out in walk.exits.items()
        )

    def _may_end(self, walk: Paths, last: int) -> bool:
        return walk.call_before(walk.exits[last].target or 0) is not None

    def _reads_as_code(self, walk: Paths) -> bool:
        """Data hardly ever is valid instructions up to a call, a return or a branch to code."""
        flows: Iterable[str] = (self._program.instruction_at(pc).flow for pc in walk.doubts)
        returns = any(each.kind in ("return", "computed") for each in walk.exits.values())
        joins = not walk.targets.isdisjoint(self._analysis.whole.states)
        return "invalid" not in flows and (returns or joins or bool(walk.calls))


def _leaves_cleanly(walk: Paths) -> bool:
    """Whether each branch out of the function is a tail call."""
    jumps = (way_out.state for way_out in walk.exits.values() if way_out.kind == "jump")
    return all(state.is_frameless for state in jumps)
