"""Hands a table to the running process, so that its exceptions and tools cross JIT frames."""

import gc
import os
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from jitunwind._errors import UnwindError
from jitunwind._lock import process_lock
from jitunwind._table.table import FunctionTable
from jitunwind.host._process import system_for

__all__ = ["Registration", "register"]


class _Backend(Protocol):
    """What one operating system needs. Making one registers the table as it is."""

    def update(self) -> None:
        """Catches up with the table, or raises and keeps what was registered."""

    def close(self) -> None:
        """Withdraws everything, and only then frees it. Is called once."""


# The process points into these, so they stay alive even if their users drop them.
_open: list["Registration"] = []  # in address order
_lock = process_lock()


class Registration:
    """A table that the process knows of, until `close`. `register` makes one."""

    def __init__(self, table: FunctionTable, backend: _Backend) -> None:
        self._table, self._backend, self._is_open = table, backend, True

    def __enter__(self) -> "Registration":
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Registration of {self._table!r}, {'open' if self._is_open else 'closed'}>"

    def update(self) -> None:
        """Tells the process of the functions that were added and removed since the last time."""
        with _undisturbed():
            self._require_open()
            self._backend.update()

    def close(self) -> None:
        """Withdraws the table and frees the buffers. Does nothing the second time."""
        with _undisturbed():
            if self._is_open:
                self._is_open = False  # first, since an owner that is freed may close it again
                del _open[bisect_left(_open, self._table.base, key=_base)]
                self._backend.close()

    def _require_open(self) -> None:
        if not self._is_open:
            raise UnwindError("its registration is closed", place=_place(self._table))


def register(
    table: FunctionTable,
    *,
    xdata_room: int | None = None,
    personality: int | None = None,
    lsda: Mapping[int, int] | None = None,
    gdb: bool = False,
    perf_map: bool = False,
    jitdump: str | os.PathLike[str] | None = None,
) -> Registration:
    """Registers a table with the unwinder of this process.

    Windows needs `xdata_room`, the bytes that are reserved and writable behind the arena.
    On Linux and macOS, `personality` is the address of the functions' personality routine, and
    `lsda` maps a function's address to that of its data, and is read as the function is registered.
    On Linux, `gdb` also tells debuggers. There and on macOS, profilers get the functions' names
    from `perf_map`, and also their code, frames and lines from a file in the folder `jitdump`.
    """
    if not isinstance(table, FunctionTable):
        raise UnwindError(f"register needs a FunctionTable, not {type(table).__name__}")
    system = system_for(table.arch)
    if system != "Linux" and gdb:
        raise UnwindError(f"gdb is for Linux, and this is {system}")
    if system == "Windows" and (perf_map or jitdump is not None):
        raise UnwindError("perf_map and jitdump are for Linux and macOS, and this is Windows")
    if system == "Windows" and (personality is not None or lsda is not None):
        raise UnwindError("Windows takes no personality or lsda: give the blocks a handler")

    with _undisturbed():
        _check_unclaimed(table)
        backend: _Backend
        if system == "Windows":
            from jitunwind.host._windows import GrowableTable

            backend = GrowableTable(table, xdata_room=xdata_room)
        else:
            from jitunwind.host._posix import FrameTable

            backend = FrameTable(
                table,
                personality=personality,
                lsda=lsda,
                gdb=gdb,
                perf_map=perf_map,
                jitdump=jitdump,
            )
        registration = Registration(table, backend)
        insort(_open, registration, key=_base)
        return registration


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps out other threads, and finalizers, which would pass this thread's own lock."""
    with _lock:
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_collecting:
                gc.enable()


def _check_unclaimed(table: FunctionTable) -> None:
    """No unwinder defines which of two descriptions of one address wins."""
    above = bisect_left(_open, table.base + table.size, key=_base)
    if above and (other := _open[above - 1]._table).base + other.size > table.base:
        cause = f"it overlaps the {_place(other)}, which is still registered"
        raise UnwindError(cause, place=_place(table))


def _base(registration: Registration) -> int:
    return registration._table.base


def _place(table: FunctionTable) -> str:
    return f"arena at {table.base:#x}"
