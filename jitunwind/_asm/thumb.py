"""Thumb-2 instructions: IT blocks, the pc-relative ones, and the forms that keystone lacks."""

import re
import struct
from contextlib import suppress
from functools import partial

from jitunwind._asm import engine, operands
from jitunwind._asm.engine import ItSlot
from jitunwind._asm.expressions import Expression, known
from jitunwind._asm.operands import CONDITION
from jitunwind._asm.pieces import Encoding, Fixup, Piece, Reference, signed
from jitunwind._asm.streamer import Streamer
from jitunwind._asm.syntax import expect, split
from jitunwind._errors import UnwindError
from jitunwind._isa import THUMB
from jitunwind._isa.steps import ALWAYS, CONDITION_NUMBERS

NOP = bytes.fromhex("00bf")
_IT = re.compile(r"it[te]{0,3}")
_PC_RELATIVE = re.compile(
    rf"(?P<verb>b|blx?|cbn?z|adr|ldr(?:s?[bh]|d)?|pl[di]|vldr)(?P<condition>{CONDITION}|)"
    r"(?P<width>\.[nw]|\.f?32|\.f?64|)"
)
_PC = r"\b(?:pc|r15)\b"
_WRITES_PC = re.compile(rf"(?i)(?:bl?x|tb[bh])|(?:ldr|mov|add)\S* {_PC}|(?:pop|ldm).*{_PC}\s*}}")
_TRAPS = {"__brkdiv0": "udf #0xf9", "trap": "udf #0xfe"}
_SP_IMMEDIATE = re.compile(r"^((?:add|sub)\S* )(sp|r13),(?=#?-?0x)")
_EXTENSIONS = ("sxtah", "uxtah", "sxtab16", "uxtab16", "sxtab", "uxtab")
_THREE_REGISTERS = r"[a-z]\w+,[a-z]\w+,[a-z]\w+"
_EXTEND_AND_ADD = re.compile(
    rf"({'|'.join(_EXTENSIONS)})({CONDITION}|) ({_THREE_REGISTERS})(?:,ror ?#(0x(?:0|8|10|18)))?"
)
_PACK = re.compile(
    rf"pkhbt({CONDITION})? ({_THREE_REGISTERS}(?:,lsl ?#.+)?)"
    rf"|pkhtb({CONDITION})? ({_THREE_REGISTERS},asr ?#0x[^0].*)"
)
_ADD_IMMEDIATE = re.compile(rf"(add|sub)(s?)({CONDITION}|) ([\w,]+),#?(-?0x[0-9a-f]+)")
_NUMBER = re.compile(r"-?0x[0-9a-f]+")
_HALVES = {"lower16": ("movw", 0), "upper16": ("movt", 16)}


def padding(size: int) -> bytes:
    return NOP * (size // 2) + bytes(size % 2)


def instruction(out: Streamer, mnemonic: str, text: str) -> bytes | Piece:
    slot = out.slots[0] if out.slots else None
    if _IT.fullmatch(mnemonic):
        return _it(mnemonic, text.lower(), slot)
    if match := _PC_RELATIVE.fullmatch(mnemonic):
        *registers, target = split(text) or [""]
        is_indirect = match["verb"] == "blx" and operands.is_register("arm", target)
        if not is_indirect and not any(part.startswith("[") for part in (*registers, target)):
            return _pc_relative(out, match, registers, target, slot)
    template = operands.template("arm", mnemonic, text)

    if slot and not slot.is_last and _WRITES_PC.match(f"{mnemonic} {text}"):
        raise UnwindError("an instruction that branches must be the last of its IT block")

    def assemble(filled: str) -> bytes:
        return _assemble(f"{mnemonic} {filled}".strip(), slot)

    if template.modifier is None:
        is_wide = mnemonic.endswith(".w") or mnemonic.startswith(("movw", "movt", "addw", "subw"))
        return out.fill(template, assemble, 4 if is_wide else None)
    verb, shift = _HALVES.get(template.modifier, ("", 0))
    if not verb or not mnemonic.startswith(verb) or len(template.expressions) != 1:
        raise UnwindError("only `movw r, :lower16:x` and `movt r, :upper16:x` take a modifier")
    value = out.symbols.bind(template.expressions[0])
    return Fixup(value, lambda n: assemble(template.fill([n >> shift & 0xFFFF])), 4, "MOV32T")


def _it(mnemonic: str, condition: str, slot: ItSlot | None) -> bytes:
    if slot:
        raise UnwindError("the IT block before this one is not finished")
    if condition not in CONDITION_NUMBERS or (condition == "al" and "e" in mnemonic):
        raise UnwindError(f"expected a condition that {mnemonic} can take, such as eq")
    return engine.assemble("arm", f"{mnemonic} {condition}")


def _assemble(text: str, slot: ItSlot | None) -> bytes:
    numbers = [] if ".i64 " in text else _NUMBER.findall(text)
    if any(not -(1 << 31) <= int(number, 16) < 1 << 32 for number in numbers):
        raise UnwindError("a number does not fit in 32 bits")  # keystone would cut it short
    if (match := _ADD_IMMEDIATE.fullmatch(text)) and (code := _negated(match, slot)):
        return code
    # Keystone lacks these two groups. Each differs by a few bits from an instruction that it has.
    if match := _EXTEND_AND_ADD.fullmatch(text):
        verb, condition, registers, rotation = match.groups("0")
        first, second = _wide(f"lsl{condition}.w {registers}", slot)
        first |= _EXTENSIONS.index(verb) << 4
        return _halfwords(first, second | 0x80 | int(rotation, 16) << 1)
    if match := _PACK.fullmatch(text):
        first, second = _wide(f"and{match[1] or match[3] or ''}.w {match[2] or match[4]}", slot)
        return _halfwords(first | 0xC0, second)
    # Keystone has no wide form of `sub sp, #n`.
    return engine.assemble("arm", _SP_IMMEDIATE.sub(r"\1sp,sp,", _TRAPS.get(text, text)), slot)


def _negated(match: re.Match[str], slot: ItSlot | None) -> bytes | None:
    """`sub #n` for `add #-n` and the reverse, where llvm-mc prefers that."""
    verb, sets_flags, condition, registers, number = match.groups()
    first, *others = map(THUMB.register, registers.split(","))
    has_alias = others or (verb, sets_flags) == ("add", "")
    if has_alias and 0 < (size := -int(number, 16) % (1 << 32)) < 1 << 24:
        opposite = "sub" if verb == "add" else "add"
        width = ".w" if verb == "sub" and others == ["sp"] != [first] else ""
        with suppress(UnwindError):
            text = f"{opposite}{sets_flags}{condition}{width} {registers},#{size:#x}"
            code = _assemble(text, slot)
            return code if len(code) == 2 or not sets_flags else None
    return None


def _wide(text: str, slot: ItSlot | None) -> tuple[int, ...]:
    return struct.unpack("<2H", _assemble(text, slot))


def _halfwords(*halfwords: int) -> bytes:
    return struct.pack(f"<{len(halfwords)}H", *halfwords)


def _branch_origin(address: int) -> int:
    return address + 4


def _literal_origin(address: int) -> int:
    return (address + 4) & ~3


def _pc_relative(
    out: Streamer, match: re.Match[str], registers: list[str], target: str, slot: ItSlot | None
) -> bytes | Piece:
    verb, condition, width = match.groups()
    if operands.is_register("arm", target):
        raise UnwindError(f"expected a label, found the register `{target}`")
    if not all(operands.is_keyword("arm", register) for register in registers):
        raise UnwindError("expected registers before the label")
    register = ",".join(registers).lower()
    if verb == "ldr" and target.startswith("="):
        value = out.symbols.bind(target[1:])
        if move := _move(condition, register, known(value), slot):
            return move
        expression = out.literal(value, 4)
    else:
        expression = out.symbols.bind(target)
    if verb in ("b", "bl", "blx"):
        expect(",".join([*registers, target]), 1)
        number = CONDITION_NUMBERS.get(condition, ALWAYS)
        forms, origin = _branch(verb, number, slot), _branch_origin
    elif verb in ("cbz", "cbnz"):
        forms, origin = _compare_and_branch(verb + condition, register, slot), _branch_origin
    elif verb == "adr":
        forms, origin = _address(condition, register, slot), _literal_origin
    else:
        forms, origin = _load(verb, condition, register, slot), _literal_origin
    chosen = _of_width(forms, width, expression)
    return Reference(expression, chosen, origin, is_jump=forms is _BRANCH)


def _of_width(forms: tuple[Encoding, ...], width: str, target: Expression) -> tuple[Encoding, ...]:
    if width in (".n", ".w"):
        chosen = tuple(form for form in forms if form.size == (2 if width == ".n" else 4))
        if not chosen:
            raise UnwindError(f"this instruction has no {width} form")
        return chosen
    # llvm-mc never makes `label + n` narrow.
    return forms if len(target) == 1 or known(target) is not None else forms[-1:]


def _branch(verb: str, condition: int, slot: ItSlot | None) -> tuple[Encoding, ...]:
    if verb == "blx":
        raise UnwindError("blx to a label would leave Thumb state; use bl")
    if slot:
        if condition != CONDITION_NUMBERS[slot.condition] or not slot.is_last:
            raise UnwindError(f"a branch must end its IT block, with condition {slot.condition}")
        condition = ALWAYS  # the IT holds the condition
    if verb == "bl":
        if condition != ALWAYS:
            raise UnwindError("a conditional bl needs an IT")
        return (Encoding(4, signed(24, 2), partial(_wide_branch, 0xD000), "BRANCH24T"),)
    if condition == ALWAYS:
        return _BRANCH
    return (
        Encoding(2, signed(8, 2), lambda n: _halfwords(0xD000 | condition << 8 | n >> 1 & 0xFF)),
        Encoding(4, signed(20, 2), partial(_wide_conditional_branch, condition), "BRANCH20T"),
    )


def _wide_branch(second: int, distance: int) -> bytes:
    sign = distance >> 24 & 1
    j1, j2 = ~(distance >> 23 ^ sign) & 1, ~(distance >> 22 ^ sign) & 1
    return _halfwords(
        0xF000 | sign << 10 | distance >> 12 & 0x3FF,
        second | j1 << 13 | j2 << 11 | distance >> 1 & 0x7FF,
    )


def _wide_conditional_branch(condition: int, distance: int) -> bytes:
    sign, j2, j1 = distance >> 20 & 1, distance >> 19 & 1, distance >> 18 & 1
    return _halfwords(
        0xF000 | sign << 10 | condition << 6 | distance >> 12 & 0x3F,
        0x8000 | j1 << 13 | j2 << 11 | distance >> 1 & 0x7FF,
    )


_BRANCH = (
    Encoding(2, signed(11, 2), lambda n: _halfwords(0xE000 | n >> 1 & 0x7FF)),
    Encoding(4, signed(24, 2), partial(_wide_branch, 0x9000), "BRANCH24T"),
)


def _compare_and_branch(mnemonic: str, register: str, slot: ItSlot | None) -> tuple[Encoding, ...]:
    (number,) = struct.unpack_from("<H", _assemble(f"tst {register},r0", None))
    if slot or mnemonic not in ("cbz", "cbnz") or number & ~7 != 0x4200:
        raise UnwindError("cbz and cbnz take one of r0 to r7, and cannot be conditional")
    opcode = (0xB100 if mnemonic == "cbz" else 0xB900) | number & 7

    def encode(distance: int) -> bytes:
        if distance < 0:  # a branch to the next instruction, which llvm-mc also makes a nop
            return NOP
        return _halfwords(opcode | distance >> 6 << 9 | (distance & 0x3E) << 2)

    return (Encoding(2, range(-2, 128, 2), encode),)


def _narrow_literal(opcode: int, register: int) -> tuple[Encoding, ...]:
    form = Encoding(2, range(0, 1024, 4), lambda n: _halfwords(opcode | register << 8 | n >> 2))
    return (form,) if register < 8 else ()


def _address(condition: str, register: str, slot: ItSlot | None) -> tuple[Encoding, ...]:
    _, second = _wide(f"movw{condition} {register},#0x0", slot)

    def wide(distance: int) -> bytes:
        first, size = 0xF2AF if distance < 0 else 0xF20F, abs(distance)
        return _halfwords(first | size >> 11 << 10, second | (size & 0x700) << 4 | size & 0xFF)

    return (*_narrow_literal(0xA000, second >> 8), Encoding(4, range(-4095, 4096), wide))


def _load(verb: str, condition: str, registers: str, slot: ItSlot | None) -> tuple[Encoding, ...]:
    mnemonic = f"{verb}{condition}{'.w' * (verb == 'ldr')}"
    first, second = _wide(f"{mnemonic} {registers}{',' * bool(registers)}[pc,#0x0]", slot)
    reach = range(-1020, 1024, 4) if verb in ("ldrd", "vldr") else range(-4095, 4096)

    def wide(distance: int) -> bytes:
        return _halfwords(
            first & ~0x80 | (distance >= 0) << 7, second | abs(distance) // reach.step
        )

    narrow = _narrow_literal(0x4800, second >> 12) if verb == "ldr" else ()
    return (*narrow, Encoding(4, reach, wide))


def _move(condition: str, register: str, number: int | None, slot: ItSlot | None) -> bytes | None:
    """The one instruction that llvm-mc writes for `ldr r0, =number`, if there is one."""
    if number is None or not -(1 << 31) <= number < 1 << 32:
        return None
    if THUMB.register(register) in ("sp", "pc"):
        return None
    number &= 0xFFFFFFFF
    for mnemonic, value in (("mov{}.w", number), ("mvn{}", ~number), ("movw{}", number)):
        with suppress(UnwindError):
            text = f"{mnemonic.format(condition)} {register},#{value & 0xFFFFFFFF:#x}"
            return _assemble(text, slot)
    return None
