"""The table under test, and what can be wrong with its entries whatever the code does."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from jitunwind._analysis.flow import LONGEST_HELPER
from jitunwind._analysis.program import Program
from jitunwind._analysis.state import State
from jitunwind._errors import UnwindError
from jitunwind._isa.steps import VL_EIGHTH, Code, Step
from jitunwind._verify.report import Finding
from jitunwind._xdata.block import Block
from jitunwind._xdata.packed import hazard
from jitunwind._xdata.record import Record
from jitunwind._xdata.rules import BlockRules

_NO_RECORD = Record(0, (), (), ())


class TableEntry:
    """A block whose `start` and `end` are addresses in a program."""

    def __init__(self, program: Program, block: Block, index: int, record: Record | None) -> None:
        self.index, self.start, self.end = index, block.start, block.end
        self.extent = range(block.start, block.end)
        self.family = [self]  # a function and the fragments that follow it
        self.findings: list[Finding] = []
        try:
            self.record = record or block.decode()
        except UnwindError as error:
            self.record = _NO_RECORD
            self.findings.append(Finding("wrong", 0, error.cause))
        self.rules = BlockRules(program.arch, self.record)
        if not self.findings and (cause := self._bad_extent(program)):
            self.findings.append(Finding("wrong", 0, cause))
        self.usable = not self.findings
        if self.usable and block.packed and (risk := hazard(program.arch, block.packed)):
            self.findings.append(Finding("wrong" if risk.certain else "unknown", 0, risk.reason))

    @property
    def starts_function(self) -> bool:
        """MSVC gives a fragment with a whole prolog to a function whose first part needs none."""
        record = self.record
        return self.usable and not record.phantom and bool(record.prolog or not record.is_fragment)

    @cached_property
    def frame(self) -> tuple[Step, ...]:
        return tuple(code.step for code in (*self.record.phantom, *self.record.prolog))

    @property
    def phantom_size(self) -> int:
        steps = (code.step for code in self.record.phantom)
        return sum(step.size * (VL_EIGHTH if step.scalable else 1) for step in steps)

    def placed(self, finding: Finding) -> Finding:
        """With its offset counted from the start of the code, and not of the block."""
        return replace(finding, offset=self.start + finding.offset)

    def special_codes(self) -> Iterator[Code]:
        """The custom and reserved ones."""
        yield from (code for code, _ in self.rules.body.special)
        for epilog in self.record.epilogs:
            yield from [code for code in epilog.codes if code.step.kind in ("custom", "reserved")]

    def claims(self) -> Iterator[tuple[int, int]]:
        """The address of each instruction with a plain allocation code, and its change of sp."""
        for span in self.rules:
            step = span.code.step if span.code else Step("nop")
            if step.size and not step.registers and not step.scalable:
                yield self.start + span.start, -step.size if span.part == "prolog" else step.size

    def _bad_extent(self, program: Program) -> str | None:
        length, segment = self.record.length, program.segment_at(self.start)
        room = segment.address + len(segment.data) - self.start if segment else 0
        if length != self.end - self.start:
            return f"wrong length: the record says {length}, not {self.end - self.start}"
        if not 0 < length <= room:
            return f"wrong length: the record says {length}, but {room} bytes of code follow"
        if self.record.epilogs and self.record.epilogs[0].start < self.rules.prolog_length:
            return "an epilog starts before the prolog has ended"
        if self.start % program.arch.unit:
            return "the block does not start at an instruction"
        return None


class Table:
    """All blocks of a program. A reader that has decoded them may pass their `records`.

    If a function `may_continue`, it is excused for going on in code that is not here.
    """

    def __init__(
        self,
        program: Program,
        blocks: Iterable[Block],
        records: Iterable[Record | None] = (),
        *,
        may_continue: bool = False,
    ) -> None:
        self.program, self.may_continue, decoded = program, may_continue, iter(records)
        self.excused = frozenset[str]()  # registers that the caller is not meant to get back
        self.entered_in: dict[int, State] = {}  # where more is known than a phantom prolog says
        self.entries = [
            TableEntry(program, block, index, next(decoded, None))
            for index, block in enumerate(blocks)
        ]
        # A long function need not be read as a helper: its own check shows what it does to sp.
        long = (each for each in self.entries if each.usable and len(each.extent) > LONGEST_HELPER)
        program.callees.update(dict.fromkeys(entry.start for entry in long))
        self._in_order = sorted(self.entries, key=lambda entry: entry.start)
        self._starts = [entry.start for entry in self._in_order]
        for entry, following in pairwise(self._in_order):
            if not following.starts_function and following.usable:
                following.family = entry.family
                entry.family.append(following)
            if entry.end > following.start:
                cause = "wrong length: the block overlaps the next one"
                entry.findings.append(Finding("wrong", following.start - entry.start, cause))

    def at(self, address: int) -> TableEntry | None:
        index = bisect_right(self._starts, address) - 1
        return self._in_order[index] if index >= 0 and address < self._in_order[index].end else None
