"""Real perf reads the map and the jitdump. perf_guest.py says what stands in for ARM64."""

import platform
import re
from itertools import takewhile
from pathlib import Path

import pytest

from tests.native import perf
from tests.native.perf_guest import PROGRAM

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the sampled code is x86-64"),
]

CALL_PATHS = {
    ("render",),
    ("f", "render"),
    ("trace", "render"),
    ("intersect", "trace", "render"),
    ("shade", "trace", "render"),
    ("f", "shade", "trace", "render"),
}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    perf.record_jitdump(folder := tmp_path_factory.mktemp("perf"), gap=128)
    return folder


def test_every_sample_unwinds_through_frames_without_a_frame_pointer(profile):
    stacks = perf.stacks(profile)
    assert {tuple(takewhile(PROGRAM.__contains__, stack)) for stack in stacks} == CALL_PATHS
    assert all("ffi_call" in stack for stack in stacks)


def test_samples_fall_on_the_lines_that_spin(profile):
    command = "report -i perf.jit.data --stdio --no-children -g none --no-demangle -s sym,srcline"
    files = ",".join(path.name for path in profile.glob("jitted-*.so"))
    report = perf.perf(profile, command, "--dsos", files)
    hottest = dict(reversed(re.findall(r"\[\.\] (\w+) +(\S+)", report)))
    assert hottest == {name: f"scene.toy:{line + 1}" for name, (line, *_) in PROGRAM.items()}


def test_functions_without_a_gap_keep_their_names(tmp_path):
    perf.record_jitdump(tmp_path, gap=0)
    assert {stack[0] for stack in perf.stacks(tmp_path)} == set(PROGRAM)


def test_the_map_names_every_function_however_short_its_name(tmp_path):
    process = perf.record(tmp_path, "map", "0")
    try:
        assert {stack[0] for stack in perf.stacks(tmp_path, "perf.data")} == set(PROGRAM)
    finally:
        Path(f"/tmp/perf-{process}.map").unlink()
