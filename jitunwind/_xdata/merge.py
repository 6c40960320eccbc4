"""Matches epilogs against the prolog and each other, and merges their codes into one pool.

Every sequence is bytes in unwinding order, with its end code.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from jitunwind._isa import Architecture
from jitunwind._isa.steps import Step
from jitunwind._xdata.codes import code_for, join, resolve, scan, shorten


class Pool(NamedTuple):
    """The merged codes, and the index at which each distinct epilog finds its own."""

    codes: bytes
    indexes: dict[bytes, int]


def merge_like_coreclr(prolog: bytes, epilogs: Sequence[bytes]) -> Pool:
    """In address order, share a suffix of the first sequence that has one, or append."""
    codes = prolog
    owners = [(prolog, len(codes))]
    indexes = {}
    for epilog in epilogs:
        for owner, end in owners:
            if owner.endswith(epilog):
                indexes[epilog] = end - len(epilog)
                break
        else:
            indexes[epilog] = len(codes)
            codes += epilog
            owners.append((epilog, len(codes)))
    return Pool(codes, indexes)


def compact_merges(arch: Architecture, prolog: bytes, epilogs: Sequence[bytes]) -> Iterator[Pool]:
    """Ways to merge the shortest spelling of each sequence, for the caller to choose from.

    The prolog comes in that spelling, and without its end.
    """
    short = {epilog: _shortest_epilog(arch, epilog) for epilog in epilogs}
    longest_first = sorted(dict.fromkeys(short.values()), key=len, reverse=True)
    # In a Thumb prolog the three end codes mean the same, so it can borrow an epilog's.
    for end in dict.fromkeys([arch.end, *(epilog[-1:] for epilog in longest_first)]):
        codes = prolog + end
        for epilog in longest_first:
            if epilog not in codes:
                codes += epilog
        yield Pool(codes, {epilog: codes.index(short[epilog]) for epilog in epilogs})


@lru_cache(maxsize=4096)
def _shortest_epilog(arch: Architecture, epilog: bytes) -> bytes:
    *codes, end = shorten(arch, resolve(arch, scan(arch, epilog)))
    if codes and codes[-1].step.kind == "nop" and not end.opsize:
        # Thumb's fd and fe are a nop and an end in one byte.
        end = code_for(arch, Step("end"), codes.pop().opsize) or end
    return join([*codes, end])
