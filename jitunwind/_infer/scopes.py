"""Finds a prolog and epilogs whose codes give the frames that the analysis has found."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from jitunwind._analysis.function import Analysis
from jitunwind._analysis.state import State
from jitunwind._analysis.values import Stack
from jitunwind._emit.describe import NOP, Context
from jitunwind._infer.runs import (
    Run,
    code_of,
    empty,
    ending,
    holds,
    is_right,
    longer,
    nop,
    restores,
)
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Instruction, Move, Sign
from jitunwind._isa.steps import ALWAYS, Code, Step
from jitunwind._xdata.codes import code_for

_MAX_PROLOGS = 6  # to try
_MAX_INSTRUCTIONS = 64  # in a prolog or an epilog
_MAX_NOPS = 32  # in one scope, so that a long run shares its codes


class Scope(NamedTuple):
    """An epilog, with its end code."""

    start: int
    end: int
    run: Run
    condition: int = ALWAYS


# An instruction that may start an epilog, its offset, and the codes from there to the exit.
_Line = tuple[Instruction, int, Run]


class ScopeFinder:
    """Reads the scopes of a function that starts at offset 0 off its analysis."""

    def __init__(self, analysis: Analysis) -> None:
        self._walk, self._reached = analysis.whole, analysis.reached.states
        program, self._states = analysis.whole.setting.program, analysis.whole.states
        self._arch, self._code = program.arch, program.segments[0].data

    def find(self) -> tuple[Run, list[Scope]] | None:
        """A prolog and epilogs that are right at every instruction, if there are any."""
        for prolog in islice(self._prologs(), _MAX_PROLOGS):
            epilogs = self._epilogs(prolog)
            if self._are_right(prolog, epilogs):
                return prolog, epilogs
            frameless = [*self._frameless_runs(prolog, epilogs)]
            if frameless and self._are_right(prolog, epilogs := sorted(epilogs + frameless)):
                return prolog, epilogs
        return None

    def _are_right(self, prolog: Run, epilogs: list[Scope]) -> bool:
        state_at, unit, done = self._states.get, self._arch.unit, 0
        body = set[State | None]()
        for start, end, run, _ in ((0, prolog.length, prolog, ALWAYS), *epilogs):
            if not is_right(run, tuple(map(state_at, range(start, end, unit)))):
                return False
            body.update(map(state_at, range(done, start, unit)))
            done = end
        body.update(map(state_at, range(done, len(self._code), unit)))
        for state in body:
            if state and not holds(state, prolog.rule):
                return False
        return not self._walk.conditions or self._are_right_in_it_blocks(prolog, epilogs)

    def _are_right_in_it_blocks(self, prolog: Run, epilogs: list[Scope]) -> bool:
        """There an instruction is also reached where its condition fails."""
        rows = {
            start + at: (rule, condition)
            for start, _, run, condition in (Scope(0, prolog.length, prolog), *epilogs)
            for at, _, rule in run.rows()
        }
        for _, pc, state, outcome in self._walk.trail:
            if pc in self._walk.conditions:
                rule, condition = rows.get(pc, (prolog.rule, ALWAYS))
                if not holds(state, rule if condition in (ALWAYS, outcome) else prolog.rule):
                    return False
        return True

    def _prologs(self) -> Iterator[Run]:
        """Each prefix that ends in a step of building the frame, the likeliest first.

        That is the longest before any branch, and mostly the search ends with it.
        """
        likely, others = [empty(self._arch, False)], list[Run]()
        prefixes = self._prefixes()
        for prolog, is_likely in prefixes:
            if not prolog:
                break
            (likely if is_likely else others).append(prolog)
        yield likely.pop()
        yield from others
        yield from (prolog for prolog, _ in prefixes if prolog)
        yield from reversed(likely)

    def _prefixes(self) -> Iterator[tuple[Run | None, bool]]:
        """Each with whether it is likely to end the prolog, and None where a branch may be."""
        arch, code, states, walk = self._arch, self._code, self._states, self._walk
        run, wide_nop, chain = empty(arch, False), nop(arch, 4), arch.chain
        pc, end = 0, min(len(code), 4 * _MAX_INSTRUCTIONS)
        frame_bits = arch.bits["sp"] | arch.bits[chain]
        while pc < end:
            raw, is_reached = code[pc : pc + 4], pc in self._reached
            keeps_state = is_reached and states[pc] is states.get(pc + 4)
            if keeps_state and not arch.touches(raw) & frame_bits:
                pc += 4
                continue
            instruction = arch.lift(raw)
            is_plain = instruction.flow == "next" and not walk.conditions
            is_idle = keeps_state and is_plain and instruction.size == 4
            if is_idle and instruction.writes.isdisjoint(("sp", chain)):
                pc += 4
                continue
            if not (is_reached and is_plain):
                if self._leaves_frame(pc, instruction):
                    return
                if skipped := self._size_to_skip(pc, instruction):
                    run = _padded(run, pc, wide_nop)
                    run = _padded(run, pc := pc + skipped, nop(arch, arch.unit))
                    yield None, False
                    continue
                if instruction.flow not in ("next", "call"):
                    yield None, False
            if not (found := self._code_of(run.context, pc, instruction)):
                return
            links = chain in instruction.writes and _links_frames(states.get(pc + instruction.size))
            if links or found is not wide_nop:
                before = run if run.length == pc else _padded(run, pc, wide_nop)
                run, step = longer(before, found), found.step
                is_needed = step.registers or not before.sp_is_free
                if is_needed and (links or step.kind != "nop"):
                    yield run, step.kind != "frame" or links
            pc += instruction.size

    def _leaves_frame(self, pc: int, instruction: Instruction) -> bool:
        """Whether the function is left there with sp still moved, which no prolog goes past."""
        is_exit = pc in self._walk.exits and pc in self._reached and instruction.leaves
        return is_exit and self._reached[pc].sp != 0

    def _size_to_skip(self, pc: int, instruction: Instruction) -> int:
        """Data, an early exit and an IT block can only be nops in a prolog. Otherwise zero."""
        if pc not in self._reached:
            return self._arch.unit
        walk = self._walk
        is_exit = instruction.leaves and (pc in walk.exits or instruction.flow != "jump")
        return instruction.size if is_exit or instruction.governs or pc in walk.conditions else 0

    def _epilogs(self, prolog: Run) -> list[Scope]:
        """The scopes that the exits need with this prolog, in address order."""
        scopes, floor = [], prolog.length
        for pc, way_out in sorted(self._walk.exits.items()):
            instruction = self._instruction(pc)
            is_end = instruction.leaves and (way_out.kind == "return" or not way_out.state.sp)
            if pc >= floor and is_end and (line := self._epilog(prolog, pc, instruction, floor)):
                floor, (_, start, run) = pc + instruction.size, line
                # Without a frame, an epilog is worth its bytes only at the end: it lets it pack.
                if prolog.length or (floor == len(self._code) and pc in self._reached):
                    scopes.append(Scope(start, floor, run, self._walk.conditions.get(pc, ALWAYS)))
        return scopes

    def _epilog(self, prolog: Run, pc: int, last: Instruction, floor: int) -> _Line | None:
        """The shortest run up to an exit that undoes the prolog, with any sp change before it.

        Where a branch arrives with only a part of the frame, no run does. Then it is the part.
        """
        body, states = prolog.rule, self._states
        lines, seen = self._backwards(Context(self._arch, body, True), pc, last, floor), []
        for line in lines:
            seen.append(line)
            _, start, run = line
            if restores(run, prolog) and holds(states[start], body) and _sets_its_sizes(seen):
                return [line, *takewhile(_moves_sp_plainly, lines)][-1]
        part = None
        for line in (line for line in seen if line[2].code.step.kind not in ("nop", "end")):
            # Once a part starts where the body's rule holds, it takes only what adjoins it.
            if not part or line[2].rest is part[2] or not holds(states[part[1]], body):
                part = line
        return part

    def _backwards(
        self, context: Context, exit_at: int, last: Instruction, floor: int
    ) -> Iterator[_Line]:
        """An exit and the instructions that run straight up to it, as far as they have codes."""
        arch, states, conditions = self._arch, self._states, self._walk.conditions
        if isinstance(last.effect, Sign):
            return
        if "sp" in last.writes:  # such as `pop {pc}`
            pc, run = exit_at + last.size, ending(arch, 0)
        else:
            yield last, (pc := exit_at), (run := ending(arch, last.size))
        for _ in range(_MAX_INSTRUCTIONS):
            size = arch.unit if pc - arch.unit in states else 4
            pc -= size
            is_governed_alike = not conditions or conditions.get(pc) == conditions.get(exit_at)
            if pc < floor or pc not in states or not is_governed_alike:
                return
            instruction = arch.lift(self._code[pc : pc + 4])
            steps_on = instruction.flow in ("next", "call", "branch") or pc == exit_at
            if instruction.size != size or not steps_on:
                return
            if not (code := self._code_of(context, pc, instruction)):
                return
            yield instruction, pc, (run := longer(run, code))

    def _frameless_runs(self, prolog: Run, epilogs: list[Scope]) -> Iterator[Scope]:
        """Code that runs without the frame, such as an early exit, is an epilog of nops."""
        arch, floor = self._arch, prolog.length
        states = {s for s in set(self._states.values()) if s.sp == 0 and not holds(s, prolog.rule)}
        places = {pc for pc, state in self._states.items() if state in states and pc >= floor}
        for start, end, _, _ in epilogs:
            places.difference_update(range(start, end))
        sizes: list[int] = []
        for pc in sorted(places):
            sizes.append(self._instruction(pc).size)
            end = pc + sizes[-1]
            if end not in places or len(sizes) == _MAX_NOPS:
                run = ending(arch, sizes.pop())
                while sizes:
                    run = longer(run, nop(arch, sizes.pop()))
                yield Scope(end - run.length, end, run)

    def _instruction(self, pc: int) -> Instruction:
        return self._arch.lift(self._code[pc : pc + 4])

    def _code_of(self, context: Context, pc: int, instruction: Instruction) -> Code | None:
        if instruction.flow != "call":
            before, way_out = self._states[pc], self._walk.exits.get(pc)
            after = way_out.state if way_out else self._states.get(pc + instruction.size, before)
            return code_of(context, instruction, before, after)
        # A call is never assumed to leave sp alone, unless it is __chkstk.
        change = self._walk.calls.get(pc)
        if change is None and not is_probe(self._arch, self._instruction(pc + instruction.size)):
            return None
        step = Step("save", size=change if context.in_epilog else -change) if change else NOP
        return code_for(self._arch, step, instruction.size)


def is_probe(arch: Architecture, following: Instruction) -> bool:
    """Whether the call before this instruction is one of __chkstk."""
    return _size_register(following) == arch.probe[0]


def _padded(prolog: Run, length: int, code: Code) -> Run:
    while prolog.length < length:
        prolog = longer(prolog, code)
    return prolog


def _links_frames(state: State | None) -> bool:
    """Whether the frame chain's register points at its own saved value."""
    if not state or type(place := state.facts.get(state.arch.chain)) is not Stack:
        return False
    return state.owner(state.facts.get(place.offset)) == state.arch.chain


def _size_register(instruction: Instruction) -> str | None:
    """The register by which an instruction moves sp, if there is one."""
    move = instruction.effect
    if type(move) is Move and move.target == "sp" and move.addend:
        return move.addend.register
    return None


def _moves_sp_plainly(line: _Line) -> bool:
    instruction, _, run = line
    return "sp" in instruction.writes and not _size_register(instruction) and run.code.step != NOP


def _sets_its_sizes(lines: list[_Line]) -> bool:
    """Whether a run, listed backwards, includes what computes each register that it adds to sp."""
    unset: set[str | None] = set()
    for instruction, _, _ in lines:
        if (unset and instruction.writes & unset) or _size_register(instruction):
            unset -= instruction.writes
            if isinstance(move := instruction.effect, Move):
                unset.add(move.addend.register if move.addend else move.source)
    return unset <= {None}
