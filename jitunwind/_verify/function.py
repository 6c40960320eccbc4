"""Compares the rules of one function's entries with the analysis of its code."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitunwind._analysis.flow import Walk
from jitunwind._analysis.function import Analysis, Guess
from jitunwind._analysis.paths import Setting
from jitunwind._analysis.state import entry_state, state_under
from jitunwind._analysis.values import Pointer
from jitunwind._verify.diagnosis import Diagnosis, faults
from jitunwind._verify.entries import Table, TableEntry
from jitunwind._verify.report import Finding, doubted


class Outcome(NamedTuple):
    """What the check of one function has found. Entries go by their indexes."""

    findings: list[tuple[int, Finding]]
    unreached: dict[int, list[range]]  # for each entry that was checked
    resumes: list[int]  # the addresses that it returns, as a catch funclet does
    has_ignored_code: bool  # which would matter if something led there


class FunctionCheck:
    """The function that starts with the entry `first`, through all entries that it runs into.

    `others` belong to it although no branch leads there. `way_in` names what else is known to lead
    into it.
    """

    def __init__(
        self,
        table: Table,
        first: TableEntry,
        others: Iterable[TableEntry] = (),
        way_in: str | None = None,
    ) -> None:
        self._table, self._program, self._first = table, table.program, first
        self._given, self._way_in = [first, *others], way_in
        self._near = dict.fromkeys(self._given)  # and those that the analysis has asked about
        self._shared: set[TableEntry] = set()  # other functions, into whose middle this one jumps
        self._no_return: set[int] = set()

    def outcome(self) -> Outcome:
        """A quick analysis shows most functions to be right. Only a careful one says why not."""
        analysis = self._analyze(careful=False)
        findings: list[tuple[int, Finding]] = []
        if not self._is_plainly_right(analysis):
            analysis, findings = self._diagnose()
        unreached = {}
        for entry in self._entries(analysis):
            unreached[entry.index] = analysis.unreached(entry.extent)
            findings += [(entry.index, each) for each in _judge_special_codes(entry, analysis)]
        result, exits = self._program.arch.result, analysis.whole.exits.values()
        results = [way_out.state.facts.get(result) for way_out in exits]
        resumes = [value.address for value in results if isinstance(value, Pointer)]
        has_ignored_code = not all(guess.fits for guess in analysis.guesses)
        return Outcome(findings, unreached, resumes, has_ignored_code)

    def _bounds(self, address: int) -> range | None:
        if (first := self._first).start <= address < first.end:
            return first.extent
        entry = self._table.at(address)
        if not entry or not entry.usable:
            return None
        if entry.record.is_fragment or (entry in self._shared and address != entry.start):
            self._near[entry] = None
            return entry.extent
        return None

    def _analyze(self, *, careful: bool) -> Analysis:
        first, arch = self._first, self._program.arch
        state = entry_state(arch)
        if first.record.phantom:
            state = state_under(arch, first.rules.at(0).rule, -first.phantom_size)
            state = self._table.entered_in.get(first.start, state)
        while True:
            claims = dict(claim for entry in self._near if careful for claim in entry.claims())
            count = len(self._near) if careful else None
            setting = Setting(self._program, self._bounds, careful, claims, self._no_return)
            analysis = Analysis(Walk(setting).enter(first.start, state))
            if not self._shares_more(analysis) and count in (None, len(self._near)):
                analysis.guess_gaps([entry.extent for entry in self._entries(analysis)])
                return analysis

    def _shares_more(self, analysis: Analysis) -> bool:
        count = len(self._shared)
        for kind, _, target in analysis.whole.exits.values():
            other = self._table.at(target) if kind == "jump" and target is not None else None
            if other and other.usable and other.start != target:
                self._shared.add(other)
        return len(self._shared) > count

    def _entries(self, analysis: Analysis) -> list[TableEntry]:
        states, given = analysis.whole.states.keys(), len(self._given)
        if len(self._near) == given:
            return self._given
        near = list(self._near)[given:]
        return self._given + [entry for entry in near if not states.isdisjoint(entry.extent[::2])]

    def _is_plainly_right(self, analysis: Analysis) -> bool:
        whole = analysis.whole
        if analysis.reached.doubts or whole.conditions:
            return False
        if any(self._way_to(guess, analysis) for guess in analysis.guesses if not guess.fits):
            return False
        state_at, unit = whole.states.get, self._program.arch.unit
        for entry in self._entries(analysis):
            origin = entry.start
            for start, end, _, rule, code, condition in entry.rules:
                if not code:
                    states = set(map(state_at, range(origin + start, origin + end, unit)))
                elif end - start > unit and state_at(origin + start + unit):
                    return False  # the code is wider than its instruction
                else:
                    states = {state_at(origin + start)}
                for state in states:
                    if state and (condition or faults(state, rule)):
                        return False
        diagnosis = Diagnosis(self._table, self._first)
        diagnosis.judge_exits(whole)
        return not diagnosis.findings

    def _judge_reached(self) -> tuple[Analysis, Diagnosis]:
        while True:
            analysis = self._analyze(careful=True)
            diagnosis = Diagnosis(self._table, self._first)
            if (call := diagnosis.judge(analysis.reached)) is None:
                return analysis, diagnosis
            self._no_return.add(call)

    def _diagnose(self) -> tuple[Analysis, list[tuple[int, Finding]]]:
        analysis, diagnosis = self._judge_reached()
        if diagnosis.is_wrong and (calls := diagnosis.calls_that_need_not_return(analysis.reached)):
            self._no_return |= calls
            if not self._judge_reached()[1].is_wrong:
                doubt = "if every call returns"
                return analysis, [(at, doubted(each, doubt)) for at, each in diagnosis.findings]
        for guess in analysis.guesses:
            way_in = self._way_to(guess, analysis)
            if (way_in or guess.fits) and not diagnosis.findings:
                diagnosis.judge_guess(guess, way_in or "a branch not seen here")
        return analysis, diagnosis.findings

    def _way_to(self, guess: Guess, analysis: Analysis) -> str | None:
        """What may lead to the start of a guess. If nothing does, it is taken for data."""
        whole, entry = analysis.whole, self._table.at(guess.start) or self._first
        if guess.start in whole.data and not guess.reads_as_code:
            return None
        if way_in := guess.way_in or self._way_in or analysis.way_in:
            return way_in
        if entry.record.handler is not None or self._first.record.handler is not None:
            return "its handler"
        new = guess.walk.states.keys() - whole.states.keys()
        has_scope = any(entry.start + epilog.start in new for epilog in entry.record.epilogs)
        is_routine = guess.start in whole.taken and not new.isdisjoint(guess.walk.exits)
        if has_scope or (is_routine and guess.reads_as_code):
            return "an address or a scope"
        is_whole_block = guess.start == entry.start and guess.reads_as_code
        return "a branch not seen here" if is_whole_block else None


def _judge_special_codes(entry: TableEntry, analysis: Analysis) -> Iterator[Finding]:
    for code in entry.special_codes():
        exits = analysis.reached.exits.values()
        if code.step.kind == "reserved":
            cause = f"{code.raw.hex(' ')} is a reserved code, on which unwinders disagree"
            yield Finding("wrong", 0, cause)
        elif code.name == "clear_unwound_to_call":
            continue
        elif any(each.kind == "return" and each.state.is_frameless for each in exits):
            cause = f"{code.name} says that this is no called function, but it returns"
            yield Finding("wrong", 0, cause)
        else:
            yield Finding("unknown", 0, f"what lies in a {code.name} cannot be told from the code")
