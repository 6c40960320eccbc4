"""Code that has rules, but for which no table can be trusted on Windows."""

from jitunwind._analysis.paths import Paths
from jitunwind._errors import UnwindError
from jitunwind._infer.scopes import is_probe
from jitunwind._isa.instruction import Move

_PROBE_LENGTH = 4  # instructions from the first that sets a size to the allocation


def refuse_exits(walk: Paths, length: int) -> None:
    program = walk.setting.program
    for pc, (kind, state, _) in walk.exits.items():
        if kind == "return" and (state.sp or 0) < 0:
            cause = f"returns while the caller's sp is at sp+{-(state.sp or 0)}"
            raise UnwindError(f"`{program.instruction_at(pc).text}` {cause}", offset=pc)
    # Not every unwinder steps back from a return address before it looks it up.
    for pc in (length - 4, length - 2):
        if pc in walk.calls and pc + (call := program.instruction_at(pc)).size == length:
            cause = "comes last, so its return address lies outside the function"
            raise UnwindError(f"`{call.text}` {cause}; put a trap after it", offset=pc)


def refuse_unknown_helper(walk: Paths) -> None:
    """A first call that an allocation follows may allocate too, as MSVC's cookie helper does."""
    program, pc = walk.setting.program, min(walk.calls, default=None)
    if pc is None or walk.calls[pc] is not None or pc in walk.setting.claims:
        return
    call, rule = program.instruction_at(pc), walk.states[pc].frame.rule
    if rule and rule.caller_sp.base == "sp" and _allocates(walk, pc + call.size):
        cause = "is a call in the prolog that may move sp: state how far with helper_calls"
        raise UnwindError(f"`{call.text}` {cause}", offset=pc)


def _allocates(walk: Paths, start: int) -> bool:
    """Whether the code here lowers sp, or sets a size for __chkstk and then does."""
    program, at = walk.setting.program, start
    first = program.instruction_at(start)
    if isinstance(first.effect, Move) and first.effect[:2] == ("sp", "sp"):
        return first.effect.constant < 0
    for _ in range(_PROBE_LENGTH * (program.arch.probe[0] in first.writes)):
        at += program.instruction_at(at).size
        if is_probe(program.arch, program.instruction_at(at)):
            return True
    return False
