"""Native memory and functions of this process."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any


def function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A typed pointer of our own, so that nobody else's `argtypes` change or are changed."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def address_of(library: ctypes.CDLL, name: str) -> int | None:
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value
    except AttributeError:
        return None


@cache
def process() -> ctypes.CDLL:
    """The global scope: the program, and the libraries whose symbols every other one sees."""
    return ctypes.CDLL(None)


@cache
def _allocator() -> tuple[Callable[[int], int | None], Callable[[int], None]]:
    runtime = ctypes.CDLL("ucrtbase") if sys.platform == "win32" else process()
    return (
        function(runtime, "malloc", ctypes.c_void_p, ctypes.c_size_t),
        function(runtime, "free", None, ctypes.c_void_p),
    )


class Buffer:
    """A copy of some bytes that only `free` frees.

    Python would free its own memory as it shuts down, when other threads can still be unwinding.
    """

    __slots__ = ("address",)

    def __init__(self, data: bytes) -> None:
        malloc, _ = _allocator()
        if not (address := malloc(len(data))):
            raise MemoryError(f"cannot allocate {len(data)} bytes of unwind info")
        ctypes.memmove(address, data, len(data))
        self.address: int = address

    def free(self) -> None:
        _, free = _allocator()
        free(self.address)
