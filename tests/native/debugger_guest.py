"""Runs `outer`, which calls `inner`. Both have source lines.

Each argument is a library to load first: its path, a colon, and `local` or `global`.
"""

import ctypes
import mmap
import sys

import jitunwind as ju
from examples.native import ARENA_SIZE, BLR_X2, Runtime, compile_function
from jitunwind import host
from jitunwind.debug import Location, SourceMap

NOP, SKIP_ONE = bytes.fromhex("1f2003d5"), bytes.fromhex("02000014")
OUTER = compile_function(BLR_X2 + NOP, frame_pointer=True)  # the call is at 8
INNER = compile_function(SKIP_ONE + NOP * 5, save=["x21"], locals_size=64)  # the branch is at 12

CALL = Location("main.toy", 7, scope="inner")
OUTER_ROWS = [(0, Location("main.toy", 1, scope="outer")), (12, Location("main.toy", 2))]
# Its start has no source, as in a runtime that has rows only for calls, and line 5 never runs.
INNER_ROWS = [
    (16, Location("main.toy", 5, scope="inner")),
    (20, Location("géo métrie.toy", 3, 5, scope="area", inlined_at=CALL)),
    (24, None),
    (28, Location("main.toy", 8, scope="inner")),
]


def main():
    for argument in sys.argv[1:]:
        path, _, scope = argument.rpartition(":")
        ctypes.CDLL(path, {"local": ctypes.RTLD_LOCAL, "global": ctypes.RTLD_GLOBAL}[scope])
    arena = mmap.mmap(-1, ARENA_SIZE, flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
    table = ju.FunctionTable("arm64", base, ARENA_SIZE)
    for offset, (code, blocks), rows in (0, OUTER, OUTER_ROWS), (0x100, INNER, INNER_ROWS):
        arena[offset : offset + len(code)] = code
        table.add(base + offset, blocks, owner=SourceMap(rows))
    Runtime().make_executable(base, ARENA_SIZE)
    with host.register(table, gdb=True):
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(base)(None, None, base + 0x100)
    print("returned")


if __name__ == "__main__":
    main()
