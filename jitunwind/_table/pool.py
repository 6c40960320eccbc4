"""A table's `.xdata`, in which identical blocks are stored once."""

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from jitunwind._table.storage import GrowingBytes, Integers, Words, repeated, runs, starts_of

OUT_OF_REACH = "its .xdata would lie beyond the reach of a 32-bit RVA"
_FREE = -1
# A block's hash is its value times the factor, modulo the prime, which numpy can work out too.
_HASH_FACTOR, _HASH_PRIME = 820_265_777, 1_327_217_909


class XdataPool:
    """Numbers its blocks. Two that differ only in handler or data are kept apart."""

    def __init__(self, limit: int) -> None:
        self._limit = limit  # of its length
        self.data = GrowingBytes()
        self.unused = 0  # the bytes of blocks that have lost their last user
        self.offsets = array("q", [0])  # where each block starts, and where the last one ends
        self._users = array("q")
        # A hash table of block numbers, at most half full. A dict would keep each block a second
        # time, at several times its size, and could not be filled in bulk.
        self._slots = array("i", [_FREE]) * 256

    def read(self, number: int) -> bytes:
        return self.data.buffer[self.offsets[number] : self.offsets[number + 1]].tobytes()

    def first_beyond(self, blocks: Iterable[bytes], total: int) -> int | None:
        """The index of the first block that would pass the limit. They have `total` bytes."""
        if self.data.length + total <= self._limit:
            return None
        size, seen = self.data.length, set()  # they can only fit by sharing
        for index, block in enumerate(blocks):
            if block not in seen and self._slots[self._slot(block)] == _FREE:
                seen.add(block)
                if (size := size + len(block)) > self._limit:
                    return index
        return None

    def acquire(self, block: bytes) -> int:
        """Counts one more user of a block, and returns its number."""
        slot = self._slot(block)
        if (number := self._slots[slot]) == _FREE:
            number = self._slots[slot] = len(self._users)
            self._users.append(0)
            self.data.append(block)
            self.offsets.append(self.data.length)
            self._reserve(1)
        elif not self._users[number]:
            self.unused -= len(block)
        self._users[number] += 1
        return number

    def acquire_all(self, words: Words, counts: Integers) -> Integers:
        """Does what `acquire` would for each block in turn, given their words end to end."""
        self._reserve(len(counts))
        first, length = len(self._users), self.data.length
        # All go in on trial, so that they are compared with each other as with the older ones.
        self._extend(words, counts)
        places, slots = self._enter(first), np.asarray(self._slots)
        is_new = slots[places] == first + np.arange(len(counts))
        del self.offsets[first + 1 :], self._users[first:]
        self.data.length = length
        self._extend(words[repeated(is_new, counts)], counts[is_new])
        slots[places[is_new]] = np.arange(first, len(self._users))

        numbers, users = slots[places].astype(np.int64), np.asarray(self._users)
        distinct, more = np.unique(numbers, return_counts=True)
        revived = distinct[(users[distinct] == 0) & (distinct < first)]
        self.unused -= 4 * int(self._spans(revived)[1].sum())
        users[distinct] += more
        return numbers

    def release(self, number: int) -> None:
        self._users[number] -= 1
        if not self._users[number]:
            self.unused += self.offsets[number + 1] - self.offsets[number]

    def compacted(self) -> tuple["XdataPool", Integers]:
        """A pool without the unused blocks, and the number that each of the others has in it."""
        pool, users = XdataPool(self._limit), np.asarray(self._users)
        starts, counts = self._spans(np.flatnonzero(users))
        pool.acquire_all(self._words(starts, counts), counts)
        pool._users = array("q", filter(None, self._users))
        return pool, starts_of(np.sign(users))

    def _slot(self, block: bytes) -> int:
        """The one that has this block's number, or the free one where it belongs."""
        slots = self._slots
        slot = int.from_bytes(block, "little") * _HASH_FACTOR % _HASH_PRIME % len(slots)
        while (number := slots[slot]) != _FREE and self.read(number) != block:
            slot = (slot + 1) % len(slots)
        return slot

    def _enter(self, first: int) -> Integers:
        """Finds the slot of each block from `first` on, and takes it if it is free."""
        numbers, slots = np.arange(first, len(self._users)), np.asarray(self._slots)
        places = self._hashes(numbers) % len(slots)
        while len(numbers):
            trying = places[numbers - first]
            free = np.flatnonzero(slots[trying] == _FREE)[::-1]  # the last to be assigned wins
            slots[trying[free]] = numbers[free]
            rivals = slots[trying] != numbers
            numbers = numbers[rivals][self._differ(numbers[rivals], slots[trying[rivals]])]
            places[numbers - first] = (places[numbers - first] + 1) % len(slots)
        return places

    def _reserve(self, more: int) -> None:
        if 2 * (needed := len(self._users) + more) > len(self._slots):
            self._slots = array("i", [_FREE]) * (4 * needed)
            self._enter(0)

    def _extend(self, words: Words, counts: Integers) -> None:
        self.offsets.frombytes((self.data.length + 4 * np.cumsum(counts, dtype="q")).tobytes())
        self._users.frombytes(bytes(8 * len(counts)))
        self.data.append(words.tobytes())

    def _spans(self, numbers: Integers) -> tuple[Integers, Integers]:
        """Where some blocks start and how long they are, in words."""
        offsets = np.asarray(self.offsets)
        return offsets[numbers] // 4, (offsets[numbers + 1] - offsets[numbers]) // 4

    def _words(self, starts: Integers, counts: Integers) -> Words:
        return np.frombuffer(self.data.view(), "<u4")[runs(starts, counts)]

    def _differ(self, these: Integers, those: Integers) -> NDArray[np.bool_]:
        (starts, counts), (other_starts, other_counts) = self._spans(these), self._spans(those)
        differ: NDArray[np.bool_] = counts != other_counts
        counts[differ] = 0
        unequal = self._words(starts, counts) != self._words(other_starts, counts)
        differ[np.searchsorted(np.cumsum(counts), np.flatnonzero(unequal), side="right")] = True
        return differ

    def _hashes(self, numbers: Integers) -> Integers:
        starts, counts = self._spans(numbers)
        powers = [pow(1 << 32, n, _HASH_PRIME) for n in range(counts.max(initial=0))]
        weights = np.array(powers, np.int64)[runs(np.zeros_like(counts), counts)]
        terms = weights * self._words(starts, counts) % _HASH_PRIME
        sums: Integers = np.add.reduceat(terms, starts_of(counts).astype(np.intp))
        return sums % _HASH_PRIME * _HASH_FACTOR % _HASH_PRIME
