"""Lets the screen take prologs and epilogs that are not plain, such as those of large frames.

They have passed the general check, which takes some codes at their word and knows no body. Here
each instruction must do exactly what its code says, so that the analysis could find nothing more.
"""

from jitunwind._analysis import machine
from jitunwind._analysis.state import State
from jitunwind._emit import checked, plain
from jitunwind._emit.checked import Line
from jitunwind._emit.codes import UnwindCodes
from jitunwind._emit.describe import NOP, Context
from jitunwind._emit.plain import Frame
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Move

ANY_DEPTH = -1
_MAX_DEPTH = 1 << 16  # of a saved register, which keeps `Frame.taken` small


def frame_of(prolog: UnwindCodes) -> Frame | None:
    """What a prolog has built, if it is exact."""
    arch = prolog.scope.arch
    if not _is_exact(prolog, checked.begin_prolog(arch).state):
        return None
    context, state = prolog.checked.context, prolog.checked.state
    saved = frozenset(context.rule.saved)
    has_usual_pointer = not context.pointer or context.pointer in saved & {arch.chain}
    if not has_usual_pointer or not all(-_MAX_DEPTH <= slot < 0 for slot in state.slots):
        return None
    pointer = context.rule.caller_sp.offset if context.pointer else None
    taken = sum((1 << -slot) - (1 << max(-slot - arch.word, 0)) for slot in state.slots)
    return plain.EMPTY._replace(
        depth=_size(prolog),
        pointer=pointer,
        saved=saved,
        taken=taken,
        sp_is_free=context.sp_is_free,
    )


def depth_released(epilog: UnwindCodes) -> int | None:
    """How deep an exact epilog takes sp to be, or ANY_DEPTH if it first sets sp anew."""
    prolog = epilog.scope.prolog
    if not prolog or epilog.scope.may_be_early or epilog.machine_code is None:
        return None
    if not _is_exact(epilog, checked.begin_epilog(prolog.checked, False).state):
        return None
    resets = [line.offset for line in epilog.checked.lines if line.code.step.kind == "frame"]
    return ANY_DEPTH if resets == [0] else None if resets else _size(epilog)


def first_allocations(arch: Architecture, body: bytes) -> list[int]:
    """The constants that a body starts by taking from sp. LLVM gives these no codes."""
    sizes = []
    for written in arch.each_instruction(body):
        step = plain.step_of(arch, written, False)
        if not step or step.size <= 0 or not isinstance(arch.lift(written).effect, Move):
            break
        sizes.append(step.size)
    return sizes


def _size(codes: UnwindCodes) -> int:
    return sum(line.code.step.size for line in codes.checked.lines)


def _is_exact(codes: UnwindCodes, state: State) -> bool:
    if codes.machine_code is None or any(not code.opsize for code in codes.decoded()):
        return False
    steps = [line.code.step for line in codes.checked.lines]
    moved = [name for step in steps if step.kind == "save" for name in step.registers]
    if len(moved) != len(set(moved)):
        return False
    for line in codes.checked.lines:
        written = codes.machine_code[line.offset :][: line.instruction.size]
        if not _does_as_said(codes.checked.context, state, line, written):
            return False
        state = line.after
    return True


def _does_as_said(context: Context, before: State, line: Line, written: bytes) -> bool:
    arch, instruction, said = context.arch, line.instruction, line.code.step
    effect = instruction.effect
    if instruction.flow == "call":  # of a stack probe
        return said == NOP and not context.in_epilog
    if isinstance(effect, Move) and effect.addend and effect.target == "sp" == effect.source:
        return said == context.step_of(instruction, before, machine.execute(before, instruction))
    is_usual = arch.preserved.issuperset(said.registers)
    return is_usual and said == plain.step_of(arch, written, context.in_epilog)
