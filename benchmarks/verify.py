"""How long `jitunwind verify` takes on the real binaries, in how much memory, and what it proves.

Time is also given as a multiple of capstone disassembling the same file's functions once.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter

import capstone

from tests.support import binaries, judges

ROW = "{:8} {:>8} {:>11} {:>7} {:>22} {:>22}"


def run_verify(path):
    """The command's JSON, its seconds and its peak memory in MB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "jitunwind", "verify", "--json", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return result, time.perf_counter() - started, usage.ru_maxrss / 1024


def disassembly_seconds(functions):
    disassembler = capstone.Cs(1, capstone.CS_MODE_ARM)  # ARM64, whose name differs by version
    started = time.perf_counter()
    for function in functions:
        sum(1 for _ in disassembler.disasm_lite(function.code, 0))
    return time.perf_counter() - started


def main():
    verdicts = "proved/wrong/unknown"
    print(ROW.format("producer", "seconds", "x capstone", "MB", "whole functions", "regions"))
    print(ROW.format("", "", "", "", verdicts, verdicts))
    # Before this process grows: a child's peak memory starts from its parent's.
    runs = {name: run_verify(judges.cached(f"{name}.dll")) for name in binaries.PRODUCERS}
    for producer, (result, seconds, megabytes) in runs.items():
        functions = binaries.functions(producer)
        verdict_of = {
            entry["start"]: kind for kind in ("wrong", "unknown") for entry in result[kind]
        }
        counts = Counter((f.unwind.is_whole, verdict_of.get(f.rva, "proved")) for f in functions)
        shares = [
            "/".join(str(counts[whole, v]) for v in verdicts.split("/")) for whole in (True, False)
        ]
        ratio = seconds / disassembly_seconds(functions)
        print(ROW.format(producer, f"{seconds:.1f}", f"{ratio:.1f}", f"{megabytes:.0f}", *shares))


if __name__ == "__main__":
    main()
