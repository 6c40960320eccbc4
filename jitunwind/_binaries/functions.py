"""Reads functions in JSON, with their blocks or their `.eh_frame`, as binaries."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.program import Program, Segment
from jitunwind._analysis.state import entry_state
from jitunwind._binaries.binary import Binary, Place, UnwindEntry
from jitunwind._binaries.contents import Contents
from jitunwind._binaries.fdes import entries_of
from jitunwind._binaries.function_json import JsonFunction, parse
from jitunwind._cfi.reader import read_fdes
from jitunwind._errors import UnwindError
from jitunwind._rules.function import trusted_rules
from jitunwind._xdata.block import Block, decoded

_MACHINES = {"arm64": "ARM64", "arm": "Thumb-2"}
_MOST_CODE_BYTES = 1020  # in one `.xdata`


def read_functions(data: bytes, arch: str | None = None) -> list[Binary]:
    """A binary for each function, or two for one that has both blocks and an `.eh_frame`.

    `arch` is for a file that does not name its own. An FDE of a whole function has the function's
    options of `analyze` as the premises of its rules.
    """
    contents, functions = Contents(data), parse(data, arch)
    prefers_cfi = all(function.blocks is None for function in functions)
    binaries = []
    for function in functions:
        has_blocks, has_cfi = function.blocks is not None, function.eh_frame is not None
        if has_blocks or not (has_cfi or prefers_cfi):
            binaries.append(_binary(function, contents, has_cfi=False))
        if has_cfi or prefers_cfi:
            binaries.append(_binary(function, contents, has_cfi=True))
    return binaries


def _start(function: JsonFunction) -> int:
    return function.offset if function.address is None else function.address


def _binary(function: JsonFunction, contents: Contents, *, has_cfi: bool) -> Binary:
    start, length = _start(function), len(function.code)
    program, whole = _program(function, start, works=has_cfi), range(start, start + length)
    entries = _of_fdes(function, program) if has_cfi else [*_of_blocks(function, contents)]
    entries += [*_uncovered(program, whole, entries)]
    arch = function.arch
    section = function.section if function.address is None else None
    for entry in entries:
        entry.names = [contents.charged(function.name)]
        if section is not None and entry.start is not None:
            entry.place = Place(contents.charged(section), 1, entry.start)
    return Binary(
        "JSON",
        _MACHINES[function.arch.name],
        program,
        [entry.block for entry in entries if entry.block and entry.index is not None],
        entries,
        {start: [function.name]},
        has_cfi=has_cfi,
        code=[whole],
        functions={start: length},
        unpreserved=arch.preserved - function.premises.convention(arch).preserved,
        sections=[] if section is None else [(0, Place(section, 1, 0))],
    )


def _program(function: JsonFunction, start: int, *, works: bool) -> Program:
    premises, relocations = function.premises, function.relocations
    return Program(
        function.arch,
        [Segment(start, function.code)],
        relocated={start + each.offset: None for each in relocations},
        partial=True,
        helper_calls={start + at: change for at, change in premises.helper_calls.items()},
        stack_probes={start + each.offset for each in relocations if each.symbol == "__chkstk"},
        jumps={
            start + at: to if isinstance(to, str) else tuple(start + each for each in to)
            for at, to in premises.jumps.items()
        },
        works=works,
    )


def _of_blocks(function: JsonFunction, contents: Contents) -> Iterator[UnwindEntry]:
    handler, listed = function.handler and function.handler[0], 0
    for block in sorted(function.blocks or (), key=attrgetter("start")):
        placed = block.shifted(_start(function))
        entry = UnwindEntry(placed.start, block.packed or 0, block=placed, handler_name=handler)
        try:
            entry.record = decoded(function.arch, block.packed, block.xdata)
            entry.problem = _outside(function, block.start, block.end)
        except UnwindError as error:
            entry.problem = error.cause
        if not entry.problem:
            entry.index, listed = listed, listed + 1
        contents.spend(_codes_read(entry, block) + len(handler or ""))
        yield entry


def _codes_read(entry: UnwindEntry, block: Block) -> int:
    """Each epilog may run through all of the codes again."""
    if entry.record:
        return sum(len(epilog.codes) for epilog in entry.record.epilogs)
    return min(len(block.xdata or b""), _MOST_CODE_BYTES) ** 2


def _of_fdes(function: JsonFunction, program: Program) -> list[UnwindEntry]:
    fdes = list(read_fdes(function.arch, function.eh_frame or b"", function.eh_frame_address))
    origin, length = function.address, len(function.code)
    if origin is None:  # the code starts where its first FDE does
        origin = min((fde.start for fde in fdes if fde.start is not None), default=0)
    for fde in fdes:
        offset = 0 if fde.start is None else fde.start - origin
        if cause := _outside(function, offset, offset + fde.length):
            fde.problem, fde.rules, fde.length, offset = UnwindError(cause), None, 0, 0
        fde.start = _start(function) + offset
        if fde.rules and fde.length == length:
            fde.rules = trusted_rules(function.arch, length, fde.rules, function.premises)
    return entries_of(fdes, program, {})


def _outside(function: JsonFunction, start: int, end: int) -> str | None:
    if start >= 0 and end <= len(function.code):
        return None
    return (
        f"it runs from offset {start:#x} to {end:#x}, but the code has {len(function.code)} bytes"
    )


def _uncovered(program: Program, whole: range, entries: list[UnwindEntry]) -> Iterator[UnwindEntry]:
    """A bad entry for the first instruction that is left out, although it has a frame."""
    starts, ends = [each.start or 0 for each in entries], [each.end or 0 for each in entries]
    has_gap = [*starts, whole.stop] != [whole.start, *ends]
    if not (entries and has_gap) or any(each.problem for each in entries):
        return
    setting = Setting(program, lambda at: whole if at in whole else None)
    walk = Walk(setting).enter(whole.start, entry_state(program.arch))
    for pc, state in sorted(walk.states.items()):
        is_covered = (count := bisect_right(starts, pc)) and pc < ends[count - 1]
        instruction = program.instruction_at(pc)
        has_frame = pc in walk.calls or "sp" in instruction.writes or not state.is_frameless
        if has_frame and not is_covered:
            yield UnwindEntry(pc, problem=f"no entry covers `{instruction.text}`, which needs one")
            return
