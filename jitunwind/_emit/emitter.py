"""What `UnwindInfo` needs from whatever produces the machine code."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from jitunwind._errors import UnwindError

Mark = TypeVar("Mark")


class Emitter(Protocol[Mark]):
    """A stream of machine code whose places are opaque marks.

    Offsets may be estimates until `UnwindInfo.allocate`. After `UnwindInfo.reserve`, the distance
    between two marks may shrink but never grow. No offset changes in the middle of a prolog or
    an epilog.

    An emitter may also have a method `settle_from(offset, singly)`. It is told that the statements
    from there on are about to get codes, and so must take their final sizes now. With `singly`,
    none of them may stand for two instructions.
    """

    def location(self) -> Mark:
        """The place where the next instruction will go."""

    def offset(self, mark: Mark, /) -> int:
        """The byte offset of a mark, as far as it is known now."""

    def is_final(self, start: Mark, end: Mark, /) -> bool:
        """Whether every distance between two marks is now exact."""

    def read(self, start: int, end: int, /) -> bytes:
        """The bytes between two present offsets, or fewer where the code ends.

        Branch targets need not be final.
        """

    def cuts(self, start: Mark, end: Mark, /) -> Sequence[Mark]:
        """The places between two marks where a fragment may begin, in ascending order.

        The sequence is bisected, so it can be lazy. Places inside a prolog, an epilog, an
        instruction or an IT block may be included: they are never chosen.
        """


def check_emitter(emitter: object) -> None:
    methods = ("location", "offset", "is_final", "read", "cuts")
    if isinstance(emitter, type) or not all(hasattr(emitter, name) for name in methods):
        raise UnwindError(f"this {type(emitter).__name__} is not an Emitter: try CodeBuffer()")


def offset_in(emitter: Emitter[Mark], mark: Mark) -> int:
    """As a plain integer, whatever kind the emitter counts in."""
    return int(emitter.offset(mark))


def bytes_in(emitter: Emitter[Any], start: int, end: int) -> bytes:
    """As plain bytes, whatever kind of buffer the emitter gives."""
    code: Any = emitter.read(start, end)
    if code is None or isinstance(code, int | str):
        raise UnwindError(f"the emitter's read must return bytes, not {type(code).__name__}")
    return bytes(code)


class CodeBuffer:
    """The `Emitter` for finished bytes. Its marks are byte offsets."""

    __slots__ = ("_bytes",)

    def __init__(self) -> None:
        self._bytes = bytearray()

    def write(self, data: bytes | bytearray | memoryview, /) -> None:
        """Append machine code or data."""
        try:
            self._bytes.extend(data)
        except (TypeError, ValueError):
            raise UnwindError(f"write takes bytes, not {type(data).__name__}") from None

    def patch(self, mark: int, data: bytes | bytearray, /) -> None:
        """Overwrite bytes that were written before, such as a forward branch."""
        if not isinstance(data, bytes | bytearray):
            raise UnwindError(f"patch takes bytes, not {type(data).__name__}")
        if (mark := self.offset(mark)) + len(data) > len(self._bytes):
            raise UnwindError(f"a patch of {len(data)} bytes runs past the code", offset=mark)
        self._bytes[mark : mark + len(data)] = data

    def location(self) -> int:
        return len(self._bytes)

    def offset(self, mark: int, /) -> int:
        if isinstance(mark, int | np.integer) and 0 <= mark <= len(self._bytes):
            return int(mark)
        raise UnwindError(f"{mark!r} is not a location in this buffer of {len(self._bytes)} bytes")

    def is_final(self, start: int, end: int, /) -> bool:
        return True

    def read(self, start: int, end: int, /) -> bytes:
        return b"" + self._bytes[start:end]  # quicker than calling `bytes`

    def cuts(self, start: int, end: int, /) -> Sequence[int]:
        return range(start + 2, end, 2)

    def __bytes__(self) -> bytes:
        return bytes(self._bytes)
