"""From the words of `.pdata` to blocks, once an image or an object has given them addresses.

Whatever is wrong with one entry is recorded in that entry, and the rest are read as usual.

https://learn.microsoft.com/cpp/build/arm64-exception-handling#pdata-records
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from jitunwind._analysis.program import Program
from jitunwind._binaries.binary import UnwindEntry
from jitunwind._binaries.contents import Contents
from jitunwind._errors import UnwindError
from jitunwind._isa import fields
from jitunwind._xdata.block import Block, decoded, unchecked_block
from jitunwind._xdata.decode import locate_parts
from jitunwind._xdata.record import Record

ENTRY_SIZE = 8
_RESERVED_FLAG = 3


class Handler(NamedTuple):
    """What a linker would put into the handler's word of an `.xdata`."""

    name: str
    address: int | None


def cut_short(table: bytes) -> list[UnwindEntry]:
    """One bad entry for the bytes that follow a table's last whole one."""
    rest = len(table) % ENTRY_SIZE
    problem = f"the table ends with {rest} bytes, but an entry takes {ENTRY_SIZE}"
    return [UnwindEntry(None, problem=problem)] if rest else []


class EntryReader:
    """Fills in entries that have only a start and a word, and lists their blocks."""

    def __init__(
        self,
        contents: Contents,
        program: Program,
        names: Mapping[int, Sequence[str]],
        handlers: Mapping[int, Handler],
    ) -> None:
        self._contents, self._program, self._arch = contents, program, program.arch
        self._names, self._handlers = names, handlers

    def read(self, entries: Iterable[UnwindEntry]) -> list[Block]:
        placed: list[tuple[UnwindEntry, Block]] = []
        for entry in entries:
            if entry.start is None:
                continue
            entry.names = self._names.get(entry.start, ())
            if entry.problem is None:
                self._fill(entry, entry.start)
            self._contents.spend(len(entry.name or "") + len(entry.handler_name or ""))
            if entry.block:
                placed.append((entry, entry.block))

        blocks: list[Block] = []
        in_order = _longest_ascent([block.start for _, block in placed])
        for position, (entry, block) in enumerate(placed):
            if position in in_order:
                entry.index = len(blocks)
                blocks.append(block)
            elif entry.problem is None:
                entry.problem = "the entry is out of order, so a binary search can miss it"
        listed = (pair for pair in placed if pair[0].index is not None)
        for (entry, block), (_, following) in pairwise(listed):
            if block.end > following.start and entry.problem is None:
                entry.problem = (
                    f"the entry runs to {block.end:#x} and overlaps the next, "
                    f"which starts at {following.start:#x}"
                )
        return blocks

    def _fill(self, entry: UnwindEntry, start: int) -> None:
        try:
            entry.block = self._block(entry, start)
            entry.record = decoded(self._arch, entry.block.packed, entry.block.xdata)
        except UnwindError as error:
            entry.problem = error.cause
        if entry.block:
            codes = _codes_in(entry.record) if entry.record else self._most_codes(entry.block)
            self._contents.spend(codes + len(entry.block.xdata or b""))
        if entry.record and entry.record.handler and entry.handler_name is None:
            entry.handler_name = next(iter(self._names.get(entry.record.handler, ())), None)

    def _block(self, entry: UnwindEntry, start: int) -> Block:
        arch, word = self._arch, entry.word
        if start % arch.unit:
            raise UnwindError(f"the start {start:#x} is not a multiple of {arch.unit}")
        flag = fields.PACKED_FLAG.get(word)
        if flag == _RESERVED_FLAG:
            raise UnwindError(f"the word {word:#010x} has the reserved flag 3")
        if flag:
            end = self._end(start, fields.PACKED_LENGTH.get(word))
            return unchecked_block(arch.name, start, end, None, word)

        head = self._program.read(word, 8)
        if not head:
            raise UnwindError(f"the xdata at {word:#x} lies outside the file's sections")
        try:
            parts = locate_parts(arch, head)
        except UnwindError as error:
            raise UnwindError(f"bad xdata: {error.cause}") from None
        end = self._end(start, fields.LENGTH.get(parts.header))
        # Only the handler knows how long its data is, so the block stops before that.
        xdata = self._program.read(word, parts.handler_data)
        handler = self._handlers.get(word + parts.handler)
        if handler and parts.handler < parts.handler_data == len(xdata):
            entry.handler_name = handler.name
            xdata = xdata[: parts.handler] + (handler.address or 0).to_bytes(4, "little")
        return unchecked_block(arch.name, start, end, xdata, None)

    def _end(self, start: int, units: int) -> int:
        section, end = self._program.segment_at(start), start + units * self._arch.unit
        if section is None:
            raise UnwindError(f"the code at {start:#x} lies outside the file's sections")
        if end > (limit := section.address + len(section.data)):
            raise UnwindError(f"the entry runs to {end:#x}, but its section ends at {limit:#x}")
        return end

    def _most_codes(self, block: Block) -> int:
        """How many codes a failed decoding may have read. It starts once at each index."""
        if block.xdata is None:
            return 0
        parts = locate_parts(self._arch, block.xdata)
        pool, scopes = parts.handler - parts.codes, (parts.codes - parts.scopes) // 4
        return pool * min(pool, scopes + 2) if parts.handler_data == len(block.xdata) else 0


def _codes_in(record: Record) -> int:
    return len(record.prolog + record.phantom) + sum(len(each.codes) for each in record.epilogs)


def _longest_ascent(starts: Sequence[int]) -> set[int]:
    """The positions of as many starts as possible that are in order among themselves.

    Comparing neighbours would blame the entry after one that is too high, and not that one.
    """
    lowest_last: list[int] = []  # for each length, the lowest start that ends such an ascent
    lengths = []
    for start in starts:
        length = bisect_right(lowest_last, start)
        lowest_last[length : length + 1] = [start]
        lengths.append(length)
    kept, wanted = set(), len(lowest_last) - 1
    for position in reversed(range(len(starts))):
        if lengths[position] == wanted:
            kept.add(position)
            wanted -= 1
    return kept
