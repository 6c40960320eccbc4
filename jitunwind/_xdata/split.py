"""Chooses where a function is cut into fragments."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._xdata.encode import MAX_CODE_BYTES, MAX_EPILOGS, FragmentCodes, plan

Place = TypeVar("Place")


@dataclass(frozen=True)
class Splitter(Generic[Place]):
    """Makes each fragment as long as it can be, which gives the fewest fragments."""

    shape: FragmentCodes  # of the unsplit function
    spans: Sequence[tuple[int, int]]  # the prolog, which may be empty, then each epilog
    end: int
    places: Sequence[Place]
    offset_of: Callable[[Place], int]
    is_boundary: Callable[[int, int], bool]  # of an offset, given an earlier one that is
    _overflows: dict[FragmentCodes, bool] = field(default_factory=dict, init=False)

    def cuts(self, max_size: int) -> Iterator[Place]:
        """A fragment exceeds `max_size` only where no cut is allowed within it."""
        start, phantoms = self.spans[0][0], self.shape.phantoms
        while (limit := self._field_limit(start, start + max_size, phantoms)) < self.end:
            index = self._last_cut(start, limit)
            if index is None:
                index = self._first_cut(start, limit)
            if index is None:
                return
            yield self.places[index]
            start, phantoms = self.offset_of(self.places[index]), self.shape.phantoms + 1

    def _field_limit(self, start: int, limit: int, phantoms: int) -> int:
        """Lower the limit to the first epilog that would overflow a field of the fragment."""
        first, last = (bisect_left(self.spans, (offset,), 1) for offset in (start, limit))
        if last - first > MAX_EPILOGS:
            last = first + MAX_EPILOGS
            limit = self.spans[last][0]
        distinct: dict[tuple[bytes, int], int] = {}

        def overflows(count: int) -> bool:
            shape = self.shape._replace(phantoms=phantoms, epilogs=(*distinct,)[: count + 1])
            if shape not in self._overflows:  # most fragments of a function are alike
                self._overflows[shape] = not _has_form(shape)
            return self._overflows[shape]

        for index in range(first, last):
            if (epilog := self.shape.epilogs[index - 1]) not in distinct:
                distinct[epilog] = self.spans[index][0]
                # Trying at each power of two keeps the work in proportion to the fragment.
                if len(distinct).bit_count() == 1 and overflows(len(distinct)):
                    break
        if not distinct or not overflows(len(distinct)):
            return limit
        return [*distinct.values()][bisect_left(range(len(distinct)), True, key=overflows)]

    def _last_cut(self, start: int, limit: int) -> int | None:
        index = bisect_right(self.places, limit, key=self.offset_of) - 1
        while index >= 0 and (offset := self.offset_of(self.places[index])) > start:
            if self.allows(start, offset):
                return index
            index -= 1
        return None

    def _first_cut(self, start: int, limit: int) -> int | None:
        for index in range(bisect_right(self.places, limit, key=self.offset_of), len(self.places)):
            if self.allows(start, self.offset_of(self.places[index])):
                return index
        return None

    def allows(self, start: int, offset: int) -> bool:
        """Whether the fragment that begins at `start` may end at `offset`."""
        _, previous_end = self.spans[bisect_left(self.spans, (offset,)) - 1]
        floor = max(start, previous_end)
        return floor <= offset < self.end and self.is_boundary(floor, offset)


def needs_no_cut(arch: Architecture, code_bytes: int) -> bool:
    """Whether so many bytes of codes overflow no field, even if none are shared."""
    return code_bytes < MAX_CODE_BYTES and code_bytes < arch.scope_index.limit


def _has_form(shape: FragmentCodes) -> bool:
    try:
        plan(shape)
    except UnwindError:
        return False
    return True
