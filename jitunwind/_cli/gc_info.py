"""The part of `dump` that shows the GC info of a .NET image."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, zip_longest
from typing import NamedTuple

from jitunwind._binaries.binary import Binary
from jitunwind._binaries.dotnet import GcLookup, GcTables, Runtime, runtime_of
from jitunwind._cli import selection
from jitunwind._errors import UnwindError
from jitunwind.gcinfo._dump import header_lines, in_columns, table_lines
from jitunwind.gcinfo._format import INSTRUCTION
from jitunwind.gcinfo._model import Table, members

_WITHOUT = {"funclet": "a funclet shares its method's", "other": "none found, as in native code"}


class DotNetImage(NamedTuple):
    """An image's GC info, and the version that it is read as."""

    tables: GcTables
    runtime: Runtime
    version: int


def load(binary: Binary, options: argparse.Namespace) -> DotNetImage:
    with selection.as_a_whole(options):
        runtime = runtime_of(binary)
        version = options.gc_version or runtime.gc_version
        if version is None:
            raise UnwindError(f"the GC info version of {runtime} is not known: pass --gc-version")
    return DotNetImage(GcTables(binary, runtime, version), runtime, version)


def as_text(found: GcLookup) -> Iterator[str]:
    kind, address, problem, decoder, table = found
    if kind != "method":
        yield f"  no GC info: {_WITHOUT[kind]}"
    elif decoder and table:
        yield f"  GC info at {address:#x}, {decoder.bits.size} bytes"
        lines = chain(header_lines(decoder), table_lines(decoder, table))
        yield from (f"    {line}" for line in in_columns(decoder, lines))
    else:
        yield f"  bad GC info at {address:#x}: {problem}"


def as_json(found: GcLookup) -> dict[str, object]:
    kind, address, problem, decoder, table = found
    result: dict[str, object] = {"kind": kind, "address": address, "problem": problem}
    if not (decoder and table):
        return result
    tracked = zip(table.tracked, table.transitions, strict=True)
    return result | {
        "data": decoder.bits.data[: decoder.bits.size].hex(),
        "code_length": table.code_length,
        "header": asdict(table.header),
        "tracked": [asdict(slot) | {"lifetimes": _spans(table, each)} for slot, each in tracked],
        "untracked": [asdict(slot) for slot in table.untracked],
        "safepoints": [
            {"offset": offset, "live": list(members(mask))}
            for offset, mask in table.safepoints.items()
        ],
        "interruptible": table.ranges,
    }


def _spans(table: Table, transitions: tuple[int, ...]) -> list[tuple[int, int]]:
    pairs = zip_longest(transitions[::2], transitions[1::2], fillvalue=table.range_positions[-1])
    return [
        (table.offset_of(born), table.offset_of(dead - INSTRUCTION) + INSTRUCTION)
        for born, dead in pairs
    ]
