"""The `.eh_frame`, as outside readers take it, against what the code does when it runs."""

import random
from functools import cache

import pytest

from jitunwind import dwarf
from tests.support import emulate
from tests.support.cfi import Reader
from tests.support.generate import generate, replay

both_architectures = pytest.mark.parametrize("arch", ["arm64", "arm"])
every_state = cache(emulate.every_state)


def blocks_of(function, *, cut=False, **options):
    """With `cut`, in small fragments and with a cold part that follows the hot one."""
    if cut and function.cuts:
        rng = random.Random(function.seed)
        options["cold_at"] = rng.choice(function.cuts)
        options["max_fragment"] = max(function.longest_uncuttable, len(function.code) // 5 & ~3)
    return [block.shifted(at - block.start) for at, block in replay(function, **options)]


def check_state(reader, state):
    expected, pc = state.callers[0], state.registers["pc"]
    caller = reader.caller(state.registers, state.read)
    caller["pc"] = caller["lr"] & (1 << 48) - 2
    assert {name: caller[name] for name in expected} == expected, (state.function, state.offset)
    has_signature = caller["lr"] >> 48 != 0
    for remembers in (False, True):
        assert reader.signed(pc, remembers=remembers) == has_signature, (state.function, pc)


@both_architectures
@pytest.mark.parametrize("layout", ["compact", "coreclr"])
@pytest.mark.parametrize("cut", [False, True], ids=["whole", "cut"])
def test_the_caller_is_recovered_at_every_executed_instruction(arch, layout, cut):
    for seed in range(150):
        function = generate(arch, seed)
        blocks = blocks_of(function, cut=cut, layout=layout)
        reader = Reader(arch, dwarf.eh_frame(blocks, address=emulate.CODE))
        assert reader.ranges == [(emulate.CODE, len(function.code))]
        for state in every_state(function):
            if not state.skipped or function.in_body(state.offset):
                check_state(reader, state)
