"""A function's rules as `.cfi_*` directives, which llvm-mc and the GNU assembler both read."""

from collections.abc import Iterator

from jitunwind._cfi import encoding as dw
from jitunwind._cfi.program import program_of
from jitunwind._cfi.rows import _cfa_column, row_of
from jitunwind._isa import Architecture
from jitunwind._rules import LEAF, Address, Rule, Rules


def cfi_directives(rules: Rules) -> dict[int, list[str]]:
    """By the offset from which they hold, and without .cfi_startproc and .cfi_endproc."""
    _, has_key_b = program_of(rules)  # it refuses what DWARF cannot say
    directives, old = {0: [".cfi_b_key_frame"] * has_key_b}, LEAF
    for offset, new in rules:
        directives.setdefault(offset, []).extend(_change(rules._arch, old, new))
        old = new
    return directives


def _change(arch: Architecture, old: Rule, new: Rule) -> Iterator[str]:
    if old.caller_sp != new.caller_sp:
        yield _define_cfa(arch, old.caller_sp, new.caller_sp)
    before, after = row_of(arch, old).saves, row_of(arch, new).saves
    for name in sorted({*old.saved, *new.saved}, key=arch.dwarf_columns.__getitem__):
        save, location = after.get(column := arch.dwarf_columns[name]), new.saved.get(name)
        if save == before.get(column):
            continue
        if save is None:
            yield f".cfi_restore {name}"
        elif isinstance(location, int) and location % arch.word == 0:
            yield f".cfi_offset {name}, {location}"
        elif save.startswith(dw.REGISTER):
            yield f".cfi_register {name}, {location}"
        else:
            yield _escape(save)
    if old.key != new.key:
        yield ".cfi_negate_ra_state"


def _define_cfa(arch: Architecture, old: Address, new: Address) -> str:
    if not _is_plain(arch, new):
        return _escape(dw.DEF_CFA_EXPRESSION + dw.counted(dw.expression(arch, new)))
    if _is_plain(arch, old) and old.base == new.base:
        return f".cfi_def_cfa_offset {new.offset}"
    return f".cfi_def_cfa {new.base}, {new.offset}"


def _is_plain(arch: Architecture, cfa: Address) -> bool:
    return _cfa_column(arch, cfa) is not None


def _escape(instruction: bytes) -> str:
    return f".cfi_escape {', '.join(f'{byte:#04x}' for byte in instruction)}"
