"""From machine code to its rules."""

from collections.abc import Iterable, Iterator, Mapping

from jitunwind._analysis.flow import Setting
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.machine import after_call
from jitunwind._analysis.program import Program, Segment, code_bytes
from jitunwind._analysis.state import state_under
from jitunwind._errors import UnwindError
from jitunwind._isa import architecture
from jitunwind._rules import Address, Rule, Rules
from jitunwind._rules.function import trusted_rules
from jitunwind._rules.premises import Entries, Jumps, checked_premises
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
    if outermost:
        rows = [(0, Rule(Address("sp", 0), Saved({isa.link: None})))]
        return trusted_rules(isa, len(code), rows, premises, code)
    convention, whole = premises.convention(isa), range(len(code))
    program = Program(
        convention, [Segment(0, code)], partial=True, helper_calls=premises.helper_calls
    )
    setting = Setting(program, lambda at: whole if at in whole else None, True)
    first = premises.entries[0]
    analysis = Analysis(setting, 0, state_under(convention, first, -(first.depth or 0)))
    analysis.guess_gaps([whole])
    return trusted_rules(isa, len(code), _rows(analysis), premises, code)


def _rows(analysis: Analysis) -> Iterator[tuple[int, Rule]]:
    for pc, state in sorted(analysis.whole.states.items()):
        if not (rule := (after_call(state) if pc in analysis.whole.calls else state).frame.rule):
            raise UnwindError("the frame is lost", offset=pc)
        yield pc, rule
