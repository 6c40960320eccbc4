"""From machine code to its rules."""

from collections.abc import Iterable, Iterator, Mapping

from jitunwind._analysis.assumptions import analyses, entry_states, setting_for
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.paths import Paths
from jitunwind._analysis.program import code_bytes
from jitunwind._analysis.state import State, join
from jitunwind._analysis.values import Stack
from jitunwind._errors import UnwindError
from jitunwind._isa import BY_NAME, Architecture, architecture
from jitunwind._isa.instruction import Access
from jitunwind._rules import Address, Rule, Rules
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
    """Returns the rule at each instruction of one function, from its finished machine code alone.

    It needs no particular prolog. Registers may be saved in any order and at any time, and each
    path may have its own frame. Paths that meet with different sp need a frame pointer. The options
    say what the bytes cannot.

    The code is taken to work, so a call is taken not to return if its return would lose the frame.
    List a call that never returns in `jumps` if other code starts right behind it. Otherwise that
    code's rules can be wrong, without an error.

    Args:
        arch: `"arm64"`, or `"arm"` for Thumb-2.
        code: The function's bytes. It is entered at offset 0.
        preserved: The registers that the JIT's own convention keeps for a caller, in place of the
            platform's. `()` leaves only sp and the return address.
        entries: More offsets that are entered as 0 is, or a mapping from each to its `Rule`.
        parent: The rule of the frame that the code starts in, as a side exit, a lazy stub or a
            stencil does. It tells that x29 points into the frame only if its `caller_sp` counts
            from x29. A rule that `analyze` found does so where x29 is preserved and points at its
            own saved value. Otherwise state that `Rule` yourself.
        helper_calls: Maps the offset of a call to how far its callee moves sp. Negative allocates.
        jumps: Maps the offset of a computed jump or of a call to where execution goes on:

            - `"leaves"`: nowhere in this code, as after a tail call or a call that never returns;
            - `"stays"`: somewhere in this code, which for a call is the next instruction;
            - a list of offsets: at those, and no others.

        outermost: The function has no caller, as the first of a fiber. A backtrace ends in it.

    Raises:
        UnwindError: An option is malformed or names the wrong kind of instruction, or the frame is
            lost. Then it names the instruction, and the option that may settle it.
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
    """The likeliest analysis that has a frame for all of a function's code."""
    return next(analyses(setting_for(arch, code, premises), entry_states(arch, premises)))


def rules_of(analysis: Analysis, premises: Premises) -> Rules:
    program = analysis.whole.setting.program
    arch, code = BY_NAME[program.arch.name], program.segments[0].data
    return trusted_rules(arch, len(code), _rows(analysis.whole), premises, code)


def states_to_unwind(walk: Paths) -> dict[int, State]:
    """What a rule can rely on at each instruction.

    That of a call has to hold while the callee runs, and in an IT block on both outcomes.
    """
    states = walk.states.copy()
    for _, pc, state, _ in walk.trail if walk.conditions else ():
        if pc in walk.conditions:
            states[pc] = join(states.get(pc, state), state)
    for pc in walk.calls:
        states[pc] = after_call(states[pc])
    return states


def _rows(walk: Paths) -> Iterator[tuple[int, Rule]]:
    """Data and padding keep the rule before them."""
    states, last = states_to_unwind(walk), None
    first_slots = _reloaded_slots(walk) if walk.setting.careful else {}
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


def _reloaded_slots(walk: Paths) -> dict[str, int]:
    """Of several copies of a register, the code itself relies on the one that it loads again."""
    slots = {}
    for pc, state in walk.states.items():
        access = state.copies and walk.setting.program.instruction_at(pc).effect
        if (
            type(access) is Access
            and access.load
            and type(at := state.facts.get(access.base)) is Stack
        ):
            for number, name in enumerate(access.registers):
                slot = at.offset + access.offset + number * access.size // len(access.registers)
                if state.owner(state.facts.get(slot)) == name:
                    slots[name] = slot
    return slots
