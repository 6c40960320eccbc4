"""A prolog or an epilog as the general check sees it: each instruction, and the state after it."""

from typing import NamedTuple

from jitunwind._analysis import machine
from jitunwind._analysis.compare import mismatches
from jitunwind._analysis.state import State, entry_state, state_of, state_under
from jitunwind._analysis.values import Stack, is_on_stack
from jitunwind._emit.describe import Context
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Access, Instruction, Sign
from jitunwind._isa.steps import Code, Step
from jitunwind._rules import LEAF, Rule
from jitunwind._xdata.codes import SIGN_WITH_KEY_A
from jitunwind._xdata.rules import fold
from jitunwind._xdata.unfold import Codes, unfold

MOVES_SP = "moves sp while the unwinder depends on it, but has no code that says so"
_ANY_DEPTH = 1 << 30  # for an sp that is only known to lie below a parent's frame


class Line(NamedTuple):
    """An instruction with its code. `did` is None where sp moves by an unknown amount."""

    offset: int
    instruction: Instruction
    code: Code
    did: Step | None
    after: State

    def error(self, cause: str) -> UnwindError:
        return UnwindError(f"`{self.instruction.text}` {cause}", offset=self.offset)


class Checked(NamedTuple):
    """A prolog or an epilog, as far as it has been checked."""

    context: Context
    state: State
    lines: tuple[Line, ...] = ()
    earlier: "Checked | None" = None  # a prolog without its last line
    prolog: "Checked | None" = None  # of an epilog
    may_be_early: bool = False  # a branch may lead to the epilog with only a part of the frame
    phantom: Codes = ()  # of a parent's frame, which an unwinder takes down after these codes

    @property
    def length(self) -> int:
        return self.lines[-1].offset + self.lines[-1].instruction.size if self.lines else 0

    @property
    def has_returned(self) -> bool:
        return bool(self.prolog and self.lines and self.lines[-1].instruction.leaves)

    @property
    def signs_with_key_a(self) -> bool:
        signs = any(uses_key_a(line.instruction) for line in self.lines)
        return signs or SIGN_WITH_KEY_A in self.phantom

    @property
    def branches(self) -> bool:
        return any(line.instruction.flow == "branch" for line in self.lines)


def begin_prolog(arch: Architecture, parent: Rule | None = None) -> Checked:
    if not parent:
        return Checked(Context(arch, LEAF, in_epilog=False), entry_state(arch))
    rule, depth = fold(arch, phantom := unfold(arch, parent)), depth_of(parent)
    sp = Stack(-(_ANY_DEPTH if depth is None else depth))
    state = state_under(arch, rule, sp.offset).but("sp", sp)
    return Checked(Context(arch, rule, in_epilog=False), state, phantom=phantom)


def begin_epilog(prolog: Checked, may_be_early: bool, to_parent: bool = False) -> Checked:
    context, phantom = prolog.context._replace(in_epilog=True), prolog.phantom if to_parent else ()
    state = frame_only(prolog.state, context)
    return Checked(context, state, (), None, prolog, may_be_early, phantom)


def depth_of(rule: Rule) -> int | None:
    """How far sp lies below the caller's."""
    return rule.caller_sp.offset if rule.caller_sp.base == "sp" else rule.depth


def uses_key_a(instruction: Instruction) -> bool:
    effect = instruction.effect
    return isinstance(effect, Sign) and effect.action != "strip" and effect.key == "A"


def run(context: Context, before: State, instruction: Instruction, did: Step | None) -> State:
    if instruction.flow == "call":
        after = machine.after_call(before)
    elif instruction.flow in ("branch", "jump"):
        after = frame_only(before, context)  # a loop may run what follows any number of times
    else:
        after = machine.execute(before, instruction)
    if "pc" in instruction.writes and isinstance(instruction.effect, Access):
        after = after.but(context.arch.link, after.facts.get("pc"))
    pointer = before.facts.get(context.pointer or "")
    if did and did.kind == "frame" and context.in_epilog and type(pointer) is Stack:
        return machine.with_sp(after, pointer.offset - did.offset)
    if did and did.size and not did.scalable and before.sp is not None:
        return machine.with_sp(after, before.sp + (did.size if context.in_epilog else -did.size))
    return after


def frame_only(state: State, context: Context) -> State:
    kept = ("sp", context.pointer)
    facts = state.frame.facts.items()
    return state_of(
        state.arch, {k: held for k, held in facts if k in kept or not is_on_stack(held)}
    )


def unsaved_pointers(prolog: Checked) -> list[str]:
    """A function that never returns may set its frame pointer without saving it."""
    frames = (line for line in prolog.lines if line.code.step.kind == "frame")
    return [name for line in frames for name in line.code.step.registers if name in line.after.lost]


def check_harm(line: Line, state: State, rule: Rule, excused: list[str], when: str) -> None:
    for name, _, _, is_certain in mismatches(state, rule):
        if name == "sp" and (base := rule.caller_sp.base) != "sp":
            raise line.error(f"overwrites {base} while the unwinder needs it to find sp")
        if name == "sp":
            raise line.error(MOVES_SP)
        if name not in rule.saved and name not in excused:
            raise line.error(f"overwrites {name} {when}")
        if is_certain and name not in excused:
            raise line.error(f"overwrites the slot that holds {name}")
