"""What a user says about a function's code, where its bytes cannot."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

from jitunwind._errors import UnwindError, each, integer
from jitunwind._isa import Architecture
from jitunwind._rules.rule import LEAF, Rule, checked_rule, home_of

Entries = Iterable[int] | Mapping[int, Rule]
Jump = Literal["leaves", "stays"] | tuple[int, ...]
Jumps = Mapping[int, Literal["leaves", "stays"] | Iterable[int]]


@dataclass(frozen=True)
class Premises:
    """The options of `analyze`, checked. `entries` has the rule at each way in, also at 0."""

    preserved: frozenset[str] | None = None
    entries: Mapping[int, Rule] = field(default_factory=lambda: {0: LEAF})
    helper_calls: Mapping[int, int] = field(default_factory=dict)
    jumps: Mapping[int, Jump] = field(default_factory=dict)
    outermost: bool = False

    def convention(self, arch: Architecture) -> Architecture:
        """The architecture with the registers that this code keeps for its caller.

        What the frame around the code has saved or given up, the code need not repeat.
        """
        kept = arch.preserved if self.preserved is None else self.preserved
        for rule in self.entries.values():
            if rule.saved:
                gone = {name for name, location in rule.saved.items() if location is None}
                kept = kept.union(rule.saved.keys() - {arch.chain}) - gone | {arch.link}
        return _keeping(arch, kept)


@lru_cache(maxsize=64)
def _keeping(arch: Architecture, preserved: frozenset[str]) -> Architecture:
    return arch if preserved == arch.preserved else replace(arch, preserved=preserved)


def checked_premises(
    arch: Architecture,
    length: int,
    preserved: Iterable[str] | None = None,
    entries: Entries = (),
    parent: Rule | None = None,
    helper_calls: Mapping[int, int] | None = None,
    jumps: Jumps | None = None,
    outermost: bool = False,
) -> Premises:
    """For a function of `length` bytes."""
    if length <= 0 or length % arch.unit:
        raise UnwindError(f"{length} bytes are not a whole, positive number of instructions")
    if not isinstance(outermost, bool):
        raise UnwindError(f"outermost must be True or False, not {outermost!r}")

    def place(offset: object, option: str) -> int:
        return checked_offset(arch, length, offset, f"an offset in {option}")

    def jump(where: Any) -> Jump:
        if isinstance(where, str) and where not in ("leaves", "stays"):
            raise UnwindError(
                f"a value of jumps must be 'leaves', 'stays' or offsets, not {where!r}"
            )
        if isinstance(where, str):
            return "leaves" if where == "leaves" else "stays"
        targets = each(where, "a value of jumps must be 'leaves', 'stays' or offsets")
        return tuple(place(target, "jumps") for target in targets)

    first = LEAF if parent is None else checked_rule(arch, parent, "parent")
    ways_in = {0: first}
    for offset in each(entries, "entries must be offsets"):
        rule = entries[offset] if isinstance(entries, Mapping) else first
        ways_in[place(offset, "entries")] = checked_rule(arch, rule, "a value of entries")
    if parent is not None and ways_in[0] != first:
        raise UnwindError("parent and entries give two different rules for offset 0")
    return Premises(
        None if preserved is None else _registers(arch, preserved),
        ways_in,
        {place(at, "helper_calls"): by for at, by in checked_helper_calls(helper_calls).items()},
        {place(offset, "jumps"): jump(where) for offset, where in _items(jumps, "jumps")},
        outermost,
    )


def checked_offset(arch: Architecture, length: int, value: object, name: str) -> int:
    offset = integer(value, name)
    if not 0 <= offset < length or offset % arch.unit:
        raise UnwindError(f"{name} is {offset}, where no instruction of {length} bytes of code is")
    return offset


def checked_helper_calls(helper_calls: Mapping[int, int] | None) -> dict[int, int]:
    return {
        integer(offset, "an offset in helper_calls"): integer(change, "a value of helper_calls")
        for offset, change in _items(helper_calls, "helper_calls")
    }


def _items(mapping: Mapping[int, Any] | None, option: str) -> Iterable[tuple[int, Any]]:
    if mapping is None:
        return ()
    if not isinstance(mapping, Mapping):
        kind = type(mapping).__name__
        raise UnwindError(f"{option} must map the offsets of instructions, and not be a {kind}")
    return mapping.items()


def _registers(arch: Architecture, preserved: Iterable[str]) -> frozenset[str]:
    if isinstance(preserved, str):
        raise UnwindError(f"preserved must list registers, and not be the text {preserved!r}")
    names = [name for name in each(preserved, "preserved must list registers") if name != "sp"]
    return frozenset([arch.link, *(home_of(arch, name, "preserved") for name in names)])
