"""Checks that an epilog, as a whole, undoes its prolog."""

from contextlib import suppress

from jitunwind._analysis.compare import locate, mismatches
from jitunwind._analysis.state import State, state_of
from jitunwind._analysis.values import Stack
from jitunwind._emit.checked import (
    MOVES_SP,
    Checked,
    Line,
    check_harm,
    frame_only,
    run,
    unsaved_pointers,
)
from jitunwind._emit.describe import NOP
from jitunwind._errors import UnwindError
from jitunwind._isa.steps import VL_EIGHTH
from jitunwind._rules import Address, Rule
from jitunwind._xdata.codes import resolve
from jitunwind._xdata.rules import fold


def check_balance(prolog: Checked, epilog: Checked) -> None:
    """Raises unless the epilog gives the caller back all that the prolog took."""
    context, lines = epilog.context, epilog.lines
    codes = resolve(context.arch, (line.code for line in lines))
    rules = [
        fold(context.arch, (*(c for c in codes[n:] if c.step != NOP), *epilog.phantom))
        for n in range(len(codes) + 1)
    ]
    for line, rule in zip(lines, rules, strict=False):
        moves_sp = line.did is None or line.did.size
        if line.code.step == NOP and moves_sp and not context._replace(rule=rule).sp_is_free:
            raise line.error(MOVES_SP)
    if epilog.phantom:
        state, cause = prolog.state.frame, _imbalance_under_parent(prolog, rules[0])
    else:
        state, sp = frame_only(prolog.state, context), _sp_before(prolog, lines, rules[0])
        state = state if sp is None else state_of(state.arch, state.facts | {"sp": Stack(sp)})
        cause = _imbalance(prolog, state, rules[0])
    if cause:
        raise UnwindError(cause, offset=lines[-1].offset)
    for line, rule in zip(lines, rules[1:], strict=True):
        if line.code.step.kind == "sign" and epilog.signs_with_key_a != prolog.signs_with_key_a:
            raise line.error("authenticates lr with another key than the prolog signed it with")
        state = run(context, state, line.instruction, line.did)
        check_harm(line, state, rule, [], "after it was restored")


def undoes_a_part(prolog: Checked, epilog: Checked) -> bool:
    """Which part is up when a branch comes here is left to the check of the whole function."""
    while prolog.earlier:
        with suppress(UnwindError):
            check_balance(prolog := prolog.earlier, epilog)
            return True
    return False


def _sp_before(prolog: Checked, lines: tuple[Line, ...], rule: Rule) -> int | None:
    """Where the epilog's codes take sp to be at its start."""
    released = 0
    for line in lines:
        said = line.code.step
        if line.did and line.did.kind == "frame":
            return prolog.state.sp  # until sp is set from the frame pointer, it may be anywhere
        released += line.did.size * (VL_EIGHTH if line.did.scalable else 1) if line.did else 0
        if said.kind == "frame":
            return -rule.caller_sp.offset - said.offset - released
    return -released


def _imbalance(prolog: Checked, state: State, epilog: Rule) -> str | None:
    """How the rule at an epilog's start differs from the prolog's."""
    arch, rule, (base, depth) = state.arch, prolog.context.rule, epilog.caller_sp
    if base != "sp" and (position := locate(state, Address(base, 0))) != -depth:
        return (
            f"the prolog points {base} at {_place(position)}, "
            f"but the epilog takes it to be at {_place(-depth)}"
        )
    if state.sp != prolog.state.sp and not _body_may_leave_sp_at(prolog, state.sp or 0):
        taken, returned = (_amount(each.sp and -each.sp) for each in (prolog.state, state))
        return f"the prolog takes {taken} bytes of stack, but the epilog returns {returned}"
    for name in unsaved_pointers(prolog):
        return f"the prolog sets {name} without saving it, so no epilog can restore it"
    for name in sorted(arch.preserved & {*rule.saved, *epilog.saved}):
        saved, loaded = rule.saved.get(name), epilog.saved.get(name)
        if not isinstance(loaded, Address):
            return f"the prolog saves {name}, but the epilog does not restore it"
        if not isinstance(saved, Address):
            return f"the epilog restores {name}, but the prolog does not save it"
        if (slot := locate(prolog.state, saved)) != (source := locate(state, loaded)):
            return (
                f"the prolog saves {name} at {_place(slot)}, "
                f"but the epilog loads it from {_place(source)}"
            )
    if rule.key and not epilog.key:
        return "the prolog signs lr, but the epilog does not authenticate it with autibsp"
    if epilog.key and not rule.key:
        return "the epilog authenticates lr, but the prolog does not sign it"
    return None


def _imbalance_under_parent(prolog: Checked, epilog: Rule) -> str | None:
    for name, really, said, _ in mismatches(prolog.state.frame, epilog):
        return f"the caller's {name} is {really}, but the epilog takes it to be {said}"
    for name in sorted(prolog.context.rule.saved.keys() - epilog.saved.keys()):
        if name in prolog.context.arch.preserved:
            return f"the prolog saves {name}, but the epilog does not restore it"
    return None


def _body_may_leave_sp_at(prolog: Checked, sp: int) -> bool:
    """Under a frame pointer it may allocate more, or take sp back to somewhere that it has been."""
    if not prolog.context.sp_is_free:
        return False
    frames = [n for n, line in enumerate(prolog.lines) if line.code.step.kind == "frame"]
    if not frames:
        return True  # the pointer is a parent's, whose rule does not say where sp has been
    first, *later = (line.after.sp for line in prolog.lines[frames[-1] :])
    only_body_allocates = prolog.state.sp in (None, first)
    has_been_there = sp in (first, *later, -prolog.context.rule.caller_sp.offset)
    return has_been_there or (only_body_allocates and sp < (first or 0))


def _place(position: int | None) -> str:
    if position is None:
        return "an unknown place"
    return f"the caller's sp {'-' if position < 0 else '+'} {_amount(abs(position))}"


def _amount(count: int | None) -> str:
    if count is None:
        return "an unknown number of"
    eighths, rest = divmod(count + VL_EIGHTH // 2, VL_EIGHTH)
    return f"{rest - VL_EIGHTH // 2:#x}" + (f" + {eighths}*vl/8" if eighths else "")
