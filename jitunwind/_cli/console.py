"""Input and output of the command line, where any stream may be missing, closed or not UTF-8."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO


class CannotRunError(Exception):
    """The fault lies in the surroundings, and not in the input."""


def read(path: str, limit: int) -> bytes:
    """A file, or standard input for `-`. Reading stops one byte past the limit."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise CannotRunError(f"cannot read {path}: {error.strerror}") from None


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show(lines: Iterable[str]) -> None:
    try:
        _write(sys.stdout, lines)
    except BrokenPipeError:
        pass  # the reader has all that it wants, as with `| head`
    except OSError as error:
        raise CannotRunError(f"cannot write the result: {error.strerror}") from None


def complain(message: str) -> None:
    with suppress(OSError):
        _write(sys.stderr, [message])


def _write(stream: TextIO | None, lines: Iterable[str]) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        for line in lines:
            print(
                printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream
            )
        stream.flush()
    except OSError:
        # Python flushes again on exit, and would print that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
