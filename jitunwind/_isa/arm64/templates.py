"""Lifts the common ARM64 instructions from templates, which is much quicker than from their text.

Most words differ from another only in their registers and a constant. Capstone reads their
template, in which the constant is 1 and each register has the number of the bit where it starts:

    ldr x19, [x20, #24]    is    ldr x0, [x5, #8]    with x0 as x19, x5 as x20, and a factor of 3
"""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from jitunwind._isa.arm64.lift import DISASSEMBLER, lift_text
from jitunwind._isa.instruction import Access, Compare, Effect, Instruction, Move, Scaled

# From the encoding index of the Arm ARM. `rrrrr` is a register. A run of `u` is an unsigned
# constant that the effect is proportional to, and one of `s` a signed one. The first match counts.
_PATTERNS = (
    ".00101ssssssssssssssssssssssssss",  # b, bl
    "01010100sssssssssssssssssss.....",  # b.cond
    ".011010.sssssssssssssssssssrrrrr",  # cbz, cbnz
    ".011011......ssssssssssssssrrrrr",  # tbz, tbnz
    "00010000sssssssssssssssssssrrrrr",  # adr of a whole word
    "...10000...................rrrrr",  # the others, and adrp
    "...100010.uuuuuuuuuuuurrrrrrrrrr",  # add, sub and cmp of a constant
    ".1.1001010.uuuuuuuuuuuuuuuurrrrr",  # movz and movk, in the low 32 bits
    "...100101..................rrrrr",  # the others, and movn
    "...1001.0.............rrrrrrrrrr",  # logic on a constant, bit fields and shifts
    "...0101....rrrrr......rrrrrrrrrr",  # logic, add and sub on registers
    "..011010100rrrrr......rrrrrrrrrr",  # csel
    ".0011011.0.rrrrr.rrrrrrrrrrrrrrr",  # multiplication
    "..111.01..uuuuuuuuuuuurrrrrrrrrr",  # loads and stores at an unsigned offset
    "..111.00..0sssssssss..rrrrrrrrrr",  # at a signed one, or with write-back
    "..111.00..1rrrrr....10rrrrrrrrrr",  # at an index
    "..101.0...sssssssrrrrrrrrrrrrrrr",  # pairs
    "..011.00sssssssssssssssssssrrrrr",  # literals
    ".0011110..1......10000rrrrrrrrrr",  # floating point with one source
    ".0011110..1.....000000rrrrrrrrrr",  # to and from integers
    "00011110..1rrrrr....1.rrrrrrrrrr",  # with two sources
    "00011111...rrrrr.rrrrrrrrrrrrrrr",  # with three
    "0..01110..1rrrrr.....1rrrrrrrrrr",  # arithmetic on two vectors
    "0..01110..1.........10rrrrrrrrrr",  # on one
)
_TOP = 21  # the bits from here up select a few patterns to try
_SP_OR_ZERO = 31
_text_of = DISASSEMBLER.text_of


class _Encoding(NamedTuple):
    """One of the patterns, as numbers."""

    fixed_mask: int
    fixed_bits: int
    register_shifts: tuple[int, ...]
    constant_shift: int
    constant_limit: int
    sign_bit: int


@lru_cache(maxsize=1 << 16)
def lift(raw: bytes) -> Instruction:
    word = int.from_bytes(raw, "little")
    for encoding in _encodings(word >> _TOP) if len(raw) == 4 else ():
        if word & encoding.fixed_mask == encoding.fixed_bits:
            return _from_template(raw, word, encoding) or lift_text(raw)
    return lift_text(raw)


@cache
def _encodings(top: int) -> list[_Encoding]:
    every = map(_parsed, _PATTERNS)
    return [each for each in every if not (top ^ each.fixed_bits >> _TOP) & each.fixed_mask >> _TOP]


@cache
def _parsed(pattern: str) -> _Encoding:
    def mask(marks: str) -> int:
        return sum(1 << n for n, mark in enumerate(reversed(pattern)) if mark in marks)

    registers = tuple(32 - field.end() for field in re.finditer("r{5}", pattern))
    shift = max((mask("us") & -mask("us")).bit_length() - 1, 0)
    sign_bit = ((mask("s") >> shift) + 1) // 2
    return _Encoding(mask("01"), mask("1"), registers, shift, mask("us") >> shift, sign_bit)


def _from_template(raw: bytes, word: int, encoding: _Encoding) -> Instruction | None:
    _, _, register_shifts, constant_shift, constant_limit, sign_bit = encoding
    # What can change the meaning stays: a constant of 0, register 31, and which ones are the same.
    constant = word >> constant_shift & constant_limit
    template = word ^ (constant ^ 1) << constant_shift if constant else word
    stand_ins = {_SP_OR_ZERO: _SP_OR_ZERO}
    for shift in register_shifts:
        number = word >> shift & 31
        template ^= (number ^ stand_ins.setdefault(number, shift)) << shift
    model = _lift_template(template)
    if model is None:
        return None
    factor = (constant ^ sign_bit) - sign_bit if constant else 1
    return Instruction(
        (_text_of, raw),
        4,
        model.flow,
        model.writes and _renamed(model.writes, word),
        model.effect and _filled_in(model.effect, word, factor),
        model.reads and _renamed(model.reads, word),
        model.distance and model.distance * factor,
        model.condition,
    )


@lru_cache(maxsize=1 << 14)
def _lift_template(word: int) -> Instruction | None:
    lifted = lift_text(word.to_bytes(4, "little"))
    return None if lifted.flow in ("invalid", "opaque") else lifted


_BANKS = {bank: [f"{bank}{number}" for number in range(32)] for bank in "xdq"}
_STAND_INS = {bank[shift]: (bank, shift) for bank in _BANKS.values() for shift in (0, 5, 10, 16)}


def _name(name: str, word: int) -> str:
    if name not in _STAND_INS:
        return name
    bank, shift = _STAND_INS[name]
    return bank[word >> shift & 31]


def _renamed(names: frozenset[str], word: int) -> frozenset[str]:
    if len(names) == 1:
        (name,) = names
        return _alone(_name(name, word))
    return frozenset([_name(name, word) for name in names])


@cache
def _alone(name: str) -> frozenset[str]:
    return frozenset([name])


def _term(term: Scaled | None, word: int) -> Scaled | None:
    return term and Scaled(_name(term.register, word), *term[1:])


def _filled_in(effect: Effect, word: int, factor: int) -> Effect:
    if isinstance(effect, Access):
        load, registers, size, base, offset, index, step, scalable, is_signed = effect
        assert isinstance(step, int)
        registers = tuple([_name(name, word) for name in registers])
        place = _name(base, word), offset * factor, _term(index, word), step * factor
        return Access(load, registers, size, *place, scalable, is_signed)
    if isinstance(effect, Move):
        target, source, constant, addend, keep, _ = effect
        source = source and _name(source, word)
        return Move(_name(target, word), source, constant * factor, _term(addend, word), keep)
    assert isinstance(effect, Compare)
    other = _name(effect.other, word) if isinstance(effect.other, str) else effect.other * factor
    return Compare(_name(effect.register, word), other)
