"""A table's `.xdata`, in which identical blocks are stored once."""

from collections.abc import Iterable

import numpy as np

from jitunwind._walk.storage import GrowingBytes, Integers, SortedRows

# The index has a row for each stored block. Its key is the block's hash and then its offset, so
# that blocks with one hash are neighbours. A dict would cost several times the memory.
_KEY, _SIZE, _USERS = range(3)
_OFFSETS = 1 << 32
_HASH_PRIME = 1_327_217_909  # below 2**31, so that a key fits an int64


class XdataPool:
    """Blocks are compared whole, so two that differ only in handler or data are kept apart."""

    def __init__(self) -> None:
        self.data = GrowingBytes()
        self.unused = 0  # the bytes of blocks that have lost their last user
        self._index = SortedRows(np.empty((0, 3), np.int64))

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.data.view()[offset : offset + size])

    def size_with(self, blocks: Iterable[bytes]) -> int:
        """How long the pool would be after acquiring these."""
        return len(self.data) + sum(len(block) for block in set(blocks) if not self._find(block))

    def acquire(self, block: bytes) -> int:
        """Counts one more user of a block, and returns its offset."""
        if row := self._find(block):
            key, size, users = row
            self._index.update(key, _USERS, users + 1)
            self.unused -= 0 if users else size
        else:
            key = _lowest_key(block) + len(self.data)
            self._index.insert(np.array([[key, len(block), 1]], np.int64))
            self.data.append(block)
        return key % _OFFSETS

    def release(self, offset: int, size: int) -> None:
        key = _lowest_key(self.read(offset, size)) + offset
        if row := self._index.floor(key):
            self._index.update(key, _USERS, row[_USERS] - 1)
            self.unused += size if row[_USERS] == 1 else 0

    def compact(self, offsets: Integers) -> Integers:
        """Drops the unused blocks, and returns what these offsets have become."""
        rows = self._index.columns()
        by_offset = np.argsort(rows[:, _KEY] % _OFFSETS)
        keys, sizes, users = rows[by_offset].T
        dropped_before = np.cumsum(np.where(users, 0, sizes))
        kept = np.frombuffer(self.data.view(), np.uint8)[np.repeat(users > 0, sizes)]
        # No block overtakes another, so the keys stay sorted.
        rows[by_offset, _KEY] -= dropped_before
        self.data, self.unused = GrowingBytes(kept.tobytes()), 0
        self._index = SortedRows(rows[rows[:, _USERS] > 0])
        moves: Integers = dropped_before[np.searchsorted(keys % _OFFSETS, offsets)]
        return offsets - moves

    def _find(self, block: bytes) -> list[int] | None:
        lowest = _lowest_key(block)
        row = self._index.floor(lowest + _OFFSETS - 1)
        while row and row[_KEY] >= lowest:
            if self.read(row[_KEY] - lowest, row[_SIZE]) == block:
                return row
            row = self._index.floor(row[_KEY] - 1)
        return None


def _lowest_key(block: bytes) -> int:
    return int.from_bytes(block, "little") % _HASH_PRIME * _OFFSETS
