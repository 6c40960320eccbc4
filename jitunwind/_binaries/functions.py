"""Reads functions in JSON, with their blocks or their `.eh_frame`, as binaries."""

import json
from collections.abc import Iterator
from operator import attrgetter

from jitunwind._analysis.program import Program, Segment
from jitunwind._binaries.binary import Binary, Place, UnwindEntry
from jitunwind._binaries.contents import Contents
from jitunwind._binaries.function_json import JsonFunction, parse
from jitunwind._cfi.reader import FdeEntry, read_fdes
from jitunwind._errors import UnwindError
from jitunwind._rules.function import trusted_rules
from jitunwind._xdata.block import Block, decoded

_MACHINES = {"arm64": "ARM64", "arm": "Thumb-2"}
_MOST_CODE_BYTES = 1020  # in one `.xdata`


def is_json(data: bytes) -> bool:
    """Whether a file starts as a JSON object or list does."""
    return data[:512].decode(json.detect_encoding(data), "ignore").lstrip().startswith(("{", "["))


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
            binaries.append(_binary(function, _of_blocks(function, contents), has_cfi=False))
        if has_cfi or prefers_cfi:
            binaries.append(_binary(function, _of_fdes(function), has_cfi=True))
        contents.spend(len(function.name) * len(binaries[-1].entries))
    return binaries


def _start(function: JsonFunction) -> int:
    return function.offset if function.address is None else function.address


def _binary(function: JsonFunction, found: Iterator[UnwindEntry], *, has_cfi: bool) -> Binary:
    start, length, entries = _start(function), len(function.code), list(found)
    section = function.section if function.address is None else None
    for entry in entries:
        entry.names = [function.name]
        if section is not None and entry.start is not None:
            entry.place = Place(section, 1, entry.start)
    return Binary(
        "JSON",
        _MACHINES[function.arch.name],
        _program(function, start, works=has_cfi),
        [entry.block for entry in entries if entry.block and entry.index is not None],
        entries,
        {start: [function.name]},
        has_cfi=has_cfi,
        code=[range(start, start + length)],
        functions={start: length},
        sections=[] if section is None else [(0, Place(section, 1, 0))],
    )


def _program(function: JsonFunction, start: int, *, works: bool) -> Program:
    premises, relocations = function.premises, function.relocations
    return Program(
        premises.convention(function.arch),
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
            _require_inside(function, "block", block.start, block.end)
            entry.index, listed = listed, listed + 1
        except UnwindError as error:
            entry.problem, entry.record = error.cause, None
        contents.spend(_codes_read(entry, block) + len(handler or ""))
        yield entry


def _codes_read(entry: UnwindEntry, block: Block) -> int:
    """Each epilog may run through all of the codes again."""
    if entry.record:
        return sum(len(epilog.codes) for epilog in entry.record.epilogs)
    return min(len(block.xdata or b""), _MOST_CODE_BYTES) ** 2


def _of_fdes(function: JsonFunction) -> Iterator[UnwindEntry]:
    fdes = list(read_fdes(function.arch, function.eh_frame or b"", function.eh_frame_address))
    origin = function.address
    if origin is None:  # the code starts where its first FDE does
        origin = min((fde.start for fde in fdes if fde.start is not None), default=0)
    for fde in sorted(fdes, key=lambda fde: fde.start or 0):
        yield _of_fde(function, fde, (origin if fde.start is None else fde.start) - origin)


def _of_fde(function: JsonFunction, fde: FdeEntry, offset: int) -> UnwindEntry:
    start, length = _start(function), len(function.code)
    try:
        _require_inside(function, "FDE", offset, offset + fde.length)
    except UnwindError as error:
        offset, fde.rules, fde.problem = 0, None, fde.problem or error
        fde.length = min(fde.length, length)
    fde.start = start + offset
    if fde.rules and fde.length == length:
        fde.rules = trusted_rules(function.arch, length, fde.rules, function.premises)
    return UnwindEntry(fde.start, problem=str(fde.problem) if fde.problem else None, fde=fde)


def _require_inside(function: JsonFunction, what: str, start: int, end: int) -> None:
    if start < 0 or end > len(function.code):
        raise UnwindError(
            f"the {what} runs from offset {start:#x} to {end:#x}, "
            f"but the code has {len(function.code)} bytes"
        )
