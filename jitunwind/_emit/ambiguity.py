"""Faults that rest on what the bytes cannot tell, so that the check must not refuse them.

A callee may pop its arguments or skip data that follows its call, and a jump table may not have
been filled in yet.
"""

import re
from collections import defaultdict

from jitunwind._analysis.compare import mismatches
from jitunwind._analysis.paths import Paths
from jitunwind._analysis.state import State
from jitunwind._emit.describe import Context
from jitunwind._rules import LEAF
from jitunwind._rules.premises import Jump
from jitunwind._verify.entries import Table
from jitunwind._xdata.rules import Span

_MAX_DATA = 32  # bytes after a call, unless they are text
_MAX_LITERAL = 8  # the same, where the function would work if they were code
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
    if culprit == pc and (span := span_at(pc, table)) and span.part == "epilog":
        # Under a frame pointer, what moves sp does no harm before an epilog counts on sp.
        movers = (at for at in _leading_to(pc, walk) if "sp" in program.instruction_at(at).writes)
        culprit = max((at for at in movers if at < pc), default=pc)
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
    room = _MAX_DATA
    if _works(table, walk):
        room = _MAX_LITERAL if _only_sets_pointer(culprit, table) else 0
    return {call: (end,)} if end - start <= room and table.at(end) else {}


def _is_in_table(pc: int, walk: Paths) -> bool:
    return any(
        case.index and case.index.checked and 0 <= pc - case.table < case.index.limit * case.width
        for case in walk.tables
    )


def _only_sets_pointer(pc: int, table: Table) -> bool:
    """Of all harm that data could do to a table, only this may leave the function working."""
    program, arch = table.program, table.program.arch
    sets_pointer = table.entries[0].rules.body.caller_sp.base in program.instruction_at(pc).writes
    return sets_pointer and not arch.touches(program.read(pc, 4)) & arch.bits["sp"]


def _works(table: Table, walk: Paths) -> bool:
    """Whether the function is left, and gives the caller its registers back wherever it must."""

    def is_restored(state: State) -> bool:
        return all(each.register in table.excused for each in mismatches(state.frame, LEAF))

    restored = {at for at, way_out in walk.exits.items() if is_restored(way_out.state)}
    return bool(restored) and not any(
        way_out.kind == "return" or ((span := span_at(at, table)) and span.part == "epilog")
        for at, way_out in walk.exits.items()
        if at not in restored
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
