"""From FDEs to entries. Whatever is wrong with one is recorded in it, and spoils no other."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from jitunwind._analysis.program import Program
from jitunwind._binaries.binary import UnwindEntry, outside_sections
from jitunwind._cfi.reader import FdeEntry


def entries_of(
    fdes: Iterable[FdeEntry], program: Program, names: Mapping[int, Sequence[str]]
) -> list[UnwindEntry]:
    """By address. An unwinder sorts them itself, so they are never out of order."""
    entries = [_entry(fde, program, names) for fde in fdes]
    entries.sort(key=lambda entry: (entry.start is None, entry.start))
    for entry, following in pairwise(entries):
        overlaps = following.start is not None and (entry.end or 0) > following.start
        if overlaps and not entry.problem:
            entry.problem = (
                f"the entry runs to {entry.end:#x} and overlaps the next, "
                f"which starts at {following.start:#x}"
            )
    return entries


def _entry(fde: FdeEntry, program: Program, names: Mapping[int, Sequence[str]]) -> UnwindEntry:
    entry = UnwindEntry(fde.start, fde=fde)
    if fde.personality:
        entry.handler_name = next(iter(names.get(fde.personality, ())), None)
    if fde.problem:
        entry.problem = f"the FDE at {fde.offset:#x} in its section: {fde.problem}"
    if fde.start is None:
        return entry
    entry.names = names.get(fde.start, ())
    entry.problem = outside_sections(program, fde.start, fde.start + fde.length) or entry.problem
    return entry
