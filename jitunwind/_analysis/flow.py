"""The control-flow walker: runs code along every path, until no state changes any more."""

from heapq import heappop, heappush
from itertools import accumulate
from sys import maxsize

from jitunwind._analysis.machine import execute_quickly
from jitunwind._analysis.paths import Arrival, Paths, Setting, TooLateError
from jitunwind._analysis.program import Program
from jitunwind._analysis.state import State, entry_state
from jitunwind._analysis.transfers import NeedsConstantsError, Transfers

__all__ = ["LONGEST_HELPER", "Setting", "Walk", "sp_change"]

LONGEST_HELPER = 128  # bytes


class Walk(Paths):
    """Paths that grow from entry points until they hold all that can be reached.

    Unless it is careful, it tracks constants only along a straight run that turns out to need them.
    It gives up after about `limit` instructions.
    """

    def __init__(self, setting: Setting, base: Paths | None = None, limit: int = maxsize) -> None:
        super().__init__(setting, base)
        self._limit = limit
        self._entries: list[tuple[int | None, int, State]] = []
        self._precise: dict[int, int] = {}  # the start of each such run, and where it needs them

    def enter(self, pc: int, state: State, source: int | None = None) -> "Walk":
        self.start = pc if self.start is None else self.start
        self._entries.append((source, pc, state))
        entries, transfers = self._entries[-1:], Transfers(self, sp_change)
        while True:
            try:
                for entry in entries:
                    self.reach(*entry)
                    self._work(transfers)
                return self
            except TooLateError:
                self.forget()
                entries = self._entries

    def _work(self, transfers: Transfers) -> None:
        setting, pending = self.setting, self.pending
        stretch, origin, code = range(0), 0, b""
        while pending:
            start = heappop(pending)
            if pending and pending[0] == start:
                continue
            if len(self.states) > self._limit:
                self.doubts[start] = "this is too long to be tried as code"
                return
            if start not in stretch:
                stretch = setting.bounds(start) or range(start)
                origin, code = setting.program.segment_at(start) or (start, b"")
            end = min(stretch.stop, start + self._limit)
            if setting.careful or start in self._precise:
                self._run_precisely(transfers, start, end, origin, code)
                continue
            try:
                self._run(transfers, start, end, origin, code)
            except NeedsConstantsError as error:
                # A join inside a Thumb instruction lies on another path than this.
                run = code[start - origin : error.args[0] - origin]
                sizes = map(len, setting.program.arch.each_instruction(run))
                start = max(pc for pc in accumulate(sizes, initial=start) if pc in self.joins)
                self._precise[start] = error.args[0]
                heappush(pending, start)

    def _run(self, transfers: Transfers, pc: int, end: int, origin: int, code: bytes) -> None:
        """Goes straight on until the path ends or joins another. Most of the time is spent here."""
        arch, states, joins = self.setting.program.arch, self.states, self.joins
        lift, touches, state = arch.lift, arch.touches, states[pc]
        while True:
            raw, following = code[(at := pc - origin) : at + 4], pc + 4
            if touches(raw) & state.tracked:
                instruction = lift(raw)
                is_plain = instruction.flow == "next" and not instruction.governs
                after = execute_quickly(state, instruction) if is_plain else None
                if not (after := after or transfers.step(pc, instruction, state, False)):
                    return
                state, following = after, pc + instruction.size
            if following in joins or following >= end:
                self.go(pc, following, state, "fall")
                return
            pc = following
            states[pc] = state

    def _run_precisely(
        self, transfers: Transfers, pc: int, end: int, origin: int, code: bytes
    ) -> None:
        """The same, with constants and without skipping anything."""
        program, careful, state = self.setting.program, self.setting.careful, self.states[pc]
        need = self._precise.get(pc, end)
        while True:
            instruction = program.arch.lift(code[pc - origin : pc - origin + 4])
            if not (after := transfers.step(pc, instruction, state, precise=True)):
                return
            state, following = after, pc + instruction.size
            is_done = pc >= need and not state.has_constants
            if following in self.joins or following >= end or is_done:
                self.go(pc, following, state, "fall")
                return
            self.states[following] = state if careful else state.frame
            if careful:
                self.trail.append(Arrival(pc, following, state))
            elif state.has_constants:
                self.had_constants.add(following)
            pc = following


def sp_change(program: Program, start: int) -> int | None:
    """How far a short routine has moved sp when it returns, if all its returns agree on that.

    A path that leaves it or calls on is taken for a failure path that does not come back.
    """
    if start not in program.callees:
        segment, changes = program.segment_at(start), set()
        if segment:
            own = range(start, min(start + LONGEST_HELPER, segment.address + len(segment.data)))
            setting = Setting(program, lambda at: own if at in own else None, follows_calls=False)
            walk = Walk(setting).enter(start, entry_state(program.arch))
            returns = [each.state for each in walk.exits.values() if each.kind == "return"]
            changes = {None if walk.doubts or state.lost else state.sp for state in returns}
        program.callees[start] = changes.pop() if len(changes) == 1 else None
    return program.callees[start]
