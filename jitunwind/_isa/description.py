"""What the rest of the package may know about an architecture."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jitunwind._isa.fields import LENGTH, PACKED_LENGTH, Field
from jitunwind._isa.instruction import Instruction
from jitunwind._isa.opcodes import Row

Reader = Callable[[int, int], bytes]  # the code between two offsets


class BodyReader(NamedTuple):
    """Reads a body from its bits, where all instructions are words of four bytes."""

    plain_return: bytes
    # From the registers that a frame saves to what marks each word that may concern it.
    screen_for: Callable[[frozenset[str]], Callable[[bytes], bytes]]
    # Like one of `Architecture.bits`, for the slot at an offset from sp or the frame pointer.
    slot_bit: Callable[[str, int], int]
    # From the code, the numbers of some words, and the bits that must not be touched, to: where the
    # branches lead, the words that may touch those bits, and whether the rest store through sp.
    sift: Callable[[bytes, Iterable[int], int], tuple[list[int], list[int], bool]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Architecture:
    """One instruction set with its calling convention and its unwind codes."""

    name: str
    word: int  # the size of an address
    unit: int  # the size of the shortest instruction; tables count in these
    thumb_bit: int  # what an address of code has added
    pc_ahead: int  # how far past itself an instruction reads the pc
    sp_alignment: int  # at any call

    # Maps every register that a code may name to the one that it shares its low bits with.
    homes: Mapping[str, str]
    aliases: Mapping[str, str]
    bits: Mapping[str, int]  # one for sp and for each home, to make sets of them
    dwarf_columns: Mapping[str, int]
    preserved: frozenset[str]  # what a caller gets back, the return address included
    link: str
    result: str
    signs: bool  # it can sign a return address
    chain: str  # points at its own saved value, which links the frames
    frame_pointers: frozenset[str]
    probe: tuple[str, int]  # the register that __chkstk takes, and what it multiplies it by

    # Both of these take the four bytes at an instruction, or fewer where the code ends.
    lift: Callable[[bytes], Instruction]
    # The bits of the registers that it may write, copy, store or address through. With all bits
    # set it cannot be skipped; otherwise it is four bytes long, and execution steps on from it.
    touches: Callable[[bytes], int]
    # The conditions that are left of an IT block at an offset, or None inside an instruction.
    # It is given an earlier offset that lies outside both.
    pending_conditions: Callable[[Reader, int, int], tuple[int, ...] | None]
    body: BodyReader | None = None  # without one, each function is analysed

    rows: tuple[Row, ...]
    end: bytes
    phantom_bit: Field
    epilog_count: Field
    code_words: Field
    scope_reserved: Field
    scope_condition: Field
    scope_index: Field

    def __post_init__(self) -> None:
        _EXISTING.setdefault(self.name, self)  # later ones only have other conventions

    def __reduce__(self) -> tuple[object, tuple[str]]:
        """Architectures are compared by identity, so a copy or a pickle finds the same one."""
        return _named, (self.name,)

    @cached_property
    def max_length(self) -> int:
        return LENGTH.limit * self.unit

    @cached_property
    def max_packed_length(self) -> int:
        return PACKED_LENGTH.limit * self.unit

    @cached_property
    def has_narrow_instructions(self) -> bool:
        return self.unit < 4

    @cached_property
    def tracked(self) -> tuple[str, ...]:
        """The preserved registers in order, and the chain's, from which a caller may count."""
        return tuple(name for name in self.bits if name in self.preserved or name == self.chain)

    def register(self, name: object) -> str:
        """The name that the package uses for a register, whichever of its names this is."""
        text = str(name).lower()
        return self.aliases.get(text, text)

    def instruction_at(self, code: bytes, offset: int = 0) -> Instruction:
        return self.lift(code[offset : offset + 4])

    def each_instruction(self, code: bytes) -> Iterator[bytes]:
        """The bytes of one instruction after the other. The last may be cut off."""
        at = 0
        while at < len(code):
            yield code[at : (at := at + self.instruction_at(code, at).size)]


_EXISTING: dict[str, Architecture] = {}


def _named(name: str) -> Architecture:
    return _EXISTING[name]
