"""Real unwinders cross registered frames, in an ARM64 Python under qemu."""

import json
from functools import cache
from pathlib import Path

import pytest

from tests.native import linux

pytestmark = pytest.mark.native

HERE = Path(__file__).parent
INNERMOST_FIRST = ["cold", "split", "signed", "alloca", "frameless", "all"]
INTACT = {"caught": True, "damaged": []}

PROCESSES = {
    "both": {},
    "global LLVM": {"preload": linux.LIBUNWIND},
    "libgcc 14": {"preload": linux.LIBGCC_14, "cpu": linux.WITH_PAC},
}
# The process, the probe, and the unwinder that it ends up with there.
SETUPS = {
    "libgcc 12 beside LLVM": ("both", "gnu", linux.LIBGCC_12),
    "LLVM beside libgcc 12": ("both", "llvm", linux.LIBUNWIND),
    "LLVM in place of libgcc": ("global LLVM", "gnu", linux.LIBUNWIND),
    "libgcc 14 with PAC": ("libgcc 14", "gnu", linux.LIBGCC_14),
}


@pytest.fixture(scope="module")
def run_guest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    built = linux.build_probes(folder)

    @cache
    def run(process):
        probes = [built[probe] for used, probe, _ in SETUPS.values() if used == process]
        command = linux.python(HERE / "guest.py", *probes, **PROCESSES[process])
        return json.loads(linux.output(command, cwd=folder))

    return run


@pytest.fixture(params=SETUPS)
def seen(request, run_guest):
    process, probe, unwinder = SETUPS[request.param]
    seen = run_guest(process)[probe]
    assert unwinder.samefile(seen["unwinder"])
    return seen


def from_jit_on(backtrace):
    return [name for name in backtrace if name != "take_backtrace"]


def test_a_backtrace_crosses_nested_frames(seen):
    assert from_jit_on(seen["backtrace"])[:8] == [*INNERMOST_FIRST, "enter", "enter_with"]
    assert "Py_BytesMain" in seen["backtrace"]


def test_an_exception_crosses_each_frame_with_the_registers_restored(seen):
    assert seen["throws"] == dict.fromkeys([*INNERMOST_FIRST, "nested"], INTACT)


def test_the_probe_notices_each_register_that_is_not_restored(seen):
    expected = [f"x{n}" for n in range(19, 29)] + [f"d{n}" for n in range(8, 16)]
    assert seen["careless throw"] == {"caught": True, "damaged": expected}


@pytest.mark.parametrize("when", ["before", "after"])
def test_both_fail_without_registration(seen, when):
    assert from_jit_on(seen[f"backtrace {when}"]) in ([], ["cold"])
    assert seen[f"aborts {when}"]


def test_an_update_withdraws_and_adds(seen):
    # libgcc also reports the frame that it is stuck in.
    stuck = INNERMOST_FIRST[:3], INNERMOST_FIRST[:4]
    assert from_jit_on(seen["backtrace without alloca"]) in stuck
    assert seen["backtrace with alloca again"] == seen["backtrace"]


def test_the_personality_gets_each_functions_lsda(seen):
    assert seen["lsdas"] == ["split", None, "all"]


def test_a_dropped_registration_keeps_working(seen):
    assert seen["throw when dropped"] == INTACT
