"""Builds what a runtime keeps beside a routine's unwind info: GC info and a source map.

Three rules keep the GC info right:

- Whatever is live holds a value on every path, a landing pad's too. A raised value that waits for
  a clean-up is in a register or a slot like any other.
- No reference stays in a scratch register across an allocation. So floats are boxed before the
  first argument is loaded.
- A funclet has GC info of its own, which repeats its parent's roots. Updating one twice is
  harmless, since the collector leaves new addresses alone.
"""

from typing import NamedTuple

from jitunwind.debug import SourceMap
from jitunwind.gcinfo import GcInfo, Header, Slot

from .frame import CallSite, Routine


class Owner(NamedTuple):
    """What a walk gives back for each frame. It serves both the hot and the cold part."""

    name: str
    gc_info: bytes
    source_map: SourceMap


def describe(routine: Routine, length: int, calls: dict[int, CallSite]) -> Owner:
    """`calls` is keyed by the offset of the return address. A frame waits nowhere else."""
    source_map = SourceMap((offset - 4, call.location) for offset, call in calls.items())
    return Owner(routine.name, _gc_info(routine, length, calls).encode(), source_map)


def _gc_info(routine: Routine, length: int, calls: dict[int, CallSite]) -> GcInfo:
    base, frame_register = ("frame", "x29") if routine.slot_base == "x29" else ("sp", None)

    def slot(place: str | int) -> Slot:
        return Slot(place) if isinstance(place, str) else Slot(base, 8 * place)

    safepoints = {offset: map(slot, call.words) for offset, call in calls.items()}
    return GcInfo(length, safepoints=safepoints, header=Header(frame_register=frame_register))
