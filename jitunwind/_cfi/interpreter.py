"""Runs call frame instructions, and gives the rule of each row.

https://dwarfstd.org/doc/DWARF5.pdf, section 6.4.2
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from jitunwind._cfi import encoding as dw
from jitunwind._cfi.cursor import Cursor, UnsupportedError
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.fields import signed
from jitunwind._rules import Address, Key, Location, Rule
from jitunwind._rules.rule import checked_rule

_ADVANCES = {dw.ADVANCE_LOC1: 1, dw.ADVANCE_LOC2: 2, dw.ADVANCE_LOC4: 4}
_VECTOR_GRANULE = 46  # ARM64's VG, which a function saves for a debugger and need not restore
_MAX_REMEMBERED = 1 << 10  # states at a time
_MAX_LOCATIONS = 1 << 20  # in all the different rules of one section


class Factors(NamedTuple):
    """What a CIE says about the instructions of its FDEs."""

    arch: Architecture
    code_alignment: int
    data_alignment: int
    return_column: int
    key: Key


@dataclass(slots=True)
class Row:
    """One row of DWARF's table. A column that is absent still has the caller's value."""

    cfa: Address | None = None
    columns: dict[int, Location] = field(default_factory=dict)
    is_signed: bool = False
    has_cfa_expression: bool = False

    def copy(self) -> "Row":
        return replace(self, columns=self.columns.copy())


class RulePool:
    """The rules of one section, each made once. Three bytes can ask for one of any size."""

    def __init__(self) -> None:
        self._rules: dict[object, Rule] = {}
        self._room = _MAX_LOCATIONS

    def rule_of(self, factors: Factors, row: Row) -> Rule:
        key = factors, row.cfa, row.is_signed, *sorted(row.columns.items())
        if key not in self._rules:
            self._room -= 1 + len(row.columns)
            if self._room < 0:
                cause = f"the section's rules have over {_MAX_LOCATIONS} locations in all"
                raise UnsupportedError(cause)
            self._rules[key] = _rule_of(factors, row)
        return self._rules[key]


class Interpreter:
    """Goes on from the `initial` row, which is that of the CIE."""

    def __init__(self, factors: Factors, initial: Row) -> None:
        self._factors, self._initial, self.row = factors, initial, initial.copy()
        self._remembered: list[Row] = []

    def rules(self, instructions: Cursor, pool: RulePool) -> Iterator[tuple[int, Rule]]:
        offset = 0
        for distance in filter(None, self.run(instructions)):
            yield offset, pool.rule_of(self._factors, self.row)
            offset += distance
        yield offset, pool.rule_of(self._factors, self.row)

    def run(self, cursor: Cursor) -> Iterator[int]:
        """Stops at each advance, with its distance in bytes."""
        while cursor:
            opcode = cursor.take(1)
            kind, operand = opcode[0] & -dw.SMALL_OPERANDS, opcode[0] % dw.SMALL_OPERANDS
            if kind == dw.ADVANCE_LOC or opcode in _ADVANCES:
                units = operand if kind else cursor.number(_ADVANCES[opcode])
                yield units * self._factors.code_alignment
            elif kind == dw.OFFSET:
                self._set(operand, self._factored(cursor))
            elif kind == dw.RESTORE:
                self._restore(operand)
            elif opcode != dw.NOP:
                self._execute(opcode, cursor)

    def _execute(self, opcode: bytes, cursor: Cursor) -> None:
        row = self.row
        match opcode:
            case dw.DEF_CFA | dw.DEF_CFA_SF:
                base, is_plain = self._name(cursor.leb()), opcode == dw.DEF_CFA
                offset = _wrapped(cursor) if is_plain else self._factored(cursor, signed=True)
                row.cfa, row.has_cfa_expression = Address(base, offset), False
            case dw.DEF_CFA_REGISTER:
                row.cfa = Address(self._name(cursor.leb()), self._cfa().offset)
            case dw.DEF_CFA_OFFSET:
                row.cfa = Address(self._cfa().base, _wrapped(cursor))
            case dw.DEF_CFA_OFFSET_SF:
                row.cfa = Address(self._cfa().base, self._factored(cursor, signed=True))
            case dw.DEF_CFA_EXPRESSION:
                row.cfa, row.has_cfa_expression = self._expression(cursor), True
            case dw.OFFSET_EXTENDED | dw.OFFSET_EXTENDED_SF:
                column = cursor.leb()
                self._set(column, self._factored(cursor, signed=opcode == dw.OFFSET_EXTENDED_SF))
            case dw.REGISTER:
                self._set(cursor.leb(), self._name(cursor.leb()))
            case dw.EXPRESSION:
                self._set(cursor.leb(), self._expression(cursor))
            case dw.VAL_EXPRESSION:
                column, (holder, offset) = cursor.leb(), self._expression(cursor)
                if offset or not isinstance(holder, str):
                    raise UnsupportedError("it computes the value of a register")
                self._set(column, holder)
            case dw.UNDEFINED:
                self._set(cursor.leb(), None)
            case dw.SAME_VALUE:
                row.columns.pop(cursor.leb(), None)
            case dw.RESTORE_EXTENDED:
                self._restore(cursor.leb())
            case dw.REMEMBER_STATE if len(self._remembered) < _MAX_REMEMBERED:
                self._remembered.append(row.copy())
            case dw.REMEMBER_STATE:
                raise UnsupportedError(f"it remembers over {_MAX_REMEMBERED} states at a time")
            case dw.RESTORE_STATE if self._remembered:
                self.row = self._remembered.pop()
            case dw.RESTORE_STATE:
                raise UnwindError("it restores a state that it has not remembered")
            case dw.NEGATE_RA_STATE if self._factors.arch.signs:
                row.is_signed = not row.is_signed
            case dw.GNU_ARGS_SIZE:
                if cursor.leb():
                    raise UnsupportedError("it has a catch move sp, by GNU_args_size")
            case _:
                raise UnsupportedError(f"it has the call frame instruction {opcode[0]:#04x}")

    def _factored(self, cursor: Cursor, *, signed: bool = False) -> int:
        return cursor.leb(signed=signed) * self._factors.data_alignment

    def _cfa(self) -> Address:
        """Unwinders disagree on what it means to change a part of an expression."""
        if self.row.cfa is None or self.row.has_cfa_expression:
            raise UnwindError("it changes the register or offset of a CFA that has none")
        return self.row.cfa

    def _name(self, column: int) -> str:
        return _name(self._factors.arch, column)

    def _set(self, column: int, location: Location) -> None:
        if column != _VECTOR_GRANULE:
            if "sp" in (self._name(column), location):
                raise UnsupportedError("it treats sp as a register that can be saved")
            self.row.columns[column] = location

    def _restore(self, column: int) -> None:
        self.row.columns.pop(column, None)
        if column in self._initial.columns:
            self.row.columns[column] = self._initial.columns[column]

    def _expression(self, cursor: Cursor) -> Address:
        """A register and an offset, or the word that is stored there and an offset."""
        expression = cursor.part(cursor.leb())
        first = expression.take(1)
        column = expression.leb() if first == dw.BREGX else first[0] - dw.BREG0
        if first == dw.BREGX or 0 <= column < dw.SHORT_BREGS:
            address = Address(self._name(column), expression.leb(signed=True))
            if not expression:
                return address
            if expression.take(1) == dw.DEREF and (offset := _addend(expression)) is not None:
                return Address(address, offset)
        raise UnsupportedError("it has an expression that no rule can say, such as one for SVE")


def _wrapped(cursor: Cursor) -> int:
    """LLVM writes a negative offset as an unsigned one, and unwinders let it wrap around."""
    return signed(cursor.leb() % (1 << 8 * cursor.word), 8 * cursor.word)


def _addend(expression: Cursor) -> int | None:
    """What the rest of an expression adds, if that is all it does."""
    if not expression:
        return 0
    operation = expression.take(1)
    if operation not in (dw.CONSTS, dw.PLUS_UCONST):
        return None
    value = expression.leb(signed=operation == dw.CONSTS)
    return value if expression.rest() == dw.PLUS * (operation == dw.CONSTS) else None


@cache
def _names(arch: Architecture) -> dict[int, str]:
    return {column: name for name, column in arch.dwarf_columns.items()}


def _name(arch: Architecture, column: int) -> str:
    if (name := _names(arch).get(column)) is None:
        raise UnsupportedError(f"it uses DWARF's register {column}")
    return name


def _rule_of(factors: Factors, row: Row) -> Rule:
    arch, cfa, saved = factors.arch, row.cfa, dict[str, Location]()
    if cfa is None:
        raise UnwindError("it does not say where the caller's sp is")
    for column, location in sorted(row.columns.items()):
        if isinstance(location, Address) and location.base == cfa.base:
            location = location.offset - cfa.offset
        saved[_name(arch, column)] = location
    if (holder := _name(arch, factors.return_column)) != arch.link:
        saved[arch.link] = saved.pop(holder, holder)
    try:
        return checked_rule(arch, Rule(cfa, saved, factors.key if row.is_signed else None), "a row")
    except UnwindError as error:
        raise UnsupportedError(error.cause) from None
