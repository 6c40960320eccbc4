""".NET 10's System.IO.Compression.dll for ARM64 Linux, read without jitunwind.

https://github.com/dotnet/runtime/blob/main/docs/design/coreclr/botr/readytorun-format.md
"""

import struct
from functools import cache
from itertools import pairwise

import pefile

from tests.support import judges

_CLR_HEADER, _EXCEPTION_INFO, _FILTER = 14, 104, 1


def path():
    return judges.cached("readytorun.dll")


@cache
def funclets():
    """The address of each, from the exception clauses, with that of its method."""
    pe = pefile.PE(path(), fast_load=True)
    header = pe.get_dword_at_rva(pe.OPTIONAL_HEADER.DATA_DIRECTORY[_CLR_HEADER].VirtualAddress + 64)
    listed = struct.iter_unpack(
        "<3I", pe.get_data(header + 16, 12 * pe.get_dword_at_rva(header + 12))
    )
    sections = {kind: place for kind, *place in listed}
    methods = struct.iter_unpack("<2I", pe.get_data(*sections[_EXCEPTION_INFO]))
    found = {}
    for (method, start), (_, end) in pairwise(methods):
        clauses = struct.iter_unpack("<6I", pe.get_data(start, end - start))
        for flags, _, _, handler, _, filter_or_type in clauses:
            found[method + handler] = method
            if flags & _FILTER:
                found[method + filter_or_type] = method
    return found
