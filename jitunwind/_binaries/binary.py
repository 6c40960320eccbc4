"""What every reader gives: a file's code, its names, and the entries of its unwind table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jitunwind._analysis.program import Program
from jitunwind._xdata.block import Block
from jitunwind._xdata.record import Record


class Place(NamedTuple):
    """Where something lies in an object file, whose addresses are made up."""

    section: str
    number: int  # from 1; names repeat among COMDAT sections
    offset: int


@dataclass(slots=True)
class UnwindEntry:
    """One `.pdata` entry, filled in as far as it could be read.

    An entry without a `problem` has a block, a record and an index.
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
