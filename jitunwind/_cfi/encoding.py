"""DWARF's numbers, call frame instructions and register numbering."""

from functools import lru_cache

from jitunwind._isa import Architecture
from jitunwind._rules import Address

# Call frame instructions (DW_CFA_*). The first three hold a small operand in their low six bits.
ADVANCE_LOC, OFFSET, RESTORE = 0x40, 0x80, 0xC0
SMALL_OPERANDS = 0x40
NOP = b"\x00"
ADVANCE_LOC1, ADVANCE_LOC2, ADVANCE_LOC4 = b"\x02", b"\x03", b"\x04"
OFFSET_EXTENDED, RESTORE_EXTENDED = b"\x05", b"\x06"
UNDEFINED, SAME_VALUE, REGISTER = b"\x07", b"\x08", b"\x09"
REMEMBER_STATE, RESTORE_STATE = b"\x0a", b"\x0b"
DEF_CFA, DEF_CFA_REGISTER, DEF_CFA_OFFSET = b"\x0c", b"\x0d", b"\x0e"
DEF_CFA_EXPRESSION, EXPRESSION = b"\x0f", b"\x10"
OFFSET_EXTENDED_SF, VAL_EXPRESSION = b"\x11", b"\x16"
DEF_CFA_SF, DEF_CFA_OFFSET_SF = b"\x12", b"\x13"
NEGATE_RA_STATE, GNU_ARGS_SIZE = b"\x2d", b"\x2e"

# Operations of an expression (DW_OP_*).
BREG0, SHORT_BREGS, BREGX = 0x70, 32, b"\x92"
DEREF, CONSTS, PLUS, PLUS_UCONST = b"\x06", b"\x11", b"\x22", b"\x23"


@lru_cache(maxsize=1024)
def uleb(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + uleb(value >> 7)


def sleb(value: int) -> bytes:
    if -0x40 <= value < 0x40:
        return bytes([value & 0x7F])
    return bytes([value & 0x7F | 0x80]) + sleb(value >> 7)


def counted(data: bytes) -> bytes:
    return uleb(len(data)) + data


@lru_cache(maxsize=4096)
def advance(arch: Architecture, distance: int) -> bytes:
    """Moves on by some bytes of machine code."""
    units = distance // arch.unit
    if units < SMALL_OPERANDS:
        return bytes([ADVANCE_LOC | units]) if units else b""
    if units < 1 << 8:
        return ADVANCE_LOC1 + units.to_bytes(1, "little")
    if units < 1 << 16:
        return ADVANCE_LOC2 + units.to_bytes(2, "little")
    return ADVANCE_LOC4 + units.to_bytes(4, "little")


def expression(arch: Architecture, address: Address) -> bytes:
    """The operations that compute an address."""
    base, offset = address
    if isinstance(base, str):
        column = arch.dwarf_columns[base]
        operation = bytes([BREG0 + column]) if column < SHORT_BREGS else BREGX + uleb(column)
        return operation + sleb(offset)
    return expression(arch, base) + DEREF + (CONSTS + sleb(offset) + PLUS if offset else b"")
