"""The members of a static library, in the forms that GNU, BSD and Microsoft write.

https://learn.microsoft.com/windows/win32/debug/pe-format#archive-library-file-format
"""

import re
from collections.abc import Iterator

from jitunwind._binaries.contents import Contents
from jitunwind._errors import UnwindError

SIGNATURE = b"!<arch>\n"
_HEADER = "16s32x10s2s"
_HEADER_SIZE = 60


def members(contents: Contents) -> Iterator[tuple[str, bytes]]:
    """The name and the bytes of each, without the archive's own tables."""
    offset, long_names = len(SIGNATURE), b""
    while offset < len(contents.data):
        field, size, end = contents.unpack(_HEADER, offset, "the header of a member")
        if end != b"`\n" or not size.strip().isdigit():
            raise UnwindError(f"the header of the member at {offset:#x} is damaged")
        data = contents.take(offset + _HEADER_SIZE, int(size), f"the member at {offset:#x}")
        offset += _HEADER_SIZE + len(data) + len(data) % 2
        field = field.rstrip()
        if field == b"//":
            long_names = data.replace(b"/\n", b"\0\0")
        elif in_table := re.fullmatch(rb"/([0-9]+)", field):
            yield contents.name(long_names, int(in_table[1])), data
        elif in_data := re.fullmatch(rb"#1/([0-9]+)", field):
            length = int(in_data[1])
            if not (name := contents.name(data[:length])).startswith("__.SYMDEF"):
                yield name, data[length:]
        elif not field.startswith((b"/", b"__.SYMDEF")):
            yield contents.name(field.removesuffix(b"/")), data
