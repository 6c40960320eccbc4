"""Checks the measured blocks against the function that they were made for."""

from bisect import bisect_right
from itertools import pairwise

import jitunwind as ju
from benchmarks.fragments.workload import MACHINES, length_of


class WrongBlocksError(Exception):
    """The benchmark reports no figure for blocks that are wrong."""

    def __init__(self, case, fault):
        super().__init__(case, fault)
        self.fault = fault


def check(case, function, blocks, code=None):
    """Given the code, it also has `verify` prove them, which is slow."""
    records = [block.decode() for block in blocks]
    _check_tiling(case, blocks, records)
    _check_cuts(case, function, blocks)
    _check_prologs(case, function, records)
    _check_epilogs(case, function, blocks, records)
    if code is not None:
        report = ju.verify(bytes(code), blocks)
        _require(case, report.verdict == "proved", f"verify found {report.findings[:1]}")


def _require(case, holds, fault):
    if not holds:
        raise WrongBlocksError(case, fault)


def _check_tiling(case, blocks, records):
    edges = [0, *(block.end for block in blocks)]
    ranges = [(block.start, block.end) for block in blocks]
    _require(case, ranges == list(pairwise(edges)), "the blocks leave a gap or overlap")
    _require(case, edges[-1] == case.size, "the blocks do not end where the function does")
    _require(case, case.cold_start in edges, "a block is both hot and cold")
    lengths = [end - start for start, end in ranges]
    _require(case, lengths == [record.length for record in records], "a length field is wrong")
    limit = case.limit or MACHINES[case.arch].max_length
    _require(case, max(lengths) <= limit, "a fragment is over the limit")


def _check_cuts(case, function, blocks):
    machine = MACHINES[case.arch]
    body_starts = [length_of(function.prolog), *range(case.spacing, case.size, case.spacing)]
    for block in blocks[1:]:
        index = bisect_right(body_starts, block.start) - 1
        body, at = function.stretches[index].body, block.start - body_starts[index]
        _require(case, index >= 0 and at <= len(body), "a cut lies in the prolog or an epilog")
        phase = at % len(machine.filler)
        in_filler = body.startswith(machine.filler, at - phase)
        allowed = phase in machine.filler_cuts if in_filler else at % len(machine.nop) == 0
        _require(case, allowed, "a cut lies in an instruction or an IT block")


def _check_prologs(case, function, records):
    prolog = _given(function.prolog)
    found = [(_decoded(record.prolog), _decoded(record.phantom)) for record in records]
    expected = [(prolog, [])] + [([], prolog)] * (len(records) - 1)
    _require(case, found == expected, "a prolog or a phantom prolog is wrong")


def _check_epilogs(case, function, blocks, records):
    found = [
        (block.start + epilog.start, block.start + epilog.end, _decoded(epilog.codes))
        for block, record in zip(blocks, records, strict=True)
        for epilog in record.epilogs
    ]
    ends = range(case.spacing, case.size + 1, case.spacing)
    expected = [
        (end - length_of(epilog), end, _given(epilog))
        for end, (_, epilog) in zip(ends, function.stretches, strict=True)
    ]
    _require(case, found == expected, "an epilog is missing, misplaced or has the wrong codes")


def _given(instructions):
    return [instruction.code for instruction in instructions if instruction.code]


def _decoded(codes):
    return [code.raw for code in codes if code.step.kind != "end"]
