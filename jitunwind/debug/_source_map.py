"""Finds the source of an instruction, and the inlined calls that a frame stands for."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from jitunwind._errors import UnwindError, integer
from jitunwind._walk.walker import Frame
from jitunwind.debug._location import Location

Row = tuple[int, Location | None]


class SourceMap:
    """Where in the source each instruction of one function came from.

    As a function's `owner` in a table, it also gives debuggers and profilers their lines. Offsets
    count as `Frame.offset` does, so one map covers a hot part and a cold part that was added with
    an `offset`. Make it once offsets are exact. A runtime that walks only from calls needs rows
    only for its calls.

    Args:
        rows: Pairs of an offset and a `Location`, or `None` for code without a source, in any
            order. Each holds up to the next higher offset, and the highest has no end. Of several
            at one offset, the last counts.

    Raises:
        UnwindError: A row is no such pair, or its offset is negative.
    """

    __slots__ = ("_locations", "_offsets")

    def __init__(self, rows: Iterable[Row], /) -> None:
        if not isinstance(rows, Iterable):
            raise UnwindError(f"a source map is made from rows, not {type(rows).__name__}")
        locations = dict(map(_checked, rows))
        self._offsets = sorted(locations)
        self._locations = [locations[offset] for offset in self._offsets]

    def lookup(self, offset: int, /) -> Location | None:
        """Returns the location of the instruction that holds the byte at `offset`, or `None`.

        Raises:
            UnwindError: The offset is negative.
        """
        row = bisect_right(self._offsets, _offset(offset)) - 1
        return self._locations[row] if row >= 0 else None

    def locations(self, frame: Frame, /) -> tuple[Location, ...]:
        """Returns the location of a walked `frame` and its chain of `inlined_at`, innermost first.

        A return address is looked up as the call before it, and an interrupted pc as it is. The
        tuple is empty for code without a source, and for a frame in no function.
        """
        if not isinstance(frame, Frame):
            raise UnwindError(f"expected a Frame from a walk, not {type(frame).__name__}")
        if frame.offset is None:
            return ()
        # A return address may belong to the next line, or even to another inlined function.
        offset = frame.offset if frame.interrupted else frame.offset - 1
        return tuple(_chain(self.lookup(offset)))

    def _rows(self, start: int, end: int) -> list[Row]:
        """Those that cover the code from `start` up to `end`. The first is at `start`."""
        inside = slice(bisect_right(self._offsets, start), bisect_left(self._offsets, end))
        later = zip(self._offsets[inside], self._locations[inside], strict=True)
        return [(start, self.lookup(start)), *later]

    def _function_scope(self) -> object:
        """The outermost scope of the first code that has a source."""
        outwards = list(_chain(next(filter(None, self._locations), None)))
        return outwards[-1].scope if outwards else None


def _chain(location: Location | None) -> Iterator[Location]:
    while location is not None:
        if not isinstance(location, Location):
            raise UnwindError(f"inlined_at must be a Location or None, not {location!r}")
        yield location
        location = location.inlined_at


def _checked(row: Row) -> Row:
    match row:
        case (offset, Location() | None as location):
            return _offset(offset), location
    raise UnwindError(f"a row is an offset and a Location or None, not {row!r}")


def _offset(value: int) -> int:
    offset = integer(value, "an offset")
    if offset < 0:
        raise UnwindError(f"an offset cannot be negative, but is {offset}")
    return offset
