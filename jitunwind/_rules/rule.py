"""Where the caller is, at one instruction.

stp x29, x30, [sp, #-32]!         caller's sp -> +--------+
str x19, [sp, #16]                               |        |
mov x29, sp                                      | x19    |  x19: -16
mov x9, x20                                      | x30    |  x30: -24
mov x20, #0                           x29, sp -> | x29    |  x29: -32
                                                 +--------+  x20: "x9"
caller_sp: ("x29", 32)
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from jitunwind._errors import UnwindError, integer
from jitunwind._isa import Architecture
from jitunwind._isa.steps import VL_EIGHTH

MAX_DISTANCE = 1 << 31  # bytes, within one frame


class Address(NamedTuple):
    """`offset` past a register's present value, or past the word stored at another address."""

    base: "str | Address"
    offset: int

    def __str__(self) -> str:
        base = self.base if isinstance(self.base, str) else f"[{Address(*self.base)}]"
        eighths, rest = divmod(self.offset + VL_EIGHTH // 2, VL_EIGHTH)
        return f"{base}{rest - VL_EIGHTH // 2:+}" + (f"{eighths:+}*vl/8" if eighths else "")


# A slot's offset from the caller's sp, a register, any other slot, or None if the value is gone.
Location = int | str | Address | None
Key = Literal["A", "B"]


class Saved(dict[str, Location]):
    """A dict that cannot change, since many functions share one rule."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a rule cannot be changed: make another")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Saved, (dict(self),)


@dataclass(frozen=True)
class Rule:
    """How to recover the caller, before one instruction runs.

    A rule can be compared and hashed. It is checked when `Rules` or `analyze` takes it, and its
    offsets must then be less than 2 GiB.

    Attributes:
        caller_sp: A register and what to add to it, such as `("x29", 16)`. In place of the register
            may stand another such pair, which means the word that is stored at that address.
        saved: Where the caller's value of each register is. One that is not listed is unchanged,
            and q8 is listed as d8. A place is one of these:

            - an offset from the caller's sp, for a slot;
            - a pair such as `("sp", 8)`, for a slot that is found from a register;
            - the name of another register;
            - `None` if the value is gone, which for the return address ends a backtrace.

        key: `"A"` or `"B"` while the return address is signed with that key of ARM64's.
        depth: How far sp lies below the caller's, if that is known although `caller_sp` counts from
            another register. Only a rule that serves as a `parent` needs it.
    """

    caller_sp: Address
    saved: Mapping[str, Location] = field(default_factory=Saved)  # q8 is listed as d8
    key: Key | None = None
    depth: int | None = None

    if TYPE_CHECKING:  # a user writes an address as a plain tuple

        def __init__(
            self,
            caller_sp: tuple[Any, int],
            saved: Mapping[str, Location | tuple[Any, int]] = ...,
            key: Key | None = None,
            depth: int | None = None,
        ) -> None: ...

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.caller_sp, frozenset(self.saved.items()), self.key, self.depth))

    def __getstate__(self) -> dict[str, Any]:
        """A string's hash differs between processes."""
        return {name: value for name, value in vars(self).items() if name != "_hash"}

    def __str__(self) -> str:
        places = [f"{name} {_place(location)}" for name, location in self.saved.items()]
        signed = [f"signed with key {self.key}"] if self.key else []
        return ", ".join([f"caller's sp = {Address(*self.caller_sp)}", *places, *signed])


def _place(location: Location) -> str:
    if location is None:
        return "gone"
    if isinstance(location, tuple):
        return f"at {Address(*location)}"
    return f"in {location}" if isinstance(location, str) else f"at {location}"


LEAF = Rule(Address("sp", 0))


def checked_rule(arch: Architecture, rule: object, name: str) -> Rule:
    """A user's rule in the form that the package uses. `name` says which it is."""
    if not isinstance(rule, Rule) or not isinstance(rule.saved, Mapping):
        raise UnwindError(f"{name} must be a Rule with a mapping of registers, not {rule!r}")
    if rule.key not in (("A", "B", None) if arch.signs else (None,)):
        keys = "the keys are 'A' and 'B'" if arch.signs else "only ARM64 has keys"
        raise UnwindError(f"{name} has the key {rule.key!r}, but {keys}")
    saved = {
        home_of(arch, register, name): _location(arch, location, name)
        for register, location in rule.saved.items()
    }
    if len(saved) < len(rule.saved):
        raise UnwindError(f"{name} lists one register under two names: {list(rule.saved)}")
    caller_sp = _address(arch, rule.caller_sp, name)
    depth = None if rule.depth is None else _distance(rule.depth, name)
    if caller_sp.base == "sp" and depth not in (None, caller_sp.offset):
        raise UnwindError(f"{name} has the depth {depth}, but the caller's sp at {caller_sp}")
    elsewhere = Saved({each: place for each, place in saved.items() if place != each})
    return Rule(caller_sp, elsewhere, rule.key, None if caller_sp.base == "sp" else depth)


def home_of(arch: Architecture, register: object, name: str) -> str:
    if (home := arch.homes.get(arch.register(register), "")) not in arch.dwarf_columns:
        raise UnwindError(f"{name} names {register!r}, which {arch.name} cannot save")
    return home


def _location(arch: Architecture, location: object, name: str) -> Location:
    if location is None:
        return None
    if isinstance(location, str):
        return home_of(arch, location, name)
    if isinstance(location, tuple | list):
        return _address(arch, location, name)
    return _distance(location, name)


def _address(arch: Architecture, address: object, name: str, nesting: int = 2) -> Address:
    if not (isinstance(address, tuple | list) and len(address) == 2 and nesting):
        raise UnwindError(f"{name} needs a register and an offset, not {address!r}")
    base, offset = address[0], _distance(address[1], name)
    if not isinstance(base, str):
        return Address(_address(arch, base, name, nesting - 1), offset)
    return Address("sp" if arch.register(base) == "sp" else home_of(arch, base, name), offset)


def _distance(value: object, name: str) -> int:
    if abs(distance := integer(value, f"an offset in {name}")) >= MAX_DISTANCE:
        raise UnwindError(f"{name} has the offset {distance}, and a frame ends at 2 GiB")
    return distance
