"""The functions of ARM64 ELF files and their producers' own CFI, read with pyelftools."""

import io
import struct
from bisect import bisect_right
from typing import NamedTuple

from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

import jitunwind as ju
from tests.support.cfi import NAMES

LIBRARIES = ("sqlite", "libcxxabi", "libgcc", "pydantic")
_NAMES = NAMES["arm64"] | {30: "x30"}
_AUTHENTICATIONS = {0xD50323BF, 0xD50323FF}  # autiasp and autibsp

SAME = "same: the compiler's frame at every call"
RELOADED = "different: a slot is still read after its register was loaded again"
MOVED = "different: the compiler counts from a frame record that it moved for a tail call"
MISCOMPILED = "refused: by the compiler's own CFI, it authenticates at another sp than it signed at"


class Function(NamedTuple):
    address: int
    code: bytes
    rows: list  # pyelftools' table

    def words(self):
        return ((4 * n, word) for n, (word,) in enumerate(struct.iter_unpack("<I", self.code)))

    def calls(self):
        """The offset of each bl and blr."""
        for offset, word in self.words():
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


def outcome(function):
    """How `analyze` compares with the producer: one of the texts above, or the details."""
    try:
        rules = ju.analyze("arm64", function.code)
    except ju.UnwindError as error:
        return MISCOMPILED if _authenticates_elsewhere(function) else f"refused: {error}"
    found = {_compared(rules.at(at), *function.frame_at(at)) for at in function.calls()}
    return "; ".join(sorted(found - {SAME})) or SAME


def _authenticates_elsewhere(function):
    places = (offset for offset, word in function.words() if word in _AUTHENTICATIONS)
    return any(function.frame_at(offset)[0] != ("sp", 0) for offset in places)


def _compared(rule, cfa, slots):
    if cfa in (rule.caller_sp, ("sp", rule.depth)) and slots.items() <= rule.saved.items():
        return SAME if slots == rule.saved else RELOADED
    if cfa == ("x29", 16) and slots.keys() == rule.saved.keys():
        shifts = {slots[name] - rule.saved[name] for name in slots.keys() - {"x29", "x30"}}
        if len(shifts) == 1 and min(shifts) > 0:
            return MOVED
    return f"different: {rule}, but the compiler has {cfa} and {slots}"
