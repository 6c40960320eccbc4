"""Turns a rule into the few memory reads that recover a caller."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from struct import calcsize
from typing import Literal, NamedTuple

from jitunwind._errors import assert_never
from jitunwind._isa import Architecture
from jitunwind._isa.steps import Code
from jitunwind._rules import Address, Rule
from jitunwind._xdata.rules import FoldedRule

# Where ARM64's CONTEXT keeps each register. A d register is the low half of a 16-byte one.
CONTEXT_FLAGS = "ContextFlags"
UNWOUND_TO_CALL = 0x2000_0000
_CONTEXT = {
    CONTEXT_FLAGS: 0,
    "cpsr": 4,
    **{f"x{n}": 8 + 8 * n for n in range(31)},
    "sp": 0x100,
    "pc": 0x108,
    **{f"d{n}": 0x110 + 16 * n for n in range(32)},
}
_MACHINE_FRAME = {"sp": 0, "pc": 8}

# How a frame was entered: by a call, or as the custom code of that name says.
Entrance = Literal["call", "clear_unwound_to_call", "machine_frame", "context"]


class Load(NamedTuple):
    """One read of adjacent slots."""

    address: Address
    layout: str  # for `struct`
    size: int
    names: tuple[str, ...]
    offsets: tuple[int, ...]


class Plan(NamedTuple):
    """A rule as the loads that apply it."""

    entrance: Entrance
    caller_sp: Address
    loads: tuple[Load, ...]
    signed: bool
    kept: frozenset[str]  # the registers that still have the caller's values, unless loaded
    moves: tuple[tuple[str, str], ...] = ()  # a caller's register, and the one that has its value
    outermost: bool = False  # the return address is gone


@lru_cache(maxsize=4096)
def plan_of(arch: Architecture, rule: Rule) -> Plan:
    """For a function's own rule. `arch` has the registers that the function preserves."""
    (base, distance), slots, moves = rule.caller_sp, {}, []
    for name, location in rule.saved.items():
        match location:
            case Address():
                slots[name] = location
            case int():
                slots[name] = Address(base, distance + location)
            case str():
                moves.append((name, location))
            case None:
                pass
            case _:
                assert_never(location)
    # As in the analysis, a caller may count on its frame pointer under any convention.
    loads, kept = _loads(arch, slots), frozenset(arch.tracked).difference(rule.saved)
    outermost = arch.link in rule.saved and rule.saved[arch.link] is None
    return Plan("call", rule.caller_sp, loads, bool(rule.key), kept, tuple(moves), outermost)


@lru_cache(maxsize=4096)
def plan_for(arch: Architecture, rule: FoldedRule) -> Plan | str:
    """The plan of a rule with at most one special code, or the reason why it has none."""
    # A callee may use the slot of a volatile register for anything, as with homed arguments.
    kept, signed = arch.preserved, bool(rule.key)
    preserved = {name: at for name, at in rule.saved.items() if name in kept}
    if not rule.special:
        return Plan("call", rule.caller_sp, _loads(arch, preserved), signed, kept)
    code, sp = rule.special[0]
    if code.name == "clear_unwound_to_call":
        return Plan("clear_unwound_to_call", sp, _loads(arch, preserved), signed, kept)
    if code.name == "machine_frame":
        # An interrupt's stub saves volatile registers too. Predicates are no integers.
        saved = {name: at for name, at in rule.saved.items() if name[0] != "p"}
        saved |= _fields(sp, _MACHINE_FRAME)
        return Plan("machine_frame", Address(saved["sp"], 0), _loads(arch, saved), signed, kept)
    if code.name == "context":
        saved = _fields(sp, _CONTEXT)
        return Plan("context", Address(saved["sp"], 0), _loads(arch, saved), False, kept)
    return unknown_frame(code)


def unknown_frame(code: Code) -> str:
    return f"the walker does not know the frame that {code.name} ({code.raw.hex(' ')}) stands for"


def _fields(start: Address, layout: Mapping[str, int]) -> dict[str, Address]:
    return {name: Address(start.base, start.offset + offset) for name, offset in layout.items()}


def _loads(arch: Architecture, saved: Mapping[str, Address]) -> tuple[Load, ...]:
    loads = []
    for base, names in groupby(saved, lambda name: saved[name].base):
        for run in _adjacent(arch, sorted((saved[name].offset, name) for name in names)):
            first = min(run.values())
            layout = "<" + "".join("Q" if size_of(arch, name) == 8 else "I" for name in run)
            offsets = tuple(offset - first for offset in run.values())
            loads.append(Load(Address(base, first), layout, calcsize(layout), tuple(run), offsets))
    return tuple(loads)


def _adjacent(arch: Architecture, slots: list[tuple[int, str]]) -> Iterator[dict[str, int]]:
    run: dict[str, int] = {}
    end = 0
    for offset, name in slots:
        if run and offset != end:
            yield run
            run = {}
        run[name], end = offset, offset + size_of(arch, name)
    yield run


def size_of(arch: Architecture, name: str) -> int:
    """The bytes of a register's value."""
    if name in ("cpsr", CONTEXT_FLAGS):
        return 4
    return 8 if name[0] == "d" else arch.word
