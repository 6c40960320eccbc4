"""The relocations that say where code goes or points, and the addends that instructions hold."""

from collections.abc import Callable, Mapping

from jitunwind._arch import ARM, ARM64, Architecture
from jitunwind._arch.base import Field
from jitunwind._check.instruction import signed

Addend = Callable[[int], int]  # from the instruction's four bytes, as a little-endian word


def _arm64_branch(field: Field) -> Addend:
    return lambda word: 4 * signed(field.get(word), field.bits)


def _adr(word: int) -> int:
    return signed(Field(5, 19).get(word) << 2 | Field(29, 2).get(word), 21)


def _adrp(word: int) -> int:
    # The addend counts bytes, not pages. The `add` or load that follows repeats its low 12 bits.
    return _adr(word) & ~0xFFF


_SIGN, _J1, _J2, _LOW = Field(10, 1), Field(29, 1), Field(27, 1), Field(16, 11)


def _thumb_conditional(word: int) -> int:
    top = _SIGN.get(word) << 2 | _J2.get(word) << 1 | _J1.get(word)
    return 2 * signed(top << 17 | Field(0, 6).get(word) << 11 | _LOW.get(word), 20)


def _thumb_branch(word: int) -> int:
    sign = _SIGN.get(word)
    top = sign << 2 | (_J1.get(word) == sign) << 1 | (_J2.get(word) == sign)
    return 2 * signed(top << 21 | Field(0, 10).get(word) << 11 | _LOW.get(word), 24)


# By the number of the IMAGE_REL_ARM64_* or IMAGE_REL_ARM_* type.
ADDENDS: Mapping[Architecture, Mapping[int, Addend]] = {
    ARM64: {
        0x03: _arm64_branch(Field(0, 26)),  # BRANCH26
        0x04: _adrp,  # PAGEBASE_REL21
        0x05: _adr,  # REL21
        0x0F: _arm64_branch(Field(5, 19)),  # BRANCH19
        0x10: _arm64_branch(Field(5, 14)),  # BRANCH14
    },
    ARM: {
        0x12: _thumb_conditional,  # BRANCH20T
        0x14: _thumb_branch,  # BRANCH24T
        0x15: _thumb_branch,  # BLX23T
    },
}
