"""Keeps a table registered with Windows, as a growable function table.

Windows reads the entries from an array of ours, and the `.xdata` from the room behind the code:

base                base + size                                   base + size + xdata_room
| code              | .xdata, growing ...  | ... or here, after it was compacted ...  |

https://learn.microsoft.com/windows/win32/api/winnt/nf-winnt-rtladdgrowablefunctiontable
"""

import ctypes
from ctypes import POINTER, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitunwind._errors import UnwindError, integer
from jitunwind._isa.fields import PACKED_FLAG
from jitunwind._table.table import FunctionTable
from jitunwind.host._memory import Buffer

_LEAST_CAPACITY, _ENTRY_SIZE = 64, 8
_RVA_REACH = 1 << 32
_MEM_COMMIT = 0x1000
_PAGE_WRITABLE = 0x04 | 0x08 | 0x40 | 0x80  # READWRITE and WRITECOPY, each also with EXECUTE
_PAGE_GUARD = 0x100


class _MemoryBasicInformation(ctypes.Structure):
    """What `VirtualQuery` says about a run of pages."""

    _fields_ = (
        ("BaseAddress", c_size_t),
        ("AllocationBase", c_size_t),
        ("AllocationProtect", c_uint32),
        ("RegionSize", c_size_t),
        ("State", c_uint32),
        ("Protect", c_uint32),
        ("Type", c_uint32),
    )


def _load(name: str) -> Any:
    """A private handle, so that our prototypes do not change those of `ctypes.windll`."""
    loader = getattr(ctypes, "WinDLL", None)
    if loader is None:
        raise UnwindError("growable function tables exist only on Windows")
    return loader(name)


def _declare(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


class _System:
    """The four functions of Windows that registering needs."""

    def __init__(self) -> None:
        ntdll, kernel32 = _load("ntdll"), _load("kernel32")
        handle, count, address = c_void_p, c_uint32, c_size_t
        add = POINTER(handle), c_void_p, count, count, address, address
        self.add = _declare(ntdll, "RtlAddGrowableFunctionTable", c_uint32, *add)
        self.grow = _declare(ntdll, "RtlGrowFunctionTable", None, handle, count)
        self.delete = _declare(ntdll, "RtlDeleteGrowableFunctionTable", None, handle)
        query = c_void_p, POINTER(_MemoryBasicInformation), c_size_t
        self._query = _declare(kernel32, "VirtualQuery", c_size_t, *query)

    def first_unwritable(self, start: int, end: int) -> int | None:
        region = _MemoryBasicInformation()
        while start < end:
            found = self._query(start, ctypes.byref(region), ctypes.sizeof(region))
            writable = region.Protect & _PAGE_WRITABLE and not region.Protect & _PAGE_GUARD
            if not (found and region.State == _MEM_COMMIT and writable):
                return start
            start = region.BaseAddress + region.RegionSize
        return None


@dataclass(frozen=True, slots=True)
class _Published:
    """What Windows has been told."""

    handle: c_void_p
    entries: Buffer
    capacity: int
    pdata: NDArray[np.uint32]
    xdata: NDArray[np.uint8]
    origin: int  # where in the room the .xdata starts


class GrowableTable:
    """Registers `table`, whose owner keeps `xdata_room` writable bytes at `base + size`.

    Appended functions grow the table in place. If its array is full, or after any other change, a
    new table is added and then the old one deleted. So for a moment two cover the same range, which
    Microsoft's reference neither allows nor forbids. Wine accepts it. If Windows refused, `update`
    would raise and keep the old table.

    The entries are in the C runtime's heap, so that they outlast Python's shutdown.
    """

    def __init__(self, table: FunctionTable, *, xdata_room: int | None) -> None:
        self._table = table
        self._room_start = table.base + table.size
        self._room = 0 if xdata_room is None else self._checked_room(xdata_room)
        self._system = _System()
        self._check_writable(0, self._room)
        # An unwind that began before an array was replaced may still be reading it.
        self._retired: list[Buffer] = []

        self._check_fit(0, len(table.xdata))
        self._write_xdata(0, table.xdata)
        self._published = self._add(table.pdata, table.xdata, 0)

    def update(self) -> None:
        """Makes Windows see the table as it is now. If that fails, it sees what it saw before."""
        old, pdata, xdata = self._published, self._table.pdata, self._table.xdata
        if _extends(xdata, old.xdata) and old.origin + len(xdata) <= self._room:
            origin, written = old.origin, len(old.xdata)
        else:
            origin, written = self._origin_beside(old, len(xdata)), 0
        self._write_xdata(origin + written, xdata[written:])

        appended = origin == old.origin and _extends(pdata, old.pdata)
        if appended and len(pdata) <= old.capacity:
            if len(pdata) > len(old.pdata):
                _fill(old.entries, pdata, len(old.pdata), origin)
                self._system.grow(old.handle, len(pdata))
            self._published = replace(old, pdata=pdata, xdata=xdata)
            return

        # Adding comes first. In between, both tables are right for every function that stays.
        self._published = self._add(pdata, xdata, origin)
        self._system.delete(old.handle)
        if not appended:  # outgrown arrays double in size, so keeping all of those is cheap
            self._free_retired()
        self._retired.append(old.entries)

    def close(self) -> None:
        self._system.delete(self._published.handle)
        self._published.entries.free()
        self._free_retired()
        del self._published

    def _free_retired(self) -> None:
        while self._retired:
            self._retired.pop().free()

    def _add(self, pdata: NDArray[np.uint32], xdata: NDArray[np.uint8], origin: int) -> _Published:
        capacity = max(_LEAST_CAPACITY, 2 * len(pdata))
        handle, entries = c_void_p(), Buffer(bytes(_ENTRY_SIZE * capacity))
        _fill(entries, pdata, 0, origin)
        span = self._table.base, self._room_start
        status = self._system.add(
            ctypes.byref(handle), entries.address, len(pdata), capacity, *span
        )
        if status:
            entries.free()
            raise self._error(f"RtlAddGrowableFunctionTable failed with status {status:#010x}")
        return _Published(handle, entries, capacity, pdata, xdata, origin)

    def _origin_beside(self, old: _Published, size: int) -> int:
        """Where new `.xdata` can go without touching the old, which live frames still need."""
        if size <= old.origin or not len(old.xdata):
            origin = 0
        else:
            old_end = old.origin + len(old.xdata)
            upper_half = min(self._room // 2, self._room - size) & ~3
            origin = max(old_end, upper_half)
        self._check_fit(origin, size)
        return origin

    def _write_xdata(self, offset: int, xdata: NDArray[np.uint8]) -> None:
        # Checked again, because a JIT changes the protection of its pages as it goes.
        self._check_writable(offset, len(xdata))
        ctypes.memmove(self._room_start + offset, xdata.ctypes.data, len(xdata))

    def _checked_room(self, xdata_room: int) -> int:
        room, most = integer(xdata_room, "xdata_room"), _RVA_REACH - self._table.size
        if not 0 <= room <= most:
            raise self._error(
                f"xdata_room must be from 0 to {most}, the reach of a 32-bit RVA, not {room}"
            )
        return room

    def _check_fit(self, origin: int, size: int) -> None:
        if origin + size > self._room:
            beside = " beside the copy in use" if size <= self._room else ""
            raise self._error(
                f"its {size} bytes of .xdata do not fit{beside} in an xdata_room of {self._room}: "
                f"reserve more writable memory at {self._room_start:#x}, and pass its size"
            )

    def _check_writable(self, offset: int, size: int) -> None:
        start = self._room_start + offset
        address = self._system.first_unwritable(start, start + size)
        if address is not None:
            raise self._error(
                f"the room for .xdata is not committed, writable memory at {address:#x}"
            )

    def _error(self, cause: str) -> UnwindError:
        return UnwindError(cause, place=f"arena at {self._table.base:#x}")


def _extends(new: NDArray[Any], old: NDArray[Any]) -> bool:
    """Whether a snapshot of a table starts with an older one."""
    if len(new) < len(old):
        return False
    # Snapshots never change, so two at one address agree without being compared.
    return new.ctypes.data == old.ctypes.data or np.array_equal(new[: len(old)], old)


def _fill(entries: Buffer, pdata: NDArray[np.uint32], first: int, origin: int) -> None:
    """Copies the rows from `first` on, for `.xdata` that starts `origin` bytes into the room."""
    rows = pdata[first:].copy()
    rows[rows[:, 1] & PACKED_FLAG.limit == 0, 1] += origin
    ctypes.memmove(entries.address + _ENTRY_SIZE * first, rows.ctypes.data, rows.nbytes)
