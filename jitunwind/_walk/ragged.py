"""Runs of different lengths, laid end to end in one array."""

import numpy as np

from jitunwind._walk.storage import Integers


def starts_of(counts: Integers) -> Integers:
    """Where each run starts."""
    return np.cumsum(counts) - counts


def runs(starts: Integers, counts: Integers) -> Integers:
    """For each start in turn, that many numbers from it upwards."""
    numbers = np.repeat(starts - starts_of(counts), counts)
    numbers += np.arange(len(numbers))
    return numbers
