"""Follows the usual prolog and epilog in plain integers, at a fraction of the general check's cost.

An instruction is plain if it does exactly what its code says, whatever the registers hold. A plain
prolog saves each register once, inside its frame, and a plain epilog undoes that in reverse.
Nothing is refused here: None hands the question to the general check.
"""

from functools import cache
from typing import NamedTuple

from jitunwind._emit.describe import NOP, Context
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Access, Instruction, Move, Sign
from jitunwind._isa.steps import Code, Step, width
from jitunwind._rules import Address, Rule
from jitunwind._xdata.codes import next_pair

END = Step("end")
_MAX_DEPTH = 1 << 12  # of a saved register, which keeps `Frame.taken` small


class Frame(NamedTuple):
    """What plain instructions have built. Depths count down from the caller's sp."""

    step: Step  # the latest
    earlier: "Frame | None"
    depth: int  # of sp
    pointer: int | None  # the depth of the frame pointer
    saved: frozenset[str]
    taken: int  # a bit for each byte that holds a saved register, by its depth
    sp_is_free: bool  # no save follows the frame pointer


EMPTY = Frame(NOP, None, 0, None, frozenset(), 0, False)


def bytes_at(depth: int, size: int) -> int:
    """The bits of `Frame.taken` for `size` bytes upwards from a depth."""
    top = depth - size
    return 0 if depth <= 0 or top >= _MAX_DEPTH else (1 << depth) - (1 << max(top, 0))


def step_of(arch: Architecture, written: bytes, in_epilog: bool) -> Step | None:
    """What one instruction does to any frame."""
    instruction = arch.lift(written)
    if instruction.size != len(written) or instruction.governs:
        return None
    if instruction.flow != "next":
        only_leaves = instruction.leaves and not instruction.effect and instruction.writes <= {"pc"}
        return END if only_leaves else None
    if isinstance(instruction.effect, Sign) and instruction.effect[1:] != ("B", "sp"):
        return None
    if _is_idle(arch, instruction):
        return NOP
    step = _any_frame(arch, in_epilog).own_step(instruction)
    return step if step != NOP and step and not step.scalable else None


@cache
def _any_frame(arch: Architecture, in_epilog: bool) -> Context:
    return Context(arch, Rule(Address(arch.chain, 0), {}), in_epilog)


def _is_idle(arch: Architecture, instruction: Instruction) -> bool:
    effect = instruction.effect
    if isinstance(effect, Move) and effect.source == "pc" and effect.keep == -1:
        return False  # it may point into the function, for a jump
    only_computes = isinstance(effect, Move | None) or (isinstance(effect, Access) and effect.load)
    keeps_frame = "sp" not in instruction.writes and arch.preserved.isdisjoint(instruction.writes)
    return only_computes and keeps_frame


def built(arch: Architecture, frame: Frame, step: Step) -> Frame | None:
    """The frame after a step of a prolog."""
    _, _, depth, pointer, saved, taken, sp_is_free = frame
    kind, registers, offset, size, _ = step
    if kind == "save":
        depth += size
        room = width(registers[0]) * len(registers) if registers else 0
        if room:
            if not 0 <= offset <= depth - room or depth > _MAX_DEPTH:
                return None
            slots = bytes_at(depth - offset, room)
            are_new = arch.preserved.issuperset(registers) and saved.isdisjoint(registers)
            if taken & slots or not are_new:
                return None
            saved, taken, sp_is_free = saved.union(registers), taken | slots, False
    elif kind == "frame":
        if pointer is not None or registers != (arch.chain,) or arch.chain not in saved:
            return None
        pointer, sp_is_free = depth - offset, True
    elif kind == "nop":
        return frame
    elif kind != "sign" or frame is not EMPTY:
        return None
    return Frame(step, frame, depth, pointer, saved, taken, sp_is_free)


def undone(
    arch: Architecture, frame: Frame, said: Step, did: Step | None, before: Code | None
) -> Frame | None:
    """The frame after an instruction of an epilog, whose code follows the code `before`."""
    if did is None or (did != said and said.kind != "next"):
        return None
    awaits_anchor = before is not None and before.name == "save_next"
    if did.kind in ("nop", "end") or not frame.earlier:
        stays = said == NOP or (said == END and frame is EMPTY)
        return frame if stays and not awaits_anchor else None
    if frame.step.kind == "frame" and did.kind != "frame":
        frame = frame.earlier  # sp need not be set from the frame pointer
    while did.kind == "frame" and frame.earlier and not frame.step.registers:
        frame = frame.earlier  # but that undoes the allocations below it
    if frame.step != did or not frame.earlier:
        return None
    if said.kind == "next" and next_pair(arch, frame.earlier.step) != did:
        return None
    return frame.earlier
