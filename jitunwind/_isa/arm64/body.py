"""Picks out the few instructions of an ARM64 body that could concern its frame, all at once.

Each of a word's four bytes is looked up in a table whose eight bits stand for eight patterns. A
word fits a pattern if all four bytes do. The patterns follow the Arm ARM's encoding index, and err
on the side of fitting.
"""

import sys
from array import array
from collections.abc import Callable, Collection, Iterable
from functools import cache, lru_cache

from jitunwind._isa.arm64.registers import BITS, PRESERVED
from jitunwind._isa.arm64.templates import lift
from jitunwind._isa.description import BodyReader
from jitunwind._isa.fields import signed
from jitunwind._isa.instruction import Access

# A set of bytes is a table of 256 bytes, as one number, that has a 1 for each of its members.
_ANY = int.from_bytes(b"\1" * 256, "little")
_WITH_BIT = [int.from_bytes(bytes(n >> bit & 1 for n in range(256)), "little") for bit in range(8)]


@cache
def _bytes(*patterns: str) -> int:
    """The bytes whose bits fit one of the patterns."""
    union = 0
    for pattern in patterns:
        fitting = _ANY
        for mark, with_bit in zip(reversed(pattern), _WITH_BIT, strict=True):
            fitting &= {"1": with_bit, "0": ~with_bit, ".": _ANY}[mark]
        union |= fitting
    return union


def _field(shift: int, numbers: Collection[int]) -> int:
    """The bytes that hold one of these register numbers at a bit."""
    return sum(_bytes(f"{number:05b}{'.' * shift}".rjust(8, ".")) for number in numbers)


def _numbers(names: Collection[str], bank: str) -> set[int]:
    return {int(name[1:]) for name in names if name[0] == bank}


# By the top byte. With the branches go adr, and SVE, the exclusives, SME and the copying of
# memory, whose fields differ.
_CONTROL = _bytes("000101..", "01010100", ".01101..", "0..10000")
_CONTROL |= _bytes("...0010.", "..001000", "1..0000.", "00011.01")
_CALLS_AND_HINTS = _bytes("100101..", "110101..")
_WRITES_INTEGER = _bytes("...100..", "....101.", "....100.", "11010101")
_WRITES_SP = _bytes("..01000.", ".0.10010", ".1010010", "..001011", "1..11010")


def screen_for(saved: frozenset[str]) -> Callable[[bytes], bytes]:
    """For a frame that saves these registers: what gives a byte for each word, 0 if it is harmless.

    A harmless word is no branch or return, stores nothing through sp or x29, and writes neither of
    these. Nor can it put back a preserved register that is not saved, or change lr unless that is.
    """
    unsaved = PRESERVED - saved
    integers = _numbers(unsaved, "x") | {29}
    frame = integers & {29, 30}
    control = _CONTROL | _CALLS_AND_HINTS if 30 in frame else _CONTROL
    # Bits 9 to 5 name the base of an access: x29, x30 or sp.
    base = _bytes("111.....", "101.....", *["110....."] * (30 in frame))
    patterns = [  # by byte, from the lowest
        (_ANY, _ANY, _ANY, control),
        (_ANY, _ANY, _ANY - _bytes(".01....."), _bytes("1101011.")),  # br and ret, but not blr
        (_field(0, integers), _ANY, _ANY, _WRITES_INTEGER),
        (_field(0, _numbers(unsaved, "d") | frame), _ANY, _ANY, _bytes("....11..")),  # vectors
        (_ANY, _field(2, integers), _ANY, _bytes("..10100.")),  # the second register of a pair
        (_field(0, [31]), _ANY, _ANY, _WRITES_SP),
        (base, _bytes("......11"), _ANY - _bytes("010....."), _bytes("....1.0.")),  # no plain load
        (base, _bytes(".....111"), _ANY, _bytes("..111.00")),  # a single load that writes back
    ]
    first, second, third, fourth = (
        sum(fitting << bit for bit, fitting in enumerate(lane)).to_bytes(256, "little")
        for lane in zip(*patterns, strict=True)
    )
    number = int.from_bytes

    def suspects(code: bytes) -> bytes:
        fits = (
            number(code[0::4].translate(first), "little")
            & number(code[1::4].translate(second), "little")
            & number(code[2::4].translate(third), "little")
            & number(code[3::4].translate(fourth), "little")
        )
        return fits.to_bytes(len(code) // 4, "little")

    return suspects


_DISTANCES = {  # by a branch's top byte: where its distance starts, and that field's sign bit
    _bytes("000101.."): (0, 1 << 25),
    _bytes("01010100", ".011010."): (5, 1 << 18),
    _bytes(".011011."): (5, 1 << 13),
}
_DISTANCE_BY_TOP = [
    next((field for tops, field in _DISTANCES.items() if tops >> 8 * top & 1), None)
    for top in range(256)
]


def sift(code: bytes, suspects: Iterable[int], guarded: int) -> tuple[list[int], list[int], bool]:
    """The branches' targets, the suspects that may touch what is guarded, and if the rest use sp.

    Places count words. To use sp is to store through it.
    """
    words, targets, others, touched = array("I", code), [], [], 0
    if sys.byteorder == "big":
        words.byteswap()
    for at in suspects:
        if distance := _DISTANCE_BY_TOP[code[4 * at + 3]]:
            shift, sign = distance
            field = words[at] >> shift
            targets.append(at + (field & sign - 1) - (field & sign))
        elif (footprint := _footprint(words[at])) & guarded:
            others.append(at)
        else:
            touched |= footprint
    return targets, others, touched & _ALL_BY_SP != 0


# A footprint has the bits of the registers that are written or stored, and above those a bit for
# each slot that is stored to, by its base and offset.
_BASES = {29: "x29", 31: "sp"}
_LOWEST, _HIGHEST = -512, 4096  # the slots beyond these offsets share a bit


@lru_cache(maxsize=1 << 12)
def slot_bit(base: str, offset: int) -> int:
    slot = min(max(offset, _LOWEST), _HIGHEST) - _LOWEST >> 3
    return 1 << len(BITS) + 2 * slot + (base != "sp")


_ALL_BY_SP = (slot_bit("sp", _HIGHEST) * 4 - slot_bit("sp", _LOWEST)) // 3  # every other bit


@lru_cache(maxsize=1 << 14)
def _footprint(word: int) -> int:
    """In doubt it is that of sp, which every frame guards."""
    if (footprint := _frame_access(word)) is not None:
        return footprint
    instruction = lift(word.to_bytes(4, "little"))
    effect = instruction.effect
    only_writes_registers = not effect or (isinstance(effect, Access) and effect.load)
    if instruction.flow == "next" and only_writes_registers:
        return sum(BITS.get(name, 0) for name in instruction.writes)
    return BITS["sp"]


def _frame_access(word: int) -> int | None:
    """The footprint of a load or store at a constant offset from sp or x29."""
    scale, is_vector, loads = word >> 30, word >> 26 & 1, word >> 22 & 1
    size, moved = 16 if is_vector and word >> 23 & 1 else 1 << scale, 1 << (word & 31)
    if word & 0x3B80_0000 == 0x2900_0000 and (is_vector or scale != 1):  # a pair
        size = 8 << (scale if is_vector else scale >> 1)
        offset = signed(word >> 15, 7) * size // 2
        moved |= 1 << (word >> 10 & 31)
    elif word & 0x3B00_0000 == 0x3900_0000:  # an unsigned offset
        offset = (word >> 10 & 0xFFF) * size
    elif word & 0x3B20_0C00 == 0x3800_0000:  # an unscaled one
        offset = signed(word >> 12, 9)
    else:
        return None
    if not (base := _BASES.get(word >> 5 & 31)):
        return None
    footprint = moved * BITS["d0"] if is_vector else moved & ~BITS["sp"]  # 31 is xzr
    for slot in () if loads else range(offset & -8, offset + size, 8):
        footprint |= slot_bit(base, slot)
    return footprint


BODY = BodyReader(bytes.fromhex("c0035fd6"), screen_for, slot_bit, sift)
