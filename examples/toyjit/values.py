"""What compiled code and the runtime agree on: tagged words, registers and the data area."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from .reader import Symbol

TAG_BITS = 3
TAG_MASK = 7
INTEGERS = range(-(1 << 60), 1 << 60)


class Tag(IntEnum):
    INTEGER = 0  # so that words can be added and compared as they are
    FLOAT = 1  # the address of a double on the heap
    VECTOR = 2  # the address of a length, the frame that owns it, and the items
    PAIR = 3  # the address of a car and a cdr on the heap
    OBJECT = 6  # an index into `Objects`
    SPECIAL = 7


FALSE, TRUE, UNSPECIFIED, EMPTY, UNDEFINED = (n << TAG_BITS | Tag.SPECIAL for n in range(5))
SPECIALS = {False: FALSE, True: TRUE, None: UNSPECIFIED, (): EMPTY}
POISON = 0xFFFF_DEAD_DEAD_DEAF  # no value has this word, and as a double it is a NaN
SIZES = {Tag.FLOAT: 8, Tag.PAIR: 16}  # of all that is on the heap

# Arguments go in x0-x7, and the rest in the data area, which the callee empties at once. With
# none on the stack, any function can tail-call any other.
ARGUMENT_REGISTERS = 8
MAX_ARGUMENTS = 4096
MAX_GLOBALS = 65536

# x28 always points to the data area. These are its offsets.
STACK_LIMIT = 0
HEAP_NEXT = 8
HEAP_END = 16
ARGUMENTS = 24
GLOBALS = ARGUMENTS + 8 * MAX_ARGUMENTS
DATA_SIZE = GLOBALS + 8 * MAX_GLOBALS


@dataclass(frozen=True)
class ErrorObject:
    message: str
    irritants: tuple[str, ...] = ()  # as text, since a vector among them would not last


class Request(NamedTuple):
    """What a call to the runtime asks for. The code passes its word in x8."""

    name: str
    argument_count: int


Object = str | Symbol | ErrorObject | Request


class Objects:
    """The values that stay in Python. Compiled code only passes their words around."""

    def __init__(self) -> None:
        self.globals: set[int] = set()  # the offsets in the data area of those that are ever set
        self._objects: list[Object] = []
        self._words: dict[Object, int] = {}

    def word(self, value: Object) -> int:
        if value not in self._words:
            self._words[value] = len(self._objects) << TAG_BITS | Tag.OBJECT
            self._objects.append(value)
        return self._words[value]

    def __getitem__(self, word: int) -> Object:
        return self._objects[word >> TAG_BITS]
