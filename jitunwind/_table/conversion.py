"""Windows' blocks for the functions that a table has rules of, made only once they are needed."""

from collections.abc import Callable

import numpy as np

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._rules import Rules
from jitunwind._table.pool import OUT_OF_REACH, XdataPool
from jitunwind._table.storage import Integers, Words
from jitunwind._table.validate import checked_blocks
from jitunwind._xdata.block import Block
from jitunwind._xdata.regions import blocks_for

RULES = 3  # in place of a packed word, marks a row that stands for rules; none has this flag


class Conversions:
    """By the RVA of each function. A row is a block's RVA, packed word and number in the pool."""

    def __init__(self, arch: Architecture, reach: int) -> None:
        self._arch, self._reach = arch, reach
        self.pending: dict[int, Rules] = {}
        self._rows: dict[int, list[tuple[int, int, int]]] = {}

    def catch_up(self, pool: XdataPool, place: Callable[[int], str]) -> None:
        """Converts all that are pending, or none. `place` names a function in an error."""
        if not self.pending:
            return
        pieces: list[tuple[int, Block, bytes]] = []
        for start, rules in self.pending.items():
            try:
                blocks, padded = checked_blocks(self._arch, self._reach, blocks_for(rules))
            except UnwindError as error:
                raise UnwindError(str(error), place=place(start), offset=error.offset) from None
            pieces += [(start, *pair) for pair in zip(blocks, padded, strict=True)]
        padded = [xdata for _, _, xdata in pieces]
        if (index := pool.first_beyond(padded, sum(map(len, padded)))) is not None:
            raise UnwindError(OUT_OF_REACH, place=place(pieces[index][0]))
        for start, block, xdata in pieces:
            row = start + block.start, block.packed or 0, pool.acquire(xdata) if xdata else 0
            self._rows.setdefault(start, []).append(row)
        self.pending.clear()

    def expanded(self, rows: Words) -> Words:
        """The same rows, with those of a function's blocks in place of the one for its rules."""
        if not self._rows:
            return rows
        has_rules = rows[:, 1] == RULES
        more = [row for start in rows[has_rules, 0].tolist() for row in self._rows[start]]
        rows = np.concatenate((rows[~has_rules], np.array(more, np.uint32).reshape(-1, 3)))
        return rows[np.argsort(rows[:, 0], kind="stable")]

    def discard(self, start: int, pool: XdataPool) -> None:
        self.pending.pop(start, None)
        for _, packed, number in self._rows.pop(start, ()):
            if not packed:
                pool.release(number)

    def renumber(self, numbers: Integers) -> None:
        """After the pool was compacted."""
        for rows in self._rows.values():
            rows[:] = [(at, packed, 0 if packed else int(numbers[n])) for at, packed, n in rows]
