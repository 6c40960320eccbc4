"""The constants of the format, and what differs between its versions.

Its only specification is CoreCLR's own source:
https://github.com/dotnet/runtime/blob/main/src/coreclr/inc/gcinfoencoder.h
https://github.com/dotnet/runtime/blob/main/src/coreclr/inc/gcinfotypes.h
"""

from enum import IntFlag
from typing import NamedTuple

from jitunwind._errors import UnwindError

INSTRUCTION, WORD = 4, 8
REGISTERS = (*(f"x{number}" for number in range(31)), "sp")
STACK_BASES = ("caller_sp", "sp", "frame")
GENERICS_KINDS = (None, "type", "method", "this")
USUAL_FRAME_REGISTER = 29
RETURNS_UNSTATED = 3
CHUNK_BITS = 6  # a chunk covers 2**6 units of interruptible code


class Group:
    """How many bits of each kind of number come before a continuation bit: its ENCBASE."""

    CODE_LENGTH = 8
    PROLOG_SIZE = 5
    EPILOG_SIZE = 3
    FRAME_REGISTER = 2
    EDIT_AND_CONTINUE = 4
    OUTGOING_AREA = 3
    SAFEPOINT_COUNT = 3
    RANGE_COUNT = 1
    RANGE = 6
    REGISTER_COUNT = 3
    STACK_COUNT = 2
    UNTRACKED_COUNT = 1
    REGISTER = 3
    REGISTER_DELTA = 2
    STACK_OFFSET = 6
    STACK_DELTA = 4
    POINTER_WIDTH = 3
    # The dead and the live runs of a set, for each value of the bit that chooses between them.
    RUNS = ((4, 2), (2, 4))


class Flag(IntFlag):
    """The flags of a fat header."""

    VARARGS = 0x1
    SECURITY_OBJECT = 0x2
    GS_COOKIE = 0x4
    PSP = 0x8
    GENERICS = 0x30  # an index into GENERICS_KINDS
    FRAME_REGISTER = 0x40
    TAIL_CALLS = 0x80
    EDIT_AND_CONTINUE = 0x100
    REVERSE_PINVOKE = 0x200


FLAG_BITS, GENERICS_SHIFT = 10, 4
# The header's stack offsets that come before its frame register, in their order.
SPECIAL_SLOTS = {
    "security_object": Flag.SECURITY_OBJECT,
    "gs_cookie": Flag.GS_COOKIE,
    "psp": Flag.PSP,
    "generics_context": Flag.GENERICS,
}


class Version(NamedTuple):
    """What one version of the format does differently from the others."""

    number: int
    unit: int  # of code offsets, in bytes
    bias: int  # a return address is stored and looked up this many bytes early
    has_return_kind: bool
    interruptible_safepoints: bool  # whether a safepoint also lists what its call returns
    lacks: tuple[str, ...]  # special slots

    def offset_width(self, code_length: int) -> int:
        return (code_length // self.unit - 1).bit_length()


_VERSIONS = {
    2: Version(2, 1, 1, True, False, ()),
    3: Version(3, 1, 1, True, True, ("security_object",)),
    4: Version(4, INSTRUCTION, 0, False, True, ("security_object", "psp")),
}
_VERSIONS[5] = _VERSIONS[4]._replace(number=5)  # it changed only x86's header


def version_of(number: int) -> Version:
    if not isinstance(number, int) or number not in _VERSIONS:
        raise UnwindError(f"the GC info version must be 2, 3, 4 or 5, not {number!r}")
    return _VERSIONS[number]
