"""Random changes to the CFI of generated functions, and the harm that each does when they run."""

import random
import struct
from typing import NamedTuple

from jitunwind import dwarf
from jitunwind._cfi.encoding import counted, sleb, uleb
from tests.support.any_frame.machine import CALL_SIZE, trace
from tests.support.any_frame.unwinders import errors, reader_unwinder
from tests.support.cfi import NAMES, WORD, Reader
from tests.support.emulate import CODE

# The opcode of each call frame instruction, and its operands: a Register, an Unsigned or a Signed
# number, or an Expression.
FORMS = {
    "offset_extended": (0x05, "RU"),
    "restore_extended": (0x06, "R"),
    "undefined": (0x07, "R"),
    "same_value": (0x08, "R"),
    "register": (0x09, "RR"),
    "remember_state": (0x0A, ""),
    "restore_state": (0x0B, ""),
    "def_cfa": (0x0C, "RU"),
    "def_cfa_register": (0x0D, "R"),
    "def_cfa_offset": (0x0E, "U"),
    "def_cfa_expression": (0x0F, "E"),
    "expression": (0x10, "RE"),
    "offset_extended_sf": (0x11, "RS"),
    "def_cfa_sf": (0x12, "RS"),
    "def_cfa_offset_sf": (0x13, "S"),
    "val_expression": (0x16, "RE"),
    "negate_ra_state": (0x2D, ""),
}
_NAMES = {opcode: name for name, (opcode, _) in FORMS.items()}
_SHORT_FORMS = {2: "offset_extended", 3: "restore_extended"}  # by their two highest bits
_ENCODERS = {"R": uleb, "U": uleb, "S": sleb, "E": lambda operations: counted(bytes(operations))}


class Directive(NamedTuple):
    offset: int
    name: str
    operands: tuple


class Cfi(NamedTuple):
    """One FDE, for code at CODE."""

    arch: str
    length: int
    directives: tuple[Directive, ...]
    has_key_b: bool

    @classmethod
    def of(cls, rules):
        (fde,) = Reader(rules.arch, dwarf.eh_frame(rules, address=CODE)).fdes
        at, directives = 0, []
        for each in [*fde.cie.instructions, *fde.instructions]:
            if each.opcode.name.startswith("advance_loc"):
                at += each.args[0] * fde.cie["code_alignment_factor"]
            elif each.opcode.name != "nop":
                name = _SHORT_FORMS.get(each.opcode >> 6) or _NAMES[each.opcode]
                directives.append(Directive(at, name, tuple(each.args)))
        assert fde.cie["data_alignment_factor"] == -WORD[rules.arch]
        return cls(rules.arch, rules.length, tuple(directives), b"B" in fde.cie["augmentation"])

    def __bytes__(self):
        """The CIE has the first directive, which says that the CFA is sp."""
        word, link = WORD[self.arch], {"arm64": 30, "arm": 14}[self.arch]
        first, *others = self.directives
        letters = b"zRB" if self.has_key_b else b"zR"
        cie = bytes(4) + b"\1" + letters + b"\0\1" + sleb(-word) + bytes([link, 1, 0])
        cie = _entry(cie + _encoded(first))
        fde, at = struct.pack("<I", len(cie) + 4), 0
        fde += CODE.to_bytes(word, "little") + self.length.to_bytes(word, "little") + b"\0"
        for each in sorted(others, key=lambda each: each.offset):
            fde += b"\3" + struct.pack("<H", each.offset - at) if each.offset > at else b""
            fde, at = fde + _encoded(each), each.offset
        return cie + _entry(fde)


def _entry(body):
    body += bytes(-len(body) % 4)
    return struct.pack("<I", len(body)) + body


def _encoded(directive):
    opcode, kinds = FORMS[directive.name]
    pairs = zip(kinds, directive.operands, strict=True)
    return bytes([opcode]) + b"".join(_ENCODERS[kind](value) for kind, value in pairs)


class Changer:
    """Each method makes one kind of change to the list of directives."""

    KINDS = ("operand", "operand", "drop", "move", "add", "swap", "repeat", "bracket", "key")

    def __init__(self, cfi, rng):
        self.cfi, self.rng, self.unit = cfi, rng, WORD[cfi.arch] // 2
        self.directives = [*cfi.directives[1:]]

    def changed(self):
        for _ in range(self.rng.choice([1, 1, 1, 2, 3])):
            getattr(self, self.rng.choice(self.KINDS) if self.directives else "add")()
        return self.cfi._replace(directives=(self.cfi.directives[0], *self.directives))

    def operand(self):
        index, (_, name, operands) = self._pick()
        if operands:
            new, at = [*operands], self.rng.randrange(len(operands))
            new[at] = self._other(FORMS[name][1][at], new[at])
            self.directives[index] = self.directives[index]._replace(operands=tuple(new))

    def drop(self):
        del self.directives[self._pick()[0]]

    def move(self):
        """One directive, or all of its row, comes early or late."""
        index, (offset, _, _) = self._pick()
        moved = max(0, offset + self.unit * self.rng.choice([-4, -2, -1, 1, 1, 2, 4]))
        whole_row = self.rng.random() < 0.5
        for number, each in enumerate(self.directives):
            if number == index or (whole_row and each.offset == offset):
                self.directives[number] = each._replace(offset=moved)

    def add(self):
        signs = self.cfi.arch == "arm64"
        name = self.rng.choice([name for name in FORMS if signs or name != "negate_ra_state"])
        operands = tuple(self._other(kind, None) for kind in FORMS[name][1])
        self.directives.append(Directive(self._place(), name, operands))

    def swap(self):
        (one, first), (other, second) = self._pick(), self._pick()
        self.directives[one] = second._replace(offset=first.offset)
        self.directives[other] = first._replace(offset=second.offset)

    def repeat(self):
        self.directives.append(self._pick()[1]._replace(offset=self._place()))

    def bracket(self):
        """A stretch between two directives that belong together."""
        pairs = [("remember_state", "restore_state"), ("negate_ra_state", "negate_ra_state")]
        names = self.rng.choice(pairs if self.cfi.arch == "arm64" else pairs[:1])
        places = sorted([self._place(), self._place()])
        self.directives += map(Directive, places, names, [(), ()])

    def key(self):
        if self.cfi.arch == "arm64":
            self.cfi = self.cfi._replace(has_key_b=not self.cfi.has_key_b)

    def _pick(self):
        return self.rng.choice([*enumerate(self.directives)])

    def _place(self):
        return self.rng.randrange(0, self.cfi.length, self.unit)

    def _other(self, kind, old):
        rng = self.rng
        if kind == "R":
            used = [d.operands[0] for d in self.cfi.directives if FORMS[d.name][1][:1] == "R"]
            return rng.choice(rng.choice([used, [*NAMES[self.cfi.arch]]]))
        if kind == "E":
            base = rng.choice([31, 29, 19, 9] if self.cfi.arch == "arm64" else [13, 11, 7, 3])
            return (0x70 + base, *sleb(rng.randrange(-4, 9) * WORD[self.cfi.arch]))
        new = (old or 0) + rng.choice([-16, -8, -2, -1, 0, 1, 2, 4, 8, 16, 32])
        return abs(new) if kind == "U" else new


def changes(rules, seed, count):
    cfi, rng = Cfi.of(rules), random.Random(seed)
    return [Changer(cfi, rng).changed() for _ in range(count)]


class Harm(NamedTuple):
    """The offsets at which pyelftools does not recover the caller."""

    anywhere: set[int]
    in_calls: set[int]


def harm(program, cfi):
    unwind, found = reader_unwinder(program, [Reader(cfi.arch, cfi)]), Harm(set(), set())
    for state, in_call in trace(program).states:
        offset = state.offset - in_call * CALL_SIZE[cfi.arch]
        if offset < cfi.length and _is_harmed(state, in_call, unwind):
            found.anywhere.add(offset)
            found.in_calls.update([offset] * in_call)
    return found


def _is_harmed(state, in_call, unwind):
    try:
        return bool(errors(state, unwind(state, in_call)))
    except (KeyError, ValueError, TypeError):  # it needs a register or an FDE that is not there
        return True
