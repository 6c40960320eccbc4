"""Finds the programs and files that judge jitunwind from outside.

A missing judge skips the test, so that a fresh checkout passes. CI sets
JITUNWIND_REQUIRE_JUDGES=1, which turns that skip into a failure. Outside pytest, as in a
benchmark, the program ends with the same message.
"""

import os
import shutil
import sys
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "judges"


def tool(name):
    """The path of a program on PATH, such as "llvm-mc-22"."""
    return shutil.which(name) or missing(name, "install llvm-22, clang-22 and lld-22")


def cached(name):
    """The path of a file that .ci/fetch-judges downloads, such as "ryujit.dll"."""
    path = CACHE / name
    return path if path.is_file() else missing(name, "run .ci/fetch-judges")


def missing(name, remedy):
    message = f"{name} is missing: {remedy}"
    pytest = sys.modules.get("pytest")  # not imported, since the benchmarks run without it
    if pytest is None:
        sys.exit(message)
    if os.environ.get("JITUNWIND_REQUIRE_JUDGES") == "1":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)
