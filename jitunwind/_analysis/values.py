"""What a register or a stack slot can be known to hold."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, get_args

from jitunwind._rules import Key

# The first two are tuples, which hash much faster. Their fields differ in type, so they never
# compare equal to each other.


class Caller(NamedTuple):
    """What a register held when the function was entered."""

    register: str


class Stack(NamedTuple):
    """The caller's sp plus `offset`."""

    offset: int


class Vague(Enum):
    """Too little knowledge for a proof, and so far too little for a refutation."""

    VARYING = "a stack address that depends on the function's input, as after alloca"
    SOMEWHERE = "a stack address whose distance from the caller's sp was lost track of"
    UNSURE = "possibly one of the caller's values"

    __hash__ = object.__hash__  # Enum's own is written in Python


@dataclass(frozen=True, slots=True)
class Signed:
    """The return address with a signature. The modifier is None if it is not known."""

    key: Key
    modifier: "Stack | Number | None"


@dataclass(frozen=True, slots=True)
class Resume:
    """Where a subroutine inside the function returns to: one of these addresses."""

    addresses: frozenset[int]


@dataclass(frozen=True, slots=True)
class Number:
    """A constant, as a signed word."""

    value: int


@dataclass(frozen=True, slots=True)
class Counter:
    """A number that is made of constants, but not of the same ones on each path."""


@dataclass(frozen=True, slots=True)
class Probed:
    """A constant that was passed to what may have been `__chkstk`."""

    value: int


@dataclass(frozen=True, slots=True)
class Pointer:
    """An address in the program."""

    address: int


@dataclass(frozen=True, slots=True)
class Index:
    """An unsigned number below `limit`. Unless a compare `checked` it, that may be far too high."""

    limit: int
    checked: bool


@dataclass(frozen=True, slots=True)
class Compared:
    """The flags, after a register was compared with a constant or with another register."""

    register: str
    other: int | str


@dataclass(frozen=True, slots=True)
class Case:
    """`origin` + `scale` * some element of a table: on its way to becoming a jump's target."""

    table: int
    width: int
    signed: bool
    index: Index | None
    scale: int = 1
    origin: int | None = None


@dataclass(frozen=True, slots=True)
class Spilled:
    """Memory that is not tracked, once a value that matters has gone there and may come back."""


# Constants matter only where they size a frame or steer a jump, so they are tracked on demand.
Constant = Number | Counter | Probed | Pointer | Index | Compared | Case | Spilled
Value = Caller | Stack | Vague | Signed | Resume | Constant
CONSTANT_TYPES = frozenset(get_args(Constant))


def is_on_stack(value: Value | None) -> bool:
    return type(value) is Stack or value is Vague.VARYING or value is Vague.SOMEWHERE
