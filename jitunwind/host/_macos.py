"""Tells macOS's unwinder that our arenas hold plain arm64 code.

It reads from an image's Mach header whether return addresses are signed. For an address in no
image, macOS 14 and later ask callbacks for that header, and the first that answers wins.

https://github.com/llvm/llvm-project/blob/main/libunwind/src/libunwind_ext.h
"""

import ctypes
import mmap
import struct
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_uint64, c_void_p
from functools import cache, partial

from jitunwind._errors import UnwindError
from jitunwind.host._memory import Buffer, address_of, function, process

_ADD_CALLBACK = "__unw_add_find_dynamic_unwind_sections"
# int callback(address, sections). It runs on any thread, even once Python has shut down.
_CODE = (
    0x580001C2,  #       ldr  x2, head
    0xF9400042,  # next: ldr  x2, [x2]
    0xB4000122,  #       cbz  x2, done
    0xA9409043,  #       ldp  x3, x4, [x2, #8]      the node's base and size
    0xCB030003,  #       sub  x3, x0, x3
    0xEB04007F,  #       cmp  x3, x4
    0x54FFFF62,  #       b.hs next
    0x10000122,  #       adr  x2, header
    0xA9007C22,  #       stp  x2, xzr, [x1]         dso_base
    0xA9017C3F,  #       stp  xzr, xzr, [x1, #16]   no sections, so the registered FDEs are used
    0xF900103F,  #       str  xzr, [x1, #32]
    0xF100005F,  # done: cmp  x2, #0
    0x1A9F07E0,  #       cset w0, ne
    0xD65F03C0,  #       ret
)
# MH_MAGIC_64, CPU_TYPE_ARM64, CPU_SUBTYPE_ARM64_ALL and MH_DYLIB, with no load commands.
_HEADER = struct.pack("<4I16x", 0xFEEDFACF, 0x0100000C, 0, 6)
_NODE, _BASE_IN_NODE = struct.Struct("<3Q"), 8  # the next node, a base and a size
_NOWHERE = 1 << 63


def claim(base: int, size: int) -> Callable[[], None]:
    """Makes the callback answer for an arena, until the result is called."""
    arenas = _arenas()
    return arenas.add(base, size) if arenas else lambda: None


class _Arenas:
    """The list that the callback reads without a lock.

    So every change is one store: a node is never unlinked or freed, and keeps its size.
    """

    def __init__(self, head: Buffer) -> None:
        self._first = c_uint64.from_address(head.address)
        self._vacant: dict[int, list[c_uint64]] = defaultdict(list)  # base fields, by size

    def add(self, base: int, size: int) -> Callable[[], None]:
        if self._vacant[size]:
            field = self._vacant[size].pop()
            field.value = base
        else:
            # Filling it drops and retakes the GIL, which orders that before the store below.
            node = Buffer(_NODE.pack(self._first.value, base, size))
            field = c_uint64.from_address(node.address + _BASE_IN_NODE)
            self._first.value = node.address
        return partial(self._remove, field, size)

    def _remove(self, field: c_uint64, size: int) -> None:
        field.value = _NOWHERE
        self._vacant[size].append(field)


@cache
def _arenas() -> _Arenas | None:
    """One callback serves all tables, since a process can have only eight."""
    library = process()
    if address_of(library, _ADD_CALLBACK) is None:
        return None
    head = Buffer(bytes(8))
    try:
        _install(library, struct.pack(f"<{len(_CODE)}IQ", *_CODE, head.address) + _HEADER)
    except UnwindError:
        head.free()
        raise
    return _Arenas(head)


def _install(library: ctypes.CDLL, image: bytes) -> None:
    """Not with MAP_JIT, whose switch between writing and running is the calling JIT's to set."""
    map_pages = function(library, "mmap", c_ssize_t, c_void_p, c_size_t, *[c_int] * 3, c_int64)
    protect = function(library, "mprotect", c_int, c_void_p, c_size_t, c_int)
    size, private = len(image), mmap.MAP_PRIVATE | mmap.MAP_ANON
    page = map_pages(None, size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
    if page == -1:
        raise UnwindError("cannot map a page for the unwinder's callback")
    ctypes.memmove(page, image, size)
    function(library, "sys_icache_invalidate", None, c_void_p, c_size_t)(page, size)
    if protect(page, size, mmap.PROT_READ | mmap.PROT_EXEC):
        cause = "cannot make the unwinder's callback executable"
        hint = "a hardened program needs com.apple.security.cs.allow-unsigned-executable-memory"
    elif status := function(library, _ADD_CALLBACK, c_int, c_void_p)(page):
        cause = f"{_ADD_CALLBACK} failed with {status}"
        hint = "other JITs may have taken all of its eight places"
    else:
        return
    function(library, "munmap", c_int, c_void_p, c_size_t)(page, size)
    raise UnwindError(f"{cause}; {hint}")
