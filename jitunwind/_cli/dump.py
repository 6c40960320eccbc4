"""Print the unwind info of a PE image or a COFF object, or the debug info of a DXIL shader."""

import argparse
import json
from collections.abc import Iterator

from jitunwind._analysis.program import Program, Segment
from jitunwind._binaries.binary import UnwindEntry
from jitunwind._cli import console, dump_dxil, gc_info, selection
from jitunwind._dump import Listing, Row, heading, listing, record_lines
from jitunwind._xdata.block import Block
from jitunwind._xdata.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    gc_info.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    data = selection.read(options)
    if dump_dxil.recognises(data):
        return dump_dxil.run(data, options)
    binary, entries = selection.load(data, options)
    dotnet = gc_info.load(binary, options)
    # Nothing is printed until the bar is gone, since both may go to one terminal.
    lines: list[str] = []
    bad = 0
    with console.progress(len(entries)) as advance:
        for entry in entries:
            found = dotnet.tables.find(entry) if dotnet and not entry.problem else None
            bad += bool(entry.problem or (found and found.problem))
            if options.json:
                extra = {"gc": found and gc_info.as_json(found)} if dotnet else {}
                lines.append(json.dumps(as_json(binary.program, entry) | extra))
            else:
                lines += ["", *as_text(binary.program, entry)]
                if found:
                    lines += gc_info.as_text(found)
            advance()
    if options.json:
        about: dict[str, object] = {
            "format": binary.format,
            "machine": binary.machine,
            "arch": binary.program.arch.name,
            "image_base": binary.image_base,
        }
        if dotnet:
            about |= {"runtime": str(dotnet.runtime), "gc_version": dotnet.version}
        # Entries are kept as text, which takes a fraction of the memory of their dictionaries.
        console.show([f'{json.dumps(about)[:-1]}, "entries": [{", ".join(lines)}]}}'])
    else:
        summary = selection.summary(binary, entries) + (f", {bad} bad" if bad else "")
        if dotnet:
            summary += f"; {dotnet.runtime}, GC info version {dotnet.version}"
        console.show([summary, *lines])
    return 1 if bad else 0


def _listing(program: Program, block: Block, record: Record) -> Listing:
    return listing(program.segment_at(block.start) or Segment(0, b""), block, record)


def as_text(program: Program, entry: UnwindEntry) -> Iterator[str]:
    block, record = entry.block, entry.record
    yield selection.title(entry)
    if block:
        yield heading(block)
    if entry.problem:
        yield f"  bad record: {entry.problem}"
    if block and record:
        yield from record_lines(record, _listing(program, block, record), entry.handler_name)


def as_json(program: Program, entry: UnwindEntry) -> dict[str, object]:
    block, record = entry.block, entry.record
    xdata = block.xdata if block else None
    result = selection.identity(entry) | {
        "problem": entry.problem,
        "packed": block and block.packed,
        "xdata": xdata and xdata.hex(),
        "xdata_address": entry.word if xdata else None,
    }
    if not (block and record):
        return result | {"phantom": None, "prolog": None, "epilogs": None, "handler": None}
    rows = _listing(program, block, record)
    handler = {"address": record.handler, "name": entry.handler_name}
    return result | {
        "phantom": _codes(rows.phantom, block),
        "prolog": _codes(rows.prolog, block),
        "epilogs": [
            {
                "start": epilog.start,
                "end": epilog.end,
                "condition": epilog.condition,
                "codes": _codes(codes, block),
            }
            for epilog, codes in zip(record.epilogs, rows.epilogs, strict=True)
        ],
        "handler": None if record.handler is None else handler,
    }


def _codes(rows: list[Row], block: Block) -> list[dict[str, object]]:
    return [
        {
            "offset": None if address is None else address - block.start,
            "instruction": instruction or None,
            "code": code.raw.hex(),
            "meaning": str(code),
        }
        for address, instruction, code in rows
        if code
    ]
