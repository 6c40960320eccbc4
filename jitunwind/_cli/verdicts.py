"""Runs the verifier over the entries of one binary, be they blocks, FDEs or missing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._binaries.directives import without_advice
from jitunwind._binaries.missing import missing_entries
from jitunwind._cli import workers
from jitunwind._rules.premises import Premises
from jitunwind._verify import check_function, verify_table
from jitunwind._verify.entries import Table
from jitunwind._verify.function import Outcome
from jitunwind._verify.report import Finding, Report, report_of
from jitunwind._verify.rules import verify_function, verify_rules


def reports_on(
    binary: Binary, entries: Sequence[UnwindEntry], *, calls_only: bool = False
) -> list[Report]:
    sound = [entry for entry in entries if not entry.problem]
    reports = (_check_fdes if binary.has_cfi else _check_blocks)(binary, sound, calls_only)
    in_order = iter(list(reports))
    return [_bad_record(entry) if entry.problem else next(in_order) for entry in entries]


def missing_in(binary: Binary, *, calls_only: bool) -> Iterator[UnwindEntry]:
    """A stand-in for each entry that is missing, whose problem says why it is needed."""
    for start, end, message, has_call in missing_entries(binary):
        if has_call or not calls_only:
            names, place = binary.names.get(start, ()), binary.place_of(start)
            yield UnwindEntry(
                start, 0, message, names, place, length=end - start, has_call=has_call
            )


def _bad_record(entry: UnwindEntry) -> Report:
    return report_of(
        [Finding("unknown" if entry.is_unsupported else "wrong", 0, entry.problem or "")]
    )


def _check_blocks(binary: Binary, entries: list[UnwindEntry], calls_only: bool) -> Iterator[Report]:
    records = (entry.record for entry in binary.entries if entry.index is not None)
    table = Table(binary.program, binary.blocks, records)
    table.excused = binary.unpreserved

    def check(starts: list[int]) -> Iterator[Outcome]:
        size = sum(len(entry.extent) for index in starts for entry in table.entries[index].family)
        return workers.each_result(partial(check_function, table), starts, size)

    indexes = [entry.index for entry in entries if entry.index is not None]
    reports = verify_table(table, only=set(indexes), checker=check)
    for report in map(reports.__getitem__, indexes):
        yield _at_calls(report) if calls_only else report


def _at_calls(report: Report) -> Report:
    return report_of([each for each in report.findings if each.affects_call], report.unreached)


def _check_fdes(binary: Binary, entries: list[UnwindEntry], calls_only: bool) -> Iterator[Report]:
    size = sum(entry.fde.length for entry in entries if entry.fde)
    check = partial(_check_fde, binary, entries, calls_only)
    return workers.each_result(check, list(range(len(entries))), size)


def _check_fde(binary: Binary, entries: list[UnwindEntry], calls_only: bool, index: int) -> Report:
    entry = entries[index]
    if not (entry.fde and entry.fde.rules) or entry.start is None:
        return _bad_record(entry)
    rules = entry.fde.rules
    if rules._premises != Premises():  # JSON says what it takes for granted, as `analyze` is told
        report = verify_rules(
            binary.program.read(entry.start, rules.length), rules, rules._premises
        )
        return _at_calls(report) if calls_only else report
    # A compiler names the part that it splits off a function after that function.
    is_cold_part = ".cold" in (entry.name or "")
    is_called = entry.start in binary.functions or entry.start in binary.exported
    report = verify_function(
        binary.program,
        entry.start,
        rules,
        is_called=is_called and not is_cold_part,
        calls_only=calls_only,
    )
    findings = (replace(each, message=without_advice(each.message)) for each in report.findings)
    return report if binary.format == "JSON" else replace(report, findings=tuple(findings))
