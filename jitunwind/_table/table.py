"""The `.pdata` and `.xdata` of one code arena."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitunwind._errors import UnwindError, each, integer
from jitunwind._frames.shape import FrameShape
from jitunwind._isa import architecture
from jitunwind._lock import process_lock
from jitunwind._rules import Rules
from jitunwind._table.batch import Batch, Faults, integer_array, integers
from jitunwind._table.batch_encoder import CHUNK, EncodedBatch
from jitunwind._table.conversion import RULES, Conversions
from jitunwind._table.pool import OUT_OF_REACH, XdataPool
from jitunwind._table.storage import GrowingBytes, Integers, SortedRows
from jitunwind._table.validate import checked_blocks, checked_name
from jitunwind._xdata.block import Block, unchecked_block

# A row for each block, from the RVA of its first byte to that of its last. PACKED is its packed
# word, or zero if it has the pool's block of the number XDATA. FUNCTION is the RVA that it was
# added at, and OWNER an index into the list of owners. A function with rules has one row.
_COLUMNS = _START, _PACKED, _XDATA, _LAST, _FUNCTION, _OFFSET, _OWNER = range(7)
_REACH = 1 << 32
_CACHED_ENTRIES = 1024
_CATCHING_UP = process_lock()  # several threads may read `pdata` at once


@dataclass(frozen=True, slots=True)
class Entry:
    """One row of a `FunctionTable`, which is a block or all of a function's rules.

    Attributes:
        address: Where the function, funclet or cold part starts. A block's offsets count from it.
        block: The block, or `None` if the row has rules.
        owner: As given to `FunctionTable.add`.
        offset: As given to `FunctionTable.add`.
        rules: The rules, or `None` if the row has a block.
        name: As given to `FunctionTable.add`.
    """

    address: int
    block: Block | None
    owner: Any
    offset: int
    rules: Rules | None = None
    name: str | None = None


class FunctionTable:
    """The blocks or rules of the functions in one code arena, by address.

    The table is a sequence of `Entry` rows in address order. A block is one row, and so are all the
    rules of a function. `len(table)`, `table[row]`, iteration and `pc in table` work. Adding,
    removing and looking up take nearly constant time, in any order of addresses.

    Every RVA (relative address) counts from `base`, a handler's too. Windows needs `xdata` directly
    behind the code, and the two together must fit in 4 GiB. `walk` needs no such copy::

        base                 base + size
        | code               | xdata, growing upwards ...

    Lock a table that one thread changes while another uses it. A copy or a pickle has the same
    bytes, and is registered nowhere. `copy.copy` shares only the owners and the rules.

    Args:
        arch: `"arm64"`, or `"arm"` for Thumb-2.
        base: The arena's address, a multiple of 4.
        size: Its bytes, a positive multiple of 4.

    Raises:
        UnwindError: The arena is misaligned, exceeds 4 GiB or leaves the address space.
    """

    def __init__(self, arch: str, base: int, size: int) -> None:
        self._arch = architecture(arch)
        self._base, self._size = integer(base, "base"), integer(size, "size")
        self._reach = min(_REACH, (1 << 8 * self._arch.word) - self._base)
        if self._base < 0 or self._size <= 0 or (self._base | self._size) % 4:
            raise UnwindError(
                f"an arena needs a base and a positive size that are multiples of 4, "
                f"not {base:#x} and {size:#x}"
            )
        if self._size > self._reach:
            raise UnwindError(
                f"an arena of {size:#x} bytes at {base:#x} goes beyond the reach of "
                f"32-bit RVAs or of {arch} addresses"
            )
        self._rows = SortedRows(len(_COLUMNS))
        self._top = 0  # where the highest block ends
        self._pool = XdataPool(limit=self._reach - self._size)
        self._owners: list[object] = []
        self._vacant_owners: list[int] = []
        self._names: dict[int, str] = {}  # by the function's RVA, like the rules
        self._rules: dict[int, Rules] = {}
        self._conversions = Conversions(self._arch, self._reach)
        # Of the first rows; `pdata` catches up with the rest.
        self._pdata, self._pdata_rows = GrowingBytes(), 0
        self._entries: dict[int, Entry] = {}  # the latest that were asked for, by start
        # Each registration's set gains the address of every function that is added or removed.
        self._journals: dict[object, set[int]] = {}

    @property
    def arch(self) -> str:
        """The architecture's name."""
        return self._arch.name

    @property
    def base(self) -> int:
        """The arena's address, from which RVAs count."""
        return self._base

    @property
    def size(self) -> int:
        """The arena's bytes, without the `.xdata`."""
        return self._size

    @property
    def pdata(self) -> NDArray[np.uint32]:
        """Windows' `.pdata`, with two words for each block, in address order.

        The first word is the block's RVA, with the Thumb bit on Thumb-2. The second is its packed
        word or the RVA of its `.xdata`. The array is a read-only snapshot. After a function is
        added above all others, the next one only gains rows. After any other change rows move, and
        are all copied once.

        Rules become blocks when `pdata` or `xdata` is first read, so a table that is never asked
        for them takes any rules. They may need several blocks, so the rows here are sure to be the
        table's only if it has no rules.

        Raises:
            UnwindError: Windows' codes cannot say some rule. It names the function and the
                instruction, and nothing changes.
        """
        with _CATCHING_UP:
            self._conversions.catch_up(self._pool, self._place)
            if self._pdata_rows < len(self):
                rows = self._rows.tail(self._pdata_rows, slice(_LAST))
                starts, packed, numbers = self._conversions.expanded(rows).T
                xdata = self._size + np.asarray(self._pool.offsets)[numbers]
                words = starts | self._arch.thumb_bit, np.where(packed, packed, xdata)
                self._pdata.append(np.array(words, "<u4").T.tobytes())
                self._pdata_rows = len(self)
        return np.frombuffer(self._pdata.view(), "<u4").reshape(-1, 2)

    @property
    def xdata(self) -> NDArray[np.uint8]:
        """The bytes that `pdata` expects at `base + size`, as a read-only snapshot.

        Each block's are padded to four bytes, and identical ones are stored once. Adding only
        appends. Removing compacts them once about half are unused, which changes RVAs in `pdata`.

        Raises:
            UnwindError: As for `pdata`.
        """
        with _CATCHING_UP:
            self._conversions.catch_up(self._pool, self._place)
        return np.frombuffer(self._pool.data.view(), np.uint8)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Entry:
        """The entry of a row. -1 is not the last row: `lookup_rows` means none by it."""
        if not 0 <= integer(row, "a row") < len(self):
            raise IndexError(f"a table of {len(self)} rows has no row {row}")
        return self._entry(self._rows[int(row)])

    def __iter__(self) -> Iterator[Entry]:
        """The entries as they are now, so that a loop may remove some."""
        return iter([self[row] for row in range(len(self))])

    def __contains__(self, pc: int) -> bool:
        return self.lookup(pc) is not None

    def __repr__(self) -> str:
        return f"<FunctionTable {self.arch} {self._span(0, self._size)}, {len(self)} blocks>"

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle has the same functions and bytes, and is registered nowhere."""
        return vars(self) | {"_journals": {}, "_entries": {}}

    def __copy__(self) -> "FunctionTable":
        """Shares nothing but the owners, and the rules, which cannot change."""
        shared = self._owners, self._rules, self._conversions.pending
        return deepcopy(self, {id(items): copy(items) for items in shared})

    def add(
        self,
        address: int,
        blocks: Rules | Iterable[Block],
        *,
        owner: object = None,
        offset: int = 0,
        name: str | None = None,
    ) -> None:
        """Adds a function, a funclet or a cold part.

        Args:
            address: Where its code starts, without a Thumb bit.
            blocks: Its `Rules`, or all of its blocks, which must adjoin from offset 0 on.
            owner: Any object, which entries and frames give back. A `debug.SourceMap` also gives
                debuggers and profilers the source lines.
            offset: Where `Frame.offset` starts to count, below 2**32. Give a cold part the owner
                of its hot part, and an offset such as the hot part's length.
            name: What debuggers and profilers show. `jitunwind.host` says what they do without it.

        Raises:
            UnwindError: The code is misaligned, leaves the arena or overlaps a function. Or a block
                is malformed, is for the other architecture or disagrees with its record's length.
                Or the `.xdata` or a handler would be out of reach. Nothing changes.
        """
        address, offset = integer(address, "address"), integer(offset, "offset")
        start = address - self._base
        try:
            if not 0 <= offset < _REACH:
                raise UnwindError(f"its offset must fit 32 bits, which {offset} does not")
            if name is not None:
                checked_name(name)
            if isinstance(blocks, Rules):
                self._add_rules(start, blocks, offset, owner)
            else:
                self._add_blocks(start, blocks, offset, owner)
        except UnwindError as error:
            raise UnwindError(str(error), place=f"function at {address:#x}") from None
        if name is not None:
            self._names[start] = name
        for journal in self._journals.values():
            journal.add(address)

    def add_batch(
        self,
        shapes: Sequence[FrameShape],
        *,
        addresses: ArrayLike,
        lengths: ArrayLike,
        shape_indexes: ArrayLike,
        epilog_offsets: ArrayLike,
        epilog_counts: ArrayLike | None = None,
        owners: Iterable[object] | None = None,
        layout: str = "compact",
        code: bytes | bytearray | memoryview | None = None,
        names: Iterable[str] | None = None,
    ) -> None:
        """Adds many functions at once, given the shapes of their frames.

        `pdata` and `xdata` come out as if each function had gone through an `UnwindInfo` and `add`,
        in the order given. The functions are not read, so only `verify` can tell that one lacks its
        shape. One with a handler, a cold part or a conditional epilog needs an `UnwindInfo`.

        Args:
            shapes: The frames that the functions have.
            addresses: Where each function starts, in any order.
            lengths: The bytes of each function.
            shape_indexes: For each function, an index into `shapes`.
            epilog_offsets: Where each epilog starts in its function, for all functions end to end.
                Within a function they ascend.
            epilog_counts: How many of those each function has, from 0 up. The default is one.
            owners: One for each function, as for `add`.
            layout: `"compact"` or `"coreclr"`, as for `UnwindInfo`.
            code: The arena's bytes from `base` on. Needed only where a Thumb function must be
                split, since a cut may not fall inside an instruction.
            names: One for each function, as for `add`.

        Raises:
            UnwindError: The arrays do not fit together, a prolog or an epilog does not fit its
                function, or `add` would refuse one. It names the first, and nothing changes.
        """
        if layout not in ("compact", "coreclr"):
            raise UnwindError(f"unknown layout {layout!r}: use 'compact' or 'coreclr'")
        starts = integers(addresses, "addresses", origin=self._base)
        counts = np.ones_like(starts) if epilog_counts is None else epilog_counts
        batch = Batch(
            self._arch,
            self._base,
            list(each(shapes, "shapes must be a list")),
            starts,
            integers(lengths, "lengths"),
            integers(shape_indexes, "shape_indexes"),
            integers(counts, "epilog_counts"),
            integers(epilog_offsets, "epilog_offsets"),
        )
        batch.check_arrays()
        owners = batch.listed([None] * len(starts) if owners is None else owners, "owners")
        names = [] if names is None else list(map(checked_name, batch.listed(names, "names")))
        if len(starts):
            encoded = EncodedBatch(batch, self._check_batch(batch), layout, _view(code))
            sizes, xdata = encoded.xdata_sizes(), encoded.each_xdata()
            if (index := self._pool.first_beyond(xdata, int(sizes.sum()))) is not None:
                raise batch.error(int(encoded.functions[sizes > 0][index]), OUT_OF_REACH)
            self._insert_batch(batch, encoded, self._keep_all(owners))
            self._names.update(zip(map(int, starts), names, strict=False))
            for journal in self._journals.values():
                journal.update(self._base + start for start in starts.tolist())

    def remove(self, address: int) -> None:
        """Removes what was added at `address`. A cold part or a funclet needs a call of its own.

        Raises:
            UnwindError: Nothing was added at just that address.
        """
        function = integer(address, "address") - self._base
        row = self._overlapping(function, function)
        if not row or row[_FUNCTION] != function:
            inside = f": it is inside the one at {self._base + row[_FUNCTION]:#x}" if row else ""
            raise UnwindError(f"no function was added at {address:#x}{inside}")
        self._owners[row[_OWNER]] = None
        self._vacant_owners.append(row[_OWNER])
        self._names.pop(function, None)
        if self._rules.pop(function, None):
            self._conversions.discard(function, self._pool)
        while row and row[_FUNCTION] == function:
            self._rows.delete(row[_START])
            self._entries.pop(row[_START], None)
            if not row[_PACKED]:
                self._pool.release(row[_XDATA])
            row = self._overlapping(row[_LAST] + 1, row[_LAST] + 1)
        highest = self._rows.floor(self._size)
        self._top = highest[_LAST] + 1 if highest else 0
        self._pdata, self._pdata_rows = GrowingBytes(), 0
        for journal in self._journals.values():
            journal.add(self._base + function)
        # Compacting visits every row and byte, so it waits until it frees as much as it costs.
        if self._pool.unused > self._pool.data.length - self._pool.unused + len(self):
            self._compact()

    def lookup(self, pc: int) -> Entry | None:
        """Returns the entry whose code holds the address `pc`, or `None`."""
        rva = integer(pc, "pc") - self._base
        row = self._overlapping(rva, rva)
        return self._entry(row) if row else None

    def lookup_rows(self, pcs: ArrayLike) -> Integers:
        """Returns the row of the entry that holds each address in the array `pcs`, or -1."""
        given = integer_array(pcs, "the pcs")
        flat = given.ravel()
        distances = flat.astype(np.uint64) - np.uint64(self._base)
        in_arena = (flat >= 0) & (distances < self._size)
        rvas = np.where(in_arena, distances, self._size).astype(np.int64)
        return self._overlapping_rows(rvas, rvas).reshape(given.shape)

    def _add_blocks(self, start: int, blocks: Iterable[Block], offset: int, owner: object) -> None:
        blocks, padded = checked_blocks(self._arch, self._reach, blocks)
        self._check_place(start, end := start + blocks[-1].end)
        if self._pool.first_beyond(padded, len(b"".join(padded))) is not None:
            raise UnwindError(OUT_OF_REACH)
        self._occupy(start, end)
        kept = self._keep(owner)
        for index, block in enumerate(blocks):
            first, last, packed = start + block.start, start + block.end - 1, block.packed or 0
            xdata = 0 if packed else self._pool.acquire(padded[index])
            self._rows.insert([first, packed, xdata, last, start, offset, kept])

    def _add_rules(self, start: int, rules: Rules, offset: int, owner: object) -> None:
        if rules.arch != self.arch:
            raise UnwindError(f"its rules are for {rules.arch}, but the table for {self.arch}")
        self._check_place(start, end := start + rules.length)
        self._occupy(start, end)
        self._rows.insert([start, RULES, 0, end - 1, start, offset, self._keep(owner)])
        self._rules[start] = self._conversions.pending[start] = rules

    def _place(self, function: int) -> str:
        name = f" {self._names[function]!r}" if function in self._names else ""
        return f"function{name} at {self._base + function:#x}"

    def _check_place(self, start: int, end: int) -> None:
        if start % self._arch.unit:
            hint = ": leave out the Thumb bit" if self._arch.thumb_bit else ""
            raise UnwindError(f"its address is not a multiple of {self._arch.unit}{hint}")
        if start < 0 or end > self._size:
            arena = self._span(0, self._size)
            raise UnwindError(f"its code {self._span(start, end)} is not in the arena {arena}")
        if start < self._top and (row := self._overlapping(start, end - 1)):
            other = self._span(row[_START], row[_LAST] + 1)
            raise UnwindError(f"its code {self._span(start, end)} overlaps the block at {other}")

    def _check_batch(self, batch: Batch) -> NDArray[np.bool_]:
        """Returns which functions end in their only epilog, which the checks find on the way."""
        faults = Faults(batch)
        faults.check_places(self._size)
        rows = self._overlapping_rows(batch.starts, batch.starts + batch.lengths - 1)

        def overlap(index: int) -> str:
            row = self._rows[int(rows[index])]
            return f"its code overlaps the block at {self._span(row[_START], row[_LAST] + 1)}"

        faults.note(rows >= 0, overlap)
        ends_in_epilog = faults.check_frames()
        faults.check_overlaps()
        faults.raise_first()
        return ends_in_epilog

    def _insert_batch(self, batch: Batch, encoded: EncodedBatch, owners: Integers) -> None:
        packed, xdata = encoded.packed_words(), np.zeros_like(encoded.lengths)
        for blocks, words, counts in encoded.xdata():
            xdata[blocks] = self._pool.acquire_all(words, counts)
        self._occupy(int(batch.starts.min()), int((batch.starts + batch.lengths).max()))
        order = np.argsort(batch.starts[encoded.functions], kind="stable")
        for first in range(0, len(order), CHUNK):
            blocks = order[first : first + CHUNK]
            functions = encoded.functions[blocks]
            rows = np.zeros((len(blocks), len(_COLUMNS)), np.uint32)
            rows[:, _FUNCTION] = rvas = batch.starts[functions]
            rows[:, _START] = starts = rvas + encoded.offsets[blocks]
            rows[:, _LAST] = starts + encoded.lengths[blocks] - 1
            rows[:, _PACKED], rows[:, _XDATA] = packed[blocks], xdata[blocks]
            rows[:, _OWNER] = owners[functions]
            self._rows.merge(rows)

    def _occupy(self, start: int, end: int) -> None:
        """Notes that rows are added between two RVAs. `_pdata` can only grow at its end."""
        if start < self._top and self._pdata.length:
            self._pdata, self._pdata_rows = GrowingBytes(), 0
        if end > self._top:
            self._top = end

    def _overlapping_rows(self, firsts: Integers, lasts: Integers) -> Integers:
        """For each pair of RVAs, the index of the row that `_overlapping` finds, or -1."""
        rows, found = self._rows.floors(lasts, _LAST)
        return np.where(found >= firsts, rows, -1)

    def _overlapping(self, first: int, last: int) -> Sequence[int]:
        """The highest row that has any of the bytes from one RVA to another, or an empty one."""
        row = self._rows.floor(last)
        return row if row and row[_LAST] >= first else ()

    def _keep(self, owner: object) -> int:
        if not self._vacant_owners:
            self._owners.append(owner)
            return len(self._owners) - 1
        index = self._vacant_owners.pop()
        self._owners[index] = owner
        return index

    def _keep_all(self, owners: list[object]) -> Integers:
        reused = [self._keep(owner) for owner in owners[: len(self._vacant_owners)]]
        indexes = np.arange(len(owners)) + len(self._owners) - len(reused)
        indexes[: len(reused)] = reused
        self._owners += owners[len(reused) :]
        return indexes

    def _entry(self, row: Sequence[int]) -> Entry:
        start, packed, number, last, function, offset, owner = row
        if entry := self._entries.get(start):
            return entry
        xdata = None if packed else self._pool.read(number)
        span = start - function, last + 1 - function
        rules, name = self._rules.get(start), self._names.get(function)
        block = None if rules else unchecked_block(self.arch, *span, xdata, packed or None)
        if len(self._entries) >= _CACHED_ENTRIES:
            self._entries.clear()
        entry = Entry(self._base + function, block, self._owners[owner], offset, rules, name)
        self._entries[start] = entry
        return entry

    def _compact(self) -> None:
        self._pool, numbers = self._pool.compacted()
        rows, self._rows = self._rows.tail(0, slice(None)), SortedRows(len(_COLUMNS))
        rows[:, _XDATA] = np.where(rows[:, _PACKED], 0, numbers[rows[:, _XDATA]])
        self._rows.merge(rows)
        self._conversions.renumber(numbers)

    def _span(self, start: int, end: int) -> str:
        return f"{self._base + start:#x}-{self._base + end:#x}"


def _view(code: bytes | bytearray | memoryview | None) -> memoryview | None:
    try:
        return None if code is None else memoryview(code).cast("B")
    except TypeError:
        raise UnwindError(f"code must be contiguous bytes, not {type(code).__name__}") from None
