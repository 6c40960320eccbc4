"""Maps two functions, registers them, calls them, and prints a native backtrace that crosses them.

It needs ARM64 Linux or macOS. `--gdb` also names the functions in a debugger.
"""

import argparse
import ctypes
import mmap
import sys

import jitunwind as ju
from jitunwind import host

BLR_X2 = bytes.fromhex("40003fd6")
BLR_X3 = bytes.fromhex("60003fd6")
ARENA_SIZE = 0x10000

Pointer = ctypes.c_void_p
Visitor = ctypes.CFUNCTYPE(ctypes.c_int, Pointer, Pointer)


def compile_function(body, **needs):
    """The machine code and the blocks of a function."""
    code, frame = ju.CodeBuffer(), ju.build_frame("arm64", **needs)
    info = ju.UnwindInfo("arm64", code)
    frame.write_prolog(code, info)
    code.write(body)
    frame.write_epilog(code, info)
    info.close()
    return bytes(code), info.allocate()


class Runtime:
    """The functions of the C library and the unwinder that this example needs."""

    def __init__(self):
        self.libc = ctypes.CDLL(None, use_errno=True)
        self.unwinder = self.libc if sys.platform == "darwin" else ctypes.CDLL("libgcc_s.so.1")
        self.unwinder._Unwind_GetIP.restype = Pointer

    def make_executable(self, address, size):
        start, length = Pointer(address), ctypes.c_size_t(size)
        if self.libc.mprotect(start, length, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "cannot make the arena executable")
        if sys.platform == "darwin":
            self.libc.sys_icache_invalidate(start, length)
        else:
            self.unwinder["__clear_cache"](start, Pointer(address + size))

    def backtrace_through(self, outer, inner):
        """Calls `outer`, which calls `inner`, which calls `_Unwind_Backtrace`."""
        pcs = []

        @Visitor
        def visit(context, _):
            pcs.append(self.unwinder._Unwind_GetIP(Pointer(context)))
            return 0

        call = ctypes.CFUNCTYPE(None, Visitor, Pointer, Pointer, Pointer)(outer)
        call(visit, None, inner, self.unwinder._Unwind_Backtrace)
        return [pc for pc in pcs if pc]

    def name(self, pc):
        info = (ctypes.c_char_p * 4)()  # a Dl_info: a file, its base, a symbol and its address
        if not self.libc.dladdr(Pointer(pc), info):
            return "?"
        return (info[2] or info[0].rpartition(b"/")[2]).decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gdb", action="store_true")
    options = parser.parse_args()
    if sys.platform == "win32":
        sys.exit("This example is for Linux and macOS. For Windows, see docs/registering.md.")

    arena = mmap.mmap(-1, ARENA_SIZE, flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
    table = ju.FunctionTable("arm64", base, ARENA_SIZE)
    try:
        registration = host.register(table, gdb=options.gdb)
    except ju.UnwindError as error:
        sys.exit(f"This example cannot run here: {error}")

    def install(name, body, **needs):
        machine_code, blocks = compile_function(body, **needs)
        address = base + arena.tell()
        arena.write(machine_code)
        table.add(address, blocks, owner=name)
        return address

    with registration:
        outer = install("outer", BLR_X2, save=["x19", "x20"], frame_pointer=True)
        inner = install("inner", BLR_X3, save=["x21", "d8"], locals_size=64)
        registration.update()
        runtime = Runtime()
        runtime.make_executable(base, ARENA_SIZE)
        for number, pc in enumerate(runtime.backtrace_through(outer, inner)):
            entry = table.lookup(pc)
            name = f"{entry.owner}+{pc - entry.address:#x} (JIT)" if entry else runtime.name(pc)
            print(f"#{number:<2} {name}")


if __name__ == "__main__":
    main()
