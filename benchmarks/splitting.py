"""Measures what splitting a function into fragments costs, beside llvm-mc where it can split.

Exits with an error if any measured block is wrong. Time never decides the exit status.
"""

import argparse
import json
import platform
import sys
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
if not __package__:  # run as a file, which puts only its own folder on the path
    sys.path[0] = str(CHECKOUT)

from benchmarks.fragments import llvm, sweeps, table  # noqa: E402


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small cases, measured once")
    parser.add_argument(
        "--output",
        type=Path,
        default=CHECKOUT / "build" / "benchmarks",
        metavar="FOLDER",
        help="where the JSON and the plot go (default: build/benchmarks)",
    )
    parser.add_argument(
        "--repeats",
        type=int,
        default=10,
        metavar="N",
        help="how often each distinct epilog occurs (default: 10; 1 takes far longer)",
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def measure(effort, repeats):
    results = {"machine": platform.machine(), "python": platform.python_version(), "sweeps": {}}
    for name, cases in sweeps.sweeps(effort).items():
        results["sweeps"][name] = rows = sweeps.measure_rows(cases, effort)
        table.print_sweep(name, rows)
    scalings = [sweeps.scaling_row(pair, effort) for pair in sweeps.scaling_pairs(effort, repeats)]
    table.print_sweep("scaling", [s[size] for s in scalings for size in ("small", "large")])
    table.print_ratios(scalings)
    return results | {"scaling": scalings}


def main():
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    if not llvm.is_installed():
        print(f"{llvm.PROGRAM} is not installed, so there is no comparison with it.")
    results = measure(sweeps.QUICK if arguments.quick else sweeps.FULL, arguments.repeats)

    path = arguments.output / ("splitting-quick.json" if arguments.quick else "splitting.json")
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print(f"\nWrote {path}")
    if not find_spec("matplotlib"):
        print("matplotlib is not installed, so there is no plot: pip install -e '.[benchmarks]'")
        return
    from benchmarks.fragments.plot import draw

    draw(results, path.with_suffix(".png"))
    print(f"Wrote {path.with_suffix('.png')}")


if __name__ == "__main__":
    main()
