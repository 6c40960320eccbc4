"""From llvm-mc's `.seh_*` directives to the unwind codes that they stand for, and back."""

import re
from collections.abc import Callable
from functools import partial

from jitunwind import arm, arm64
from jitunwind._asm.streamer import Streamer
from jitunwind._asm.syntax import expect, quote, split
from jitunwind._errors import UnwindError
from jitunwind._isa import THUMB
from jitunwind._isa.steps import Code
from jitunwind._isa.thumb.registers import CORE_REGISTERS


def _register_numbers(bank: str, text: str) -> list[int]:
    """The numbers in a list such as {r4-r7, lr}."""
    if not (text.startswith("{") and text.endswith("}")):
        raise UnwindError(f"expected a register list in braces, found {quote(text)}")
    numbers: set[int] = set()
    for item in text[1:-1].split(","):
        first, dash, last = item.partition("-")
        low, high = _span(bank, first)[0], _span(bank, last if dash else first)[-1]
        if low > high:
            raise UnwindError(f"the range {quote(item)} runs backwards")
        numbers.update(range(low, high + 1))
    return sorted(numbers)


def _span(bank: str, text: str) -> range:
    """A q register is two d registers."""
    if bank == "d" and text.strip().startswith("q"):
        number = _register_number("q", text)
        return range(2 * number, 2 * number + 2)
    number = _register_number(bank, text)
    return range(number, number + 1)


def _register_number(bank: str, text: str) -> int:
    name = THUMB.register(text.strip())
    if bank == "r" and name in CORE_REGISTERS:
        return CORE_REGISTERS.index(name)
    if not (match := re.fullmatch(rf"{bank}([0-9][0-9]?)", name)):
        raise UnwindError(f"expected a register such as {bank}8, found {quote(text)}")
    return int(match[1])


def _save_regs(text: str, *, wide: bool) -> bytes:
    return arm.save_regs(_register_numbers("r", text), wide=wide)


def _save_fregs(text: str) -> bytes:
    numbers = _register_numbers("d", text)
    if len(numbers) != numbers[-1] - numbers[0] + 1:
        raise UnwindError("the registers must be consecutive")
    return arm.save_fregs(f"d{numbers[0]}", f"d{numbers[-1]}")


def _save_sp(text: str) -> bytes:
    return arm.save_sp(_register_number("r", text))


def _custom(*numbers: int) -> bytes:
    if not 1 <= len(numbers) <= 4 or not all(0 <= number <= 0xFF for number in numbers):
        raise UnwindError("expected one to four bytes")
    return bytes(numbers)


# Each has its operands and its constructor. An operand is r for a register, l for a list of them,
# n for a number, or * for any count of numbers.
_DIRECTIVES: dict[str, dict[str, tuple[str, Callable[..., bytes]]]] = {
    "arm64": {
        ".seh_stackalloc": ("n", arm64.alloc),
        ".seh_allocz": ("n", arm64.alloc_z),
        ".seh_save_r19r20_x": ("n", arm64.save_r19r20_x),
        ".seh_save_fplr": ("n", arm64.save_fplr),
        ".seh_save_fplr_x": ("n", arm64.save_fplr_x),
        ".seh_save_reg": ("rn", arm64.save_reg),
        ".seh_save_reg_x": ("rn", arm64.save_reg_x),
        ".seh_save_regp": ("rn", arm64.save_regp),
        ".seh_save_regp_x": ("rn", arm64.save_regp_x),
        ".seh_save_lrpair": ("rn", arm64.save_lrpair),
        ".seh_save_freg": ("rn", arm64.save_freg),
        ".seh_save_freg_x": ("rn", arm64.save_freg_x),
        ".seh_save_fregp": ("rn", arm64.save_fregp),
        ".seh_save_fregp_x": ("rn", arm64.save_fregp_x),
        ".seh_save_any_reg": ("rn", arm64.save_any_reg),
        ".seh_save_any_reg_p": ("rn", partial(arm64.save_any_reg, pair=True)),
        ".seh_save_any_reg_x": ("rn", partial(arm64.save_any_reg, pre_indexed=True)),
        ".seh_save_any_reg_px": ("rn", partial(arm64.save_any_reg, pair=True, pre_indexed=True)),
        ".seh_save_zreg": ("rn", arm64.save_zreg),
        ".seh_save_preg": ("rn", arm64.save_preg),
        ".seh_save_next": ("", arm64.save_next),
        ".seh_set_fp": ("", arm64.set_fp),
        ".seh_add_fp": ("n", arm64.add_fp),
        ".seh_nop": ("", arm64.nop),
        ".seh_pac_sign_lr": ("", arm64.pac_sign_lr),
        ".seh_trap_frame": ("", arm64.trap_frame),
        ".seh_pushframe": ("", arm64.machine_frame),
        ".seh_context": ("", arm64.context),
        ".seh_ec_context": ("", arm64.ec_context),
        ".seh_clear_unwound_to_call": ("", arm64.clear_unwound_to_call),
    },
    "arm": {
        ".seh_stackalloc": ("n", arm.alloc),
        ".seh_stackalloc_w": ("n", partial(arm.alloc, wide=True)),
        ".seh_save_regs": ("l", partial(_save_regs, wide=False)),
        ".seh_save_regs_w": ("l", partial(_save_regs, wide=True)),
        ".seh_save_fregs": ("l", _save_fregs),
        ".seh_save_sp": ("r", _save_sp),
        ".seh_save_lr": ("n", arm.save_lr),
        ".seh_nop": ("", arm.nop),
        ".seh_nop_w": ("", partial(arm.nop, wide=True)),
        ".seh_custom": ("*", _custom),
    },
}


def unwind_code(out: Streamer, name: str, operands: str) -> bytes:
    if name not in _DIRECTIVES[out.arch]:
        raise UnwindError(f"unknown or unsupported directive for {out.arch}")
    kinds, constructor = _DIRECTIVES[out.arch][name]
    if kinds == "*":
        return constructor(*map(out.constant, split(operands)))
    arguments = zip(kinds, expect(operands, len(kinds)), strict=True)
    return constructor(
        *(out.constant(text) if kind == "n" else text.lower() for kind, text in arguments)
    )


# The codes whose directive is not `.seh_` and their own name.
_RENAMED = {
    **dict.fromkeys(("alloc", "alloc_s", "alloc_m", "alloc_l"), "stackalloc"),
    "alloc_w": "stackalloc_w",
    "alloc_z": "allocz",
    "machine_frame": "pushframe",
    "end_nop": "nop",
    "end_nop_w": "nop_w",
}


def directive_for(arch: str, code: Code) -> str:
    step = code.step
    name = f".seh_{_RENAMED.get(code.name, code.name)}"
    if code.name.startswith("save_any"):
        suffix = "p" * (len(step.registers) == 2) + "x" * code.name.endswith("_x")
        name = f".seh_save_any_reg_{suffix}".rstrip("_")
    if name not in _DIRECTIVES[arch]:
        raise UnwindError(f"llvm-mc has no directive for {code}")
    number = step.size or step.offset
    if code.name in ("alloc_z", "save_zreg"):
        number //= 8  # a step counts in eighths of a vector
    operands = {
        "n": str(number),
        "r": "".join(step.registers[:1]),
        "l": f"{{{', '.join(step.registers)}}}",
    }
    kinds, _ = _DIRECTIVES[arch][name]
    return f"{name} {', '.join(operands[kind] for kind in kinds)}".strip()
