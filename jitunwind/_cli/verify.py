"""Check the unwind info of a PE image or a COFF object against its code, at every instruction."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitunwind._check.verifier import verify_program
from jitunwind._cli import console, selection
from jitunwind._files.pdata import Binary, Entry

add_arguments = selection.add_arguments


class _Finding(NamedTuple):
    """What the verifier or the file's reader says about an entry. These are the keys in JSON."""

    verdict: str
    offset: int
    message: str
    instruction: str | None = None
    expected: str | None = None
    found: str | None = None


_Group = list[tuple[Entry, list[_Finding]]]


def run(options: argparse.Namespace) -> int:
    binary, entries = selection.load(options)
    groups = judge(binary, entries)
    proved, wrong, unknown = groups["proved"], groups["wrong"], groups["unknown"]
    if options.json:
        result = {"proved": len(proved), "wrong": _as_json(wrong), "unknown": _as_json(unknown)}
        console.show([json.dumps(result)])
    else:
        counts = ", ".join(f"{len(group)} {verdict}" for verdict, group in groups.items())
        # What matters most comes last, where it stays on the screen.
        console.show(
            [*_as_text(unknown + wrong), f"{selection.summary(binary, entries)}: {counts}"]
        )
    return 1 if wrong else 0


def judge(binary: Binary, entries: Sequence[Entry]) -> dict[str, _Group]:
    sound = {entry.index for entry in entries if entry.index is not None and not entry.problem}
    with console.progress(len(sound)) as advance:
        reports = verify_program(binary.program, only=sound, progress=advance)
    groups: dict[str, _Group] = {"proved": [], "wrong": [], "unknown": []}
    for entry in entries:
        if entry.index is None or entry.problem:
            groups["wrong"].append((entry, [_Finding("wrong", 0, entry.problem or "")]))
            continue
        report = reports[entry.index]
        findings = [
            _Finding(f.verdict, f.offset, f.message, f.instruction, f.expected, f.found)
            for f in report.findings
        ]
        groups[report.verdict].append((entry, findings))
    return groups


def _as_text(group: _Group) -> Iterator[str]:
    for entry, findings in group:
        yield selection.title(entry)
        yield from (f"  {each.verdict} at {each.offset:+#x}: {each.message}" for each in findings)


def _as_json(group: _Group) -> list[dict[str, object]]:
    return [
        selection.identity(entry)
        | {"offset": findings[0].offset, "message": findings[0].message}
        | {"findings": [finding._asdict() for finding in findings]}
        for entry, findings in group
    ]
