"""Hands a table to the running process, so that exceptions, backtraces and tools cross JIT frames.

It has never run on real Windows, on macOS or on ARM hardware.

Debuggers and profilers name a function by the first of these that it has, with unprintable
characters escaped:

1. The `name` that was given to `FunctionTable.add`.
2. If the `owner` is a `SourceMap`, the outermost `scope` of its first location, if that is text.
3. For another owner, `str(owner)`, unless that has Python's default form `<... at 0x...>`.
4. `jit_ADDRESS`.

Without a `name`, a part that was added with an `offset`, such as a cold one, gains `.part.OFFSET`.

A function has lines if its owner is a `SourceMap`. A location without a file or a line marks code
without a source, and a debugger looks for a relative file in its working directory. Inlined code
shows its innermost line, and has no frame of its own. Variables are not described.
"""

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
    """A table that the process knows of. `register` makes one, and leaving `with` closes it.

    Without `close` it lasts until the process ends, even while Python shuts down. Keep the code
    mapped for as long, and on Windows the room for `.xdata` too.

    - Other threads may unwind at any time, but must not change the table during `register` or
      `update`.
    - A fork waits for a call that is under way. The child inherits the registrations and can change
      them, unless another thread held the unwinder's own lock just then. On libgcc 12, that child
      hangs.
    - A finalizer may update or close, since the garbage collector is paused during these calls. A
      signal handler must not. A `KeyboardInterrupt` within one can leave it half done, so let that
      end the process.
    """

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
        """Tells the process of the functions that were added and removed since the last call.

        Update after adding a function and before it runs. Remove one only when it is on no stack,
        and update before its memory is reused. The functions that stay can be unwound throughout.

        On Linux and macOS, only the functions that changed are visited. On Windows the same holds
        for functions that are added above all others. Any other change replaces the whole table, so
        gather those into one update. From then on, no single exception dispatch or stack walk may
        overlap two updates, since it points into memory that the second may reuse.

        Raises:
            UnwindError: The registration is closed, or a new function is refused as by `register`.
                Do not run the new functions then. What was registered still is, and the call can be
                repeated. Only if libgcc cannot find a function that it was given do the other
                changes take effect, and the error names that function.
        """
        with _undisturbed():
            self._require_open()
            self._backend.update()

    def close(self) -> None:
        """Withdraws the table and frees its buffers. Does nothing the second time.

        None of its functions may be on a stack.
        """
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
    """Registers a table with the unwinders of this process.

    Windows takes it as a growable function table, with python.org's builds and MSYS2's alike. A
    handler's RVA counts from the arena, so reach one that lies elsewhere through a jump inside it.
    ARM64 Linux and macOS take a `dwarf.eh_frame` for each function. On Linux, it loads
    `libgcc_s.so.1` if the system has it. An unwinder that is loaded after this call is not told.

    A profiler's file stays after the process ends, and only its owner can read it. One that is
    deleted is begun again, with the functions registered from then on. A forked child gets its own.

    It fails in these cases:

    - The table is for another architecture than the interpreter's, or its arena overlaps
      a registered one.
    - An option other than `xdata_room` is for another system.
    - The system is 32-bit Linux, whose unwinder reads only the `.ARM.exidx` of loaded
      files.
    - On Linux, the global scope throws with an unwinder other than libgcc and LLVM's
      libunwind, or the process has neither.
    - On macOS, the unwinder's callback cannot be installed.
    - `gdb` needs a library to be loaded from memory, and the system forbids that.
    - The system's format cannot say a frame. See `FunctionTable.pdata` and `eh_frame`.
    - The room is too small or not writable, or Windows reports a failure.
    - A profiler's file cannot be written, or is a symbolic link or another user's.
    - A line or column for a debugger or profiler is no integer from 0 to 2**31 - 1.

    Args:
        table: Its functions are registered now, and later changes by `Registration.update`.
        xdata_room: For Windows, and ignored elsewhere. How many bytes of committed, writable memory
            lie at `table.base + table.size`, to which the `.xdata` is copied. They need not be
            executable. Pass the largest `len(table.xdata)`, or twice that if functions are ever
            removed, since compacted `.xdata` is written beside the copy in use. A table whose
            blocks are all packed needs none.
        personality: For Linux and macOS. The address of all the functions' personality routine.
        lsda: For Linux and macOS. Maps a function's start to the address of its data for the
            personality. It is read as each function is registered, so it may grow with the table.
            A key inside that function is refused, unless an earlier function started there.
        gdb: For Linux. Also tells gdb and lldb the functions' names, frames and lines.
        perf_map: For Linux and macOS. Also writes their names to `/tmp/perf-PID.map`.
        jitdump: For Linux and macOS. An existing folder, in which `jit-PID.dump` gets their names,
            code, frames and lines. The code is copied as it is registered, so write it first.
            Tables may share a folder.

    Returns:
        The registration, which stays in force even if it is dropped.

    Raises:
        UnwindError: In the cases listed above.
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
