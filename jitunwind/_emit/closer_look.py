"""Checks what the screen cannot from bits alone: allocations, switches and tail calls."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from jitunwind._analysis import machine
from jitunwind._analysis.jump_tables import cases
from jitunwind._analysis.program import Program, Segment
from jitunwind._analysis.state import Facts, state_of
from jitunwind._analysis.values import Case, Number, Stack
from jitunwind._emit.codes import UnwindCodes
from jitunwind._emit.plain import EMPTY, Frame
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Access, Effect, Fill, Instruction, Move

_LOOK_BACK = 40  # bytes, for the value of a register


class CloserLook:
    """At the suspects that sifting leaves, and at the tail calls. Places count bytes."""

    _moves_sp = False
    _hidden_tables = 0  # how many switches take their table from further back than is looked

    def __init__(
        self,
        arch: Architecture,
        code: bytes,
        frame: Frame,
        shut_words: list[range],
        target_words: list[int],
        stores_by_sp: bool,
    ):
        self._arch, self._code, self._frame, self._stores_by_sp = arch, code, frame, stores_by_sp
        self._shut_words, self._target_words = shut_words, target_words
        self._adrs: list[int] = []  # those that point into the function
        self._switch_adrs: list[int] = []

    def passes(self, suspects: list[int], tails: list[int], epilogs: Sequence[UnwindCodes]) -> bool:
        if not all(map(self._keeps_frame, suspects)):
            return False
        if self._moves_sp and (self._stores_by_sp or not all(map(_resets_sp, epilogs))):
            return False
        # Any other adr might be what points at a hidden table.
        return self._hidden_tables in (0, len(self._adrs)) and all(map(self._leaves, tails))

    def _keeps_frame(self, at: int) -> bool:
        instruction, arch, frame = self._lift(at), self._arch, self._frame
        effect, writes = instruction.effect, instruction.writes
        if writes:
            if arch.chain in writes or not writes & arch.preserved <= frame.saved:
                return False
            if "sp" in writes and not self._only_allocates(instruction, at):
                return False
        if isinstance(effect, Access):
            return effect.load or self._misses_saves(effect, at)
        if instruction.flow in ("return", "computed"):
            return frame is EMPTY or self._is_switch(instruction, at)
        if isinstance(effect, Move) and effect.source == "pc":
            self._adrs += [at] * (0 <= at + effect.constant < len(self._code))
            return at + effect.constant not in self._shut
        return not isinstance(effect, Fill)

    # Stores

    def _misses_saves(self, store: Access, at: int) -> bool:
        arch, frame, offset = self._arch, self._frame, store.offset
        if store.base != "sp" and (store.base != arch.chain or frame.pointer is None):
            return True
        if store.indexed:
            index = self._number_in(store.indexed.register, at, at - _LOOK_BACK)
            if not index or store.indexed.bits != 64:
                return False
            offset += index.value * store.indexed.scale
        stored = arch.preserved.intersection(map(arch.homes.get, store.registers))
        if store.scalable or not stored <= frame.saved:
            return False  # it may be loaded again, with no code to say so
        self._stores_by_sp |= store.base == "sp" and not store.write_back
        depth = (frame.depth if store.base == "sp" else frame.pointer or 0) - offset
        return depth <= 0 or not frame.taken << store.size >> depth & (1 << store.size) - 1

    # Allocations

    def _only_allocates(self, instruction: Instruction, at: int) -> bool:
        """Under a frame pointer sp may go down, if each epilog starts by taking it back."""
        self._moves_sp, frame = True, self._frame
        effect = instruction.effect
        if isinstance(effect, Move) and effect == Move("sp", effect.source):
            return frame.sp_is_free and self._is_below_sp(effect.source or "", at)
        return frame.sp_is_free and self._lowers_sp(effect, at)

    def _is_below_sp(self, register: str, end: int) -> bool:
        """Whether every path has just set it to sp less something, or to zero on an overflow."""
        for at in range(end - 4, max(end - _LOOK_BACK, 0) - 4, -4):
            instruction = self._lift(at)
            if register in instruction.writes and instruction.effect != Move(register):
                between = range(at + 4, end + 4, 4)
                arrivals = sum([self._joins.get(place, 0) for place in between])
                is_entered = arrivals > sum([self._target(each) in between for each in between])
                is_move = isinstance(instruction.effect, Move)
                return is_move and self._lowers_sp(instruction.effect, at) and not is_entered
        return False

    def _lowers_sp(self, effect: Effect | None, at: int) -> bool:
        """Whether it computes sp less a constant, or less a register that may be any size."""
        if isinstance(effect, Access):
            return isinstance(effect.write_back, int) and effect.write_back < 0
        if not isinstance(effect, Move) or effect.source != "sp" or effect.keep >= 0:
            return False
        if not effect.addend:
            return effect.constant <= 0
        size = self._number_in(effect.addend.register, at, at - _LOOK_BACK)
        return effect.addend.scale < 0 and (not size or size.value >= 0)

    # Jumps

    def _is_switch(self, jump: Instruction, end: int) -> bool:
        """Whether it goes to an adr plus an element of a table, and no case is a shut place."""
        floor = end - _LOOK_BACK
        at, total = self._setting(jump.through, end, floor)
        if not isinstance(total, Move) or not total.addend:
            return False
        start, element, scale = total.source, total.addend.register, total.addend.scale
        start_at, origin = self._address_in(start, at, floor)
        if origin is None and total.addend[1:3] == (1, 64):
            start, element = element, start or ""
            start_at, origin = self._address_in(start, at, floor)
        load_at, load = self._setting(element, at, floor)
        if origin is None or not isinstance(load, Access) or not load.indexed:
            return False
        if load.registers != (element,) or not 0 <= origin < len(self._code):
            return False
        table_at, table = self._address_in(load.base, load_at, floor)
        self._switch_adrs += start_at, table_at
        if table is None:
            self._hidden_tables += 1
            return start == jump.through and (start_at, load_at) == (at - 8, at - 4)
        if not 0 <= table < len(self._code):
            return True
        case = Case(table, load.size, load.signed, None, scale, origin)
        for _, target in cases(self._program, case):
            if target is None or not 0 <= target < len(self._code):
                break
            if target in self._shut:
                return False
        return True

    def _leaves(self, at: int) -> bool:
        """Whether an epilog's last instruction goes out of the function, or back to its start."""
        instruction = self._lift(at)
        if not instruction.leaves or instruction.effect:
            return False
        if instruction.distance is None:
            return set(self._switch_adrs).issuperset(self._adrs)
        return instruction.distance == 0 or not 0 < at + instruction.distance < len(self._code)

    # What the instructions that run straight from `floor` to `end` leave in a register

    def _setting(self, register: str | None, end: int, floor: int) -> tuple[int, Effect | None]:
        """The place and the effect of the last one that writes it, or no effect."""
        arch, code = self._arch, self._code
        bit = arch.bits.get(register or "", 0)
        for at in range(end - 4, max(floor, 0) - 4, -4):
            if at in self._shut or at + 4 in self._joins:
                break
            if arch.touches(raw := code[at : at + 4]) & bit:
                instruction = arch.lift(raw)
                if instruction.flow != "next":
                    break
                if register in instruction.writes:
                    return at, instruction.effect
        return floor, None

    def _address_in(self, register: str | None, end: int, floor: int) -> tuple[int, int | None]:
        """The place of the adr that sets it, and where that points."""
        at, effect = self._setting(register, end, floor)
        if isinstance(effect, Move) and effect.source == "pc" and effect.keep == -1:
            return at, at + effect.constant
        return at, None

    def _number_in(self, register: str, end: int, floor: int) -> Number | None:
        at, effect = self._setting(register, end, floor)
        facts: Facts = {"sp": Stack(0)}
        if isinstance(effect, Move):
            for name in filter(None, [effect.source, effect.addend and effect.addend.register]):
                if not (number := self._number_in(name, at, floor)):
                    return None
                facts[name] = number
        elif not isinstance(effect, Access) or effect.base != "pc":
            return None
        state = machine.execute(state_of(self._arch, facts), self._lift(at), self._program, at)
        value = state.facts.get(register)
        return value if isinstance(value, Number) else None

    def _target(self, at: int) -> int:
        """That of a branch, or else -1."""
        instruction = self._lift(at)
        is_branch = instruction.flow in ("branch", "jump")
        return at + instruction.distance if is_branch and instruction.distance else -1

    def _lift(self, at: int) -> Instruction:
        return self._arch.lift(self._code[at : at + 4])

    @cached_property
    def _shut(self) -> set[int]:
        return {4 * word for part in self._shut_words for word in part}

    @cached_property
    def _joins(self) -> Counter[int]:
        return Counter([4 * word for word in self._target_words])

    @cached_property
    def _program(self) -> Program:
        return Program(self._arch, [Segment(0, self._code)], partial=True)


def _resets_sp(epilog: UnwindCodes) -> bool:
    return epilog.decoded()[0].step.kind == "frame"
