"""The assumptions under which a function is analysed: the user's, and a few that are tried."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from jitunwind._analysis.cover import NeedsCareError, cover
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.paths import Paths, Setting
from jitunwind._analysis.program import Program, Segment
from jitunwind._analysis.state import State, entered_under
from jitunwind._analysis.values import Resume
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Move
from jitunwind._rules import LEAF
from jitunwind._rules.premises import Premises


def setting_for(arch: Architecture, code: bytes, premises: Premises) -> Setting:
    """For a quick walk through a whole function that is taken to work."""
    calls, jumps, whole = premises.helper_calls, premises.jumps, range(len(code))
    program = Program(
        premises.convention(arch),
        [Segment(0, code)],
        partial=True,
        helper_calls=calls,
        jumps=jumps,
        works=True,
    )
    program.callees.update(dict.fromkeys(premises.entries))
    for pc in calls:
        if program.instruction_at(pc).flow != "call":
            raise UnwindError("helper_calls names this, but it is no call", offset=pc)
    for pc in jumps:
        if program.instruction_at(pc).flow not in ("call", "computed", "return"):
            raise UnwindError("jumps names this, but it is no call or computed jump", offset=pc)
    functions = [pc for pc, rule in premises.entries.items() if rule is LEAF or rule == LEAF]
    return Setting(
        program,
        lambda at: whole if at in whole else None,
        local_calls="inline",
        functions=functions,
    )


def entry_states(arch: Architecture, premises: Premises) -> dict[int, State]:
    convention = premises.convention(arch)
    return {pc: entered_under(convention, rule) for pc, rule in premises.entries.items()}


def analyses(quick: Setting, entries: dict[int, State]) -> Iterator[Analysis]:
    """Each in which no frame is lost, the likeliest first. After the last, it says why not."""
    with suppress(NeedsCareError, UnwindError):
        yield _with_freed_arguments(quick, entries)
    careful = replace(quick, careful=True)

    def apart() -> Iterator[Analysis]:
        with suppress(UnwindError):
            yield _with_freed_arguments(replace(careful, local_calls="apart"), entries)

    try:
        inline = _with_freed_arguments(careful, entries)
    except UnwindError:
        yield from apart()
        raise
    if (blamed := inline.whole.no_return) and _has_subroutine(inline.whole):
        # The frame may have been lost in the subroutine, and not by the return of a call.
        yield from (each for each in apart() if each.whole.no_return < blamed)
    yield inline
    yield from apart()


def _has_subroutine(walk: Paths) -> bool:
    return any(type(state.facts.get(state.arch.link)) is Resume for state in walk.states.values())


def _with_freed_arguments(setting: Setting, entries: dict[int, State]) -> Analysis:
    """Callees are taken to free their stack arguments, if only that lets the function leave."""

    def freeing() -> Analysis | None:
        if freed := _freed_arguments(setting.program, setting.bounds(min(entries)) or range(0)):
            with suppress(NeedsCareError, UnwindError):
                analysis = cover(replace(setting, claims=freed), entries)
                return analysis if _takes_frame_down(analysis.whole) else None
        return None

    try:
        plain = cover(setting, entries)
    except (NeedsCareError, UnwindError):
        if analysis := freeing():
            return analysis
        raise
    is_sure = not plain.whole.exits or _takes_frame_down(plain.whole)
    return plain if is_sure else freeing() or plain


def _freed_arguments(program: Program, function: range) -> dict[int, int]:
    """How far each call may move sp: a compiler takes back at once what a callee has freed."""
    freed, call, pc = {}, None, function.start
    while pc < function.stop:
        instruction = program.instruction_at(pc)
        size = -move.constant if isinstance(move := instruction.effect, Move) else 0
        if call is not None and size > 0 and move == Move("sp", "sp", -size):
            freed[call] = size
        if instruction.flow != "next" or "sp" in instruction.writes:
            call = pc if instruction.flow == "call" else None
        pc += instruction.size
    return freed


def _takes_frame_down(walk: Paths) -> bool:
    """Whether the function is left, and only with the caller's registers back in place."""
    states = [each.state for each in walk.exits.values() if each.kind in ("return", "jump")]
    tail_calls = (each.state for each in walk.exits.values() if each.kind == "computed")
    states += [state for state in tail_calls if state.is_restored]
    return bool(states) and all(state.is_restored for state in states)
