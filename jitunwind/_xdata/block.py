"""The finished unwind info of one fragment."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any

from jitunwind._errors import UnwindError, integer
from jitunwind._isa import Architecture, architecture
from jitunwind._xdata.decode import read_xdata
from jitunwind._xdata.packed import read_packed
from jitunwind._xdata.record import Record


@dataclass(frozen=True, slots=True)
class Block:
    """The unwind info of one fragment, as a `.pdata` entry has it: `.xdata` or a packed word.

    Offsets count bytes from the start of the function or its cold part, without a Thumb bit, so a
    block does not depend on where the code is placed. A block is immutable. Its contents are first
    read by `decode`.

    Attributes:
        arch: "arm64" or "arm".
        start: The offset of the first byte that it describes.
        end: The offset after the last one.
        xdata: The `.xdata` bytes, or None if it is packed.
        packed: The second word of the `.pdata` entry, or None if it has `xdata`.

    Raises:
        UnwindError: The offsets are negative or out of order, or it is not given exactly one of
            `xdata` and a 32-bit `packed`.
    """

    arch: str
    start: int
    end: int
    _: KW_ONLY
    xdata: bytes | None = None
    packed: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "arch", architecture(self.arch).name)
        for name in ("start", "end") if self.packed is None else ("start", "end", "packed"):
            object.__setattr__(self, name, integer(getattr(self, name), f"a block's {name}"))
        if not 0 <= self.start <= self.end:
            raise UnwindError(f"a block cannot run from {self.start} to {self.end}")
        if (self.xdata is None) == (self.packed is None):
            raise UnwindError("a block takes either xdata or packed, and not both")
        if isinstance(self.xdata, bytearray | memoryview):
            object.__setattr__(self, "xdata", bytes(self.xdata))
        elif self.packed is not None:
            if not 0 <= self.packed < 1 << 32:
                raise UnwindError(f"a packed word has 32 bits, which {self.packed!r} does not")
        elif not isinstance(self.xdata, bytes):
            raise UnwindError(f"xdata must be bytes, not {type(self.xdata).__name__}")

    def shifted(self, distance: int, /) -> "Block":
        """Returns the block `distance` bytes further on, as for a cold part after its hot part."""
        distance = integer(distance, "the distance of a shift")
        return replace(self, start=self.start + distance, end=self.end + distance)

    def decode(self) -> Record:
        """Returns what the block says, whichever producer wrote it.

        Raises:
            UnwindError: It is cut short or malformed.
        """
        arch = architecture(self.arch)
        try:
            if self.packed is not None:
                return read_packed(arch, self.packed)
            return read_xdata(arch, self.xdata or b"")
        except UnwindError as error:
            form = "xdata" if self.packed is None else f"packed word {self.packed:#010x}"
            raise UnwindError(f"bad {form}: {error.cause}", offset=self.start) from None


@lru_cache(maxsize=1024)
def decoded(arch: Architecture, packed: int | None, xdata: bytes | None) -> Record:
    return unchecked_block(arch.name, 0, 0, xdata, packed).decode()


def block_list(blocks: Iterable[Block]) -> list[Block]:
    listed = list(blocks) if isinstance(blocks, Iterable) else None
    if listed is None or not all(isinstance(b, Block) and b.arch == listed[0].arch for b in listed):
        raise UnwindError("the blocks must be a list of Block, all of one architecture")
    return listed


class _Draft:
    """Laid out like a `Block`, but not frozen."""

    __slots__ = Block.__slots__


def unchecked_block(
    arch: str, start: int, end: int, xdata: bytes | None, packed: int | None
) -> Block:
    """For the encoder's own results, at a fraction of the cost of the checked constructor."""
    block: Any = _Draft()
    block.arch, block.start, block.end, block.xdata, block.packed = arch, start, end, xdata, packed
    block.__class__ = Block
    return block  # type: ignore[no-any-return]
