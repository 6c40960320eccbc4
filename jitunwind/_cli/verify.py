"""Check the unwind info of a PE image or a COFF object against its code, at every instruction."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._cli import console, selection, workers
from jitunwind._verify import verify_table
from jitunwind._verify.entries import Table
from jitunwind._verify.function import Outcome
from jitunwind._verify.report import Finding, Report, report_of

add_arguments = selection.add_arguments

_Group = list[tuple[UnwindEntry, Report]]


def run(options: argparse.Namespace) -> int:
    binary, entries = selection.load(selection.read(options), options)
    groups = judge(binary, entries)
    proved, wrong, unknown = groups["proved"], groups["wrong"], groups["unknown"]
    # What matters most comes last, where it stays on the screen.
    listed = [(entry, report) for entry, report in proved if report.unreached] + unknown + wrong
    if options.json:
        result = {"proved": len(proved), "wrong": _as_json(wrong), "unknown": _as_json(unknown)}
        if unreached := _unreached_as_json(listed):
            result["unreached"] = unreached
        console.show([json.dumps(result)])
    else:
        counts = ", ".join(f"{len(group)} {verdict}" for verdict, group in groups.items())
        console.show([*_as_text(listed), f"{selection.summary(binary, entries)}: {counts}"])
    return 1 if wrong else 0


def judge(binary: Binary, entries: Sequence[UnwindEntry]) -> dict[str, _Group]:
    sound = {entry.index for entry in entries if entry.index is not None and not entry.problem}
    records = (entry.record for entry in binary.entries if entry.index is not None)
    table = Table(binary.program, binary.blocks, records)

    def check(starts: list[int]) -> Iterator[Outcome]:
        with workers.checking(table, starts) as outcomes, console.progress(len(starts)) as advance:
            for outcome in outcomes:
                yield outcome
                advance()

    reports = verify_table(table, only=sound, checker=check)
    groups: dict[str, _Group] = {"proved": [], "wrong": [], "unknown": []}
    for entry in entries:
        if entry.index is None or entry.problem:
            report = report_of([Finding("wrong", 0, entry.problem or "")])
        else:
            report = reports[entry.index]
        groups[report.verdict].append((entry, report))
    return groups


def _as_text(group: _Group) -> Iterator[str]:
    for entry, report in group:
        yield selection.title(entry)
        for each in report.findings:
            yield f"  {each.verdict} at {each.offset:+#x}: {each.message}"
        for gap in _unreached(entry, report):
            yield f"  not reached from {gap['offset']:+#x} to {gap['end']:+#x}"


def _as_json(group: _Group) -> list[dict[str, object]]:
    return [
        selection.identity(entry)
        | {"offset": report.findings[0].offset, "message": report.findings[0].message}
        | {"findings": [asdict(finding) for finding in report.findings]}
        for entry, report in group
    ]


def _unreached_as_json(group: _Group) -> list[dict[str, object]]:
    return [
        selection.identity(entry) | {"ranges": _unreached(entry, report)}
        for entry, report in group
        if report.unreached
    ]


def _unreached(entry: UnwindEntry, report: Report) -> list[dict[str, int]]:
    """Counted from the entry's start, as the findings are."""
    start = entry.start or 0
    return [{"offset": gap.start - start, "end": gap.stop - start} for gap in report.unreached]
