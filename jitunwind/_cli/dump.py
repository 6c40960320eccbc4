"""Print the unwind info in a file, or the debug info of a shader or a PDB."""

import argparse
import json

from jitunwind._analysis.program import Program, Segment
from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._cli import console, selection
from jitunwind._dump import Listing, Part, handler_lines, heading, listing, listing_text, rule_lines
from jitunwind._dump.picture import frame_picture
from jitunwind._errors import UnwindError
from jitunwind._xdata.block import Block
from jitunwind._xdata.record import Record

_DEBUG_INFO = (b"DXBC", b"BC\xc0\xde", b"Microsoft C/C++ ", b"BSJB")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--at",
        metavar="ADDRESS",
        type=selection.address,
        help="draw the frame before the instruction at this address; implies --address",
    )
    parser.add_argument("--gc", action="store_true", help="also show a .NET image's GC info")
    parser.add_argument(
        "--gc-version",
        type=int,
        choices=[2, 3, 4, 5],
        help="read GC info as this version, whatever the image says; implies --gc",
    )


def run(options: argparse.Namespace) -> int:
    data = selection.read(options)
    # Roslyn's blob has no magic, but it and its first record both start with their version.
    is_roslyn_blob = data[:5:4] in (b"\4", b"\4\4")
    if is_roslyn_blob or data.startswith(_DEBUG_INFO):
        from jitunwind._cli import dump_debug  # slow to import

        return dump_debug.run(data, options)
    if options.at is not None:
        return _draw(data, options)
    file = selection.load(data, options)
    lists = selection.chosen([(binary, binary.entries) for binary in file.binaries], options)
    entries = [(it, entry) for it, kept in zip(file.binaries, lists, strict=True) for entry in kept]
    first = file.binaries[0]
    dotnet = None
    if options.gc or options.gc_version:
        from jitunwind._cli import gc_info  # likewise

        dotnet = gc_info.load(first, options)
    # Nothing is printed until the bar is gone, since both may go to one terminal.
    lines: list[str] = []
    bad = 0
    with console.progress(len(entries)) as advance:
        for binary, entry in entries:
            found = dotnet.tables.find(entry) if dotnet and not entry.problem else None
            bad += bool((entry.problem and not entry.is_unsupported) or (found and found.problem))
            if options.json:
                extra = {"gc": found and gc_info.as_json(found)} if dotnet else {}
                lines.append(json.dumps(as_json(binary, entry) | extra))
            else:
                lines += ["", *as_text(binary, entry)]
                if found:
                    lines += gc_info.as_text(found)
            advance()
    if options.json:
        about: dict[str, object] = {
            "format": file.format,
            "machine": first.machine,
            "arch": first.program.arch.name,
            "image_base": first.image_base,
        }
        if dotnet:
            about |= {"runtime": str(dotnet.runtime), "gc_version": dotnet.version}
        # Entries are kept as text, which takes a fraction of the memory of their dictionaries.
        console.show([f'{json.dumps(about)[:-1]}, "entries": [{", ".join(lines)}]}}'])
    else:
        summary = selection.summary(file, len(entries)) + (f", {bad} bad" if bad else "")
        if dotnet:
            summary += f"; {dotnet.runtime}, GC info version {dotnet.version}"
        console.show([summary, *lines])
    return selection.status(file, has_faults=bool(bad))


def _draw(data: bytes, options: argparse.Namespace) -> int:
    """Each member of an archive has its own addresses, so several entries may cover one."""
    if options.json or options.name or options.address or options.gc or options.gc_version:
        raise console.CannotRunError("--at takes no other option")
    file, options.address = selection.load(data, options), [options.at]
    lists = selection.chosen([(binary, binary.entries) for binary in file.binaries], options)
    lines: list[str] = []
    for binary, entries in zip(file.binaries, lists, strict=True):
        for entry in entries:
            source, start = entry.fde.rules if entry.fde else entry.block, entry.start or 0
            title = selection.title(binary, entry)
            if entry.problem or not source:
                raise UnwindError(entry.problem or "", place=title)
            is_virtual = options.at >= (entry.end or 0)
            with selection.as_a_whole(options):
                at = options.at - binary.image_base * is_virtual
                lines += [title, *frame_picture(binary.program, start, source, at)]
    console.show(lines)
    return selection.status(file, has_faults=False)


def _listing(program: Program, block: Block, record: Record) -> Listing:
    return listing(program.segment_at(block.start) or Segment(0, b""), block, record)


def as_text(binary: Binary, entry: UnwindEntry) -> list[str]:
    program, block, record = binary.program, entry.block, entry.record
    lines = [selection.title(binary, entry)]
    if block:
        lines.append(heading(block))
    if entry.problem:
        lines.append(f"  {'not read' if entry.is_unsupported else 'bad record'}: {entry.problem}")
    if block and record:
        if text := listing_text(block, _listing(program, block, record)):
            lines.append(console.OwnText(text))
        lines += handler_lines(record, entry.handler_name)
    if entry.fde and (rules := entry.fde.rules) and entry.start is not None and not entry.problem:
        lines += rule_lines(program.read(entry.start, rules.length), rules, entry.start)
    if entry.fde and entry.fde.personality:
        data = f", data at {entry.fde.lsda:#x}" if entry.fde.lsda else ""
        lines.append(f"  handler {entry.handler_name or hex(entry.fde.personality)}{data}")
    return lines


def as_json(binary: Binary, entry: UnwindEntry) -> dict[str, object]:
    result = selection.identity(binary, entry) | {"problem": entry.problem}
    return result | (_fde_as_json if binary.has_cfi else _block_as_json)(binary.program, entry)


def _fde_as_json(program: Program, entry: UnwindEntry) -> dict[str, object]:
    fde, start = entry.fde, entry.start or 0
    if not (fde and fde.rules):
        return {"rules": None, "handler": None}
    rows = [
        {"offset": offset, "instruction": program.instruction_at(start + offset).text}
        | {"caller_sp": rule.caller_sp, "saved": rule.saved, "key": rule.key}
        for offset, rule in fde.rules
    ]
    handler = {"address": fde.personality, "name": entry.handler_name, "lsda": fde.lsda}
    return {"rules": rows, "handler": handler if fde.personality else None}


def _block_as_json(program: Program, entry: UnwindEntry) -> dict[str, object]:
    block, record = entry.block, entry.record
    xdata = block.xdata if block else None
    result: dict[str, object] = {
        "packed": block and block.packed,
        "xdata": xdata and xdata.hex(),
        "xdata_address": entry.word if xdata else None,
    }
    if not (block and record):
        return result | {"phantom": None, "prolog": None, "epilogs": None, "handler": None}
    phantom, prolog, *epilogs = _listing(program, block, record)
    handler = {"address": record.handler, "name": entry.handler_name}
    return result | {
        "phantom": _codes(*phantom),
        "prolog": _codes(*prolog),
        "epilogs": [
            {
                "start": epilog.start,
                "end": epilog.end,
                "condition": epilog.condition,
                "codes": _codes(*codes),
            }
            for epilog, codes in zip(record.epilogs, epilogs, strict=True)
        ],
        "handler": None if record.handler is None else handler,
    }


def _codes(start: int, part: Part) -> list[dict[str, object]]:
    return [
        {
            "offset": None if offset is None else start + offset,
            "instruction": instruction or None,
            "code": code.raw.hex(),
            "meaning": str(code),
        }
        for offset, instruction, code in part.rows
        if code
    ]
