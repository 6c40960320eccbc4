"""Draws the frame at one instruction, as its unwind info describes it."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from jitunwind._analysis.program import Program
from jitunwind._cfi.rows import is_scalable
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.steps import width
from jitunwind._rules import Address, Rule, Rules
from jitunwind._xdata.block import Block
from jitunwind._xdata.rules import BlockRules, FoldedRule

_Names = dict[int, list[str]]  # of registers, by offset
_Line = tuple[str, str | None]  # a label, and what the slot holds, or None for a border


def frame_picture(program: Program, start: int, source: Rules | Block, address: int) -> list[str]:
    """Of the rules or the block that starts at `start`. Higher addresses are drawn higher."""
    arch, offset = program.arch, address - start
    if isinstance(source, Rules):
        rule = source.at(offset)
    elif offset % arch.unit:
        raise UnwindError(f"no instruction starts at {address:#x}")
    else:
        rule = BlockRules(arch, source.decode()).at(offset).rule
    lines = list(_stack(arch, rule))
    left = max(len(label) for label, _ in lines)
    inner = max(len(text or "") for _, text in lines)
    drawn = [
        f"  {label:>{left}} " + (f"+{'':-<{inner + 2}}+" if text is None else f"| {text:{inner}} |")
        for label, text in lines
    ]
    instruction = f": {program.instruction_at(address).text}" if program.read(address, 1) else ""
    notes = (f"  {note}" for note in _notes(arch, rule))
    return [f"frame before {address:#06x}{instruction}", *drawn, *notes]


def _stack(arch: Architecture, rule: Rule) -> Iterator[_Line]:
    """One part for each register that slots count from. How far apart they lie is not known."""
    top = Address(*rule.caller_sp)
    slots: dict[str | Address, _Names] = {top.base: {}}
    for name, place in rule.saved.items():
        if isinstance(place, int):
            place = Address(top.base, top.offset + place)
        if isinstance(place, Address):
            slots.setdefault(place.base, {}).setdefault(place.offset, []).append(name)
    if rule.depth is None:
        slots["sp"] = slots.pop("sp", {})
    for index, (base, names) in enumerate(slots.items()):
        pointers = defaultdict[int, list[str]](list)
        if base == top.base:
            pointers[top.offset].append("caller's sp")
        if isinstance(base, str):
            pointers[0].append(base)
        if base == top.base and rule.depth is not None:
            pointers[top.offset - rule.depth].append("sp")
        yield from [("", "...")] if index else []
        yield from _part(arch, base, names, pointers)


def _part(
    arch: Architecture, base: str | Address, names: _Names, pointers: _Names
) -> Iterator[_Line]:
    ends = (offset + width(held[0]) for offset, held in names.items())
    edges = sorted({*names, *ends, *pointers}, reverse=True)
    for above, offset in pairwise([None, *edges]):
        if above is not None and offset is not None:
            size = "SVE space" if is_scalable(above - offset) else f"{above - offset} bytes"
            held = (
                f"{it} (return address)" if it == arch.link else it for it in names.get(offset, ())
            )
            yield str(Address(base, offset)), " and ".join(held) or f"({size})"
        if offset in pointers:
            yield f"{', '.join(pointers[offset])} ->", None


def _notes(arch: Architecture, rule: Rule) -> Iterator[str]:
    for name, place in {arch.link: arch.link, **rule.saved}.items():
        subject = "the return address" if name == arch.link else name
        if place is None or isinstance(place, str):
            yield f"{subject} is {f'in {place}' if place else 'gone'}"
    if rule.key:
        yield f"the return address is signed with key {rule.key}"
    for code, at in rule.special if isinstance(rule, FoldedRule) else ():
        yield f"{code} at {at} gives the caller, and is not drawn"
