"""Print checked unwind info for assembly or machine code, from .seh_* directives or without."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from jitunwind import Block, UnwindError, dump, dwarf
from jitunwind._asm import engine
from jitunwind._binaries import function_json
from jitunwind._binaries.detect import is_json
from jitunwind._cli import console
from jitunwind._isa import BY_NAME
from jitunwind._source.annotate import annotate_raw, annotate_source
from jitunwind._source.function import Function, Handler
from jitunwind._source.raw import read_raw
from jitunwind._source.reader import read_source
from jitunwind._source.relocations import Relocation
from jitunwind._source.text import MAX_FILE_SIZE

_Key = TypeVar("_Key")


class _Result(NamedTuple):
    """A function, and its unwind info in each format that was asked for."""

    function: Function
    blocks: list[Block] | None
    eh_frame: bytes | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="see --input; - is standard input")
    parser.add_argument("--arch", choices=BY_NAME, help="arm or thumb is Thumb-2; JSON may name it")
    parser.add_argument(
        "--input",
        choices=["assembly", "binary", "hex", "json"],
        help="source for llvm-mc, the machine code of one function, or functions in JSON; "
        "the default is assembly, or JSON for a file that starts with {",
    )
    parser.add_argument(
        "--format",
        choices=["blocks", "eh_frame", "both"],
        default="blocks",
        help="Windows' blocks (the default), or DWARF's .eh_frame",
    )
    parser.add_argument(
        "--helper",
        type=_helper,
        action="append",
        default=[],
        metavar="NAME=BYTES",
        help="a call to NAME moves sp by BYTES, negative if it allocates; "
        "in machine code, NAME is the offset of the call",
    )
    parser.add_argument(
        "--layout",
        choices=["compact", "coreclr"],
        default="compact",
        help="the smallest safe form (the default), or the bytes that RyuJIT writes",
    )
    parser.add_argument(
        "--max-fragment", type=_size, metavar="N", help="split functions into at most N bytes each"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument(
        "--annotate", action="store_true", help="print the source with its directives filled in"
    )


def _helper(text: str) -> tuple[str, int]:
    name, _, change = text.rpartition("=")
    with suppress(ValueError):
        if name:
            return name, int(change, 0)
    raise argparse.ArgumentTypeError(f"expected NAME=BYTES, such as push_cookie=-16, not {text!r}")


def _size(text: str) -> int:
    with suppress(ValueError):
        if (size := int(text, 0)) > 0:
            return size
    raise argparse.ArgumentTypeError(f"expected a positive number of bytes, not {text!r}")


def run(options: argparse.Namespace) -> int:
    if options.annotate and options.max_fragment:
        raise console.CannotRunError("--annotate takes no --max-fragment: no directive says that")
    if options.annotate and options.format != "blocks":
        raise console.CannotRunError("--annotate writes only .seh_ directives: leave out --format")
    functions, annotate = _read(options)
    if options.annotate:
        console.show_text(annotate())
        return 0
    results = [_encode(function, options) for function in functions]
    if options.json:
        listed = [_as_json(*result) for result in results]
        console.show([json.dumps({"arch": functions[0].arch, "functions": listed})])
    else:
        console.show(_as_text(results))
    return 0


def _encode(function: Function, options: argparse.Namespace) -> _Result:
    blocks = None
    if options.format != "eh_frame":
        blocks = function.encode(layout=options.layout, max_fragment=options.max_fragment)
    return _Result(function, blocks, None if options.format == "blocks" else function.eh_frame())


def _read(options: argparse.Namespace) -> tuple[list[Function], Callable[[], str]]:
    """The functions of the file, and a way to get its text with their directives."""
    path, content = console.name_of(options.file), console.read(options.file, MAX_FILE_SIZE)
    if options.input == "json" or (options.input is None and is_json(content)):
        if options.annotate or options.helper:
            raise console.CannotRunError(
                'JSON takes no --annotate, and "helper_calls" for --helper'
            )
        return _read_json(content, options.arch, path), str
    if options.arch is None:
        raise console.CannotRunError("--arch is required: give arm64, or arm for Thumb-2")
    arch = BY_NAME[options.arch].name
    if options.input in ("binary", "hex"):
        calls = _once_each([(_call_offset(name), change) for name, change in options.helper])
        function = read_raw(content, arch, path, calls, is_hex=options.input == "hex")
        return [function], partial(annotate_raw, function)
    try:
        engine.load()
    except UnwindError as error:
        raise console.CannotRunError(f"{error}; machine code and JSON do not") from None
    source = read_source(content, arch, path, _once_each(options.helper))
    return source.functions, partial(annotate_source, source)


def _read_json(content: bytes, arch: str | None, path: str) -> list[Function]:
    try:
        listed = function_json.parse(content, arch)
    except UnwindError as error:
        raise UnwindError(str(error), place=path) from None
    return [_function(each, f"{path}: {each.place}") for each in listed]


def _function(given: function_json.JsonFunction, place: str) -> Function:
    """Unwind info that it has already is left behind."""
    return Function(
        given.name,
        given.arch.name,
        given.code,
        place,
        lambda offset: f"{place}: offset {offset:#x}",
        section=given.section or ".text",
        offset=given.offset,
        relocations=given.relocations,
        outside=given.outside,
        handler=given.handler and Handler(*given.handler),
        helper_calls=given.premises.helper_calls,
        stated=given.premises,
        address=given.address,
    )


def _call_offset(text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise console.CannotRunError(
            f"machine code has no names: give --helper the offset of the call, not {text!r}"
        ) from None


def _once_each(helpers: list[tuple[_Key, int]]) -> dict[_Key, int]:
    changes: dict[_Key, int] = {}
    for key, change in helpers:
        if changes.setdefault(key, change) != change:
            raise console.CannotRunError(f"--helper gives {key} two different effects")
    return changes


def _as_json(
    function: Function, blocks: list[Block] | None, eh_frame: bytes | None
) -> dict[str, object]:
    handler = function.handler
    return {
        "name": function.name,
        **({"inferred": True} if function.is_inferred else {}),
        "section": function.section,
        "offset": function.offset,
        **({} if function.address is None else {"address": hex(function.address)}),
        "code": function.code.hex(),
        **function_json.options_of(function.premises),
        **({} if eh_frame is None else {"eh_frame": eh_frame.hex()}),
        "blocks": blocks
        and [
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


def _as_text(results: list[_Result]) -> Iterator[str]:
    for index, (function, blocks, eh_frame) in enumerate(results):
        if index:
            yield ""
        yield f"{function.name}: {len(function.code)} bytes" + ", inferred" * function.is_inferred
        if blocks:
            yield from dump(function.code, blocks).splitlines()
        if eh_frame:
            yield f".eh_frame, {len(eh_frame)} bytes: {eh_frame.hex(' ', -4)}"
            for fde in dwarf.read_eh_frame(function.arch, eh_frame):
                yield from dump(function.code, fde.rules).splitlines()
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
