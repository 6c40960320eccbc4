"""GCC's unwinder, which keeps the registered sections in a list, or from version 13 in a tree.

https://gcc.gnu.org/git/?p=gcc.git;a=blob;f=libgcc/unwind-dw2-fde.c
"""

import ctypes
import struct
import time
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitunwind._rules import LEAF, Rules
from jitunwind.dwarf import eh_frame
from jitunwind.host._function import Function, Unwinder
from jitunwind.host._memory import Buffer, function

_POINTER = ctypes.c_void_p
_Range, _RANGE_IN_FDE = ctypes.c_uint64 * 2, 8  # the start and the length of an FDE's code
_PAGE = 4096
_GROUP_LIMIT = 512  # functions: an update sorts one group, and every look-up walks past all
_OBJECT_SIZE = 64  # at least that of libgcc's `struct object`
_GRACE = 10.0  # seconds


def libgcc(library: ctypes.CDLL) -> Unwinder:
    """A tree notes a section's range when it is registered, and a list reads it every time."""
    calls, room = _Calls(library), Buffer(bytes(8))
    frames = eh_frame(Rules("arm64", 8, {0: LEAF}), address=room.address)
    probe = _Piece(Buffer(bytes(frames)), frames.fde_offsets[0], room.address, room.address + 4)
    probe.call(calls.register)
    has_list = calls.finds(room.address + 4)
    probe.call(calls.deregister)
    probe.section.free()
    room.free()
    return ListLibgcc(calls) if has_list else TreeLibgcc(calls)


class _Calls:
    """The functions of one copy of libgcc."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.register = function(library, "__register_frame", None, _POINTER)
        self.deregister = function(library, "__deregister_frame", None, _POINTER)
        self.register_array = function(
            library, "__register_frame_info_table", None, _POINTER, _POINTER
        )
        self.deregister_array = function(library, "__deregister_frame_info", None, _POINTER)
        self._find = function(library, "_Unwind_Find_FDE", _POINTER, _POINTER, _POINTER)
        self._bases = (_POINTER * 3)()

    def finds(self, pc: int) -> bool:
        return bool(self._find(pc, self._bases))


class _Piece(NamedTuple):
    """A copy of a function's section, which serves its code from `start` up to `end`."""

    section: Buffer
    fde_offset: int
    start: int
    end: int

    def call(self, action: Callable[[int], None]) -> None:
        """The FDE shows the piece's range only for so long: its CFI and LSDA count from its own."""
        field = _Range.from_address(self.section.address + self.fde_offset + _RANGE_IN_FDE)
        whole = field[0], field[1]
        field[0], field[1] = self.start, self.end - self.start
        action(self.section.address)
        field[0], field[1] = whole


class TreeLibgcc:
    """A section for each function, since a look-up takes no lock and must not meet a change.

    Versions 13.1 to 14.2 keep the bounds of removed ranges as keys of the tree, and lose what lies
    above such a key in a later range (https://gcc.gnu.org/PR119151). So that range is cut there.
    """

    def __init__(self, calls: _Calls) -> None:
        self._calls = calls
        self._pieces: dict[int, list[_Piece]] = {}

    def replace(self, removed: Sequence[Function], added: Sequence[Function]) -> list[Function]:
        for each in removed:
            for piece in self._pieces.pop(each.address):
                self._deregister(piece)
        return [each for each in added if not self._add(each)]

    def _add(self, function: Function) -> bool:
        pieces = self._pieces[function.address] = []
        start, end, finds = function.address, function.end, self._calls.finds
        while start < function.end:
            piece = _Piece(Buffer(function.eh_frame), function.fde_offset, start, end)
            piece.call(self._calls.register)
            if finds(end - 1):
                pieces.append(piece)
                start, end = end, function.end
                continue
            end = start + bisect_left(range(start, end - 1), True, key=lambda pc: not finds(pc))
            self._deregister(piece)
            if end == start:
                return False
        return True

    def _deregister(self, piece: _Piece) -> None:
        piece.call(self._calls.deregister)
        piece.section.free()


class _Group(NamedTuple):
    """Neighbouring functions that are one object of libgcc's list."""

    start: int
    end: int
    rows: NDArray[np.uint64]  # each function's address, end and section
    array: Buffer  # of pointers to the sections
    record: Buffer  # the `struct object`


class ListLibgcc:
    """Few objects, since every frame of every backtrace in the process walks their list.

    A look-up tries only the last object that starts at or below its pc. So a group spans no page
    that another JIT may own, and its successor is in place before it goes.
    """

    def __init__(self, calls: _Calls) -> None:
        self._calls, self._limit = calls, _GROUP_LIMIT
        self._sections: dict[int, Buffer] = {}
        self._groups: list[_Group] = []
        self._spare_records: deque[tuple[float, Buffer]] = deque()
        # libgcc ignores an array that starts with 32 zero bits, as a pointer can. This one cannot.
        self._empty_section = Buffer(bytes(8)).address + 4

    def replace(self, removed: Sequence[Function], added: Sequence[Function]) -> list[Function]:
        dropped = [self._sections.pop(each.address) for each in removed]
        changes = {each.address: (each.address, each.end, 0) for each in removed}
        for each in added:
            section = self._sections[each.address] = Buffer(each.eh_frame)
            changes[each.address] = each.address, each.end, section.address
        self._apply(sorted(changes.values()))
        for section in dropped:
            section.free()
        lost = [each for each in added if not self._calls.finds(each.end - 1)]
        if lost and self._limit > 1:
            self._give_up_groups()
            lost = [each for each in lost if not self._calls.finds(each.end - 1)]
        return lost

    def _apply(self, changes: list[tuple[int, int, int]]) -> None:
        """Takes the rows that fall to each group in turn. One without a section is a removal."""
        groups = self._groups
        while changes:
            above = bisect_right(groups, changes[-1][0], key=attrgetter("start"))
            first = bisect_left(changes, (groups[above - 1].start,)) if above else 0
            batch, changes[first:] = changes[first:], []
            low = above - (above > 0 and not _are_apart(groups[above - 1].end, batch[0][0]))
            count = sum(len(group.rows) for group in groups[low : above + 1])
            joins_next = above < len(groups) and not _are_apart(batch[-1][1], groups[above].start)
            self._regroup(slice(low, above + (joins_next and count < self._limit)), batch)

    def _regroup(self, which: slice, changes: list[tuple[int, int, int]]) -> None:
        old = self._groups[which]
        rows = np.concatenate([np.array(changes, np.uint64).reshape(-1, 3), *(g.rows for g in old)])
        rows = rows[np.unique(rows[:, 0], return_index=True)[1]]  # a change comes first, and wins
        rows = rows[rows[:, 2] != 0]
        cuts = [0, *np.flatnonzero(_are_apart(rows[:-1, 1], rows[1:, 0])) + 1, len(rows)]
        parts = [part for a, b in pairwise(cuts) for part in _even_parts(rows[a:b], self._limit)]
        # In these two orders, the object that a look-up picks always has what lives on.
        self._groups[which] = [self._register(part) for part in reversed(parts)][::-1]
        for group in old:
            self._calls.deregister_array(group.array.address)
            group.array.free()
            self._spare_records.append((time.monotonic(), group.record))
        if not all(self._calls.finds(int(part[-1, 1]) - 1) for part in parts) and self._limit > 1:
            self._give_up_groups()

    def _give_up_groups(self) -> None:
        """Someone else registers frames on the very pages of ours."""
        self._limit = 1
        self._regroup(slice(None), [])

    def _register(self, rows: NDArray[np.uint64]) -> _Group:
        pointers = struct.pack("P", self._empty_section) + rows[:, 2].astype(np.uintp).tobytes()
        array = Buffer(pointers + struct.pack("P", 0))
        group = _Group(int(rows[0, 0]), int(rows[-1, 1]), rows, array, self._record())
        self._calls.register_array(array.address, group.record.address)
        self._calls.finds(group.start)  # a look-up is what sorts it into the list
        return group

    def _record(self) -> Buffer:
        """A look-up reads its object once more after unlocking, so none is freed or soon reused."""
        spare = self._spare_records
        if spare and spare[0][0] + _GRACE < time.monotonic():
            return spare.popleft()[1]
        return Buffer(bytes(_OBJECT_SIZE))


def _are_apart(end: Any, start: Any) -> Any:
    """Whether a whole page lies between two functions, or those of two arrays."""
    return start // _PAGE > (end + _PAGE - 1) // _PAGE


def _even_parts(rows: NDArray[np.uint64], limit: int) -> list[NDArray[np.uint64]]:
    count = -(-len(rows) // limit)
    return [rows[n * len(rows) // count : (n + 1) * len(rows) // count] for n in range(count)]
