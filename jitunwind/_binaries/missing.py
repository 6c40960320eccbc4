"""Finds the functions of a binary that need an unwind entry and have none.

Without an entry, an unwinder can only take sp for the caller's and lr for the return address. So
each function outside the entries is walked, to see whether that is ever false.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from heapq import heappop, heappush
from operator import attrgetter
from typing import NamedTuple

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.paths import Paths
from jitunwind._analysis.state import entry_state
from jitunwind._binaries.binary import Binary
from jitunwind._isa import ARM64, THUMB

_LAST_BYTE_OF_A_CALL = {
    ARM64: re.compile(rb"[\x94-\x97]"),
    THUMB: re.compile(rb"[\xd0-\xdf\xf0-\xff]"),
}
# What linkers and the C runtime's start files add to an image. Its author cannot change that.
_OF_THE_TOOLCHAIN = re.compile(
    r"_init|_fini|__do_global_dtors_aux|__do_init|__do_fini|__tailMerge_.*|__imp_load_.*"
)
_MAX_CALLERS = 4  # to look at, before the calls of one place are taken for data


class Missing(NamedTuple):
    """A function without an entry. The message names an instruction that makes it need one."""

    start: int
    end: int
    message: str


def missing_entries(binary: Binary) -> list[Missing]:
    """In address order."""
    return list(_Search(binary).run())


def function_end(binary: Binary, start: int) -> int | None:
    """By its entry, its symbol or its code. None if there is no code at `start`."""
    for entry in binary.entries:
        if entry.start == start and entry.end:
            return entry.end
    search = _Search(binary)
    room = search.room(start, _holding(binary.code, start))
    return search.end_of(search.walk(room), room) if room else None


class _Search:
    """The code of a binary that no entry covers, and the places where functions may start."""

    def __init__(self, binary: Binary) -> None:
        self._binary, self._program = binary, binary.program
        spans = {it.start: it.end for it in binary.entries if it.start is not None}
        # An entry that cannot be read is wrong, and not missing.
        self._unreadable = {start for start, end in spans.items() if not end}
        self._covered = [range(start, end) for start, end in sorted(spans.items()) if end]
        self._gaps = list(_without(binary.code, self._covered))
        self._declared = {*binary.functions, *binary.exported}
        self._borders = sorted({*self._declared, *spans})

    def run(self) -> Iterator[Missing]:
        binary, done = self._binary, 0
        pending = sorted({*binary.names, *self._declared, *self._callers})
        seen, labels = set(pending), set[int]()
        found: list[Missing] = []
        while pending:
            start = heappop(pending)
            is_label = start in labels and start not in self._declared
            is_inside = found and found[-1].start <= start < done
            room = self.room(start, _holding(self._gaps, start))
            if not room or is_label or is_inside:
                continue
            walk = self.walk(room)
            if not self._is_code(start, walk):
                continue
            labels.update(walk.states)
            end, reason = self.end_of(walk, room), self._reason(walk)
            if start in self._unreadable or self._is_of_the_toolchain(start):
                continue
            if reason:
                found.append(Missing(start, done := end, reason))
            else:  # a thunk or a veneer leads to a function
                for target in {each.target for each in walk.exits.values() if each.kind == "jump"}:
                    if target is not None and target not in seen:
                        seen.add(target)
                        heappush(pending, target)
        yield from sorted(found)

    def room(self, start: int, within: range | None) -> range:
        """As far as the function at `start` can reach."""
        if within is None or start % self._program.arch.unit:
            return range(0)
        if size := self._binary.functions.get(start):
            # Its size may take in data, but not code that has an entry.
            segment = self._program.segment_at(start)
            limit = segment.address + len(segment.data) if segment else start
            count = bisect_right(self._covered, start, key=attrgetter("start"))
            following = [each.start for each in self._covered[count : count + 1]]
            return range(start, min(start + size, limit, *following))
        borders = self._borders if self._binary.sections else self._borders_of_an_image
        count = bisect_right(borders, start)
        return range(start, min([within.stop, *borders[count : count + 1]]))

    @cached_property
    def _borders_of_an_image(self) -> list[int]:
        """Its symbols may be stripped. In an object, a call that names none is of a subroutine."""
        return sorted({*self._borders, *self._callers})

    def walk(self, room: range) -> Paths:
        """Code that no branch reaches counts only if a computed jump may."""
        setting = Setting(self._program, lambda at: room if at in room else None)
        setting.functions = self._callers
        analysis = Analysis(Walk(setting).enter(room.start, entry_state(self._program.arch)))
        if any(not state.is_frameless for state in analysis.open_jumps.values()):
            analysis.guess_gaps([room])
        return analysis.whole

    def end_of(self, walk: Paths, room: range) -> int:
        if walk.doubts or self._binary.functions.get(room.start):
            return room.stop
        last = max(walk.states)
        return min(last + self._program.instruction_at(last).size, room.stop)

    def _is_code(self, start: int, walk: Paths) -> bool:
        """Data may have a name, and may hold what looks like a call."""
        if start in self._binary.functions:
            return True
        if not self._reason(walk) and not any(it.kind == "jump" for it in walk.exits.values()):
            return True  # nothing follows from it either way
        if start in self._callers and self._is_called(start):
            return True
        if start in self._callers and start not in self._binary.names:
            return False
        is_valid = all(self._program.instruction_at(pc).flow != "invalid" for pc in walk.doubts)
        leaves = (it for it in walk.exits.values() if it.kind != "fall")
        return is_valid and any(
            it.state.sp == 0 and (it.kind != "jump" or self._may_be_code(it.target))
            for it in leaves
        )

    def _may_be_code(self, address: int | None) -> bool:
        return address is None or _holding(self._binary.code, address) is not None

    def _is_called(self, start: int) -> bool:
        return any(map(self._is_reached, self._callers[start][:_MAX_CALLERS]))

    def _is_reached(self, pc: int) -> bool:
        if pc in self._program.relocated:
            return True
        count = bisect_right(self._borders_of_an_image, pc)
        start = self._borders_of_an_image[count - 1] if count else pc + 1
        room = _holding(self._covered, pc) or self.room(start, _holding(self._gaps, start))
        return pc in room and pc in self.walk(room).states

    def _is_of_the_toolchain(self, start: int) -> bool:
        names = () if self._binary.sections else self._binary.names.get(start, ())
        return any(map(_OF_THE_TOOLCHAIN.fullmatch, names))

    def _reason(self, walk: Paths) -> str | None:
        """None for a leaf. It may spoil a register, since no entry could bring that back."""
        arch, start = self._program.arch, walk.start or 0
        for pc in sorted(walk.states):
            instruction = self._program.instruction_at(pc)
            after = walk.states.get(pc + instruction.size) if instruction.flow == "next" else None
            if instruction.flow == "call":
                deed = "calls"
            elif after is None or after.is_frameless:
                continue
            elif after.sp != 0 and "sp" in instruction.writes:
                deed = "moves sp"
            elif changed := sorted(instruction.writes & arch.preserved - after.lost):
                deed = f"changes {changed[0]}"
            else:
                continue
            return f"it has no unwind entry, but `{instruction.text}` at {pc - start:+#x} {deed}"
        return None

    @cached_property
    def _callers(self) -> dict[int, list[int]]:
        """For each place outside the entries, whatever has the bits of a direct call of it."""
        program, callers = self._program, defaultdict[int, list[int]](list)
        unit, pattern = program.arch.unit, _LAST_BYTE_OF_A_CALL[program.arch]
        for stretch in self._binary.code if self._gaps else ():
            first = stretch.start + -stretch.start % unit
            code = program.read(first, stretch.stop - first)
            for match in pattern.finditer(code[3::unit]):
                at = match.start() * unit
                if (instruction := program.arch.lift(code[at : at + 4])).flow == "call":
                    target = program.target_of(first + at, instruction)
                    if target is not None and target != first + at:
                        callers[target].append(first + at)
        return {at: calls for at, calls in callers.items() if _holding(self._gaps, at)}


def _holding(ranges: Sequence[range], address: int) -> range | None:
    count = bisect_right(ranges, address, key=attrgetter("start"))
    return ranges[count - 1] if count and address in ranges[count - 1] else None


def _without(ranges: Sequence[range], holes: Sequence[range]) -> Iterator[range]:
    """Both ascend."""
    done, count = 0, 0
    for each in ranges:
        done = max(done, each.start)
        while count < len(holes) and (hole := holes[count]).start < each.stop:
            if done < hole.start:
                yield range(done, hole.start)
            done, count = max(done, hole.stop), count + 1
        if done < each.stop:
            yield range(done, done := each.stop)
