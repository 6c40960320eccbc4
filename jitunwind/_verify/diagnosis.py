"""Finds the places where a table first fails on a path, and says why."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from jitunwind._analysis.compare import Mismatch, locate, mismatches
from jitunwind._analysis.function import Guess
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Arrival, Exit, Paths
from jitunwind._analysis.state import Fact, State, state_under
from jitunwind._analysis.values import Vague
from jitunwind._errors import UnwindError, assert_never
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Access, Fill
from jitunwind._isa.steps import CONDITION_NUMBERS
from jitunwind._rules import LEAF
from jitunwind._verify.entries import Table, TableEntry
from jitunwind._verify.report import Finding, Verdict, mismatch_at
from jitunwind._xdata.rules import FoldedRule, Span

_PARTS = {"prolog": "the prolog", "body": "the body", "epilog": "an epilog"}
_RIGHT, _UNSURE, _WRONG = range(3)


@lru_cache(maxsize=1 << 14)
def faults(state: State, rule: FoldedRule) -> tuple[Mismatch, ...]:
    needs = _needs(state.arch, rule)
    return () if needs and needs <= state.items else _faults(state, rule)


@lru_cache(maxsize=1 << 12)
def _needs(arch: Architecture, rule: FoldedRule) -> frozenset[Fact]:
    """Facts that are enough for a rule to be right, if it finds everything from one register."""
    base = rule.caller_sp.base
    if not isinstance(base, str) or any(at.base != base for at in rule.reads):
        return frozenset()
    least = state_under(arch, rule, 0)
    return frozenset() if _faults(least, rule) else least.items - {("sp", Vague.VARYING)}


def _faults(state: State, rule: FoldedRule) -> tuple[Mismatch, ...]:
    if any(code.name != "clear_unwound_to_call" for code, _ in rule.special):
        return ()  # the caller is whatever lies on the stack
    if found := mismatches(state, rule):
        return found
    needed = [rule.saved.get(name) for name in state.arch.preserved]
    strays = (at for at in rule.reads if (locate(state, at) or 0) > 0 and at not in needed)
    return tuple(Mismatch("", "in the frame", f"at {at}", True) for at in strays)


class Diagnosis:
    """Collects the findings of a function's walks, each with the index of its entry."""

    def __init__(self, table: Table, first: TableEntry) -> None:
        self._table, self._program, self._first = table, table.program, first
        self.findings: list[tuple[int, Finding]] = []
        self._failing: dict[int | None, int] = {}  # how badly the table has failed at each pc
        self._causes: dict[int | None, int] = {}  # and the index of the finding that says so
        self._guess = ""  # why nothing is certain

    def judge(self, walk: Paths) -> int | None:
        """Stops at a call that had better not return, and returns that."""
        claims = {
            walk.setting.claims.get(pc, 0) for pc, moves in walk.calls.items() if moves is None
        }
        if claims and min(claims) == 0 < max(claims):
            # One helper is said to release stack, so another may have taken it, as with a cookie.
            self._guess = self._guess or "unless a call has moved sp: "
        for arrival in walk.trail:
            count = len(self.findings)
            self._judge_arrival(arrival)
            self._note_calls(walk, arrival, count)
            if len(self.findings) > count and (call := self._call_into_region(walk, arrival.pc)):
                return call[0]
        for pc, doubt in walk.doubts.items():
            self._note("unknown", pc, doubt)
        self.judge_exits(walk)
        return None

    @property
    def is_wrong(self) -> bool:
        return any(finding.verdict == "wrong" for _, finding in self.findings)

    def calls_that_need_not_return(self, walk: Paths) -> set[int]:
        """The code after them has another way in, and the table is right while they run."""
        calls = {call for pc in walk.targets if (call := walk.call_before(pc)) is not None}
        return {
            call
            for call in calls - walk.no_return
            if not faults(after_call(walk.states[call]), self._entry(call).rules.body)
        }

    def judge_guess(self, guess: Guess, way_in: str) -> None:
        self._guess = f"in code that only {way_in} may lead to: "
        self.judge(guess.walk)
        if guess.source is not None and way_in == "a jump table" and self._failing.get(guess.start):
            self.findings.clear()
            self._causes.clear()
            self._guess = ""
            cause = f"this jump may lead to {guess.start:#x}, whose rule differs"
            self._note("unknown", guess.source, cause)

    def _note_calls(self, walk: Paths, arrival: Arrival, count: int) -> None:
        """A fault is reported where it starts, and affects a call if it lasts until one."""
        source, pc, _, _ = arrival
        if len(self.findings) > count:
            self._causes[pc] = count
            self._set_affects_call(count, affects=False)
        elif self._failing.get(pc) and source in self._causes:
            self._causes.setdefault(pc, self._causes[source])
        # What the call itself destroys shows only once it has returned.
        ends_call = source in walk.calls and self._causes.get(pc) == count
        if pc in self._causes and (pc in walk.calls or ends_call):
            self._set_affects_call(self._causes[pc], affects=True)

    def _set_affects_call(self, number: int, *, affects: bool) -> None:
        index, finding = self.findings[number]
        self.findings[number] = index, replace(finding, affects_call=affects)

    def _call_into_region(self, walk: Paths, pc: int) -> list[int]:
        """A block that ends in a call may lie before any other, if that call never returns."""
        is_only_way_in = self._program.partial and pc not in walk.targets
        if self._guess or pc != self._entry(pc).start or is_only_way_in:
            return []
        call = walk.call_before(pc)
        return [] if call is None or call in walk.setting.no_return else [call]

    def _judge_arrival(self, arrival: Arrival) -> None:
        source, pc, state, holds = arrival
        entry, failing, state = self._entry(pc), self._failing, self._doubted(state.frame)
        before = max(failing.get(source, _RIGHT), failing.get(pc, _RIGHT))
        try:
            span = entry.rules.at(pc - entry.start)
        except UnwindError as error:
            is_harmless = _is_harmless_inside_code(entry, pc - entry.start, state)
            failing[pc] = max(before, _UNSURE if is_harmless else _WRONG)
            if failing[pc] > before:
                verdict: Verdict = "unknown" if is_harmless else "wrong"
                self._note(verdict, pc, f"a code has the wrong size: {error}")
            return
        found = [
            each for rule in _rules_in_force(entry, span, holds) for each in faults(state, rule)
        ]
        if not (found := self._unexcused(found)):
            return
        worst = max(found, key=lambda mismatch: mismatch.is_certain)
        failing[pc] = max(before, _WRONG if worst.is_certain else _UNSURE)
        if failing[pc] == before:
            return
        cause = None if source is None else self._program.instruction_at(source)
        stores = cause and isinstance(cause.effect, Access | Fill) and not cause.writes - {"sp"}
        if cause and stores and not worst.is_certain and worst.register != "sp":
            self._note("unknown", pc, f"`{cause.text}` may hit a saved register")
        else:
            where = f"after `{cause.text}`" if cause else "here"
            self._note_mismatch(
                pc, f"{where}, in what the table takes for {_PARTS[span.part]}", worst
            )

    def judge_exits(self, walk: Paths) -> None:
        for pc, way_out in walk.exits.items():
            if self._failing.get(pc) == _WRONG or self._entry(pc).rules.body.special:
                continue
            match way_out.kind:
                case "return":
                    self._require_no_frame(pc, way_out.state, "as the function is left")
                case "computed":
                    if not way_out.state.is_frameless:
                        text = self._program.instruction_at(pc).text
                        self._note("unknown", pc, f"the targets of `{text}` are unknown")
                case "jump":
                    self._judge_jump(pc, way_out)
                case "fall":
                    if not self._guess:
                        self._judge_fall(pc, way_out, walk)
                case _:
                    assert_never(way_out.kind)

    def _require_no_frame(self, pc: int, state: State, where: str) -> None:
        found = (
            [] if state.is_frameless else self._unexcused(mismatches(self._doubted(state), LEAF))
        )
        if found and (found[0].is_certain or not self._failing.get(pc)):
            self._note_mismatch(pc, where, found[0])
            self._set_affects_call(-1, affects=False)

    def _unexcused(self, found: Iterable[Mismatch]) -> list[Mismatch]:
        return [each for each in found if each.register not in self._table.excused]

    def _judge_jump(self, pc: int, way_out: Exit) -> None:
        _, state, target = way_out
        other = None if target is None else self._table.at(target)
        if state.is_frameless:
            if not other and self._is_left_over(target) and self._is_in_body(pc):
                self._note("unknown", pc, "this branch leads to code that no block covers")
        elif not self._goes_on_unchecked(pc, target):
            self._require_no_frame(pc, state, "at this branch out of the function")

    def _judge_fall(self, pc: int, way_out: Exit, walk: Paths) -> None:
        """Execution goes on past the end of a block, and into none of the function's."""
        entry, following = self._entry(pc), way_out.target or 0
        other, text = self._table.at(following), self._program.instruction_at(pc).text
        call = walk.call_before(following) if other or not self._is_left_over(following) else None
        if following > entry.end:
            self._note("wrong", pc, f"wrong length: the block ends inside `{text}`")
        elif call == pc:
            cause = "a call comes last, so its return address lies outside the function"
            self._note("unknown", pc, f"{cause}; put a trap after it")
        elif call is not None:
            pass  # the nop pads a call that does not return
        elif way_out.state.is_frameless and (other or entry.record.is_fragment):
            pass  # MSVC's shrink-wrapped regions fall into frameless code that needs no entry
        elif not self._goes_on_unchecked(pc, following):
            cause = f"wrong length: execution runs on past the block's end after `{text}`"
            self._note("wrong", pc, cause)

    def _goes_on_unchecked(self, pc: int, target: int | None) -> bool:
        program = self._program
        if target is None or (program.partial and not program.segment_at(target)):
            if not self._table.may_continue:
                self._note("unknown", pc, "the function continues in code that is not here")
            return True
        if is_broken := bool((other := self._table.at(target)) and not other.usable):
            self._note("unknown", pc, "the function continues in a block that is broken")
        return is_broken

    def _doubted(self, state: State) -> State:
        """Where a region is entered on its own, sp may well be where its epilog needs it."""
        is_open = self._first.record.phantom and state.sp is None
        return state.but("sp", Vague.SOMEWHERE) if is_open else state

    def _is_left_over(self, address: int | None) -> bool:
        """Whether this uncovered address was given as part of a single function."""
        program = self._program
        return program.partial and address is not None and bool(program.segment_at(address))

    def _is_in_body(self, pc: int) -> bool:
        entry = self._entry(pc)
        return not any(each.start <= pc - entry.start < each.end for each in entry.record.epilogs)

    def _entry(self, pc: int) -> TableEntry:
        return self._table.at(pc) or self._first

    def _note_mismatch(self, pc: int, where: str, mismatch: Mismatch) -> None:
        finding = mismatch_at(self._program, pc, where, mismatch)
        self._note(finding.verdict, pc, finding.message, mismatch.expected, mismatch.found)

    def _note(
        self,
        verdict: Verdict,
        pc: int,
        message: str,
        expected: str | None = None,
        found: str | None = None,
    ) -> None:
        entry, text = self._entry(pc), self._program.instruction_at(pc).text
        verdict = "unknown" if self._guess else verdict
        finding = Finding(verdict, pc - entry.start, self._guess + message, text, expected, found)
        self.findings.append((entry.index, finding))


def _is_harmless_inside_code(entry: TableEntry, offset: int, state: State) -> bool:
    """There Microsoft's unwinder skips all codes, and Wine's skips just that one."""
    span = next(span for span in entry.rules if offset < span.end)
    if span.part == "epilog" and all(span.end != each.end for each in entry.record.epilogs):
        span = entry.rules.at(span.end)
    elif span.part == "epilog":
        return state.is_frameless
    return state.is_frameless and not faults(state, span.rule)


def _rules_in_force(entry: TableEntry, span: Span, holds: int) -> tuple[FoldedRule, ...]:
    if span.condition is None:
        return (span.rule,)
    condition = CONDITION_NUMBERS[span.condition]
    if holds in (condition, condition ^ 1):
        return (span.rule if holds == condition else entry.rules.body,)
    return span.rule, entry.rules.body
