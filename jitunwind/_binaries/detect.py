"""Chooses the reader for a file, or says what the file is instead."""

import json
from dataclasses import replace
from typing import NamedTuple

from jitunwind._binaries import archive, machines
from jitunwind._binaries.binary import Binary
from jitunwind._binaries.coff import EXTENDED_HEADER, read_object
from jitunwind._binaries.contents import Contents
from jitunwind._errors import UnwindError

MAX_FILE_SIZE = 1 << 31

_IMPORT_MEMBER = EXTENDED_HEADER + b"\0\0"
_OTHER_FORMATS = {
    (b"\xce\xfa\xed\xfe", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"): "a Mach-O file",
    (archive.SIGNATURE,): "an archive",
    (b"!<thin>\n",): "a thin archive, which only names its objects",
    (b"PK\3\4",): "a zip archive",
    (b"BC\xc0\xde", b"\xde\xc0\x17\x0b"): "LLVM bitcode",
    (b"DXBC",): "a shader container (`dump` shows its DXIL debug info)",
    (b"Microsoft C/C++ MSF",): "a PDB file (`dump` shows a shader's or Roslyn's debug info)",
    (b"BSJB",): "a portable PDB file",
}


class File(NamedTuple):
    """All the binaries in one file."""

    format: str
    binaries: list[Binary]
    failures: list[str]  # for each member that cannot be read, its name and the cause


def read_file(data: bytes, arch: str | None = None) -> File:
    """Raises if the file as a whole cannot be read. A bad entry is listed with its problem.

    `arch` is for JSON that does not name its own.
    """
    if len(data) > MAX_FILE_SIZE:
        raise UnwindError(f"the file is larger than {MAX_FILE_SIZE >> 30} GiB")
    if data.startswith(archive.SIGNATURE):
        return _read_archive(Contents(data))
    if is_json(data):
        from jitunwind._binaries.functions import read_functions  # it imports the whole analysis

        return File("JSON", read_functions(data, arch), [])
    binary = read_binary(data)
    return File(binary.format, [binary], [])


def is_json(data: bytes) -> bool:
    """Whether a file starts as a JSON object or list does."""
    text = data[:512].decode(json.detect_encoding(data), "replace")
    return text.lstrip().startswith(("{", "["))


def read_binary(data: bytes, within: Contents | None = None) -> Binary:
    if not data:
        raise UnwindError("the file is empty")
    # This comes first, because two letters of a text may happen to spell a machine.
    if kind := _other_format(data):
        advice = "; assemble it first, or use `encode`" if kind == "text" else ""
        raise UnwindError(f"it is {kind}, and only PE, COFF, ELF and JSON are read{advice}")
    contents = Contents(data, within)
    if data.startswith(b"\x7fELF"):
        from jitunwind._binaries.elf import read_elf  # pyelftools is slow to import

        return read_elf(contents)
    if data.startswith(b"MZ"):
        from jitunwind._binaries.pe import read_image  # so is pefile

        return read_image(contents)
    if data.startswith(EXTENDED_HEADER) or machines.is_machine(int.from_bytes(data[:2], "little")):
        return read_object(contents)
    raise UnwindError(f"it starts with {data[:4].hex(' ')}, unlike a PE, COFF or ELF file")


def _read_archive(contents: Contents) -> File:
    file = File("archive", [], [])
    for name, data in archive.members(contents):
        try:
            if not data.startswith(_IMPORT_MEMBER):
                file.binaries.append(replace(read_binary(data, contents), member=name))
        except UnwindError as error:
            file.failures.append(contents.charged(f"{name}: {error}"))
    if not file.binaries:
        raise UnwindError(file.failures[0] if file.failures else "the archive holds no object")
    return file


def _other_format(data: bytes) -> str | None:
    for signatures, kind in _OTHER_FORMATS.items():
        if data.startswith(signatures):
            return kind
    return "text" if all(byte >= 0x20 or byte in b"\t\n\r" for byte in data[:512]) else None
