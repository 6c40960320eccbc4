"""The arrays that describe many functions, and what can be wrong with them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitunwind._errors import UnwindError, each
from jitunwind._frames.shape import FrameShape
from jitunwind._isa import Architecture
from jitunwind._table.storage import Integers, repeated, runs, starts_of

_Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Batch:
    """One item of each array for each function, except that `epilogs` has them all end to end."""

    arch: Architecture
    base: int
    shapes: Sequence[FrameShape]
    starts: Integers  # RVAs
    lengths: Integers
    shape_indexes: Integers
    epilog_counts: Integers
    epilogs: Integers

    def error(self, index: int, cause: str) -> UnwindError:
        address = (self.base + int(self.starts[index])) % (1 << 64)
        return UnwindError(cause, place=f"function {index} at {address:#x}")

    def listed(self, values: Iterable[object], name: str) -> list[object]:
        """One for each function."""
        listed = list(each(values, f"{name} must be a list"))
        if len(listed) != len(self.starts):
            raise UnwindError(f"there are {len(self.starts)} addresses, but {len(listed)} {name}")
        return listed

    def check_arrays(self) -> None:
        """Raise unless the arrays fit together."""
        for number, shape in enumerate(self.shapes):
            if not isinstance(shape, FrameShape):
                hint = ": pass its shape" if hasattr(shape, "shape") else ""
                raise UnwindError(f"shape {number} is a {type(shape).__name__}{hint}")
            if shape.arch != self.arch.name:
                cause = f"shape {number} is for {shape.arch}, but the table for {self.arch.name}"
                raise UnwindError(cause)
        for name in ("lengths", "shape_indexes", "epilog_counts"):
            if (count := len(getattr(self, name))) != len(self.starts):
                raise UnwindError(f"there are {len(self.starts)} addresses, but {count} {name}")
        counts, given = self.epilog_counts, len(self.epilogs)
        for index in np.flatnonzero((counts < 0) | (counts > given))[:1].tolist():
            raise self.error(index, f"it cannot have {counts[index]} of {given} epilog_offsets")
        if counts.sum() != given:
            raise UnwindError(f"there are {counts.sum()} epilogs, but {given} epilog_offsets")


class Faults:
    """Runs each check on all functions at once, and remembers the first function that fails."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._first = len(batch.starts)
        self._cause = ""

    def raise_first(self) -> None:
        if self._cause:
            raise self._batch.error(self._first, self._cause)

    def note(self, bad: _Mask, cause: Callable[[int], str]) -> None:
        if bad[: self._first].any():
            self._first = int(bad.argmax())
            self._cause = cause(self._first)

    def check_places(self, size: int) -> None:
        starts, lengths, arch = self._batch.starts, self._batch.lengths, self._batch.arch
        hint = ": leave out the Thumb bit" if arch.thumb_bit else ""
        self.note(
            starts & arch.unit - 1 != 0,
            lambda _: f"its address is not a multiple of {arch.unit}{hint}",
        )
        self.note(
            (lengths <= 0) | (lengths & arch.unit - 1 != 0),
            lambda at: f"its length {lengths[at]} is not a positive multiple of {arch.unit}",
        )
        arena = f"{self._batch.base:#x}-{self._batch.base + size:#x}"
        self.note(
            (starts < 0) | (lengths > size - starts),
            lambda at: f"its {lengths[at]} bytes are not in the arena {arena}",
        )

    def check_overlaps(self) -> None:
        """Of two functions that overlap, the later in the batch is at fault."""
        starts = self._batch.starts[: self._first]
        ends = starts + self._batch.lengths[: self._first]

        def overlap_up_to(last: int) -> bool:
            return bool((np.sort(starts[: last + 1])[1:] < np.sort(ends[: last + 1])[:-1]).any())

        if (starts[1:] < ends[:-1]).any() and overlap_up_to(len(starts)):
            self._first = at = bisect_left(range(len(starts)), True, key=overlap_up_to)
            other = ((starts < ends[at]) & (ends > starts[at])).argmax()
            self._cause = f"its code overlaps function {other}"

    def check_frames(self) -> _Mask:
        """Checks prologs and epilogs, and returns which functions end in their only epilog."""
        batch = self._batch
        shapes, lengths, counts = batch.shapes, batch.lengths, batch.epilog_counts
        unknown = (batch.shape_indexes < 0) | (batch.shape_indexes >= len(shapes))
        self.note(unknown, lambda at: f"there is no shape {batch.shape_indexes[at]}")
        # Each table of the shapes gets one more item, for the unknown ones to point at.
        which = np.where(unknown, len(shapes), batch.shape_indexes)
        prologs = np.array([*[len(shape.prolog) for shape in shapes], 0], np.int64)[which]
        kinds = np.array([*[len(shape.epilogs) for shape in shapes], 0], np.int64)
        sizes = np.array([*[len(each) for shape in shapes for each in shape.epilogs], 0], np.int64)
        self.note(
            prologs > lengths,
            lambda at: f"its prolog takes {prologs[at]} bytes, but its length is {lengths[at]}",
        )
        self.note((counts > 0) & (kinds[which] == 0), lambda _: "its shape has no epilog")

        starts, last_kinds = batch.epilogs, repeated((np.cumsum(kinds) - 1)[which], counts)
        ends = starts + sizes[np.minimum(runs(starts_of(kinds)[which], counts), last_kinds)]
        has_epilogs = counts > 0
        firsts = starts_of(counts)[has_epilogs]
        floors, limits = np.roll(ends, 1), repeated(lengths, counts)
        floors[firsts] = prologs[has_epilogs]
        unit = batch.arch.unit
        self._note_epilogs(starts & unit - 1 != 0, f"is not at a multiple of {unit}")
        self._note_epilogs(starts < floors, "starts before the prolog or epilog before it ends")
        self._note_epilogs((starts > limits) | (ends > limits), "runs past its end")

        ends_in_epilog = counts == 1
        ends_in_epilog[has_epilogs] &= ends[firsts] == lengths[has_epilogs]
        return np.asarray(ends_in_epilog)

    def _note_epilogs(self, bad: _Mask, cause: str) -> None:
        if bad.any():
            epilog = bad.argmax()
            at = int(np.searchsorted(np.cumsum(self._batch.epilog_counts), epilog, side="right"))
            if at < self._first:
                self._first = at
                self._cause = f"its epilog at {self._batch.epilogs[epilog]:#x} {cause}"


def integer_array(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        given = np.asarray(values)
    except ValueError as error:
        raise UnwindError(f"cannot make an array of {name}: {error}") from None
    if given.size and given.dtype.kind not in "iu":
        raise UnwindError(f"{name} must be an array of integers, not of {given.dtype}")
    return given


def integers(values: ArrayLike, name: str, *, origin: int = 0) -> Integers:
    """The distances from an origin. Any that is too far for an int64 comes out negative."""
    if (given := integer_array(values, name)).ndim != 1:
        raise UnwindError(f"{name} must be a flat array, not one of shape {given.shape}")
    if not origin:
        return given.astype(np.int64, copy=False)
    for index in np.flatnonzero(given < 0)[:1]:  # it could wrap around into a high arena
        raise UnwindError(f"its address {given[index]} is negative", place=f"function {index}")
    return (given.astype(np.uint64) - np.uint64(origin)).view(np.int64)
