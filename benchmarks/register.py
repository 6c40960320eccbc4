"""What 40,000 registered functions cost the rest of the process, and how registering scales.

None of the code runs, and an unwinder keeps an ARM64 FDE like any other, so this measures on any
64-bit Linux. Each figure is the least CPU time of several runs. `LD_LIBRARY_PATH` picks another
libgcc. Growth is from a tenth as many functions or arenas, so 10 is linear.
"""

import argparse
import ctypes
import mmap
import random
import time
from collections import defaultdict

import jitunwind as ju
from examples.native import BLR_X2, compile_function
from jitunwind import host
from jitunwind.host import _posix, _process, _unwinders

STRIDE = 256
_, BLOCKS = compile_function(BLR_X2, save=["x19", "x20"], frame_pointer=True)


def arena_of(size):
    """Real memory, which lies above the program and among its libraries as a JIT's does."""
    memory = mmap.mmap(-1, size)
    return memory, ju.FunctionTable(
        "arm64", ctypes.addressof(ctypes.c_char.from_buffer(memory)), size
    )


def one_by_one(registration, change, addresses, *arguments):
    for address in addresses:
        change(address, *arguments)
        registration.update()


def function_phases(count):
    """Yields the name of each phase once it is done, or None after a preparation."""
    _memory, table = arena_of(count * STRIDE)
    ascending = range(table.base, table.base + table.size, STRIDE)
    orders = {
        "ascending": ascending,
        "descending": ascending[::-1],
        "at random": random.Random(1).sample(ascending, count),
    }
    for name, addresses in orders.items():
        with host.register(table) as registration:
            yield None
            one_by_one(registration, table.add, addresses, BLOCKS)
            yield f"add and update, {name}"
            one_by_one(registration, table.remove, addresses)
            yield f"remove and update, {name}"
    for address in ascending:
        table.add(address, BLOCKS)
    yield None
    with host.register(table):
        yield "register a full table"
    yield "close it"


def arena_phases(count):
    arenas = [arena_of(mmap.PAGESIZE) for _ in range(count)]
    for _, table in arenas:
        table.add(table.base, BLOCKS)
    yield None
    registrations = [host.register(table) for _, table in arenas]
    yield "register arenas of one function"
    for registration in registrations:
        registration.close()
    yield "close them"


def measure(phases, count, repeats):
    seconds = defaultdict(list)
    for _ in range(repeats):
        start = time.process_time()
        for phase in phases(count):
            seconds[phase].append(time.process_time() - start)
            start = time.process_time()
    return {phase: min(times) for phase, times in seconds.items() if phase}


def backtrace_seconds():
    """Of glibc's `backtrace` through the interpreter, which always takes libgcc."""
    frames, backtrace = (ctypes.c_void_p * 64)(), ctypes.CDLL(None).backtrace
    times = []
    for _ in range(20):
        start = time.process_time()
        for _ in range(200):
            backtrace(frames, len(frames))
        times.append(time.process_time() - start)
    return min(times) / 200


def slowdowns(count):
    _memory, table = arena_of(count * STRIDE)
    addresses = range(table.base, table.base + table.size, STRIDE)
    alone = backtrace_seconds()
    with host.register(table) as registration:
        one_by_one(registration, table.add, addresses, BLOCKS)
        yield "one update each", backtrace_seconds() / alone
    with host.register(table):
        yield "in one update", backtrace_seconds() / alone


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, default=40_000)
    parser.add_argument("--arenas", type=int, default=5_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unwinder", default="libgcc_s.so.1", help="the library to measure")
    options = parser.parse_args()
    library = ctypes.CDLL(options.unwinder)
    unwinder = _unwinders._unwinder(library, _unwinders._convention(library))
    # The search for unwinders is timed too, but only the one asked for is told.
    _process._own_architecture = lambda: "arm64"
    _posix.find_unwinders = lambda: _unwinders.find_unwinders() and [unwinder]
    for name, ratio in slowdowns(options.functions) if "libgcc" in options.unwinder else ():
        print(f"an unrelated backtrace, {name:16} {ratio:6.2f} times as slow")
    for phases, count in (function_phases, options.functions), (arena_phases, options.arenas):
        small, large = (measure(phases, n, options.repeats) for n in (count // 10, count))
        for phase, seconds in large.items():
            each, growth = 1e6 * seconds / count, seconds / small[phase]
            print(f"{phase:40} {each:6.1f} us each, growth {growth:4.1f}")


if __name__ == "__main__":
    main()
