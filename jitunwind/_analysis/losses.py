"""Finds where a walk has lost the caller's frame, and says why."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property

from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Arrival, Exit, Paths
from jitunwind._analysis.state import State, join
from jitunwind._analysis.values import Caller, Signed, Stack, Vague
from jitunwind._errors import UnwindError
from jitunwind._isa.instruction import Access, Sign


def keeps_frame(walk: Paths) -> bool:
    """Whether every instruction has a rule, and every return goes to the caller."""
    states = walk.states
    return (
        not walk.doubts
        and not walk.conflicts
        and all(state.frame.rule for state in set(states.values()))
        and all(after_call(state).frame.rule for state in {states[pc] for pc in walk.calls})
        and not any(_goes_astray(way_out, walk) for way_out in walk.exits.values())
    )


def _goes_astray(way_out: Exit, walk: Paths) -> bool:
    if way_out.kind != "return":
        return False
    state, link = way_out.state, way_out.state.arch.link
    may_be_callee = None in walk.calls.values() and (state.sp is None or state.sp < 0)
    return state.facts.get(link) != Caller(link) or may_be_callee


class Loss:
    """The first place where a careful walk fails to keep its frame.

    It shows at `pc`. The `error` names the cause, which may lie well before that.
    """

    def __init__(self, walk: Paths) -> None:
        self._walk, self._program = walk, walk.setting.program
        self._arch = self._program.arch
        self.pc, self.error = next(self._losses())

    def calls(self) -> Iterator[int]:
        """Those on the way there, the nearest first."""
        before = self._leading_to(self.pc, _always)
        return (pc for pc in before if pc in self._walk.calls and pc != self.pc)

    def _losses(self) -> Iterator[tuple[int, UnwindError]]:
        walk = self._walk
        for arrival, other, merged in self._meetings():
            source, pc, state, _ = arrival
            # A path that made sp vary stays on the trail, even if it is no longer taken.
            if not state.frame.rule and (source is None or source in walk.states):
                yield pc if source is None else source, self._lost_by(source, pc, state)
            elif other and not merged.frame.rule:
                yield pc, self._disagreement(arrival, other)
            elif pc in walk.calls and not (during := after_call(merged)).frame.rule:
                yield pc, self._lost_by(pc, pc, during)
        for pc, doubt in walk.doubts.items():
            yield pc, UnwindError(doubt, offset=pc)
        for pc, way_out in walk.exits.items():
            if _goes_astray(way_out, walk):
                yield pc, self._stray_return(pc, way_out.state)
        for pc in walk.conflicts:
            yield pc, UnwindError("paths with different frames meet here", offset=pc)

    def _meetings(self) -> Iterator[tuple[Arrival, Arrival | None, State]]:
        """Each arrival, the first one there from elsewhere, and what they all have in common."""
        merged = dict(self._walk.base.states) if self._walk.base else {}
        for arrival in self._walk.trail:
            source, pc, state, _ = arrival
            known = merged.get(pc)
            merged[pc] = join(known or state, state)
            others = (each for each in self._arrivals[pc] if each.source != source)
            yield arrival, next(others, Arrival(None, pc, known)) if known else None, merged[pc]

    @cached_property
    def _arrivals(self) -> dict[int, list[Arrival]]:
        arrivals: dict[int, list[Arrival]] = {}
        for arrival in self._walk.trail:
            arrivals.setdefault(arrival.pc, []).append(arrival)
        return arrivals

    def _leading_to(self, pc: int, passes: Callable[[int], bool]) -> dict[int, None]:
        """An instruction and those before it, as far back as paths pass, the nearest first."""
        found, pending = {pc: None}, deque([pc])
        while pending:
            for source, _, _, _ in self._arrivals.get(pending.popleft(), ()):
                if source is not None and source not in found:
                    found[source] = None
                    if source in self._walk.states and passes(source):
                        pending.append(source)
        return found

    def _lost_by(self, source: int | None, pc: int, state: State) -> UnwindError:
        if source is None:
            return UnwindError("the rule given for this entry cannot be followed", offset=pc)
        if not state.lost:
            return self._error(source, _unsayable(state))
        before, effect = self._walk.states[source], self._program.instruction_at(source).effect
        if isinstance(effect, Sign) and self._arch.link not in before.lost:
            return self._error(source, _wrong_signature(effect, before))
        loads_blindly = isinstance(effect, Access) and effect.load and before.sp is None
        if "sp" in state.lost or loads_blindly:
            return self._sp_lost(source)
        name = min(state.lost)
        unsaved = self._first_loss(source, lambda each: name in each.saves)
        if isinstance(unsaved, UnwindError):
            return unsaved
        subject, remedy = name, "if the caller does not need it, leave it out of `preserved`"
        if name == self._arch.link:
            subject, remedy = "the return address", "if nothing called this, pass `outermost=True`"
        if before.facts.get(name) == Caller(name) or name not in before.saves:
            remedy += ", and if earlier code saved it, pass that frame as `parent`"
            return self._error(source, f"overwrites {subject}, which is saved nowhere; {remedy}")
        if state.sp is not None and state.sp != before.sp:
            writer = self._last_writer(source, name)
            since = "" if writer is None else f", which {self._name(writer)} has overwritten"
            remedy = "if a callee moves sp, say so with `helper_calls`"
            return self._error(source, f"frees the slot of {subject}{since}; {remedy}")
        return self._error(source, f"may overwrite the slot that holds {subject}")

    def _last_writer(self, pc: int, name: str) -> int | None:
        def keeps(at: int) -> bool:
            return name not in self._program.instruction_at(at).writes

        return next((at for at in self._leading_to(pc, keeps) if not keeps(at)), None)

    def _sp_lost(self, pc: int) -> UnwindError:
        cause = self._first_loss(pc, lambda state: state.sp is not None)
        if isinstance(cause, UnwindError):
            return cause
        if cause is None and self._walk.states[pc].sp is None:
            remedy = "give the rule that this code starts in a `depth`"
            return self._error(pc, f"needs sp, whose distance from the frame is unknown; {remedy}")
        if cause is None:
            remedy = f"keep {self._arch.chain} at the frame meanwhile, or pass `outermost=True`"
            return self._error(pc, f"moves sp by an unknown amount; {remedy}")
        remedy = f"before that, set sp back from {self._arch.chain}"
        need = f"{self._name(pc)} needs it"
        return self._error(cause, f"moves sp by an unknown amount, and {need}; {remedy}")

    def _first_loss(self, pc: int, holds: Callable[[State], bool]) -> UnwindError | int | None:
        """The meeting of paths or the instruction since which something has not held before pc."""
        states = self._walk.states
        if holds(states[pc]):
            return None
        since = self._leading_to(pc, lambda at: not holds(states[at]))
        for arrival, other, merged in self._meetings():
            source, at, state, _ = arrival
            if at in since and not holds(merged):
                if other and (holds(state) or holds(other.state)):
                    return self._disagreement(arrival, other)
                if source in states and holds(states[source]):
                    return source
        return None

    def _disagreement(self, one: Arrival, other: Arrival) -> UnwindError:
        def place(state: State, name: str) -> str:
            if name == "sp":
                return "unknown" if state.sp is None else f"{-state.sp} below the caller's"
            if (holder := next(iter(state.holders(name)), None)) is None:
                return "perhaps overwritten"
            sign = " and signed" if type(state.facts[holder]) is Signed else ""
            return f"{'in' if isinstance(holder, str) else 'saved at'} {holder}{sign}"

        def origin(arrival: Arrival) -> str:
            return "otherwise" if arrival.source is None else f"after {self._name(arrival.source)}"

        names = ["sp", *sorted(join(one.state, other.state).lost), *sorted(self._arch.preserved)]
        name = next((n for n in names if place(one.state, n) != place(other.state, n)), "sp")
        sides = [f"{place(each.state, name)} {origin(each)}" for each in (one, other)]
        cause = f"is reached in two frames: {name} is {sides[0]}, but {sides[1]}"
        return self._error(one.pc, f"{cause}; {', or '.join(self._remedies(one.pc, name))}")

    def _remedies(self, pc: int, name: str) -> Iterator[str]:
        """For paths that disagree on a register. An option needs an instruction to apply to."""
        flows = {self._program.instruction_at(at).flow for at in self._leading_to(pc, _always)}
        if name == "sp" and "call" in flows:
            yield "use `helper_calls` if a callee moves sp"
        if flows & {"call", "computed"}:
            yield "use `jumps` if a path is never taken"
        if name == "sp":
            yield f"point {self._arch.chain} at the frame first"
        elif name == self._arch.link:
            yield "treat the return address alike on both paths"
        else:
            yield f"leave {name} out of `preserved` if the caller does not need it"

    def _stray_return(self, pc: int, state: State) -> UnwindError:
        link, states = self._arch.link, self._walk.states

        def keeps_link(at: int) -> bool:
            instruction = self._program.instruction_at(at)
            if isinstance(instruction.effect, Sign) and at in states:
                return states[at].owner(states[at].facts.get(link)) != link  # it was gone already
            return link not in instruction.writes

        if type(state.facts.get(link)) is Signed:
            return self._error(pc, "returns to an address that is still signed")
        if state.facts.get(link) is Vague.UNSURE and state.sp is None:
            return self._sp_lost(pc)
        remedy = "use `helper_calls` if a callee moves sp, or `jumps` if this is meant"
        writers = [at for at in self._leading_to(pc, keeps_link) if not keeps_link(at)]
        if state.facts.get(link) == Caller(link) or not writers:
            return self._error(pc, f"returns without having taken its frame down; {remedy}")
        if isinstance(sign := self._program.instruction_at(writers[0]).effect, Sign):
            return self._error(writers[0], _wrong_signature(sign, states[writers[0]]))
        cause = f"leaves something else than the return address for {self._name(pc)}"
        return self._error(writers[0], f"{cause}; {remedy}")

    def _name(self, pc: int) -> str:
        return f"`{self._program.instruction_at(pc).text}` at {pc:#x}"

    def _error(self, pc: int, cause: str) -> UnwindError:
        return UnwindError(f"`{self._program.instruction_at(pc).text}` {cause}", offset=pc)


def _always(pc: int) -> bool:
    return True


def _wrong_signature(sign: Sign, before: State) -> str:
    signed = before.facts.get(before.arch.link)
    if type(signed) is not Signed:
        return "authenticates a return address that is not signed"
    if sign.action == "sign":
        return "signs a return address that is signed already"
    if sign.key != signed.key:
        return f"authenticates with key {sign.key}, but key {signed.key} signed the return address"
    return "authenticates with another sp or modifier than the return address was signed with"


def _unsayable(state: State) -> str:
    signatures = [value for value in state.facts.values() if type(value) is Signed]
    if any(each.modifier != Stack(0) for each in signatures):
        return "signs the return address with another modifier than the caller's sp"
    return "makes the frame depend on the vector length, which a rule cannot say"
