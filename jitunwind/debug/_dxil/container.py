"""Finds the bitcode in a DXIL container, which may lie in a PDB.

https://github.com/microsoft/DirectXShaderCompiler/blob/main/include/dxc/DxilContainer/DxilContainer.h
"""

import struct
from collections.abc import Iterator

from jitunwind._errors import UnwindError
from jitunwind.debug._pdb import Pdb, is_pdb

CONTAINER_MAGIC = b"DXBC"
BITCODE_MAGIC = b"BC\xc0\xde"

_HEADER = struct.Struct("<24xII")  # magic, hash and version; file size, part count
_PART_OFFSET = struct.Struct("<I")
_PART = struct.Struct("<4sI")  # name, size
_PROGRAM = struct.Struct("<8x4s4xII")  # program header; magic; version; bitcode offset, size
_PROGRAM_MAGIC_AT = 8
_DEBUG_NAME = struct.Struct("<2xH")  # the length of the name that follows


def find_bitcode(data: bytes) -> bytes:
    if data.startswith(BITCODE_MAGIC):
        return data
    parts = _parts_of(data)
    # ILDB is the program once more, with its debug info. Some containers have only the one copy.
    for name in (b"ILDB", b"DXIL"):
        if name in parts:
            return _program_bitcode(parts[name], f"part {name.decode()}")
    if is_pdb(data):
        raise UnwindError("the PDB has no debug module, as after `dxc -Zs`; build it with `-Zi`")
    raise UnwindError(
        "it has no DXIL program; build one with `dxc -Zi -Qembed_debug`", place="container"
    )


def pdb_name(data: bytes) -> str | None:
    """The file in which a shader says that its debug info is."""
    part = _parts_of(data).get(b"ILDN") if data.startswith(CONTAINER_MAGIC) else None
    if part is None:
        return None
    (size,) = _DEBUG_NAME.unpack(_cut(part, 0, _DEBUG_NAME.size, "part ILDN", "the header"))
    return str(_cut(part, _DEBUG_NAME.size, size, "part ILDN", "the name"), "utf-8", "replace")


def _parts_of(data: bytes) -> dict[bytes, memoryview]:
    container = Pdb(data).take_shader() if is_pdb(data) else data
    if container is None:
        raise UnwindError("the PDB holds no shader; `roslyn.read_pdb` takes those of .NET")
    if not container.startswith(CONTAINER_MAGIC):
        start = f"starts with {data[:4].hex(' ')}" if data else "is empty"
        raise UnwindError(f"the input {start}, unlike a DXIL container, a PDB or bitcode")
    return dict(_parts(memoryview(container)))


def _parts(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    size, count = _HEADER.unpack(_cut(data, 0, _HEADER.size, "container", "the header"))
    data = _cut(data, 0, size, "container", "the size in the header")
    table = _cut(data, _HEADER.size, count * _PART_OFFSET.size, "container", "the table of parts")
    for index, (offset,) in enumerate(_PART_OFFSET.iter_unpack(table)):
        name, size = _PART.unpack(_cut(data, offset, _PART.size, "container", f"part {index}"))
        body = _cut(data, offset + _PART.size, size, "container", f"part {index}")
        if name in (b"ILDB", b"DXIL", b"ILDN"):
            yield name, body


def _program_bitcode(part: memoryview, place: str) -> bytes:
    magic, offset, size = _PROGRAM.unpack(_cut(part, 0, _PROGRAM.size, place, "the header"))
    if magic != b"DXIL":
        raise UnwindError(f"its magic is {magic.hex(' ')}, not DXIL", place=place)
    bitcode = bytes(_cut(part, _PROGRAM_MAGIC_AT + offset, size, place, "the bitcode"))
    if not bitcode.startswith(BITCODE_MAGIC):
        raise UnwindError("its program is not LLVM bitcode", place=place)
    return bitcode


def _cut(data: memoryview, start: int, size: int, place: str, what: str) -> memoryview:
    if start + size > len(data):
        raise UnwindError(
            f"it ends after {len(data)} bytes, but {what} needs {start + size}", place=place
        )
    return data[start : start + size]
