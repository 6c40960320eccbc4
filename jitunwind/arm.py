"""The Thumb-2 unwind codes, under the names of the assembler directives that write them.

Each function returns the bytes of one code for `UnwindInfo.add_code`, or raises an `UnwindError`
that says which operands the code can take. A code describes an instruction of a prolog, and the one
that undoes it in an epilog. It also says how long that instruction is: `wide` means 32 bits rather
than 16. A register is a name such as "r4", "lr" or "d8", or its number. Sizes are bytes.

The codes 0xEE and 0xF0 to 0xF4 are read but never written, because unwinders disagree on them.
"""

from collections import abc as _abc
from numbers import Integral as _Integral

from jitunwind._errors import UnwindError as _UnwindError
from jitunwind._isa import THUMB as _THUMB
from jitunwind._isa.steps import Step as _Step
from jitunwind._isa.thumb import registers as _table
from jitunwind._xdata import constructors as _codes


def _name(register: str | int, bank: str) -> str:
    name = _THUMB.register(f"{bank}{register}" if isinstance(register, _Integral) else register)
    if name not in {*_THUMB.homes, "pc"} or name.startswith("d") != (bank == "d"):
        raise _UnwindError(f"{register!r} is not a register that this unwind code can name")
    return name


@_codes.constructor
def alloc(size: int, *, wide: bool = False) -> bytes:
    """Describes `sub sp, #size`, or any narrow or `wide` instruction that lowers sp that much.

    `size` is a multiple of 4 below 64 MiB.
    """
    return _codes.construct(_THUMB, ("alloc_w" if wide else "alloc",), _Step("save", size=size))


def save_regs(registers: _abc.Iterable[str | int], *, wide: bool = False) -> bytes:
    """Describes `push {registers}`, of r0-r7 and lr, or of r0-r12 and lr if it is `wide`.

    For a `pop`, pc counts as lr.
    """
    if isinstance(registers, str) or not isinstance(registers, _abc.Iterable):
        raise _UnwindError(f"save_regs takes a list such as ['r4', 'lr'], not {registers!r}")
    names = {_name(register, "r").replace("pc", "lr") for register in registers}
    if not names:
        raise _UnwindError("save_regs needs at least one register")
    if not wide and not names <= {*_table.span("r", 0, 7), "lr"}:
        raise _UnwindError("only a wide push can save r8 to r12: pass wide=True")
    step = _Step("save", tuple(sorted(names, key=_table.CORE_REGISTERS.index)), size=4 * len(names))
    return _codes.construct(_THUMB, ("save_regs_w" if wide else "save_regs",), step)


@_codes.constructor
def save_fregs(first: str | int, last: str | int) -> bytes:
    """Describes `vpush {first-last}`, within d0-d15 or within d16-d31."""
    names = _table.span("d", int(_name(first, "d")[1:]), int(_name(last, "d")[1:]))
    if not names:
        raise _UnwindError(f"save_fregs takes the lower register first, not {first!r}")
    return _codes.construct(_THUMB, ("save_fregs",), _Step("save", names, size=8 * len(names)))


@_codes.constructor
def save_sp(register: str | int) -> bytes:
    """Describes the narrow `mov register, sp`, for r0-r12 or lr."""
    return _codes.construct(_THUMB, ("save_sp",), _Step("frame", (_name(register, "r"),)))


@_codes.constructor
def save_lr(size: int) -> bytes:
    """Describes `str lr, [sp, #-size]!`, or `ldr pc, [sp], #size` in an epilog.

    `size` is a multiple of 4 up to 60.
    """
    return _codes.construct(_THUMB, ("save_lr",), _Step("save", ("lr",), size=size))


@_codes.constructor
def nop(*, wide: bool = False) -> bytes:
    """Describes any narrow or `wide` instruction that leaves the frame alone."""
    return _codes.named(_THUMB, "nop_w" if wide else "nop")


@_codes.constructor
def end(*, opsize: int = 0) -> bytes:
    """Ends an epilog with a branch of `opsize` bytes: 2, 4, or 0 if it has already returned.

    It is implied if left out.
    """
    if opsize not in (0, 2, 4):
        raise _UnwindError(f"an end code stands for 0, 2 or 4 bytes, not {opsize!r}")
    return _codes.named(_THUMB, {0: "end", 2: "end_nop", 4: "end_nop_w"}[opsize])
