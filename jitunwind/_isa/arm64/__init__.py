"""ARM64, with the calling convention that Windows, Linux and macOS have in common."""

from jitunwind._isa.arm64.body import BODY
from jitunwind._isa.arm64.opcodes import ROWS
from jitunwind._isa.arm64.registers import ALIASES, BITS, DWARF_COLUMNS, HOMES, PRESERVED
from jitunwind._isa.arm64.screen import touches
from jitunwind._isa.arm64.templates import lift
from jitunwind._isa.description import Architecture
from jitunwind._isa.fields import Field

ARM64 = Architecture(
    name="arm64",
    word=8,
    unit=4,
    thumb_bit=0,
    pc_ahead=0,
    sp_alignment=16,
    homes=HOMES,
    aliases=ALIASES,
    bits=BITS,
    dwarf_columns=DWARF_COLUMNS,
    preserved=PRESERVED,
    link="x30",
    result="x0",
    signs=True,
    chain="x29",
    frame_pointers=frozenset(["x29"]),
    probe=("x15", 1),
    lift=lift,
    touches=touches,
    pending_conditions=lambda read, floor, offset: None if (offset - floor) % 4 else (),
    body=BODY,
    rows=ROWS,
    end=b"\xe4",
    phantom_bit=Field(0, 0),
    epilog_count=Field(22, 5),
    code_words=Field(27, 5),
    scope_reserved=Field(18, 4),
    scope_condition=Field(0, 0),
    scope_index=Field(22, 10),
)
