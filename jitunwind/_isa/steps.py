"""What a prolog instruction does to a frame, and its unwind code.

A prolog builds a frame downwards from the caller's sp, one `Step` at a time:

    stp x29, x30, [sp, #-32]!     Step("save", ("x29", "x30"), size=32)
    str x19, [sp, #16]            Step("save", ("x19",), offset=16)
    mov x29, sp                   Step("frame", ("x29",))
    sub sp, sp, #64               Step("save", size=64)

    caller's sp -> +--------+
                   |        |
                   | x19    |
                   | x30    |
            x29 -> | x29    |
                   | locals |
             sp -> +--------+

An epilog instruction has the step of the prolog instruction that it undoes.
"""

from typing import Literal, NamedTuple

Kind = Literal["save", "frame", "sign", "nop", "next", "end", "end_c", "custom", "reserved"]

# Thumb condition names, by their number.
CONDITIONS = (
    *("eq", "ne", "cs", "cc", "mi", "pl", "vs", "vc"),
    *("hi", "ls", "ge", "lt", "gt", "le", "al"),
)
ALWAYS = CONDITIONS.index("al")
CONDITION_NUMBERS = {name: n for n, name in enumerate(CONDITIONS)} | {"hs": 2, "lo": 3}

# Stands in for an eighth of the SVE vector length. No byte count comes near it, so two positions
# are equal only if they are equal at every vector length.
VL_EIGHTH = 1 << 40

# By the first letter of a register's name. SVE widths are in eighths of the vector length.
_WIDTHS = {"x": 8, "d": 8, "q": 16, "z": 8, "p": 1, "r": 4, "l": 4}


def width(register: str) -> int:
    """The room that a register takes when it is saved."""
    return 4 if register == "pc" else _WIDTHS[register[0]]


class Step(NamedTuple):
    """What one prolog instruction does to the frame.

    An epilog instruction has the step of the prolog instruction that it undoes. The kinds are:

    - "save" lowers sp by `size`, then stores `registers`, if any, upwards from sp + `offset`.
    - "frame" sets its one register to sp + `offset`.
    - "sign" signs the return address.
    - "nop" leaves the frame alone.
    - "end" ends the codes, and "end_c" comes in front of those of a phantom prolog.
    - "custom" is one of ARM64's custom codes, and "reserved" a code with no agreed meaning.
    - "next" is a `save_next` whose registers are not known yet. No `Record` has one.

    Attributes:
        kind: One of the above.
        registers: Their names, such as "x19", from the lowest address up.
        offset: A distance up from sp, once it is lowered.
        size: How far sp is lowered.
        scalable: Whether `offset` and `size` count eighths of the SVE vector length, not bytes.
    """

    kind: Kind
    registers: tuple[str, ...] = ()
    offset: int = 0
    size: int = 0
    scalable: bool = False


# A prolog or an epilog as the step and the size of each instruction.
SizedSteps = list[tuple[Step, int]]


def slots(step: Step) -> dict[str, int]:
    """Where a `save` step puts each of its registers, counted from sp."""
    return {name: step.offset + index * width(name) for index, name in enumerate(step.registers)}


class Code(NamedTuple):
    """One decoded unwind code. `str` gives its name and operands.

    Attributes:
        raw: Its bytes.
        name: Its name, such as "save_regp_x".
        opsize: The size in bytes of the instruction that it stands for, or 0 if there is none.
        step: What that instruction does.
    """

    raw: bytes
    name: str
    opsize: int
    step: Step

    def __str__(self) -> str:
        step = self.step
        amount = step.size or step.offset
        operands = ["/".join(step.registers)] if step.registers else []
        if amount or step.kind == "save":
            operands.append(f"{amount}*vl/8" if step.scalable else str(amount))
        return f"{self.name} {', '.join(operands)}".rstrip()
