"""Assemble a file with .seh_* directives, and print its checked unwind info."""

import argparse
import json
from collections.abc import Iterator

from jitunwind import Block, UnwindError, dump
from jitunwind._asm import engine
from jitunwind._cli import console
from jitunwind._files.function import Function, Relocation
from jitunwind._files.source import MAX_FILE_SIZE, read_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.s", help="assembly for llvm-mc; - is standard input")
    parser.add_argument("--arch", required=True, choices=["arm64", "arm"], help="arm is Thumb-2")
    parser.add_argument(
        "--layout",
        choices=["compact", "coreclr"],
        default="compact",
        help="the smallest safe form (the default), or the bytes that RyuJIT writes",
    )
    parser.add_argument(
        "--max-fragment", type=_size, metavar="N", help="split functions into at most N bytes each"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _size(text: str) -> int:
    try:
        size = int(text, 0)
    except ValueError:
        size = 0
    if size <= 0:
        raise argparse.ArgumentTypeError(f"expected a positive number of bytes, not {text!r}")
    return size


def run(options: argparse.Namespace) -> int:
    try:
        engine.load()
    except UnwindError as error:
        raise console.CannotRunError(error) from None
    content = console.read(options.file, MAX_FILE_SIZE)
    path = "<stdin>" if options.file == "-" else options.file
    results = [
        (function, function.encode(layout=options.layout, max_fragment=options.max_fragment))
        for function in read_source(content, options.arch, path)
    ]
    if options.json:
        console.show([json.dumps({"functions": [_as_json(*result) for result in results]})])
    else:
        console.show(_as_text(results))
    return 0


def _as_json(function: Function, blocks: list[Block]) -> dict[str, object]:
    handler = function.handler
    return {
        "name": function.name,
        "section": function.section,
        "offset": function.offset,
        "code": function.code.hex(),
        "blocks": [
            {
                "start": block.start,
                "end": block.end,
                "xdata": None if block.xdata is None else block.xdata.hex(),
                "packed": block.packed,
            }
            for block in blocks
        ],
        "relocations": [each._asdict() for each in function.relocations],
        "outside": [{"offset": at, "target": target} for at, target in function.outside],
        "handler": handler
        and {
            "symbol": handler.symbol,
            "data": handler.data.hex(),
            "relocations": [each._asdict() for each in handler.relocations],
        },
    }


def _as_text(results: list[tuple[Function, list[Block]]]) -> Iterator[str]:
    for index, (function, blocks) in enumerate(results):
        if index:
            yield ""
        yield f"{function.name}: {len(function.code)} bytes"
        yield from dump(function.code, blocks).splitlines()
        yield from _unlinked("code", function.relocations)
        for at, target in function.outside:
            yield f"outside the function: code at {at:#x} refers to {function.section}+{target:#x}"
        if function.handler:
            yield f"not linked: the handler is {function.handler.symbol}"
            yield from _unlinked("handler data", function.handler.relocations)


def _unlinked(where: str, relocations: list[Relocation]) -> Iterator[str]:
    for offset, kind, symbol, addend in relocations:
        target = f"{symbol}{addend:+#x}" if addend else symbol
        yield f"not linked: {where} at {offset:#x} refers to {target} ({kind})"
