"""Says what an ARM64 instruction does. One whose writes are not all known is opaque."""

import re
from dataclasses import replace

from jitunwind._isa.arm64.registers import ALIASES
from jitunwind._isa.disassembler import (
    ARM64_MODES,
    Disassembler,
    Text,
    addressed,
    flow_of,
    immediate,
    invalid,
    is_unpredictable,
    sum_of,
)
from jitunwind._isa.fields import Field, signed
from jitunwind._isa.instruction import (
    PAGE_MASK,
    Access,
    Compare,
    Fill,
    Flow,
    Instruction,
    Move,
    Sign,
)
from jitunwind._isa.steps import CONDITION_NUMBERS

DISASSEMBLER = Disassembler(ARM64_MODES, ALIASES, r"bl?|bc?\...|[ct]bn?z|adrp?|ldr|ldrsw|prfm")
_GROUP = Field(25, 4)
# In these groups, a result goes only to the first operand.
_DATA_GROUPS = 0b1000, 0b1001, 0b0101, 0b1101, 0b0111, 0b1111
_SYSTEM_GROUPS, _SVE_GROUP, _SME_GROUP = (0b1010, 0b1011), 0b0010, 0b0000

_REGISTER = re.compile(r"(?<![\w.#])(?:([xwbhsdqvzp])n?(\d+)\b|w?sp\b)")
_WIDTHS = {"x": 8, "w": 4, "b": 1, "h": 2, "s": 4, "d": 8, "q": 16, "z": 8, "p": 1}
_ELEMENTS = re.compile(r"\.(\d*)([bhsdq])")
_LINK, _LOW_WORD = frozenset(["x30"]), 0xFFFFFFFF
_SCRATCH = frozenset(f"x{n}" for n in range(18))
_VECTORS = frozenset(f"d{n}" for n in range(32))

_FLOWS: dict[Flow, re.Pattern[str]] = {
    "jump": re.compile(r"b|bc?\.(al|nv)"),
    "branch": re.compile(r"bc?\...|[ct]bn?z"),
    "call": re.compile(r"bl|blr(a[ab]z?)?"),
    "return": re.compile(r"ret(a[ab])?"),
    "computed": re.compile(r"br(a[ab]z?)?"),
    "trap": re.compile(r"brk|udf|hlt"),
}
_COMPARES = re.compile(r"f?c?cmpe?|c?cmn|tst|cmpp|ptest|cterm..|setf\d+|rmif|wrffr|setffr")
_HARMLESS = re.compile(
    r"(nop|yield|wf[ei]t?|sevl?|bti|[di]sb|dmb|sb|clrex|csdb|[ept]sb|p?ssbb|dgh|cfinv|ic|at|tlbi"
    r"|[ax]{2}flag|dc(?! g?zva)|msr(?! (spsel|sp_el|svcr|s[01]_)))\b"
)
_SIGNS = re.compile(
    r"(pac|aut)i([ab])(?:(sp)|z)|(pac|aut)i(?:([ab]) x30, (\w+)|z([ab]) x30)|xpac(?:lri|i x30)"
)
_PLAIN_ACCESS = re.compile(r"(ld|st)(?:[utl]?r|n?p|ar|apu?r|l[alu]r)(s?)([bhw]?)")
_VECTOR_ACCESS = re.compile(r"(ld|st)[1-4]r?")
_EXCLUSIVE = re.compile(r"(lda?|stl?)x(?:r[bh]?|p)")
# Stores that have no plain form, by the bytes of data that they write: one of a tag writes none.
_SPECIAL_STORES = {"stg": 0, "st2g": 0, "stgm": 0, "stzg": 16, "stz2g": 32, "st64b": 64}
_SPECIAL_LOADS = "ldraa", "ldrab", "ldg", "ldgm"
_ATOMIC = re.compile(r"(swp|casp?|(?:ld|st)(?:add|clr|eor|set|[su]m(?:ax|in)))a?l?[bh]?")


def lift_text(raw: bytes) -> Instruction:
    if (text := DISASSEMBLER.read(raw)) is None:
        return invalid(raw)
    word = int.from_bytes(raw, "little")
    group = _GROUP.get(word)
    if signs := _SIGNS.fullmatch(text.whole):
        lifted: Instruction | None = Instruction(text.whole, 4, "next", _LINK, _sign(signs))
    elif group in _SYSTEM_GROUPS or text.mnemonic == "udf":
        lifted = _control(text)
    elif group in _DATA_GROUPS or (group == _SVE_GROUP and word >> 31 == 0):
        lifted = _data_processing(text)
    elif group == _SME_GROUP:
        lifted = _matrix(text)
    elif text.mnemonic.startswith(("cpy", "set")):
        moved = _homes([operand for operand in text.operands if operand.endswith("!")])
        lifted = Instruction(text.whole, 4, "next", moved, Fill(min(_homes(text.operands[:1]))))
    else:
        lifted = _memory(text, is_sve=group == _SVE_GROUP)
    return lifted or Instruction(text.whole, 4, "opaque")


def _sign(match: re.Match[str]) -> Sign:
    if match[0].startswith("xpac"):
        return Sign("strip")
    is_key_a = "a" in (match[2], match[5], match[7])
    action = "sign" if match[0].startswith("pac") else "authenticate"
    return Sign(action, "A" if is_key_a else "B", match[3] or match[6])  # type: ignore[arg-type]


def _control(text: Text) -> Instruction | None:
    whole, mnemonic, operands, distance = text
    flow = flow_of(mnemonic, _FLOWS)
    if whole == "brk #0xf000":
        return Instruction(whole, 4, "breakpoint")
    if mnemonic in ("retaa", "retab"):
        sign = Sign("authenticate", "A" if mnemonic == "retaa" else "B")
        return Instruction(whole, 4, flow, _LINK, sign, through="x30")
    if flow != "next":
        is_indirect = distance is None and flow != "trap"
        return Instruction(
            whole,
            4,
            flow,
            _LINK if flow == "call" else frozenset(),
            distance=distance,
            condition=CONDITION_NUMBERS.get(mnemonic.partition(".")[2]),
            through=[*operands, "x30"][0] if is_indirect else None,
        )
    if _HARMLESS.match(whole):
        return Instruction(whole, 4)
    if mnemonic == "dc":
        return Instruction(whole, 4, effect=Fill(operands[1]))
    if mnemonic in ("smstart", "smstop"):
        cleared = frozenset() if operands == ["za"] else _VECTORS  # if the mode changes
        return Instruction(whole, 4, writes=cleared, reads=cleared)
    if whole in ("hint #39", "pacm"):
        return None  # the next signature also depends on pc, which no rule can say
    if mnemonic in ("svc", "hvc", "smc", "hint") or mnemonic.endswith("1716"):
        return Instruction(whole, 4, writes=_SCRATCH)
    return Instruction(whole, 4, writes=_homes(operands[:1])) if mnemonic == "mrs" else None


def _matrix(text: Text) -> Instruction:
    """Of SME. A result goes to the first operand, and a tile is no register of the caller's."""
    whole, mnemonic, operands, _ = text
    if store := mnemonic.startswith("st") and re.search(r", \[(\w+)", whole):
        return Instruction(whole, 4, effect=Fill(store[1]))
    results = [operand for operand in operands[:1] if not re.match(r"\{? ?z[at]|\{ ?\}", operand)]
    return Instruction(whole, 4, writes=_homes(results), reads=_homes(results))


def _homes(operands: list[str]) -> frozenset[str]:
    homes: set[str] = set()
    for operand in operands:
        found = _REGISTER.findall(operand)
        if operand[0] == "{" and "-" in operand:
            (bank, first), (_, last) = found
            found = [(bank, n % 32) for n in range(int(first), int(last) + 1 + 32 * (last < first))]
        homes.update(_home(bank, number) for bank, number in found)
    return frozenset(homes)


def _home(bank: str, number: object) -> str:
    return f"{'x' if bank in 'xw' else 'p' if bank == 'p' else 'd'}{number}" if bank else "sp"


def _data_processing(text: Text) -> Instruction | None:
    whole, mnemonic, operands, _ = text
    if _COMPARES.fullmatch(mnemonic):
        limit = immediate(operands[1]) if mnemonic == "cmp" and len(operands) == 2 else None
        effect = None if limit is None else Compare(min(_homes(operands[:1])), limit)
        if re.fullmatch(r"cmp sp, x\d+", whole):
            effect = Compare("sp", operands[1])
        return Instruction(whole, 4, effect=effect)
    if not operands or not (_REGISTER.search(operands[0]) or operands[0][1:] == "zr"):
        return None  # such as `autiasppc`, which names no register and writes lr
    writes = _homes(operands[:1]) if _reaches_low_half(operands[0]) else frozenset()
    move = _move(text) if writes else None
    return Instruction(whole, 4, "next", writes, move, _homes([] if move else operands[1:]))


def _reaches_low_half(operand: str) -> bool:
    """A callee keeps only the low 8 bytes of a vector register, so a lane above is free."""
    lane = re.fullmatch(r"\{? ?v\d+\.([bhsd])[^[]*\[(\w+)\]", operand)
    return lane is None or _WIDTHS[lane[1]] * int(lane[2], 0) < 8


def _move(text: Text) -> Move | None:
    _, mnemonic, (target, *sources), distance = text
    (home,), narrow = _homes([target]) if target[0] != "{" else ("",), target[0] == "w"
    if mnemonic in ("adr", "adrp") and distance is not None:
        return Move(home, "pc", distance, keep=PAGE_MASK if mnemonic == "adrp" else -1)
    if mnemonic in ("mov", "fmov") and _is_low_double(target) and _is_low_double(sources[0]):
        return Move(home, min(_homes(sources)))
    if not sources or (target[0] not in "xw" and target != "sp"):
        return None
    source, *rest = sources
    low = _LOW_WORD if narrow else -1
    if mnemonic in ("mov", "movz", "movk") and (source[0] == "#" or source[1:] == "zr"):
        shift = (immediate(rest[0]) or 0) if rest else 0
        value = signed((immediate(source) or 0) << shift & low, 64)
        kept = low & ~(0xFFFF << shift)
        return Move(home, home, value, keep=kept) if mnemonic == "movk" else Move(home, None, value)
    if not re.fullmatch(r"[xw]\d+|sp", source):
        return None
    source = source.replace("w", "x")
    mask = immediate(rest[0]) if rest else {"mov": -1, "uxtb": 0xFF, "uxth": 0xFFFF}.get(mnemonic)
    if mnemonic in ("mov", "and", "ands", "uxtb", "uxth") and mask is not None:
        return Move(home, source, keep=mask & low)
    if mnemonic in ("addvl", "addpl"):
        return Move(home, source, (mask or 0) * (8 if mnemonic == "addvl" else 1), scalable=True)
    if mnemonic not in ("add", "sub", "adds", "subs") or narrow:
        return None
    return sum_of(home, source, mnemonic, *rest, bits=64)


def _is_low_double(operand: str) -> bool:
    return re.fullmatch(r"[xd]\d+|v\d+\.(8b|16b|d\[0\])", operand) is not None


def _memory(text: Text, *, is_sve: bool) -> Instruction | None:
    whole, mnemonic, operands, distance = text
    if mnemonic.startswith(("prf", "rprf")):
        return Instruction(whole, 4)
    at = next((n for n, operand in enumerate(operands) if operand[0] == "["), 1)
    registers, place = operands[:at], operands[at:] if distance is None else [f"[pc, #{distance}]"]
    if is_sve and mnemonic not in ("ldr", "str"):
        if not mnemonic.startswith(("ld", "st")):
            return None
        base, loads = place[0].strip("[]").split(", ")[0], mnemonic.startswith("ld")
        loaded = _homes(registers[:1] if loads else [])
        return Instruction(whole, 4, "next", loaded, None if loads else Fill(base), loaded)
    if not registers or (transfer := _transfer(mnemonic, registers)) is None:
        return None
    access, loaded = addressed(transfer[0], place), transfer[1]
    names = [] if mnemonic in _SPECIAL_STORES else [name.replace("w", "x") for name in registers]
    if is_unpredictable(text, access, names):
        return None
    writes = loaded | {access.base} if access.write_back else loaded
    lifted = Instruction(whole, 4, "next", writes, access)
    return lifted if access.registers else replace(lifted, reads=_homes(registers))


def _transfer(mnemonic: str, registers: list[str]) -> tuple[Access, frozenset[str]] | None:
    """An access without its address, and the registers that it loads."""
    load, bank = mnemonic.startswith("ld"), registers[-1][0]
    if _VECTOR_ACCESS.fullmatch(mnemonic):
        return _vector_transfer(mnemonic, registers[0])
    if mnemonic in _SPECIAL_LOADS:
        return Access(True, (), 8, ""), _homes(registers)
    if (size := _SPECIAL_STORES.get(mnemonic.partition("v")[0])) is not None:
        return Access(False, (), size, ""), _homes(registers[:-1])  # st64bv has a status
    if plain := _PLAIN_ACCESS.fullmatch("stp" if mnemonic == "stgp" else mnemonic):
        width = _WIDTHS[plain[3] or bank]
        kept = bank if bank in "qzp" else "x" if bank in "xw" else "d"
        names = tuple(
            "" if "zr" in name else kept + name.lstrip("xwbhsdqzpn") for name in registers
        )
        access = Access(load, names, width * len(names), "", scalable=bank in "zp")
        if plain[2]:  # an extension to 32 bits is no element of any table
            access = access._replace(signed=True, registers=names if bank == "x" else ())
        return access, _homes(registers if load else [])
    size = {"b": 1, "h": 2}.get(mnemonic[-1]) or _WIDTHS.get(bank, 0)
    if _EXCLUSIVE.fullmatch(mnemonic):
        size *= 2 if mnemonic.endswith("p") else 1
        return Access(load, (), size, ""), _homes(registers if load else registers[:1])
    if atomic := _ATOMIC.fullmatch(mnemonic):
        loaded = {"cas": registers[:1], "casp": registers[:2]}.get(atomic[1], registers[1:])
        return Access(False, (), size * (2 if atomic[1] == "casp" else 1), ""), _homes(loaded)
    return None


def _vector_transfer(mnemonic: str, operand: str) -> tuple[Access, frozenset[str]]:
    load, homes = mnemonic.startswith("ld"), _homes([operand])
    count, kind = _ELEMENTS.findall(operand)[0]
    width = _WIDTHS[kind] * (1 if mnemonic.endswith("r") else int(count or 1))
    names: tuple[str, ...] = ()
    if mnemonic[2:] == "1" and count:
        first = int(_REGISTER.findall(operand)[0][1])
        names = tuple(f"{'d' if width == 8 else 'q'}{(first + n) % 32}" for n in range(len(homes)))
    loaded = homes if load and _reaches_low_half(operand) else frozenset()
    return Access(load, names, width * len(homes), ""), loaded
