"""One function of a table, as unwinders, debuggers and profilers are told of it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jitunwind._table.table import Entry


class Function(NamedTuple):
    """The code from `address` up to `end`, with an `.eh_frame` that has a single FDE."""

    address: int
    end: int
    eh_frame: bytes
    fde_offset: int
    name: str  # empty if no tool will show it
    entry: Entry  # its first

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
    name = entry.name or ("" if entry.owner is None else str(entry.owner))
    if not name.isprintable():
        name = repr(name)[1:-1]
    name = name or f"jit_{entry.address:x}"
    return f"{name}.part.{entry.offset}" if entry.offset and not entry.name else name
