"""Reads the entries of `.eh_frame` or `.debug_frame` into rules. A bad one spoils no other.

https://refspecs.linuxfoundation.org/LSB_5.0.0/LSB-Core-generic/LSB-Core-generic/ehframechpt.html
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jitunwind._cfi.cursor import FORM, INDIRECT, OMITTED, Cursor, UnsupportedError
from jitunwind._cfi.interpreter import Factors, Interpreter, Row, RulePool
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._rules import Rule, Rules
from jitunwind._rules.function import trusted_rules
from jitunwind._rules.premises import Premises

_LONG_FORMAT = 0xFFFFFFFF
_MAX_LENGTH = 1 << 32  # of a function


@dataclass(slots=True)
class FdeEntry:
    """One FDE, filled in as far as it could be read. Without `rules` it has a `problem`."""

    offset: int  # in its section
    start: int | None = None
    length: int = 0
    rules: Rules | None = None
    problem: UnwindError | None = None  # an UnsupportedError, unless the entry is malformed
    personality: int | None = None
    is_indirect: bool = False  # `personality` is where the routine's address is stored
    lsda: int | None = None
    is_tagged: bool = False  # an unwinder has to clear the memory tags of its frame


class _Cie(NamedTuple):
    """What the FDEs that point to it have in common."""

    factors: Factors
    initial: Row
    letters: str  # its augmentation
    code_encoding: int
    lsda_encoding: int
    personality: int | None
    is_indirect: bool


def read_fdes(
    arch: Architecture, data: bytes, address: int, *, is_debug_frame: bool = False
) -> Iterator[FdeEntry]:
    """Those that cover some code, in the order of the section, which lies at `address`."""
    section = Cursor(data, arch.word, address)
    cies: dict[int, _Cie | UnwindError] = {}
    waiting: list[tuple[FdeEntry, int, Cursor]] = []  # `.debug_frame` may have its CIEs last
    while section:
        entry = FdeEntry(section.position)
        try:
            length, size = section.number(4), 4
            if not length and is_debug_frame:
                continue  # padding
            if not length:
                break
            if length == _LONG_FORMAT:
                length, size = section.number(8), 8 if is_debug_frame else 4
            here, body = section.position, section.part(length)
            pointer = body.number(size, signed=is_debug_frame)
        except UnwindError as error:
            entry.problem = error
            yield entry
            break
        if pointer != -is_debug_frame:
            waiting.append((entry, pointer if is_debug_frame else here - pointer, body))
            continue
        try:
            cies[entry.offset] = _read_cie(arch, body)
        except UnwindError as error:
            cies[entry.offset] = type(error)(error.cause, place=f"its CIE at {entry.offset:#x}")
    pool = RulePool()
    for entry, pointer, body in waiting:
        try:
            _read_fde(entry, cies.get(pointer) or UnwindError("it points to no CIE"), body, pool)
        except UnwindError as error:
            entry.problem = error
        if entry.rules or entry.problem:
            yield entry


def _read_cie(arch: Architecture, body: Cursor) -> _Cie:
    version, letters = body.number(), body.text()
    if version not in (1, 3, 4) or (version == 4 and body.take(2) != bytes([arch.word, 0])):
        raise UnwindError(f"it has version {version}, or addresses of another size")
    if letters and (letters[0] != "z" or len(set(letters) & set("PLRSBG")) < len(letters) - 1):
        raise UnsupportedError(f"it has the augmentation {letters[:16]!r}")
    alignments = body.leb(), body.leb(signed=True)
    return_column = body.number() if version == 1 else body.leb()
    factors = Factors(arch, *alignments, return_column, "B" if "B" in letters else "A")
    data = body.part(body.leb() if letters else 0)
    encodings, personality = {"R": 0, "L": OMITTED, "P": 0}, None
    for letter in filter(encodings.__contains__, letters):
        encodings[letter] = data.number()
        personality = data.pointer(encodings["P"]) if letter == "P" else personality
    if encodings["R"] & INDIRECT or INDIRECT <= encodings["L"] < OMITTED:
        raise UnsupportedError("its pointers to code or to an LSDA are indirect")
    interpreter = Interpreter(factors, Row())
    if any(interpreter.run(body)):
        raise UnwindError("it advances, which only an FDE may")
    pointers = encodings["R"], encodings["L"], personality, bool(encodings["P"] & INDIRECT)
    return _Cie(factors, interpreter.row, letters, *pointers)


def _read_fde(entry: FdeEntry, cie: _Cie | UnwindError, body: Cursor, pool: RulePool) -> None:
    if isinstance(cie, UnwindError):
        raise cie.with_traceback(None)
    arch = cie.factors.arch
    entry.start = body.pointer(cie.code_encoding) & ~arch.thumb_bit
    if not (length := body.pointer(cie.code_encoding & FORM)):
        return
    if (entry.start | length) % arch.unit or length >= _MAX_LENGTH:
        raise UnwindError(f"its {length} bytes at {entry.start:#x} are no run of instructions")
    entry.length, entry.personality, entry.is_indirect = length, cie.personality, cie.is_indirect
    data = body.part(body.leb() if cie.letters else 0)
    if cie.lsda_encoding != OMITTED:
        entry.lsda = data.pointer(cie.lsda_encoding) or None
    entry.is_tagged = "G" in cie.letters
    if "S" in cie.letters:
        raise UnsupportedError("it is a signal frame, whose caller has made no call")
    rows: dict[int, Rule] = {}
    for offset, rule in Interpreter(cie.factors, cie.initial).rules(body, pool):
        if offset >= length:
            break
        if offset % arch.unit:
            raise UnwindError(f"a row starts at offset {offset:#x}, inside an instruction")
        rows[offset] = rule
    entry.rules = trusted_rules(arch, length, rows.items(), Premises())
