"""The callback for macOS's unwinder runs as real code, on a Linux that is given its interface."""

from pathlib import Path

import pytest

from tests.native import linux

pytestmark = pytest.mark.native

GUEST = """
import ctypes, random, sys
import jitunwind as ju
from jitunwind import host

system, word = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL), ctypes.c_uint64
BASE, STRIDE = 0x7E57_0000_0000, 0x10000
host.register(ju.FunctionTable("arm64", BASE, 0x100))
system.keep_asking(word(BASE), word(BASE + 2 * STRIDE - 4))
rng, arenas = random.Random(0), {}
for _ in range(500):
    base = BASE + STRIDE * rng.randrange(1, 20)
    if base in arenas:
        arenas.pop(base).close()
    else:
        arenas[base] = host.register(ju.FunctionTable("arm64", base, 0x1000 * rng.randrange(1, 8)))
    assert system.claims(word(base)) == (base in arenas)
"""


def test_another_thread_gets_right_answers_while_arenas_change_and_python_ends(tmp_path):
    system = linux.build_library(Path(__file__).with_name("macos.c"), tmp_path / "macos.so")
    assert linux.output(linux.python("-c", GUEST, system)) == "0 wrong\n"
