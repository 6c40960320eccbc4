"""Checks each code of a prolog or an epilog against its instruction.

Errors count their offset from the start of the prolog or epilog.
"""

from collections.abc import Callable

from jitunwind._analysis import machine
from jitunwind._analysis.values import Probed
from jitunwind._emit.balance import check_balance, undoes_a_part
from jitunwind._emit.checked import (
    Checked,
    Line,
    check_harm,
    run,
    unsaved_pointers,
)
from jitunwind._emit.describe import NOP, Context, end_code
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Access, Instruction, Move, Sign
from jitunwind._isa.steps import ALWAYS, CONDITION_NUMBERS, CONDITIONS, Code, Step
from jitunwind._rules import LEAF
from jitunwind._xdata.rules import fold

SIGNS = "pac_sign_lr stands for pacibsp and autibsp"
_TO_PARENT = "to go on in the parent's frame, call add_epilog(to_parent=True)"


def infer_code(so_far: Checked, written: bytes) -> Code:
    """The code for the next instruction."""
    context, instruction = so_far.context, so_far.context.arch.lift(written)
    if so_far.has_returned:
        raise UnwindError(f"`{instruction.text}` follows the end of the epilog")
    check_flow(context, instruction, so_far.branches)
    if only_leaves(context, instruction):
        return end_code(context.arch, instruction.size)
    return context.code_of(instruction, _step(so_far, instruction))


def check_code(so_far: Checked, code: Code, written: bytes) -> Checked:
    """Adds a code for what has been written since the last one."""
    context, kind = so_far.context, code.step.kind
    instructions = [*map(context.arch.lift, context.arch.each_instruction(written))]
    if len(instructions) > (code.opsize > 0):
        raise UnwindError(f"`{instructions[0].text}` has no code: each instruction needs its own")
    if kind == "end":
        return _check_end(so_far, code, instructions[0] if instructions else None)
    if kind == "custom":
        return so_far
    if not instructions:
        raise UnwindError(f"{named(code)} has no instruction: write it first, then add its code")
    (instruction,) = instructions
    if so_far.has_returned:
        raise UnwindError(f"`{instruction.text}` follows the end of the epilog")
    check_flow(context, instruction, so_far.branches)
    did = _step(so_far, instruction)
    # Only where an end code may stand for no instruction can a nop code stand for a return.
    may_be_nop = kind == "nop" and end_code(context.arch, 0).opsize == 0
    if kind == "next" and did and len(did.registers) == 2 and not did.size:
        code = code._replace(step=did)  # checked once its anchor comes
    elif only_leaves(context, instruction) and not may_be_nop:
        raise UnwindError(f"`{instruction.text}` ends the epilog, so it takes no {named(code)}")
    elif instruction.size == code.opsize and _takes_word_for(so_far, instruction, code.step, did):
        did = code.step
    elif instruction.size != code.opsize or not context.agree(code.step, did):
        raise UnwindError(mismatch(context, instruction, code, did))
    line = Line(so_far.length, instruction, code, did, run(context, so_far.state, instruction, did))
    extended = so_far._replace(state=line.after, lines=(*so_far.lines, line))
    return extended if context.in_epilog else _with_rule(so_far, extended)


def check_flow(context: Context, instruction: Instruction, follows_branch: bool = False) -> None:
    effect = instruction.effect
    if instruction.flow == "invalid":
        raise UnwindError(f"`{instruction.text}` is not an instruction of {context.arch.name}")
    signs = isinstance(effect, Sign) and effect.action != "strip"
    if isinstance(effect, Sign) and signs and (effect.modifier != "sp" or instruction.leaves):
        raise UnwindError(f"no code describes `{instruction.text}`: {SIGNS}")
    if instruction.governs:
        raise UnwindError(f"`{instruction.text}` cannot be part of a prolog or an epilog")
    is_early_exit = follows_branch and context.rule.caller_sp == LEAF.caller_sp
    if instruction.flow in ("return", "computed") and not (context.in_epilog or is_early_exit):
        raise UnwindError(f"`{instruction.text}` leaves the function; call add_epilog before it")


def epilog_condition(
    arch: Architecture, condition: str | None, it_block: Callable[[], tuple[int, ...]] | None
) -> tuple[int, int]:
    """An epilog's condition, and how many instructions its IT block has left, if that is read."""
    number = CONDITION_NUMBERS.get("al" if condition is None else str(condition).lower())
    if number is None or (number != ALWAYS and not arch.scope_condition.bits):
        raise UnwindError(f"{arch.name} has no epilog condition {condition!r}")
    # An explicit "al" vouches that whatever looks like an IT is data.
    if not it_block or (number == ALWAYS and condition is not None):
        return number, 0
    pending = it_block()
    if set(pending) - {ALWAYS} == {number} - {ALWAYS}:
        return number, len(pending) if number != ALWAYS else 0
    if not pending:
        raise UnwindError(f"an epilog with the condition {condition} must follow an IT instruction")
    names = ", ".join(CONDITIONS[min(each, ALWAYS)] for each in pending)
    raise UnwindError(f"the IT block runs this epilog on {names}, not on {CONDITIONS[number]}")


def only_leaves(context: Context, instruction: Instruction) -> bool:
    """Whether it is a return or tail branch that does nothing else, unlike `pop {pc}`."""
    return context.in_epilog and instruction.leaves and "sp" not in instruction.writes


def _step(so_far: Checked, instruction: Instruction) -> Step | None:
    state = so_far.state
    return so_far.context.step_of(instruction, state, machine.execute(state, instruction))


def _takes_word_for(
    so_far: Checked, instruction: Instruction, said: Step, did: Step | None
) -> bool:
    """Whether a code says something that the instructions so far do not show."""
    context, effect = so_far.context, instruction.effect
    if said.kind == "frame":  # MSVC's cookie helper takes sp back to the frame pointer
        is_reset = context.in_epilog and said.registers[0] == context.pointer
        return is_reset and instruction.flow == "call"
    if said.kind != "save" or said.scalable:
        return False
    if said.registers:
        # The body may have moved sp, so only the epilog's end shows how far from it a slot lies.
        is_by_pointer = isinstance(effect, Access) and effect.base != "sp" and context.sp_is_free
        return (
            is_by_pointer
            and context.in_epilog
            and did == said._replace(offset=did.offset if did else 0)
        )
    if instruction.flow == "call":
        return True  # such as MSVC's cookie helpers, which return with sp moved
    if did is None:
        return not isinstance(effect, Move) or effect.keep == -1
    # A callee other than __chkstk would have left its argument as it was.
    size = (
        isinstance(effect, Move)
        and effect.addend
        and so_far.state.facts.get(effect.addend.register)
    )
    return isinstance(size, Probed) and did.size == said.size * context.arch.probe[1]


def _with_rule(before: Checked, prolog: Checked) -> Checked:
    """Takes the prolog's last code into its rule, which must then recover the caller."""
    arch, rule, line = before.context.arch, before.context.rule, prolog.lines[-1]
    kind = line.code.step.kind
    if kind == "sign" and (rule.key or arch.link in rule.saved):
        raise line.error("must act on lr once, while it is not saved on the stack")
    if kind != "nop":
        if before.state.sp is None:
            raise line.error("needs to know sp, which has moved by an unknown amount")
        own = (each.code for each in prolog.lines[::-1] if each.code.step != NOP)
        rule = fold(arch, (*own, *prolog.phantom))
    check_harm(line, line.after, rule, unsaved_pointers(prolog), "before it is saved")
    return prolog._replace(context=prolog.context._replace(rule=rule), earlier=before)


def _check_end(so_far: Checked, code: Code, instruction: Instruction | None) -> Checked:
    context = so_far.context
    if so_far.has_returned and code.opsize:
        raise UnwindError(f"{named(code)} counts an instruction, but the epilog has returned")
    if not so_far.has_returned:
        if instruction is None:
            raise UnwindError("the epilog does not end in a return or a tail branch")
        if not only_leaves(context, instruction):
            raise UnwindError(
                f"`{instruction.text}` has no code, and is not the return or tail branch that "
                "must end an epilog"
            )
        if instruction.size != code.opsize:
            right = end_code(context.arch, instruction.size)
            raise UnwindError(f"{_wrong_size(instruction, code)}; {_suggestion(right)}")
        check_flow(context, instruction)
        ending = Line(so_far.length, instruction, code._replace(step=NOP), NOP, so_far.state)
        so_far = so_far._replace(lines=(*so_far.lines, ending))
    try:
        check_balance(prolog := so_far.prolog or so_far, so_far)
    except UnwindError as error:
        if not (so_far.may_be_early and undoes_a_part(prolog, so_far)):
            jumps = so_far.lines[-1].instruction.flow in ("jump", "computed")
            advice = f"; {_TO_PARENT}" if jumps and prolog.phantom != so_far.phantom else ""
            raise UnwindError(error.cause + advice, offset=error.offset) from None
    return so_far


def mismatch(context: Context, instruction: Instruction, code: Code, did: Step | None) -> str:
    said, text = code.step, f"`{instruction.text}`"
    try:
        advice = _suggestion(context.code_of(instruction, did))
    except UnwindError as error:
        return f"{error.cause} ({named(code)} is wrong for it)"
    if instruction.size != code.opsize:
        return f"{_wrong_size(instruction, code)}; {advice}"
    access = instruction.effect
    if isinstance(access, Access) and said.registers and access.load != context.in_epilog:
        wanted = "loads in an epilog" if context.in_epilog else "stores in a prolog"
        return f"{text} goes the wrong way for {named(code)}, which {wanted}; {advice}"
    if did and said.registers and did.registers and did._replace(registers=said.registers) == said:
        verb = "restores" if context.in_epilog else "saves"
        does, says = f"{verb} {'/'.join(did.registers)}", "/".join(said.registers)
    else:
        does = context.describe(did)
        says = "it restores a pair" if said.kind == "next" else f"it {context.describe(said)}"
    return f"{text} {does}, but {named(code)} says {says}; {advice}"


def _wrong_size(instruction: Instruction, code: Code) -> str:
    return (
        f"`{instruction.text}` is {instruction.size} bytes long, "
        f"but {named(code)} stands for {code.opsize}"
    )


def _suggestion(code: Code) -> str:
    return f"the matching code is {code.raw.hex(' ')}"


def named(code: Code) -> str:
    return f"{code.name} ({code.raw.hex(' ')})"
