"""The analysis of a whole function: what its branches reach, and guesses at the rest."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from sys import maxsize
from typing import NamedTuple

from jitunwind._analysis.flow import Walk
from jitunwind._analysis.jump_tables import cases
from jitunwind._analysis.paths import Exit, Paths
from jitunwind._analysis.state import State, join, state_of
from jitunwind._analysis.values import Case
from jitunwind._isa.instruction import Instruction

_MAX_FRAMES = 3  # to try at one place
_MAX_MISSES = 32  # in one gap, after which it is taken for data
_MAX_GUESS = 1 << 14  # instructions from a place in a gap, since data may well decode


class Guess(NamedTuple):
    """A walk from a place that no branch is known to lead to."""

    start: int
    walk: Paths
    fits: bool  # it reads as code that keeps its frame, so it counts as part of the function
    way_in: str | None  # what may lead to this very place
    source: int | None = None  # and the instruction that does so

    @property
    def reads_as_code(self) -> bool:
        """Data hardly ever is valid instructions up to a proper end."""
        runs_off = any(each.kind == "fall" for each in self.walk.exits.values())
        return not self.walk.doubts and not runs_off


class Analysis:
    """One function: what a walk from its entries has `reached`, and what that may lead to."""

    def __init__(self, reached: Paths) -> None:
        self._setting, self._program = reached.setting, reached.setting.program
        self.reached = reached
        self.whole: Paths = self.reached  # with the guesses that fit
        self.guesses: list[Guess] = []
        self.way_in: str | None = None  # what may lead to any place that no branch does
        self.open_jumps: dict[int, State] = {}  # the frames in which such a place may be entered
        self._gaps: dict[range, list[range]] = {}
        self._follow_leads(self.reached)

    def guess_gaps(self, stretches: Collection[range]) -> None:
        """Tries what is still unreached: landing pads, cases of a table elsewhere, or data.

        The stretches hold all that has been reached.
        """
        size = sum(map(len, stretches))
        has_gaps = len(self.whole.states) * self._program.arch.unit != size
        self._gaps = {
            each: [*self.gaps(each, self.whole)] if has_gaps else [] for each in stretches
        }
        for gap in chain.from_iterable(self._gaps.values()):
            misses = 0
            for pc in self.starts(gap):
                if (misses := misses + self._guess_at(pc)) >= _MAX_MISSES:
                    break

    def starts(self, gap: range) -> Iterator[int]:
        """Each place in a gap where code may start, unless a guess has covered it by then."""
        pc = gap.start
        while pc < gap.stop:
            instruction = self._program.instruction_at(pc)
            if not (_pads(instruction) or pc in self.whole.states or pc in self.whole.data):
                yield pc
            pc += instruction.size if pc not in self.whole.data else self._program.arch.unit

    def adopt(self, guess: Paths) -> None:
        """Counts a guess as part of the function."""
        if self.whole is self.reached:
            self.whole = self.reached.copy()
        self.whole.absorb(guess)
        self._follow_leads(guess)

    def unreached(self, stretch: range) -> list[range]:
        """What only a guess at a gap has run, or nothing at all, less the traps that pad it."""
        gaps = self._gaps.get(stretch)
        return [
            gap
            for gap in (self.gaps(stretch, self.whole) if gaps is None else gaps)
            if not self._is_padding(gap)
        ]

    def _is_padding(self, gap: range) -> bool:
        code, arch = self._program.read(gap.start, min(len(gap), 64)), self._program.arch
        return len(gap) <= 64 and all(_pads(arch.lift(raw)) for raw in arch.each_instruction(code))

    def gaps(self, stretch: range, walk: Paths) -> Iterator[range]:
        """What a walk has neither run nor seen to be data."""
        states, unit, done = walk.states, self._program.arch.unit, stretch.start
        if all(map(states.__contains__, stretch[::unit])):
            return
        for pc in stretch[::unit]:
            if pc in states or pc in walk.data:
                if done < pc:
                    yield range(done, pc)
                is_wide = unit < 4 and pc in states and self._program.instruction_at(pc).size == 4
                done = max(done, pc + (4 if is_wide else unit))
        if done < stretch.stop:
            yield range(done, stretch.stop)

    def _follow_leads(self, walk: Paths) -> None:
        """Takes the ways on that a walk has left open."""
        for pc in walk.breakpoints:
            self.way_in = self.way_in or "a debugger"
            self.open_jumps[pc] = walk.states[pc]
        for pc, way_out in walk.exits.items():
            if way_out.kind == "computed":
                self.open_jumps[pc] = way_out.state
                self.way_in = self.way_in or f"`{self._program.instruction_at(pc).text}`"
        for call, pc, state, _ in walk.unsure_returns.values():
            self._guess(pc, state, "a call's return", call)
        for pc, (case, state) in walk.open_tables.items():
            self.way_in, self.open_jumps[pc] = "a jump table", state
            self._guess_cases(
                pc, case, state, {other.table for other, _ in walk.open_tables.values()}
            )

    def _guess_cases(self, pc: int, case: Case, state: State, tables: set[int]) -> None:
        """Without a range check a table's end is not certain, so each further case is a guess."""
        seen = set()
        for address, target in cases(self._program, case):
            is_next_table = address != case.table and address in tables
            if target is None or is_next_table or target in self.whole.data:
                return
            if target not in seen and not self._guess_case(pc, target, state):
                return
            seen.add(target)
            if self._setting.bounds(address):
                unit = self._program.arch.unit
                self.whole.data.update(range(address & -unit, address + case.width, unit))

    def _guess_case(self, pc: int, target: int, state: State) -> bool:
        if not self._setting.bounds(target):
            return False
        known = self.whole.states.get(target)
        is_covered = known and not self._setting.careful and join(known, state.frame) is known
        return bool(is_covered) or self._guess(target, state, "a jump table", pc)

    def _guess_at(self, pc: int) -> int:
        """The misses that it counts as: none if the place fits in some frame."""
        first = len(self.guesses)
        for state in islice(self._likely_frames(pc), _MAX_FRAMES):
            if self._guess(pc, state, None, None):
                self.guesses[first:] = [
                    each for each in self.guesses[first:] if each.fits or each.start != pc
                ]
                return 0
            if len(self.guesses[-1].walk.states) > _MAX_GUESS:
                return _MAX_MISSES
        del self.guesses[first + 1 :]
        return 1

    def _likely_frames(self, pc: int) -> Iterator[State]:
        """Those of the computed jumps and calls before a place, and then the deepest of all."""
        whole, seen = self.whole, set()
        nearest = [_nearest(self.open_jumps, pc), _nearest(self.reached.calls, pc)]
        states = [self.open_jumps.get(at) or whole.states[at] for at in nearest if at is not None]
        for state in [*states, None]:
            state = state or max(dict.fromkeys(self.reached.states.values()), key=_depth)
            if (state := _on_landing(state)) not in seen:
                seen.add(state)
                yield state

    def _guess(self, pc: int, state: State, way_in: str | None, source: int | None) -> bool:
        limit = maxsize if way_in else _MAX_GUESS
        walk = Walk(self._setting, self.whole, limit).enter(pc, state, source)
        fits = _fits(walk, state, self.whole)
        self.guesses.append(Guess(pc, walk, fits, way_in, source))
        if fits:
            self.adopt(walk)
        return fits


def _pads(instruction: Instruction) -> bool:
    return instruction.flow in ("trap", "breakpoint") or instruction.is_nop


def _nearest(places: Iterable[int], pc: int) -> int | None:
    ordered = sorted(places)
    return ordered[max(bisect_left(ordered, pc) - 1, 0)] if ordered else None


def _depth(state: State) -> tuple[bool, int, int, int]:
    has_chain = state.owner(state.facts.get(state.arch.chain)) == "sp"
    return not state.lost, len(state.slots), has_chain, -(state.sp or 0)


def _on_landing(state: State) -> State:
    """Only the frame is certain there: whatever was saved may have been used since."""
    arch, facts = state.arch, state.frame.facts
    saved = {state.owner(facts[slot]) for slot in state.slots} - {"sp"}
    kept = {"sp", *arch.tracked, *state.slots}
    spare = {key for key in arch.tracked if state.owner(facts.get(key)) in saved}
    return state_of(arch, {key: facts[key] for key in facts.keys() & kept - spare})


def _fits(walk: Paths, state: State, base: Paths) -> bool:
    if (
        walk.doubts
        or walk.conflicts
        or any(each.lost - state.lost for each in set(walk.states.values()))
    ):
        return False
    return all(
        pc in base.exits or _is_proper_end(walk, way_out, state)
        for pc, way_out in walk.exits.items()
    )


def _is_proper_end(walk: Paths, way_out: Exit, first: State) -> bool:
    if way_out.kind != "fall":
        return way_out.kind == "computed" or way_out.state.is_frameless
    # MSVC ends a region with its epilog, and leaves the return to code that needs no entry.
    took_frame_down = way_out.state.is_frameless and not first.is_frameless
    return took_frame_down or walk.call_before(way_out.target or 0) is not None
