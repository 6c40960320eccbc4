"""Reads DWARF's numbers and pointers from bytes that cannot be trusted."""

from jitunwind._errors import UnwindError

# DW_EH_PE_*: the low four bits give a pointer's form, and the high ones what it counts from.
OMITTED, INDIRECT = 0xFF, 0x80
FORM, _SIGNED, _ORIGIN, _PC_RELATIVE = 0x0F, 0x08, 0x70, 0x10
_LEB_FORM, _SIZES = 1, {2: 2, 3: 4, 4: 8}
_LONGEST_LEB = 10  # bytes


class UnsupportedError(UnwindError):
    """Valid DWARF that is beyond this reader, or that no rule can say."""


class Cursor:
    """A position in `data`, whose first byte lies at `address`."""

    def __init__(self, data: bytes, word: int, address: int = 0) -> None:
        self._data, self.word, self._address, self.position = data, word, address, 0

    def __bool__(self) -> bool:
        return self.position < len(self._data)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise UnwindError("it is cut off")
        return self._data[start : self.position]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self.position)

    def part(self, size: int) -> "Cursor":
        address = self._address + self.position
        return Cursor(self.take(size), self.word, address)

    def number(self, size: int = 1, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def leb(self, *, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 7 * _LONGEST_LEB, 7):
            value |= ((byte := self.take(1)[0]) & 0x7F) << shift
            if byte < 0x80:
                return value - ((byte & 0x40) << shift + 1) * signed
        raise UnwindError(f"it has a number of more than {_LONGEST_LEB} bytes")

    def text(self) -> str:
        size = self._data.find(b"\0", self.position) - self.position
        return self.take(size + 1 if size >= 0 else len(self._data) + 1)[:-1].decode("latin-1")

    def pointer(self, encoding: int) -> int:
        """Zero stays zero, whatever it counts from: it stands for no pointer."""
        here, form, signed = self._address + self.position, encoding & 7, bool(encoding & _SIGNED)
        if encoding & _ORIGIN > _PC_RELATIVE or form > max(_SIZES):
            raise UnsupportedError(f"its pointers have the encoding {encoding:#04x}")
        if form == _LEB_FORM:
            value = self.leb(signed=signed)
        else:
            value = self.number(_SIZES.get(form, self.word), signed=signed)
        return (value + here * bool(value and encoding & _ORIGIN)) % (1 << 8 * self.word)
