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
    """Returns the blocks of one function, from its finished machine code alone.

    It runs `analyze`, and reads a prolog and epilogs off the frames that this finds. Where one
    prolog cannot describe the function, it is cut into regions, as MSVC does for shrink-wrapped
    code. Each has the frame that it starts in as a phantom prolog, and on Thumb-2 each change of
    frame starts one. A code there stands for a change of frame, and need not be what its
    instruction does. Windows calls no handler in a region's prolog or epilog.

    A branch that leaves `code` with the frame in place, or running off its end, is taken to lead to
    a cold part, which the blocks do not cover. `verify` calls such a function unknown. Of the
    options it takes only `helper_calls`, so it may not prove blocks that rest on the others.

    Args:
        arch: `"arm64"`, or `"arm"` for Thumb-2.
        code: The function's bytes.
        layout: `"compact"` or `"coreclr"`, as for `UnwindInfo`.
        max_size: The most bytes of a fragment, as for `UnwindInfo.split`. A function is split
            anyway where it must be. A fragment starts only at an instruction that is reached, or
            every 4,096 bytes in data, so data can make one longer. If one starts in data that reads
            as a whole routine, `verify` calls it unknown.
        helper_calls: As for `analyze`. A call that an allocation follows in the prolog must be
            `__chkstk`, lead into `code`, or be listed here. MSVC's helper that pushes a stack
            cookie moves sp by -16, and the one that pops it by 16.
        preserved: As for `analyze`.
        entries: As for `analyze`.
        parent: As for `analyze`.
        jumps: As for `analyze`.
        outermost: `True` is refused, since Windows ends a backtrace only at a return address of
            zero. Enter such a function with lr zero.

    Raises:
        UnwindError: `analyze` refuses the code, or Windows' codes cannot say a frame. They cannot
            say that a register is kept in another, that sp lies above the caller's, or that the
            frame is found through any ARM64 register but x29; `dwarf.eh_frame` can. Also refused
            are a return that leaves part of the frame, and a call as the last instruction, since
            not every unwinder steps back from a return address. Put a trap after it.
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
