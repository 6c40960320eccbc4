"""Prints how a table's memory and time grow with its size: `python -m benchmarks.table`."""

import time
import tracemalloc

import numpy as np

import jitunwind as ju

SLOT = 4096  # the room that each function gets
FRAMES = [
    ju.build_frame("arm64", save=save, locals_size=size, frame_pointer=chained)
    for save in ([], ["x19"], ["x19", "x20"], ["x19", "x20", "x21", "d8"])
    for size in range(0, 400, 16)
    for chained in (False, True)
]


def batch(count, epilogs):
    """Functions in random order. With several epilogs, nearly all their .xdata differs."""
    random = np.random.default_rng(0)
    indexes = random.integers(0, len(FRAMES), count)
    lengths = 4 * random.integers(600, SLOT // 4, count)
    offsets = 64 + 512 * np.arange(epilogs) + 4 * random.integers(0, 100, (count, epilogs))
    offsets[:, -1] = lengths - np.array([len(frame.epilog) for frame in FRAMES])[indexes]
    return {
        "shapes": [frame.shape for frame in FRAMES],
        "addresses": SLOT * random.permutation(count),
        "lengths": lengths,
        "shape_indexes": indexes,
        "epilog_counts": np.full(count, epilogs),
        "epilog_offsets": offsets.ravel(),
    }


def built(arguments):
    table = ju.FunctionTable("arm64", 0, SLOT * len(arguments["addresses"]))
    table.add_batch(**arguments)
    return table


def print_memory(count, epilogs):
    arguments = batch(count, epilogs)
    tracemalloc.start()
    table = built(arguments)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(
        f"{count:,} functions in a batch, {epilogs} epilog(s) each: {peak / count:.0f} bytes each "
        f"at the peak, {kept / count:.0f} kept, {len(table.xdata) / count:.1f} of them .xdata"
    )


def single_adds(count, order):
    """The CPU seconds for each add with the look-up that follows it."""
    arguments = batch(count, 2)
    entries = list(built(arguments))
    entries = [entries[index] for index in order(count)]
    table = ju.FunctionTable("arm64", 0, SLOT * count)
    start = time.process_time()
    for number, entry in enumerate(entries):
        table.add(entry.address, [entry.block])
        if table.lookup(entries[number // 2].address) is None:
            raise SystemExit("a function went missing")
    return (time.process_time() - start) / count


def main():
    for epilogs in (1, 2):
        print_memory(1_000_000, epilogs)
    for name, order in (("ascending", range), ("random", np.random.default_rng(0).permutation)):
        few, many = single_adds(10_000, order), single_adds(100_000, order)
        print(
            f"add and lookup in {name} order: {few * 1e6:.0f} us each of 10,000, "
            f"{many * 1e6:.0f} us each of 100,000, ratio {many / few:.2f}"
        )


if __name__ == "__main__":
    main()
