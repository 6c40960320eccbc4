"""From one state to the next: over an instruction, a call or one side of a branch."""

from bisect import bisect_left, bisect_right
from functools import cache, lru_cache

from jitunwind._analysis.execution import Execution, below
from jitunwind._analysis.program import Program
from jitunwind._analysis.state import Changes, State
from jitunwind._analysis.values import (
    CONSTANT_TYPES,
    Caller,
    Compared,
    Index,
    Number,
    Probed,
    Stack,
    is_on_stack,
)
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import (
    PAGE_MASK,
    Access,
    Compare,
    Fill,
    Instruction,
    Move,
    Scaled,
)
from jitunwind._isa.steps import CONDITION_NUMBERS

# For each condition that shows an index to be in range: whether it admits the constant itself.
_IN_RANGE = {CONDITION_NUMBERS["lo"]: False, CONDITION_NUMBERS["ls"]: True}


def execute(
    state: State, instruction: Instruction, program: Program | None = None, pc: int = 0
) -> State:
    """The state after an instruction. Only with a program is anything known about its address."""
    return state.changed(Execution(state, program, pc).run(instruction))


def passes_by(state: State, instruction: Instruction) -> bool:
    """A short cut for the commonest case: it only moves untracked values, perhaps among locals."""
    facts, effect = state.facts, instruction.effect
    if "flags" in facts or "memory" in facts or not facts.keys().isdisjoint(instruction.writes):
        return False
    if instruction.reads and not facts.keys().isdisjoint(instruction.reads):
        return False
    if type(effect) is not Access:
        return effect is None
    load, registers, size, base, offset, indexed, _, scalable, _ = effect
    if base == "pc" or not (load or facts.keys().isdisjoint(map(state.arch.homes.get, registers))):
        return False
    if type(at := facts.get(base)) is not Stack or indexed or scalable:
        return at is None and not (indexed and indexed.register in facts)
    start = at.offset + offset
    return bisect_right(state.slots, start - 8) == bisect_left(state.slots, start + size)


@lru_cache(maxsize=1 << 14)
def execute_quickly(state: State, instruction: Instruction) -> State | None:
    """Less than `execute` knows: no constants, and no register once it has been saved.

    That leaves few distinct states. It is None if constants could make a difference.
    """
    if passes_by(state, instruction):
        return state
    facts, effect = state.facts, instruction.effect
    if type(effect) is Access:
        by_register = (effect.indexed and not effect.load) or type(effect.write_back) is Scaled
        parts = [effect.base, effect.indexed.register] if effect.indexed else [effect.base]
        if "pc" in parts or (by_register and any(is_on_stack(facts.get(name)) for name in parts)):
            return None
    elif type(effect) is Move:
        terms = [effect.source, effect.addend.register] if effect.addend else []
        is_address = "pc" in terms or (effect.source == "pc" and effect.keep != PAGE_MASK)
        if is_address or (terms and any(is_on_stack(facts.get(name or "")) for name in terms)):
            return None
    elif type(effect) is Fill and is_on_stack(facts.get(effect.base)):
        return None
    if type(effect) is Compare and effect.register == "sp" and state.sp is None:
        return None
    changes = Execution(state, None, 0).run(instruction)
    for key, value in list(changes.items()):
        if type(value) in CONSTANT_TYPES:
            changes[key] = None
        elif type(key) is int and type(value) is Caller and facts.get(value.register) == value:
            changes.setdefault(value.register, None)
    return state.changed(changes)


@lru_cache(maxsize=1 << 11)
def after_call(state: State, is_probe: bool = False) -> State:
    """The state after a callee that keeps the calling convention, or else is `__chkstk`."""
    arch, (probe, factor) = state.arch, state.arch.probe
    changes: Changes = dict.fromkeys(state.facts.keys() & _scratch(arch))
    if isinstance(size := state.facts.get(probe), Number):
        changes[probe] = Number(size.value * factor) if is_probe else Probed(size.value)
    return state.changed(changes if state.sp is None else changes | below(state, state.sp))


@cache
def _scratch(arch: Architecture) -> frozenset[str]:
    return frozenset(arch.bits) - {"sp", *arch.tracked} | {arch.link, "flags"}


def with_sp(state: State, offset: int) -> State:
    return state.changed({"sp": Stack(offset), **below(state, offset)})


def assuming(state: State, condition: int | None) -> State:
    """The state on that side of a branch where its condition holds."""
    flags = state.facts.get("flags")
    if not isinstance(flags, Compared):
        return state
    state, known = state.but("flags", None), state.facts.get(flags.register)
    if isinstance(flags.other, str):
        goal = state.facts.get(flags.other)
        ends_probe_loop = condition == CONDITION_NUMBERS["eq"] and type(goal) is Stack
        return state.but("sp", goal) if ends_probe_loop and state.sp is None else state
    if condition not in _IN_RANGE or not isinstance(known, Index | None):
        return state
    limit = flags.other + _IN_RANGE[condition]
    return state.but(flags.register, Index(min(limit, known.limit if known else limit), True))
