"""From machine code to its rules."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import cast

from jitunwind._analysis.cover import NeedsCareError, cover
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Paths, Setting
from jitunwind._analysis.program import Program, Segment, code_bytes
from jitunwind._analysis.state import State, entered_under, join
from jitunwind._errors import UnwindError
from jitunwind._isa import BY_NAME, Architecture, architecture
from jitunwind._isa.instruction import Move
from jitunwind._rules import LEAF, Address, Rule, Rules
from jitunwind._rules.function import trusted_rules
from jitunwind._rules.premises import Entries, Jumps, Premises, checked_premises
from jitunwind._rules.rule import Saved


def analyze(
    arch: str,
    code: bytes,
    preserved: Iterable[str] | None = None,
    entries: Entries = (),
    parent: Rule | None = None,
    helper_calls: Mapping[int, int] | None = None,
    *,
    jumps: Jumps | None = None,
    outermost: bool = False,
) -> Rules:
    """The rule at each instruction of one function, from its machine code alone.

    `preserved` lists the registers that the function keeps for its caller, if they are not the
    platform's. `parent` is the rule of the frame that the code starts in. `entries` are more
    offsets at which it is entered as at 0, or a mapping from them to the rule there.
    `helper_calls` maps the offset of a call to how far its callee moves sp: negative allocates.
    `jumps` maps the offset of a computed jump or of a call to where execution goes on: `"leaves"`,
    `"stays"`, or a list of offsets. An `outermost` function has no caller, and ends a backtrace.

    Raises `UnwindError` with the instruction at which the frame is lost, if there is one.
    """
    isa, code = architecture(arch), code_bytes(code)
    options = preserved, entries, parent, helper_calls, jumps, outermost
    premises = checked_premises(isa, len(code), *options)
    if ends_backtraces(isa, premises):
        rows = [(0, Rule(Address("sp", 0), Saved({isa.link: None})))]
        return trusted_rules(isa, len(code), rows, premises, code)
    return rules_of(analyzed(isa, code, premises), premises)


def ends_backtraces(arch: Architecture, premises: Premises) -> bool:
    """Whether the code has no caller, or runs in a frame that has none."""
    return premises.outermost or premises.entries[0].saved.get(arch.link, 0) is None


def analyzed(arch: Architecture, code: bytes, premises: Premises) -> Analysis:
    """An analysis that has a frame for all of a function's code."""
    quick, entries = setting_for(arch, code, premises), entry_states(arch, premises)
    with suppress(NeedsCareError, UnwindError):
        if not _may_need_freeing(analysis := cover(quick, entries)):
            return analysis
    return _carefully(replace(quick, careful=True), entries)


def _carefully(setting: Setting, entries: dict[int, State]) -> Analysis:
    if freed := freed_arguments(setting.program):
        with suppress(UnwindError):
            analysis = cover(replace(setting, claims=freed), entries)
            if _takes_frame_down(analysis.whole):
                return analysis
    try:
        return cover(setting, entries)
    except UnwindError as refusal:
        with suppress(UnwindError):
            return cover(replace(setting, local_calls="apart"), entries)
        raise refusal from None


def setting_for(arch: Architecture, code: bytes, premises: Premises) -> Setting:
    """For a quick walk through a whole function that is taken to work."""
    calls, jumps, whole = premises.helper_calls, premises.jumps, range(len(code))
    program = Program(
        premises.convention(arch), [Segment(0, code)], partial=True, helper_calls=calls, jumps=jumps
    )
    program.callees.update(dict.fromkeys(premises.entries))
    for pc in calls:
        if program.instruction_at(pc).flow != "call":
            raise UnwindError("helper_calls names this, but it is no call", offset=pc)
    for pc in jumps:
        if program.instruction_at(pc).flow not in ("call", "computed", "return"):
            raise UnwindError("jumps names this, but it is no call or computed jump", offset=pc)
    return Setting(
        program,
        lambda at: whole if at in whole else None,
        trusts_code=True,
        local_calls="inline",
        functions={pc for pc, rule in premises.entries.items() if rule == LEAF},
    )


def entry_states(arch: Architecture, premises: Premises) -> dict[int, State]:
    convention = premises.convention(arch)
    return {pc: entered_under(convention, rule) for pc, rule in premises.entries.items()}


def freed_arguments(program: Program) -> dict[int, int]:
    """How far each call may move sp: compilers take back at once what a callee has freed."""
    freed, code = {}, program.segments[0]
    for pc in range(code.address, code.address + len(code.data), program.arch.unit):
        move = program.instruction_at(pc + 4).effect
        lowers_sp = isinstance(move, Move) and move == Move("sp", "sp", -abs(move.constant))
        if lowers_sp and program.instruction_at(pc).flow == "call":
            freed[pc] = -cast(Move, move).constant
    return freed


def _takes_frame_down(walk: Paths) -> bool:
    """Whether the function is left, and only with the caller's registers back in place."""
    states = [each.state for each in walk.exits.values() if each.kind != "fall"]
    return bool(states) and all(state.is_restored for state in states)


def _may_need_freeing(analysis: Analysis) -> bool:
    walk = analysis.whole
    return not _takes_frame_down(walk) and bool(freed_arguments(walk.setting.program))


def rules_of(analysis: Analysis, premises: Premises) -> Rules:
    program = analysis.whole.setting.program
    code = program.segments[0].data
    return trusted_rules(
        BY_NAME[program.arch.name], len(code), _rows(analysis.whole), premises, code
    )


def _rows(walk: Paths) -> Iterator[tuple[int, Rule]]:
    """Data and padding keep the rule before them."""
    states, last = walk.states | _in_it_blocks(walk), None
    states |= {pc: after_call(states[pc]) for pc in walk.calls}
    first_slots: dict[str, int] = {}
    for pc in sorted(states):
        if (state := states[pc]) is not last:
            last, frame = state, state.frame
            if frame.copies:
                frame = frame.without_copies(first_slots)
            if not frame.rule:
                cause = "the frame here depends on a condition, which a rule cannot say"
                raise UnwindError(cause, offset=pc)
            first_slots = frame.saves | first_slots
            yield pc, frame.rule


def _in_it_blocks(walk: Paths) -> dict[int, State]:
    """There, one rule has to hold whether or not the instructions before it have run."""
    states = {pc: walk.states[pc] for pc in walk.conditions}
    for _, pc, state, _ in walk.trail if states else ():
        if pc in states:
            states[pc] = join(states[pc], state)
    return states
