"""Tells a PE image from a COFF object, and says what any other file is."""

from jitunwind._binaries import machines
from jitunwind._binaries.binary import Binary
from jitunwind._binaries.coff import EXTENDED_HEADER, read_object
from jitunwind._binaries.contents import Contents
from jitunwind._binaries.pe import read_image
from jitunwind._errors import UnwindError

MAX_FILE_SIZE = 1 << 31

_OTHER_FORMATS = {
    (b"\x7fELF",): "an ELF file",
    (b"\xce\xfa\xed\xfe", b"\xcf\xfa\xed\xfe"): "a Mach-O file",
    (b"!<arch>\n", b"!<thin>\n"): "an archive of objects",
    (b"PK\3\4",): "a zip archive",
    (b"BC\xc0\xde", b"\xde\xc0\x17\x0b"): "LLVM bitcode",
    (b"DXBC",): "a shader container (`dump` shows its DXIL debug info)",
    (b"Microsoft C/C++ MSF", b"BSJB"): "a PDB file",
}


def read_binary(data: bytes) -> Binary:
    """Raises if the file as a whole cannot be read. A bad entry is listed with its problem."""
    if not data:
        raise UnwindError("the file is empty")
    if len(data) > MAX_FILE_SIZE:
        raise UnwindError(f"the file is larger than {MAX_FILE_SIZE >> 30} GiB")
    # This comes first, because two letters of a text may happen to spell a machine.
    if kind := _other_format(data):
        raise UnwindError(f"it is {kind}, not a PE image or a COFF object")
    if data.startswith(b"MZ"):
        return read_image(Contents(data))
    if data.startswith(EXTENDED_HEADER) or machines.is_machine(int.from_bytes(data[:2], "little")):
        return read_object(Contents(data))
    raise UnwindError(f"it starts with {data[:4].hex(' ')}, unlike a PE image or a COFF object")


def _other_format(data: bytes) -> str | None:
    for signatures, kind in _OTHER_FORMATS.items():
        if data.startswith(signatures):
            return kind
    return "text" if all(byte >= 0x20 or byte in b"\t\n\r" for byte in data[:512]) else None
