"""Finds the GC info that a NativeAOT or ReadyToRun image keeps behind its unwind blocks.

https://github.com/dotnet/runtime/blob/main/docs/design/coreclr/botr/readytorun-format.md
"""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple

from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._errors import UnwindError
from jitunwind._isa import ARM64
from jitunwind.gcinfo._decode import Decoder
from jitunwind.gcinfo._format import version_of
from jitunwind.gcinfo._model import Table

_SIGNATURE = b"RTR\0"
_NATIVE_HEADER_FIELD = 64  # ManagedNativeHeader, in the CLR header
# Nothing in the PE headers leads to NativeAOT's header, so it is known by its shape: signature,
# version, flags, a count, the size and type of an entry, and a first section from 200 to 399.
_NATIVE_AOT_HEADER = re.compile(
    rb"RTR\0(.{4}).{6}[\x10\x18]\x01(?:[\xc8-\xff]\0|[\0-\x8f]\x01)\0\0", re.DOTALL
)
# The GC info version from each version of that header on. None is not known: CoreCLR's gcinfo.h
# sets no upper end, but a header from after .NET 11 may bring another format.
_GC_VERSIONS = [
    ((32, 0), None),
    ((21, 0), 5),
    ((11, 0), 4),
    ((9, 3), 3),
    ((2, 0), 2),
    ((0, 0), None),
]
# NativeAOT's byte behind a block. Each of the last two flags puts a word before the blob.
_FUNCLET, _HAS_EH_INFO, _HAS_ASSOCIATED_DATA = 0x03, 0x04, 0x10
_EVERYWHERE = range(1 << 33)
_WORK_PER_BYTE, _WORK_FOR_ANY_FILE = 16, 1 << 21


class Runtime(NamedTuple):
    """How a .NET image was precompiled, and the version of that format's header."""

    name: Literal["NativeAOT", "ReadyToRun"]
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.version[0]}.{self.version[1]}"

    @property
    def gc_version(self) -> int | None:
        return next(gc for since, gc in _GC_VERSIONS if self.version >= since)


class GcLookup(NamedTuple):
    """What follows one entry's block. A method has either a problem, or a decoder and a table."""

    kind: Literal["method", "funclet", "other"]
    address: int | None = None
    problem: str | None = None
    decoder: Decoder | None = None
    table: Table | None = None


def runtime_of(binary: Binary) -> Runtime:
    program = binary.program
    if program.arch is not ARM64:
        raise UnwindError("GC info is read only for ARM64")
    # A composite image has no CLR header, and exports its own.
    places = [address for address, names in binary.names.items() if "RTR_HEADER" in names]
    if binary.clr_header:
        field = program.read(binary.clr_header + _NATIVE_HEADER_FIELD, 4)
        places.append(int.from_bytes(field, "little"))
    for header in (program.read(address, 8) for address in places):
        if len(header) == 8 and header.startswith(_SIGNATURE):
            return Runtime("ReadyToRun", struct.unpack("<4xHH", header))
    if binary.format == "image" and not places:
        versions = {
            raw for each in program.segments for raw in _NATIVE_AOT_HEADER.findall(each.data)
        }
        if len(versions) > 1:
            raise UnwindError("it has NativeAOT headers of several versions")
        if versions:
            return Runtime("NativeAOT", struct.unpack("<HH", versions.pop()))
    raise UnwindError("it is not a NativeAOT or ReadyToRun image, so it has no GC info")


class _Trailer(NamedTuple):
    """The bytes from the end of an entry's block to the next block."""

    start: int  # of the entry's code
    end: int
    address: int
    data: memoryview


class GcTables:
    """Tells the methods of an image from their funclets and from other code, and decodes them."""

    def __init__(self, binary: Binary, runtime: Runtime, version: int) -> None:
        self._native_aot = runtime.name == "NativeAOT"
        self._version = version_of(version)
        # Any number of entries may share one blob, and any number of safepoints one set.
        size = sum(len(section.data) for section in binary.program.segments)
        self._allowance = _WORK_PER_BYTE * size + _WORK_FOR_ANY_FILE
        # ReadyToRun gives every block a personality routine, and NativeAOT none.
        trailers = list(_trailers(binary, with_handler=not self._native_aot))
        self._trailers = {trailer.start: trailer for trailer in trailers}
        methods = self._methods(trailers)
        self._lengths = {method.start: end - method.start for method, end in methods}
        self._managed = _EVERYWHERE
        if self._native_aot:
            self._managed = self._managed_code([method for method, _ in methods])

    def find(self, entry: UnwindEntry) -> GcLookup:
        trailer = None if entry.problem or entry.start is None else self._trailers.get(entry.start)
        if trailer is None or trailer.start not in self._managed:
            return GcLookup("other")
        return self._decode(trailer) if trailer.start in self._lengths else GcLookup("funclet")

    def _methods(self, trailers: Sequence[_Trailer]) -> list[tuple[_Trailer, int]]:
        """Each that is not a funclet, and the end of the funclets that adjoin it."""
        ends = {trailer.end for trailer in trailers}
        methods: list[tuple[_Trailer, int]] = []
        covered = 0
        for trailer in trailers:
            if self._native_aot:
                is_funclet = bool(trailer.data and trailer.data[0] & _FUNCLET)
            else:  # nothing marks a funclet, but it has no blob, and lies within its method
                is_funclet = not trailer.data or trailer.end <= covered
            if not is_funclet:
                methods.append((trailer, trailer.end))
                with suppress(UnwindError):
                    end = trailer.start + Decoder(self._blob(trailer)[1], self._version).code_length
                    covered = end if end in ends else 0
            elif methods and methods[-1][1] == trailer.start:
                methods[-1] = methods[-1][0], trailer.end
        return methods

    def _managed_code(self, methods: Sequence[_Trailer]) -> range:
        """NativeAOT links its methods in one run beside native code, but no header says where."""
        first = next((each for each in methods if self._decode(each).table), None)
        if first is None:
            return _EVERYWHERE
        last = next((each for each in reversed(methods) if self._decode(each).table), first)
        return range(first.start, last.start + self._lengths[last.start])

    def _blob(self, trailer: _Trailer) -> tuple[int, memoryview]:
        skip = 0
        if self._native_aot and trailer.data:
            flags = trailer.data[0]
            skip = 1 + 4 * bool(flags & _HAS_EH_INFO) + 4 * bool(flags & _HAS_ASSOCIATED_DATA)
        return trailer.address + skip, trailer.data[skip:]

    def _decode(self, trailer: _Trailer) -> GcLookup:
        address, data = self._blob(trailer)
        try:
            self._spend(0)
            decoder = Decoder(data, self._version)
            if decoder.code_length != (length := self._lengths[trailer.start]):
                raise UnwindError(
                    f"its code length is {decoder.code_length:#x}, "
                    f"but the method and its funclets take {length:#x}"
                )
            try:
                table = decoder.table()
            finally:
                self._spend(decoder.bits.position)
            self._spend(sum(mask.bit_length() for mask in table.safepoints.values()))
        except UnwindError as error:
            return GcLookup("method", address, str(error))
        return GcLookup("method", address, None, decoder, table)

    def _spend(self, work: int) -> None:
        self._allowance -= work
        if self._allowance < 0:
            raise UnwindError(
                "the blobs so far describe far more than a file of this size can hold"
            )


def _trailers(binary: Binary, *, with_handler: bool) -> Iterator[_Trailer]:
    """Those of the good entries, which ascend."""
    stored = [(entry, entry.block) for entry in binary.entries if entry.block and entry.block.xdata]
    following = dict(pairwise([*sorted({entry.word for entry, _ in stored}), _EVERYWHERE.stop]))
    for entry, block in stored:
        section = binary.program.segment_at(entry.word)
        if entry.problem or not (section and entry.record):
            continue
        if (entry.record.handler is not None) == with_handler:
            address = entry.word + len(block.xdata or b"")
            limits = slice(address - section.address, following[entry.word] - section.address)
            yield _Trailer(block.start, block.end, address, memoryview(section.data)[limits])
