"""The command line."""

import argparse
import codecs
import io
import sys
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import jitunwind as ju
from jitunwind.debug import Location

from .codegen import generate
from .link import Image, link
from .reader import ProgramError, read
from .syntax import analyse
from .values import Objects

BACKTRACE_ENDS = 20  # lines shown at each end of a long backtrace


def compile_program(text: str, path: str, max_fragment: int | None = None) -> tuple[Image, Objects]:
    objects = Objects()
    return link(generate(analyse(read(text)), objects, path), max_fragment), objects


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    path = options.program
    try:
        text = _decode(Path(path).read_bytes())
    except OSError as error:
        return _fail(2, f"{path}: {error.strerror}")
    except UnicodeDecodeError:
        return _fail(2, f"{path}: this is not UTF-8 text; save it as UTF-8")
    try:
        image, objects = compile_program(text, path, options.max_fragment)
    except ProgramError as error:
        return _fail(1, f"{path}:{error.line}: {error}")
    except ju.UnwindError as error:  # keystone is missing, or the code is too large
        return _fail(2, f"{path}: {error}")
    if options.dump:
        print("\n".join(image.listing()))
        return 0
    if not find_spec("unicorn"):
        return _fail(2, "running a program needs Unicorn: pip install unicorn")
    return _run(image, objects, options)


def _decode(data: bytes) -> str:
    """Windows PowerShell saves UTF-16, and Notepad may put a byte order mark before UTF-8."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_utf16 else "utf-8-sig").read()


def _run(image: Image, objects: Objects, options: argparse.Namespace) -> int:
    # Only these need Unicorn.
    from .checker import Checker, CheckError
    from .heap import Heap
    from .machine import Machine
    from .runtime import Runtime, UncaughtError

    machine = Machine(image, objects)
    heap = Heap(machine, stress=options.gc_stress)
    if options.check:
        Checker(machine, heap)
    try:
        Runtime(machine, heap).run()
    except UncaughtError as error:
        message = f"{options.program}:{error.backtrace[0].line}: {error}"
        return _fail(1, "\n".join([message, *_backtrace(error.backtrace)]))
    except CheckError as error:
        return _fail(1, f"{options.program}: {error}")
    return 0


def _backtrace(locations: list[Location]) -> list[str]:
    lines = []
    for at, run in groupby(locations):
        count = len(list(run))
        note = " (inlined)" if at.inlined_at else f" ({count} times)" * (count > 1)
        lines.append(f"  in {at.scope} at {at.file}:{at.line}{note}")
    if len(lines) > 2 * BACKTRACE_ENDS:
        lines[BACKTRACE_ENDS:-BACKTRACE_ENDS] = ["  ..."]
    return lines


def _fail(status: int, message: str) -> int:
    sys.stdout.flush()
    print(message, file=sys.stderr)
    return status


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive number of bytes, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m examples.toyjit",
        description="Compile Scheme to ARM64, and run it. `python -m pydoc examples.toyjit` "
        "describes the language.",
        epilog="Only the program's output goes to stdout. A mistake gives `file:line: cause` on "
        "stderr, and an uncaught raise adds a backtrace. The exit status is 1 for those and for a "
        "failed check, and 2 for usage, an unreadable file or a missing package.",
    )
    parser.add_argument(
        "program",
        metavar="PROGRAM",
        help="a file of Scheme, in UTF-8 or in UTF-16 with a byte order mark",
    )
    parser.add_argument(
        "--max-fragment", type=_size, metavar="N", help="cut functions into fragments of N bytes"
    )
    parser.add_argument(
        "--gc-stress",
        action="store_true",
        help="collect at every allocation, and poison the space that objects have left, so that a "
        "stale reference reads as #<poison> or a NaN",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--check",
        action="store_true",
        help="walk the whole stack before every instruction, and fail if it is not the real one; "
        "the time grows with instructions times depth, so it suits short runs",
    )
    mode.add_argument(
        "--dump", action="store_true", help="show the code and its unwind codes, and do not run it"
    )
    return parser
