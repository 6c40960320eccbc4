"""Lays out `.eh_frame`: each CIE before its first FDE, and a zero word at the end.

All functions share one CIE, except that those which sign with key B share a second.
"""

from collections.abc import Iterable
from functools import lru_cache
from struct import Struct

from jitunwind._cfi import encoding as dw
from jitunwind._cfi.program import FdeProgram
from jitunwind._isa import Architecture

TERMINATOR = bytes(4)
_CIE_ID, _VERSION = bytes(4), b"\x01"
_ABSOLUTE = b"\x00"  # DW_EH_PE_absptr, which lets the section lie at any distance from the code
# By the size of an address: the FDE's length, the way back to its CIE, and the start and length
# of its code.
_FDE_HEADERS = {4: Struct("<IIII"), 8: Struct("<IIQQ")}

# The start and the end of some code, what describes it, and its LSDA, which is zero for none.
Fde = tuple[int, int, FdeProgram, int]


def lay_out(
    arch: Architecture, fdes: Iterable[Fde], personality: int | None, has_lsda: bool
) -> tuple[bytes, tuple[int, ...]]:
    """The section, and where each FDE starts in it."""
    pieces, offsets, size = [], [], 0
    header, word = _FDE_HEADERS[arch.word], arch.word
    cies: dict[bool, int] = {}  # their offsets, by whether they name key B
    for start, end, (instructions, uses_key_b), lsda in fdes:
        if uses_key_b not in cies:
            cies[uses_key_b] = size
            pieces.append(cie := _cie(arch, personality, has_lsda, uses_key_b))
            size += len(cie)
        offsets.append(size)
        rest = (dw.counted(lsda.to_bytes(word, "little")) if has_lsda else b"\0") + instructions
        rest += dw.NOP * (-len(rest) % word)
        length, back_to_cie = header.size + len(rest), size + 4 - cies[uses_key_b]
        pieces.append(header.pack(length - 4, back_to_cie, start, end - start) + rest)
        size += length
    return b"".join(pieces) + TERMINATOR, tuple(offsets)


@lru_cache(maxsize=64)
def _cie(arch: Architecture, personality: int | None, has_lsda: bool, uses_key_b: bool) -> bytes:
    augmentations = {}
    if personality is not None:
        augmentations["P"] = _ABSOLUTE + personality.to_bytes(arch.word, "little")
    if has_lsda:
        augmentations["L"] = _ABSOLUTE
    augmentations["R"] = _ABSOLUTE
    if uses_key_b:
        augmentations["B"] = b""  # last, since a reader stops at a letter new to it
    fields = [
        _CIE_ID + _VERSION,
        f"z{''.join(augmentations)}\0".encode(),
        dw.uleb(arch.unit) + dw.sleb(-arch.word),
        bytes([arch.dwarf_columns[arch.link]]),
        dw.counted(b"".join(augmentations.values())),
        dw.DEF_CFA + dw.uleb(arch.dwarf_columns["sp"]) + dw.uleb(0),
    ]
    cie = b"".join(fields)
    cie += dw.NOP * (-(4 + len(cie)) % arch.word)
    return len(cie).to_bytes(4, "little") + cie
