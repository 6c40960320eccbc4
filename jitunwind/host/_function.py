"""One function of a table, as unwinders, debuggers and profilers are told of it."""

import os
import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple, Protocol

from jitunwind._errors import UnwindError, integer
from jitunwind._table.table import Entry
from jitunwind.debug import Location, SourceMap

_LARGEST_LINE = 2**31 - 1  # gdb and perf keep lines and columns in an int
_DEFAULT_REPR = re.compile(r"<.* at 0x[0-9a-fA-F]+.*>")


class Line(NamedTuple):
    """The source of the code from `address` up to the next line's, or to the function's end."""

    address: int
    file: str  # can be encoded as UTF-8, and has no NUL
    line: int  # 0 for code without a source, whose file is empty
    column: int


class Function(NamedTuple):
    """The code from `address` up to `end`, with an `.eh_frame` that has a single FDE."""

    address: int
    end: int
    eh_frame: bytes
    fde_offset: int
    name: str  # empty if no tool will show it
    entry: Entry  # its first
    lines: Sequence[Line] = ()  # in address order; none if no tool will show them

    @property
    def size(self) -> int:
        return self.end - self.address


class Unwinder(Protocol):
    """One that the process has loaded. It serves all tables, and owns what it points into."""

    def replace(self, removed: Sequence[Function], added: Sequence[Function]) -> list[Function]:
        """Both are in address order. Returns the added functions that it then cannot find.

        Other threads may unwind through every other function meanwhile.
        """


def name_of(entry: Entry) -> str:
    """One printable line, since a perf map ends a name at a newline and ELF at NUL."""
    name = entry.name or _name_of_owner(entry.owner)
    if not name.isprintable():
        name = repr(name)[1:-1]
    name = name or f"jit_{entry.address:x}"
    return f"{name}.part.{entry.offset}" if entry.offset and not entry.name else name


def lines_of(entry: Entry, end: int) -> list[Line]:
    """The innermost locations up to `end`, from the first that is known, if the owner has any."""
    if not isinstance(entry.owner, SourceMap):
        return []
    origin = entry.address - entry.offset
    rows = entry.owner._rows(entry.offset, end - origin)
    try:
        lines = [_line(origin + offset, location) for offset, location in rows]
    except UnwindError as error:
        raise UnwindError(str(error), place=f"function at {entry.address:#x}") from None
    return list(dropwhile(lambda each: not each.line, lines))


def _name_of_owner(owner: object) -> str:
    if isinstance(owner, SourceMap):
        scope = owner._function_scope()
        return scope if isinstance(scope, str) else ""
    text = "" if owner is None else str(owner)
    return text if isinstance(owner, str) or not _DEFAULT_REPR.search(text) else ""


def _line(address: int, location: Location | None) -> Line:
    if location is None or not location.file or not location.line:
        return Line(address, "", 0, 0)
    if not isinstance(location.file, str | os.PathLike):
        raise UnwindError(f"a location's file must be a name or None, not {location.file!r}")
    file = os.fsdecode(location.file).encode(errors="backslashreplace").decode()
    line, column = _number(location.line, "line"), _number(location.column, "column")
    return Line(address, file.replace("\0", "\\x00"), line, column)


def _number(value: int, what: str) -> int:
    number = integer(value, f"a location's {what}")
    if not 0 <= number <= _LARGEST_LINE:
        raise UnwindError(f"a location's {what} must be from 0 to {_LARGEST_LINE}, not {number}")
    return number
