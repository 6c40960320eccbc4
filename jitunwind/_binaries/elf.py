"""Reads an ARM64 ELF object, shared library or executable. pyelftools finds its sections.

An object's sections get made-up addresses, code first from 0, and its data is relocated to them.

https://github.com/ARM-software/abi-aa/blob/main/aaelf64/aaelf64.rst
"""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from jitunwind._analysis.program import Program, Segment
from jitunwind._binaries.binary import Binary, Place
from jitunwind._binaries.contents import Contents
from jitunwind._binaries.fdes import entries_of
from jitunwind._binaries.symbols import by_address
from jitunwind._cfi.reader import FdeEntry, read_fdes
from jitunwind._errors import UnwindError
from jitunwind._isa import ARM64

_FORMATS = {"ET_REL": "ELF object", "ET_DYN": "ELF image", "ET_EXEC": "ELF image"}
_ALLOCATED, _EXECUTABLE, _COMPRESSED = 0x2, 0x4, 0x800  # SHF_*
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_UNTYPED, _OBJECT, _FUNCTION, _INDIRECT_FUNCTION = 0, 1, 2, 10  # STT_*
_RESERVED_SECTIONS, _SECTION_IS_ELSEWHERE = 0xFF00, 0xFFFF  # SHN_*
_OF_THE_LINKER = ".plt", ".iplt", ".init", ".fini"
_GAP = 16  # code that runs off the end of its section must not seem to reach the next one

# R_AARCH64_*. A word that is filled in has a size, and may count from its own address.
_WORDS = {257: (8, False), 258: (4, False), 260: (8, True), 261: (4, True), 262: (2, True)}
_TO_THE_SYMBOL = {274, 275, 276, 279, 280, 282, 283}  # adr, adrp and the branches
_ADD_LOW_BITS = 277  # adds nothing here, where the adrp before it gives the whole address
_RELATIVE = 1027


@dataclass(slots=True)
class _Section:
    """A section header, with the address that an object's section is given."""

    name: str
    number: int
    header: Any
    address: int

    @property
    def is_loaded(self) -> bool:
        return bool(self.header.sh_flags & _ALLOCATED) and self.header.sh_type != "SHT_NOBITS"

    @property
    def is_code(self) -> bool:
        return bool(self.header.sh_flags & _EXECUTABLE)


class _Symbol(NamedTuple):
    """A record of a symbol table."""

    name: str
    section: _Section | None  # None unless this file defines it
    address: int
    size: int
    kind: int
    is_global: bool

    @property
    def mapping(self) -> str | None:
        """`$x` marks where code starts, and `$d` where data does."""
        return self.name[:2] if self.name.partition(".")[0] in ("$x", "$d") else None


class _ChargedStream(io.BytesIO):
    """Holds pyelftools to the file's allowance of work."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents.data)
        self._spend = contents.spend

    def read(self, size: int | None = -1) -> bytes:
        self._spend(len(data := super().read(size)))
        return data


def read_elf(contents: Contents) -> Binary:
    file = _Elf(contents)
    loaded = [section for section in file.sections if section.is_loaded]
    relocated = dict(file.link() if file.is_object else file.dynamic_relocations())
    segments = [Segment(each.address, bytes(file.data(each))) for each in loaded]
    program = Program(
        ARM64,
        [segment for segment in segments if segment.data],
        relocated=relocated,
        base=None if file.is_object else 0,
        works=True,
    )
    named = file.named_symbols()
    names = by_address(((symbol.address, symbol.name) for symbol in named), 0)
    typed = [each for each in named if each.kind in (_FUNCTION, _INDIRECT_FUNCTION)]
    places = sorted((each.address, Place(each.name, each.number, 0)) for each in loaded)
    binary = Binary(
        file.format,
        "ARM64",
        program,
        (),
        entries_of(file.fdes(), program, names),
        names,
        has_cfi=True,
        code=file.code(),
        data=file.marked_data(),
        functions={each.address: each.size for each in sorted(typed, key=lambda it: it.size)},
        exported={symbol.address for symbol in named if symbol.is_global},
        sections=places if file.is_object else (),
    )
    for entry in binary.entries:
        entry.place = None if entry.start is None else binary.place_of(entry.start)
        contents.spend(len(entry.name or "") + len(entry.handler_name or ""))
        contents.spend(len(entry.place.section) if entry.place else 0)
    return binary


class _Elf:
    """A file's sections and symbols."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._data: dict[int, bytes | bytearray] = {}
        self.format, self.sections = _headers(contents)
        self.is_object = self.format == _FORMATS["ET_REL"]
        if self.is_object:
            address = 0
            for section in sorted(self.sections, key=lambda it: (not it.is_code, not it.is_loaded)):
                # Debug sections refer to each other by offset.
                if section.header.sh_flags & _ALLOCATED:
                    section.address, size = address, section.header.sh_size
                    address += size + -size % _GAP + _GAP
        tables = self._of_type("SHT_SYMTAB", "SHT_DYNSYM")
        self._tables = {table.number: list(self._symbols(table)) for table in tables}

    def _of_type(self, *types: str) -> list[_Section]:
        return [section for section in self.sections if section.header.sh_type in types]

    def _numbered(self, number: int, user: _Section) -> _Section:
        if number >= len(self.sections):
            raise UnwindError(f"section {user.name} refers to section {number}, which is not there")
        return self.sections[number]

    def data(self, section: _Section) -> bytes | bytearray:
        header, what = section.header, f"section {section.name}"
        if section.number not in self._data:
            size = 0 if header.sh_type == "SHT_NOBITS" else header.sh_size
            data = self._contents.take(header.sh_offset, size, what)
            if header.sh_flags & _COMPRESSED:
                data = self._inflated(data, what)
            self._data[section.number] = bytearray(data) if self.is_object else data
        return self._data[section.number]

    def _inflated(self, data: bytes, what: str) -> bytes:
        method, size = Contents(data).unpack("<I4xQ8x", 0, what)
        if method != 1:
            raise UnwindError(f"{what} is not compressed by zlib: have objcopy decompress it")
        self._contents.spend(size)
        try:
            return zlib.decompressobj().decompress(data[24:], size or 1)
        except zlib.error as error:
            raise UnwindError(f"{what} is damaged: {error}") from None

    def _records(self, section: _Section, layout: struct.Struct) -> Iterator[tuple[Any, ...]]:
        if len(data := self.data(section)) % layout.size:
            raise UnwindError(f"section {section.name} ends inside a record")
        return layout.iter_unpack(bytes(data))

    def _symbols(self, table: _Section) -> Iterator[_Symbol]:
        strings = bytes(self.data(self._numbered(table.header.sh_link, table)))
        extensions = self._of_type("SHT_SYMTAB_SHNDX")
        numbers = self.data(extensions[0]) if extensions else b""
        self._contents.spend(len(self.sections) + len(strings))
        for index, (name, info, _, number, value, size) in enumerate(self._records(table, _SYMBOL)):
            if number == _SECTION_IS_ELSEWHERE:
                number = int.from_bytes(numbers[4 * index : 4 * index + 4], "little")
            elif number >= _RESERVED_SECTIONS:
                number = 0
            section = self._numbered(number, table) if number else None
            address = value + (section.address if section and self.is_object else 0)
            text = self._contents.name(strings, name)
            yield _Symbol(text, section, address, size, info & 0xF, bool(info >> 4))

    def _loaded_symbols(self) -> Iterator[_Symbol]:
        for symbols in self._tables.values():
            yield from (each for each in symbols if each.section and each.section.is_loaded)

    def named_symbols(self) -> list[_Symbol]:
        """The best names first."""
        kinds = (_FUNCTION, _INDIRECT_FUNCTION, _UNTYPED, _OBJECT)
        named = (it for it in self._loaded_symbols() if it.kind in kinds and not it.mapping)
        ranked = sorted(named, key=lambda it: (kinds.index(it.kind), not it.is_global))
        return [symbol for symbol in ranked if symbol.name]

    def code(self) -> list[range]:
        """The executable sections, less those that the linker puts together."""
        own = (it for it in self.sections if it.is_code and it.name not in _OF_THE_LINKER)
        ranges = (range(it.address, it.address + len(self.data(it))) for it in own if it.is_loaded)
        return sorted(filter(None, ranges), key=lambda it: it.start)

    def marked_data(self) -> list[range] | None:
        """From each `$d` in an executable section to the next mark. None if there are no marks."""
        is_data: dict[int, bool] = {}
        for symbol in self._loaded_symbols():
            if (section := symbol.section) and section.is_code and symbol.mapping:
                is_data[symbol.address] = symbol.mapping == "$d"
                is_data.setdefault(section.address + section.header.sh_size, False)
        ranges = [range(at, stop) for at, stop in pairwise(sorted(is_data)) if is_data[at]]
        return ranges if is_data else None

    def dynamic_relocations(self) -> Iterator[tuple[int, int | None]]:
        """The words that the loader fills in, such as a table of labels."""
        for table in self._of_type("SHT_RELA"):
            if table.is_loaded:
                for address, kind, _, addend in self._records(table, _RELOCATION):
                    yield address, addend if kind == _RELATIVE else None

    def link(self) -> Iterator[tuple[int, int | None]]:
        """Fills in the words of data, and gives the target of whatever it leaves."""
        if tables := self._of_type("SHT_REL") + [s for s in self.sections if s.name[:5] == ".crel"]:
            raise UnwindError(f"the relocations in {tables[0].name} are not in the usual RELA form")
        for table in self._of_type("SHT_RELA"):
            section = self._numbered(table.header.sh_info, table)
            if section.is_loaded:
                yield from self._relocate(section, table)
            elif section.name == ".debug_frame":
                list(self._relocate(section, table))

    def _relocate(self, section: _Section, table: _Section) -> Iterator[tuple[int, int | None]]:
        data, symbols = self.data(section), self._tables.get(table.header.sh_link, [])
        for offset, kind, index, addend in self._records(table, _RELOCATION):
            size, is_relative = _WORDS.get(kind, (0, False))
            if index >= len(symbols) or offset + size > len(data):
                raise UnwindError(f"the relocation for {section.name}+{offset:#x} is out of range")
            symbol, address = symbols[index], section.address + offset
            target = symbol.address + addend if symbol.section else None
            if size and target is not None and isinstance(data, bytearray):
                value = (target - address * is_relative) % (1 << 8 * size)
                data[offset : offset + size] = value.to_bytes(size, "little")
                if not is_relative:
                    yield address, target
            elif kind and kind != _ADD_LOW_BITS:
                yield address, target if kind in _TO_THE_SYMBOL else None

    def fdes(self) -> list[FdeEntry]:
        """Those of `.eh_frame`, and those of `.debug_frame` for the other functions."""
        found = list(self._read_fdes(".eh_frame"))
        described = {fde.start for fde in found} - {None}
        for fde in self._read_fdes(".debug_frame"):
            # A linker leaves the FDE of a function that it drops, at an address without code.
            is_dropped = not self.is_object and fde.start in (0, (1 << 64) - 1)
            if fde.start not in described and not is_dropped:
                found.append(fde)
        return found

    def _read_fdes(self, name: str) -> Iterator[FdeEntry]:
        for section in (each for each in self.sections if each.name == name):
            data, is_debug = bytes(self.data(section)), name == ".debug_frame"
            for fde in read_fdes(ARM64, data, section.address, is_debug_frame=is_debug):
                # `ld -r` keeps the FDE of a function that it drops, but not its relocation.
                start_field = data[fde.offset + 8 : fde.offset + 12]
                if is_debug or fde.start is None or any(start_field):
                    yield fde


def _headers(contents: Contents) -> tuple[str, list[_Section]]:
    """The file's format and its sections, if it is one of ours."""
    contents.require(0, 64, "the ELF header")
    try:
        file = ELFFile(_ChargedStream(contents))
        _require_arm64(file, contents)
        sections = [
            _Section(contents.charged(each.name), number, each.header, each["sh_addr"])
            for number, each in enumerate(file.iter_sections())
        ]
    except (ELFError, ArithmeticError, LookupError, TypeError, AttributeError, ValueError) as error:
        if isinstance(error, UnwindError):
            raise
        raise UnwindError(f"its ELF headers are damaged or cut off: {error}") from None
    if not sections:
        raise UnwindError("its section headers have been stripped")
    if any(each.is_code and each.header.sh_type == "SHT_NOBITS" for each in sections):
        raise UnwindError("it holds only debug info: read the file that has the code")
    return _FORMATS[file["e_type"]], sections


def _require_arm64(file: ELFFile, contents: Contents) -> None:
    if file["e_machine"] == "EM_ARM":
        raise UnwindError("it is an ELF file for 32-bit ARM, whose EHABI tables are not read")
    if file["e_machine"] != "EM_AARCH64":
        raise UnwindError(f"it is an ELF file for {file.get_machine_arch()}, not ARM64")
    if file.elfclass != 64 or not file.little_endian:
        raise UnwindError("it is an ELF file for big-endian or ILP32 ARM64, which is not read")
    if file["e_type"] not in _FORMATS:
        raise UnwindError(f"it is an ELF file of type {file['e_type']}, and no object or image")
    contents.require(file["e_shoff"], 64 * file["e_shnum"], "the section headers")
