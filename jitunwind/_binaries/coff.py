"""Reads a COFF object, doing as much of a linker's work as its unwind info needs.

Sections get made-up addresses: code first, from 0. Their bytes stay as they are in the file.

https://learn.microsoft.com/windows/win32/debug/pe-format
"""

import base64
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitunwind._analysis.program import Program, Segment
from jitunwind._binaries import machines
from jitunwind._binaries.binary import Binary, Place, UnwindEntry
from jitunwind._binaries.contents import Contents
from jitunwind._binaries.pdata import ENTRY_SIZE, EntryReader, Handler, cut_short
from jitunwind._binaries.relocations import ADDENDS, MOV32T
from jitunwind._binaries.symbols import Symbol, SymbolTable, by_address
from jitunwind._errors import UnwindError
from jitunwind._isa.fields import PACKED_FLAG, signed

EXTENDED_HEADER = b"\0\0\xff\xff"
_BIGOBJ_CLASS = bytes.fromhex("c7a1bad1eebaa94baf20faf66aa4dcb8")

_SECTION, _RELOCATION = struct.Struct("<8s4xIIII4xH2xI"), struct.Struct("<IIH")
_CODE, _UNINITIALISED, _MANY_RELOCATIONS = 0x20000020, 0x80, 0x01000000
_ADDR32NB = 2  # an RVA, on both architectures
# Code that runs off the end of its section must not seem to reach the next one.
_GAP = 16


@dataclass(slots=True)
class _ObjectSection:
    """A section of an object, with the address that is made up for it."""

    name: str
    number: int
    size: int
    data: bytes
    is_code: bool
    relocations: dict[int, tuple[int, int]]  # by offset: the symbol's index, and the type
    address: int = 0

    def word(self, offset: int) -> int:
        return int.from_bytes(self.data[offset : offset + 4], "little")


def read_object(contents: Contents) -> Binary:
    file = _Object(contents)
    arch = file.machine.arch
    sections = [Segment(each.address, each.data) for each in file.sections.values() if each.data]
    relocated, probes = dict(file.code_targets()), set(file.references_to("__chkstk"))
    program = Program(arch, sections, relocated=relocated, stack_probes=probes)
    addresses = {number: section.address for number, section in file.sections.items()}
    symbols = [(at & ~arch.thumb_bit, each) for at, each in file.symbols.placed(addresses)]
    names = by_address(((at, each.name) for at, each in symbols), arch.thumb_bit)
    # It is the linker that sorts the table, so an object's entries are never out of order.
    entries = sorted(file.entries(), key=lambda entry: (entry.start is None, entry.start))
    blocks = EntryReader(contents, program, names, dict(file.handlers())).read(entries)
    stored = sorted((it for it in file.sections.values() if it.data), key=lambda it: it.address)
    return Binary(
        "object",
        file.machine.name,
        program,
        blocks,
        entries,
        names,
        warnings=file.warnings,
        code=[range(it.address, it.address + len(it.data)) for it in stored if it.is_code],
        functions={at: 0 for at, each in symbols if each.is_function},
        exported={at for at, each in symbols if each.is_external},
        sections=[(it.address, Place(it.name, it.number, 0)) for it in stored],
    )


class _Object:
    """An object's sections and symbols, and what their relocations lead to."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.warnings: list[str] = []
        big = contents.data.startswith(EXTENDED_HEADER)
        header = _big_header(contents) if big else _classic_header(contents)
        self.machine = machines.machine(header.machine)
        table_size = header.sections * _SECTION.size
        table = contents.take(header.sections_at, table_size, "the section table")
        self.symbols = SymbolTable(contents, header.symbols_at, header.symbols, big=big)
        self.sections = {
            number: self._section(number, fields)
            for number, fields in enumerate(_SECTION.iter_unpack(table), 1)
        }
        address = 0
        for section in sorted(self.sections.values(), key=lambda it: (not it.data, not it.is_code)):
            section.address = address
            address += section.size + -section.size % _GAP + _GAP

    def _section(self, number: int, fields: tuple[Any, ...]) -> _ObjectSection:
        raw_name, origin, size, data_at, relocations_at, count, flags = fields
        name = self._section_name(raw_name)
        stored = data_at and not flags & _UNINITIALISED
        data = self._contents.take(data_at, size, f"section {name}") if stored else b""
        what = f"the relocations of {name}"
        if flags & _MANY_RELOCATIONS and count == 0xFFFF:
            # The first record holds the true count, which includes itself.
            (total,) = self._contents.unpack("<I", relocations_at, what)
            relocations_at, count = relocations_at + _RELOCATION.size, max(total - 1, 0)
        table = self._contents.take(relocations_at, count * _RELOCATION.size, what)
        relocations = {
            at - origin: (symbol, kind)
            for at, symbol, kind in _RELOCATION.iter_unpack(table)
            if 0 <= at - origin <= len(data) - 4
        }
        return _ObjectSection(name, number, size, data, bool(flags & _CODE), relocations)

    def _section_name(self, raw: bytes) -> str:
        """A long name is an offset into the strings, in decimal or, if too large, in base 64."""
        if decimal := re.fullmatch(rb"/([0-9]+)\0*", raw):
            return self.symbols.string(int(decimal[1]))
        if re.fullmatch(rb"//[A-Za-z0-9+/]{6}", raw):
            return self.symbols.string(int.from_bytes(base64.b64decode(b"AA" + raw[2:]), "big"))
        return self._contents.name(raw)

    def _address(self, symbol: Symbol | None, addend: int) -> int | None:
        if symbol is None or symbol.section not in self.sections:
            return None
        return self.sections[symbol.section].address + symbol.offset + addend

    def _relocations(self) -> Iterator[tuple[_ObjectSection, int, Symbol | None, int]]:
        """The section, the offset, the symbol and the type of each."""
        for section in self.sections.values():
            for offset, (index, kind) in section.relocations.items():
                yield section, offset, self.symbols.by_index.get(index), kind

    def code_targets(self) -> Iterator[tuple[int, int | None]]:
        arch = self.machine.arch
        for section, offset, symbol, kind in self._relocations():
            if kind not in ADDENDS[arch]:
                continue
            addend = ADDENDS[arch][kind](section.word(offset))
            if addend is None:
                branch = f"the branch at {section.name}+{offset:#x}"
                warning = f"{branch} has an addend, so where it leads depends on the linker"
                self.warnings.append(self._contents.charged(warning))
            target = None if addend is None else self._address(symbol, addend)
            yield section.address + offset, target and target & ~arch.thumb_bit
            if kind == MOV32T:
                is_near = not ADDENDS[arch][kind](section.word(offset + 4))
                yield section.address + offset + 4, target if is_near else None

    def references_to(self, name: str) -> Iterator[int]:
        for section, offset, symbol, _ in self._relocations():
            if symbol and symbol.name == name:
                yield section.address + offset

    def handlers(self) -> Iterator[tuple[int, Handler]]:
        """Every RVA that a linker would fill in. An `.xdata` may lie in a section of any name."""
        for section, offset, symbol, kind in self._relocations():
            if kind == _ADDR32NB and symbol:
                addend = signed(section.word(offset), 32)
                name = self._contents.charged(symbol.name + (f"{addend:+#x}" if addend else ""))
                address = self._address(symbol, addend)
                yield section.address + offset, Handler(name, address and address % (1 << 32))

    def entries(self) -> Iterator[UnwindEntry]:
        for section in self.sections.values():
            if section.name.partition("$")[0] == ".pdata":
                for offset in range(0, len(section.data) - ENTRY_SIZE + 1, ENTRY_SIZE):
                    yield self._entry(section, offset)
                yield from cut_short(section.data)

    def _entry(self, table: _ObjectSection, at: int) -> UnwindEntry:
        entry = UnwindEntry(None, table.word(at + 4))
        try:
            section, offset = self._follow(table, at, "code")
            offset &= ~self.machine.arch.thumb_bit
            entry.start = section.address + offset
            entry.place = Place(self._contents.charged(section.name), section.number, offset)
            if at + 4 in table.relocations or not PACKED_FLAG.get(entry.word):
                section, offset = self._follow(table, at + 4, "xdata")
                if offset % 4:
                    raise UnwindError(f"the xdata at {section.name}+{offset:#x} is not aligned")
                entry.word = section.address + offset
        except UnwindError as error:
            entry.problem = self._contents.charged(error.cause)
        return entry

    def _follow(self, table: _ObjectSection, at: int, what: str) -> tuple[_ObjectSection, int]:
        """The section and offset that a word of `.pdata` is relocated to."""
        word = f"the address of the {what}, at {at:#x} in section {table.number} ({table.name}),"
        if at not in table.relocations:
            raise UnwindError(f"{word} has no relocation")
        index, kind = table.relocations[at]
        if kind != _ADDR32NB:
            raise UnwindError(f"{word} has a relocation of type {kind:#x}, not ADDR32NB")
        symbol = self.symbols.by_index.get(index)
        if symbol is None:
            raise UnwindError(f"{word} refers to symbol {index}, which does not exist")
        if symbol.section not in self.sections:
            raise UnwindError(f"{word} refers to {symbol.name}, which this file does not define")
        section, offset = self.sections[symbol.section], symbol.offset + signed(table.word(at), 32)
        if not 0 <= offset < len(section.data):
            raise UnwindError(f"{word} is {section.name}{offset:+#x}, outside that section")
        return section, offset


class _Header(NamedTuple):
    """What the classic and the /bigobj file header both say."""

    machine: int
    sections: int
    symbols_at: int
    symbols: int
    sections_at: int


def _classic_header(contents: Contents) -> _Header:
    field, count, symbols_at, symbols, extra = contents.unpack("<HH4xIIH2x", 0, "the COFF header")
    return _Header(field, count, symbols_at, symbols, 20 + extra)


def _big_header(contents: Contents) -> _Header:
    version, field = contents.unpack("<4xHH", 0, "the COFF header")
    if version == 0:
        raise UnwindError("it is a member of an import library, and holds no code")
    if contents.take(12, 16, "the COFF header") != _BIGOBJ_CLASS:
        raise UnwindError("it holds intermediate code, as from /GL: link it and read the image")
    count, symbols_at, symbols = contents.unpack("<44xIII", 0, "the COFF header")
    return _Header(field, count, symbols_at, symbols, 56)
