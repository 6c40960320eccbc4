"""A stand-in for the functions of Windows that register a table.

It has the prototypes of winnt.h and the rules of Microsoft's reference pages. Arguments reach it
through real C calls, so a wrong width loses bits as it would on Windows.
"""

import ctypes
import itertools
import mmap
import struct
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from jitunwind import host
from jitunwind.host import _memory

DWORD, PVOID, ULONG_PTR, SIZE_T = c_uint32, c_void_p, c_size_t, c_size_t
MEM_COMMIT, MEM_RESERVE, MEM_FREE = 0x1000, 0x2000, 0x10000
PAGE_READWRITE = 0x04
PAGE = 0x1000
IS_64_BIT = ctypes.sizeof(PVOID) == 8
_MEMORY_BASIC_INFORMATION = struct.Struct("<QQI4xQIII4x" if IS_64_BIT else "<7I")


class Allocation:
    """What `malloc` gave. Only `free` ends it."""

    def __init__(self, size):
        self.memory, self.is_freed = ctypes.create_string_buffer(size), False
        self.address = ctypes.addressof(self.memory)


@dataclass
class Table:
    array: Allocation
    capacity: int
    begin: int
    end: int
    rows: np.ndarray  # as they were when Windows was told of them

    def read(self, count):
        assert not self.array.is_freed, "the entries were freed while registered"
        assert len(self.array.memory) >= 8 * self.capacity, "the array lacks its capacity"
        assert count <= self.capacity, "the count passes the maximum"
        rows = np.frombuffer(self.array.memory[: 8 * count], "<u4").reshape(-1, 2)
        starts = rows[:, 0].astype(np.int64)
        assert (np.diff(starts) > 0).all(), "the entries are not sorted"
        assert (starts < self.end - self.begin).all(), "an entry is outside the range"
        assert np.array_equal(rows[: len(self.rows)], self.rows), "a reported entry has changed"
        return rows


class _Export:
    """A function of a DLL, which ctypes calls with whatever prototype it has been given."""

    def __init__(self, body, result, *arguments):
        self.restype, self.argtypes = c_int, None
        self._body, self._documented = body, (result, *arguments)
        self._callback = CFUNCTYPE(result, *arguments)(self._enter)
        self._broken_rules = []

    def __call__(self, *arguments):
        declared = (self.restype, *self.argtypes)
        assert [*map(_width, declared)] == [*map(_width, self._documented)], "wrong prototype"
        result = ctypes.cast(self._callback, CFUNCTYPE(*declared))(*arguments)
        if self._broken_rules:
            raise self._broken_rules.pop()
        return result

    def _enter(self, *arguments):
        try:
            return self._body(*arguments)
        except Exception as error:  # ctypes would only print it
            self._broken_rules.append(error)
            return 0


def _width(kind):
    return kind and ctypes.sizeof(kind)


class Windows:
    """A process with one mapping of `size` bytes at `base`, and the tables registered in it."""

    def __init__(self, monkeypatch, size):
        self.memory = mmap.mmap(-1, size)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.pages = {}  # the state and protection of those that are not plainly writable
        self.tables = {}  # by handle
        self.calls = []  # "add", "grow" or "delete"
        self.status = 0  # what adding returns
        self.heap = {}  # the C runtime's allocations, by address
        self.after_call = lambda name, handle, table: None
        self._handles = itertools.count(0x7FFE_0000_0010 if IS_64_BIT else 0x8000_0010, 16)
        ntdll = SimpleNamespace(
            RtlAddGrowableFunctionTable=_Export(
                self._add, DWORD, PVOID, PVOID, DWORD, DWORD, ULONG_PTR, ULONG_PTR
            ),
            RtlGrowFunctionTable=_Export(self._grow, None, PVOID, DWORD),
            RtlDeleteGrowableFunctionTable=_Export(self._delete, None, PVOID),
        )
        kernel32 = SimpleNamespace(VirtualQuery=_Export(self._query, SIZE_T, PVOID, PVOID, SIZE_T))
        libraries = {"ntdll": ntdll, "kernel32": kernel32}
        monkeypatch.setattr(ctypes, "WinDLL", libraries.__getitem__, raising=False)
        monkeypatch.setattr(host, "system_for", lambda arch: "Windows")
        monkeypatch.setattr(host, "_open", [])
        monkeypatch.setattr(_memory, "_allocator", lambda: (self._malloc, self._free))

    def _malloc(self, size):
        allocation = Allocation(size)
        self.heap[allocation.address] = allocation
        return allocation.address

    def _free(self, address):
        self.heap.pop(address).is_freed = True

    def _add(self, out, address, count, capacity, begin, end):
        assert begin < end, "the range is empty"
        assert address % 4 == 0, "the entries are misaligned"
        if self.status:
            return self.status
        assert address in self.heap, "the entries are Python's, which frees them as it shuts down"
        table = Table(self.heap[address], capacity, begin, end, np.empty((0, 2), "<u4"))
        table.rows = table.read(count)
        handle = c_void_p.from_address(out).value = next(self._handles)
        self.tables[handle] = table
        self._note("add", handle, table)
        return 0

    def _grow(self, handle, count):
        table = self.tables[handle]
        assert count > len(table.rows), "the count must be greater than the last one"
        table.rows = table.read(count)
        self._note("grow", handle, table)

    def _delete(self, handle):
        table = self.tables.pop(handle)
        table.read(len(table.rows))
        self._note("delete", handle, table)

    def _note(self, name, handle, table):
        self.calls.append(name)
        self.after_call(name, handle, table)

    def _query(self, address, out, length):
        """Every page is a region of its own."""
        assert length >= _MEMORY_BASIC_INFORMATION.size, "the buffer is too short"
        if address >= 1 << 47:
            return 0
        page = address - address % PAGE
        state, protect = self.pages.get(page, (MEM_COMMIT, PAGE_READWRITE))
        if not self.base <= page < self.base + len(self.memory):
            state = MEM_FREE  # whose protection is undefined
        answer = _MEMORY_BASIC_INFORMATION.pack(page, self.base, 1, PAGE, state, protect, 0x20000)
        ctypes.memmove(out, answer, len(answer))
        return len(answer)
