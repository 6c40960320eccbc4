"""Shows each code of a block beside its instruction."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jitunwind._arch import Architecture, architecture
from jitunwind._check.disassemble import disassemble, instruction_bytes
from jitunwind._check.program import Section
from jitunwind._format.block import Block
from jitunwind._format.record import Record
from jitunwind._model import Code

# Most blocks fit these, and so line up with each other. One that does not widens its own.
_LEAST_WIDTHS = (6, 32, 8)


class Row(NamedTuple):
    address: int | None  # None if the code stands for no instruction of this block
    instruction: str  # empty if there is none, or if it lies outside the machine code
    code: Code


class Listing(NamedTuple):
    """The rows of each sequence of a record."""

    phantom: list[Row]
    prolog: list[Row]
    epilogs: list[list[Row]]


def dump(code: bytes, blocks: Iterable[Block]) -> str:
    """A readable listing of a function's blocks. `code` starts where their offsets count from."""
    section, lines = Section(0, bytes(code)), []
    for block in blocks:
        record = block.decode()
        lines += [heading(block), *record_lines(record, listing(section, block, record))]
    return "\n".join(lines)


def listing(section: Section, block: Block, record: Record) -> Listing:
    arch = architecture(block.arch)
    return Listing(
        [Row(None, "", code) for code in record.phantom],
        list(_beside(arch, section, block.start, record.prolog)),
        [list(_beside(arch, section, block.start + e.start, e.codes)) for e in record.epilogs],
    )


def _beside(
    arch: Architecture, section: Section, address: int, codes: Iterable[Code]
) -> Iterator[Row]:
    is_own = True
    for code in codes:
        is_own = is_own and code.step.kind != "end_c"
        if is_own and code.opsize:
            offset = address - section.address
            raw = instruction_bytes(arch, section.data, offset) if offset >= 0 else b""
            yield Row(address, disassemble(arch, raw).text if raw else "", code)
            address += code.opsize
        else:
            yield Row(None, "", code)


def heading(block: Block) -> str:
    if block.xdata is None:
        form = f"packed {block.packed:#010x}"
    else:
        shown = block.xdata[:32].hex(" ", -4) + (" ..." if len(block.xdata) > 32 else "")
        form = f"xdata, {len(block.xdata)} bytes: {shown}"
    return f"block {block.start:#x}..{block.end:#x}  {form}"


def record_lines(record: Record, rows: Listing, handler_name: str | None = None) -> Iterator[str]:
    titles = ["phantom prolog", "prolog"]
    titles += [f"epilog if {e.condition}" if e.condition else "epilog" for e in record.epilogs]
    tables = [list(map(_cells, part)) for part in (rows.phantom, rows.prolog, *rows.epilogs)]
    widths = [
        max([least, *(len(cells[column]) for table in tables for cells in table)])
        for column, least in enumerate(_LEAST_WIDTHS)
    ]
    for title, table in zip(titles, tables, strict=True):
        if table:
            yield f"  {title}"
            yield from (_line(cells, widths) for cells in table)
    if record.handler is not None:
        data = f", data {record.handler_data.hex()}" if record.handler_data else ""
        yield f"  handler {handler_name or hex(record.handler)}{data}"


def _cells(row: Row) -> tuple[str, ...]:
    place = "" if row.address is None else f"{row.address:#06x}"
    return place, row.instruction, row.code.raw.hex(" "), str(row.code)


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "    " + "  ".join([*map(str.ljust, cells, widths), cells[-1]])
