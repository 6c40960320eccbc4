"""What GC info says, apart from how any version encodes it."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from jitunwind._errors import UnwindError, integer
from jitunwind._isa import ARM64
from jitunwind.gcinfo._format import GENERICS_KINDS, INSTRUCTION, REGISTERS, STACK_BASES, WORD

Span = tuple[int, int]

# CoreCLR keeps offsets and sizes in 32 bits.
SIZES, STACK_OFFSETS = range(1 << 32), range(-1 << 31, 1 << 31)
# x18 belongs to the platform, and CoreCLR's decoder would take another register for it.
_USABLE_REGISTERS = tuple(name for name in REGISTERS if name not in ("x18", "sp"))
# A few bits can stand for a set of any size, so the length of a blob does not bound these.
_MAX_TRACKED, _MAX_SET_BITS = 1 << 16, 1 << 28


def number(value: Any, name: str, allowed: range, multiple_of: int = 1) -> int:
    result = integer(value, name)
    if result not in allowed:
        raise UnwindError(f"{name} must be from {allowed[0]:#x} to {allowed[-1]:#x}: {result:#x}")
    if result % multiple_of:
        raise UnwindError(f"{name} must be a multiple of {multiple_of}: {result:#x}")
    return result


@dataclass(frozen=True, slots=True, repr=False)
class Slot:
    """A place that can hold a reference: a register, or a word on the stack.

    Slots are immutable and hashable, and equal if all their fields are. `str` gives the form that
    `GcDump` prints. A value that is not allowed below raises `UnwindError`.

    Attributes:
        base: Without an `offset`, the register: `"x0"` to `"x30"`, except x18, which belongs to the
            platform. With one, what it counts from: `"sp"`, `"caller_sp"`, or `"frame"` for the
            header's `frame_register`.
        offset: The word's signed distance from `base` in bytes, a multiple of 8 that fits 32 bits.
        interior: Whether the reference may point into its object.
        pinned: Whether the object must not move.
    """

    base: str
    offset: int | None = None
    _: KW_ONLY
    interior: bool = False
    pinned: bool = False

    def __post_init__(self) -> None:
        base = ARM64.register(self.base)
        if self.offset is None:
            if base not in _USABLE_REGISTERS:
                raise UnwindError(
                    f"a slot without an offset is x0 to x17 or x19 to x30, not {base!r}"
                )
        elif base in STACK_BASES:
            offset = number(self.offset, "a slot's offset", STACK_OFFSETS, WORD)
            object.__setattr__(self, "offset", offset)
        else:
            raise UnwindError(
                f"a stack slot counts from 'sp', 'caller_sp' or 'frame', not {self.base!r}"
            )
        object.__setattr__(self, "base", base)
        _require_booleans(self, "interior", "pinned")

    def __str__(self) -> str:
        place = self.base if self.offset is None else f"[{self.base}{self.offset:+#x}]"
        return place + " interior" * self.interior + " pinned" * self.pinned

    def __repr__(self) -> str:
        offset = "" if self.offset is None else f", {self.offset}"
        flags = ", interior=True" * self.interior + ", pinned=True" * self.pinned
        return f"Slot({self.base!r}{offset}{flags})"


def flags_of(slot: Slot) -> int:
    return slot.interior | slot.pinned << 1


def table_order(slot: Slot) -> tuple[bool, int, int, str]:
    """Registers first. Plain slots end their group, ascending, since only deltas follow one."""
    place = REGISTERS.index(slot.base) if slot.offset is None else slot.offset
    return slot.offset is not None, -flags_of(slot), place, slot.base


@dataclass(frozen=True, slots=True, kw_only=True)
class Header:
    """What a runtime is told about a frame besides its references.

    Roots depend only on `frame_register` and `outgoing_area`. The rest is stored as given, for
    CoreCLR, and `GcInfo.encode` says which versions can hold it. Sizes and stack offsets count
    bytes, and fit 32 bits. A stack offset is a signed multiple of 8, or `None` if the frame has no
    such slot. A value or combination that is not allowed below raises `UnwindError`.

    Attributes:
        frame_register: What `"frame"` slots count from: `"sp"`, or any x register but x18.
        outgoing_area: How many bytes at sp belong to the callee during a call. A multiple of 8.
        varargs: Whether the method takes a variable number of arguments.
        tail_calls: Whether the method makes tail calls.
        returns: The references that the method returns, as slots for x0, x1 or both, in that order
            and not pinned. It is empty if there are none, and `None` if they are not stated.
        prolog_size: A positive multiple of 4. It is given exactly if there is a `gs_cookie`,
            `security_object` or `generics_context`.
        epilog_size: A multiple of 4. It is given exactly if there is a `gs_cookie`.
        security_object: The stack offset of the security object.
        gs_cookie: The stack offset of the cookie that detects buffer overruns.
        psp: The stack offset of the previous stack pointer, by which funclets find their parent.
        generics_context: The stack offset of the generics context. CoreCLR counts it from the
            caller's sp before version 4, and from sp or the frame register since.
        reverse_pinvoke: The stack offset of the record of a call from native code.
        generics_kind: `"type"`, `"method"` or `"this"`. It is given exactly if there is a
            `generics_context`.
        edit_and_continue: The sizes of the area that Edit and Continue preserves and of the fixed
            frame, or `None`.
    """

    frame_register: str | None = None
    outgoing_area: int = 0
    varargs: bool = False
    tail_calls: bool = False
    returns: tuple[Slot, ...] | None = None
    prolog_size: int | None = None
    epilog_size: int | None = None
    security_object: int | None = None
    gs_cookie: int | None = None
    psp: int | None = None
    generics_context: int | None = None
    reverse_pinvoke: int | None = None
    generics_kind: str | None = None
    edit_and_continue: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.frame_register is not None:
            object.__setattr__(self, "frame_register", ARM64.register(self.frame_register))
        if self.frame_register not in (None, "sp", *_USABLE_REGISTERS):
            raise UnwindError(f"{self.frame_register!r} cannot be the frame register")
        if self.generics_kind not in GENERICS_KINDS:
            raise UnwindError(
                f"generics_kind is 'type', 'method' or 'this', not {self.generics_kind!r}"
            )
        _require_booleans(self, "varargs", "tail_calls")
        self._check_numbers()
        self._check_companions()
        if self.returns is not None and self.returns not in list(RETURN_KINDS):
            raise UnwindError(
                f"returns must be a tuple of x0, x1 or both, and not pinned: {self.returns!r}"
            )

    def _check_numbers(self) -> None:
        for name, allowed, multiple_of in _HEADER_NUMBERS:
            if (value := getattr(self, name)) is not None or name == "outgoing_area":
                object.__setattr__(self, name, number(value, name, allowed, multiple_of))
        if (sizes := self.edit_and_continue) is not None:
            if not isinstance(sizes, tuple) or len(sizes) != 2:
                raise UnwindError(f"edit_and_continue must be a tuple of two sizes: {sizes!r}")
            checked = tuple(number(size, "an edit_and_continue size", SIZES) for size in sizes)
            object.__setattr__(self, "edit_and_continue", checked)

    def _check_companions(self) -> None:
        for name, owners in [
            ("prolog_size", ("gs_cookie", "generics_context", "security_object")),
            ("epilog_size", ("gs_cookie",)),
            ("generics_kind", ("generics_context",)),
        ]:
            if (getattr(self, name) is None) != all(getattr(self, it) is None for it in owners):
                raise UnwindError(f"a header has {name} exactly if it has {' or '.join(owners)}")


_HEADER_NUMBERS = [
    ("outgoing_area", SIZES, WORD),
    ("prolog_size", SIZES[1:], INSTRUCTION),
    ("epilog_size", SIZES, INSTRUCTION),
    *(
        (name, STACK_OFFSETS, WORD)
        for name in ("security_object", "gs_cookie", "psp", "generics_context", "reverse_pinvoke")
    ),
]


def _require_booleans(value: object, *names: str) -> None:
    for name in names:
        if not isinstance(flag := getattr(value, name), bool):
            raise UnwindError(f"{name} must be True or False, not {flag!r}")


def _returned(register: str) -> list[tuple[Slot, ...]]:
    return [(), (Slot(register),), (Slot(register, interior=True),)]


RETURN_KINDS = {
    first + second: low | high << 2
    for low, first in enumerate(_returned("x0"))
    for high, second in enumerate(_returned("x1"))
}


def members(mask: int) -> Iterator[int]:
    return (index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1")


def check_size(tracked: int, sets: int) -> None:
    if tracked > _MAX_TRACKED:
        raise UnwindError(f"{tracked} tracked slots are more than the limit of {_MAX_TRACKED}")
    if tracked * sets > _MAX_SET_BITS:
        raise UnwindError(
            f"{sets} sets of {tracked} tracked slots are more than the limit of "
            f"{_MAX_SET_BITS} bits"
        )


@dataclass(frozen=True)
class Table:
    """All of one method's GC info. Slots are in an order that can be encoded.

    A *position* counts bytes of interruptible code only, as if the ranges lay end to end.
    """

    code_length: int
    header: Header
    tracked: tuple[Slot, ...]
    untracked: tuple[Slot, ...]
    safepoints: Mapping[int, int]  # ascending return addresses, each with a mask over `tracked`
    ranges: tuple[Span, ...]
    transitions: tuple[tuple[int, ...], ...]  # of each tracked slot: born and dead in turn

    def __post_init__(self) -> None:
        header = self.header
        if (header.prolog_size or 0) + (header.epilog_size or 0) > self.code_length:
            raise UnwindError(f"the prolog and epilog do not fit in {self.code_length} bytes")
        if header.frame_register is None:
            for slot in self.tracked + self.untracked:
                if slot.base == "frame":
                    raise UnwindError(f"the slot {slot} needs a frame_register in the header")

    @cached_property
    def range_positions(self) -> list[int]:
        """Where each range starts, and the last one ends."""
        return positions_of(self.ranges)

    def live_at(self, offset: int) -> frozenset[Slot]:
        offset = number(offset, "the offset", range(self.code_length + 1), INSTRUCTION)
        slots = self.at_safepoint(offset)
        if slots is None and (slots := self.in_range(offset)) is None:
            raise unsafe(offset)
        return frozenset([*slots, *self.untracked])

    def at_safepoint(self, offset: int) -> list[Slot] | None:
        mask = self.safepoints.get(offset)
        return None if mask is None else [self.tracked[index] for index in members(mask)]

    def in_range(self, offset: int) -> list[Slot] | None:
        index = bisect_right(self.ranges, (offset, SIZES.stop)) - 1
        if index < 0 or offset >= self.ranges[index][1]:
            return None
        position = self.range_positions[index] + offset - self.ranges[index][0]
        pairs = zip(self.tracked, self.transitions, strict=True)
        return [slot for slot, transitions in pairs if bisect_right(transitions, position) & 1]

    def offset_of(self, position: int) -> int:
        index = bisect_right(self.range_positions, position) - 1
        return self.ranges[index][0] + position - self.range_positions[index]


def positions_of(ranges: tuple[Span, ...]) -> list[int]:
    return list(accumulate((end - start for start, end in ranges), initial=0))


def unsafe(offset: int) -> UnwindError:
    return UnwindError(
        "this is neither a safepoint nor interruptible, so its live references are not known",
        offset=offset,
    )
