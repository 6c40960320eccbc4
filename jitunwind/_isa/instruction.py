"""What an instruction does, as far as a frame is concerned, on any architecture.

Registers go by the names that unwind codes use, so w8 is x8 and s8 is d8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Flow = Literal[
    "next",
    "call",
    "branch",  # to its target if a condition holds, or else on
    "jump",
    "return",
    "computed",  # through a register or a table: a tail call or a switch
    "trap",
    "breakpoint",  # a trap after which a debugger may go on
    "opaque",  # what it writes is not fully known
    "invalid",
]
EVERYTHING = -1  # as a set of registers
PAGE_MASK = -0x1000


class Scaled(NamedTuple):
    """The low `bits` of a register, extended and then multiplied by `scale`."""

    register: str
    scale: int = 1
    bits: int = 64
    signed: bool = True


class Move(NamedTuple):
    """`target` = (`source` & `keep`) + `addend` + `constant`."""

    target: str
    source: str | None = None
    constant: int = 0
    addend: Scaled | None = None
    keep: int = -1
    scalable: bool = False  # the constant is in eighths of the vector length


class Access(NamedTuple):
    """A load or a store of `size` bytes at `base` + `offset` + `indexed`.

    Its `registers` share these bytes equally and in order; the zero register has an empty name.
    An access that does not simply copy registers, such as an atomic one, lists none.
    """

    load: bool
    registers: tuple[str, ...]
    size: int
    base: str
    offset: int = 0
    indexed: Scaled | None = None
    write_back: int | Scaled = 0  # what is added to the base
    scalable: bool = False  # size and offset are in eighths of the vector length
    signed: bool = False  # the load extends the sign


class Fill(NamedTuple):
    """A store somewhere near `base`, whose extent the instruction does not show."""

    base: str


class TableBranch(NamedTuple):
    """Goes forwards by twice the element of `width` bytes that `selector` picks at `base`."""

    base: str
    selector: str
    width: int


class Compare(NamedTuple):
    """Sets the flags by a register and a constant, as a switch does, or as a probe loop by two."""

    register: str
    other: int | str


class Sign(NamedTuple):
    """Changes the signature of the return address. A `modifier` of None is zero."""

    action: Literal["sign", "authenticate", "strip"]
    key: Literal["A", "B"] = "A"
    modifier: str | None = "sp"


Effect = Move | Access | Fill | TableBranch | Compare | Sign


@dataclass(eq=False, slots=True)
class Instruction:
    """A lifted instruction. It is shared by all places that have its bytes, and never changed."""

    disassembly: str | tuple[Callable[[bytes], str], bytes]  # deferred, since few are shown
    size: int
    flow: Flow = "next"
    writes: frozenset[str] = frozenset()  # every register it changes, under its home name
    effect: Effect | None = None  # how it changes some of them, or memory
    # The sources of whatever the effect does not tell, but for a sum that it only adds to.
    reads: frozenset[str] = frozenset()
    distance: int | None = None  # to the target of a direct branch or call
    condition: int | None = None  # of a branch on the flags
    through: str | None = None  # the register that holds its destination
    governs: tuple[int, ...] = ()  # the conditions of an IT block
    sets_flags: bool = False  # even inside an IT block

    @property
    def text(self) -> str:
        if not isinstance(self.disassembly, str):
            read, raw = self.disassembly
            self.disassembly = read(raw)
        return self.disassembly

    @property
    def leaves(self) -> bool:
        """Whether it can end an epilog."""
        return self.flow in ("return", "computed", "jump")

    @property
    def is_nop(self) -> bool:
        return self.flow == "next" and not self.effect and self.text.startswith("nop")
