"""The functions of four real ARM64 binaries, read without jitunwind.

The reader follows Microsoft's specification, so that it can say whether two encodings of a
function mean the same.
"""

import struct
from functools import cache
from typing import NamedTuple

import pefile

import jitunwind as ju
from tests.support import judges

PRODUCERS = ("ryujit", "msvc", "clang", "rustc")
_LAST_RYUJIT_FUNCTION = 0x5B76B0  # the runtime that follows was compiled by MSVC
_END, _END_C, _SAVE_NEXT = b"\xe4", b"\xe5", b"\xe6"


class Unwind(NamedTuple):
    """A .pdata entry, taken apart. Codes are raw, in execution order, and without their end."""

    length: int
    prolog: tuple[bytes, ...]
    epilogs: tuple[tuple[int, tuple[bytes, ...]], ...]  # offset and codes
    size: int  # of the .xdata, without the handler's data; zero if packed
    is_whole: bool  # not a region that continues the prolog of another entry
    has_handler: bool


class RealFunction(NamedTuple):
    rva: int
    code: bytes
    xdata: bytes | None
    packed: int | None
    unwind: Unwind


@cache
def functions(producer):
    """Every .pdata entry that the producer wrote."""
    pe = pefile.PE(judges.cached(f"{producer}.dll"), fast_load=True)
    image = memoryview(pe.get_memory_mapped_image())
    directory = pe.OPTIONAL_HEADER.DATA_DIRECTORY[3]
    found = []
    for rva, word in struct.iter_unpack("<II", image[directory.VirtualAddress :][: directory.Size]):
        if producer == "ryujit" and rva > _LAST_RYUJIT_FUNCTION:
            break
        packed = word if word & 3 else None
        unwind = read_packed(packed) if packed else read_xdata(image[word:])
        xdata = None if packed else bytes(image[word : word + unwind.size])
        found.append(RealFunction(rva, bytes(image[rva:][: unwind.length]), xdata, packed, unwind))
    return found


def plain_functions(producer):
    """The whole functions that have no handler."""
    return [f for f in functions(producer) if f.unwind.is_whole and not f.unwind.has_handler]


def replay(function, **options):
    """jitunwind's block for a whole function, given the producer's codes one by one."""
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code, **options)

    def describe(codes):
        for raw in codes:
            code.write(function.code[code.location() :][: _span([raw])])
            info.add_code(raw)

    describe(function.unwind.prolog)
    for start, codes in function.unwind.epilogs:
        code.write(function.code[code.location() : start])
        info.add_epilog()
        describe(codes)
    code.write(function.code[code.location() :])
    info.close()
    (block,) = info.allocate()
    return block


def read(block):
    return read_packed(block.packed) if block.packed else read_xdata(block.xdata)


def read_xdata(data):
    words = (word for (word,) in struct.iter_unpack("<I", data[: len(data) & ~3]))
    length, _, has_handler, single, count, code_words = _fields(next(words), 18, 2, 1, 1, 5, 5)
    extended = count == code_words == 0
    if extended:
        count, code_words = _fields(next(words), 16, 8)
    scopes = [] if single else [_fields(next(words), 18, 4, 10) for _ in range(count)]
    start = 4 * (1 + extended + len(scopes))
    pool = bytes(data[start : start + 4 * code_words])
    prolog, end = _sequence(pool, 0)
    epilogs = [(4 * offset, _sequence(pool, index)[0]) for offset, _, index in scopes]
    if single:
        codes, _ = _sequence(pool, count)
        epilogs = [(4 * length - _span(codes) - 4, codes)]
    size = start + len(pool) + 4 * has_handler
    return Unwind(4 * length, prolog[::-1], tuple(epilogs), size, end == _END, bool(has_handler))


def packed_fields(word):
    """Flag, length, RegF, RegI, H, CR and frame size, each as it is stored."""
    return _fields(word, 2, 11, 3, 4, 1, 2, 9)


def read_packed(word):
    flag, length, reg_f, reg_i, homes, chain, frame = packed_fields(word)
    integers = [*range(19, 19 + reg_i), *[30] * (chain == 1)]
    floats = range(8, 9 + reg_f) if reg_f else []
    saved = 8 * (len(integers) + len(floats) + 8 * homes) + 15 & ~15
    local = 16 * frame - saved
    prolog = [b"\xfc"] * (chain == 2) + _packed_saves(integers, floats, saved)
    epilog = list(prolog)
    prolog += [b"\xe3"] * 4 * homes
    if chain >= 2 and local <= 512:
        rest = [bytes([0x80 | local // 8 - 1])]
    else:
        rest = [_alloc(size) for size in (min(local, 4080), local - 4080) if size > 0]
        rest += [b"\x40"] * (chain >= 2)
    prolog += rest + [b"\xe1"] * (chain >= 2)
    epilog = tuple(reversed(epilog + rest))
    epilogs = ((4 * length - _span(epilog) - 4, epilog),)
    return Unwind(4 * length, tuple(prolog), epilogs, 0, flag == 1, False)


def meaning(unwind):
    """What an unwinder does at each instruction, whichever codes say so."""
    epilogs = [(start, _effects(codes[::-1])) for start, codes in unwind.epilogs]
    return unwind.length, _effects(unwind.prolog), epilogs


def _fields(word, *widths):
    """Bit fields, from the least significant."""
    values = []
    for width in widths:
        word, value = divmod(word, 1 << width)
        values.append(value)
    return values


def _sequence(pool, index):
    """The codes from an index on, and the end code that stops them."""
    codes = []
    while index < len(pool) and pool[index] not in _END + _END_C:
        first = pool[index]
        size = 2 if 0xC0 <= first < 0xE0 else {0xE0: 4, 0xE2: 2, 0xE7: 3}.get(first, 1)
        codes.append(pool[index : index + size])
        index += size
    return tuple(codes), pool[index : index + 1]


def _span(codes):
    """The bytes of machine code that codes stand for. The custom ones stand for none."""
    return 4 * sum(not 0xE8 <= raw[0] <= 0xEC for raw in codes)


def _alloc(size):
    return bytes([size // 16]) if size < 512 else (0xC000 | size // 16).to_bytes(2, "big")


def _packed_saves(integers, floats, saved):
    """The stores of a packed prolog. The first also allocates, where a code can say so."""
    codes, offset = [], 0
    if integers == [19, 30]:
        codes.append(_alloc(saved))
    for registers, first, single, pair in [
        (integers, 19, 0xD000, 0xC800),
        (floats, 8, 0xDC00, 0xD800),
    ]:
        for group in (registers[i : i + 2] for i in range(0, len(registers), 2)):
            x = group[0] - first
            if len(group) == 2 and group[1] == 30:
                value = 0xD600 | x // 2 << 6 | offset // 8
            elif codes:
                value = (pair if len(group) == 2 else single) | x << 6 | offset // 8
            elif len(group) == 2:
                value = {19: 0xCC00, 8: 0xDA00}[first] | saved // 8 - 1
            else:
                value = 0xD400 | x << 5 | saved // 8 - 1
            codes.append(value.to_bytes(2, "big"))
            offset += 8 * len(group)
    return codes


def _effects(codes):
    """The effects of codes in a prolog's order."""
    effects = []
    for raw in codes:
        if raw == _SAVE_NEXT:
            bank, (_, last), offset = effects[-1]
            effects.append((bank, (last + 1, last + 2), max(offset, 0) + 16))
        else:
            effects.append(_effect(raw))
    return effects


@cache
def _effect(raw):
    """("alloc", size), ("fp", offset), or a bank with registers and their offset from sp.

    A negative offset is pre-indexed. A code with only one spelling stands for itself.
    """
    first, value = raw[0], int.from_bytes(raw, "big")
    z, x = _fields(value, 6, 4)
    short_z, long_x = _fields(value, 5, 4)
    for limit, effect in [
        (0x20, ("alloc", 16 * short_z)),
        (0x40, ("x", (19, 20), -8 * short_z)),
        (0x80, ("x", (29, 30), 8 * z)),
        (0xC0, ("x", (29, 30), -8 * (z + 1))),
        (0xC8, ("alloc", 16 * (value & 0x7FF))),
        (0xCC, ("x", (19 + x, 20 + x), 8 * z)),
        (0xD0, ("x", (19 + x, 20 + x), -8 * (z + 1))),
        (0xD4, ("x", (19 + x,), 8 * z)),
        (0xD6, ("x", (19 + long_x,), -8 * (short_z + 1))),
        (0xD8, ("x", (19 + 2 * (x & 7), 30), 8 * z)),
        (0xDA, ("d", (8 + (x & 7), 9 + (x & 7)), 8 * z)),
        (0xDC, ("d", (8 + (x & 7), 9 + (x & 7)), -8 * (z + 1))),
        (0xDE, ("d", (8 + (x & 7),), 8 * z)),
        (0xDF, ("d", (8 + (long_x & 7),), -8 * (short_z + 1))),
        (0xE0, raw),
        (0xE1, ("alloc", 16 * (value & 0xFFFFFF))),
        (0xE2, ("fp", 0)),
        (0xE3, ("fp", 8 * (value & 0xFF))),
    ]:
        if first < limit:
            return effect
    return raw


def rules(unwind):
    """For each instruction: where the caller's sp is, and each saved register."""
    prolog = _effects(unwind.prolog)
    found = [_fold(prolog)] * (unwind.length // 4)
    found[: len(prolog)] = [_fold(prolog[:done]) for done in range(len(prolog))]
    for start, codes in unwind.epilogs:
        effects = _effects([raw for raw in codes[::-1] if _span([raw])])
        for done in range(min(len(effects) + 1, len(found) - start // 4)):
            found[start // 4 + done] = _fold(effects[: len(effects) - done])
    return found


def _fold(effects):
    base, sp, saved = "sp", 0, {}
    for effect in reversed(effects):
        if effect[0] == "alloc":
            sp += effect[1]
        elif effect[0] == "fp":
            base, sp = "x29", -effect[1]
        elif effect[0] in ("x", "d"):
            bank, numbers, offset = effect
            saved |= {(bank, n): (base, sp + max(offset, 0) + 8 * i) for i, n in enumerate(numbers)}
            sp -= min(offset, 0)
        elif effect != b"\xe3":
            saved[effect] = None
    return base, sp, saved


def inferred(function):
    """The block that `infer` gives, and the first offset where it differs; None if refused."""
    try:
        (block,) = ju.infer("arm64", function.code)
    except ju.UnwindError:
        return None
    pairs = enumerate(zip(rules(read(block)), rules(function.unwind), strict=True))
    return block, next((4 * index for index, (ours, theirs) in pairs if ours != theirs), None)
