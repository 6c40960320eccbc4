"""The binary file from which `perf inject --jit` makes an ELF file for each function.

https://github.com/torvalds/linux/blob/master/tools/perf/Documentation/jitdump-specification.txt
"""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import stat
import struct
import sys
import threading
import time
from collections.abc import Sequence

from jitunwind._errors import UnwindError
from jitunwind._table.table import FunctionTable
from jitunwind.host._function import Function
from jitunwind.host._perf import open_privately

_MAGIC, _VERSION, _EM_AARCH64 = 0x4A695444, 1, 183
_CODE_LOAD, _DEBUG_INFO, _UNWINDING_INFO = 0, 2, 4
_FILE_HEADER, _RECORD_HEADER = struct.Struct("<6I2Q"), struct.Struct("<2IQ")
_EH_FRAME_HDR = struct.Struct("<4BiI2i")  # with a table of one FDE
_UDATA4, _SDATA4, _SDATA8, _PCREL, _DATAREL = 0x03, 0x0B, 0x0C, 0x10, 0x30
_AUGMENTATION_IN_CIE, _START_IN_FDE = 9, 8

_dumps: dict[str, "_Dump"] = {}  # by path, so that tables share one and a forked child does not


def resolve(folder: str | os.PathLike[str]) -> str:
    """A path that stays right when the working directory changes."""
    if not isinstance(folder, str | os.PathLike):
        raise UnwindError(f"jitdump must be the path of a folder, not {type(folder).__name__}")
    if not os.path.isdir(folder):
        raise UnwindError(f"jitdump must be a folder that exists, not {os.fspath(folder)!r}")
    return os.path.realpath(os.fsdecode(folder))


def append(folder: str, table: FunctionTable, functions: Sequence[Function]) -> None:
    """Adds the records of all these functions, or of none."""
    path = os.path.join(folder, f"jit-{os.getpid()}.dump")
    try:
        if path in _dumps and _dumps[path].is_deleted():
            _dumps.pop(path).close()
        if path not in _dumps:
            _dumps[path] = _Dump(path)
        _dumps[path].append(table, functions)
    except OSError as error:
        raise UnwindError(f"cannot write the jitdump: {error.strerror}", place=path) from None


class _Dump:
    """Stays open and mapped until the process ends, for a profiler that attaches later."""

    def __init__(self, path: str) -> None:
        _remove_stale(path)
        self._file = open_privately(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        self._indexes = itertools.count()
        try:
            fields = _MAGIC, _VERSION, _FILE_HEADER.size, _EM_AARCH64, 0, os.getpid(), _now(), 0
            self._write(_FILE_HEADER.pack(*fields))
            if sys.platform != "darwin":  # there, samply sees the file being opened
                self._marker = self._mark(path)
        except BaseException:
            os.close(self._file)
            os.unlink(path)
            raise

    def _mark(self, path: str) -> mmap.mmap:
        """perf learns of the file from an executable mapping of it."""
        try:
            return mmap.mmap(self._file, 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
        except PermissionError:
            cause = "perf finds a jitdump only if it is mapped as code, which this folder forbids"
            raise UnwindError(cause, place=path) from None

    def is_deleted(self) -> bool:
        return not os.fstat(self._file).st_nlink

    def close(self) -> None:
        os.close(self._file)

    def append(self, table: FunctionTable, functions: Sequence[Function]) -> None:
        size = os.fstat(self._file).st_size
        try:
            for each in functions:
                # A load takes up the other two records, so it comes last.
                load = _load(each, next(self._indexes))
                self._write(_debug_info(each) + _unwinding_info(each, table) + load)
                self._write_code(each)
        except BaseException:
            os.ftruncate(self._file, size)  # half a record would hide all later ones
            raise

    def _write_code(self, function: Function) -> None:
        """Only the kernel touches it, which reports an error where Python would crash."""
        try:
            self._write(memoryview((ctypes.c_char * function.size).from_address(function.address)))
        except OSError as error:
            if error.errno != errno.EFAULT:
                raise
            cause = "the jitdump needs its code, which is not in readable memory"
            raise UnwindError(cause, place=f"function at {function.address:#x}") from None

    def _write(self, data: bytes | memoryview) -> None:
        while data:
            data = data[os.write(self._file, data) :]


def _remove_stale(path: str) -> None:
    """An earlier process may have had this one's number, as is usual in a container."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
        raise UnwindError("a link or another's file is in the place of the jitdump", place=path)
    for number in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):  # it was closed meanwhile
            if os.path.samestat(status, os.fstat(int(number))):
                cause = "something else in this process has that jitdump open; name another folder"
                raise UnwindError(cause, place=path)
    os.unlink(path)


def _now() -> int:
    """The clock of `perf record -k mono` on Linux, and of samply on macOS."""
    return time.monotonic_ns()


def _record(kind: int, fields: bytes, more: int = 0) -> bytes:
    return _RECORD_HEADER.pack(kind, _RECORD_HEADER.size + len(fields) + more, _now()) + fields


def _load(function: Function, index: int) -> bytes:
    """All but the code, which perf takes from the record's very end."""
    thread, at, size = threading.get_native_id() & 0xFFFF_FFFF, function.address, function.size
    fields = struct.pack("<2I4Q", os.getpid(), thread, at, at, size, index)
    return _record(_CODE_LOAD, fields + function.name.encode() + b"\0", size)


def _debug_info(function: Function) -> bytes:
    if not function.lines:
        return b""
    # perf ends the line table at the last entry's address.
    lines = [*function.lines, function.lines[-1]._replace(address=function.end)]
    entries = b"".join(
        struct.pack("<Q2I", address, line, column) + (file or "?").encode() + b"\0"
        for address, file, line, column in lines
    )
    return _record(_DEBUG_INFO, struct.pack("<2Q", function.address, len(lines)) + entries)


def _unwinding_info(function: Function, table: FunctionTable) -> bytes:
    """perf lays out the code, the `.eh_frame` at a multiple of 8, and then its header.

    The specification has the last two the other way round. perf takes all three to be mapped at the
    function's address, and would count the samples of a close neighbour to this function.
    """
    distance = function.size + -function.size % 8
    frames = _relative(function, distance)
    size = len(frames)
    encodings = _PCREL | _SDATA4, _UDATA4, _DATAREL | _SDATA4
    row = -distance - size, function.fde_offset - size
    data = frames + _EH_FRAME_HDR.pack(1, *encodings, -size - 4, 1, *row)
    end = function.address - table.base + distance + len(data)
    has_room = end <= table.size and not table._overlapping(function.end - table.base, end - 1)
    sizes = struct.pack("<3Q", len(data), _EH_FRAME_HDR.size, len(data) if has_room else 0)
    return _record(_UNWINDING_INFO, sizes + data)


def _relative(function: Function, distance: int) -> bytes:
    """Its `.eh_frame` for a place so far behind its start, since perf's ELF files are movable."""
    frames = bytearray(function.eh_frame)
    # Three fields of one byte lie between the augmentation and the length of its data. The data's
    # last byte is the encoding of an FDE's addresses.
    length = frames.index(0, _AUGMENTATION_IN_CIE) + 4
    frames[length + frames[length]] = _PCREL | _SDATA8
    start = function.fde_offset + _START_IN_FDE
    struct.pack_into("<q", frames, start, -distance - start)
    return bytes(frames)
