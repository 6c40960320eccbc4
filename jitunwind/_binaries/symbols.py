"""The COFF symbol table and its strings, which every object and some images have.

https://learn.microsoft.com/windows/win32/debug/pe-format#coff-symbol-table
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jitunwind._binaries.contents import Contents

_CLASSIC, _BIG = struct.Struct("<8sIHHBB"), struct.Struct("<8sIiHBB")
_LAST_CLASSIC_SECTION = 0xFEFF  # higher numbers mark absolute and debug symbols
_EXTERNAL, _STATIC, _LABEL = 2, 3, 6
_FUNCTION = 0x20


class Symbol(NamedTuple):
    """A record of the symbol table, with its name looked up."""

    name: str
    section: int  # from 1; 0 if it lies in no section of this file
    offset: int
    rank: int | None  # among the names of one address the lowest is best; None for no name
    is_function: bool
    is_external: bool


class SymbolTable:
    """The symbols of a COFF file, with the strings that hold their long names."""

    def __init__(self, contents: Contents, offset: int, count: int, *, big: bool = False) -> None:
        self._contents, self._layout = contents, _BIG if big else _CLASSIC
        self._strings = b""
        self.by_index: dict[int, Symbol] = {}
        if not offset:
            return
        table = contents.take(offset, count * self._layout.size, "the symbol table")
        (size,) = contents.unpack("<I", offset + len(table), "the string table")
        self._strings = contents.take(offset + len(table), size, "the string table")
        self.by_index = dict(self._read(table))

    def string(self, offset: int) -> str:
        return self._contents.name(self._strings, offset)

    def placed(self, section_addresses: Mapping[int, int]) -> Iterator[tuple[int, Symbol]]:
        """Each function or label with its address, the best names first."""
        named = (each for each in self.by_index.values() if each.rank is not None and each.name)
        for symbol in sorted(named, key=lambda symbol: symbol.rank or 0):
            if symbol.section in section_addresses:
                yield section_addresses[symbol.section] + symbol.offset, symbol

    def _read(self, table: bytes) -> Iterator[tuple[int, Symbol]]:
        following = 0
        for index, fields in enumerate(self._layout.iter_unpack(table)):
            if index < following:
                continue  # an auxiliary record
            raw_name, offset, section, kind, storage, auxiliaries = fields
            following = index + 1 + auxiliaries
            if raw_name.startswith(bytes(4)):
                name = self.string(int.from_bytes(raw_name[4:], "little"))
            else:
                name = self._contents.name(raw_name)
            defined = section > 0 and (self._layout is _BIG or section <= _LAST_CLASSIC_SECTION)
            rank, traits = (
                _rank(kind, storage, auxiliaries),
                (kind == _FUNCTION, storage == _EXTERNAL),
            )
            yield index, Symbol(name, section if defined else 0, offset, rank, *traits)


def _rank(kind: int, storage: int, auxiliaries: int) -> int | None:
    is_section = storage == _STATIC and auxiliaries and kind != _FUNCTION
    if is_section or storage not in (_EXTERNAL, _STATIC, _LABEL):
        return None
    return (0 if kind == _FUNCTION else 3) + (_EXTERNAL, _STATIC, _LABEL).index(storage)


def by_address(names: Iterable[tuple[int, str]], thumb_bit: int) -> dict[int, list[str]]:
    """The names of each address, in the order given and without repeats."""
    grouped: dict[int, list[str]] = {}
    for address, name in dict.fromkeys((address & ~thumb_bit, name) for address, name in names):
        grouped.setdefault(address, []).append(name)
    return grouped
