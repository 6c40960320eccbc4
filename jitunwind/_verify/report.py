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

    `message` says it all. For a wrong rule, `expected` is where the caller's value really is before
    `instruction` runs, and `found` is where the table says that it is. Unless it `affects_call`, it
    harms only a profiler, a debugger or a signal that stops there, and no exception.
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
    """The verdict is that of the first finding: wrong ones come first. With none, it is proved.

    `unreached` lists the offsets that no known path leads to, and that are not known to be data.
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
