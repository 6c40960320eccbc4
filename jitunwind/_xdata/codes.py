"""Between bytes, codes and steps, by way of an architecture's table.

A sequence here is in unwinding order, as `.xdata` stores it: an epilog as it runs, a prolog
backwards.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.opcodes import Row
from jitunwind._isa.steps import Code, Kind, Step, width

END_C = b"\xe5"
# Windows only strips a signature, so it has one code for both keys. DWARF must name the right one.
# A block for key A therefore repeats that code after its last `end`, where no unwinder reads.
KEY_A_MARK = b"\xe4\xfc"
SIGN_WITH_KEY_A = Code(b"\xfc", "pac_sign_lr_key_a", 4, Step("sign"))

# Older Windows mishandles save_next after an FP pair, so only these pairs are given one.
_SAFE_NEXT_PAIRS = frozenset((f"x{n}", f"x{n + 1}") for n in range(21, 28))


@cache
def _rows_starting(arch: Architecture, first: int) -> tuple[Row, ...]:
    return tuple([row for row in arch.rows if first in row.first_bytes])


@cache
def _lengths(arch: Architecture) -> list[int]:
    """Of a code, by its first byte."""
    lengths = [1] * 256
    for row in reversed(arch.rows):
        for first in row.first_bytes:
            lengths[first] = row.length
    return lengths


@lru_cache(maxsize=4096)
def decode_code(arch: Architecture, raw: bytes) -> Code:
    """The code that these bytes are, exactly."""
    if not raw:
        raise UnwindError("an unwind code cannot be empty")
    for row in _rows_starting(arch, raw[0]):
        if len(raw) != row.length:
            raise UnwindError(
                f"{raw.hex(' ')} is not one code: {raw[0]:02x} starts a {row.length}-byte code"
            )
        if row.matches(raw):
            step = row.decode(raw)
            if not _names_real_registers(arch, row, step):
                raise UnwindError(f"{row.name} ({raw.hex(' ')}) names no register that it can save")
            return Code(raw, row.name, row.opsize, step)
    raise UnwindError(f"{raw.hex(' ')} is not an unwind code of {arch.name}")


def _names_real_registers(arch: Architecture, row: Row, step: Step) -> bool:
    if not step.registers:
        return "r" not in row.pattern
    return all(name in arch.homes for name in step.registers)


@lru_cache(maxsize=1024)
def _rows_for(arch: Architecture, kind: Kind, registers: tuple[str, ...]) -> list[Row]:
    fitting = (row for row in arch.rows if row.kind == kind and row.takes(registers))
    return sorted(fitting, key=lambda row: row.length)


@lru_cache(maxsize=4096)
def code_for(arch: Architecture, step: Step, opsize: int) -> Code | None:
    """The shortest code for an instruction of that size which performs that step."""
    for row in _rows_for(arch, step.kind, step.registers):
        # A pre-indexed code with an offset of zero would work, but no other producer relies on it.
        idle_write_back = row.size and step.registers and not step.size
        usable = row.opsize == opsize and _names_real_registers(arch, row, step)
        if usable and not idle_write_back and (raw := row.encode(step)):
            return Code(raw, row.name, opsize, step)
    return None


def scan(arch: Architecture, data: bytes, index: int = 0) -> Iterator[Code]:
    """The codes from an index up to and including `end`, or to the end of the data."""
    lengths, end = _lengths(arch), len(data)
    while index < end:
        code = decode_code(arch, data[index : (index := index + lengths[data[index]])])
        yield code
        if code.step.kind == "end":
            return


@lru_cache(maxsize=4096)
def next_pair(arch: Architecture, anchor: Step) -> Step | None:
    """What `save_next` means beside this step, if it means anything."""
    if anchor.kind != "save" or len(anchor.registers) != 2:
        return None
    bank, number = anchor.registers[0][0], int(anchor.registers[0][1:])
    names = tuple(f"{bank}{number + index}" for index in range(4))
    if names[:2] != anchor.registers or names[3] not in arch.homes:
        return None
    return Step("save", names[2:], anchor.offset + 2 * width(bank))


@lru_cache(maxsize=4096)
def save_next_beside(arch: Architecture, anchor: Code | None) -> Code:
    """The code `save_next`, with the step that it stands for there."""
    if step := anchor and next_pair(arch, anchor.step):
        return Code(b"\xe6", "save_next", 4, step)
    raise UnwindError(f"save_next (e6) needs a register pair to follow, not {anchor or 'nothing'}")


def resolve(arch: Architecture, codes: Iterable[Code]) -> tuple[Code, ...]:
    """Give each `save_next` the step that it stands for."""
    resolved, beside = [], None
    for code in [*codes][::-1]:
        beside = save_next_beside(arch, beside) if code.step.kind == "next" else code
        resolved.append(beside)
    return tuple(resolved[::-1])


def shorten(arch: Architecture, codes: Sequence[Code]) -> list[Code]:
    """The shortest safe spelling of each code of a resolved sequence."""
    short = list(codes)
    for index, (raw, _, opsize, step) in enumerate(codes):
        if len(raw) == 1:
            continue
        may_be_next = step.registers in _SAFE_NEXT_PAIRS and index + 1 < len(codes)
        if may_be_next and next_pair(arch, codes[index + 1].step) == step:
            short[index] = save_next_beside(arch, codes[index + 1])
        elif (other := code_for(arch, step, opsize)) and len(other.raw) < len(raw):
            short[index] = other
    return short


def join(codes: Iterable[Code]) -> bytes:
    return b"".join([code.raw for code in codes])


def extent(codes: Iterable[Code]) -> int:
    """The bytes of machine code that these codes stand for."""
    return sum([code.opsize for code in codes])
