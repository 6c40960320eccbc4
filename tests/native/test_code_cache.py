"""Real unwinders lose no function of a code cache that reuses its memory."""

import json
from pathlib import Path

import pytest

from tests.native import linux

pytestmark = pytest.mark.native


@pytest.mark.parametrize(
    ("preload", "unwinders"),
    [
        (None, {"gnu": linux.LIBGCC_12, "llvm": linux.LIBUNWIND}),
        (linux.LIBGCC_14, {"gnu": linux.LIBGCC_14}),
    ],
    ids=["libgcc 12 and LLVM", "libgcc 14.2"],
)
def test_exceptions_cross_live_functions_while_others_come_and_go(tmp_path, preload, unwinders):
    probes, guest = linux.build_probes(tmp_path), Path(__file__).with_name("code_cache_guest.py")
    command = linux.python(guest, *map(probes.get, unwinders), preload=preload)
    seen = json.loads(linux.output(command, cwd=tmp_path))
    assert all(map(Path.samefile, unwinders.values(), seen["unwinders"]))
    assert seen["changes"] >= 10_000
    assert min(seen["throws meanwhile"]) > 0
    assert seen["uncaught"] == 0
