"""Says which references a walked frame holds, in CoreCLR's GC info format for ARM64.

`import jitunwind` does not load this module. GC info for Thumb-2 is not supported.

A code offset counts bytes from the start of the method, is a multiple of 4, and describes the
moment before the instruction there runs. A span is `(start, end)`, without its end.

A collector may look at a frame only at a *safe* offset. That is a *safepoint*, which is a listed
return address, or any offset in an *interruptible* span. A *tracked* slot is live at some of the
safe offsets, and an *untracked* one at all of them.

The encoded form, a *blob*, does not state its version. These are supported:

- Version 2, of .NET Core 3.1 to .NET 8.
- Version 3, of .NET 9. Its layout is that of version 2.
- Version 4, of .NET 10.
- Version 5, of .NET 11. In CoreCLR's decoder it differs from version 4 only on x86.

A method may have 65,536 tracked slots. Their number, times that of the distinct sets that are live
at its safepoints, may be at most `2**28`.
"""

from jitunwind.gcinfo._dump import GcDump
from jitunwind.gcinfo._info import GcInfo
from jitunwind.gcinfo._model import Header, Slot
from jitunwind.gcinfo._roots import Root

__all__ = ["GcDump", "GcInfo", "Header", "Root", "Slot"]
