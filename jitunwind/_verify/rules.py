"""Compares rules with the analysis of their code."""

import re
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache

from jitunwind._analysis.assumptions import analyses, entry_states, setting_for
from jitunwind._analysis.compare import LOST, Mismatch, mismatches, signature_of
from jitunwind._analysis.cover import reach
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Paths, Setting
from jitunwind._analysis.program import Program
from jitunwind._analysis.rules import ends_backtraces, states_to_unwind
from jitunwind._analysis.state import State, entered_under, entry_state
from jitunwind._analysis.values import Resume, Stack
from jitunwind._errors import UnwindError
from jitunwind._rules import LEAF, Rule, Rules
from jitunwind._rules.premises import Premises
from jitunwind._verify.report import Finding, Report, doubted, first_few, mismatch_at, report_of

_ADVICE = re.compile(r"(; | \(offset ).*")  # what a refusal says about the options of `analyze`


def verify_rules(code: bytes, rules: Rules, premises: Premises) -> Report:
    arch = rules._arch
    if len(code) != rules.length:
        cause = f"wrong length: the rules are for {rules.length} bytes, but {len(code)} are here"
        return report_of([Finding("wrong", 0, cause)])
    if ends_backtraces(arch, premises):
        cause = "this code has no caller, but its return address is not said to be gone"
        going_on = (at for at, rule in rules if rule.saved.get(arch.link, 0) is not None)
        return report_of(Finding("wrong", offset, cause) for offset in going_on)
    setting, entries = setting_for(arch, code, premises), entry_states(arch, premises)
    return _Check(entries, rules).report(setting)


def verify_function(
    program: Program, start: int, rules: Rules, *, is_called: bool, calls_only: bool
) -> Report:
    """For one function of a file, in a program that `works`. Offsets count from its start.

    Its rules tell its convention. One that is not known to be called may start inside a frame.
    """
    arch, extent = rules._arch, range(start, start + rules.length)
    code, first = program.read(start, rules.length), rules.at(0)
    flows = {arch.lift(raw).flow for raw in arch.each_instruction(code)}
    is_outermost = all(rule.saved.get(arch.link, 0) is None for _, rule in rules)
    if (calls_only and "call" not in flows) or (is_outermost and "return" not in flows):
        return report_of([])
    listed = {name for _, rule in rules for name, place in rule.saved.items() if place is not None}
    program = copy(program)
    program.arch = Premises(arch.preserved | listed).convention(arch)
    setting = Setting(program, lambda at: extent if at in extent else None, local_calls="inline")
    is_continued = not is_called and _fault(entry_state(program.arch), first)
    state = entered_under(program.arch, first if is_continued else LEAF)
    report = _Check({start: state}, rules, calls_only, is_told=False).report(setting)
    if "call" not in flows:
        unharmed = (replace(each, affects_call=False) for each in report.findings)
        report = report_of(unharmed, report.unreached)
    if is_continued and report:
        cause = "this code starts inside a frame, and what leads to it is not checked"
        return report_of([Finding("unknown", 0, cause)])
    return report


@dataclass(frozen=True)
class _Check:
    """One function's rules against its code."""

    entries: dict[int, State]
    rules: Rules
    calls_only: bool = False
    is_told: bool = True  # a user could state its conventions, which for a file's code none can

    @property
    def _start(self) -> int:
        return min(self.entries)

    def _rule(self, pc: int) -> Rule:
        return self.rules.at(pc - self._start)

    def report(self, setting: Setting) -> Report:
        if unaided := self._first_report(setting)[0]:
            return unaided
        # The rules may choose the frame of a landing pad, but that proves nothing about them.
        aided = replace(setting, may_start_in=lambda pc, state: not _fault(state, self._rule(pc)))
        report, walk = self._first_report(aided)
        if report:
            unless = "unless its landing pads belong to the calls that its rules suggest"
            report = report_of(doubted(each, unless) for each in unaided.findings)
        elif walk and (doubt := self._doubt_about_calls(walk, aided)):
            report = report_of(doubted(each, doubt) for each in report.findings)
        if self.calls_only or any(each.affects_call for each in report.findings):
            return report
        at_calls = replace(self, calls_only=True).report(setting)  # these may have been left out
        return report_of([*report.findings, *at_calls.findings[:1]])

    def _first_report(self, setting: Setting) -> tuple[Report, Paths | None]:
        """Proved if the rules fit any analysis of the code. A careful walk says why they do not."""
        start, findings, walk = self._start, list[Finding](), None
        try:
            for analysis in analyses(setting, self.entries):
                if not (found := self._findings(analysis.whole)):
                    gaps = analysis.unreached(range(start, start + self.rules.length))
                    gaps = [range(gap.start - start, gap.stop - start) for gap in gaps]
                    return report_of([], gaps), None
                if analysis.whole.setting.careful and not findings:
                    guessed = [doubted(each, "in code that no branch leads to") for each in found]
                    findings = self._findings(walk := analysis.reached) or guessed
        except UnwindError as refusal:
            walk = reach(replace(setting, careful=True), self.entries)[0]
            findings, offset = self._findings(walk), (refusal.offset or start) - start
            if all(each.offset != offset for each in findings):
                cause = refusal.cause if self.is_told else _ADVICE.sub("", refusal.cause)
                findings.append(Finding("unknown", offset, cause))
        return report_of(first_few(findings)), walk

    def _doubt_about_calls(self, walk: Paths, setting: Setting) -> str | None:
        """Where the rules give another frame after a call, they may know more about the callee."""
        no_return, moves = set(), {}
        for pc in walk.calls:
            after = pc + setting.program.instruction_at(pc).size
            if after - self._start < self.rules.length:
                rule, later = self._rule(pc), self._rule(after)
                state = after_call(walk.states[pc]).frame
                if not _fault(state, rule) and _fault(state, later):
                    no_return.add(pc)
                if rule.caller_sp.base == later.caller_sp.base == "sp" and rule != later:
                    moves[pc] = rule.caller_sp.offset - later.caller_sp.offset
        if no_return and self._first_report(replace(setting, no_return=no_return))[0]:
            return "if every call returns"
        if any(moves.values()) and not self.is_told:
            report, _ = self._first_report(replace(setting, claims=moves))
            return None if report.verdict == "wrong" else "unless a call has moved sp"
        return None

    def _findings(self, walk: Paths) -> list[Finding]:
        """One for each run of instructions that fail for the same register."""
        program, findings, failing = walk.setting.program, list[Finding](), None
        states = states_to_unwind(walk)
        for pc in sorted(walk.calls if self.calls_only else states):
            state, is_call = states[pc].frame, pc in walk.calls
            fault = self._call_fault(walk, pc, state) if is_call else _fault(state, self._rule(pc))
            if fault and self._may_be_meant(state, fault):
                fault = fault._replace(is_certain=False)
            if fault and failing != (fault.register, fault.is_certain):
                finding = mismatch_at(program, pc, "during this call" if is_call else "here", fault)
                findings.append(replace(finding, offset=pc - self._start, affects_call=is_call))
            elif fault and is_call and not findings[-1].affects_call:
                findings[-1] = replace(findings[-1], affects_call=True)
            failing = fault and (fault.register, fault.is_certain)
        return findings

    def _call_fault(self, walk: Paths, pc: int, state: State) -> Mismatch | None:
        program, rule = walk.setting.program, self._rule(pc)
        last = pc + program.instruction_at(pc).size - program.arch.unit  # what unwinders look up
        if not self.is_told:  # that it saves a scratch register does not mean that its callee does
            extra = program.arch.preserved - self.rules._arch.preserved
            state = state.changed(
                {each: None for each in extra if state.facts.get(each) != (each,)}
            )
        fault = _fault(state, rule) or _fault(state, self._rule(last))
        if fault and isinstance(rule.saved.get(fault.register), str):
            # Hand-written code may know which scratch registers its callee leaves alone.
            return _fault(walk.states[pc].frame, rule) or fault._replace(is_certain=False)
        return fault

    def _may_be_meant(self, state: State, fault: Mismatch) -> bool:
        if Resume in map(type, state.facts.values()):
            return True  # a subroutine's rule may lead to the function around it
        if self.is_told or fault.register in ("sp", state.arch.link):
            return False
        # Its callers may not need the register, as with what a compiler has outlined.
        is_given_up = fault.expected == LOST and fault.found.startswith("still")
        return is_given_up or fault.register not in self.rules._arch.preserved


@lru_cache(maxsize=1 << 12)
def _fault(state: State, rule: Rule) -> Mismatch | None:
    """Unlike Windows, a DWARF unwinder authenticates a return address, so its key matters too."""
    link = state.arch.link
    gone = [name for name in state.arch.preserved if rule.saved.get(name, name) is None]
    if link in gone or (gone and not mismatches(state, rule)):
        return Mismatch(link if link in gone else min(gone), "needed by the caller", "gone", False)
    for each in mismatches(state, rule):
        return each._replace(is_certain=True) if each.found == "signed" else each
    for name, location in rule.saved.items():
        if location is not None and name not in state.arch.tracked:
            return Mismatch(name, "not followed, since `preserved` leaves it out", "saved", False)
    signature = signature_of(state, rule)
    if signature and signature.key != rule.key:
        really, said = (f"signed with key {key}" for key in (signature.key, rule.key))
        return Mismatch(link, really, said, True)
    if signature and signature.modifier != Stack(0):
        said = "signed with the caller's sp"
        return Mismatch(link, "signed with another value", said, signature.modifier is not None)
    if rule.depth is not None and state.sp != -rule.depth:
        really = "at an unknown distance from sp" if state.sp is None else f"at sp{-state.sp:+}"
        return Mismatch("sp", really, f"at sp{rule.depth:+}", state.sp is not None)
    return None
