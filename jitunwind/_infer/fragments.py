"""The blocks of a function that has one prolog, as `UnwindInfo` would make them."""

from bisect import bisect_left
from itertools import chain, pairwise
from typing import NamedTuple

from jitunwind._analysis.function import Analysis
from jitunwind._errors import UnwindError
from jitunwind._infer.runs import Run
from jitunwind._infer.scopes import Scope
from jitunwind._isa import Architecture
from jitunwind._xdata.block import Block
from jitunwind._xdata.encode import FragmentCodes, known_plan, stamp
from jitunwind._xdata.split import Splitter, needs_no_cut

_DATA_CUTS = 4096  # how far apart the places are at which data may be cut


class Form(NamedTuple):
    """What a user asks of the blocks. `handler` is its address and its padded data."""

    compact: bool = True
    max_size: int | None = None
    handler: bytes = b""


def blocks_of(
    arch: Architecture, analysis: Analysis, prolog: Run, epilogs: list[Scope], form: Form
) -> list[Block]:
    length = len(analysis.whole.setting.program.segments[0].data)
    limit = min(form.max_size or length, arch.max_length)
    code_bytes = len(prolog.raw) + sum([len(each.run.raw) for each in epilogs])
    if length <= limit and needs_no_cut(arch, code_bytes):
        return [_block(arch, prolog, epilogs, form, 0, length)]
    edges = [0, *_cuts(arch, analysis, prolog, epilogs, form, limit), length]
    starts = [each.start for each in epilogs]
    owned = (epilogs[a:b] for a, b in pairwise(bisect_left(starts, at) for at in edges))
    return [_block(arch, prolog, next(owned), form, *ends) for ends in pairwise(edges)]


def _block(
    arch: Architecture, prolog: Run, epilogs: list[Scope], form: Form, start: int, end: int
) -> Block:
    at_end = len(epilogs) == 1 and epilogs[0].end == end
    packable = end - start <= arch.max_packed_length and not form.handler
    shape = FragmentCodes(
        arch, form.compact, prolog.raw, int(start > 0), _spelled(epilogs), at_end, packable
    )
    if end - start > arch.max_length:
        raise UnwindError("this stretch is too long for a block, and has no cut", offset=start)
    starts = [each.start - start for each in epilogs]
    return stamp(arch, known_plan(shape), start, end, starts, form.handler)


def _spelled(epilogs: list[Scope]) -> tuple[tuple[bytes, int], ...]:
    return tuple([(each.run.raw, each.condition) for each in epilogs])


def _cuts(
    arch: Architecture,
    analysis: Analysis,
    prolog: Run,
    epilogs: list[Scope],
    form: Form,
    limit: int,
) -> list[int]:
    """Only the analysis knows where an instruction starts that has data in front of it."""
    walk = analysis.whole
    code = walk.setting.program.segments[0].data
    in_data = (gap[_DATA_CUTS::_DATA_CUTS] for gap in analysis.gaps(range(len(code)), walk))
    places = sorted(chain(walk.states.keys() - walk.conditions.keys() - {0}, *in_data))

    def is_boundary(floor: int, offset: int) -> bool:
        return arch.pending_conditions(lambda at, end: code[at:end], floor, offset) == ()

    shape = FragmentCodes(arch, form.compact, prolog.raw, 0, _spelled(epilogs))
    spans = [(0, prolog.length), *((each.start, each.end) for each in epilogs)]
    return list(Splitter(shape, spans, len(code), places, int, is_boundary).cuts(limit))
