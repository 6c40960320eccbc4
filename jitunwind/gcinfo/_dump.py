"""GC info as text: the three jobs of CoreCLR's GCDump."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import fields
from typing import NamedTuple

from jitunwind._errors import UnwindError
from jitunwind.gcinfo._decode import Decoder
from jitunwind.gcinfo._format import CHUNK_BITS, version_of
from jitunwind.gcinfo._model import Slot, Table, members, number


class Line(NamedTuple):
    """A line of a dump, before its columns are added."""

    text: str
    item: Hashable = None  # the decoder's name for the bits that say this
    offset: int | None = None


class GcDump:
    """Prints a blob's header, its table or the slots live at an offset, like CoreCLR's `GCDump`.

    Each method takes `data` that starts with a blob, and ignores what follows it. It raises
    `UnwindError` if the part that it reads is refused, as by `GcInfo.decode`.

    Args:
        version: The version of the blobs, from 2 to 5.
        max_bytes: How many of the bytes that encode a line are shown before it, up to 65,535. With
            0 the column is dropped. Items are not aligned to bytes, so neighbours share some.
        code_offsets: Whether lines show their code offset.
        output: Is called with each line, without a newline.

    Raises:
        UnwindError: `version` or `max_bytes` is out of range, or `output` cannot be called.
    """

    def __init__(
        self,
        *,
        version: int = 4,
        max_bytes: int = 5,
        code_offsets: bool = True,
        output: Callable[[str], object] = print,
    ) -> None:
        if not callable(output):
            raise UnwindError(f"output must be a function of one line, not {output!r}")
        self._version = version_of(version)
        self._max_bytes = number(max_bytes, "max_bytes", range(1 << 16))
        self._code_offsets, self._output = code_offsets, output

    def header(self, data: bytes | bytearray | memoryview) -> int:
        """Prints the header of the blob in `data`, without the fields that have their default.

        Returns:
            The header's size in bytes, with the byte that it may share with the table.
        """
        decoder = Decoder(data, self._version)
        self._print(decoder, header_lines(decoder))
        return decoder.header_size

    def table(self, data: bytes | bytearray | memoryview) -> int:
        """Prints the interruptible spans, the slots and their liveness, for the blob in `data`.

        In a span, a slot becomes live at `+` and dies at `-`. Every safepoint names all its live
        tracked slots, so a small blob can make gigabytes of text. To stop that on untrusted input,
        raise from your `output`.

        Returns:
            The size in bytes of what follows the header. The two sizes add up to the blob's.
        """
        decoder = Decoder(data, self._version)
        self._print(decoder, table_lines(decoder, decoder.table()))
        return decoder.bits.size - decoder.header_size

    def frame(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        """Prints the slots of the blob in `data` that are live at `offset`.

        Raises:
            UnwindError: The offset is not safe.
        """
        decoder = Decoder(data, self._version)
        table = decoder.table()
        live = table.live_at(offset)
        lines = [line._replace(offset=offset) for slot, line in _slot_lines(table) if slot in live]
        self._print(decoder, lines or [Line("no references", offset=offset)])

    def _print(self, decoder: Decoder, lines: Iterable[Line]) -> None:
        for text in in_columns(decoder, lines, self._max_bytes, self._code_offsets):
            self._output(text)


def in_columns(
    decoder: Decoder, lines: Iterable[Line], max_bytes: int = 5, code_offsets: bool = True
) -> Iterator[str]:
    for text, item, offset in lines:
        columns = []
        if max_bytes:
            start, end = decoder.bits.spans.get(item, (0, 0))
            raw = decoder.bits.data[start // 8 : (end + 7) // 8 if start < end else 0]
            shown = raw[:max_bytes].hex() + ".." * (len(raw) > max_bytes)
            columns.append(shown.ljust(2 * max_bytes + 2))
        if code_offsets:
            columns.append(" " * 6 if offset is None else f"{offset:#06x}")
        yield "  ".join([*columns, text])


def header_lines(decoder: Decoder) -> Iterator[Line]:
    yield Line("fat header" if decoder.fat else "slim header", "flags")
    yield Line(f"code_length {decoder.code_length:#x}", "code_length")
    for field in fields(decoder.header):
        name, value = field.name, getattr(decoder.header, field.name)
        if value != field.default:
            yield Line(name if value is True else f"{name} {_text(value)}", name)


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(map(_text, value)) or "no references"
    return hex(value) if isinstance(value, int) else str(value)


def table_lines(decoder: Decoder, table: Table) -> Iterator[Line]:
    yield Line(f"safepoints {len(table.safepoints)}, ranges {len(table.ranges)}", "counts")
    for index, (start, end) in enumerate(table.ranges):
        yield Line(f"interruptible for {end - start:#x} bytes", ("range", index), start)
    yield from (line for _, line in _slot_lines(table))
    for index, (offset, mask) in enumerate(table.safepoints.items()):
        live = [table.tracked[slot] for slot in members(mask)]
        yield Line(f"safepoint: {_text(live)}" if live else "safepoint", ("live", index), offset)
    yield from _transition_lines(table, decoder.version.unit << CHUNK_BITS)


def _slot_lines(table: Table) -> Iterator[tuple[Slot, Line]]:
    for kind, slots in [("tracked", table.tracked), ("untracked", table.untracked)]:
        for index, slot in enumerate(slots):
            yield slot, Line(f"{kind} {slot}", (kind, index))


def _transition_lines(table: Table, chunk_size: int) -> Iterator[Line]:
    changes = defaultdict(list)
    for slot, transitions in zip(table.tracked, table.transitions, strict=True):
        for index, position in enumerate(transitions):
            changes[position].append(f"-{slot}" if index % 2 else f"+{slot}")
    previous = None
    for position, texts in sorted(changes.items()):
        # A chunk's transitions are stored slot by slot, so its first line shows all of its bytes.
        chunk = "chunk", position // chunk_size
        item = None if chunk == previous else chunk
        yield Line(", ".join(texts), item, table.offset_of(position))
        previous = chunk
