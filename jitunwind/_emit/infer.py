"""Unwind info from finished machine code.

The prolog and the epilogs are found by the same inference that `infer_codes` uses. Where it is not
plain how far the prolog goes, each reading is tried, and only one that the verifier proves counts.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, pairwise
from typing import NamedTuple

from jitunwind._arch import ARM64, architecture
from jitunwind._check import trace as traces
from jitunwind._check.program import Program, single_function
from jitunwind._check.survey import Site, survey
from jitunwind._check.trace import Trace
from jitunwind._check.verifier import verify_function
from jitunwind._check.verifier.helpers import sp_change
from jitunwind._emit.emitter import CodeBuffer
from jitunwind._emit.info import UnwindInfo
from jitunwind._errors import UnwindError
from jitunwind._format.block import Block
from jitunwind._format.codes import code_for
from jitunwind._model import ALWAYS, CONDITIONS, Step

_MAX_INSTRUCTIONS = 64  # in a prolog or an epilog
_MAX_READINGS = 6
_NEARBY = 16  # bytes


class _Epilog(NamedTuple):
    start: int
    condition: int
    trace: Trace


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
    info = infer_info(arch, code, layout=layout, helper_calls=helper_calls)
    info.split(max_size=max_size)
    return info.allocate()


def infer_info(
    arch: str, code: bytes, *, layout: str, helper_calls: Mapping[int, int] | None
) -> UnwindInfo:
    """The closed `UnwindInfo` of a function, with nothing reserved."""
    program = single_function(architecture(arch), code, [], helper_calls)
    program.may_continue = True  # in a cold part or a region, which needs blocks of its own
    function = _Function(program, layout)
    refusals = []
    for prolog in islice(function.prologs(), _MAX_READINGS):
        epilogs = list(function.epilogs(prolog))
        program.blocks = function.describe(prolog, epilogs).allocate()
        if report := verify_function(program):
            return function.describe(prolog, epilogs)
        refusals.append(report.findings[0])
    # An instruction that no code describes explains a failure behind it better than its symptom.
    finding, obstacle = refusals[0], function.obstacle
    if obstacle and 0 < finding.offset - (obstacle.offset or 0) <= _NEARBY:
        raise obstacle
    raise UnwindError(f"no table can be proved: {finding.message}", offset=finding.offset)


class _Function:
    def __init__(self, program: Program, layout: str) -> None:
        self._program, self._arch, self._layout = program, program.arch, layout
        self.code = program.sections[0].data
        if not self.code or len(self.code) % self._arch.unit:
            cause = f"{len(self.code)} bytes are not a whole, positive number of instructions"
            raise UnwindError(cause)
        self._sites = survey(program, len(self.code))
        self.obstacle: UnwindError | None = None  # what stopped the search for the prolog
        for offset in program.helper_calls:
            if not any(s.offset == offset and s.instruction.flow == "call" for s in self._sites):
                raise UnwindError("helper_calls names this, but it is no call", offset=offset)

    def prologs(self) -> Iterator[Trace]:
        """Each prefix that ends in a step of building the frame, the likeliest first."""
        trace = traces.begin_prolog(self._arch)
        likely, is_straight = [trace], True
        others: list[Trace] = []
        for index, site in enumerate(self._sites[:_MAX_INSTRUCTIONS]):
            flow = site.instruction.flow
            if site.offset != trace.length or site.leaves or site.instruction.governs:
                break
            try:
                before, trace = trace, self._extend(trace, index)
            except UnwindError as error:
                self.obstacle = error if is_straight and not self._releases(trace, site) else None
                break
            is_straight = is_straight and flow not in ("branch", "jump")
            step = trace.codes[-1].step
            if step.kind != "nop" or self._links_frames(trace):
                is_needed = not before.context.frame.sp_is_free or bool(step.registers)
                is_likely = is_straight and (step.kind != "frame" or self._links_frames(trace))
                if is_needed:
                    (likely if is_likely else others).append(trace)
        yield from [likely[-1], *others, *likely[-2::-1]]

    def _releases(self, prolog: Trace, site: Site) -> bool:
        did = prolog.context.lift(site.instruction)
        return did is not None and did.size < 0

    def _links_frames(self, prolog: Trace) -> bool:
        """Whether the last instruction points the frame chain's register at its own saved value."""
        did, frame = prolog.lines[-1].did, prolog.context.frame
        chain = "x29" if self._arch is ARM64 else "r11"
        if did is None or did.kind != "frame" or did.registers != (chain,):
            return False
        return chain in frame.saved and frame.saved[chain].start == did.offset - (frame.depth or 0)

    def epilogs(self, prolog: Trace) -> Iterator[_Epilog]:
        floor = prolog.length
        for index, site in enumerate(self._sites):
            if (
                site.leaves
                and site.offset >= floor
                and (epilog := self._epilog(prolog, index, floor))
            ):
                yield epilog
                floor = site.end

    def _epilog(self, prolog: Trace, last: int, floor: int) -> _Epilog | None:
        """The shortest run up to an exit that undoes the prolog, with any sp change before it."""
        sites, exit_ = self._sites, self._sites[last]
        best = None
        for first in self._starts(last, floor):
            if best and "sp" not in sites[first].instruction.writes:
                break
            with suppress(UnwindError):
                trace = traces.begin_epilog(prolog)
                for index in range(first, last + 1):
                    trace = self._extend(trace, index)
                trace = trace if trace.ended else traces.checked_end(trace, b"")
                best = _Epilog(sites[first].offset, exit_.condition, trace)
        if best:
            # Without a frame, only an epilog at the very end is worth its bytes: it lets it pack.
            return best if prolog.codes or (exit_.end == len(self.code) and exit_.reached) else None
        return self._partial_epilog(prolog, last, floor) if exit_.reached else None

    def _partial_epilog(self, prolog: Trace, last: int, floor: int) -> _Epilog | None:
        """An exit that undoes less, such as an early one. The verifier decides if that is right."""
        sites = self._sites
        returns = sites[last].instruction.text in ("ret", "bx lr") or self._undoes(last)
        if not returns and (sites[last].offset == floor or not self._undoes(last - 1)):
            return None  # a jump that takes the frame along
        first = last
        for index in self._starts(last, floor):
            if index < last and not self._undoes(index):
                break
            first = index
        trace = traces.begin_epilog(prolog)
        try:
            for site in sites[first : last + self._undoes(last)]:
                trace = traces.extend(trace, trace.context.infer(site.instruction).raw, None)
        except UnwindError:
            return None
        return _Epilog(sites[first].offset, sites[last].condition, trace)

    def _undoes(self, index: int) -> bool:
        instruction = self._sites[index].instruction
        access = instruction.access
        reloads = access and access.load and access.base == "sp"
        restores = reloads and not self._arch.preserved.isdisjoint(instruction.writes)
        return bool(restores or instruction.signs or "sp" in instruction.writes)

    def _starts(self, last: int, floor: int) -> Iterator[int]:
        """Where an epilog could start, from its exit backwards."""
        yield last
        backwards = range(last, max(last - _MAX_INSTRUCTIONS, -1), -1)
        for later, index in pairwise(backwards):
            site, following = self._sites[index], self._sites[later]
            runs_on = site.end == following.offset and site.instruction.flow in ("next", "call")
            same_condition = site.condition == following.condition and not site.instruction.governs
            if site.offset < floor or not runs_on or not same_condition:
                return
            yield index

    def _extend(self, trace: Trace, index: int) -> Trace:
        site = self._sites[index]
        written = self.code[site.offset : site.end]
        if site.instruction.flow == "jump" and trace.in_epilog:
            return traces.checked_end(trace, written)
        if site.instruction.flow == "call" and (change := self._helper_change(trace, index)):
            step = Step("save", size=change if trace.in_epilog else -change)
            if code := code_for(self._arch, step, len(written)):
                return traces.extend(trace, code.raw, written)
            raise UnwindError(
                f"no code describes a call that moves sp by {change}", offset=site.offset
            )
        return traces.extend(trace, traces.infer_code(trace, written), written)

    def _helper_change(self, trace: Trace, index: int) -> int:
        """How far a call in a prolog or an epilog moves sp. It is never assumed to be nothing."""
        site = self._sites[index]
        if site.offset in self._program.helper_calls:
            return self._program.helper_calls[site.offset]
        following = self._sites[index + 1 : index + 2]
        move = following[0].instruction.move if following else None
        if move and move.target == "sp" and move.addend in ("x15", "r4"):
            return 0  # __chkstk, which leaves the allocation to this next instruction
        target = site.offset + (site.instruction.target or 0)
        if site.instruction.target and self._program.section_at(target):
            change = sp_change(self._program, target, None)
            if change is not None:
                return change
        raise UnwindError(
            f"`{site.instruction.text}` is a call in the prolog that may move sp: "
            "state how far with helper_calls",
            offset=site.offset,
        )

    def describe(self, prolog: Trace, epilogs: list[_Epilog]) -> UnwindInfo:
        buffer = CodeBuffer()
        info = UnwindInfo(self._arch.name, buffer, layout=self._layout, check=False)
        for number, (start, condition, trace) in enumerate([(0, ALWAYS, prolog), *epilogs]):
            buffer.write(self.code[buffer.location() : start])
            if number:
                info.add_epilog(condition=CONDITIONS[condition])
            for code in trace.codes:
                info.add_code(code.raw)
        buffer.write(self.code[buffer.location() :])
        info.close()
        return info
