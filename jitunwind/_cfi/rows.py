"""A rule as a row of DWARF's table, and the instructions that turn one row into the next.

A function's own rule gives every register that it lists. Unwind codes give only the callee-saved
ones, with q8-q15 as d8-d15. A save whose code follows the frame pointer's counts from sp, as on
Windows, so it takes an expression, and sp must stay put in the body.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

from jitunwind._cfi import encoding as dw
from jitunwind._errors import UnwindError, assert_never
from jitunwind._isa import Architecture
from jitunwind._isa.steps import VL_EIGHTH
from jitunwind._rules import Address, Key, Location, Rule


@dataclass(slots=True, eq=False)
class Row:
    """How to recover the caller. DWARF calls the caller's sp the CFA.

    Rows are never changed. Two say the same if there is no `change` between them.
    """

    cfa: Address
    saves: dict[int, bytes]  # for each saved column, the instruction that says where
    floating: dict[int, Address]  # the slots that are not found from the CFA, and move with sp
    key: Key | None  # which signed the return address


ENTRY = Row(Address("sp", 0), {}, {}, None)

# A row, the instructions that lead to it from an earlier one, and those that lead back.
Transition = tuple[Row, bytes, bytes]


@lru_cache(maxsize=4096)
def row_of(arch: Architecture, rule: Rule) -> Row:
    cfa, saved = rule.caller_sp, rule.saved
    if any(map(is_scalable, (cfa, *saved.values()))):
        raise UnwindError("finding the caller takes the SVE vector length")
    columns = {arch.dwarf_columns[name]: location for name, location in saved.items()}
    saves = {column: _save(arch, column, location, cfa) for column, location in columns.items()}
    return Row(cfa, saves, {}, rule.key)


def is_scalable(location: Location) -> bool:
    if isinstance(location, Address):
        return is_scalable(location.offset) or is_scalable(location.base)
    return isinstance(location, int) and abs(location) > VL_EIGHTH // 2


def extend(arch: Architecture, old: Row, rule: Rule) -> Transition:
    """The row where undoing the `rule` of some unwind codes leads to `old`."""
    cfa, saves, floating = _rebase(old.cfa, rule), old.saves.copy(), {}
    there = back = restores = b""
    if cfa != old.cfa:
        there, back = _define_cfa(arch, old.cfa, cfa), _define_cfa(arch, cfa, old.cfa)
    locations = _locations(arch, rule)
    if old.floating:
        moved = {column: _rebase(slot, rule) for column, slot in old.floating.items()}
        locations = sorted((dict(locations) | moved).items())
    for column, location in locations:
        before = saves.get(column)
        if before and column not in old.floating:
            continue  # only the first save has the caller's value
        saves[column] = save = _save(arch, column, location, cfa)
        if save[0] == dw.EXPRESSION[0] and isinstance(location, Address):
            floating[column] = location
        if not before:
            there, restores = there + save, restores + _restore(column)
        elif before != save:
            there, back = there + save, back + before
    signing = dw.NEGATE_RA_STATE if rule.key and not old.key else b""
    if not there and not signing:
        return old, b"", b""
    row = Row(cfa, saves, floating, old.key or rule.key)
    return row, there + signing, back + restores + signing


@lru_cache(maxsize=4096)
def _locations(arch: Architecture, rule: Rule) -> list[tuple[int, Location]]:
    # A callee may use the slot of a volatile register for anything, as with homed arguments.
    preserved = arch.preserved.intersection(rule.saved)
    return sorted((arch.dwarf_columns[name], rule.saved[name]) for name in preserved)


def _rebase(address: Address, rule: Rule) -> Address:
    """The same address, counted from the registers as they are before the rule is undone."""
    base, offset = address
    if base == "sp":
        return Address(rule.caller_sp.base, rule.caller_sp.offset + offset)
    if not isinstance(base, str):
        return Address(_rebase(base, rule), offset)
    slot = rule.saved.get(base)
    return Address(slot, offset) if isinstance(slot, Address) else address


@lru_cache(maxsize=8192)
def change(arch: Architecture, old: Row, new: Row) -> bytes:
    instructions = _define_cfa(arch, old.cfa, new.cfa)
    if old.saves != new.saves:
        instructions += b"".join(save for _, save in sorted(new.saves.items() - old.saves.items()))
        instructions += b"".join(map(_restore, sorted(old.saves.keys() - new.saves.keys())))
    return instructions + change_signing(old, new)


def change_signing(old: Row, new: Row) -> bytes:
    return dw.NEGATE_RA_STATE if old.key != new.key else b""


@lru_cache(maxsize=4096)
def _define_cfa(arch: Architecture, old: Address, new: Address) -> bytes:
    if new == old:
        return b""
    if (column := _cfa_column(arch, new)) is None:
        return dw.DEF_CFA_EXPRESSION + dw.counted(dw.expression(arch, new))
    register, offset = dw.uleb(column), dw.uleb(new.offset)
    if _cfa_column(arch, old) is not None:  # an expression has no half to keep
        if new.base == old.base:
            return dw.DEF_CFA_OFFSET + offset
        if new.offset == old.offset:
            return dw.DEF_CFA_REGISTER + register
    return dw.DEF_CFA + register + offset


def _cfa_column(arch: Architecture, cfa: Address) -> int | None:
    """None if it takes an expression.

    Readers disagree on the factor of def_cfa_sf, and LLVM's libunwind takes column 0 for none.
    """
    if not isinstance(cfa.base, str) or cfa.offset < 0:
        return None
    return arch.dwarf_columns[cfa.base] or None


def _save(arch: Architecture, column: int, location: Location, cfa: Address) -> bytes:
    match location:
        case Address():
            return _save_in_slot(arch, column, location, cfa)
        case int():
            return _save_in_slot(arch, column, Address(cfa.base, cfa.offset + location), cfa)
        case str():
            return _save_in_register(arch, column, location)
        case None:
            return dw.UNDEFINED + dw.uleb(column)
        case _:
            assert_never(location)


def _save_in_register(arch: Architecture, column: int, holder: str) -> bytes:
    """For a catch, libgcc restores registers in place and in order, so a lower one may be gone.

    It reads an expression, and the return address, before that. LLVM's libunwind has no
    expressions of floating-point registers.
    """
    source, link = arch.dwarf_columns[holder], arch.dwarf_columns[arch.link]
    is_restored_first = holder in arch.preserved and source < column != link
    if is_restored_first and source > link:
        raise UnwindError(
            f"{holder} holds the caller's value of a higher register, which a catch under libgcc "
            f"would lose; keep that on the stack, or in a higher register"
        )
    if is_restored_first and source < link:
        value = dw.expression(arch, Address(holder, 0))
        return dw.VAL_EXPRESSION + dw.uleb(column) + dw.counted(value)
    return dw.REGISTER + dw.uleb(column) + dw.uleb(source)


def _save_in_slot(arch: Architecture, column: int, slot: Address, cfa: Address) -> bytes:
    words, rest = divmod(cfa.offset - slot.offset, arch.word)
    # A save that follows the frame pointer is found from sp, while the CFA is not.
    if slot.base != cfa.base or rest:
        return dw.EXPRESSION + dw.uleb(column) + dw.counted(dw.expression(arch, slot))
    if words < 0:
        return dw.OFFSET_EXTENDED_SF + dw.uleb(column) + dw.sleb(words)
    if column < dw.SMALL_OPERANDS:
        return bytes([dw.OFFSET | column]) + dw.uleb(words)
    return dw.OFFSET_EXTENDED + dw.uleb(column) + dw.uleb(words)


@cache
def _restore(column: int) -> bytes:
    if column < dw.SMALL_OPERANDS:
        return bytes([dw.RESTORE | column])
    return dw.RESTORE_EXTENDED + dw.uleb(column)
