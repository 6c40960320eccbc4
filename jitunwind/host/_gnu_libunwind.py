"""GNU libunwind, with which profilers inside the process take backtraces.

https://github.com/libunwind/libunwind/blob/master/include/libunwind-dynamic.h
"""

import ctypes
import platform
from collections import deque
from collections.abc import Iterator, Sequence

from jitunwind.host._function import Function, Unwinder
from jitunwind.host._memory import Buffer, address_of, function

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_size_t
_FORMAT_DYNAMIC, _FORMAT_IP_OFFSET = 0, 4
_TABLE_WORDS = 8 // ctypes.sizeof(_WORD)
_HANDLER = 3  # the word of a `unw_proc_info_t`

_known: dict[int, Unwinder] = {}  # by the address of its address space


class _Info(ctypes.Structure):
    """A `unw_dyn_info_t`. Version 1.6 put one more word before the union."""

    _fields_ = (
        ("links", _POINTER * 2),
        ("start", _WORD),
        ("end", _WORD),
        ("gp", _WORD),
        ("format", ctypes.c_int32),
        ("padding", ctypes.c_int32),
        ("words", _WORD * 5),
    )


def gnu_libunwinds(library: ctypes.CDLL) -> Iterator[Unwinder]:
    """Its builds for this process alone and for any process differ in the prefix of their names."""
    for prefix in f"_UL{platform.machine()}_", f"_U{platform.machine()}_":
        space = address_of(library, f"{prefix}local_addr_space")
        if space and address_of(library, "_U_dyn_register"):
            if space not in _known:
                _known[space] = GnuLibunwind(library, prefix)
            yield _known[space]


class GnuLibunwind:
    """A record in its list for each function, with a table of one FDE.

    A look-up takes no lock, and would stop at a record that is unlinked under it. So a removed
    function's record stays in the list with an empty range, until another function takes it.
    """

    def __init__(self, library: ctypes.CDLL, prefix: str) -> None:
        self._register = function(library, "_U_dyn_register", None, _POINTER)
        flush_cache = f"_U{platform.machine()}_flush_cache"
        self._flush_cache = function(library, flush_cache, None, _POINTER, _WORD, _WORD)
        self._space = _POINTER.in_dll(library, f"{prefix}local_addr_space").value
        self._live: dict[int, tuple[_Info, Buffer]] = {}
        self._spare: deque[_Info] = deque()
        self._table = Buffer(bytes(8))  # the code is at `start`, and the FDE at the segment's base
        self._segment_base = self._find_second_word(library, prefix)

    def replace(self, removed: Sequence[Function], added: Sequence[Function]) -> list[Function]:
        for each in removed:
            info, section = self._live.pop(each.address)
            info.end = 0
            self._spare.append(info)
            section.free()
        for each in added:
            info = self._spare.popleft() if self._spare else self._new_info()
            section, at = Buffer(each.eh_frame), self._segment_base
            fde = section.address + each.fde_offset
            info.words[at : at + 3] = fde, _TABLE_WORDS, self._table.address
            info.format, info.start, info.end = _FORMAT_IP_OFFSET, each.address, each.end
            self._live[each.address] = info, section
        if removed:
            self._flush_cache(self._space, removed[0].address, removed[-1].end)
        return []

    def _new_info(self) -> _Info:
        record = Buffer(bytes(_Info()))
        self._register(record.address)
        return _Info.from_address(record.address)

    def _find_second_word(self, library: ctypes.CDLL, prefix: str) -> int:
        """Of the union. It reports that as the handler in the one format that has no table."""
        look_up = function(
            library,
            f"{prefix}get_proc_info_by_ip",
            ctypes.c_int,
            _POINTER,
            _WORD,
            _POINTER,
            _POINTER,
        )
        info, found, at = self._new_info(), (_WORD * 32)(), self._table.address
        info.words[:3] = 0, 1, 2
        info.format, info.start, info.end = _FORMAT_DYNAMIC, at, at + 1
        look_up(self._space, at, found, None)
        info.end = 0
        return int(found[_HANDLER])
