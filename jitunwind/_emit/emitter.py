"""What `UnwindInfo` needs from whatever produces the machine code."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from jitunwind._errors import UnwindError

Mark = TypeVar("Mark")


class Emitter(Protocol[Mark]):
    """The five methods that `UnwindInfo` needs from whatever produces the machine code.

    A mark stands for a place in the code, and can be of any type. Its offset may be an estimate
    until `UnwindInfo.allocate`. After `UnwindInfo.reserve`, the distance between two marks may
    shrink but never grow. No offset may change in the middle of a prolog or an epilog.

    An emitter that shrinks branches can add a sixth method, `settle_from(offset, singly)`. It is
    called before the statements from `offset` on get their codes, and should give them their final
    sizes. With `singly`, none of them may stand for two instructions.
    """

    def location(self) -> Mark:
        """Returns a mark of the place where the next instruction will go."""

    def offset(self, mark: Mark, /) -> int:
        """Returns the byte offset of `mark`, as far as it is known now."""

    def is_final(self, start: Mark, end: Mark, /) -> bool:
        """Returns whether every distance between the marks `start` and `end` is now exact.

        `UnwindInfo.allocate` raises until it is.
        """

    def read(self, start: int, end: int, /) -> bytes:
        """Returns the bytes from the offset `start` up to `end`, or fewer where the code ends.

        Branch targets need not be final before `UnwindInfo.allocate`.
        """

    def cuts(self, start: Mark, end: Mark, /) -> Sequence[Mark]:
        """Returns the marks between `start` and `end` where a fragment may begin, in order.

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
    """The `Emitter` for finished bytes, which `bytes(buffer)` gives back. Its marks are offsets."""

    __slots__ = ("_bytes",)

    def __init__(self) -> None:
        self._bytes = bytearray()

    def write(self, data: bytes | bytearray | memoryview, /) -> None:
        """Appends the bytes `data`, which may be machine code or not."""
        try:
            self._bytes.extend(data)
        except (TypeError, ValueError):
            raise UnwindError(f"write takes bytes, not {type(data).__name__}") from None

    def patch(self, mark: int, data: bytes | bytearray, /) -> None:
        """Overwrites the bytes at `mark` with `data`, such as to fill in a forward branch.

        Raises:
            UnwindError: The patch does not lie within what was written.
        """
        if not isinstance(data, bytes | bytearray):
            raise UnwindError(f"patch takes bytes, not {type(data).__name__}")
        if (mark := self.offset(mark)) + len(data) > len(self._bytes):
            raise UnwindError(f"a patch of {len(data)} bytes runs past the code", offset=mark)
        self._bytes[mark : mark + len(data)] = data

    def location(self) -> int:
        """Returns how many bytes have been written, which is the mark of the next one."""
        return len(self._bytes)

    def offset(self, mark: int, /) -> int:
        """Returns `mark` itself, or raises `UnwindError` if it lies outside the buffer."""
        if isinstance(mark, int | np.integer) and 0 <= mark <= len(self._bytes):
            return int(mark)
        raise UnwindError(f"{mark!r} is not a location in this buffer of {len(self._bytes)} bytes")

    def is_final(self, start: int, end: int, /) -> bool:
        """Returns True for any `start` and `end`, since nothing here moves."""
        return True

    def read(self, start: int, end: int, /) -> bytes:
        """Returns the bytes from `start` up to `end`, or fewer where the code ends."""
        return b"" + self._bytes[start:end]  # quicker than calling `bytes`

    def cuts(self, start: int, end: int, /) -> Sequence[int]:
        """Returns every second offset between `start` and `end`, as places to cut."""
        return range(start + 2, end, 2)

    def __bytes__(self) -> bytes:
        return bytes(self._bytes)
