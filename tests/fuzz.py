"""Fuzzes with atheris, by hand: python -m tests.fuzz TARGET CORPUS [libFuzzer options]."""

import gc
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["jitunwind", "pefile"]):
    from tests.support.fuzzing import TARGETS


def main():
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: python -m tests.fuzz {'|'.join(TARGETS)} CORPUS [libFuzzer options]")
    program, name, corpus, *options = sys.argv
    target, seeds = TARGETS[name]
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        Path(corpus, f"seed-{index}").write_bytes(seed)

    def try_one(data):
        # Keeps each run on its own reader, whatever becomes of the signature.
        if name not in ("image", "object") or data.startswith(b"MZ") == (name == "image"):
            target(data)

    defaults = ["-max_total_time=600", "-timeout=60", "-max_len=8192", "-print_final_stats=1"]
    atheris.Setup([program, corpus, f"-artifact_prefix={corpus}-", *defaults, *options], try_one)
    gc.freeze()  # pefile collects garbage after each file that it refuses
    atheris.Fuzz()


if __name__ == "__main__":
    main()
