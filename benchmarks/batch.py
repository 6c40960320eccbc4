"""Prepares real functions for `FunctionTable.add_batch`, and times it.

Run .ci/fetch-judges first, then `python -m benchmarks.batch` in the checkout.
"""

import time
from functools import cache

import numpy as np

import jitunwind as ju
from tests.support import binaries


def parts(function):
    """The machine code and the codes of the prolog, and then of each epilog."""
    unwind = function.unwind
    found = [(function.code[: 4 * len(unwind.prolog)], b"".join(unwind.prolog))]
    for start, codes in unwind.epilogs:
        found.append((function.code[start : start + 4 * len(codes) + 4], b"".join(codes)))
    return found


def batch_arguments(functions):
    """The arguments of `add_batch`. Functions with the same codes share a shape."""
    shapes, numbers, indexes = [], {}, []
    for function in functions:
        machine_code, codes = zip(*parts(function), strict=True)
        while len(codes) > 2 and codes[-1] == codes[-2]:  # a shape's last epilog repeats
            codes = codes[:-1]
        if codes not in numbers:
            numbers[codes] = len(shapes)
            epilogs = machine_code[1 : len(codes)]
            shapes.append(ju.FrameShape("arm64", machine_code[0], epilogs, codes=codes))
        indexes.append(numbers[codes])
    return {
        "shapes": shapes,
        "addresses": np.array([f.rva for f in functions]),
        "lengths": np.array([len(f.code) for f in functions]),
        "shape_indexes": np.array(indexes),
        "epilog_counts": np.array([len(f.unwind.epilogs) for f in functions]),
        "epilog_offsets": np.array([start for f in functions for start, _ in f.unwind.epilogs]),
    }


@cache
def ryujit_batch():
    """A function without arguments that builds the table of RyuJIT's functions, and returns it."""
    arguments = batch_arguments(binaries.plain_functions("ryujit"))

    def build():
        table = ju.FunctionTable("arm64", 0, 1 << 24)
        table.add_batch(**arguments)
        return table

    return build


def main():
    build, times = ryujit_batch(), []
    for _ in range(30):
        start = time.process_time()
        count = len(build())
        times.append((time.process_time() - start) / count * 1e6)
    print(f"{count:,} functions, CPU time each: {times[0]:.2f} us first, {min(times):.2f} us best")


if __name__ == "__main__":
    main()
