"""Bounded access to the bytes of a file whose sizes and counts cannot be trusted."""

import struct
from typing import Any

from jitunwind._errors import UnwindError

_MAX_NAME = 4096

# An honest file is read about once. The constant leaves room for the costliest single record.
_WORK_PER_BYTE, _WORK_FOR_ANY_FILE = 8, 1 << 21


class Contents:
    """A file, and an allowance of work that is proportional to its size.

    Checking each range against the file is not enough: a million headers may each name the same
    megabyte. So every byte that is copied and every code that is decoded is paid for.
    """

    def __init__(self, data: bytes, archive: "Contents | None" = None) -> None:
        self.data, self._archive = data, archive
        self._allowance = _WORK_PER_BYTE * len(data) + _WORK_FOR_ANY_FILE

    def spend(self, work: int) -> None:
        if self._archive:
            self._archive.spend(work)
        self._allowance -= work
        if self._allowance < 0:
            raise UnwindError(
                "its tables overlap or repeat until they describe far more than "
                f"a file of {len(self.data)} bytes can hold"
            )

    def charged(self, text: str) -> str:
        """Text that quotes a name, which any number of records may do."""
        self.spend(len(text))
        return text

    def require(self, offset: int, size: int, what: str) -> None:
        if size and offset + size > len(self.data):
            raise UnwindError(
                f"the file is truncated: it has {len(self.data)} bytes, "
                f"but needs {offset + size} for {what}"
            )

    def take(self, offset: int, size: int, what: str) -> bytes:
        self.require(offset, size, what)
        self.spend(size)
        return self.data[offset : offset + size]

    def unpack(self, layout: str, offset: int, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(offset, struct.calcsize(layout), what))

    def name(self, table: bytes, offset: int = 0) -> str:
        """The text from an offset up to a NUL, or up to the end of its table."""
        end = table.find(b"\0", offset, offset + _MAX_NAME)
        raw = table[offset : offset + _MAX_NAME if end < 0 else end]
        return self.charged(raw.decode("utf-8", "backslashreplace"))
