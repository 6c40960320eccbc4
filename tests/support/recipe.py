"""What an architecture tells the generator: one frame, as assembly text with its unwind codes."""

from dataclasses import dataclass, field
from typing import NamedTuple

# Two leaf routines lie just before every function. "@n" in a text is offset n from its start.
PROBE = -8
TAIL_TARGET = -4


class Op(NamedTuple):
    """An instruction of a prolog or an epilog. A plain return or tail branch has no code."""

    text: str
    code: bytes | None = None


class Exit(NamedTuple):
    """One way out: the last instructions of the body, then the epilog."""

    lead_in: list[str]
    epilog: list[Op]


@dataclass
class Recipe:
    prolog: list[Op] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    overwritable: list[str] = field(default_factory=list)  # saved, and not the frame pointer
    alloca: bool = False
    traits: set[str] = field(default_factory=set)


def code(value, size=1):
    """An unwind code, most significant byte first."""
    return value.to_bytes(size, "big")
