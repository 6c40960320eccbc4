"""A small JIT for perf to sample: `perf_guest.py FOLDER|map GAP`. It prints its process's number.

perf cannot sample what qemu runs. So x86-64 instructions stand in, in groups of 4 bytes, and the
DWARF numbers of sp and x30 become those of rsp and the return address. All else is the product's.
"""

import ctypes
import mmap
import os
import struct
import sys

import jitunwind as ju
from jitunwind import host
from jitunwind._isa import architecture
from jitunwind.debug import Location, SourceMap
from jitunwind.host import _process

NOP3 = bytes.fromhex("0f1f00")
SPIN = 30_000_000  # turns of a loop: several samples long, so that none is missed
# A function's line in scene.toy, how long it spins, and what it calls. Callees come first.
PROGRAM = {
    "f": (10, 3, []),
    "shade": (20, 2, ["f"]),
    "intersect": (30, 5, []),
    "trace": (40, 1, ["intersect", "shade"]),
    "render": (50, 1, ["trace", "f"]),
}


def compile_function(address, line, spins, callees):
    """It has no frame pointer. It spins on the line after its first, and calls on later ones."""
    size = 8 + 16 * spins
    code = bytes.fromhex("4883ec") + bytes([size])  # sub rsp, size
    lines = {0: line, len(code): line + 1}
    code += NOP3 + struct.pack("<BI", 0xB9, spins * SPIN)  # mov ecx, count
    code += bytes.fromhex("ffc9 75fc")  # 1: dec ecx; jnz 1b
    for number, callee in enumerate(callees, line + 2):
        lines[len(code)] = number
        code += NOP3 + struct.pack("<Bi", 0xE8, callee - (address + len(code) + 8))  # call
    code += bytes.fromhex("4883c4") + bytes([size])  # add rsp, size
    depths = {0: 8, 4: 8 + size, len(code): 8}
    code += NOP3 + b"\xc3"  # ret
    rules = {at: ju.Rule(("sp", depth), {"x30": -8}) for at, depth in depths.items()}
    source = SourceMap([(at, Location("scene.toy", number)) for at, number in lines.items()])
    return code, ju.Rules("arm64", len(code), rules), source


def main(folder, gap):
    _process._own_architecture = lambda: "arm64"
    architecture("arm64").dwarf_columns.update(sp=7, x30=16)
    arena = mmap.mmap(
        -1, 0x10000, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    )
    base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
    table, addresses = ju.FunctionTable("arm64", base, len(arena)), {}
    options = {"perf_map": True} if folder == "map" else {"jitdump": folder}
    with host.register(table, **options) as registration:
        for name, (line, spins, callees) in PROGRAM.items():
            address = addresses[name] = base + arena.tell()
            code, rules, source = compile_function(
                address, line, spins, map(addresses.get, callees)
            )
            arena.write(code + bytes(int(gap)))
            table.add(address, rules, owner=source, name=name)
            registration.update()
        ctypes.CFUNCTYPE(None)(addresses["render"])()
    print(os.getpid())


if __name__ == "__main__":
    main(*sys.argv[1:])
