"""Rules: where the caller is, at one instruction, in terms that belong to no file format.

stp x29, x30, [sp, #-32]!         caller's sp -> +--------+
str x19, [sp, #16]                               |        |
mov x29, sp                                      | x19    |  x19: Address("x29", 16)
mov x9, x20                                      | x30    |  x30: Address("x29", 8)
mov x20, #0                           x29, sp -> | x29    |  x29: Address("x29", 0)
                                                 +--------+  x20: InRegister("x9")
caller_sp: Address("x29", 32)
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Address(NamedTuple):
    """`offset` past a register's present value, or past the word stored at another address."""

    base: "str | Address"
    offset: int


class InRegister(NamedTuple):
    """The caller's value has been copied to another register."""

    name: str


class Undefined(NamedTuple):
    """The caller's value is gone. Said of the return address, it ends a backtrace."""


Location = Address | InRegister | Undefined
Key = Literal["A", "B"]


@dataclass(frozen=True, eq=False)
class Rule:
    """How to recover the caller. Registers that are not in `saved` still hold its values."""

    caller_sp: Address
    saved: Mapping[str, Location]  # by home name, so q8 is listed as d8
    key: Key | None = None  # which signed the return address


LEAF = Rule(Address("sp", 0), {})
