"""Measures jitunwind on one case. Every run has a new process, so none finds a cache filled."""

import gc
import multiprocessing
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks.fragments.check import check
from benchmarks.fragments.workload import MACHINES, Case, finish, generate, length_of, record

PDATA_ENTRY = 8


def in_new_process(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(job, *arguments).result()


def unwind_bytes(blocks):
    return sum(PDATA_ENTRY + len(block.xdata or b"") for block in blocks)


def cpu_seconds(case):
    """In all, and from the first cut to the last block."""
    function = _prepared(case)
    started = time.process_time()
    _, info = record(case.arch, function)
    closed = time.process_time()
    finish(case, info)
    ended = time.process_time()
    return ended - started, ended - closed


def checked_sizes(case, verify):
    """Tracing memory is slow, so this run is not timed."""
    function = _prepared(case)
    tracemalloc.start()
    code, info = record(case.arch, function)
    blocks = finish(case, info)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    check(case, function, blocks, code if verify else None)
    return {
        "fragments": len(blocks),
        "unwind_bytes": unwind_bytes(blocks),
        "peak_bytes": peak,
        "verified": verify,
    }


def unsplit_bytes(case):
    """The size of one block for the whole function, or None if no block holds its epilogs.

    A block's size does not depend on its length, so a function that is too long for one is
    measured without its bodies.
    """
    machine, function = MACHINES[case.arch], generate(case)
    if case.size > machine.max_length:
        stretches = [stretch._replace(body=b"") for stretch in function.stretches]
        function = function._replace(stretches=stretches)
        if sum(length_of(epilog) for _, epilog in stretches) > machine.max_length:
            return None
    blocks = finish(replace(case, limit=None, cold_share=0), record(case.arch, function)[1])
    return unwind_bytes(blocks) if len(blocks) == 1 else None


def _prepared(case):
    # One-off costs, such as loading capstone, would flatter the ratio of a large run to a small.
    warm_up = Case(case.arch, epilogs=4, spacing=64, limit=128)
    finish(warm_up, record(case.arch, generate(warm_up))[1])
    function = generate(case)
    gc.collect()
    gc.freeze()  # the collector stays on, but for the library's objects only
    return function
