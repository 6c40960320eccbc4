"""Shows each code of a block, or each rule, beside its instruction."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from jitunwind._analysis.program import Program, Segment, code_bytes
from jitunwind._dump.picture import frame_picture
from jitunwind._errors import UnwindError, integer
from jitunwind._isa import architecture
from jitunwind._isa.steps import Code
from jitunwind._rules import Rules
from jitunwind._xdata.block import Block, block_list
from jitunwind._xdata.codes import extent
from jitunwind._xdata.record import Record

# Most blocks fit these, and so line up with each other. One that does not widens its own.
_LEAST_ADDRESS_WIDTH, _LEAST_WIDTHS = 6, (32, 8)
_LONGEST = 4  # bytes of an instruction


class Row(NamedTuple):
    """One line of a listing: an instruction, its code, or both."""

    offset: int | None  # in its part; None if the code stands for no instruction of this block
    instruction: str  # empty if there is none, or if it lies outside the machine code
    code: Code | None  # None in the body


class Part:
    """A prolog, an epilog or a piece of the body. Many functions share one."""

    def __init__(self, title: str, rows: Iterable[Row]) -> None:
        self.title, self.rows = title, list(rows)
        self.offsets = [row.offset for row in self.rows if row.offset is not None]
        self.cells = [(text, *_cells(code)) for _, text, code in self.rows]
        self.widths = _widths(self.cells, _LEAST_WIDTHS) or _LEAST_WIDTHS


@lru_cache(maxsize=4096)
def _cells(code: Code | None) -> tuple[str, str]:
    return (code.raw.hex(" "), str(code)) if code else ("", "")


# Each part of a block, and where it starts in the block.
Listing = list[tuple[int, Part]]


def dump(
    code: bytes, blocks: Rules | Iterable[Block], *, body: bool = False, at: int | None = None
) -> str:
    """Lists each unwind code, or each rule, beside its instruction.

    Args:
        code: The machine code, from where the offsets count.
        blocks: The blocks of a function, or its `Rules`.
        body: Also list the instructions that have no code or no new rule.
        at: In place of the listing, draw the frame before the instruction at this offset.

    Returns:
        Text for people to read. Its form may change.

    Raises:
        UnwindError: A block does not decode, or `at` is at no instruction of the function.
    """
    if at is not None:
        return "\n".join(_picture(code_bytes(code), blocks, integer(at, "at")))
    if isinstance(blocks, Rules):
        return "\n".join(rule_lines(code_bytes(code), blocks, body=body))
    section, lines = Segment(0, code_bytes(code)), []
    for block in block_list(blocks):
        record = block.decode()
        parts = listing(section, block, record)
        if body:
            *before, last = _bodies(section, block, record)
            parts[2:] = [*chain.from_iterable(zip(before, parts[2:], strict=True)), last]
        lines += [heading(block), *listing_text(block, parts).splitlines(), *handler_lines(record)]
    return "\n".join(lines)


def _picture(code: bytes, blocks: Rules | Iterable[Block], at: int) -> list[str]:
    if isinstance(blocks, Rules):
        return frame_picture(Program(blocks._arch, [Segment(0, code)]), 0, blocks, at)
    for block in block_list(blocks):
        if block.start <= at < block.end:
            program = Program(architecture(block.arch), [Segment(0, code)])
            return frame_picture(program, block.start, block, at)
    raise UnwindError("no block covers it", offset=at)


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
    widths = _widths(table, (_LEAST_ADDRESS_WIDTH, _LEAST_WIDTHS[0]))
    lines = (f"    {_line(cells, widths)}" for cells in table)
    return [f"rules {start:#x}..{start + rules.length:#x}", *lines]


def _bodies(section: Segment, block: Block, record: Record) -> Iterator[tuple[int, Part]]:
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
        yield start, Part("body", rows)


def listing(section: Segment, block: Block, record: Record) -> Listing:
    """The phantom prolog, the prolog, and each epilog."""
    name, data, at = block.arch, section.data, block.start - section.address
    prolog = data[at : at + _LONGEST * len(record.prolog)]
    parts = [(0, _phantom(record.phantom)), (0, _beside(name, "prolog", record.prolog, prolog))]
    for epilog in record.epilogs:
        start, codes = at + epilog.start, epilog.codes
        title = f"epilog if {epilog.condition}" if epilog.condition else "epilog"
        machine_code = data[start : start + _LONGEST * len(codes)] if start >= 0 else b""
        parts.append((epilog.start, _beside(name, title, codes, machine_code)))
    return parts


@lru_cache(maxsize=256)
def _phantom(codes: tuple[Code, ...]) -> Part:
    return Part("phantom prolog", (Row(None, "", code) for code in codes))


@lru_cache(maxsize=4096)
def _beside(arch_name: str, title: str, codes: tuple[Code, ...], machine_code: bytes) -> Part:
    arch = architecture(arch_name)
    rows, offset, is_own = [], 0, True
    for code in codes:
        is_own = is_own and code.step.kind != "end_c"
        if is_own and code.opsize:
            raw = machine_code[offset : offset + _LONGEST]
            rows.append(Row(offset, arch.lift(raw).text if raw else "", code))
            offset += code.opsize
        else:
            rows.append(Row(None, "", code))
    return Part(title, rows)


def heading(block: Block) -> str:
    if block.xdata is None:
        form = f"packed {block.packed:#010x}"
    else:
        shown = block.xdata[:32].hex(" ", -4) + (" ..." if len(block.xdata) > 32 else "")
        form = f"xdata, {len(block.xdata)} bytes: {shown}"
    return f"block {block.start:#x}..{block.end:#x}  {form}"


def listing_text(block: Block, parts: Listing) -> str:
    """The lines of a listing as one text, which is empty if it has no rows."""
    addresses = [block.start + start + offset for start, part in parts for offset in part.offsets]
    width = len(f"{max(addresses or [0]):#06x}")
    return _template(width, *[part for _, part in parts]) % tuple(addresses)


def handler_lines(record: Record, name: str | None = None) -> list[str]:
    if record.handler is None:
        return []
    data = f", data {record.handler_data.hex()}" if record.handler_data else ""
    return [f"  handler {name or hex(record.handler)}{data}"]


@lru_cache(maxsize=4096)
def _template(address_width: int, *parts: Part) -> str:
    """The text of these parts, with a blank for each address."""
    widths = map(max, _LEAST_WIDTHS, *[part.widths for part in parts])
    key = (address_width, *widths)
    return "\n".join([_part_template(part, *key) for part in parts if part.rows])


@lru_cache(maxsize=4096)
def _part_template(part: Part, address_width: int, *widths: int) -> str:
    address, no_address, lines = f"%-#{address_width}.4x", " " * address_width, [f"  {part.title}"]
    for row, cells in zip(part.rows, part.cells, strict=True):
        text = _line(cells, widths).replace("%", "%%")
        lines.append(f"    {no_address if row.offset is None else address}  {text}")
    return "\n".join(lines)


def _widths(table: Sequence[Sequence[str]], least: Sequence[int]) -> list[int]:
    """Of each column but the last."""
    columns = zip(least, zip(*table, strict=True), strict=False)
    return [max(width, *map(len, cells)) for width, cells in columns]


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "  ".join([*map(str.ljust, cells, widths), cells[-1]]).rstrip()
