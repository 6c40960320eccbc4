"""Runs in an ARM64 Python, and prints as JSON what each probe library made of JIT frames.

Importing numpy under qemu takes seconds, so one process runs every case.
"""

import ctypes
import gc
import json
import mmap
import os
import resource
import signal
import struct
import sys
from pathlib import Path

import jitunwind as ju
from examples.native import ARENA_SIZE, Runtime
from jitunwind import host
from tests.native.probe import REGISTERS, Probe

CALL_NEXT = struct.pack("<2I", 0xF8408410, 0xD63F0200)  # ldr x16, [x0], #8; blr x16
ALLOCA = struct.pack("<I", 0xD10103FF)  # sub sp, sp, #64
NOP = struct.pack("<I", 0xD503201F)


def zero(registers):
    opcodes = {"x": 0xD2800000, "d": 0x9E6703E0}  # movz xN, #0 and fmov dN, xzr
    return b"".join(struct.pack("<I", opcodes[name[0]] | int(name[1:])) for name in registers)


class Jit:
    """An arena of functions that zero the registers they saved, and call the next of a chain."""

    def __init__(self):
        self.arena = mmap.mmap(-1, ARENA_SIZE, flags=mmap.MAP_PRIVATE)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.arena))
        self.functions = {}
        self.compile("all", save=REGISTERS, frame_pointer=True)
        self.compile("frameless", save=REGISTERS, locals_size=4000)
        self.compile("alloca", ALLOCA, save=["x20", "x23", "d9"], alloca=True)
        self.compile("signed", save=["x19", "d15"], frame_pointer=True, pac=True)
        self.compile("split", NOP * 100, save=REGISTERS, max_size=128)
        self.compile("cold", save=REGISTERS, cold=True)
        self.compile("careless", zero(REGISTERS))
        Runtime().make_executable(self.base, ARENA_SIZE)

    def compile(self, name, body=b"", *, save=(), cold=False, max_size=None, **needs):
        code, frame = ju.CodeBuffer(), ju.build_frame("arm64", save=save, **needs)
        info = ju.UnwindInfo("arm64", code)
        frame.write_prolog(code, info)
        code.write(body + zero(save))
        cut, hot_size = code.location(), len(bytes(code))
        code.write(CALL_NEXT)
        frame.write_epilog(code, info)
        info.close()
        parts = {0: info, hot_size: info.hot_cold_split_codes(cut)} if cold else {0: info}
        if max_size:
            info.split(max_size=max_size)
        address = self.base + self.arena.tell()
        self.arena.write(bytes(code))
        self.functions[name] = address, {at: part.allocate() for at, part in parts.items()}

    def table(self, names):
        table = ju.FunctionTable("arm64", self.base, ARENA_SIZE)
        for name in names:
            self.add(table, name)
        return table

    def add(self, table, name):
        address, parts = self.functions[name]
        for offset, blocks in parts.items():
            table.add(address + offset, blocks, owner=name, offset=offset)


class JitProbe(Probe):
    def __init__(self, path, jit):
        super().__init__(path)
        self.jit, self.names = jit, jit.table(jit.functions)

    def run(self, names, last):
        return self.enter([self.jit.functions[name][0] for name in names] + [self.address(last)])

    def backtrace(self, names):
        entries = [(pc, self.names.lookup(pc)) for pc in self.run(names, "take_backtrace")[2] if pc]
        return [entry.owner if entry else Runtime().name(pc) for pc, entry in entries]

    def throw(self, names):
        threw, damaged, _ = self.run(names, "throw_exception")
        return {"caught": bool(threw), "damaged": damaged}

    def throw_aborts(self, names):
        if not (child := os.fork()):
            self.throw(names)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGABRT


def observe(probe, jit):
    sound = [name for name in jit.functions if name != "careless"]
    table = jit.table(jit.functions)
    seen = {"unwinder": probe.unwinder()}
    seen["backtrace before"] = probe.backtrace(sound)
    seen["aborts before"] = probe.throw_aborts(sound)

    with host.register(table) as registration:
        seen["backtrace"] = probe.backtrace(sound)
        seen["throws"] = {name: probe.throw([name]) for name in sound}
        seen["throws"]["nested"] = probe.throw(sound)
        seen["careless throw"] = probe.throw(["careless"])
        table.remove(jit.functions["alloca"][0])
        registration.update()
        seen["backtrace without alloca"] = probe.backtrace(sound)
        jit.add(table, "alloca")
        registration.update()
        seen["backtrace with alloca again"] = probe.backtrace(sound)
    seen["backtrace after"] = probe.backtrace(sound)
    seen["aborts after"] = probe.throw_aborts(sound)

    # LLVM's libunwind peeks at an LSDA, and expects the first byte that C++ compilers write.
    data = {name: ctypes.create_string_buffer(b"\xff" + name.encode()) for name in ("all", "split")}
    lsda = {jit.functions[name][0]: ctypes.addressof(data[name]) for name in data}
    with host.register(table, personality=probe.address("note_lsda"), lsda=lsda):
        noted = probe.run(["all", "signed", "split"], "throw_exception")[2]
    seen["lsdas"] = [ctypes.string_at(at + 1).decode() if at else None for at in noted]
    return seen


def main(paths):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jit = Jit()
    probes = {Path(path).stem: JitProbe(path, jit) for path in paths}
    seen = {name: observe(probe, jit) for name, probe in probes.items()}
    host.register(jit.table(["all"]))
    gc.collect()
    for name, probe in probes.items():
        seen[name]["throw when dropped"] = probe.throw(["all"])
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1:])
