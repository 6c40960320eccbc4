"""The rows of a prolog, a body or an epilog, and the instructions that lead through them."""

from dataclasses import dataclass
from functools import lru_cache

from jitunwind._cache import SizedCache
from jitunwind._cfi import encoding as dw
from jitunwind._cfi.rows import ENTRY, Row, Transition, extend, is_scalable
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.steps import Code
from jitunwind._rules import Key
from jitunwind._xdata.rules import fold

_Codes = tuple[Code, ...]
# For each machine instruction: its offset, its row, and how to get there from the row before.
_Rows = list[tuple[int, Row, bytes]]


@dataclass(slots=True, init=False)
class Stretch:
    """Some machine instructions that follow each other. Offsets count from the first."""

    rows: _Rows
    size: int  # zero for a body, which fills any gap
    is_epilog: bool
    first: Row
    last: Row
    keys: set[Key]  # that it signs the return address with
    instructions: bytes  # from the first row to the last
    first_change: int  # the offset at which they start to apply
    last_change: int  # and the one at which they leave a reader

    def __init__(self, arch: Architecture, rows: _Rows, size: int, is_epilog: bool) -> None:
        self.rows, self.size, self.is_epilog = rows, size, is_epilog
        self.first, self.last = (rows[0][1], rows[-1][1]) if rows else (ENTRY, ENTRY)
        self.keys = {key for key in (self.first.key, self.last.key) if key}
        instructions, first_change, at = b"", 0, 0
        for offset, _, change in rows[1:]:
            if change:
                if instructions:
                    instructions += dw.advance(arch, offset - at)
                else:
                    first_change = offset
                instructions, at = instructions + change, offset
        self.instructions, self.first_change, self.last_change = instructions, first_change, at

    def clipped(self, arch: Architecture, start: int, end: int) -> "Stretch":
        """The part that lies between two offsets."""
        start, end = max(start, 0), min(end, self.size)
        rows = [(at - start, row, change) for at, row, change in self.rows if start <= at < end]
        if start < end and (not rows or rows[0][0]):
            raise UnwindError("an epilog overlaps part of an instruction before it")
        return Stretch(arch, rows, max(end - start, 0), self.is_epilog)


def _prolog_and_body(key: tuple[Architecture, _Codes, _Codes]) -> tuple[Stretch, Stretch]:
    arch, phantom, prolog = key
    rows, at, row, change = [], 0, ENTRY, b""
    for index, code in enumerate(phantom + prolog):
        if code.step.kind == "sign" and row.cfa != ENTRY.cfa:
            raise UnwindError(
                "the return address is signed after the frame is begun, but DWARF unwinders "
                "authenticate it with the caller's sp; sign it first"
            )
        if index >= len(phantom):
            rows.append((at, row, change))
            at += code.opsize
        row, change, _ = _after(arch, row, code)
    return Stretch(arch, rows, at, False), Stretch(arch, [(0, row, b"")], 0, False)


def _epilog(key: tuple[Architecture, _Codes, int]) -> Stretch:
    """An epilog is a prolog read backwards."""
    arch, codes, size = key
    backwards, row = [], ENTRY
    for code in reversed(codes):
        row, _, undo = _after(arch, row, code)
        backwards.append((code.opsize, row, undo))
    rows, at, change = [], 0, b""
    # Without an end code, one last instruction follows all that have a code.
    for opsize, row, undo in (*reversed(backwards), (size, ENTRY, b"")):
        if opsize and at < size:
            rows.append((at, row, change))
        at, change = at + opsize, undo if opsize else change
    return Stretch(arch, rows, size, True)


PROLOGS = SizedCache(_prolog_and_body, lambda key, _: 2 + len(key[1] + key[2]), limit=1 << 15)
EPILOGS = SizedCache(_epilog, lambda key, _: 2 + len(key[1]), limit=1 << 15)


@lru_cache(maxsize=8192)
def _after(arch: Architecture, row: Row, code: Code) -> Transition:
    """Frames that begin alike share their rows, and an epilog those of its prolog."""
    rule = fold(arch, (code,))
    if rule.special:
        raise UnwindError(f"DWARF has no rule for the code {code.name} ({code.raw.hex(' ')})")
    transition = extend(arch, row, rule)
    row = transition[0]
    if rule.scalable and any(map(is_scalable, (row.cfa, *row.floating.values()))):
        raise UnwindError(
            f"after {code}, finding the caller takes the SVE vector length; save registers "
            f"and set x29 before the scalable area, and leave it by `mov sp, x29`"
        )
    return transition
