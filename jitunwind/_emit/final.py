"""The check of a function's final bytes, body and all, against its codes.

It raises where `verify` would say wrong. What is only unknown or ambiguous passes, and so does a
preserved register that the function does not give back, since no table could.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from jitunwind._analysis.compare import mismatches
from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.program import Program, Segment
from jitunwind._analysis.state import State
from jitunwind._analysis.values import Caller
from jitunwind._emit.ambiguity import callee_may_have_popped, other_ways_on, span_at
from jitunwind._emit.checked import begin_prolog, depth_of, uses_key_a
from jitunwind._emit.codes import UnwindCodes, replay
from jitunwind._emit.screen import is_harmless
from jitunwind._errors import UnwindError
from jitunwind._isa.steps import ALWAYS, CONDITIONS
from jitunwind._verify import verify_table
from jitunwind._verify.entries import Table
from jitunwind._verify.report import Finding, report_of
from jitunwind._xdata.block import Block
from jitunwind._xdata.codes import resolve, scan
from jitunwind._xdata.record import Epilog, Record

_MAX_TRIES = 8  # to get past what may be data, after which the function is let through
_PATCHED = "the code changed after it was described"
_UPDATE = "after a patch, call update_codes before reserve"


class Part(NamedTuple):
    """A function, or its hot or a cold part, at its offset in the emitter."""

    start: int
    code: bytes
    is_cold: bool
    epilogs: Sequence[UnwindCodes]
    epilog_starts: Sequence[int]  # within the part


class Callees(NamedTuple):
    """What is known of the routines that a function calls, by the offset of each call."""

    sp_changes: Mapping[int, int] | None = None
    stack_probes: Collection[int] = ()


def check_function(
    prolog: UnwindCodes, parts: Sequence[Part], origin: int, callees: Callees
) -> None:
    """Errors count their offset from `origin`."""
    first = parts[0]
    can_screen = len(parts) == 1 and not (first.is_cold or callees.sp_changes)
    if can_screen and is_harmless(first.code, prolog, first.epilogs, first.epilog_starts):
        return
    if not first.is_cold and _signs_with_key_a(prolog, first.code) != prolog.signs_with_key_a:
        raise UnwindError(f"{_PATCHED}: it signs lr with the other key; {_UPDATE}", offset=0)
    program = _program(prolog, parts, callees)
    table = _table(program, prolog, parts)
    if not (findings := _findings(table)):
        return
    _check_patches(prolog, parts, origin)
    refusal = None
    for _ in range(_MAX_TRIES):
        if not (fault := _first_fault(findings, table, first.start, _entry_state(prolog))):
            return
        finding, walk = fault
        at, advice = _culprit(finding.offset, table, walk)
        cause = f"{finding.message}; {advice}"
        if at != finding.offset:
            cause = f"`{program.instruction_at(at).text}` makes the table wrong at {cause}"
        if at < origin:
            error = UnwindError(cause, place=f"offset {at - first.start:#x} of the hot part")
        else:
            error = UnwindError(cause, offset=at - origin)
        refusal, jumps = refusal or error, other_ways_on(at, finding.offset, table, walk)
        if jumps.items() <= program.jumps.items():
            raise refusal
        program.jumps = {**program.jumps, **jumps}
        findings = _findings(table)


def _first_fault(
    findings: Sequence[Finding], table: Table, start: int, state: State
) -> tuple[Finding, Walk] | None:
    """The first that has no excuse, and the walk that shows how it comes about."""
    if not findings or findings[0].verdict != "wrong":
        return None
    setting = Setting(table.program, lambda at: each.extent if (each := table.at(at)) else None)
    walk = Walk(replace(setting, careful=True)).enter(start, state)
    if excused := _not_given_back(walk) - table.entries[0].rules.body.saved.keys() - table.excused:
        table.excused |= excused
        findings = _findings(table)
    for each in findings:
        if each.verdict == "wrong" and not callee_may_have_popped(each.offset, table, walk):
            return each, walk
    return None


def _entry_state(prolog: UnwindCodes) -> State:
    return begin_prolog(prolog.scope.arch, prolog.scope.parent).state


def _signs_with_key_a(prolog: UnwindCodes, code: bytes) -> bool:
    arch, parent = prolog.scope.arch, prolog.scope.parent
    if parent and parent.key:
        return parent.key == "A"
    return any(uses_key_a(arch.lift(raw)) for raw in arch.each_instruction(code[: prolog.length]))


def _program(prolog: UnwindCodes, parts: Sequence[Part], callees: Callees) -> Program:
    arch, unlinked = prolog.scope.arch, dict[int, int | None]()
    for part in parts:
        for epilog, at in zip(part.epilogs, part.epilog_starts, strict=True):
            # A tail branch whose field is zero waits for a relocation.
            last = at + len(epilog.machine_code or b"")
            if arch.instruction_at(part.code, last).distance in (0, arch.pc_ahead):
                unlinked[part.start + last] = None
    segments = [Segment(part.start, part.code) for part in parts]
    return Program(
        arch,
        segments,
        relocated=unlinked,
        partial=True,
        helper_calls=callees.sp_changes,
        stack_probes=callees.stack_probes,
    )


def _table(program: Program, prolog: UnwindCodes, parts: Sequence[Part]) -> Table:
    """Cuts and the choice of form change no rule, so each part is one record of any size."""
    arch, codes, inherited = program.arch, prolog.decoded(), prolog.scope.phantom[::-1]
    blocks, records = [], []
    for start, code, is_cold, epilogs, starts in parts:
        decoded = {epilog: resolve(arch, scan(arch, epilog.stored())) for epilog in set(epilogs)}
        scopes = tuple(
            Epilog(at, at + epilog.length, decoded[epilog], _condition_of(epilog))
            for epilog, at in zip(epilogs, starts, strict=True)
        )
        own, phantom = ((), inherited + codes) if is_cold else (codes, inherited)
        is_fragment = is_cold or bool(inherited)
        records.append(Record(len(code), own, phantom, scopes, is_fragment=is_fragment))
        blocks.append(Block(arch.name, start, start + len(code), xdata=b""))
    table, parent = Table(program, blocks, records, may_continue=True), prolog.scope.parent
    if parent and depth_of(parent) is not None and not parts[0].is_cold:
        table.entered_in[parts[0].start] = _entry_state(prolog)
    return table


def _condition_of(epilog: UnwindCodes) -> str | None:
    return None if epilog.scope.condition == ALWAYS else CONDITIONS[epilog.scope.condition]


def _findings(table: Table) -> Sequence[Finding]:
    reports = verify_table(table).items()
    placed = (table.entries[n].placed(each) for n, report in reports for each in report.findings)
    return report_of(placed).findings


def _check_patches(prolog: UnwindCodes, parts: Sequence[Part], origin: int) -> None:
    """An instruction that changed after its code was added must still agree with that code."""
    try:
        if not parts[0].is_cold:
            prolog = replay(prolog, None, parts[0].code, parts[0].start - origin)
        for start, code, _, epilogs, starts in parts:
            for epilog, at in zip(epilogs, starts, strict=True):
                replay(epilog, prolog, code[at : at + epilog.length], start + at - origin)
    except UnwindError as error:
        raise UnwindError(f"{_PATCHED}: {error.cause}; {_UPDATE}", offset=error.offset) from None


def _not_given_back(walk: Walk) -> frozenset[str]:
    """The preserved registers that the function never puts back, or returns without."""
    program = walk.setting.program
    put_back = {
        name
        for source, _, state, _ in walk.trail
        if source is not None
        for name in program.instruction_at(source).writes
        if state.facts.get(name) == Caller(name)
    }
    returns = [each.state for each in walk.exits.values() if each.kind == "return"]
    kept = {name for name in put_back if all(s.facts.get(name) == Caller(name) for s in returns)}
    return program.arch.preserved - kept - {program.arch.link}


def _culprit(pc: int, table: Table, walk: Walk) -> tuple[int, str]:
    """The instruction that makes the table wrong at `pc`, and what its JIT should have done."""
    source, after = next(_failing_arrivals(pc, table, walk), (None, None))
    if source is None or after is None:
        if table.program.instruction_at(pc).leaves:
            return pc, "only an epilog may leave a frame, and it starts with add_epilog"
        return pc, "each instruction that builds or releases the frame needs its add_code"
    instruction, before = table.program.instruction_at(source), walk.states[source]
    if instruction.flow in ("branch", "jump", "computed"):
        if _part_at(source, table) == "body":
            return source, "the body may not branch into the prolog or the middle of an epilog"
        return pc, "where a branch arrives with less than the whole frame, call add_epilog"
    if instruction.flow == "call" and table.program.arch.link in after.lost:
        return source, "a function that calls must save lr in its prolog, with add_code"
    is_innocent = (before.sp, set(before.slots)) == (after.sp, set(after.slots))
    if is_innocent and _part_at(pc, table) == "epilog":
        return pc, "the body must leave the frame as the codes of the epilog take it to be"
    restores = any(after.facts.get(name) == Caller(name) for name in instruction.writes)
    releases = after.sp is not None and (before.sp is None or after.sp > before.sp)
    if releases or restores:
        return source, "call add_epilog before the epilog that this is part of"
    return source, "only the prolog may change the frame, with an add_code for each instruction"


def _part_at(pc: int, table: Table) -> str:
    return span.part if (span := span_at(pc, table)) else "body"


def _failing_arrivals(pc: int, table: Table, walk: Walk) -> Iterator[tuple[int | None, State]]:
    entry = table.at(pc) or table.entries[0]
    with suppress(UnwindError):
        rule = entry.rules.at(pc - entry.start).rule
        for source, _, state, _ in (each for each in walk.trail if each.pc == pc):
            if any(each.register not in table.excused for each in mismatches(state, rule)):
                yield source, state
