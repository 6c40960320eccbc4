"""Input and output of the command line, where any stream may be missing, closed or not UTF-8."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_CHUNK = 1 << 24


class CannotRunError(Exception):
    """The fault lies in the surroundings, and not in the input."""


class OwnText(str):
    """Lines that quote nothing from the input, and so are written as they are."""

    __slots__ = ()


def name_of(path: str) -> str:
    return "<stdin>" if path == "-" else path


def read(path: str, limit: int) -> bytes:
    """A file, or standard input for `-`. Reading stops one byte past the limit."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            # One read would reserve memory for the whole limit, however small the file is.
            chunks, left = [], limit + 1
            while chunk := file.read(min(left, _CHUNK)):
                chunks.append(chunk)
                left -= len(chunk)
            return b"".join(chunks)
    except OSError as error:
        raise CannotRunError(f"cannot read {path}: {error.strerror}") from None


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show(lines: Iterable[str]) -> None:
    with _writing_the_result():
        _write(sys.stdout, lines)


def show_text(text: str) -> None:
    """Print source text. A file or a pipe gets it unchanged, in UTF-8, whatever the locale."""
    stream = sys.stdout
    if not isinstance(stream, io.TextIOWrapper) or stream.isatty():
        show(text.expandtabs().removesuffix("\n").split("\n"))
        return
    with _writing_the_result():
        stream.flush()
        # A stream of its own has nothing left for Python to flush on exit if writing fails.
        with open(stream.fileno(), "wb", closefd=False) as file:
            file.write(text.encode(errors="surrogateescape"))


@contextmanager
def _writing_the_result() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        pass  # the reader has all that it wants, as with `| head`
    except OSError as error:
        raise CannotRunError(f"cannot write the result: {error.strerror}") from None


def complain(message: str) -> None:
    with suppress(OSError):
        _write(sys.stderr, [message])


@contextmanager
def progress(total: int) -> Iterator[Callable[[], object]]:
    """A function to call after each entry. It draws a bar only if standard error is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda: None
        return
    from tqdm import tqdm  # slow to import, and seldom needed

    with tqdm(total=total, unit=" entries", file=sys.stderr, leave=False) as bar:
        yield bar.update


def _write(stream: TextIO | None, lines: Iterable[str]) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        for text in _batches(lines):
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python flushes again on exit, and would print that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _batches(lines: Iterable[str]) -> Iterator[str]:
    """A write for each line is slow, and one for all would hold a whole listing in memory."""
    text = ""
    for line in lines:
        is_safe = isinstance(line, OwnText) or line.isprintable()
        text += (line if is_safe else printable(line)) + "\n"
        if len(text) >= io.DEFAULT_BUFFER_SIZE:
            yield text
            text = ""
    yield text
