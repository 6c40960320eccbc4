"""What every reader gives: a file's code, its names, and the entries of its unwind table."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from jitunwind._analysis.program import Program
from jitunwind._cfi.cursor import UnsupportedError
from jitunwind._cfi.reader import FdeEntry
from jitunwind._xdata.block import Block
from jitunwind._xdata.record import Record


class Place(NamedTuple):
    """Where something lies in an object file, whose addresses are made up."""

    section: str
    number: int  # from 1; names repeat among COMDAT sections
    offset: int


@dataclass(slots=True)
class UnwindEntry:
    """One entry of `.pdata`, or one FDE, filled in as far as it could be read.

    An entry without a `problem` has an `fde`, or else a block, a record and an index.
    """

    start: int | None  # without the Thumb bit; None if the entry does not say
    word: int = 0  # the packed word, or the address of the .xdata
    problem: str | None = None
    names: Sequence[str] = ()
    place: Place | None = None
    block: Block | None = None
    record: Record | None = None
    index: int | None = None  # in the binary's blocks
    handler_name: str | None = None
    fde: FdeEntry | None = None
    length: int = 0  # only of a function that lacks an entry, for which this one stands
    has_call: bool = False  # likewise

    @property
    def end(self) -> int | None:
        length = self.fde.length if self.fde else self.length
        if length and self.start is not None:
            return self.start + length
        return self.block.end if self.block else None

    @property
    def is_unsupported(self) -> bool:
        """Its problem is ours: it is valid DWARF, which no rule can say."""
        return bool(self.fde and isinstance(self.fde.problem, UnsupportedError))

    @property
    def name(self) -> str | None:
        return self.names[0] if self.names else None


@dataclass(frozen=True, slots=True)
class Binary:
    """An image or an object. Its blocks ascend."""

    format: str
    machine: str
    program: Program
    blocks: Sequence[Block]
    entries: Sequence[UnwindEntry]
    names: Mapping[int, Sequence[str]]  # by address, the best name first
    image_base: int = 0
    warnings: Sequence[str] = ()
    clr_header: int = 0  # its address, in a .NET assembly
    has_cfi: bool = False  # its system reads DWARF, and not `.pdata`
    code: Sequence[range] = ()  # executable bytes, ascending
    data: Sequence[range] | None = None  # those of them that are data, if the file marks it
    # Where a symbol with the type of a function starts, and its size, or 0 if none is given.
    functions: Mapping[int, int] = field(default_factory=dict)
    exported: Collection[int] = ()  # what other files can refer to: functions, and data too
    sections: Sequence[tuple[int, Place]] = ()  # of an object: the start of each, ascending
    unpreserved: frozenset[str] = frozenset()  # callee-saved, but not in a JIT's own convention
    member: str | None = None  # its name in an archive

    def place_of(self, address: int) -> Place | None:
        if not (count := bisect_right(self.sections, address, key=itemgetter(0))):
            return None
        start, place = self.sections[count - 1]
        return place._replace(offset=address - start)


def outside_sections(program: Program, start: int, end: int) -> str | None:
    """The problem of an entry whose code is not all there."""
    if (section := program.segment_at(start)) is None:
        return f"the code at {start:#x} lies outside the file's sections"
    if end > (limit := section.address + len(section.data)):
        return f"the entry runs to {end:#x}, but its section ends at {limit:#x}"
    return None
