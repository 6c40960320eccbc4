"""Samples perf_guest.py with perf. `python -m tests.native.perf FILE` draws its flame graph."""

import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.native import linux
from tests.native.perf_guest import PROGRAM
from tests.support import judges

GUEST = Path(__file__).with_name("perf_guest.py")


def perf(folder, command, *arguments):
    program = shutil.which("perf") or judges.missing("perf", "run .ci/fetch-native")
    environment = os.environ | {"PYTHONPATH": str(linux.ROOT), "DEBUGINFOD_URLS": ""}
    line = [program, "--buildid-dir", folder / "build-ids", *command.split(), *arguments]
    return linux.output(line, cwd=folder, env=environment)


def record(folder, *arguments):
    """Returns the number of the process."""
    command = "record -o perf.data -N -e cpu-clock:u -F 999 -k mono --call-graph dwarf"
    return int(perf(folder, command, sys.executable, GUEST, *arguments))


def record_jitdump(folder, gap):
    record(folder, folder, str(gap))
    perf(folder, "inject --jit -i perf.data -o perf.jit.data")


def stacks(folder, file="perf.jit.data"):
    """How often each stack of names was sampled in JIT code, innermost first."""
    samples = perf(folder, f"script -i {file} -F ip,sym --no-inline --no-demangle").split("\n\n")
    names = [tuple(line.split()[1] for line in each.splitlines() if line) for each in samples]
    return Counter(stack for stack in names if stack and stack[0] in PROGRAM)


def boxes(counts, depth=0, left=0):
    """The depth, left edge, width and name of each box, from stacks with the outermost first."""
    for name in sorted({stack[0] for stack in counts if stack}):
        above = {stack[1:]: count for stack, count in counts.items() if stack[:1] == (name,)}
        yield depth, left, sum(above.values()), name
        yield from boxes(above, depth + 1, left)
        left += sum(above.values())


def flame_graph(counts, root="_ctypes_callproc", width=720, row=20):
    trimmed = Counter()
    for stack, count in counts.items():
        trimmed[stack[stack.index(root) :: -1]] += count
    scale, height = width / trimmed.total(), row * max(map(len, trimmed))
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    yield ' font-family="sans-serif" font-size="12">'
    for depth, left, count, name in boxes(trimmed):
        x, y = round(left * scale), height - row * (depth + 1)
        fill = "#f5a65b" if name in PROGRAM else "#d5d9de"
        size = f'width="{round(count * scale)}" height="{row}"'
        yield f'<rect x="{x}" y="{y}" {size} fill="{fill}" stroke="white"/>'
        yield f'<text x="{x + 4}" y="{y + 14}">{name}</text>'
    yield "</svg>\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record_jitdump(Path(scratch), 128)
        Path(sys.argv[1]).write_text("\n".join(flame_graph(stacks(Path(scratch)))))
