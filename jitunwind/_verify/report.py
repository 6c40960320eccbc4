"""What the verifier says."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from jitunwind._analysis.compare import Mismatch
from jitunwind._analysis.program import Program

Verdict = Literal["proved", "wrong", "unknown"]
_MAX_FINDINGS = 20  # of each verdict, in one entry


@dataclass(frozen=True, slots=True)
class Finding:
    """One place that is wrong, or that could not be checked.

    Attributes:
        verdict: `"wrong"` or `"unknown"`, as for a `Report`.
        offset: The first pc at which unwinding fails, so the instruction at fault is usually the
            one before it.
        message: The whole finding in words.
        instruction: The one at that pc, or `None`.
        expected: Where the caller's value really is, or `None` if no one value is at fault.
        found: Where the blocks or rules say that it is, or `None` likewise.
        affects_call: `False` if the finding harms no exception and no backtrace from a call, but
            only a profiler, a debugger or a signal that stops there.
    """

    verdict: Verdict
    offset: int
    message: str
    instruction: str | None = None
    expected: str | None = None
    found: str | None = None
    affects_call: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        return f"offset {self.offset:#x}: {self.message}"


@dataclass(frozen=True, slots=True)
class Report:
    """What `verify` says of a function. It is true in an `if` only when proved, and prints in full.

    Attributes:
        verdict: One of these:

            - `"proved"`: unwinding is right at every instruction, and there are no findings.
            - `"wrong"`: on some path, unwinding is certain to give a wrong caller, or the function
              does not return as it was called.
            - `"unknown"`: there is neither a proof nor such a path. A finding says what is missing.

        findings: The wrong ones and then the unknown ones, each by offset. A block has at most 20
            of each.
        unreached: The ranges of offsets that no known path leads to, and that are neither padding
            nor known to be data. If one holds a second entry point, `"proved"` does not cover it.
    """

    verdict: Verdict
    findings: tuple[Finding, ...]
    unreached: tuple[range, ...] = field(default=(), compare=False)

    def __bool__(self) -> bool:
        """True only if proved, so that `assert verify(...)` means what it says."""
        return self.verdict == "proved"

    def __str__(self) -> str:
        gaps = (f"offsets {gap.start:#x}..{gap.stop:#x}: not reached" for gap in self.unreached)
        return "\n  ".join([self.verdict, *map(str, self.findings), *gaps])


def doubted(finding: Finding, doubt: str) -> Finding:
    return replace(finding, verdict="unknown", message=f"{doubt}: {finding.message}")


def mismatch_at(program: Program, pc: int, where: str, mismatch: Mismatch) -> Finding:
    name, expected, found, is_certain = mismatch
    subject = f"the caller's {name}" if name else "every saved register"
    subject = "the return address" if name == program.arch.link else subject
    text = program.instruction_at(pc).text
    message = f"`{text}`: {where}, {subject} is {expected}, but is said to be {found}"
    return Finding("wrong" if is_certain else "unknown", pc, message, text, expected, found)


def first_few(findings: list[Finding]) -> Iterable[Finding]:
    for verdict in ("wrong", "unknown") if findings else ():
        at_offset = {each.offset: each for each in findings[::-1] if each.verdict == verdict}
        yield from (at_offset[offset] for offset in sorted(at_offset)[:_MAX_FINDINGS])


def report_of(findings: Iterable[Finding], unreached: Iterable[range] = ()) -> Report:
    ordered = sorted(findings, key=lambda finding: (finding.verdict != "wrong", finding.offset))
    return Report(ordered[0].verdict if ordered else "proved", tuple(ordered), tuple(unreached))
