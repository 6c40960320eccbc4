"""Follows a function's control flow, and holds the table against the state at each instruction."""

from heapq import heappop, heappush
from typing import NamedTuple

from jitunwind._arch import ARM
from jitunwind._check.disassemble import disassemble, instruction_bytes
from jitunwind._check.instruction import Instruction
from jitunwind._check.program import Program
from jitunwind._check.verifier import tables
from jitunwind._check.verifier.compare import Mismatch, expectation
from jitunwind._check.verifier.entries import Entries, Entry
from jitunwind._check.verifier.helpers import direct_target, instruction_at, sp_change
from jitunwind._check.verifier.machine import (
    ADDRESS,
    NUMBER,
    Case,
    Machine,
    State,
    Value,
    join,
    stack_offset,
)
from jitunwind._check.verifier.report import Finding, Verdict
from jitunwind._errors import UnwindError
from jitunwind._format.rules import LEAF, Position, Rule
from jitunwind._model import ALWAYS, CONDITIONS

_BREAKPOINTS = ("brk #0xf000", "udf #254")  # a debugger may continue after these
_CASES = "cases"  # a pseudo-register: how many cases the last range check let through


class Place(NamedTuple):
    """An instruction, with the rest of its IT block and the condition that is known to hold."""

    pc: int
    pending: tuple[int, ...] = ()
    holds: int = ALWAYS


class World:
    """What all explorations of one program share."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.entries = Entries(program)
        self.machine = Machine(program)
        self.leaf = expectation(program.arch, LEAF)
        self.sp_changes: dict[int, int | None] = {}

    def follow_call(self, target: int | None) -> int | None:
        if target is not None and target not in self.sp_changes:
            entry = self.entries.at(target)
            self.sp_changes[target] = sp_change(self.program, target, entry.end if entry else None)
        return None if target is None else self.sp_changes[target]


class Explorer:
    """One search to a fixed point. With a `doubt` that its start is code, nothing is wrong."""

    def __init__(self, world: World, doubt: str | None = None) -> None:
        self._world, self._program, self._machine = world, world.program, world.machine
        self._arch = world.program.arch
        self._doubt = doubt
        self._states: dict[Place, State] = {}
        self._joins: set[int] = set()
        self._queue: list[Place] = []
        self._queued: set[Place] = set()

    def explore(self, pc: int, state: State) -> None:
        self._reach(Place(pc), state)
        while self._queue:
            place = heappop(self._queue)
            self._queued.remove(place)
            entry = self._world.entries.at(place.pc)
            if entry and entry.usable:
                end = self._run(entry, place, dict(self._states[place]))
                entry.reached.append(range(place.pc, end))

    def _reach(self, place: Place, state: State) -> None:
        known = self._states.get(place)
        merged = dict(state) if known is None else join(known, state)
        if merged is not None:
            self._states[place] = merged
            self._joins.add(place.pc)
            if place not in self._queued:
                self._queued.add(place)
                heappush(self._queue, place)

    def _run(self, entry: Entry, place: Place, state: State) -> int:
        """Go straight on until the path ends or joins another. Returns how far it got."""
        arch, execute, joins = self._arch, self._machine.execute, self._joins
        base, data = entry.section or (0, b"")
        pc, pending, holds = place
        until, stale, previous, after_call = pc, True, None, False
        while True:
            if pc >= until:
                try:
                    position = entry.rules.at(pc - entry.start)
                except UnwindError as error:
                    self._note("wrong", entry, pc, f"a code has the wrong size: {error}")
                    return pc
                until, stale = entry.start + position.until, True
                watched = expectation(arch, position.rule).watched
            at = pc - base
            raw = instruction_bytes(arch, data, at) if arch is ARM else data[at : at + 4]
            instruction = disassemble(arch, raw)
            if stale and not self._holds(entry, pc, position, holds, state, previous):
                return pc
            following = pc + instruction.size

            if pending and pending[0] != holds:
                pass  # its condition fails
            elif instruction.flow == "next" and position.part == "body":
                hit = execute(state, instruction, pc)
                if hit and instruction.access and instruction.access.base not in watched:
                    # Only a branch that is never taken may have led this pointer there.
                    self._note(
                        "unknown", entry, pc, f"`{instruction.text}` may hit a saved register"
                    )
                    return following
                stale = hit or not watched.isdisjoint(instruction.writes)
            elif not self._step(entry, pc, position, instruction, previous, state):
                return following
            else:
                stale = instruction.flow != "branch"
            after_call = instruction.flow == "call" or (after_call and instruction.text == "nop")

            if following >= entry.end or (after_call and following in self._machine.data):
                self._run_off(entry, pc, instruction, after_call, state)
                return following
            if pending or instruction.governs:
                self._through_it_block(following, instruction, pending, holds, state)
                return following
            if following in joins:
                self._reach(Place(following), state)
                return following
            pc, previous = following, instruction

    def _through_it_block(
        self, pc: int, done: Instruction, pending: tuple[int, ...], holds: int, state: State
    ) -> None:
        """Take the block once with its condition true and once with it false."""
        left = pending[1:] if pending else done.governs
        if not left or left[0] == ALWAYS:
            self._reach(Place(pc), state)
        elif done.governs or done.text.startswith(("cm", "tst", "teq", "adds", "subs", "vmrs")):
            for condition in (left[0], left[0] ^ 1):
                self._reach(Place(pc, left, condition), state)
        else:
            self._reach(Place(pc, left, holds), state)

    def _holds(
        self,
        entry: Entry,
        pc: int,
        position: Position,
        holds: int,
        state: State,
        previous: Instruction | None,
    ) -> bool:
        for rule in _rules_in_force(entry, position, holds):
            if mismatch := expectation(self._arch, rule).mismatch(state):
                # With a frame pointer, sp may have been restored in a way that is not followed.
                excused = mismatch.for_want_of_sp and entry.rules.body.caller_sp.base != "sp"
                where = f"after `{previous.text}`" if previous else "here"
                where += f", in what the table takes for {_PARTS[position.part]}"
                self._note_mismatch("unknown" if excused else "wrong", entry, pc, where, mismatch)
                return False
        return True

    def _step(
        self,
        entry: Entry,
        pc: int,
        position: Position,
        instruction: Instruction,
        previous: Instruction | None,
        state: State,
    ) -> bool:
        """Apply any instruction but a plain one in the body. Returns whether the path goes on."""
        flow = instruction.flow
        if flow != "leave" and position.part == "body":
            entry.body_sp = state.get("sp")
        if flow == "next":
            self._allocate(entry, pc, position, instruction, state)
        elif flow == "call":
            self._call(entry, pc, position, instruction, state)
        elif flow in ("branch", "jump"):
            state.pop(_CASES, None)
            self._jump(entry, pc, direct_target(self._program, instruction, pc), state)
            if cases := tables.guarded_count(previous, instruction):
                state[_CASES] = Value(NUMBER, cases)
        elif flow == "leave":
            self._leave(entry, pc, position, instruction, state)
        elif flow == "invalid":
            self._note("unknown", entry, pc, f"`{instruction.text}` is no known instruction")
        elif instruction.text in _BREAKPOINTS:
            self._may_be_entered(entry, "a debugger")
        return flow in ("next", "call", "branch")

    def _allocate(
        self, entry: Entry, pc: int, position: Position, instruction: Instruction, state: State
    ) -> None:
        before, claim = stack_offset(state.get("sp")), _claimed_change(position)
        self._machine.execute(state, instruction, pc, abs(claim))
        if claim and before is not None and stack_offset(state.get("sp")) is None:
            self._note("unknown", entry, pc, f"`{instruction.text}` moves sp by an unknown amount")
            self._machine.set_sp(state, before + claim)

    def _call(
        self, entry: Entry, pc: int, position: Position, instruction: Instruction, state: State
    ) -> None:
        target = direct_target(self._program, instruction, pc)
        if position.part == "body":
            change = self._world.sp_changes.get(target or -1)
        else:
            change = self._world.follow_call(target)
        if change is None and (change := _claimed_change(position)):
            cause = f"the code says that `{instruction.text}` moves sp, and it cannot be followed"
            self._note("unknown", entry, pc, cause)
        self._machine.call(state, change or 0)

    def _jump(self, entry: Entry, pc: int, target: int | None, state: State) -> None:
        if target is not None and entry.start <= target < entry.end:
            self._reach(Place(target), state)
            return
        other = None if target is None else self._world.entries.at(target)
        mismatch = self._world.leaf.mismatch(state)
        if other and target is not None and (other.is_region or target != other.start):
            self._continue_in(entry, pc, other, target, state)
        elif not mismatch:
            entry.returns = True
        elif target is None or (self._program.partial and not self._program.section_at(target)):
            self._note("unknown", entry, pc, "the function continues in code that is not here")
        elif other and not other.usable:
            self._continue_in(entry, pc, other, target, state)
        else:
            self._note_mismatch("wrong", entry, pc, "at this branch out of the function", mismatch)

    def _continue_in(self, entry: Entry, pc: int, other: Entry, target: int, state: State) -> None:
        if other.usable:
            self._reach(Place(target), state)
        else:
            self._note("unknown", entry, pc, "the function continues in a block that is broken")

    def _leave(
        self, entry: Entry, pc: int, position: Position, instruction: Instruction, state: State
    ) -> None:
        self._machine.execute(state, instruction, pc)
        destination, link = state.pop("pc", None), self._arch.link
        if isinstance(destination, Case) and destination.origin is not None:
            self._switch(entry, pc, destination, state)
            return
        if isinstance(destination, Value) and destination.base == ADDRESS:
            self._jump(entry, pc, destination.offset, state)
            return
        returns = destination == Value(link)
        if returns:
            state[link] = Value(link)
        if mismatch := self._world.leaf.mismatch(state):
            if returns or position.part == "epilog" or instruction.text == "ret":
                verdict: Verdict = "unknown" if mismatch.for_want_of_sp else "wrong"
                self._note_mismatch(verdict, entry, pc, "as the function is left", mismatch)
            else:
                self._note("unknown", entry, pc, f"the targets of `{instruction.text}` are unknown")
            return
        entry.returns = True
        if not returns and position.part == "body":
            self._may_be_entered(entry, f"`{instruction.text}`")
        result = state.get("x0")
        if returns and isinstance(result, Value) and result.base == ADDRESS:
            # A catch funclet returns the address at which its parent resumes.
            parent = self._world.entries.at(result.offset)
            if parent and parent.start != result.offset:
                parent.hidden_entry = "a funclet"

    def _switch(self, entry: Entry, pc: int, case: Case, state: State) -> None:
        guard = state.pop(_CASES, None)
        limit = guard.offset if isinstance(guard, Value) else None

        count = 0
        for address, target in tables.targets(self._program, case, limit):
            other = self._world.entries.at(target)
            if (
                other is None
                or not other.usable
                or not (other is entry or other.record.is_fragment)
            ):
                break
            if self._fits(other, target, state):
                self._reach(Place(target), state)
            elif limit is None:
                break  # with no range check, a table ends where its targets stop making sense
            else:
                # Compilers also write range checks that are looser than their table.
                doubt = f"if the jump at {pc:#x} leads here"
                Explorer(self._world, doubt).explore(target, state)
            self._machine.data.update(range(address & -self._arch.unit, address + case.width, 2))
            count += 1
        if not count:
            self._note("unknown", entry, pc, "this jump's table leads out of the function")
        self._may_be_entered(entry, "a jump table")

    def _fits(self, entry: Entry, pc: int, state: State) -> bool:
        try:
            rule = entry.rules.at(pc - entry.start).rule
        except UnwindError:
            return False
        return pc not in self._machine.data and not expectation(self._arch, rule).mismatch(state)

    def _may_be_entered(self, entry: Entry, reason: str) -> None:
        entry.hidden_entry = entry.hidden_entry or reason

    def _run_off(
        self,
        entry: Entry,
        pc: int,
        instruction: Instruction,
        after_call: bool,
        state: State,
    ) -> None:
        """Execution goes on past the block's end, or into data after a call."""
        following = pc + instruction.size
        other = self._world.entries.at(following)
        if following < entry.end:
            return
        if following > entry.end:
            self._note(
                "wrong", entry, pc, f"wrong length: the block ends inside `{instruction.text}`"
            )
        elif after_call and instruction.flow != "call":
            # Padding after a call that does not return, unless the function plainly goes on.
            if (
                other
                and other.is_region
                and (self._program.partial or self._fits(other, following, state))
            ):
                self._continue_in(entry, pc, other, following, state)
        elif other and (other.is_region or not other.usable):
            self._continue_in(entry, pc, other, following, state)
        elif after_call:
            cause = "is the last instruction, so its return address lies outside the function"
            self._note("wrong", entry, pc, f"the call `{instruction.text}` {cause}")
        elif not self._world.leaf.mismatch(state) and (other or entry.record.is_fragment):
            return  # MSVC's shrink-wrapped regions fall into frameless code that needs no entry
        elif self._program.partial and not self._program.section_at(following):
            self._note("unknown", entry, pc, "the function continues in code that is not here")
        else:
            cause = (
                f"wrong length: execution runs on past the block's end after `{instruction.text}`"
            )
            self._note("wrong", entry, pc, cause)

    def _note_mismatch(
        self, verdict: Verdict, entry: Entry, pc: int, where: str, mismatch: Mismatch
    ) -> None:
        subject, expected, found, _ = mismatch
        text = instruction_at(self._program, pc).text
        message = f"`{text}`: {where}, {subject} is {expected}, but is said to be {found}"
        self._note(verdict, entry, pc, message, expected, found)

    def _note(self, verdict: Verdict, entry: Entry, pc: int, message: str, *values: str) -> None:
        doubt = "its callers expect it to move sp" if entry.helper else self._doubt
        if doubt:
            verdict, message = "unknown", f"{doubt}: {message}"
        text = instruction_at(self._program, pc).text
        entry.add(Finding(verdict, pc - entry.start, message, text, *values))


_PARTS = {"prolog": "the prolog", "body": "the body", "epilog": "an epilog"}


def _rules_in_force(entry: Entry, position: Position, holds: int) -> tuple[Rule, ...]:
    if position.condition is None:
        return (position.rule,)
    condition = CONDITIONS.index(position.condition)
    if holds in (condition, condition ^ 1):
        return (position.rule if holds == condition else entry.rules.body,)
    return position.rule, entry.rules.body


def _claimed_change(position: Position) -> int:
    """How far the instruction moves sp, if its code is a plain allocation."""
    step = position.code.step if position.code else None
    if step is None or step.registers or step.scalable:
        return 0
    return -step.size if position.part == "prolog" else step.size
