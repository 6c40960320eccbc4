"""Finds the functions of a binary that need an unwind entry and have none.

Without an entry, an unwinder can only take sp for the caller's and lr for the return address. So
each function outside the entries is walked, to see whether that is ever false. So is each entry
that leads to such code, since it may have ended too soon.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import NamedTuple

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.paths import Exit, Paths
from jitunwind._analysis.state import State, entry_state
from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._isa import ARM64, THUMB
from jitunwind._rules import LEAF

_LAST_BYTE_OF_A_CALL = {
    ARM64: re.compile(rb"[\x94-\x97]"),
    THUMB: re.compile(rb"[\xd0-\xdf\xf0-\xff]"),
}
_LAST_BYTE_OF_AN_ARM64_BRANCH = re.compile(rb"[\x14-\x17\x34-\x37\x54\xb4-\xb7]")
# What linkers and the C runtime's start files add to an image. Its author cannot change that.
_OF_THE_TOOLCHAIN = re.compile(
    r"_init|_fini|__do_global_dtors_aux|__do_init|__do_fini|__tailMerge_.*|__imp_load_.*"
)
_MAX_CALLERS = 4  # to look at, before the calls of one place are taken for data


class Missing(NamedTuple):
    """A function with no entry, or too short a one. The message names an instruction as proof."""

    start: int
    end: int
    message: str
    has_call: bool  # outside the entries


def missing_entries(binary: Binary) -> list[Missing]:
    """In address order."""
    return sorted(_Search(binary).run())


def function_end(binary: Binary, start: int) -> int | None:
    """By its entry, its symbol or its code. None if there is no code at `start`."""
    for entry in binary.entries:
        if entry.start == start and entry.end:
            return entry.end
    return _Search(binary).end_of(start)


class _Search:
    """The code of a binary that no entry covers, and the places where functions may start."""

    def __init__(self, binary: Binary) -> None:
        self._binary, self._program, self._data = binary, binary.program, binary.data or ()
        spans = {it.start: it.end for it in binary.entries if it.start is not None}
        # An entry that cannot be read is wrong, and not missing.
        self._unreadable = {start for start, end in spans.items() if not end}
        self._covered = [range(start, end) for start, end in sorted(spans.items()) if end]
        self._gaps = list(_without(binary.code, self._covered))
        self._callers = self._leading_to_gaps(_LAST_BYTE_OF_A_CALL[self._program.arch], "call")
        # An image may be stripped. In an object, a callee without a name may be a subroutine.
        called = self._callers.keys() & binary.names if binary.sections else self._callers
        self._starts = {*binary.functions, *binary.exported, *called, *spans}
        self._borders, self._labels = sorted(self._starts), sorted({*binary.names, *self._callers})

    def run(self) -> Iterator[Missing]:
        reached, jumped_to, done = set[int](), set[int](), set[int]()
        for own in self._entries_before_gaps():
            for pc, state, target in self._ways_into_gaps(self._walk(own)):
                if state.is_frameless and not _holding(self._data, target):
                    jumped_to.add(target)
                elif not state.is_frameless and (found := self._overrun(own, pc, state, target)):
                    reached.update(range(own.stop, found.end, self._program.arch.unit))
                    yield found
                    break
        pending = sorted({*self._starts, *self._labels, *jumped_to})
        while pending:
            start = heappop(pending)
            is_label = start in reached and start not in self._starts
            room = self._room(start, _holding(self._gaps, start))
            if not room or is_label or start in done or self._is_excused(start):
                continue
            walk = self._walk(room)
            if start not in jumped_to and not self._is_code(start, walk):
                continue
            done.add(start)
            walk = self._with_cases(walk, room)
            end, reason = self._end(walk, room), self._reason(walk)
            reached.update(range(start, end, self._program.arch.unit) if reason else walk.states)
            if reason:
                yield Missing(start, end, reason, bool(walk.calls))
            for pc, _, target in self._ways_into_gaps(walk):
                # A thunk or a veneer leads to a function, but a frame may go on anywhere.
                is_function = not reason or target in self._binary.names
                if is_function and self._program.instruction_at(pc).flow in ("branch", "jump"):
                    jumped_to.add(target)
                    heappush(pending, target)

    def _entries_before_gaps(self) -> list[range]:
        """Those that may branch or run on to code that is not known as a function."""
        program, starts = self._program, self._starts
        sources = []
        if program.arch is ARM64:
            branches = self._leading_to_gaps(_LAST_BYTE_OF_AN_ARM64_BRANCH, "branch", "jump")
            sources = [pc for at, found in branches.items() if at not in starts for pc in found]
        for own in self._covered:
            if own.stop not in starts and _holding(self._gaps, own.stop):
                last = own.stop - program.arch.unit
                if program.arch is THUMB or not program.instruction_at(last).leaves:
                    sources.append(last)
        whole = {it.start for it in self._binary.entries if _starts_without_frame(it)}
        found = {_holding(self._covered, pc) for pc in sources}
        return sorted((it for it in found if it and it.start in whole), key=attrgetter("start"))

    def _ways_into_gaps(self, walk: Paths) -> Iterator[tuple[int, State, int]]:
        """From where, in which state and to where. A last branch may have two."""
        for pc, (kind, state, target) in walk.exits.items():
            instruction = self._program.instruction_at(pc)
            taken = self._program.target_of(pc, instruction) if instruction.flow != "call" else None
            for each in {target, taken} if kind in ("jump", "fall") else ():
                if each is not None and each not in walk.states and _holding(self._gaps, each):
                    yield pc, state, each

    def _overrun(self, own: range, pc: int, state: State, target: int) -> Missing | None:
        """For code that goes on in the frame of the entry `own`, but outside it."""

        def bounds(at: int) -> range | None:
            gap = None if at in self._starts else _holding(self._gaps, at)
            return own if at in own else gap and range(at, _next(self._borders, at, gap.stop))

        instruction_at, arch = self._program.instruction_at, self._program.arch
        walk = Walk(Setting(self._program, bounds)).enter(own.start, entry_state(arch))
        if target not in walk.states or instruction_at(target).flow in ("trap", "invalid"):
            return None
        if self._program.target_of(target + 4, instruction_at(target + 4)) == pc + 4:
            return None  # a linker has moved one instruction out, to avoid an erratum
        # A call may never return, and a frame may be lost only to our walk.
        if instruction_at(pc).flow == "call" or state.lost:
            outside = (way_out for at, way_out in walk.exits.items() if at not in own)
            if not any(it.kind in ("return", "jump") and it.state.is_frameless for it in outside):
                return None
        room = bounds(own.stop) or own
        last = max(at for at in walk.states if at in own or at in room)
        message = (
            f"the entry ends too soon: after `{instruction_at(pc).text}` at {pc - own.start:+#x}, "
            "the function goes on in its frame, but in no entry"
        )
        has_call = any(at not in own for at in walk.calls)
        return Missing(own.start, last + instruction_at(last).size, message, has_call)

    def end_of(self, start: int) -> int | None:
        room = self._room(start, _holding(self._binary.code, start))
        return self._end(self._with_cases(self._walk(room), room), room) if room else None

    def _room(self, start: int, within: range | None) -> range:
        """As far as the function at `start` can reach."""
        if within is None or start % self._program.arch.unit:
            return range(0)
        if size := self._binary.functions.get(start):
            # Its size may take in data, but not code that has an entry.
            count = bisect_right(self._covered, start, key=attrgetter("start"))
            following = [each.start for each in self._covered[count : count + 1]]
            segment = self._program.segment_at(start)
            limit = segment.address + len(segment.data) if segment else start
            return range(start, min(start + size, limit, *following))
        return range(start, _next(self._borders, start, within.stop))

    def _walk(self, room: range) -> Paths:
        setting = Setting(self._program, lambda at: room if at in room else None)
        setting.functions = self._callers
        return Walk(setting).enter(room.start, entry_state(self._program.arch))

    def _with_cases(self, walk: Paths, room: range) -> Paths:
        """Code that no branch reaches counts only if a computed jump may, up to the next label."""
        analysis = Analysis(walk)
        is_delimited = self._binary.sections or self._binary.functions.get(room.start)
        jumps = analysis.open_jumps.values()
        if walk.open_tables or any(is_delimited or not state.is_frameless for state in jumps):
            tables, end = {case.table for case in walk.tables}, max(analysis.whole.states)
            while (end := _next(self._labels, end, room.stop)) < room.stop:
                is_subroutine = end in self._callers and end not in self._binary.names
                if end not in tables and not is_subroutine:
                    break
            analysis.guess_gaps([range(room.start, end)])
        whole = analysis.whole.copy()
        whole.doubts = walk.doubts
        for guess in analysis.guesses:  # one that loses the frame needs an entry all the more
            if not guess.fits and guess.reads_as_code and guess.way_in != "a call's return":
                whole.absorb(guess.walk)
        return whole

    def _end(self, walk: Paths, room: range) -> int:
        runs_on = any(kind == "fall" and to == room.stop for kind, _, to in walk.exits.values())
        is_named = room.stop in self._binary.names or not self._binary.sections
        if runs_on and not is_named and (late := _holding(self._covered, room.stop)):
            return late.stop  # its entry opens too late
        if self._binary.functions.get(room.start):
            return room.stop
        last, instruction_at = max(walk.states), self._program.instruction_at
        if any(instruction_at(pc).flow in ("opaque", "invalid") for pc in walk.doubts):
            return _next(self._labels, last, room.stop)
        return min(last + instruction_at(last).size, room.stop)

    def _is_code(self, start: int, walk: Paths) -> bool:
        """Data may have a name, or hold the bits of a call, but not of a call of just that name."""
        binary, program, calls = self._binary, self._program, self._callers.get(start, [])
        if start in binary.functions or (calls and start in binary.names):
            return True
        if _holding(self._data, start) and not calls:
            return False
        if binary.data is not None and binary.sections:
            return True
        if calls:
            is_plain_leaf = not self._reason(walk) and not _leads_on(walk)
            return is_plain_leaf or any(map(self._is_reached, calls[:_MAX_CALLERS]))
        if any(program.instruction_at(pc).flow == "invalid" for pc in walk.doubts):
            return False
        ends = {pc: way_out for pc, way_out in walk.exits.items() if way_out.kind != "fall"}
        ends |= {pc: Exit("computed", state) for pc, (_, state) in walk.open_tables.items()}
        targets = {
            pc: program.target_of(pc, program.instruction_at(pc)) for pc in (*ends, *walk.calls)
        }
        if any(pc in program.relocated or targets[pc] in binary.names for pc in walk.calls):
            return True
        if not ends or not all(it is None or program.segment_at(it) for it in targets.values()):
            return False
        # Almost any bytes are Thumb instructions, but they hardly ever keep a frame.
        return not program.arch.has_narrow_instructions or all(
            self._keeps_frame(walk, pc, way_out) for pc, way_out in ends.items()
        )

    def _keeps_frame(self, walk: Paths, pc: int, way_out: Exit) -> bool:
        (kind, state, target), instruction_at = way_out, self._program.instruction_at
        if kind == "jump" and (target is None or target in self._binary.names):
            return True
        if kind == "return" or state.lost:
            return state.is_frameless
        is_telling = kind == "computed" or instruction_at(pc).size == 4
        if state.arch.link in state.saves:
            return is_telling or "sp" in instruction_at(walk.start or 0).writes
        return is_telling and state.is_frameless

    def _is_reached(self, pc: int) -> bool:
        if pc in self._program.relocated:
            return True
        count = bisect_right(self._borders, pc)
        start = self._borders[count - 1] if count else pc + 1
        room = _holding(self._covered, pc) or self._room(start, _holding(self._gaps, start))
        return pc in room and pc in self._with_cases(self._walk(room), room).states

    def _is_excused(self, start: int) -> bool:
        names = () if self._binary.sections else self._binary.names.get(start, ())
        return start in self._unreadable or any(map(_OF_THE_TOOLCHAIN.fullmatch, names))

    def _reason(self, walk: Paths) -> str | None:
        """None for a leaf. It may spoil a register, since no entry could bring that back."""
        arch, start = self._program.arch, walk.start or 0
        for pc in sorted(walk.states):
            instruction = self._program.instruction_at(pc)
            after = walk.exits[pc].state if pc in walk.exits else None
            after = walk.states.get(pc + instruction.size, after)
            if instruction.flow == "call":
                deed = "calls"
            elif instruction.flow != "next" or after is None or after.is_frameless:
                continue
            elif after.sp != 0 and "sp" in instruction.writes:
                deed = "moves sp"
            elif changed := sorted(instruction.writes & arch.preserved - after.lost):
                deed = f"changes {changed[0]}"
            else:
                continue
            return f"it has no unwind entry, but `{instruction.text}` at {pc - start:+#x} {deed}"
        return None

    def _leading_to_gaps(self, pattern: re.Pattern[bytes], *flows: str) -> dict[int, list[int]]:
        """For each place outside the entries, whatever has the bits of a call or branch to it."""
        program, sources = self._program, defaultdict[int, list[int]](list)
        unit = program.arch.unit
        for stretch in _without(self._binary.code, self._data) if self._gaps else ():
            first = stretch.start + -stretch.start % unit
            code = program.read(first, stretch.stop - first)
            for match in pattern.finditer(code[3::unit]):
                at = match.start() * unit
                if (instruction := program.arch.lift(code[at : at + 4])).flow in flows:
                    target = program.target_of(first + at, instruction)
                    if target is not None and target != first + at:
                        sources[target].append(first + at)
        return {at: found for at, found in sources.items() if _holding(self._gaps, at)}


def _starts_without_frame(entry: UnwindEntry) -> bool:
    if entry.problem:
        return False
    if entry.fde and entry.fde.rules:
        return entry.fde.rules.at(0) == LEAF
    return bool(entry.record and not entry.record.is_fragment)


def _leads_on(walk: Paths) -> bool:
    return bool(walk.open_tables) or any(it.kind != "return" for it in walk.exits.values())


def _next(addresses: Sequence[int], address: int, limit: int) -> int:
    count = bisect_right(addresses, address)
    return min([limit, *addresses[count : count + 1]])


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
