"""Reads fields one after another from bytes whose sizes and counts cannot be trusted."""

import struct
from typing import Any

from jitunwind._errors import UnwindError


def as_bytes(data: object, what: str) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UnwindError(f"expected the bytes of {what}, not {type(data).__name__}")
    return bytes(data)


class Reader:
    """Takes bytes from the front, and names its `place` when they run out."""

    def __init__(self, data: bytes, place: str) -> None:
        self._data = data
        self.offset = 0
        self.place = place

    @property
    def left(self) -> int:
        return len(self._data) - self.offset

    def error(self, cause: str) -> UnwindError:
        return UnwindError(cause, place=self.place)

    def take(self, size: int) -> bytes:
        if size > (left := self.left):
            raise self.error(f"it is cut short: {size} more bytes are needed, and {left} are left")
        self.offset += size
        return self._data[self.offset - size : self.offset]

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int = 4) -> range:
        """Needs no limit: every item takes bytes, so a false count runs into the end."""
        return range(self.number(size))

    def utf8_name(self) -> str:
        end = self._data.find(b"\0", self.offset)
        if end < 0:
            raise self.error("a name has no terminator")
        return self.take(end + 1 - self.offset)[:-1].decode(errors="replace")
