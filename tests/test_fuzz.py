"""A quick, seeded run of the targets that tests/fuzz.py gives to atheris."""

import random

import pytest

from tests.support.effort import THOROUGH
from tests.support.fuzzing import TARGETS

EDGES = [0, 1, 3, 0xFFFF, 0x1000, 0x2000, 0x3000, 0x7FFFFFFF, 0xFFFFFFF8, 0xFFFFFFFF]


def mutants(name, count):
    chance, seeds = random.Random(name), TARGETS[name][1]()
    for _ in range(count):
        data = bytearray(chance.choice(seeds))
        # Most of an image is padding, so changes fall near bytes that mean something.
        used = [at for at, byte in enumerate(data) if byte]
        for _ in range(chance.randint(1, 3)):
            at = min(chance.choice(used) + chance.randrange(4), len(data) - 1)
            if chance.random() < 0.7:
                data[at] ^= 1 << chance.randrange(8)
            else:
                data[at & ~3 : (at & ~3) + 4] = chance.choice(EDGES).to_bytes(4, "little")
        yield bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


@pytest.mark.parametrize("name", TARGETS)
def test_mutants_are_read_or_refused(name):
    target, seeds = TARGETS[name]
    assert all(map(target, seeds()))
    count = 1000 if THOROUGH else 400
    accepted = sum(map(target, mutants(name, count)))
    assert 0.1 < accepted / count < 0.97  # both outcomes are well exercised
