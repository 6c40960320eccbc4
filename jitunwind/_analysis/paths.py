"""What is known of the paths through a function, and what happens where two of them meet."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from heapq import heappush
from typing import Literal, NamedTuple

from jitunwind._analysis.program import Program
from jitunwind._analysis.state import State, join
from jitunwind._analysis.values import Case, Vague
from jitunwind._isa.steps import ALWAYS

_MAX_RESTARTS = 64


@dataclass(slots=True)
class Setting:
    """What stays the same for all walks through one function."""

    program: Program
    # The stretch of the function's code that holds an address, or None if it lies outside.
    bounds: Callable[[int], range | None]
    # A careful walk skips no instruction, keeps constants across branches and leaves a trail.
    careful: bool = False
    # How far some instructions are said to move sp. That is taken only where the code cannot tell.
    claims: Mapping[int, int] = field(default_factory=dict)
    no_return: Collection[int] = ()  # calls that are taken never to return
    follows_calls: bool = True
    # A subroutine inside the function runs in its caller's frame, or apart in one of its own.
    local_calls: Literal["doubted", "inline", "apart"] = "doubted"
    functions: Collection[int] = ()  # entries that may be called like the function's start
    # Whether a table under test is right if code that nothing leads to starts in this state.
    may_start_in: Callable[[int, State], bool] | None = None


class Exit(NamedTuple):
    """A way out of the function, with the state that it leaves in."""

    kind: Literal["return", "jump", "computed", "fall"]
    state: State
    target: int | None = None


class Arrival(NamedTuple):
    """One path's coming from the instruction at `source` to that at `pc`."""

    source: int | None
    pc: int
    state: State
    holds: int = ALWAYS  # inside an IT block, the condition that is true on this path


class TooLateError(Exception):
    """Part of what has been walked rests on a belief that turned out to be false."""


class Paths:
    """The state at each instruction that the function at `start` has reached so far.

    With a `base` they are a guess on top of those paths, which stay as they are.
    """

    def __init__(self, setting: Setting, base: "Paths | None" = None) -> None:
        self.setting, self.base = setting, base
        self.start: int | None = base.start if base else None
        # All this outlasts a restart.
        self.data: set[int] = set(base.data if base else ())  # addresses that the code loads from
        self.taken: set[int] = set()  # addresses that it computes, of data or of code
        self.no_return = set(setting.no_return)
        self._varying: dict[int, Arrival] = {}  # where sp differs between paths
        self._restarts = 0
        self.forget()

    def forget(self) -> None:
        self.states: dict[int, State] = {}
        self.targets: set[int] = set()  # of branches
        self.computed_targets: set[int] = set()  # of jumps through a register
        self.exits: dict[int, Exit] = {}
        self.doubts: dict[int, str] = {}  # instructions that could not be followed, and why
        self.calls: dict[int, int | None] = {}  # how far each moves sp, if that is known
        self.conditions: dict[int, int] = {}  # of the instructions in IT blocks
        # The state in which the jumps through each table are made.
        self.tables: dict[Case, State] = dict(self.base.tables) if self.base else {}
        # Ways in which code may be reached that have not been taken.
        self.open_tables: dict[int, tuple[Case, State]] = {}
        self.unsure_returns: dict[int, Arrival] = {}
        self.breakpoints: list[int] = []
        self.conflicts: list[int] = []  # where paths meet whose frames have nothing in common
        self.trail: list[Arrival] = []
        self.joins: set[int] = self.base.joins if self.base else set(self._varying)
        self.pending: list[int] = []  # a heap of the joins that have to be run from
        # What was run with more than `states` says. That holds only until another path joins.
        self.had_constants: set[int] = self.base.had_constants if self.base else set()

    def copy(self) -> "Paths":
        """One that guesses can be added to."""
        other = Paths(self.setting, self)
        other.absorb(self)
        return other

    def absorb(self, guess: "Paths") -> None:
        self.states |= guess.states
        self.exits |= guess.exits
        self.calls |= guess.calls
        self.conditions |= guess.conditions
        self.tables |= guess.tables
        self.data |= guess.data
        self.taken |= guess.taken
        self.no_return |= guess.no_return
        self.trail += guess.trail if guess.conditions else []

    def call_before(self, address: int) -> int | None:
        """The call that returns to an address, perhaps over the nop that pads it."""
        program = self.setting.program
        for pc in range(address - program.arch.unit, address - 10, -program.arch.unit):
            if pc in self.calls:
                after = pc + program.instruction_at(pc).size
                return pc if address in (after, program.past_nop(after)) else None
        return None

    def mark(self, kind: set[int], address: int, size: int) -> None:
        """Notes that bytes may be data. If a call was taken to return there, that was rash."""
        unit = self.setting.program.arch.unit
        for at in range(address & -unit, address + size, unit):
            if at not in kind and self.setting.bounds(at):
                kind.add(at)
                if at in self.states and self.call_before(at) is not None:
                    self._restart(at)

    def go(self, pc: int, target: int | None, state: State, kind: Literal["jump", "fall"]) -> None:
        """Takes a path on to its next instruction, or out of the function."""
        is_tail_call = target == self.start and kind == "jump" and state.is_frameless
        if target is None or is_tail_call or not self.setting.bounds(target):
            self.exits[pc] = Exit(kind, state, target)
            return
        if kind == "jump":
            self.targets.add(target)
        self.reach(pc, target, state)

    def reach(self, source: int | None, pc: int, state: State) -> None:
        """Joins a path with those that came before. If it adds nothing to them, it ends."""
        careful = self.setting.careful
        merged = state = state if careful else state.frame
        known = self.states.get(pc) or (self.base and self.base.states.get(pc))
        if known and known is not state:
            merged = join(known, state)
            if merged is not known and not self._admits(Arrival(source, pc, state), known, merged):
                return
        if careful:
            self.trail.append(Arrival(source, pc, state))
        if pc in self._varying:
            self.trail.append(self._varying[pc])
            merged = merged.but("sp", Vague.SOMEWHERE)
        self.joins.add(pc)
        if merged is not known or pc in self.had_constants:
            self.had_constants.discard(pc)
            self.states[pc] = merged
            heappush(self.pending, pc)

    def _admits(self, arrival: Arrival, known: State, merged: State) -> bool:
        """Whether a path may join those before it, although it takes something from their state."""
        _, pc, state, _ = arrival
        if merged.lost and merged.lost - known.lost - state.lost:
            # No table fits both paths. That is usual after a call that never returns.
            call = self.call_before(pc)
            if call is not None and self._may_not_return(call, merged):
                self.no_return.add(call)
                self._restart(pc)
            self.conflicts.append(pc)
        if self.base and pc in self.base.states and merged.lost - known.lost:
            self.conflicts.append(pc)
            self.trail.append(arrival)
            return False  # a bad guess need not be followed through the whole function
        is_split = known.sp is not None and state.sp is not None and merged.sp is None
        if is_split and pc not in self.pending and pc not in self._varying:
            # What was walked from here took sp to be the same in each round of a loop.
            self._varying[pc] = arrival
            self._restart(pc)
        return True

    def _may_not_return(self, call: int, merged: State) -> bool:
        program = self.setting.program
        if call in self.no_return or call in program.jumps:
            return False
        # A quick walk forgets a register once it is saved, so that may only seem to be lost.
        is_certain = self.setting.careful or not merged.lost.isdisjoint(("sp", program.arch.link))
        return is_certain or not program.works

    def _restart(self, pc: int) -> None:
        if self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            raise TooLateError
        self.doubts[pc] = "the function's control flow is too tangled to follow"
