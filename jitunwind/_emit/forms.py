"""From the traces of a fragment to its form."""

from collections.abc import Sequence
from functools import lru_cache

from jitunwind._check.trace import Trace
from jitunwind._format.plan import MAX_CACHED_EPILOGS, Form, Shape, plan


def shape_of(prolog: Trace, epilogs: Sequence[Trace], layout: str, phantoms: int) -> Shape:
    spelled = {epilog: (epilog.buffer.tobytes(), epilog.condition) for epilog in set(epilogs)}
    return Shape(
        prolog.context.arch,
        layout == "compact",
        prolog.buffer.tobytes(),
        phantoms,
        tuple(map(spelled.__getitem__, epilogs)),
    )


def form_of(
    prolog: Trace,
    epilogs: Sequence[Trace],
    layout: str,
    phantoms: int,
    ends_in_epilog: bool,
    packable: bool,
) -> Form:
    planner = _plan if len(epilogs) > MAX_CACHED_EPILOGS else _cached_plan
    return planner(prolog, layout, phantoms, ends_in_epilog, packable, *epilogs)


def _plan(
    prolog: Trace, layout: str, phantoms: int, ends_in_epilog: bool, packable: bool, *epilogs: Trace
) -> Form:
    shape = shape_of(prolog, epilogs, layout, phantoms)
    return plan(shape._replace(ends_in_epilog=ends_in_epilog, packable=packable))


# Traces hash by identity, which makes this look-up far cheaper than one by shape.
_cached_plan = lru_cache(maxsize=4096)(_plan)
