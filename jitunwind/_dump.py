"""Shows each code of a block, or each rule, beside its instruction."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from jitunwind._analysis.program import Segment, code_bytes
from jitunwind._isa import Architecture, architecture
from jitunwind._isa.steps import Code
from jitunwind._rules import Rules
from jitunwind._xdata.block import Block, block_list
from jitunwind._xdata.codes import extent
from jitunwind._xdata.record import Record

# Most blocks fit these, and so line up with each other. One that does not widens its own.
_LEAST_WIDTHS = (6, 32, 8)


class Row(NamedTuple):
    """One line of a listing: an instruction, its code, or both."""

    address: int | None  # None if the code stands for no instruction of this block
    instruction: str  # empty if there is none, or if it lies outside the machine code
    code: Code | None  # None in the body


class Listing(NamedTuple):
    """The rows of each sequence of a record."""

    phantom: list[Row]
    prolog: list[Row]
    epilogs: list[list[Row]]


def dump(code: bytes, blocks: Rules | Iterable[Block], *, body: bool = False) -> str:
    """A readable listing of a function's blocks or rules. `code` starts where offsets count from.

    With `body`, the instructions that have no code or no new rule are listed too.
    """
    if isinstance(blocks, Rules):
        return "\n".join(rule_lines(code_bytes(code), blocks, body=body))
    section, lines = Segment(0, code_bytes(code)), []
    for block in block_list(blocks):
        record = block.decode()
        rows = listing(section, block, record)
        bodies = list(_bodies(section, block, record)) if body else []
        lines += [heading(block), *record_lines(record, rows, bodies=bodies)]
    return "\n".join(lines)


def rule_lines(code: bytes, rules: Rules, start: int = 0, *, body: bool = False) -> list[str]:
    """Each rule beside the first instruction that it holds before."""
    arch, table = rules._arch, []
    for (offset, rule), end in zip(rules, [*rules._offsets[1:], rules.length], strict=True):
        instructions = arch.each_instruction(code[offset:end])
        raw = next(instructions, b"")
        table.append((f"{start + offset:#06x}", arch.lift(raw).text if raw else "", str(rule)))
        for following in instructions if body else ():
            offset, raw = offset + len(raw), following
            table.append((f"{start + offset:#06x}", arch.lift(raw).text, ""))
    widths = _widths(table)
    return [f"rules {start:#x}..{start + rules.length:#x}", *(_line(row, widths) for row in table)]


def _bodies(section: Segment, block: Block, record: Record) -> Iterator[list[Row]]:
    """What lies before each epilog, and after the last. Data is shown as if it were code."""
    arch = architecture(block.arch)
    starts = [extent(record.prolog), *(epilog.end for epilog in record.epilogs)]
    ends = [*(epilog.start for epilog in record.epilogs), record.length]
    for start, end in zip(starts, ends, strict=True):
        address, rows = block.start + start, []
        for raw in arch.each_instruction(section.data[address : block.start + max(end, 0)]):
            rows.append(Row(address, arch.lift(raw).text, None))
            address += len(raw)
        yield rows


def listing(section: Segment, block: Block, record: Record) -> Listing:
    arch = architecture(block.arch)
    return Listing(
        [Row(None, "", code) for code in record.phantom],
        list(_beside(arch, section, block.start, record.prolog)),
        [list(_beside(arch, section, block.start + e.start, e.codes)) for e in record.epilogs],
    )


def _beside(
    arch: Architecture, section: Segment, address: int, codes: Iterable[Code]
) -> Iterator[Row]:
    is_own = True
    for code in codes:
        is_own = is_own and code.step.kind != "end_c"
        if is_own and code.opsize:
            offset = address - section.address
            raw = section.data[offset : offset + 4] if offset >= 0 else b""
            yield Row(address, arch.lift(raw).text if raw else "", code)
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


def record_lines(
    record: Record,
    rows: Listing,
    handler_name: str | None = None,
    *,
    bodies: Sequence[list[Row]] = (),
) -> Iterator[str]:
    titles = ["phantom prolog", "prolog"]
    titles += [f"epilog if {e.condition}" if e.condition else "epilog" for e in record.epilogs]
    parts = [rows.phantom, rows.prolog, *rows.epilogs]
    if bodies:
        titles[2:] = [*chain.from_iterable(("body", title) for title in titles[2:]), "body"]
        parts[2:] = [*chain.from_iterable(zip(bodies, rows.epilogs, strict=False)), bodies[-1]]
    tables = [list(map(_cells, part)) for part in parts]
    widths = _widths([*chain.from_iterable(tables)])
    for title, table in zip(titles, tables, strict=True):
        if table:
            yield f"  {title}"
            yield from (_line(cells, widths) for cells in table)
    if record.handler is not None:
        data = f", data {record.handler_data.hex()}" if record.handler_data else ""
        yield f"  handler {handler_name or hex(record.handler)}{data}"


def _cells(row: Row) -> tuple[str, ...]:
    place = "" if row.address is None else f"{row.address:#06x}"
    code = row.code
    return place, row.instruction, code.raw.hex(" ") if code else "", str(code or "")


def _widths(table: Sequence[Sequence[str]]) -> list[int]:
    """Of each column but the last."""
    columns = list(zip(*table, strict=True))[:-1]
    return [
        max(least, *map(len, cells)) for least, cells in zip(_LEAST_WIDTHS, columns, strict=False)
    ]


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "    " + "  ".join([*map(str.ljust, cells, widths), cells[-1]]).rstrip()
