"""Runs in an ARM64 Python, and prints as JSON what each probe library made of generated frames.

The chains of calls run in a child process, so that a crash names its chain.
"""

import ctypes
import json
import mmap
import os
import pickle
import resource
import sys
from pathlib import Path

import jitunwind as ju
from examples.native import Runtime
from jitunwind import host
from tests.native.probe import Probe


class Arena:
    """Executable code, and a table of `parts`: each an offset, a length and rules by offset."""

    def __init__(self, code, parts):
        self.memory = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
        self.memory.write(code)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        Runtime().make_executable(self.base, len(code))
        self.table = ju.FunctionTable("arm64", self.base, len(code))
        for offset, length, rows in parts:
            self.table.add(self.base + offset, ju.Rules("arm64", length, rows))

    def place(self, pc):
        """The offset of a return address in here, or the name of the native function."""
        return pc - self.base if 0 < pc - self.base <= len(self.memory) else Runtime().name(pc)


def cross(probe, arena, links, throws):
    scripts = []

    def chain(last):
        for entries, path, frees in links:
            scripts.append((ctypes.c_int64 * (len(frees) + 1))(*frees, -1))
            yield from (arena.base + entry for entry in entries)
            yield from (path, probe.address("play"), ctypes.addressof(scripts[-1]))
        yield probe.address(last)

    pcs = probe.escape([*chain("take_backtrace_and_escape")])
    seen = {"backtrace": [arena.place(pc) for pc in pcs if pc]}
    if throws:
        threw, damaged, _ = probe.enter([*chain("throw_exception")])
        seen["throw"] = {"caught": bool(threw), "damaged": damaged}
    return seen


def cross_all(probe, arena, chains):
    """What was seen of each, or None where the child died. A new one then goes on."""
    results = []
    while len(results) < len(chains):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            for chain in chains[len(results) :]:
                os.write(writer, json.dumps(cross(probe, arena, *chain)).encode() + b"\n")
            os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            results += map(json.loads, pipe)
        if os.waitpid(child, 0)[1]:
            results.append(None)
    return results


def main(job, *paths):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    code, parts, chains = pickle.loads(Path(job).read_bytes())
    arena, seen = Arena(code, parts), {}
    probes = {Path(path).stem: Probe(path) for path in paths}
    with host.register(arena.table):
        for name, probe in probes.items():
            results = dict(zip(chains, cross_all(probe, arena, [*chains.values()]), strict=True))
            seen[name] = {"unwinder": probe.unwinder(), "chains": results}
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
