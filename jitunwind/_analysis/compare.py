"""Asks whether a rule would recover the caller from a state."""

from functools import lru_cache
from typing import NamedTuple

from jitunwind._analysis.state import State
from jitunwind._analysis.values import Signed, Stack, Vague, Value
from jitunwind._errors import assert_never
from jitunwind._rules import Address, Location, Rule

LOST = "overwritten, and saved nowhere"


class Mismatch(NamedTuple):
    """A register of the caller, or its sp, that a rule is not known to recover.

    `expected` is where it really is, and `found` where the rule says that it is.
    """

    register: str
    expected: str
    found: str
    is_certain: bool  # the rule fails, and does not just lack a proof


@lru_cache(maxsize=1 << 12)
def mismatches(state: State, rule: Rule) -> tuple[Mismatch, ...]:
    """Empty if the rule is right. Certain ones come first."""
    if locate(state, rule.caller_sp) != 0:
        where, found = _describe_slot(state, 0, rule.caller_sp), f"at {rule.caller_sp}"
        return (Mismatch("sp", where, found, _is_settled(state, rule.caller_sp)),)
    arch, facts, saved = state.arch, state.facts, rule.saved
    wrong = []
    for name in arch.preserved:
        value = facts.get(_holder(state, saved[name]) if name in saved else name)  # type: ignore[arg-type]
        if value != (name,) or (rule.key and name == arch.link):
            wrong += _mismatch(state, rule, name)
    return tuple(sorted(wrong, key=lambda each: (not each.is_certain, each.register)))


def locate(state: State, address: Address) -> int | None:
    """How far an address lies from the caller's sp."""
    base = _value(state, address.base)
    return base.offset + address.offset if type(base) is Stack else None


def signature_of(state: State, rule: Rule) -> Signed | None:
    """That of the return address which a rule finds."""
    holder = _holder(state, rule.saved.get(state.arch.link, state.arch.link))
    value = None if holder is None else state.facts.get(holder)
    return value if type(value) is Signed else None


def _value(state: State, place: str | Address) -> Value | None:
    key = place if isinstance(place, str) else locate(state, place)
    return None if key is None else state.facts.get(key)


def _holder(state: State, location: Location) -> str | int | None:
    match location:
        case Address():
            return locate(state, location)
        case int() | str() | None:
            return location
        case _:
            assert_never(location)


def _mismatch(state: State, rule: Rule, name: str) -> list[Mismatch]:
    location = rule.saved.get(name, name)
    if location is None:
        return []
    if isinstance(location, int):
        location = Address(rule.caller_sp.base, rule.caller_sp.offset + location)
    holder = _holder(state, location)
    value = None if holder is None else state.facts.get(holder)
    if state.owner(value) == name:
        if isinstance(value, Signed) == bool(rule.key):
            return []
        # Stripping a signature that is not there does no harm, but authenticating it would.
        really, said = ("not signed", "signed") if rule.key else ("signed", "not signed")
        return [Mismatch(name, really, said, not rule.key)]
    is_certain = value is not Vague.UNSURE
    like = rule.caller_sp
    if isinstance(location, Address):
        found, like = f"saved at {location}", location
        # What was saved while sp varied is in no known slot, and may be just where the rule says.
        may_be_there = holder is None and not set(state.holders(name)) & set(state.slots)
        is_certain = (
            is_certain and _is_settled(state, location) and not (may_be_there and state.sp is None)
        )
    else:
        found = f"{'still ' * (location == name)}in {location}"
    holders = sorted(state.holders(name), key=lambda key: key != name)
    if not holders:
        where = LOST if is_certain else "not known to be anywhere"
    elif isinstance(holders[0], str):
        where = f"in {holders[0]}"
    else:
        where = f"saved {_describe_slot(state, holders[0], like)}"
    return [Mismatch(name, where, found, is_certain)]


def _is_settled(state: State, address: Address) -> bool:
    """Whether enough is known of an address to say that it is the wrong one."""
    base = address.base
    is_vague = _value(state, base) in (Vague.SOMEWHERE, Vague.UNSURE)
    return not is_vague and (isinstance(base, str) or _is_settled(state, base))


def _describe_slot(state: State, slot: int, like: Address) -> str:
    for base in (like.base, "sp"):
        if (offset := locate(state, Address(base, 0))) is not None:
            return f"at {Address(base, slot - offset)}"
    distance = "a varying" if state.facts["sp"] is Vague.VARYING else "an unknown"
    return f"at {distance} distance from sp"
