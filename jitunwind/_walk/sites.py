"""What a block or rules say about one pc. Nothing here depends on a stack, so it is cached."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, dropwhile
from typing import Literal, NamedTuple

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.steps import Code
from jitunwind._rules import Rule, Rules
from jitunwind._walk.loads import Plan, plan_for, plan_of, unknown_frame
from jitunwind._xdata.block import decoded
from jitunwind._xdata.record import Record
from jitunwind._xdata.rules import BlockRules, FoldedRule, Span

Part = Literal["prolog", "body", "epilog", "leaf", "outside"]


class Site(NamedTuple):
    """What the walker needs to know of one place in a function."""

    part: Part
    plan: Plan | str  # or the reason why the frame cannot be unwound
    handler: int | None = None  # an RVA
    handler_data: bytes = b""
    # In a conditional epilog: its condition, and the site that applies unless that holds.
    unless: "tuple[str, Site] | None" = None


def site_in(rules: Rules, offset: int, interrupted: bool) -> Site:
    """The site of an interruption at this offset, or of a call that returns to it."""
    row = bisect_right(rules._offsets, offset if interrupted else offset - 1) - 1
    plan = plan_of(rules._premises.convention(rules._arch), rules._rules[row])
    return Site(_part(rules._rules, row) if interrupted else "body", plan)


def _part(rows: list[Rule], row: int) -> Part:
    """Rules have no scopes. An epilog has less of a frame than before, and a prolog than after."""
    if row and _has_less(rows[row], rows[row - 1]):
        return "epilog"
    return "prolog" if row + 1 < len(rows) and _has_less(rows[row], rows[row + 1]) else "body"


def _has_less(rule: Rule, other: Rule) -> bool:
    """An unknown depth does not count, since it is the body that allocates such amounts."""
    (steps, depth), (other_steps, other_depth) = _extent(rule), _extent(other)
    if steps != other_steps:
        return steps < other_steps
    return depth is not None and other_depth is not None and depth < other_depth


def _extent(rule: Rule) -> tuple[tuple[int, ...], int | None]:
    """What has been signed, saved and set up, and how far down sp is."""
    base, offset = rule.caller_sp
    return (bool(rule.key), len(rule.saved), base != "sp"), offset if base == "sp" else rule.depth


# The caches take a block's two forms apart from its offsets, so that equal frames share an item.
@lru_cache(maxsize=1024)
def _rules(
    arch: Architecture, packed: int | None, xdata: bytes | None, vector_length: int
) -> BlockRules:
    return BlockRules(arch, decoded(arch, packed, xdata), vector_length)


@lru_cache(maxsize=16384)
def site_at(
    arch: Architecture,
    packed: int | None,
    xdata: bytes | None,
    offset: int,
    interrupted: bool,
    vector_length: int | None,
) -> Site:
    """The site of an interruption at this offset, or of a call that returns to it."""
    if vector_length is None:
        # SVE offsets are linear in the length, so what two lengths agree on holds for all.
        site, other = (site_at(arch, packed, xdata, offset, interrupted, n) for n in (16, 32))
        if site != other:
            return site._replace(plan="the frame has SVE slots: pass vector_length")
        return site
    rules = _rules(arch, packed, xdata, vector_length)
    span = rules.at(offset) if interrupted else _call_before(rules, offset)
    site = _site(rules, span.part, span.rule)
    # A call in a conditional epilog has run, so there the condition held.
    if span.condition and interrupted:
        body = _site(rules, "body", rules.body)
        return site._replace(unless=(span.condition, body))
    return site


def _call_before(rules: BlockRules, offset: int) -> Span:
    """A callee is unwound to the sp that it was entered with, so its call counts as not yet run.

    That matters where the call has a code of its own, as MSVC gives its cookie helpers.
    """
    try:
        return rules.at(offset - rules.arch.unit)
    except UnwindError:
        return rules.at(offset - 4)  # that was the second half of a wide Thumb call


def _site(rules: BlockRules, part: Part, rule: FoldedRule) -> Site:
    record = rules.record
    plan = plan_for(rules.arch, rule)
    if rule.special and isinstance(plan, Plan) and _goes_past_custom_code(record):
        plan = f"the walker cannot undo codes that lie beyond {plan.entrance}"
    # Unwinders disagree on the size of a reserved code's instruction, and so on where the pc is.
    epilogs = [epilog.codes for epilog in record.epilogs] if part == "epilog" else []
    for code in chain(record.prolog, *epilogs):
        if code.step.kind == "reserved":
            plan = unknown_frame(code)
    if part == "body":
        return Site(part, plan, record.handler, record.handler_data)
    return Site(part, plan)


def _goes_past_custom_code(record: Record) -> bool:
    def goes_past(codes: Iterable[Code]) -> bool:
        rest = list(dropwhile(lambda code: code.step.kind != "custom", codes))[1:]
        return any(code.step.kind not in ("nop", "end", "end_c") for code in rest)

    prolog = (*record.phantom, *record.prolog)[::-1]
    return any(map(goes_past, {prolog, *(epilog.codes for epilog in record.epilogs)}))
