"""Turns the bytes of an input file into text."""

import json

from jitunwind._asm.syntax import plain_line_ends
from jitunwind._errors import UnwindError

MAX_FILE_SIZE = 1 << 26


def check_size(content: bytes, place: str | None) -> None:
    if len(content) > MAX_FILE_SIZE:
        raise UnwindError(f"the file is larger than {MAX_FILE_SIZE >> 20} MiB", place=place)


def decode(content: bytes, path: str | None = None) -> str:
    check_size(content, path and f"{path}:1")
    encoding = json.detect_encoding(content)
    # Comments in a legacy code page do no harm, and strings keep their bytes.
    text = content.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")
    return plain_line_ends(text.removesuffix("\x1a"))
