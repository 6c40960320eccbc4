"""Which cases are measured, and the rows of figures that come of them."""

from dataclasses import asdict, replace
from typing import NamedTuple

from benchmarks.fragments import llvm
from benchmarks.fragments.measure import checked_sizes, cpu_seconds, in_new_process, unsplit_bytes
from benchmarks.fragments.workload import MACHINES, Case

KB, MB = 1 << 10, 1 << 20
USUAL_SPACING = 2 * KB
DENSE_SPACING = 64
SMALL_FRAGMENT = 256
GROWTH = 10
TARGET = 12  # the most that GROWTH times the code and epilogs may cost


class Effort(NamedTuple):
    sizes: list[int]
    usual_size: int  # of the sweeps that vary something else
    most_epilogs: int
    largest_verified: int
    runs: int


FULL = Effort([4 * KB << 2 * n for n in range(8)], 256 * KB, 100_000, 256 * KB, runs=3)
QUICK = Effort([4 * KB, 64 * KB, 2 * MB], 16 * KB, 1000, 16 * KB, runs=1)


def sweeps(effort):
    """The cases of each sweep, under its name."""
    size = effort.usual_size
    usual = [Case(arch, size // USUAL_SPACING, USUAL_SPACING) for arch in MACHINES]
    limits = [limit for limit in (64, 256, KB, 4 * KB, 16 * KB, 64 * KB) if limit < size]
    return {
        "size": [replace(c, epilogs=n // USUAL_SPACING) for c in usual for n in effort.sizes],
        "limit": [replace(c, limit=limit) for c in usual for limit in limits],
        "density": [
            replace(c, epilogs=size // spacing, spacing=spacing)
            for c in usual
            for spacing in (32, 256, 2 * KB, 16 * KB)
        ],
        "cold": [replace(c, cold_share=share) for c in usual for share in (0.1, 0.5, 0.9)],
    }


def scaling_pairs(effort, repeats):
    """Each case beside one GROWTH times as large. A distinct epilog occurs `repeats` times."""
    counts = effort.most_epilogs // GROWTH, effort.most_epilogs
    return [
        [Case(arch, n, DENSE_SPACING, max(n // repeats, 1) if varied else 1, limit) for n in counts]
        for arch in MACHINES
        for varied in (False, True)
        for limit in (None, SMALL_FRAGMENT)
    ]


def measure_rows(cases, effort):
    """The cases take turns, so that a change in the machine's load falls on all of them."""
    turns = [[in_new_process(cpu_seconds, case) for case in cases] for _ in range(effort.runs)]
    best = map(min, zip(*turns, strict=True))
    return [_row(case, *times, effort) for case, times in zip(cases, best, strict=True)]


def scaling_row(pair, effort):
    small, large = measure_rows(pair, effort)
    ratios = {f"{key}_ratio": large[key] / small[key] for key in ("seconds", "peak_bytes")}
    return {"small": small, "large": large, **ratios, "met": max(ratios.values()) <= TARGET}


def _row(case, seconds, split_seconds, effort):
    row = {**asdict(case), "size": case.size, "seconds": seconds, "split_seconds": split_seconds}
    row |= in_new_process(checked_sizes, case, case.size <= effort.largest_verified)
    unsplit = in_new_process(unsplit_bytes, case)
    row["overhead_bytes"] = unsplit and row["unwind_bytes"] - unsplit
    row["unsplit_bytes"] = unsplit
    row["llvm"] = in_new_process(llvm.measure, case, effort.runs) if llvm.is_installed() else None
    return row
