"""Machine code with its table, as the verifier sees a function, an object file or an image."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jitunwind._arch import Architecture
from jitunwind._format.block import Block


class Section(NamedTuple):
    address: int
    data: bytes


class Program:
    """Each block's `start` and `end` are addresses here, without a Thumb bit.

    `relocated` maps the address of a branch or an `adrp` that a linker has yet to fill in to its
    target, or to None if that lies in another file. `partial` says that the function may continue
    in code that is not here.
    """

    def __init__(
        self,
        arch: Architecture,
        sections: Iterable[Section],
        blocks: Iterable[Block],
        *,
        relocated: Mapping[int, int | None] | None = None,
        partial: bool = False,
    ) -> None:
        self.arch = arch
        self.sections = sorted(sections, key=lambda section: section.address)
        self.blocks = list(blocks)
        self.relocated = relocated or {}
        self.partial = partial
        self._addresses = [section.address for section in self.sections]

    def section_at(self, address: int) -> Section | None:
        index = bisect_right(self._addresses, address) - 1
        if index >= 0 and address < self._addresses[index] + len(self.sections[index].data):
            return self.sections[index]
        return None

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address, or fewer where its section ends."""
        section = self.section_at(address)
        if section is None:
            return b""
        start = address - section.address
        return section.data[start : start + size]
