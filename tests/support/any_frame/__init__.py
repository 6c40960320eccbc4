"""Seeded, runnable functions whose frames keep to no platform's habits.

A function takes the address of two words, and preserves it. The bits of the first word choose the
path. The second is a function, which each call passes the next two words. The body overwrites what
it has saved, so an unwinder gets a caller's value only from the right place.
"""

from functools import cache

from tests.support.any_frame.arm64 import Arm64Writer
from tests.support.any_frame.machine import trace
from tests.support.any_frame.record import TRAITS
from tests.support.any_frame.thumb import ThumbWriter


@cache
def program(arch, seed):
    return {"arm64": Arm64Writer, "arm": ThumbWriter}[arch](seed).finish()


def programs(arch, seeds):
    """Those of a range of seeds, and each later one that runs a trait which none before it ran."""
    chosen = [program(arch, seed) for seed in seeds]
    missing = TRAITS[arch] - traits_run(chosen)
    for seed in range(seeds.stop, seeds.stop + 1000):
        may_help = missing and missing & program(arch, seed).traits.keys()
        if may_help and missing & (traits := trace(program(arch, seed)).traits):
            chosen.append(program(arch, seed))
            missing -= traits
    return chosen


def traits_run(programs):
    return {trait for each in programs for trait in trace(each).traits}
