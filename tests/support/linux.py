"""The functions of ARM64 ELF files and their producers' own CFI, read with pyelftools."""

import io
from bisect import bisect_right
from typing import NamedTuple

from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

from tests.support.cfi import NAMES

LIBRARIES = ("sqlite", "libcxxabi", "libgcc", "pydantic")
_NAMES = NAMES["arm64"] | {30: "x30"}


class Function(NamedTuple):
    address: int
    code: bytes
    rows: list  # pyelftools' table

    def calls(self):
        """The offset of each bl and blr."""
        for offset in range(0, len(self.code), 4):
            word = int.from_bytes(self.code[offset : offset + 4], "little")
            if word >> 26 == 0b100101 or word & 0xFEFFF000 == 0xD63F0000:
                yield offset

    def frame_at(self, offset):
        """The producer's register and offset for the CFA, and its slot of each saved register."""
        first = self.rows[0]["pc"]
        row = self.rows[bisect_right(self.rows, offset, key=lambda r: r["pc"] - first) - 1]
        rules = {_NAMES[n]: row[n] for n in row.keys() & _NAMES.keys()}
        slots = {name: rule.arg for name, rule in rules.items() if rule.type == "OFFSET"}
        return (_NAMES.get(row["cfa"].reg), row["cfa"].offset), slots


def functions(data):
    """One for each FDE of a linked file, or of an object that has a single text section."""
    elf = ELFFile(io.BytesIO(data))
    sections = [(s["sh_addr"], s.data()) for s in elf.iter_sections() if s["sh_flags"] & 4]
    found = []
    for fde in elf.get_dwarf_info().EH_CFI_entries():
        if isinstance(fde, FDE):
            start, size = fde["initial_location"] % 2**64, fde["address_range"]
            found += [
                Function(start, code[start - at : start - at + size], fde.get_decoded().table)
                for at, code in sections
                if at <= start < at + len(code) and size
            ]
    return found


def same_frame(rule, cfa, slots):
    """Whether a rule at a call says what the producer does, from sp or from x29."""
    return cfa in (rule.caller_sp, ("sp", rule.depth)) and rule.saved == slots
