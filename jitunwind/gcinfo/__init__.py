"""Which references a frame holds, in CoreCLR's GC info format for ARM64, versions 2 to 5."""

from jitunwind.gcinfo._dump import GcDump
from jitunwind.gcinfo._info import GcInfo
from jitunwind.gcinfo._model import Header, Slot
from jitunwind.gcinfo._roots import Root

__all__ = ["GcDump", "GcInfo", "Header", "Root", "Slot"]
