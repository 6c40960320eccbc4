"""What `jitunwind verify` proves of the real binaries, and at what cost beside `llvm-objdump -d`.
Then the cost of `jitunwind dump` beside `llvm-readobj --unwind`.

Both programs run in turn, and each is given the least CPU time of its runs. That counts the whole
command, from its start and with all its workers. Memory is that of its largest process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from tests.support import binaries, judges

RUNS = 3
ROW = "{:8} {:>20} {:>8} {:>8} {:>8} {:>10} {:>5}"


class Cost(NamedTuple):
    cpu: float
    elapsed: float
    megabytes: float


def run(command, output, environment=None):
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=output, env=environment) as process:
        usage = os.wait4(process.pid, 0)[2]
    elapsed = time.perf_counter() - started
    return Cost(usage.ru_utime + usage.ru_stime, elapsed, usage.ru_maxrss / 1024)


def measure(path, environment):
    """The verdicts, our cost and the peer's."""
    verify = [sys.executable, "-m", "jitunwind", "verify", "--json", path]
    ours, theirs = [], []
    for _ in range(RUNS):
        theirs.append(run([judges.tool("llvm-objdump-22"), "-d", path], subprocess.DEVNULL))
        with tempfile.TemporaryFile() as output:
            ours.append(run(verify, output, environment))
            output.seek(0)
            result = json.load(output)
    verdicts = f"{result['proved']}/{len(result['wrong'])}/{len(result['unknown'])}"
    return verdicts, min(ours), min(theirs)


def measure_dump(path, environment):
    """Our CPU time and the peer's."""
    commands = (
        [sys.executable, "-m", "jitunwind", "dump", path],
        [judges.tool("llvm-readobj-22"), "--unwind", path],
    )
    rounds = [
        [run(command, subprocess.DEVNULL, environment).cpu for command in commands]
        for _ in range(3 * RUNS)
    ]
    return map(min, zip(*rounds, strict=True))


def main():
    paths = {producer: judges.cached(f"{producer}.dll") for producer in binaries.PRODUCERS}
    print(ROW.format("", "proved/wrong/unknown", "seconds", "CPU", "objdump", "x objdump", "MB"))
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, which a checkout may be kept from writing.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        for producer, path in paths.items():
            verdicts, ours, peer = measure(path, environment)
            figures = [f"{x:.1f}" for x in (ours.elapsed, ours.cpu, peer.cpu, ours.cpu / peer.cpu)]
            print(ROW.format(producer, verdicts, *figures, f"{ours.megabytes:.0f}"), flush=True)
        for producer, path in paths.items():
            ours, peer = measure_dump(path, environment)
            print(f"dump of {producer}: {ours:.2f} s of CPU, {ours / peer:.1f} x llvm-readobj")


if __name__ == "__main__":
    main()
