"""Reads a PE image. Addresses are RVAs.

pefile reads the headers and the section table. It does not parse ARM's `.pdata`, and gives up on
large export tables, so the directories are read here.

https://learn.microsoft.com/windows/win32/debug/pe-format
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import pefile

from jitunwind._analysis.program import Program, Segment
from jitunwind._binaries import machines
from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._binaries.contents import Contents
from jitunwind._binaries.pdata import ENTRY_SIZE, EntryReader, cut_short
from jitunwind._binaries.symbols import Symbol, SymbolTable, by_address
from jitunwind._errors import UnwindError
from jitunwind._isa import ARM64, Architecture

_EXPORTS, _EXCEPTIONS, _LOAD_CONFIG, _DOT_NET = 0, 3, 10, 14
_SECTION_HEADER_SIZE = 40
_HYBRID_POINTER = 0xC8  # CHPEMetadataPointer, in the 64-bit load configuration
_EXECUTABLE = 0x20000000
_CODE_MAP = 4  # the address and the length of the list of code ranges, in the hybrid metadata
_RANGE_KIND, _X64_RANGE = 3, 2  # in the low bits of such a range's start
_EXTRA_TABLE = 0x40  # ExtraRFETable and its size, in the hybrid metadata

_T = TypeVar("_T")


def read_image(contents: Contents) -> Binary:
    image = _Image(contents)
    machine, (address, size) = image.machine_and_table()
    program = Program(machine.arch, image.sections, base=image.base)
    table = image.take(address, size, "the exception table")
    whole = table[: len(table) - len(table) % ENTRY_SIZE]
    entries = [_entry(machine.arch, *words) for words in struct.iter_unpack("<II", whole)]
    entries += cut_short(table)

    warnings: list[str] = []

    def if_readable(what: str, reader: Callable[[], Iterable[_T]]) -> list[_T]:
        found: list[_T] = []
        try:
            found += reader()
        except UnwindError as error:  # the unwind info does not depend on them
            warnings.append(f"cannot read the {what}: {error}")
        return found

    exports = if_readable("names of its exports", image.exports)
    symbols = if_readable("names of its symbols", image.symbols)
    code = if_readable("ranges of its ARM code", image.code)
    thumb_bit = machine.arch.thumb_bit
    names = by_address([*exports, *((at, each.name) for at, each in symbols)], thumb_bit)
    blocks = EntryReader(contents, program, names, handlers={}).read(entries)
    return Binary(
        "image",
        machine.name,
        program,
        blocks,
        entries,
        names,
        image.base,
        warnings,
        image.clr,
        code=sorted(code, key=lambda each: each.start),
        functions={at & ~thumb_bit: 0 for at, each in symbols if each.is_function},
        exported={at & ~thumb_bit for at, _ in exports},
    )


def _entry(arch: Architecture, start: int, word: int) -> UnwindEntry:
    if arch.thumb_bit & ~start:
        return UnwindEntry(start, word, problem=f"the start {start:#x} lacks the Thumb bit")
    return UnwindEntry(start & ~arch.thumb_bit, word)


class _Image:
    """An image's sections and data directories, read by RVA."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._pe = _parse_headers(contents)
        self.base: int = self._pe.OPTIONAL_HEADER.ImageBase
        self.clr, _ = self._directory(_DOT_NET)
        self.sections = [self._section(header) for header in self._pe.sections]
        self.sections = [section for section in self.sections if section.data]
        for first, second in pairwise(self.sections):
            if first.address + len(first.data) > second.address:
                raise UnwindError(
                    f"its sections at {first.address:#x} and {second.address:#x} overlap"
                )
        # Only for looking up addresses: the machine may not be known until some are read.
        self._memory = Program(ARM64, self.sections)

    def _section(self, header: Any) -> Segment:
        offset, stored = header.PointerToRawData, header.SizeOfRawData
        if not offset:
            return Segment(header.VirtualAddress, b"")
        what = f"section {self._contents.name(header.Name)}"
        self._contents.require(offset, stored, what)
        size = min(stored, header.Misc_VirtualSize or stored)
        return Segment(header.VirtualAddress, self._contents.take(offset, size, what))

    def take(self, address: int, size: int, what: str) -> bytes:
        data = self._memory.read(address, size)
        if len(data) < size:
            raise UnwindError(
                f"{what} ({size} bytes at {address:#x}) does not lie within one of its sections"
            )
        return data

    def _directory(self, index: int) -> tuple[int, int]:
        directories = self._pe.OPTIONAL_HEADER.DATA_DIRECTORY
        if index >= len(directories) or not directories[index].VirtualAddress:
            return 0, 0
        return directories[index].VirtualAddress, directories[index].Size

    def machine_and_table(self) -> tuple[machines.Machine, tuple[int, int]]:
        """The machine, and the address and size of its ARM entries.

        A hybrid image has one table for x64 and one for all its ARM64 code, native or EC. The
        exception directory is the one for the machine in the header, and the hybrid metadata
        holds the other. ARM64EC images say x64, and ARM64X images say ARM64.
        """
        field = self._pe.FILE_HEADER.Machine
        if field == machines.X64 and (metadata := self._hybrid_metadata()):
            extra = self.take(metadata + _EXTRA_TABLE, 8, "the hybrid metadata")
            return machines.ARM64EC, struct.unpack("<II", extra)
        try:
            machine = machines.machine(field)
        except UnwindError as error:
            if self.clr and not self._directory(_EXCEPTIONS)[0]:
                raise UnwindError("it is a .NET assembly with no precompiled ARM code") from error
            raise
        if machine == machines.PLAIN_ARM64 and self._hybrid_metadata():
            machine = machines.ARM64X
        return machine, self._directory(_EXCEPTIONS)

    def _hybrid_metadata(self) -> int | None:
        address, _ = self._directory(_LOAD_CONFIG)
        needed = _HYBRID_POINTER + 8
        config = self._memory.read(address, needed) if address else b""
        if len(config) < needed or int.from_bytes(config[:4], "little") < needed:
            return None
        pointer = int.from_bytes(config[_HYBRID_POINTER:], "little")
        return pointer - self.base if pointer else None

    def code(self) -> Iterator[range]:
        """The executable sections. A hybrid image says which parts of them are not for x64."""
        if metadata := self._hybrid_metadata():
            address, count = self._array("I", metadata + _CODE_MAP, 2, "the hybrid metadata")
            words = self._array("I", address, 2 * count, "the code map")
            pieces = zip(words[::2], words[1::2], strict=True)
            spans = [(at & ~_RANGE_KIND, n) for at, n in pieces if at & _RANGE_KIND != _X64_RANGE]
        else:
            executable = (it for it in self._pe.sections if it.Characteristics & _EXECUTABLE)
            spans = [(it.VirtualAddress, it.SizeOfRawData) for it in executable]
        for start, size in spans:
            if section := self._memory.segment_at(start):
                end = min(start + size, section.address + len(section.data))
                self._contents.spend(end - start)
                yield range(start, end)

    def exports(self) -> Iterator[tuple[int, str]]:
        address, _ = self._directory(_EXPORTS)
        if not address:
            return
        header = self.take(address, 40, "the export directory")
        count, named, addresses_at, names_at, ordinals_at = struct.unpack_from("<5I", header, 20)
        addresses = self._array("I", addresses_at, count, "the address table")
        names = self._array("I", names_at, named, "the name table")
        ordinals = self._array("H", ordinals_at, named, "the ordinal table")
        for name_at, ordinal in zip(names, ordinals, strict=True):
            section = self._memory.segment_at(name_at)
            if section is None or ordinal >= count:
                raise UnwindError(f"the export named at {name_at:#x} points outside its tables")
            yield addresses[ordinal], self._contents.name(section.data, name_at - section.address)

    def _array(self, kind: str, address: int, count: int, what: str) -> tuple[int, ...]:
        data = self.take(address, count * struct.calcsize(kind), what)
        return struct.unpack(f"<{count}{kind}", data)

    def symbols(self) -> Iterator[tuple[int, Symbol]]:
        """MinGW's linkers keep the symbol table."""
        header = self._pe.FILE_HEADER
        table = SymbolTable(self._contents, header.PointerToSymbolTable, header.NumberOfSymbols)
        # pefile sorts the sections by address, but symbols count them in the file's order.
        sections = sorted(self._pe.sections, key=lambda section: section.get_file_offset())
        return table.placed({n: each.VirtualAddress for n, each in enumerate(sections, 1)})


def _parse_headers(contents: Contents) -> Any:
    # pefile pads or skips what is cut off, so truncation has to be noticed first.
    (at,) = contents.unpack("<60xI", 0, "the DOS header")
    signature, count, optional_size = contents.unpack("<4s2xH12xH2x", at, "the PE header")
    if signature != b"PE\0\0":
        raise UnwindError("it starts like a DOS program, but has no PE signature")
    contents.require(at, 24 + optional_size + count * _SECTION_HEADER_SIZE, "the section table")
    try:
        pe = pefile.PE(data=contents.data, fast_load=True)
    except pefile.PEFormatError as error:
        raise UnwindError(f"its PE headers are damaged: {error.value}") from None
    if pe.PE_TYPE is None:
        magic = pe.OPTIONAL_HEADER.Magic
        raise UnwindError(f"its optional header is neither PE32 nor PE32+: it starts {magic:#06x}")
    if len(pe.sections) != count:
        raise UnwindError(f"only {len(pe.sections)} of its {count} section headers can be read")
    return pe
