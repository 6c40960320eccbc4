"""The ARM64 unwind codes, under the names that Microsoft's specification gives them.

Each function returns the bytes of one code for `UnwindInfo.add_code`, or raises an `UnwindError`
that says which operands the code can take. A code describes an instruction of a prolog, and the one
that undoes it in an epilog. A code ending in `_x` is pre-indexed: it lowers sp by `size` and stores
there.

A register is a name such as "x19", "lr" or "d8", or its number. Offsets and sizes are bytes and
never negative. Unless a code says otherwise, they are multiples of 8.

The five custom codes, from `trap_frame` on, stand for no instruction. Unwinders miscount if they
have to skip one, so it must come before the first instruction of a prolog, or after the last code
of an epilog. `end_c` has no function here: it is written for you, in front of a phantom prolog.
"""

import re as _re
from numbers import Integral as _Integral

from jitunwind._errors import UnwindError as _UnwindError
from jitunwind._isa import ARM64 as _ARM64
from jitunwind._isa.steps import Step as _Step
from jitunwind._xdata import constructors as _codes


def _registers(register: str | int, bank: str, count: int = 1) -> tuple[str, ...]:
    name = f"{bank}{register}" if isinstance(register, _Integral) else register
    match = _re.fullmatch(r"([xdqzp])([0-9]{1,2})", _ARM64.register(name))
    if match is None:
        raise _UnwindError(f"{register!r} is not a register that an unwind code can name")
    return tuple(f"{match[1]}{int(match[2]) + index}" for index in range(count))


def _save(name: str, registers: tuple[str, ...], amount: int) -> bytes:
    offset, size = (0, amount) if name.endswith("_x") or not registers else (amount, 0)
    return _codes.construct(_ARM64, (name,), _Step("save", registers, offset, size))


def _eighths(vectors: int) -> int:
    return 8 * int(vectors) if isinstance(vectors, _Integral) else vectors


@_codes.constructor
def alloc(size: int) -> bytes:
    """Describes `sub sp, sp, #size`, as the shortest of `alloc_s`, `alloc_m` and `alloc_l`."""
    return _codes.construct(
        _ARM64, ("alloc", "alloc_s", "alloc_m", "alloc_l"), _Step("save", size=size)
    )


@_codes.constructor
def alloc_s(size: int) -> bytes:
    """Describes `sub sp, sp, #size`, for a multiple of 16 below 512."""
    return _save("alloc_s", (), size)


@_codes.constructor
def alloc_m(size: int) -> bytes:
    """Describes `sub sp, sp, #size`, for a multiple of 16 below 32 KiB."""
    return _save("alloc_m", (), size)


@_codes.constructor
def alloc_l(size: int) -> bytes:
    """Describes `sub sp, sp, #size`, for a multiple of 16 below 256 MiB."""
    return _save("alloc_l", (), size)


@_codes.constructor
def alloc_z(vectors: int) -> bytes:
    """Describes SVE's `addvl sp, sp, #-vectors`, for 0 to 255 vectors."""
    return _codes.construct(
        _ARM64, ("alloc_z",), _Step("save", size=_eighths(vectors), scalable=True)
    )


@_codes.constructor
def save_r19r20_x(size: int) -> bytes:
    """Describes `stp x19, x20, [sp, #-size]!`, for a size up to 248."""
    return _save("save_r19r20_x", ("x19", "x20"), size)


@_codes.constructor
def save_fplr(offset: int) -> bytes:
    """Describes `stp x29, x30, [sp, #offset]`, for an offset up to 504."""
    return _save("save_fplr", ("x29", "x30"), offset)


@_codes.constructor
def save_fplr_x(size: int) -> bytes:
    """Describes `stp x29, x30, [sp, #-size]!`, for a size from 8 to 512."""
    return _save("save_fplr_x", ("x29", "x30"), size)


@_codes.constructor
def save_regp(register: str | int, offset: int) -> bytes:
    """Describes `stp register, next, [sp, #offset]`, for x19-x29 and an offset up to 504."""
    return _save("save_regp", _registers(register, "x", 2), offset)


@_codes.constructor
def save_regp_x(register: str | int, size: int) -> bytes:
    """Describes `stp register, next, [sp, #-size]!`, for x19-x29 and a size from 8 to 512."""
    return _save("save_regp_x", _registers(register, "x", 2), size)


@_codes.constructor
def save_reg(register: str | int, offset: int) -> bytes:
    """Describes `str register, [sp, #offset]`, for x19-x30 and an offset up to 504."""
    return _save("save_reg", _registers(register, "x"), offset)


@_codes.constructor
def save_reg_x(register: str | int, size: int) -> bytes:
    """Describes `str register, [sp, #-size]!`, for x19-x30 and a size from 8 to 256."""
    return _save("save_reg_x", _registers(register, "x"), size)


@_codes.constructor
def save_lrpair(register: str | int, offset: int) -> bytes:
    """Describes `stp register, x30, [sp, #offset]`, for odd x19-x29 and an offset up to 504."""
    return _save("save_lrpair", (*_registers(register, "x"), "x30"), offset)


@_codes.constructor
def save_fregp(register: str | int, offset: int) -> bytes:
    """Describes `stp register, next, [sp, #offset]`, for d8-d15 and an offset up to 504."""
    return _save("save_fregp", _registers(register, "d", 2), offset)


@_codes.constructor
def save_fregp_x(register: str | int, size: int) -> bytes:
    """Describes `stp register, next, [sp, #-size]!`, for d8-d15 and a size from 8 to 512."""
    return _save("save_fregp_x", _registers(register, "d", 2), size)


@_codes.constructor
def save_freg(register: str | int, offset: int) -> bytes:
    """Describes `str register, [sp, #offset]`, for d8-d15 and an offset up to 504."""
    return _save("save_freg", _registers(register, "d"), offset)


@_codes.constructor
def save_freg_x(register: str | int, size: int) -> bytes:
    """Describes `str register, [sp, #-size]!`, for d8-d15 and a size from 8 to 256."""
    return _save("save_freg_x", _registers(register, "d"), size)


@_codes.constructor
def save_any_reg(
    register: str | int, offset: int, *, pair: bool = False, pre_indexed: bool = False
) -> bytes:
    """Describes a store of any x, d or q register. Unwinding it needs Windows 11.

    Args:
        register: Its name. A number means an x register.
        offset: A multiple of 8 up to 504, or for a pair or a q register, of 16 up to 1,008.
        pair: Whether the next register is stored too, by `stp`.
        pre_indexed: Whether the store is to `[sp, #-offset]!`. The offset is then a multiple of 16
            from 16 to 1,024.
    """
    registers = _registers(register, "x", 2 if pair else 1)
    return _save(f"save_any_{registers[0][0]}reg{'_x' if pre_indexed else ''}", registers, offset)


@_codes.constructor
def save_zreg(register: str | int, offset: int) -> bytes:
    """Describes SVE's `str register, [sp, #offset, mul vl]`, for z8-z23 and 0 to 255 vectors."""
    step = _Step("save", _registers(register, "z"), _eighths(offset), scalable=True)
    return _codes.construct(_ARM64, ("save_zreg",), step)


@_codes.constructor
def save_preg(register: str | int, offset: int) -> bytes:
    """Describes SVE's `str register, [sp, #offset, mul vl]`, for p4-p15 and 0 to 255 predicates."""
    step = _Step("save", _registers(register, "p"), offset, scalable=True)
    return _codes.construct(_ARM64, ("save_preg",), step)


@_codes.constructor
def save_next() -> bytes:
    """Describes a store of the pair after the one just saved, in the slots after it."""
    return _codes.named(_ARM64, "save_next")


@_codes.constructor
def set_fp() -> bytes:
    """Describes `mov x29, sp`."""
    return _codes.named(_ARM64, "set_fp")


@_codes.constructor
def add_fp(offset: int) -> bytes:
    """Describes `add x29, sp, #offset`, for an offset up to 2,040."""
    return _codes.construct(_ARM64, ("add_fp",), _Step("frame", ("x29",), offset))


@_codes.constructor
def pac_sign_lr() -> bytes:
    """Describes `pacibsp`, or `autibsp` in an epilog. No code describes `retab`.

    It serves for `paciasp` and `autiasp` too, since Windows only strips a signature. DWARF must
    name the key, so a block that signs with key A is never packed, and is marked by the bytes
    `e4 fc` after its last end code.
    """
    return _codes.named(_ARM64, "pac_sign_lr")


@_codes.constructor
def nop() -> bytes:
    """Describes any instruction that leaves the frame alone."""
    return _codes.named(_ARM64, "nop")


@_codes.constructor
def end() -> bytes:
    """Describes the return or tail branch of an epilog. It is implied if left out."""
    return _codes.named(_ARM64, "end")


@_codes.constructor
def trap_frame() -> bytes:
    """Says that a kernel trap frame lies at sp."""
    return _codes.named(_ARM64, "trap_frame")


@_codes.constructor
def machine_frame() -> bytes:
    """Says that the interrupted sp and pc lie at sp."""
    return _codes.named(_ARM64, "machine_frame")


@_codes.constructor
def context() -> bytes:
    """Says that a `CONTEXT` lies at sp."""
    return _codes.named(_ARM64, "context")


@_codes.constructor
def ec_context() -> bytes:
    """Says that an ARM64EC `CONTEXT` lies at sp."""
    return _codes.named(_ARM64, "ec_context")


@_codes.constructor
def clear_unwound_to_call() -> bytes:
    """Says that the caller's pc is an exact place, not a return address."""
    return _codes.named(_ARM64, "clear_unwound_to_call")
