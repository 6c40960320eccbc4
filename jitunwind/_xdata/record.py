"""What a block says, whichever form it has."""

from dataclasses import dataclass
from typing import NamedTuple

from jitunwind._isa.steps import Code


@dataclass(frozen=True, slots=True)
class Epilog:
    """One epilog of a `Record`. Offsets count from the start of its block.

    Attributes:
        start: The offset of its first instruction.
        end: The offset after its last one.
        codes: Its codes in execution order, with the end code. Those after an `end_c` describe the
            parent's frame, and stand for no instruction here.
        condition: The condition of a conditional Thumb epilog, such as "ne", or else None.
    """

    start: int
    end: int
    codes: tuple[Code, ...]
    condition: str | None = None


@dataclass(frozen=True, slots=True)
class Record:
    """What a block says, from `Block.decode`.

    Codes are in execution order, and each `save_next` has the step that it stands for.

    Attributes:
        length: How many bytes of machine code it describes.
        prolog: The codes of the prolog at its own start, without an end code.
        phantom: The codes of its phantom prolog, which ran before the block was entered.
        epilogs: Its epilogs, in address order.
        handler: The RVA of its exception handler without the Thumb bit, or None.
        handler_data: All the bytes that follow that RVA.
        is_fragment: Whether it continues a function, even one whose prolog is empty.
    """

    length: int
    prolog: tuple[Code, ...]
    phantom: tuple[Code, ...]
    epilogs: tuple[Epilog, ...]
    handler: int | None = None
    handler_data: bytes = b""
    is_fragment: bool = False


class Hazard(NamedTuple):
    """A form that some unwinder misreads. If `certain`, it gives a wrong caller at some pc."""

    reason: str
    certain: bool = True
