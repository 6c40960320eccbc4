"""The codes of a prolog or an epilog, which grow by one instruction at a time.

Each step is cached, so only the first function with a given frame pays for it.
"""

from collections.abc import Iterator
from functools import cache, cached_property, lru_cache

from jitunwind._analysis.compare import mismatches
from jitunwind._analysis.state import State, entry_state
from jitunwind._emit.check import check_flow
from jitunwind._emit.checked import uses_key_a
from jitunwind._emit.describe import NOP, Context, end_code
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Instruction
from jitunwind._isa.steps import Code
from jitunwind._xdata.codes import code_for
from jitunwind._xdata.rules import FoldedRule, fold

_remembered = lru_cache(maxsize=1 << 14)
_remembered_with_states = lru_cache(maxsize=1 << 12)  # which are large, and are kept alive by this


class Run:
    """A code and the `rest`, which an unwinder applies after it. An empty run has neither.

    So a prolog grows forwards from its start, and an epilog backwards from its end.
    """

    code: Code
    rest: "Run"

    def __init__(
        self, context: Context, rule: FoldedRule, active: tuple[Code, ...], raw: bytes, length: int
    ) -> None:
        self.context, self.rule = context, rule
        self.active = active  # the codes that do something, in unwinding order
        self.raw = raw  # all codes, in execution order
        self.length = length  # of their instructions

    @cached_property
    def sp_is_free(self) -> bool:
        return self.context.sp_is_free

    def rows(self) -> Iterator[tuple[int, int, FoldedRule]]:
        """The offset and the size of each instruction, and the rule before it."""
        run = self
        while run.length:
            if self.context.in_epilog:
                yield self.length - run.length, run.code.opsize, run.rule
            else:
                yield run.rest.length, run.code.opsize, run.rest.rule
            run = run.rest


@cache
def empty(arch: Architecture, in_epilog: bool) -> Run:
    return Run(Context(arch, leaf := fold(arch, ()), in_epilog), leaf, (), b"", 0)


@_remembered
def longer(rest: Run, code: Code) -> Run:
    context, rule, active = rest.context, rest.rule, rest.active
    if code.step.kind not in ("nop", "end"):
        rule = fold(context.arch, active := (code, *active))
        context = Context(context.arch, rule, context.in_epilog)
    raw = code.raw + rest.raw if context.in_epilog else rest.raw + code.raw
    run = Run(context, rule, active, raw, rest.length + code.opsize)
    run.code, run.rest = code, rest
    return run


@cache
def ending(arch: Architecture, size: int) -> Run:
    """An epilog that is only its last instruction."""
    return longer(empty(arch, True), end_code(arch, size))


@cache
def nop(arch: Architecture, size: int) -> Code:
    return code_for(arch, NOP, size) or end_code(arch, size)


def code_of(context: Context, instruction: Instruction, before: State, after: State) -> Code | None:
    """The code for an instruction that is no call, if one describes it."""
    code, homes = _code_in_any_frame(context.arch, context.in_epilog, instruction)
    if code and (context.in_epilog or homes.isdisjoint(context.rule.saved)):
        return code
    return _code_of(context, instruction, before, after)


@_remembered
def _code_in_any_frame(
    arch: Architecture, in_epilog: bool, instruction: Instruction
) -> tuple[Code | None, frozenset[str]]:
    """That of a save or an allocation whose operands tell all, unless it saves these again."""
    context, state = empty(arch, in_epilog).context, entry_state(arch)
    step = context.own_step(instruction)
    code = step and step.kind == "save" and _code_of(context, instruction, state, state)
    if not (step and code and code.step == step):
        return None, frozenset()
    return code, frozenset(arch.homes[name] for name in step.registers)


@_remembered_with_states
def _code_of(
    context: Context, instruction: Instruction, before: State, after: State
) -> Code | None:
    try:
        check_flow(context, instruction)
        code = context.code_of(instruction, context.step_of(instruction, before, after))
    except UnwindError:
        return None
    return None if uses_key_a(instruction) else code


@_remembered_with_states
def holds(state: State, rule: FoldedRule) -> bool:
    return not mismatches(state, rule)


@_remembered_with_states
def is_right(run: Run, states: tuple[State | None, ...]) -> bool:
    """Given the state at each place in a run where an instruction could start."""
    unit = run.context.arch.unit
    for at, size, rule in run.rows():
        is_too_wide = size > unit and states[at // unit + 1]
        if is_too_wide or ((state := states[at // unit]) and not holds(state, rule)):
            return False
    return True


@_remembered
def restores(epilog: Run, prolog: Run) -> bool:
    """Whether it loads each register that the prolog has saved for the caller."""
    return epilog.rule.saved.keys() >= prolog.context.arch.preserved & prolog.rule.saved.keys()
