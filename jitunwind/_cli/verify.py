"""Check the unwind info in a file against its code, at every instruction."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice

from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._binaries.directives import Line, directives, listing
from jitunwind._cli import console, selection
from jitunwind._cli.verdicts import missing_in, reports_on
from jitunwind._errors import UnwindError
from jitunwind._verify.report import Finding, Report, report_of

_MAX_FIXES = 100  # each takes an analysis, and a screenful


@dataclass(slots=True)
class _Result:
    """What is said about one entry, or about a function that lacks one."""

    binary: Binary
    entry: UnwindEntry
    report: Report
    end: int | None  # of its function; None if directives for it alone would not mend it
    fix: list[Line] | str | None = None  # its instructions and directives, or why there are none


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--calls-only",
        action="store_true",
        help="check only the calls, which is all that exceptions need",
    )


def run(options: argparse.Namespace) -> int:
    file, calls_only = selection.load(selection.read(options), options), options.calls_only
    found = [(it, [*it.entries, *missing_in(it, calls_only=calls_only)]) for it in file.binaries]
    groups: dict[str, list[_Result]] = {"proved": [], "wrong": [], "unknown": [], "missing": []}
    for binary, chosen in zip(file.binaries, selection.chosen(found, options), strict=True):
        for result in _results(binary, chosen, calls_only):
            groups["missing" if result.entry.length else result.report.verdict].append(result)
    proved, wrong, unknown, missing = groups.values()
    for result in islice(filter(_takes_directives, missing + wrong), _MAX_FIXES):
        result.fix = _fix(result.binary, result.entry.start or 0, result.end)
    # What matters most comes last, where it stays on the screen.
    listed = [each for each in proved if each.report.unreached] + unknown + wrong + missing
    if options.json:
        lists = {
            name: list(map(_as_json, groups[name])) for name in ("wrong", "unknown", "missing")
        }
        if unreached := _unreached_as_json(listed):
            lists["unreached"] = unreached
        console.show([json.dumps({"proved": len(proved), **lists})])
    else:
        counts = [f"{len(group)} {name}" for name, group in groups.items()][: 4 if missing else 3]
        summary = selection.summary(file, len(proved) + len(wrong) + len(unknown))
        lines = (line for result in listed for line in _as_text(result))
        console.show([*lines, f"{summary}: {', '.join(counts)}"])
    return selection.status(file, has_faults=bool(wrong or missing))


def _results(binary: Binary, chosen: Sequence[UnwindEntry], calls_only: bool) -> Iterator[_Result]:
    entries = [entry for entry in chosen if not entry.length]
    lacking = {entry.start: entry for entry in chosen if entry.length}
    ends = {entry.end for entry in lacking.values()}  # of entries that open too late
    reports = reports_on(binary, entries, calls_only=calls_only)
    for entry, report in zip(entries, reports, strict=True):
        end = None if entry.end in ends else entry.end or 0
        if whole := lacking.pop(entry.start, None):  # the entry is there, but too short
            size = (entry.end or 0) - (entry.start or 0)
            end = whole.end if whole.length > size else None
            finding = Finding("wrong", size, whole.problem or "", affects_call=whole.has_call)
            report = report_of([finding, *report.findings], report.unreached)
        yield _Result(binary, entry, report, end)
    yield from (_Result(binary, entry, report_of([]), entry.end) for entry in lacking.values())


def _takes_directives(result: _Result) -> bool:
    """A fragment is written with the function that it belongs to."""
    entry = result.entry
    is_fragment = entry.record and entry.record.is_fragment
    return entry.start is not None and result.end is not None and not is_fragment


def _fix(binary: Binary, start: int, end: int | None) -> list[Line] | str:
    size = binary.functions.get(start)  # a wrong entry may end too soon
    try:
        return directives(binary, start, start + size if size else end)
    except UnwindError as error:
        return error.cause if error.offset is None else f"at {error.offset:+#x}: {error.cause}"


def _as_text(result: _Result) -> Iterator[str]:
    entry = result.entry
    yield selection.title(result.binary, entry)
    if entry.length:
        yield f"  missing: {entry.problem}"
    for each in result.report.findings:
        reach = "" if each.affects_call else " (no call is affected)"
        yield f"  {each.verdict} at {each.offset:+#x}: {each.message}{reach}"
    for gap in _unreached(entry, result.report):
        yield f"  not reached from {gap['offset']:+#x} to {gap['end']:+#x}"
    if isinstance(result.fix, str):
        yield f"  no directives are suggested: {result.fix}"
    elif result.fix:
        yield "  these directives describe it:"
        yield from listing(result.fix)


def _as_json(result: _Result) -> dict[str, object]:
    entry, findings = result.entry, result.report.findings
    described = selection.identity(result.binary, entry) | {"message": entry.problem}
    if findings:
        described |= {"offset": findings[0].offset, "message": findings[0].message}
        described["findings"] = [asdict(finding) for finding in findings]
    if isinstance(result.fix, str):
        described["no_directives"] = result.fix
    elif result.fix:
        described["directives"] = [
            {"offset": address - result.fix[0].address, "instruction": text}
            | {"before": before, "after": after}
            for address, text, before, after in result.fix
            if before or after
        ]
    return described


def _unreached_as_json(results: list[_Result]) -> list[dict[str, object]]:
    return [
        selection.identity(it.binary, it.entry) | {"ranges": _unreached(it.entry, it.report)}
        for it in results
        if it.report.unreached
    ]


def _unreached(entry: UnwindEntry, report: Report) -> list[dict[str, int]]:
    """Counted from the entry's start, as the findings are."""
    start = 0 if entry.fde else entry.start or 0
    return [{"offset": gap.start - start, "end": gap.stop - start} for gap in report.unreached]
