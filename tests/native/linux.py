"""Debian's ARM64 Python under qemu. `python -m tests.native.linux ARGUMENT...` runs it."""

import subprocess
import sys
from pathlib import Path

from tests.support import judges

ROOT = Path(__file__).resolve().parents[2]
NATIVE = ROOT / ".cache" / "native"
DEBIAN = NATIVE / "debian"
LIBRARIES = [DEBIAN / "lib/aarch64-linux-gnu", DEBIAN / "usr/lib/aarch64-linux-gnu"]
LIBGCC_12 = LIBRARIES[0] / "libgcc_s.so.1"
LIBGCC_14 = NATIVE / "libgcc14/usr/lib/aarch64-linux-gnu/libgcc_s.so.1"
LIBUNWIND = LIBRARIES[1] / "libunwind.so.1"
PYTHON = DEBIAN / "usr/bin/python3.11"
WITH_PAC = "max,pauth-impdef=on,sve=off"  # a processor that has pointer authentication


def python(*arguments, cpu="cortex-a72", preload=None, gdb_socket=None):
    """The command line. Libraries are found by their paths on this side, where gdb reads them."""
    assert PYTHON.exists(), "the ARM64 Python is missing: run .ci/fetch-native"
    folders = [*LIBRARIES, LIBRARIES[1] / "blas", LIBRARIES[1] / "lapack"]
    environment = {
        "LD_LIBRARY_PATH": ":".join(map(str, folders)),
        "LD_PRELOAD": preload or "",
        "PYTHONHOME": DEBIAN / "usr",
        "PYTHONPATH": f"{ROOT}:{NATIVE / 'wheels'}:{NATIVE / 'jits'}",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [judges.tool("qemu-aarch64"), "-cpu", cpu, "-L", DEBIAN]
    for name, value in environment.items():
        command += ["-E", f"{name}={value}"]
    return [*command, *(["-g", gdb_socket] if gdb_socket else []), PYTHON, *arguments]


def output(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_library(source, target, *libraries):
    flags = "--target=aarch64-linux-gnu -O1 -fPIC -ffreestanding -shared -nostdlib -fuse-ld=lld"
    output([judges.tool("clang-22"), *flags.split(), source, *libraries, "-o", target])
    return target


def build_probes(folder):
    """probe.cpp with each C++ runtime, by name."""
    source, usr = Path(__file__).with_name("probe.cpp"), LIBRARIES[1]
    runtimes = {
        "gnu": [usr / "libstdc++.so.6", LIBGCC_12],
        "llvm": [usr / "libc++abi.so.1", LIBUNWIND],
    }
    return {
        name: build_library(source, folder / f"{name}.so", *runtimes[name]) for name in runtimes
    }


if __name__ == "__main__":
    sys.exit(subprocess.call(python(*sys.argv[1:])))
