"""Unwind info from finished machine code: the analysis, encoded as Windows' codes.

Where it is not plain how far the prolog goes, a few lengths are tried against the one analysis.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.program import Program, single_function
from jitunwind._analysis.state import entry_state
from jitunwind._emit.emitter import CodeBuffer
from jitunwind._emit.info import UnwindInfo
from jitunwind._errors import UnwindError
from jitunwind._infer.scopes import Prolog, Scope, ScopeFinder
from jitunwind._isa import architecture
from jitunwind._isa.steps import CONDITIONS
from jitunwind._verify.entries import Table
from jitunwind._verify.function import FunctionCheck
from jitunwind._verify.report import Finding, report_of
from jitunwind._xdata.block import Block

_MAX_PROLOGS = 6
_NEARBY = 16  # bytes
_DATA_CUTS = 4096  # how far apart the places are at which data may be cut


def infer(
    arch: str,
    code: bytes,
    *,
    layout: str = "compact",
    max_size: int | None = None,
    helper_calls: Mapping[int, int] | None = None,
) -> list[Block]:
    """The blocks of one function, proved by `verify`, from its machine code alone.

    `helper_calls` maps the offset of a call to how far its callee moves sp: negative allocates.
    """
    program = single_function(architecture(arch), code, helper_calls)
    info, blocks = infer_function(program, layout, may_continue=True)
    if max_size is None:
        return blocks
    info.split(max_size=max_size)
    return info.allocate()


def infer_function(
    program: Program, layout: str, *, may_continue: bool
) -> tuple[UnwindInfo, list[Block]]:
    """A closed `UnwindInfo`, and its blocks as they are. `may_continue` allows a cold part."""
    arch, code = program.arch, program.segments[0].data
    if not code or len(code) % arch.unit:
        raise UnwindError(f"{len(code)} bytes are not a whole, positive number of instructions")
    for offset in program.helper_calls:
        if program.instruction_at(offset).flow != "call":
            raise UnwindError("helper_calls names this, but it is no call", offset=offset)
    whole = range(len(code))
    refused: dict[tuple[Block, ...], Finding] = {}  # both analyses mostly give the same tables
    for careful in (False, True):
        setting = Setting(program, lambda at: whole if at in whole else None, careful)
        analysis = Analysis(Walk(setting).enter(0, entry_state(arch)))
        analysis.guess_gaps([whole])
        finder, faults = ScopeFinder(analysis), []
        for prolog in finder.prologs()[:_MAX_PROLOGS]:
            scopes = prolog, finder.epilogs(prolog)
            blocks = tuple(_described(analysis, layout, *scopes).allocate())
            if blocks not in refused:
                table = Table(program, blocks, may_continue=may_continue)
                if not (findings := _findings(table, analysis)):
                    return _described(analysis, layout, *scopes), list(blocks)
                refused[blocks] = findings[0]
            faults.append(refused[blocks])
    # The prolog that got furthest is the likeliest.
    raise _refusal(max(faults, key=lambda fault: fault.offset), finder.obstacle, analysis)


def _refusal(finding: Finding, obstacle: UnwindError | None, analysis: Analysis) -> UnwindError:
    """The instruction that causes a failure explains it better than its symptom does."""
    if obstacle and 0 <= finding.offset - (obstacle.offset or 0) <= _NEARBY:
        return obstacle
    for source, pc, state, _ in analysis.reached.trail:
        if source is not None and pc == finding.offset and (lost := state.lost - {"sp"}):
            text = analysis.whole.setting.program.instruction_at(source).text
            cause = f"`{text}` overwrites {min(lost)}, which is saved nowhere"
            return UnwindError(cause, offset=source)
    return UnwindError(f"no table can be proved: {finding.message}", offset=finding.offset)


def _findings(table: Table, analysis: Analysis) -> Sequence[Finding]:
    outcome = FunctionCheck(table, table.entries[0], table.entries[1:]).outcome(analysis)
    return report_of(table.entries[index].placed(each) for index, each in outcome.findings).findings


class _AnalyzedCode(CodeBuffer):
    """Knows where instructions start, which data in front of them would otherwise hide."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__()
        self._analysis = analysis

    def cuts(self, start: int, end: int, /) -> Sequence[int]:
        walk = self._analysis.whole
        in_data = (gap[_DATA_CUTS::_DATA_CUTS] for gap in self._analysis.gaps(range(end), walk))
        places = chain(walk.states.keys() - walk.conditions.keys(), *in_data)
        return sorted(place for place in places if start < place < end)


def _described(analysis: Analysis, layout: str, prolog: Prolog, epilogs: list[Scope]) -> UnwindInfo:
    program, buffer = analysis.whole.setting.program, _AnalyzedCode(analysis)
    code = program.segments[0].data
    info = UnwindInfo(program.arch.name, buffer, layout=layout, check=False)
    for each in prolog.codes:
        info.add_code(each.raw)
    for start, codes, condition in epilogs:
        buffer.write(code[buffer.location() : start])
        info.add_epilog(condition=CONDITIONS[condition])
        for each in codes:
            info.add_code(each.raw)
    buffer.write(code[buffer.location() :])
    info.close()
    return info
