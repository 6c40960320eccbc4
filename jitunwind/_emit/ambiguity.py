"""Faults that rest on what the bytes cannot tell, so that the check must not refuse them.

A callee may pop its arguments or skip data that follows its call, and a jump table may not have
been filled in yet.
"""

import re
from collections import defaultdict

from jitunwind._analysis.paths import Paths
from jitunwind._emit.describe import Context
from jitunwind._rules.premises import Jump
from jitunwind._verify.entries import Table
from jitunwind._xdata.rules import Span

_MAX_DATA = 32  # bytes after a call, unless they are text
_TEXT = re.compile(rb"[\t\n\r -~]{4,}\0*")


def span_at(pc: int, table: Table) -> Span | None:
    entry = table.at(pc) or table.entries[0]
    return next((span for span in entry.rules if span.end > pc - entry.start), None)


def callee_may_have_popped(pc: int, table: Table, walk: Paths) -> bool:
    """Whether an epilog finds sp too low, after a call that was made with it that low."""
    span, body = span_at(pc, table), table.entries[0].rules.body
    is_free = Context(table.program.arch, body, in_epilog=False).sp_is_free
    if not (span and span.part == "epilog" and is_free and pc in walk.states):
        return False
    (base, depth), sp = span.rule.caller_sp, walk.states[pc].sp
    if base != "sp" or (sp is not None and sp >= -depth):
        return False
    before = _leading_to(pc, walk)
    at_calls = (each.state.sp for each in walk.trail if each.pc in walk.calls and each.pc in before)
    return any(sp is not None and sp < -depth for sp in at_calls)


def other_ways_on(culprit: int, pc: int, table: Table, walk: Paths) -> dict[int, Jump]:
    """Where jumps or a call would have to lead, for a culprit not to spoil the rule at `pc`."""
    program = table.program
    switches = {
        source
        for source, target, _, _ in walk.trail
        if source is not None and target not in walk.computed_targets
        if program.instruction_at(source).flow == "computed"
    }
    is_case = any(each.pc == pc and each.source in switches for each in walk.trail)
    if is_case or _is_in_table(culprit, walk):
        return dict.fromkeys(switches, ())
    return _past_data(culprit, table, walk)


def _past_data(culprit: int, table: Table, walk: Paths) -> dict[int, Jump]:
    program = table.program
    if (call := max((at for at in walk.calls if at < culprit), default=None)) is None:
        return {}
    start = call + program.instruction_at(call).size
    end = culprit + program.instruction_at(culprit).size
    if not walk.targets.difference(program.jumps.get(call, ())).isdisjoint(range(start, end)):
        return {}
    if _TEXT.fullmatch(program.read(start, end - start)):
        return {call: ()}
    # Slips are common here too, so it takes a sign of data before the code could go elsewhere.
    while end - start < _MAX_DATA:
        instruction = program.instruction_at(end)
        is_small_number = program.read(end, instruction.size).endswith(bytes(2))
        if not table.at(end) or not (instruction.flow in ("next", "invalid") or is_small_number):
            break
        if instruction.flow == "invalid" or is_small_number:
            return {call: ()}
        end += instruction.size
    return {}


def _is_in_table(pc: int, walk: Paths) -> bool:
    return any(
        case.index and case.index.checked and 0 <= pc - case.table < case.index.limit * case.width
        for case in walk.tables
    )


def _leading_to(pc: int, walk: Paths) -> set[int]:
    sources, found, pending = defaultdict(set), set[int](), [pc]
    for source, target, _, _ in walk.trail:
        if source is not None:
            sources[target].add(source)
    while pending:
        pending += (new := sources[pending.pop()] - found)
        found |= new
    return found
