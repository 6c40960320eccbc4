"""The only module that touches keystone, with a precaution for each of its traps.

Keystone's default number base is uninitialised memory, so in some states of the process it reads
`#32` as `#0x32`. It drops some statements without an error, and exits the process on others. So it
gets one instruction at a time, with every number in hex, and the size of its output is checked.
Labels, directives, comments, expressions and displacements never reach it.
"""

import importlib
import re
import threading
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

from jitunwind._errors import UnwindError
from jitunwind._isa.steps import CONDITION_NUMBERS
from jitunwind._isa.thumb.boundaries import instruction_size, it_conditions

_INSTALL = (
    "assembling text needs keystone: run `pip install keystone-engine==0.9.2` "
    "(on ARM64 or with musl that builds it from source, which needs CMake 3)"
)
_UNKNOWN = "unknown instruction or macro; if it belongs to an extension, write it with .inst"
# Keystone has these mnemonics, but not these forms: cryptography, SVE, SME, half precision, v8.1.
_ARM64_EXTENSION = re.compile(
    r"aes|sha\d|pmull2? v\d+\.1q|.*\b(?:za?\d*[hv]?\.[bhsdq]|p\d+[./])"
    r"|f(?!cvt[ln]?2? )\w+ .*\b(?:h\d+\b|v\d+\.[48]?h)"
    r"|(?:ld|st)(?:add|clr|eor|set|[su]max|[su]min)|swp|cas|ldlar|stllr|sqrdml[as]h"
)
_ADDED = re.compile(r"udf|addvl|bti|[su]xta|pkh")  # by `arm64` and `thumb`
_SAFE_TEXT = re.compile(r"[a-z][a-z0-9_.]*(?: [a-z0-9_.,:#!^+\-\[\]{} ]*)?")
_DECIMAL = re.compile(r"(?<![\w.])(?<![0-9a-f]p[+-])(?!0x)\d")
_CONDITION_NAMES = {number: name for name, number in CONDITION_NUMBERS.items()}
_engines = threading.local()  # an engine that two threads share crashes


class BeyondAssemblerError(UnwindError):
    """The statement may be right, but it takes a full assembler."""


class ItSlot(NamedTuple):
    """The place of a Thumb instruction within an IT block."""

    condition: str
    is_last: bool


def it_slots(code: bytes) -> tuple[ItSlot, ...]:
    """The slots that this instruction opens, if it is a Thumb IT."""
    names = [_CONDITION_NAMES.get(n, "al") for n in it_conditions(code)] if len(code) == 2 else []
    return tuple(ItSlot(name, place == len(names)) for place, name in enumerate(names, 1))


def load() -> ModuleType:
    try:
        return importlib.import_module("keystone")
    except ImportError as error:
        raise UnwindError(_INSTALL) from error


def number(value: float) -> str:
    """A number as keystone must see it: its default base is uninitialised memory."""
    return hex(value) if isinstance(value, int) else value.hex()


@lru_cache(maxsize=1 << 16)
def assemble(arch: str, text: str, slot: ItSlot | None = None) -> bytes:
    if not _SAFE_TEXT.fullmatch(text) or _DECIMAL.search(text):
        raise UnwindError("this is not an instruction")
    if slot is None:
        code = _run(arch, text)
    elif slot.is_last:
        code = _run(arch, f"it {slot.condition}; {text}")[2:]
    else:
        code = _run(arch, f"itt {slot.condition}; {text}; nop{slot.condition}")[2:-2]
    # Many mistakes give no error, only too few bytes.
    is_narrow = arch == "arm" and len(code) > 1 and instruction_size(code) == 2
    if len(code) != (2 if is_narrow else 4):
        hint = f", and that its condition is {slot.condition}" if slot else ""
        if arch == "arm" and not slot:
            hint = ", and that a condition has its IT"
        raise UnwindError(f"not a valid instruction: check its commas and registers{hint}")
    return code


def refuse_if_lacking(arch: str, mnemonic: str, operands: str) -> None:
    """Once a statement has failed, this keeps its operands from getting the blame."""
    if arch == "arm64" and _ARM64_EXTENSION.match(f"{mnemonic} {operands}".lower()):
        cause = "keystone lacks the extension that this belongs to; write it with .inst"
        raise BeyondAssemblerError(cause)
    if not _ADDED.match(mnemonic):
        try:
            assemble(arch, mnemonic)
        except BeyondAssemblerError:
            raise
        except UnwindError:
            pass  # it knows the name, and misses the operands


def _run(arch: str, text: str) -> bytes:
    keystone = load()
    if arch == "arm64":
        modes = [(keystone.KS_ARCH_ARM64, keystone.KS_MODE_LITTLE_ENDIAN)]
    else:  # sdiv and vfma need ARMv8 mode, which lacks some instructions of ARMv7
        thumb = keystone.KS_MODE_THUMB
        modes = [(keystone.KS_ARCH_ARM, mode) for mode in (thumb, thumb | keystone.KS_MODE_V8)]
    # A register list that is out of order gets a warning, which can crash an engine that is reused.
    engines = {} if "{" in text else vars(_engines)
    for mode in modes:
        if str(mode) not in engines:
            engines[str(mode)] = keystone.Ks(*mode)
        try:
            code, _ = engines[str(mode)].asm(text, as_bytes=True)
        except keystone.KsError as error:
            if error.errno == keystone.KS_ERR_ASM_MNEMONICFAIL:
                break
            if error.errno != keystone.KS_ERR_ASM_MISSINGFEATURE:
                raise UnwindError("an operand is invalid or out of range") from None
        else:
            return code or b""
    raise BeyondAssemblerError(_UNKNOWN)
