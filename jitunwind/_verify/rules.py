"""Compares rules with the analysis of their code."""

from copy import copy
from dataclasses import replace
from functools import lru_cache

from jitunwind._analysis.assumptions import analyses, entry_states, setting_for
from jitunwind._analysis.compare import Mismatch, mismatches
from jitunwind._analysis.cover import reach
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Paths, Setting
from jitunwind._analysis.program import Program
from jitunwind._analysis.rules import ends_backtraces, states_to_unwind
from jitunwind._analysis.state import State, entered_under, entry_state
from jitunwind._analysis.values import Signed
from jitunwind._errors import UnwindError
from jitunwind._rules import LEAF, Rule, Rules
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
    report = _report(setting, {start: state}, rules, calls_only=calls_only)
    if is_continued and report:
        cause = "this code starts inside a frame, and what leads to it is not checked"
        return report_of([Finding("unknown", 0, cause)])
    return report


def _report(
    setting: Setting, entries: dict[int, State], rules: Rules, *, calls_only: bool = False
) -> Report:
    """Proved if the rules fit any analysis of the code. A careful one says why they do not."""
    start, findings, walk = min(entries), list[Finding](), None
    setting.may_start_in = lambda pc, state: not _fault(state, rules.at(pc - start))

    def judge(walk: Paths) -> list[Finding]:
        return _findings(walk, start, rules, calls_only)

    try:
        for analysis in analyses(setting, entries):
            if not (found := judge(analysis.whole)):
                gaps = analysis.unreached(range(start, start + rules.length))
                return report_of([], [range(gap.start - start, gap.stop - start) for gap in gaps])
            if analysis.whole.setting.careful and not findings:
                guessed = [doubted(each, "in code that no branch leads to") for each in found]
                findings = judge(walk := analysis.reached) or guessed
    except UnwindError as refusal:
        findings = judge(walk := reach(replace(setting, careful=True), entries)[0])
        offset = (refusal.offset or start) - start
        if all(each.offset != offset for each in findings):
            findings.append(Finding("unknown", offset, refusal.cause))
    calls = _calls_before_pads(walk, start, rules) if walk and not setting.no_return else None
    if calls and _report(replace(setting, no_return=calls), entries, rules, calls_only=calls_only):
        findings = [doubted(each, "if every call returns") for each in findings]
    return report_of(first_few(findings))


def _calls_before_pads(walk: Paths, start: int, rules: Rules) -> set[int]:
    """Those after which the rules give another frame, as if they never returned."""
    calls = set()
    for pc in walk.calls:
        state = after_call(walk.states[pc]).frame
        after = pc - start + walk.setting.program.instruction_at(pc).size
        is_right = not _fault(state, rules.at(pc - start))
        if is_right and after < rules.length and _fault(state, rules.at(after)):
            calls.add(pc)
    return calls


def _findings(walk: Paths, start: int, rules: Rules, calls_only: bool) -> list[Finding]:
    """One for each run of instructions that fail for the same register."""
    program, findings, failing = walk.setting.program, list[Finding](), None
    states = states_to_unwind(walk)
    for pc in sorted(walk.calls if calls_only else states):
        state, is_call = states[pc].frame, pc in walk.calls
        fault = _fault(state, rules.at(pc - start))
        if is_call and not fault:  # an unwinder looks up the last byte of a call
            last = pc + program.instruction_at(pc).size - program.arch.unit
            fault = _fault(state, rules.at(last - start))
        if fault and is_call and isinstance(rules.at(pc - start).saved.get(fault.register), str):
            # Hand-written code may know which scratch registers its callee leaves alone.
            before = _fault(walk.states[pc].frame, rules.at(pc - start))
            fault = before or fault._replace(is_certain=False)
        if fault and failing != (fault.register, fault.is_certain):
            finding = mismatch_at(program, pc, "during this call" if is_call else "here", fault)
            findings.append(replace(finding, offset=pc - start, affects_call=is_call))
        elif fault and is_call and not findings[-1].affects_call:
            findings[-1] = replace(findings[-1], affects_call=True)
        failing = fault and (fault.register, fault.is_certain)
    return findings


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
