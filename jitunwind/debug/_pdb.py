"""The container of a Windows PDB: numbered streams, each scattered over blocks of one size.

https://llvm.org/docs/PDB/MsfFile.html
"""

import struct

from jitunwind._errors import UnwindError
from jitunwind.debug._reader import Reader

MAGIC = b"Microsoft C/C++ MSF 7.00\r\n\x1aDS\0\0\0"
PORTABLE_MAGIC = b"BSJB"

_HEADER = struct.Struct("<I4xII4x")  # block size, block count, size of the directory
_BLOCK_SIZES = [512 << shift for shift in range(8)]
_MAX_STREAMS = 0xFFFF
_DELETED = 0xFFFF_FFFF  # as the size of a stream
_SHADER_STREAM = 5


def is_pdb(data: bytes) -> bool:
    return data.startswith((MAGIC[:16], PORTABLE_MAGIC))


class Pdb:
    """Gives out each block only once, so that no file can describe more bytes than it has."""

    def __init__(self, data: bytes) -> None:
        if data.startswith(PORTABLE_MAGIC):
            raise UnwindError(
                "it is a portable PDB, and only Windows PDBs are read; "
                "build one on Windows with `-debug:full`, or convert this one with Pdb2Pdb"
            )
        header = Reader(data, "PDB header")
        if not is_pdb(data) or header.take(len(MAGIC)) != MAGIC:
            raise UnwindError("the input is not a Windows PDB of format MSF 7.00")
        self._data = memoryview(data)
        self._used = {0}
        block_size, block_count, size = header.unpack(_HEADER)
        self._block_size: int = block_size
        if block_size not in _BLOCK_SIZES:
            raise header.error(f"{block_size} is not a valid block size")
        # dxc counts one block too few, so a longer file is no fault.
        self._require(max(block_count * block_size, size), "its header")
        block_map = self._block_list(header, self._list_size(size))
        blocks = self._join(block_map, self._list_size(size), "the block map")
        directory = Reader(self._join(blocks, size, "the directory"), "PDB directory")
        if len(streams := directory.count()) > _MAX_STREAMS:
            raise directory.error(f"it counts {len(streams)} streams, over {_MAX_STREAMS}")
        sizes = [0 if (size := directory.number()) == _DELETED else size for _ in streams]
        self._streams = [(self._block_list(directory, size), size) for size in sizes]

    def take_stream(self, index: int) -> bytes:
        if index >= len(self._streams):
            raise UnwindError(f"it has no stream {index}", place="PDB directory")
        return self._join(*self._streams[index], f"stream {index}")

    def take_shader(self) -> bytes | None:
        """The DXIL container, if dxc wrote this PDB. Others use that stream for anything."""
        if len(self._streams) <= _SHADER_STREAM:
            return None
        stream = self.take_stream(_SHADER_STREAM)
        return stream if stream.startswith(b"DXBC") else None

    def _list_size(self, size: int) -> int:
        """The bytes that it takes to list the blocks of so many bytes."""
        return 4 * -(-size // self._block_size)

    def _block_list(self, reader: Reader, size: int) -> bytes:
        return reader.take(self._list_size(size))

    def _join(self, block_list: bytes, size: int, what: str) -> bytes:
        pieces = []
        for (block,) in struct.iter_unpack("<I", block_list):
            start, end = block * self._block_size, (block + 1) * self._block_size
            self._require(end, what)
            if block in self._used:
                raise UnwindError(f"{what} uses block {block} a second time", place="PDB")
            self._used.add(block)
            pieces.append(self._data[start : min(end, start + size)])
            size -= self._block_size
        return b"".join(pieces)

    def _require(self, size: int, what: str) -> None:
        if size > len(self._data):
            raise UnwindError(
                f"it is cut short: it has {len(self._data)} bytes, but {what} calls for {size}",
                place="PDB",
            )
