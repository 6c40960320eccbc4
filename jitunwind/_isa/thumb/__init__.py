"""Thumb-2, as Windows on 32-bit ARM uses it."""

from jitunwind._isa.description import Architecture
from jitunwind._isa.fields import Field
from jitunwind._isa.instruction import EVERYTHING
from jitunwind._isa.thumb.boundaries import pending_conditions
from jitunwind._isa.thumb.lift import lift
from jitunwind._isa.thumb.opcodes import ROWS
from jitunwind._isa.thumb.registers import ALIASES, BITS, DWARF_COLUMNS, HOMES, PRESERVED, span

THUMB = Architecture(
    name="arm",
    word=4,
    unit=2,
    thumb_bit=1,
    pc_ahead=4,
    sp_alignment=4,  # it is 8 only at public calls, and __chkstk is not one
    homes=HOMES,
    aliases=ALIASES,
    bits=BITS,
    dwarf_columns=DWARF_COLUMNS,
    preserved=PRESERVED,
    link="lr",
    result="r0",
    signs=False,
    chain="r11",
    frame_pointers=frozenset(span("r", 4, 11)),
    probe=("r4", 4),
    lift=lift,
    touches=lambda raw: EVERYTHING,
    pending_conditions=pending_conditions,
    rows=ROWS,
    end=b"\xff",
    phantom_bit=Field(22, 1),
    epilog_count=Field(23, 5),
    code_words=Field(28, 4),
    scope_reserved=Field(18, 2),
    scope_condition=Field(20, 4),
    scope_index=Field(24, 8),
)
