"""Compares rules with the analysis of their code."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from jitunwind._analysis.assumptions import analyses, entry_states, setting_for
from jitunwind._analysis.compare import Mismatch, mismatches
from jitunwind._analysis.cover import reach
from jitunwind._analysis.paths import Paths, Setting
from jitunwind._analysis.rules import ends_backtraces, states_to_unwind
from jitunwind._analysis.state import State
from jitunwind._analysis.values import Signed
from jitunwind._errors import UnwindError
from jitunwind._rules import Rule, Rules
from jitunwind._rules.premises import Premises
from jitunwind._verify.report import Finding, Report, doubted, first_few, mismatch_at, report_of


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
    return _report(setting, entries, rules)


def _report(setting: Setting, entries: dict[int, State], rules: Rules) -> Report:
    """Proved if the rules fit any analysis of the code. A careful one says why they do not."""
    findings: list[Finding] = []
    try:
        for analysis in analyses(setting, entries):
            if not (found := [*_findings(analysis.whole, rules)]):
                return report_of([], analysis.unreached(range(rules.length)))
            if analysis.whole.setting.careful and not findings:
                guessed = [doubted(each, "in code that no branch leads to") for each in found]
                findings = [*_findings(analysis.reached, rules)] or guessed
    except UnwindError as refusal:
        walk, _ = reach(replace(setting, careful=True), entries)
        findings = [*_findings(walk, rules)]
        if all(each.offset != refusal.offset for each in findings):
            findings.append(Finding("unknown", refusal.offset or 0, refusal.cause))
    return report_of(first_few(findings))


def _findings(walk: Paths, rules: Rules) -> Iterator[Finding]:
    """One for each run of instructions that fail for the same register."""
    program, failing = walk.setting.program, None
    for pc, state in sorted(states_to_unwind(walk).items()):
        fault = _fault(state.frame, rules.at(pc))
        if not fault and pc in walk.calls:  # an unwinder looks up the last byte of a call
            last = pc + program.instruction_at(pc).size - program.arch.unit
            fault = _fault(state.frame, rules.at(last))
        if fault and failing != (fault.register, fault.is_certain):
            where = "during this call" if pc in walk.calls else "here"
            yield mismatch_at(program, pc, where, fault)
        failing = fault and (fault.register, fault.is_certain)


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
    keys = {value.key for value in state.facts.values() if type(value) is Signed}
    if rule.key and rule.key not in keys:
        return Mismatch(link, f"signed with key {min(keys)}", f"signed with key {rule.key}", True)
    if rule.depth is not None and state.sp != -rule.depth:
        really = "at an unknown distance from sp" if state.sp is None else f"at sp{-state.sp:+}"
        return Mismatch("sp", really, f"at sp{rule.depth:+}", state.sp is not None)
    return None
