"""Machine code in its surroundings: a lone function, an object file or an image."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.instruction import Instruction
from jitunwind._rules.premises import Jump, checked_helper_calls


class Segment(NamedTuple):
    """Bytes that lie at an address."""

    address: int
    data: bytes


class Program:
    """The memory that code can be read from. No address here has a Thumb bit.

    `relocated` maps the address of an instruction or a word that a linker has yet to fill in to its
    target, or to None if that lies in another file. `base` is what an image's absolute addresses
    have added. A `partial` program may go on in code that is not here. `helper_calls` maps the
    address of a call to how far it moves sp, and `stack_probes` are the calls of `__chkstk`.
    `jumps` says where some calls and computed jumps lead. If the code is taken as one that `works`,
    a call does not return and a store does not hit a saved register where that would break it.
    """

    def __init__(
        self,
        arch: Architecture,
        segments: Iterable[Segment] = (),
        *,
        relocated: Mapping[int, int | None] | None = None,
        base: int | None = None,
        partial: bool = False,
        helper_calls: Mapping[int, int] | None = None,
        stack_probes: Collection[int] = (),
        jumps: Mapping[int, Jump] | None = None,
        works: bool = False,
    ) -> None:
        self.arch, self.base, self.partial, self.works = arch, base, partial, works
        self.segments = sorted(segments, key=lambda segment: segment.address)
        self.relocated, self.helper_calls = relocated or {}, helper_calls or {}
        self.stack_probes, self.jumps = stack_probes, jumps or {}
        self.callees: dict[int, int | None] = {}  # how far each that was read moves sp
        self._addresses = [segment.address for segment in self.segments]

    def segment_at(self, address: int) -> Segment | None:
        index = bisect_right(self._addresses, address) - 1
        if index >= 0 and address < self._addresses[index] + len(self.segments[index].data):
            return self.segments[index]
        return None

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address, or fewer where its segment ends."""
        segment = self.segment_at(address)
        if segment is None:
            return b""
        start = address - segment.address
        return segment.data[start : start + size]

    def instruction_at(self, address: int) -> Instruction:
        return self.arch.lift(self.read(address, 4))

    def past_nop(self, address: int) -> int:
        instruction = self.instruction_at(address)
        return address + instruction.size * instruction.is_nop

    def target_of(self, address: int, instruction: Instruction) -> int | None:
        """Where a direct branch or call leads."""
        if instruction.distance is None:
            return None
        return self.relocated.get(address, address + instruction.distance)


def single_function(
    arch: Architecture, code: bytes, helper_calls: Mapping[int, int] | None
) -> Program:
    """The program of one function, from a user's arguments."""
    calls = checked_helper_calls(helper_calls)
    return Program(arch, [Segment(0, code_bytes(code))], partial=True, helper_calls=calls)


def code_bytes(code: bytes, name: str = "the code") -> bytes:
    if not isinstance(code, bytes | bytearray | memoryview) and not hasattr(code, "__bytes__"):
        raise UnwindError(f"{name} must be bytes, not {type(code).__name__}")
    return bytes(code)
