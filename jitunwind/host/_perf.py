"""The text file in which Linux perf and samply look for the names of JIT code.

https://github.com/torvalds/linux/blob/master/tools/perf/Documentation/jit-interface.txt
"""

import os

from jitunwind._errors import UnwindError
from jitunwind.host._function import Function

_PATH = "/tmp/perf-{pid}.map"  # perf looks nowhere else


def append(functions: list[Function]) -> None:
    """Adds a line for each function. Other JITs of the process may add theirs."""
    path = _PATH.format(pid=os.getpid())
    # perf skips a line whose name is shorter than three bytes.
    lines = "".join(f"{each.address:x} {each.size:x} {each.name:3}\n" for each in functions)
    try:
        with open(path, "ab", opener=open_privately) as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise UnwindError("the perf map belongs to another user", place=path)
            file.write(lines.encode())
    except OSError as error:
        raise UnwindError(f"cannot write the perf map: {error.strerror}", place=path) from None


def open_privately(path: str, flags: int) -> int:
    """Anyone can predict the name and put a link or a pipe there, and addresses are secrets."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
