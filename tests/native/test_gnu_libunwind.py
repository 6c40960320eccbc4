"""GNU libunwind crosses registered frames, in an ARM64 Python under qemu."""

import json
from pathlib import Path

import pytest

from tests.native import linux

pytestmark = pytest.mark.native

HERE = Path(__file__).parent
GNU_LIBUNWIND = linux.NATIVE / "gnu_libunwind/usr/lib/aarch64-linux-gnu/libunwind.so.8"
CALLERS = ["cold", "split", "alloca", "frameless", "all", "enter", "enter_with"]


def test_a_backtrace_crosses_the_frames_that_are_registered_at_the_time(tmp_path):
    libraries = linux.LIBRARIES[1] / "libstdc++.so.6", linux.LIBGCC_12, GNU_LIBUNWIND
    rpath = f"-Wl,-rpath,{GNU_LIBUNWIND.parent}"
    probe = linux.build_library(HERE / "gnu_probe.cpp", tmp_path / "gnu.so", *libraries, rpath)
    seen = json.loads(linux.output(linux.python(HERE / "gnu_libunwind_guest.py", probe)))
    assert seen["registered"][:7] == CALLERS
    assert "Py_BytesMain" in seen["registered"]
    assert seen["with alloca again"] == seen["registered"]
    # Without a rule it guesses, and may find one more frame.
    assert seen["without alloca"][:3] == CALLERS[:3]
    assert seen["without alloca"][:7] != CALLERS
    assert seen["before"][:7] != CALLERS
    assert seen["after"] == seen["before"]
