"""From the words of `.pdata` to blocks, once an image or an object has given them addresses.

Whatever is wrong with one entry is recorded in that entry, and the rest are read as usual.

https://learn.microsoft.com/cpp/build/arm64-exception-handling#pdata-records
"""

from bisect import bisect_right
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from jitunwind._analysis.program import Program
from jitunwind._binaries.binary import UnwindEntry, outside_sections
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


class _Form(NamedTuple):
    """What the second word of an entry says. Functions with the same frame share it."""

    length: int
    xdata: bytes | None
    record: Record | None
    problem: str | None
    handler_name: str | None
    work: int  # of going through its codes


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
        self._forms: dict[int, _Form] = {}

    def read(self, entries: Iterable[UnwindEntry]) -> list[Block]:
        placed: list[tuple[UnwindEntry, Block]] = []
        for entry in entries:
            if entry.start is None:
                continue
            entry.names = self._names.get(entry.start, ())
            if entry.problem is None:
                self._fill(entry, entry.start)
            if entry.names or entry.handler_name:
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
        arch, word = self._arch, entry.word
        try:
            if start % arch.unit:
                raise UnwindError(f"the start {start:#x} is not a multiple of {arch.unit}")
            form = self._forms.get(word) or self._forms.setdefault(word, self._form(word))
        except UnwindError as error:
            entry.problem = error.cause
            return
        length, xdata, record, problem, entry.handler_name, work = form
        self._contents.spend(work)
        if outside := outside_sections(self._program, start, start + length):
            entry.problem = outside
            return
        entry.block = unchecked_block(
            arch.name, start, start + length, xdata, None if xdata else word
        )
        entry.record, entry.problem = record, problem

    def _form(self, word: int) -> _Form:
        arch, flag = self._arch, fields.PACKED_FLAG.get(word)
        if flag == _RESERVED_FLAG:
            raise UnwindError(f"the word {word:#010x} has the reserved flag 3")
        units, xdata, handler = (
            (fields.PACKED_LENGTH.get(word), None, None) if flag else self._xdata(word)
        )
        length, size = units * arch.unit, len(xdata or b"")
        try:
            record = decoded(arch, word if flag else None, xdata)
        except UnwindError as error:
            return _Form(length, xdata, None, error.cause, handler, size + self._most_codes(xdata))
        if record.handler and handler is None:
            handler = next(iter(self._names.get(record.handler, ())), None)
        return _Form(length, xdata, record, None, handler, size + _codes_in(record))

    def _xdata(self, address: int) -> tuple[int, bytes, str | None]:
        """Its function's length in units, its bytes, and the name of a handler to be linked."""
        head = self._program.read(address, 8)
        if not head:
            raise UnwindError(f"the xdata at {address:#x} lies outside the file's sections")
        try:
            parts = locate_parts(self._arch, head)
        except UnwindError as error:
            raise UnwindError(f"bad xdata: {error.cause}") from None
        # Only the handler knows how long its data is, so the block stops before that.
        units, xdata = (
            fields.LENGTH.get(parts.header),
            self._program.read(address, parts.handler_data),
        )
        handler = self._handlers.get(address + parts.handler)
        if handler and parts.handler < parts.handler_data == len(xdata):
            linked = xdata[: parts.handler] + (handler.address or 0).to_bytes(4, "little")
            return units, linked, handler.name
        return units, xdata, None

    def _most_codes(self, xdata: bytes | None) -> int:
        """How many codes a failed decoding may have read. It starts once at each index."""
        if xdata is None:
            return 0
        parts = locate_parts(self._arch, xdata[:8])
        pool, scopes = parts.handler - parts.codes, (parts.codes - parts.scopes) // 4
        return pool * min(pool, scopes + 2) if parts.handler_data == len(xdata) else 0


def _codes_in(record: Record) -> int:
    return len(record.prolog + record.phantom) + sum([len(each.codes) for each in record.epilogs])


def _longest_ascent(starts: list[int]) -> Container[int]:
    """The positions of as many starts as possible that are in order among themselves.

    Comparing neighbours would blame the entry after one that is too high, and not that one.
    """
    if starts == sorted(starts):
        return range(len(starts))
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
