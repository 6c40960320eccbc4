"""Runs in an ARM64 Python: a code cache changes while other threads throw through it."""

import ctypes
import json
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import jitunwind as ju
from jitunwind import host
from tests.native.probe import Probe
from tests.support.code_cache import CodeCache, function_of

SIZE, CAPACITY, ROUNDS, STEPS = 1 << 21, 800, 20, 500


def chain_of(probe, addresses):
    return [*addresses, probe.address("throw_exception")]


def keep_throwing(probe, addresses, stop):
    chain = chain_of(probe, addresses)
    return probe.library.keep_throwing((ctypes.c_void_p * len(chain))(*chain), ctypes.byref(stop))


def main(paths):
    """A function that is lost aborts the process."""
    probes = [Probe(path) for path in paths]
    arena = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
    cache = CodeCache(ju.FunctionTable("arm64", base, SIZE), CAPACITY, seed=1)
    seen = {"changes": 0, "throws meanwhile": [], "uncaught": 0}

    def change(keep):
        if address := cache.step(keep):
            code, _ = function_of(cache.live[address])
            ctypes.memmove(address, code, len(code))
        registration.update()
        seen["changes"] += 1

    with host.register(cache.table) as registration, ThreadPoolExecutor(len(probes)) as threads:
        for _ in range(CAPACITY):
            change(keep=())
        for _ in range(ROUNDS):
            running, stop = cache.choose.sample(sorted(cache.live), 8), ctypes.c_int()
            throwers = [threads.submit(keep_throwing, probe, running, stop) for probe in probes]
            try:
                for _ in range(STEPS):
                    change(keep=running)
            finally:
                stop.value = 1
            seen["throws meanwhile"] += [each.result() for each in throwers]
            seen["uncaught"] += sum(not p.enter(chain_of(p, cache.live))[0] for p in probes)
    print(json.dumps(seen | {"unwinders": [probe.unwinder() for probe in probes]}))


if __name__ == "__main__":
    main(sys.argv[1:])
