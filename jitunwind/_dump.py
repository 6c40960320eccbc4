"""Shows each code of a block, or each rule, beside its instruction."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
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

    offset: int | None  # in its sequence; None if the code stands for no instruction of this block
    instruction: str  # empty if there is none, or if it lies outside the machine code
    code: Code | None  # None in the body


class Rows:
    """Those of one sequence. Functions with the same codes and instructions share them."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = list(rows)
        self.offsets = [row.offset for row in self.rows if row.offset is not None]
        self._cells = [
            ("", text, code.raw.hex(" ") if code else "", str(code or ""))
            for _, text, code in self.rows
        ]
        self.widths = _widths(self._cells)[1:]
        self._padded: dict[tuple[int, ...], list[tuple[int | None, str]]] = {}

    def lines(self, start: int, indent: int, widths: tuple[int, ...]) -> list[str]:
        """Each address takes up `indent` columns."""
        if widths not in self._padded:
            lines = (_line(cells, (0, *widths)) for cells in self._cells)
            self._padded[widths] = list(zip((row.offset for row in self.rows), lines, strict=True))
        return [
            ("" if offset is None else f"    {start + offset:#06x}").ljust(indent) + text
            for offset, text in self._padded[widths]
        ]


class Part(NamedTuple):
    """A prolog, an epilog or a piece of the body, at its address."""

    title: str
    start: int
    rows: Rows


def dump(code: bytes, blocks: Rules | Iterable[Block], *, body: bool = False) -> str:
    """A readable listing of a function's blocks or rules. `code` starts where offsets count from.

    With `body`, the instructions that have no code or no new rule are listed too.
    """
    if isinstance(blocks, Rules):
        return "\n".join(rule_lines(code_bytes(code), blocks, body=body))
    section, lines = Segment(0, code_bytes(code)), []
    for block in block_list(blocks):
        record = block.decode()
        parts = listing(section, block, record)
        if body:
            *before, last = _bodies(section, block, record)
            parts[2:] = [*chain.from_iterable(zip(before, parts[2:], strict=True)), last]
        lines += [heading(block), *record_lines(record, parts)]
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
    return [
        f"rules {start:#x}..{start + rules.length:#x}",
        *(f"    {_line(row, widths)}" for row in table),
    ]


def _bodies(section: Segment, block: Block, record: Record) -> Iterator[Part]:
    """What lies before each epilog, and after the last. Data is shown as if it were code."""
    arch = architecture(block.arch)
    starts = [extent(record.prolog), *(epilog.end for epilog in record.epilogs)]
    ends = [*(epilog.start for epilog in record.epilogs), record.length]
    for start, end in zip(starts, ends, strict=True):
        offset, rows = 0, []
        code = section.data[block.start + start : block.start + max(end, 0)]
        for raw in arch.each_instruction(code):
            rows.append(Row(offset, arch.lift(raw).text, None))
            offset += len(raw)
        yield Part("body", block.start + start, Rows(rows))


def listing(section: Segment, block: Block, record: Record) -> list[Part]:
    """The phantom prolog, the prolog, and each epilog."""
    arch = architecture(block.arch)

    def part(title: str, start: int, size: int, codes: tuple[Code, ...]) -> Part:
        at = start - section.address
        # A Thumb-2 instruction may be longer than its code says.
        machine_code = section.data[at : at + size + 4 - arch.unit] if at >= 0 else b""
        return Part(title, start, _beside(arch, codes, machine_code))

    parts = [
        Part("phantom prolog", block.start, _without_instructions(record.phantom)),
        part("prolog", block.start, extent(record.prolog), record.prolog),
    ]
    for epilog in record.epilogs:
        title = f"epilog if {epilog.condition}" if epilog.condition else "epilog"
        parts.append(part(title, block.start + epilog.start, extent(epilog.codes), epilog.codes))
    return parts


@lru_cache(maxsize=256)
def _without_instructions(codes: tuple[Code, ...]) -> Rows:
    return Rows(Row(None, "", code) for code in codes)


@lru_cache(maxsize=4096)
def _beside(arch: Architecture, codes: tuple[Code, ...], machine_code: bytes) -> Rows:
    rows, offset, is_own = [], 0, True
    for code in codes:
        is_own = is_own and code.step.kind != "end_c"
        if is_own and code.opsize:
            raw = machine_code[offset : offset + 4]
            rows.append(Row(offset, arch.lift(raw).text if raw else "", code))
            offset += code.opsize
        else:
            rows.append(Row(None, "", code))
    return Rows(rows)


def heading(block: Block) -> str:
    if block.xdata is None:
        form = f"packed {block.packed:#010x}"
    else:
        shown = block.xdata[:32].hex(" ", -4) + (" ..." if len(block.xdata) > 32 else "")
        form = f"xdata, {len(block.xdata)} bytes: {shown}"
    return f"block {block.start:#x}..{block.end:#x}  {form}"


def record_lines(record: Record, parts: list[Part], handler_name: str | None = None) -> list[str]:
    lines: list[str] = []
    if shown := [part for part in parts if part.rows.rows]:
        widths = tuple(map(max, _LEAST_WIDTHS[1:], *[part.rows.widths for part in shown]))
        last = max([start + rows.offsets[-1] for _, start, rows in shown if rows.offsets] or [0])
        for title, start, rows in shown:
            lines.append(f"  {title}")
            lines += rows.lines(start, len(f"    {last:#06x}"), widths)
    if record.handler is not None:
        data = f", data {record.handler_data.hex()}" if record.handler_data else ""
        lines.append(f"  handler {handler_name or hex(record.handler)}{data}")
    return lines


def _widths(table: Sequence[Sequence[str]]) -> list[int]:
    """Of each column but the last."""
    columns = list(zip(*table, strict=True))[:-1]
    return [
        max(least, *map(len, cells)) for least, cells in zip(_LEAST_WIDTHS, columns, strict=False)
    ]


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "  ".join([*map(str.ljust, cells, widths), cells[-1]]).rstrip()
