"""Finds the .NET methods among the CodeView symbols of a Windows PDB.

https://llvm.org/docs/PDB/DbiStream.html
https://github.com/microsoft/microsoft-pdb/blob/master/include/cvinfo.h
"""

import struct
from collections.abc import Iterator

from jitunwind.debug._pdb import Pdb
from jitunwind.debug._reader import Reader

_DBI_STREAM, _NO_STREAM = 3, 0xFFFF
_DBI_HEADER = struct.Struct("<24xI36x")  # the size of the list of modules
_MODULE = struct.Struct("<34xHI24x")  # its stream, and the size of the symbols that start it
_SYMBOL = struct.Struct("<HH")  # size with the kind, kind
_METHOD = struct.Struct("<4xI16xI9x")  # offset of its last symbol, token
_S_OEM, _S_GMANPROC, _S_LMANPROC = 0x0404, 0x112A, 0x112B
_DOTNET_GUID = bytes.fromhex("c93feac6 b359 d649 bc25 0902bbabb460")
_ATTRIBUTE_NAME_AT = 20  # after the GUID and a type index
_CUSTOM_DEBUG_INFO = "MD2\0".encode("utf-16-le")


def methods(pdb: Pdb) -> Iterator[tuple[int, str, str, bytes | None]]:
    """Each method's token, module, name and custom debug info."""
    for module, symbols in _modules(pdb):
        while symbols.left:
            kind, body = _symbol(symbols)
            if kind in (_S_GMANPROC, _S_LMANPROC):
                fields = Reader(body, symbols.place)
                end, token = fields.unpack(_METHOD)
                yield token, module, fields.utf8_name(), _blob(symbols, end)


def _modules(pdb: Pdb) -> Iterator[tuple[str, Reader]]:
    dbi = Reader(pdb.take_stream(_DBI_STREAM), "PDB's list of modules")
    if not dbi.left:
        return
    modules = Reader(dbi.take(*dbi.unpack(_DBI_HEADER)), dbi.place)
    while modules.left:
        stream, size = modules.unpack(_MODULE)
        name, _object_file = modules.utf8_name(), modules.utf8_name()
        modules.take(-modules.offset % 4)
        if stream != _NO_STREAM and size:
            place = f"symbols of {name!r}"
            symbols = Reader(Reader(pdb.take_stream(stream), place).take(size), place)
            symbols.take(4)  # CodeView's version
            yield name, symbols


def _symbol(symbols: Reader) -> tuple[int, bytes]:
    size, kind = symbols.unpack(_SYMBOL)
    if size < 2:
        raise symbols.error(f"a symbol has a size of {size}")
    return kind, symbols.take(size - 2)


def _blob(symbols: Reader, end: int) -> bytes | None:
    """Reads the symbols inside a method."""
    blob = None
    while symbols.offset < end:
        kind, body = _symbol(symbols)
        if kind in (_S_GMANPROC, _S_LMANPROC):
            raise symbols.error("a method starts inside another")
        is_attribute = kind == _S_OEM and body.startswith(_DOTNET_GUID)
        if is_attribute and body.startswith(_CUSTOM_DEBUG_INFO, _ATTRIBUTE_NAME_AT):
            if blob is not None:
                raise symbols.error("a method has custom debug info twice")
            blob = body[_ATTRIBUTE_NAME_AT + len(_CUSTOM_DEBUG_INFO) :]
    if symbols.offset != end:
        raise symbols.error(f"a method ends at {end:#x}, where none of its symbols starts")
    return blob
