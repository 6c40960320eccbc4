"""Where execution goes from each kind of instruction, and in which state."""

from collections.abc import Callable

from jitunwind._analysis import machine
from jitunwind._analysis.execution import address_of
from jitunwind._analysis.jump_tables import cases, leads_into
from jitunwind._analysis.paths import Arrival, Exit, Paths
from jitunwind._analysis.program import Program
from jitunwind._analysis.state import State, entered_under, join
from jitunwind._analysis.values import Caller, Case, Pointer, Probed, Resume, Value
from jitunwind._errors import assert_never
from jitunwind._isa.instruction import Access, Instruction, Move, Sign
from jitunwind._isa.steps import ALWAYS
from jitunwind._rules import LEAF

_MAX_PADDING = 16  # bytes
_LONGEST_PROLOG = 12  # instructions before it saves lr


class NeedsConstantsError(Exception):
    """An instruction's effect depends on constants that this run has not tracked."""


class Transfers:
    """Adds what each instruction leads to, to `paths`. `sp_change` reads a callee.

    A step is `precise` if its state holds the constants that are known there.
    """

    def __init__(self, paths: Paths, sp_change: Callable[[Program, int], int | None]) -> None:
        self._paths, self._setting, self._sp_change = paths, paths.setting, sp_change
        self._program, self._arch = paths.setting.program, paths.setting.program.arch

    def step(self, pc: int, instruction: Instruction, state: State, precise: bool) -> State | None:
        """The state in which execution steps on from an instruction, if it does."""
        paths = self._paths
        match instruction.flow:
            case "branch":
                condition = instruction.condition
                taken = machine.assuming(state, condition) if precise else state
                paths.go(pc, self._program.target_of(pc, instruction), taken, "jump")
                return machine.assuming(state, (condition or 0) ^ 1) if precise else state
            case "call":
                return self._call(pc, instruction, state)
            case "jump":
                self._jump(pc, self._program.target_of(pc, instruction), state, precise)
            case "next" if instruction.governs:
                self._it_block(pc, pc + instruction.size, instruction.governs, None, state)
            case "next":
                return self._execute(pc, instruction, state, precise)
            case "return" | "computed":
                self._leave(pc, instruction, state, precise)
            case "breakpoint":
                paths.breakpoints.append(pc)
            case "trap":
                pass
            case "opaque":
                paths.doubts[pc] = f"it is not known what `{instruction.text}` writes"
            case "invalid":
                paths.doubts[pc] = f"`{instruction.text}` is no known instruction"
            case _:
                assert_never(instruction.flow)
        return None

    def _execute(self, pc: int, instruction: Instruction, state: State, precise: bool) -> State:
        paths, program, effect = self._paths, self._program, instruction.effect
        if machine.passes_by(state, instruction):
            return state
        is_literal = isinstance(effect, Access) and effect.base == "pc" and not effect.indexed
        if not precise and not (is_literal and instruction.flow == "next"):
            raise NeedsConstantsError(pc)
        after = machine.execute(state, instruction, program if precise else None, pc)
        if isinstance(effect, Access) and effect.load and not effect.indexed:
            here = Pointer(pc + self._arch.pc_ahead & -4)
            base = address_of(program, here if is_literal else state.facts.get(effect.base))
            if base is not None:
                paths.mark(paths.data, base + effect.offset, effect.size)
        elif isinstance(effect, Move) and type(value := after.facts.get(effect.target)) is Pointer:
            paths.mark(paths.taken, value.address, 1)
        claim = self._setting.claims.get(pc)
        if claim and state.sp is not None and _leaves_open(state, instruction, after, claim):
            paths.doubts[pc] = f"`{instruction.text}` moves sp by an unknown amount"
            return machine.with_sp(after, state.sp + claim)
        return after

    def _call(self, pc: int, instruction: Instruction, state: State) -> State | None:
        paths, program, following = self._paths, self._program, pc + instruction.size
        if not self._setting.follows_calls:
            return None
        if instruction.through:
            target = self._address(state.facts.get(instruction.through))
        else:
            target = program.target_of(pc, instruction)
        if target is not None and self._is_subroutine(pc, target):
            if self._setting.local_calls == "inline":
                resume = Resume(frozenset([following]))
                paths.go(pc, target, state.but(self._arch.link, resume), "jump")
                return None
            if self._setting.local_calls == "apart":
                paths.reach(None, target, entered_under(self._arch, LEAF))
            else:
                paths.doubts[pc] = f"`{instruction.text}` calls into its own function"
        state = self._after_callee(pc, instruction, target, state)
        if pc in program.jumps:
            stated = program.jumps[pc]
            for place in () if isinstance(stated, str) else stated:
                paths.go(pc, place, state, "jump")
            return state if stated == "stays" else None
        if self._program.works:
            if pc in paths.no_return or self._expects_link(following):
                return None
        elif pc in paths.no_return:
            cause = f"if `{instruction.text}` returns, it runs into code that has another frame"
            paths.doubts[pc] = cause
            return None
        if (paths.data or paths.taken) and self._may_be_data(following):
            paths.unsure_returns[pc] = Arrival(pc, following, state)
            return None
        return state

    def _is_subroutine(self, pc: int, target: int) -> bool:
        # A call of itself has yet to be linked.
        if (target == pc and self._program.works) or target in self._setting.functions:
            return False
        own = self._setting.bounds(pc)
        return own is not None and own.start < target < own.stop

    def _after_callee(
        self, pc: int, instruction: Instruction, target: int | None, state: State
    ) -> State:
        paths, program = self._paths, self._program
        change = program.helper_calls.get(pc)
        if change is None and target is not None and target != pc:
            change = self._sp_change(program, target)
        paths.calls[pc] = change
        is_claimed = change is None and (change := self._setting.claims.get(pc))
        if is_claimed and not self._program.works:
            cause = f"the code says that `{instruction.text}` moves sp, and it cannot be followed"
            paths.doubts[pc] = cause
        state = machine.after_call(state, pc in program.stack_probes)
        return (
            machine.with_sp(state, state.sp + change) if change and state.sp is not None else state
        )

    def _expects_link(self, pc: int) -> bool:
        """Whether the code here saves or signs lr, which a call has just used up."""
        arch, link, at = self._arch, self._arch.link, 0
        code, bit = self._program.read(pc, 4 * _LONGEST_PROLOG), arch.bits[link]
        for _ in range(_LONGEST_PROLOG):
            if not arch.touches(raw := code[at : at + 4]) & bit and len(raw) == 4:
                at += 4
                continue
            effect = (instruction := arch.lift(raw)).effect
            if type(effect) is Sign:
                return effect.action == "sign"
            if link in instruction.writes or instruction.flow != "next":
                return False
            if type(effect) is Access and link in effect.registers:
                return effect.base == "sp"
            at += instruction.size
        return False

    def _may_be_data(self, address: int) -> bool:
        """Whether the code loads from it or points at it, perhaps past nops that align it."""
        paths = self._paths
        for at in range(address, address + _MAX_PADDING, self._program.arch.unit):
            if at in paths.data or (at in paths.taken and at not in paths.targets):
                while address < at and address != (following := self._program.past_nop(address)):
                    address = following
                return address == at
        return False

    def _address(self, value: Value | None) -> int | None:
        address = address_of(self._program, value)
        return address and address & ~self._arch.thumb_bit

    def _jump(self, pc: int, target: int | None, state: State, precise: bool) -> None:
        if not state.is_frameless and (target is None or not self._setting.bounds(target)):
            if not precise:
                raise NeedsConstantsError(pc)
            # With the return address set by hand it is a call, as of RyuJIT's `finally` on Thumb.
            back = self._address(state.facts.get(self._arch.link))
            if back is not None and self._setting.bounds(back):
                target, state = back, machine.after_call(state)
        self._paths.go(pc, target, state, "jump")

    def _leave(self, pc: int, instruction: Instruction, state: State, precise: bool) -> None:
        paths, link, through = self._paths, self._arch.link, instruction.through or ""
        after = None if precise else machine.execute_quickly(state, instruction)
        if not after or after.facts.get(through) != Caller(link):
            after = self._execute(pc, instruction, state, precise)
        destination = after.facts.get(through)
        is_return = instruction.flow == "return" and through in (link, "pc")  # `ret x9` may jump
        after = after.but("pc", None) if "pc" in after.facts else after
        stated = self._program.jumps.get(pc)
        if isinstance(stated, tuple):
            for place in stated:
                paths.go(pc, place, after, "jump")
        elif stated == "leaves":
            paths.exits[pc] = Exit("jump", after)
        elif type(destination) is Resume:
            for place in sorted(destination.addresses):
                paths.go(pc, place, after.but(through, None), "jump")
        elif type(destination) is Case and leads_into(self._setting, destination):
            self._switch(pc, destination, after)
        elif (target := self._address(destination)) is not None:
            paths.computed_targets.add(target)
            self._jump(pc, target, after, precise)
        elif (destination == Caller(link) or is_return) and not stated:
            paths.exits[pc] = Exit("return", after.but(link, destination))
        else:
            paths.exits[pc] = Exit("computed", after)

    def _switch(self, pc: int, case: Case, state: State) -> None:
        # A threaded interpreter has as many jumps through its table as the table has cases.
        paths = self._paths
        known = paths.tables.get(case)
        if (state := join(known or state, state)) is known:
            return
        paths.tables[case] = state
        if not (case.index and case.index.checked and self._program.segment_at(case.table)):
            paths.open_tables[pc] = case, state
            paths.mark(paths.data, case.table, case.width)
            return
        for address, target in cases(self._program, case):
            if target is None or not self._setting.bounds(target):
                paths.doubts[pc] = "this jump's table leads out of the function"
                return
            paths.mark(paths.data, address, case.width)
            paths.go(pc, target, state, "jump")

    def _it_block(
        self, source: int, pc: int, pending: tuple[int, ...], holds: int | None, state: State
    ) -> None:
        """Takes the rest of an IT block both ways, unless it is known which condition `holds`."""
        paths = self._paths
        if not pending or not self._setting.bounds(pc):
            paths.go(source, pc, state, "fall")
            return
        instruction, condition = self._program.instruction_at(pc), pending[0]
        paths.conditions[pc], following = condition, pc + instruction.size
        both = {condition, min(condition ^ 1, ALWAYS)}
        for outcome in sorted(both) if holds is None else [holds]:
            paths.trail.append(Arrival(source, pc, state, outcome))
            if outcome != condition:
                self._it_block(pc, following, pending[1:], outcome, state)
            elif instruction.governs:
                paths.doubts[pc] = "an IT block lies inside another"
            else:
                paths.states[pc] = state
                if after := self.step(pc, instruction, state, precise=True):
                    changes_flags = instruction.sets_flags or instruction.flow == "call"
                    known = None if changes_flags else outcome
                    self._it_block(pc, following, pending[1:], known, after)


def _leaves_open(before: State, instruction: Instruction, after: State, claim: int) -> bool:
    """Whether an instruction may move sp as far as is claimed, without showing that it does."""
    if after.sp is None or before.sp is None:
        return True
    # A callee other than __chkstk would have left its argument as it was.
    addend = instruction.effect.addend if isinstance(instruction.effect, Move) else None
    size = addend and before.facts.get(addend.register)
    return isinstance(size, Probed) and claim == -size.value != after.sp - before.sp
