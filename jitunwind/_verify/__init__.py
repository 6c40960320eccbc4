"""A static check, with no emulator, that unwind info is right at every instruction."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from jitunwind._analysis.flow import sp_change
from jitunwind._analysis.program import code_bytes, single_function
from jitunwind._errors import UnwindError
from jitunwind._isa import architecture
from jitunwind._isa.steps import Step
from jitunwind._rules import Rules
from jitunwind._rules.premises import checked_helper_calls
from jitunwind._verify.entries import Table, TableEntry
from jitunwind._verify.function import FunctionCheck, Outcome
from jitunwind._verify.report import Finding, Report, doubted, first_few, report_of
from jitunwind._verify.rules import verify_rules
from jitunwind._xdata.block import Block, block_list

# Checks the functions that start with the entries of these indexes, in their order.
Checker = Callable[[list[int]], Iterable[Outcome]]


def verify(
    code: bytes, blocks: Iterable[Block] | Rules, *, helper_calls: Mapping[int, int] | None = None
) -> Report:
    """Checks, without an emulator, that blocks or rules recover the caller at every instruction.

    Rules are checked with the options that they were made with, and under the assumptions of
    `analyze`, so not for whether the function returns as it was called. With rules, a call may be
    the last instruction, and a wrong `key` or `depth` is wrong. A preserved register that is said
    to be gone is unknown, and so is one that is listed but not preserved.

    Args:
        code: The function's bytes, from which all offsets count.
        blocks: Its blocks, from any producer, or its `Rules`. A cold part is proved only together
            with its function: put its code behind the hot part's, and its blocks too, each moved
            there by `Block.shifted`.
        helper_calls: Maps the offset of a call to how far its callee moves sp. Negative allocates.
            For rules, it adds to their own.

    Returns:
        A report, which is true only if the function is proved. A block that does not decode, or a
        wrong length, is a finding and no error.

    Raises:
        UnwindError: There is no block, or an argument is of the wrong kind.
    """
    if isinstance(blocks, Rules):
        premises = blocks._premises
        calls = {**premises.helper_calls, **checked_helper_calls(helper_calls)}
        return verify_rules(code_bytes(code), blocks, replace(premises, helper_calls=calls))
    if not (blocks := block_list(blocks)):
        raise UnwindError("there must be at least one block to verify")
    program = single_function(architecture(blocks[0].arch), code, helper_calls)
    table, findings, unreached = Table(program, blocks), list[Finding](), list[range]()
    for index, report in verify_table(table).items():
        findings += map(table.entries[index].placed, report.findings)
        unreached += report.unreached
    if min(block.start for block in blocks):
        findings.append(Finding("unknown", 0, "no block covers the start of the code"))
    return report_of(findings, sorted(unreached, key=lambda gap: gap.start))


def check_function(table: Table, index: int) -> Outcome:
    return FunctionCheck(table, table.entries[index]).outcome()


def verify_table(
    table: Table, *, only: Collection[int] | None = None, checker: Checker | None = None
) -> dict[int, Report]:
    """The report on each block, by its index. Its findings count from the block's start."""
    entries = table.entries
    chosen = entries if only is None else [entries[index] for index in sorted(only)]
    outcomes: dict[int, Outcome] = {}

    def check(candidates: list[TableEntry]) -> None:
        starts = [e.index for e in candidates if e.starts_function and e.index not in outcomes]
        found = checker(starts) if checker else (check_function(table, index) for index in starts)
        outcomes.update(zip(starts, found, strict=True))

    check(chosen)
    has_ignored_code = any(outcome.has_ignored_code for outcome in outcomes.values())
    if only is not None and (has_ignored_code or any(e.record.is_fragment for e in chosen)):
        check(entries)  # only another entry can lead there: a region's parent, or a funclet
    _recheck_with_hidden_parts(table, outcomes)
    return _reports(table, chosen, list(outcomes.values()))


def _recheck_with_hidden_parts(table: Table, outcomes: dict[int, Outcome]) -> None:
    """Only the whole table shows where funclets resume, and which fragments nothing leads to."""
    owners = {index: first for first, outcome in outcomes.items() for index in outcome.unreached}
    resumed = set()
    for address in (address for outcome in outcomes.values() for address in outcome.resumes):
        if (entry := table.at(address)) and entry.start != address and entry.index in owners:
            resumed.add(owners[entry.index])
    hidden = {first: list[TableEntry]() for first in resumed if outcomes[first].has_ignored_code}
    for family in (entry.family for entry in table.entries if entry.family[0] is entry):
        owner_of: dict[tuple[Step, ...], int] = {}  # the latest function that had each frame
        for entry in family if len(family) > 1 else ():
            if entry.index in owners:
                owner_of[entry.frame] = owners[entry.index]
            elif entry.usable and entry.frame in owner_of:
                hidden.setdefault(owner_of[entry.frame], []).append(entry)
    for first, others in hidden.items():
        way_in = "a funclet" if first in resumed else None
        outcomes[first] = FunctionCheck(table, table.entries[first], others, way_in).outcome()


def _reports(table: Table, chosen: list[TableEntry], outcomes: list[Outcome]) -> dict[int, Report]:
    unreached = {index: gaps for each in outcomes for index, gaps in each.unreached.items()}
    for entry in chosen:
        if entry.usable and entry.index not in unreached:
            outcomes.append(_check_orphan(table, entry))
            unreached |= outcomes[-1].unreached
    findings: dict[int, list[Finding]] = {entry.index: list(entry.findings) for entry in chosen}
    for outcome in outcomes:
        for index, finding in outcome.findings:
            findings.get(index, []).append(finding)
    for entry in _helpers(table, [entry for entry in chosen if findings[entry.index]]):
        doubt = "its callers expect it to move sp"
        findings[entry.index] = [doubted(each, doubt) for each in findings[entry.index]]
    return {
        index: report_of(first_few(found), unreached.get(index, ()))
        for index, found in findings.items()
    }


def _check_orphan(table: Table, entry: TableEntry) -> Outcome:
    """A region without its function can still contradict its own phantom prolog."""
    outcome = FunctionCheck(table, entry).outcome()
    if not entry.record.phantom:
        return outcome
    findings = [finding for index, finding in outcome.findings if index == entry.index]
    if not table.program.partial:
        findings = [doubted(each, "if it is entered at its start") for each in findings]
    cause = "no function here leads to this region, so its phantom prolog is unchecked"
    own = [(entry.index, finding) for finding in (Finding("unknown", 0, cause), *findings)]
    return Outcome(own, {entry.index: outcome.unreached[entry.index]}, [], False)


def _helpers(table: Table, suspects: list[TableEntry]) -> list[TableEntry]:
    """Those that are called by an instruction whose code says that it moves sp."""
    program = table.program
    wanted = {entry.start: entry for entry in suspects if sp_change(program, entry.start)}
    coded = (pc for entry in table.entries for pc, _ in entry.claims())
    helpers: list[TableEntry] = []
    while wanted and (pc := next(coded, None)) is not None:
        instruction = program.instruction_at(pc)
        if instruction.flow == "call" and (target := program.target_of(pc, instruction)) in wanted:
            helpers.append(wanted.pop(target))
    return helpers
