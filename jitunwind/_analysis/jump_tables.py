"""Reads the targets of a jump through a table."""

from collections.abc import Iterator

from jitunwind._analysis.execution import address_of
from jitunwind._analysis.paths import Setting
from jitunwind._analysis.program import Program
from jitunwind._analysis.values import Case, Number

_MAX_CASES = 1 << 16


def cases(program: Program, case: Case) -> Iterator[tuple[int, int | None]]:
    """The address and target of each element, up to the limit or to where code must begin.

    The target is None where it cannot be the address of an instruction.
    """
    code_after = float("inf")
    for number in range(min(case.index.limit, _MAX_CASES) if case.index else _MAX_CASES):
        address = case.table + number * case.width
        if address >= code_after:
            return
        target = _target(program, case, address)
        if target is None or target % program.arch.unit or case.table <= target <= address:
            yield address, None
            return
        if target > case.table:
            code_after = min(code_after, target)
        yield address, target


def leads_into(setting: Setting, case: Case) -> bool:
    """A table of whole addresses may as well hold functions, or be filled in later."""
    program = setting.program
    if case.origin is not None:
        return bool(setting.bounds(case.origin) or program.segment_at(case.table))
    _, first = next(cases(program, case), (0, None))
    return case.width == program.arch.word and first is not None and bool(setting.bounds(first))


def _target(program: Program, case: Case, address: int) -> int | None:
    data = program.read(address, case.width)
    if len(data) < case.width:
        return None
    element = int.from_bytes(data, "little", signed=case.signed)
    if case.origin is not None:
        return None if address in program.relocated else case.origin + case.scale * element
    target = program.relocated.get(address, address_of(program, Number(element)))
    return target and target & ~program.arch.thumb_bit
