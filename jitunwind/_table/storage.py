"""Two containers that numpy reads in bulk, and that are cheap to change one item at a time."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]
Words = NDArray[np.uint32]

_PAGE_ROWS = 512


class GrowingBytes:
    """Bytes that are only ever appended to, so that a view of them never goes stale."""

    def __init__(self, data: bytes = b"") -> None:
        self.buffer = np.frombuffer(data, np.uint8).copy().data
        self.length = len(data)  # the rest of the buffer is room to grow

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return GrowingBytes, (bytes(self.view()),)

    def append(self, data: bytes) -> None:
        end = self.length + len(data)
        if end > len(self.buffer):
            larger = np.empty(2 * end, np.uint8).data
            larger[: self.length] = self.view()
            self.buffer = larger
        self.buffer[self.length : end] = data
        self.length = end

    def view(self) -> memoryview:
        return self.buffer[: self.length].toreadonly()


class SortedRows:
    """Rows of 32-bit words, sorted by a unique key in column 0.

    They lie end to end in short pages, so that a change anywhere moves one page and not all rows.
    """

    def __init__(self, width: int) -> None:
        self._width, self._length = width, 0
        self._pages = [array("I")]  # only the first can be empty
        self._first_keys = [0]  # the first page takes any key that is below the second's
        self._first_indexes: Integers | None = None  # worked out on demand

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sequence[int]:
        firsts = self._page_indexes().data
        number = bisect_right(firsts, index) - 1
        at = (index - firsts[number]) * self._width
        return self._pages[number][at : at + self._width]

    def floor(self, key: int) -> Sequence[int]:
        """The last row whose key is at most this one, or an empty one."""
        number, at = self._seek(key)
        return self._pages[number][at - self._width : at]

    def floors(self, keys: Integers, column: int) -> tuple[Integers, Integers]:
        """The index of each key's floor and one column of it, or -1 for both."""
        indexes, values = np.full(len(keys), -1, np.int64), np.full(len(keys), -1, np.int64)
        if self._length:
            order = np.argsort(keys)
            keys = keys[order]
            for number, share in self._shares(keys, self[0][0]):
                page = self._matrix(number)
                found = np.searchsorted(page[:, 0], keys[share], side="right") - 1
                indexes[order[share]] = self._page_indexes()[number] + found
                values[order[share]] = page[found, column]
        return indexes, values

    def tail(self, index: int, columns: slice) -> Words:
        """A copy of some columns of the rows from an index on."""
        number, skipped = len(self._pages), self._length
        while number and skipped >= index:
            number -= 1
            skipped -= len(self._pages[number]) // self._width
        pages = [self._matrix(each)[:, columns] for each in range(number, len(self._pages))]
        return np.concatenate(pages)[index - skipped :]

    def insert(self, row: list[int]) -> None:
        number, at = self._seek(row[0])
        page = self._pages[number]
        if at == len(page):
            page.fromlist(row)
        else:
            page[at:at] = array("I", row)
        self._length, self._first_indexes = self._length + 1, None
        if len(page) > _PAGE_ROWS * self._width:
            self._replace(number, self._matrix(number))

    def merge(self, rows: Words) -> None:
        """Inserts many rows, which are sorted."""
        # From the last page to the first, because a page that grows renumbers those after it.
        for number, share in reversed(list(self._shares(rows[:, 0], 0))):
            page = self._matrix(number)
            merged = np.concatenate((page, rows[share]))
            if len(page) and page[-1, 0] > rows[share.start, 0]:
                merged = merged[np.argsort(merged[:, 0], kind="stable")]
            self._replace(number, merged)
        self._length, self._first_indexes = self._length + len(rows), None

    def delete(self, key: int) -> None:
        number, at = self._seek(key)
        page = self._pages[number]
        del page[at - self._width : at]
        self._length, self._first_indexes = self._length - 1, None
        if number and page:
            self._first_keys[number] = page[0]
        elif number:
            del self._pages[number], self._first_keys[number]

    def _seek(self, key: int) -> tuple[int, int]:
        """The page where a key belongs, and where in it the rows with a higher key start."""
        number = bisect_right(self._first_keys, key, 1) - 1
        page, width = self._pages[number], self._width
        if not page or page[-width] <= key:  # a JIT mostly appends
            return number, len(page)
        return number, width * bisect_right(memoryview(page)[::width], key)

    def _shares(self, keys: Integers | Words, lowest: int) -> Iterator[tuple[int, slice]]:
        """Each page that some of these sorted keys belong in, and which do, from `lowest` up."""
        edges = np.append(np.searchsorted(keys, [lowest, *self._first_keys[1:]]), len(keys))
        for number in np.flatnonzero(np.diff(edges) > 0).tolist():
            yield number, slice(edges[number], edges[number + 1])

    def _matrix(self, number: int) -> Words:
        """A view of a page, which cannot grow or shrink while the view lives."""
        return np.frombuffer(self._pages[number], np.uint32).reshape(-1, self._width)

    def _replace(self, number: int, rows: Words) -> None:
        parts = np.array_split(rows, -(-len(rows) // _PAGE_ROWS))
        self._pages[number : number + 1] = pages = [array("I", part.tobytes()) for part in parts]
        self._first_keys[number + 1 : number + 1] = [page[0] for page in pages[1:]]

    def _page_indexes(self) -> Integers:
        if self._first_indexes is None:
            self._first_indexes = np.cumsum([0, *map(len, self._pages)], dtype="q") // self._width
        return self._first_indexes


def starts_of(counts: Integers) -> Integers:
    """Where each run starts, if runs of these lengths lie end to end."""
    return np.cumsum(counts) - counts


def repeated(values: ArrayLike, counts: Integers) -> NDArray[Any]:
    """`np.repeat` along the last axis. By itself, that refuses these counts in a 32-bit Python."""
    return np.repeat(values, counts.astype(np.intp, copy=False), axis=-1)


def runs(starts: Integers, counts: Integers) -> Integers:
    """For each start in turn, that many numbers from it upwards."""
    numbers = repeated(starts - starts_of(counts), counts)
    numbers += np.arange(len(numbers))
    return numbers
