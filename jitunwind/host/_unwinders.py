"""Finds the unwinders of this process, and speaks to each in its own convention.

libgcc and LLVM's libunwind both export `__register_frame`, but one takes a whole section and the
other one FDE. A Python process can use both at once: each extension module brings the one that it
was linked with, and glibc's `backtrace` always takes libgcc.
"""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from operator import itemgetter

from jitunwind._errors import UnwindError
from jitunwind.host._function import Function, Unwinder
from jitunwind.host._gnu_libunwind import gnu_libunwinds
from jitunwind.host._libgcc import libgcc
from jitunwind.host._memory import Buffer, address_of, function, process

_POINTER = ctypes.c_void_p
# Also the renamed copies that wheels bring, such as libgcc_s-a04fdf82.so.1.
_UNWINDER_PATH = re.compile(rb"/.*/lib(?:gcc_s|unwind)(?:-\w+)*\.so[.\d]*$", re.MULTILINE)
_DLPI_ADDS = 4  # the word of a `dl_phdr_info` that counts the libraries ever loaded

_known: dict[int | None, Unwinder] = {}  # by the address of its `__register_frame`


class LlvmLibunwind:
    """LLVM's unwinder, whose `__register_frame` takes one FDE."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._register = function(library, "__register_frame", None, _POINTER)
        self._deregister = function(library, "__deregister_frame", None, _POINTER)
        self._sections: dict[int, Buffer] = {}

    def replace(self, removed: Sequence[Function], added: Sequence[Function]) -> list[Function]:
        for each in removed:
            section = self._sections.pop(each.address)
            self._deregister(section.address + each.fde_offset)
            section.free()
        for each in added:
            section = self._sections[each.address] = Buffer(each.eh_frame)
            self._register(section.address + each.fde_offset)
        return []


def find_unwinders() -> list[Unwinder]:
    """One for each copy of an unwinder that the process has loaded."""
    if sys.platform == "darwin":
        return [_unwinder(process(), LlvmLibunwind)]
    return _search(_load_counter()())


@cache
def _load_counter() -> Callable[[], int]:
    """The callback runs under the loader's lock, so it keeps the GIL and runs no bytecode."""
    callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_size_t))
    iterate = ctypes.PYFUNCTYPE(ctypes.c_int, callback, _POINTER)(("dl_iterate_phdr", process()))
    return partial(iterate, callback(itemgetter(_DLPI_ADDS)), None)


@lru_cache(maxsize=1)
def _search(loads: int) -> list[Unwinder]:
    """It reads all mappings, of which a JIT has many, so it is repeated only after a load."""
    # An unwinder in the global scope serves every library, so there is no way around it.
    thrower = _file_of(process(), "_Unwind_RaiseException")
    if thrower and _convention(process()) is None:
        raise UnwindError(
            f"exceptions in this process are thrown by {thrower}, which has neither libgcc's "
            f"nor LLVM's __register_frame"
        )
    libraries = list(_libraries())
    unwinders = [_unwinder(each, kind) for each in libraries if (kind := _convention(each))]
    if not unwinders:
        raise UnwindError("this process has neither libgcc_s.so.1 nor LLVM's libunwind")
    unwinders += [gnu for each in libraries for gnu in gnu_libunwinds(each)]
    return list(dict.fromkeys(unwinders))


def _unwinder(library: ctypes.CDLL, convention: Callable[[ctypes.CDLL], Unwinder]) -> Unwinder:
    if (key := address_of(library, "__register_frame")) not in _known:
        _known[key] = convention(library)
    return _known[key]


def _libraries() -> Iterator[ctypes.CDLL]:
    yield process()
    with contextlib.suppress(OSError):
        yield ctypes.CDLL("libgcc_s.so.1")  # loaded now, since glibc would on its first need
    try:
        with open("/proc/self/maps", "rb") as maps:
            paths = set(_UNWINDER_PATH.findall(maps.read()))
    except OSError as error:
        raise UnwindError(f"cannot tell which unwinders this process has: {error}") from None
    for path in sorted(paths):
        with contextlib.suppress(OSError):  # it is mapped, but not as a library
            yield ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)


def _convention(library: ctypes.CDLL) -> Callable[[ctypes.CDLL], Unwinder] | None:
    """A look-up also searches dependencies, so all the symbols must come from one file."""
    home = _file_of(library, "_Unwind_RaiseException")
    if home is None or _file_of(library, "__register_frame") != home:
        return None
    if home in (_file_of(library, "__unw_add_dynamic_fde"), _file_of(library, "unw_step")):
        return LlvmLibunwind
    return libgcc if _file_of(library, "_Unwind_Find_FDE") == home else None


def _file_of(library: ctypes.CDLL, symbol: str) -> str | None:
    dladdr = function(process(), "dladdr", ctypes.c_int, _POINTER, _POINTER)
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the name of the file
    address = address_of(library, symbol)
    return os.fsdecode(info[0] or b"") if address and dladdr(address, info) else None
