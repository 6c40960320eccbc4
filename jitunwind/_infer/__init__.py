"""Unwind info from finished machine code: the analysis, encoded as Windows' codes.

Most functions have one prolog whose codes are its instructions', as their compiler would write
them. That is the smallest form. All others are cut into regions by their rules.
"""

from collections.abc import Iterable, Mapping

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.program import code_bytes, single_function
from jitunwind._analysis.rules import analyzed, ends_backtraces, rules_of
from jitunwind._analysis.state import entry_state
from jitunwind._emit.info import checked_max_size, is_compact
from jitunwind._errors import UnwindError
from jitunwind._infer.doubts import refuse_exits, refuse_unknown_helper
from jitunwind._infer.fragments import Form, blocks_of
from jitunwind._infer.scopes import ScopeFinder
from jitunwind._isa import Architecture, architecture
from jitunwind._rules import Rule
from jitunwind._rules.premises import Entries, Jumps, Premises, checked_premises
from jitunwind._verify import verify_table
from jitunwind._verify.entries import Table
from jitunwind._xdata.block import Block
from jitunwind._xdata.regions import blocks_for
from jitunwind._xdata.unfold import NO_END


def infer(
    arch: str,
    code: bytes,
    *,
    layout: str = "compact",
    max_size: int | None = None,
    helper_calls: Mapping[int, int] | None = None,
    preserved: Iterable[str] | None = None,
    entries: Entries = (),
    parent: Rule | None = None,
    jumps: Jumps | None = None,
    outermost: bool = False,
) -> list[Block]:
    """The blocks of one function, from its machine code alone.

    `layout` and `max_size` are as for `UnwindInfo` and `split`, and the rest as for `analyze`.
    """
    isa, code = architecture(arch), code_bytes(code)
    options = preserved, entries, parent, helper_calls, jumps, outermost
    premises = checked_premises(isa, len(code), *options)
    if ends_backtraces(isa, premises):
        raise UnwindError(NO_END)
    return infer_function(isa, code, premises, Form(is_compact(layout), checked_max_size(max_size)))


def infer_function(
    arch: Architecture, code: bytes, premises: Premises, form: Form, no_regions: str = ""
) -> list[Block]:
    """`no_regions` is the reason why one prolog has to do, if there is one."""
    try:
        analysis = analyzed(arch, code, premises)
        refuse_exits(analysis.whole, len(code))
    except UnwindError:
        if blocks := _proved(arch, code, premises, form):
            return blocks
        raise
    if scopes := ScopeFinder(analysis).find():
        return blocks_of(arch, analysis, *scopes, form)
    if blocks := _proved(arch, code, premises, form):
        return blocks
    refuse_unknown_helper(analysis.reached)
    blocks = blocks_for(rules_of(analysis, premises), compact=form.compact, max_size=form.max_size)
    if no_regions:
        cause = f"one prolog cannot describe the frame after this instruction, and {no_regions}"
        raise UnwindError(cause, offset=blocks[0].end - arch.unit)
    return blocks


def _proved(arch: Architecture, code: bytes, premises: Premises, form: Form) -> list[Block]:
    """Blocks with one prolog that `verify` proves, or none.

    Unlike rules, codes can count in vector lengths and pass over bytes that nothing leads to. And a
    careful walk sees that an epilog need not load a register which the body has left alone.
    """
    calls, whole = premises.helper_calls, range(len(code))
    program = single_function(arch, code, calls)
    names_calls = all(program.instruction_at(pc).flow == "call" for pc in calls)
    if premises != Premises(helper_calls=calls) or not names_calls:
        return []
    setting = Setting(program, lambda at: whole if at in whole else None, careful=True)
    analysis = Analysis(Walk(setting).enter(0, entry_state(arch)))
    analysis.guess_gaps([whole])
    if not (scopes := ScopeFinder(analysis).find()):
        refuse_unknown_helper(analysis.reached)
        return []
    table = Table(program, blocks_of(arch, analysis, *scopes, Form()), may_continue=True)
    has_findings = any(each.findings for each in verify_table(table).values())
    return [] if has_findings else blocks_of(arch, analysis, *scopes, form)
