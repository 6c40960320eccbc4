"""Check the unwind info in a file against its code, at every instruction."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._cli import console, selection
from jitunwind._cli.verdicts import reports_on
from jitunwind._verify.report import Report


class _Result(NamedTuple):
    """The report on one entry."""

    binary: Binary
    entry: UnwindEntry
    report: Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--calls-only",
        action="store_true",
        help="check only the calls, which is all that exceptions need",
    )


def run(options: argparse.Namespace) -> int:
    file = selection.load(selection.read(options), options)
    lists = selection.chosen([(binary, binary.entries) for binary in file.binaries], options)
    groups: dict[str, list[_Result]] = {"proved": [], "wrong": [], "unknown": []}
    for binary, entries in zip(file.binaries, lists, strict=True):
        reports = reports_on(binary, entries, calls_only=options.calls_only)
        for entry, report in zip(entries, reports, strict=True):
            groups[report.verdict].append(_Result(binary, entry, report))
    proved, wrong, unknown = groups.values()
    # What matters most comes last, where it stays on the screen.
    listed = [each for each in proved if each.report.unreached] + unknown + wrong
    if options.json:
        result = {"proved": len(proved), "wrong": _as_json(wrong), "unknown": _as_json(unknown)}
        if unreached := _unreached_as_json(listed):
            result["unreached"] = unreached
        console.show([json.dumps(result)])
    else:
        counts = ", ".join(f"{len(group)} {verdict}" for verdict, group in groups.items())
        summary = selection.summary(file, sum(map(len, lists)))
        console.show([*_as_text(listed), f"{summary}: {counts}"])
    return selection.status(file, has_faults=bool(wrong))


def _as_text(results: Sequence[_Result]) -> Iterator[str]:
    for binary, entry, report in results:
        yield selection.title(binary, entry)
        for each in report.findings:
            reach = "" if each.affects_call else " (no call is affected)"
            yield f"  {each.verdict} at {each.offset:+#x}: {each.message}{reach}"
        for gap in _unreached(entry, report):
            yield f"  not reached from {gap['offset']:+#x} to {gap['end']:+#x}"


def _as_json(results: Sequence[_Result]) -> list[dict[str, object]]:
    return [
        selection.identity(binary, entry)
        | {"offset": report.findings[0].offset, "message": report.findings[0].message}
        | {"findings": [asdict(finding) for finding in report.findings]}
        for binary, entry, report in results
    ]


def _unreached_as_json(results: Sequence[_Result]) -> list[dict[str, object]]:
    return [
        selection.identity(binary, entry) | {"ranges": _unreached(entry, report)}
        for binary, entry, report in results
        if report.unreached
    ]


def _unreached(entry: UnwindEntry, report: Report) -> list[dict[str, int]]:
    """Counted from the entry's start, as the findings are."""
    start = 0 if entry.fde else entry.start or 0
    return [{"offset": gap.start - start, "end": gap.stop - start} for gap in report.unreached]
