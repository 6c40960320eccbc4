"""What a table requires of the blocks and the name of one function, wherever it is placed."""

from collections.abc import Iterable

from jitunwind._cache import SizedCache
from jitunwind._errors import UnwindError, each
from jitunwind._isa import Architecture
from jitunwind._xdata.block import Block
from jitunwind._xdata.shape import take_apart


def checked_blocks(
    arch: Architecture, reach: int, blocks: Iterable[Block]
) -> tuple[list[Block], list[bytes]]:
    """The blocks, and the `.xdata` of each, padded to whole words. A packed one's is empty."""
    checked, padded, end = [], [], 0
    for block in each(blocks, "it needs a list of blocks"):
        if not isinstance(block, Block):
            raise UnwindError(f"it needs a list of blocks, not of {type(block).__name__}")
        if block.start != end:
            raise UnwindError(
                f"its blocks must adjoin from 0 on, but one starts at {block.start:#x} "
                f"and not at {end:#x}"
            )
        try:
            if block.arch != arch.name:
                raise UnwindError(f"the block is for {block.arch}, but the table for {arch.name}")
            padded.append(_PADDED[arch, reach, block.end - end, block.xdata, block.packed])
        except UnwindError as error:
            raise UnwindError(error.cause, offset=end) from None
        checked.append(block)
        end = block.end
    if not checked:
        raise UnwindError("it has no blocks")
    return checked, padded


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise UnwindError(f"a name must be text, not {type(name).__name__}")
    return name


def _padded(key: tuple[Architecture, int, int, bytes | None, int | None]) -> bytes:
    arch, reach, length, xdata, packed = key
    _, _, stored = take_apart(arch, length, xdata, packed)
    if stored is not None:
        if (handler := stored & ~arch.thumb_bit) >= reach:
            raise UnwindError(f"the handler's RVA {handler:#x} is past the last address")
        if arch.thumb_bit & ~stored:
            raise UnwindError(f"the handler's RVA {handler:#x} lacks the Thumb bit")
    return xdata + bytes(-len(xdata) % 4) if xdata else b""


_PADDED = SizedCache(_padded, lambda _, xdata: 256 + len(xdata), limit=1 << 21)
