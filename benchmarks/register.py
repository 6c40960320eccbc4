"""How the cost of registering and removing grows from 10,000 functions to 40,000. 4 is linear.

None of the code runs, and an unwinder keeps an ARM64 FDE like any other, so this measures on any
Linux. Times are per function, in the larger run.
"""

import argparse
import ctypes
import time
from collections import defaultdict
from unittest import mock

import jitunwind as ju
from examples.native import BLR_X2, compile_function
from jitunwind import host
from jitunwind.host import _posix, _process, _unwinders

BASE, STRIDE = 0x7E57_0000_0000, 64
ROW = "{:34} {:>14} {:>7} {:>14} {:>7}"


class Timed:
    """An unwinder that adds up the time spent in it."""

    def __init__(self, unwinder):
        self.unwinder, self.seconds = unwinder, 0

    def add(self, section):
        self.time(self.unwinder.add, section)

    def remove(self, section):
        self.time(self.unwinder.remove, section)

    def time(self, call, section):
        start = time.process_time()
        call(section)
        self.seconds += time.process_time() - start


def phases(count):
    """Yields the name of each phase once it is done, or None after a preparation."""
    _, blocks = compile_function(BLR_X2, save=["x19", "x20"], frame_pointer=True)
    table = ju.FunctionTable("arm64", BASE, count * STRIDE)
    addresses = range(BASE, BASE + count * STRIDE, STRIDE)
    for order, name in ((reversed, "newest"), (iter, "oldest")):
        with host.register(table) as registration:
            for address in addresses:
                table.add(address, blocks)
                registration.update()
            yield "add and update" if order is reversed else None
            for address in order(addresses):
                table.remove(address)
                registration.update()
            yield f"remove and update, {name} first"
    for address in addresses:
        table.add(address, blocks)
    yield None
    with host.register(table):
        yield "register a full table"
    yield "close"


def measure(count, unwinder, repeats):
    """The least seconds that each phase took on our side, and in the unwinder."""
    ours, theirs = defaultdict(list), defaultdict(list)
    for _ in range(repeats):
        start, unwinder.seconds = time.process_time(), 0
        for phase in phases(count):
            if phase:
                ours[phase].append(time.process_time() - start - unwinder.seconds)
                theirs[phase].append(unwinder.seconds)
            start, unwinder.seconds = time.process_time(), 0
    return {phase: (min(ours[phase]), min(theirs[phase])) for phase in ours}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, default=40_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unwinder", default="libgcc_s.so.1", help="the library to measure")
    options = parser.parse_args()
    library = ctypes.CDLL(options.unwinder)
    unwinder = Timed(_unwinders._convention(library)(library))
    with (
        mock.patch.object(_process, "_own_architecture", return_value="arm64"),
        mock.patch.object(_posix, "find_unwinders", return_value=[unwinder]),
    ):
        small = measure(options.functions // 4, unwinder, options.repeats)
        large = measure(options.functions, unwinder, options.repeats)

    print(ROW.format("", "jitunwind, us", "growth", "unwinder, us", "growth"))
    for phase in large:
        figures = []
        for seconds, earlier in zip(large[phase], small[phase], strict=True):
            figures += seconds / options.functions * 1e6, seconds / earlier
        print(ROW.format(phase, *(f"{figure:.1f}" for figure in figures)))


if __name__ == "__main__":
    main()
