"""From the slots that are live in a walked frame to the places that hold them now."""

from dataclasses import dataclass, replace

from jitunwind._errors import UnwindError
from jitunwind._isa import ARM64
from jitunwind._walk.walker import Frame
from jitunwind.gcinfo._format import Version
from jitunwind.gcinfo._model import Slot, Table, number, table_order, unsafe

_SURVIVE_A_CALL = ARM64.preserved - {ARM64.link}


@dataclass(frozen=True, slots=True, kw_only=True)
class Root:
    """Where to read a live reference, and to write it once its object has moved.

    `GcInfo.roots` makes these. Exactly one of `address` and `register` is `None`.

    Attributes:
        slot: The live slot, which says whether the reference is interior or pinned.
        address: The word that holds the reference: a stack slot, or where a register was saved.
        register: The processor's register that holds the reference. It differs from the slot's if a
            callee's rule has moved the value.
    """

    slot: Slot
    address: int | None
    register: str | None


def roots(
    table: Table, version: Version, frame: Frame, caller_sp: int | None, unlisted_calls: bool
) -> list[Root]:
    if not isinstance(frame, Frame):
        raise UnwindError(f"roots need a Frame from walk, not {type(frame).__name__}")
    try:
        if caller_sp is not None:
            lowest = 0 if frame.part == "epilog" else frame.sp  # it may have freed its arguments
            caller_sp = number(caller_sp, "caller_sp", range(lowest, 1 << 64))
        tracked = _tracked(table, version, frame, unlisted_calls)
        return _merged(_located(table, tracked, frame, caller_sp))
    except UnwindError as error:
        raise UnwindError(error.cause, place=repr(frame), offset=frame.offset) from None


def _located(table: Table, tracked: list[Slot], frame: Frame, caller_sp: int | None) -> list[Root]:
    bases = {"sp": "sp", "frame": table.header.frame_register}

    def locate(slot: Slot) -> Root:
        if slot.offset is None:
            _value(frame, slot.base, slot)
            address = frame.saved_at.get(slot.base)
            register = frame.held_in.get(slot.base, slot.base) if address is None else None
            return Root(slot=slot, address=address, register=register)
        name = bases.get(slot.base)
        base = _value(frame, name, slot) if name else caller_sp
        if base is None:
            raise UnwindError(f"{slot} is live, so pass the next frame's sp as caller_sp")
        if base + slot.offset not in range(frame.sp, 1 << 64):
            raise UnwindError(f"{slot} would be at {base + slot.offset:#x}, which is off the stack")
        return Root(slot=slot, address=base + slot.offset, register=None)

    def survives_a_call(slot: Slot) -> bool:
        if slot.offset is None:
            # A JIT's own convention may keep more, and then the walk knows them.
            return slot.base in _SURVIVE_A_CALL or slot.base in frame.registers
        return (locate(slot).address or 0) >= frame.sp + table.header.outgoing_area

    kept = tracked if frame.interrupted else filter(survives_a_call, tracked)
    return [locate(slot) for slot in sorted([*kept, *table.untracked], key=table_order)]


def _tracked(table: Table, version: Version, frame: Frame, unlisted_calls: bool) -> list[Slot]:
    offset = frame.offset
    if offset is None:
        raise UnwindError("the frame is in no function, so no GC info describes it")
    if any(name.startswith("r") or name == "lr" for name in frame.registers):
        raise UnwindError("the frame is Thumb-2, but GC info is for ARM64")
    at_safepoint = table.at_safepoint(offset)
    if not frame.interrupted:
        choices = [at_safepoint, table.in_range(offset - version.bias)]
    elif not version.bias:
        choices = [at_safepoint, table.in_range(offset)]
    else:  # a biased safepoint lies inside the call, so a range that is really here comes first
        choices = [
            table.in_range(offset),
            at_safepoint if version.interruptible_safepoints else None,
        ]
    for slots in choices:
        if slots is not None:
            return slots
    if at_safepoint is not None:
        raise UnwindError(
            f"a safepoint of version {version.number} leaves out what its call returns, "
            "so it cannot serve an interrupted frame"
        )
    if not unlisted_calls or frame.interrupted:
        raise unsafe(offset)
    if frame.part != "body" or offset > table.code_length:
        raise UnwindError("the call is not in the method's body, so no untracked slot is valid")
    if table.ranges and table.tracked:  # CoreCLR would take the state of the first range's start
        raise UnwindError(
            "the call is outside the method's interruptible ranges, "
            "so its tracked slots are not known to be dead"
        )
    return []


def _value(frame: Frame, register: str, slot: Slot) -> int:
    if register not in frame.registers:
        raise UnwindError(f"{slot} is live, but the walk does not know {register}")
    return frame.registers[register]


def _merged(found: list[Root]) -> list[Root]:
    """Each place once, since a collector that met it twice might move its object twice."""
    places: dict[tuple[int | None, str | None], Root] = {}
    for root in found:
        first = places.setdefault((root.address, root.register), root)
        if first is not root:
            interior = first.slot.interior or root.slot.interior
            pinned = first.slot.pinned or root.slot.pinned
            slot = replace(first.slot, interior=interior, pinned=pinned)
            places[root.address, root.register] = replace(first, slot=slot)
    return list(places.values())
