"""Reads an `.eh_frame` with pyelftools, and unwinds one frame by what it says."""

import copy
import io
import struct
from bisect import bisect_right

from elftools.dwarf.callframe import FDE, CallFrameInfo, CallFrameInstruction
from elftools.dwarf.constants import DW_CFA
from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.dwarf.structs import DWARFStructs

import jitunwind as ju

WORD = {"arm64": 8, "arm": 4}
# From Arm's "DWARF for the Arm 64-bit Architecture" and "DWARF for the Arm Architecture".
NAMES = {
    "arm64": {n: f"x{n}" for n in range(30)}
    | {30: "lr", 31: "sp"}
    | {64 + n: f"d{n}" for n in range(32)},
    "arm": {n: f"r{n}" for n in range(13)}
    | {13: "sp", 14: "lr"}
    | {256 + n: f"d{n}" for n in range(32)},
}


class Reader:
    def __init__(self, arch, section):
        self.arch, data = arch, bytes(section)
        self._structs = DWARFStructs(True, 32, WORD[arch])
        info = CallFrameInfo(io.BytesIO(data), len(data), 0x7654_0000, self._structs, True)
        self._tables = {}
        self.entries = info.get_entries()
        self.fdes = [entry for entry in self.entries if isinstance(entry, FDE)]
        self.ranges = [(fde["initial_location"], fde["address_range"]) for fde in self.fdes]

    def fde_at(self, pc):
        (fde,) = (f for f, (at, n) in zip(self.fdes, self.ranges, strict=True) if at <= pc < at + n)
        return fde

    def caller(self, registers, read):
        """The caller's registers. None for those that are gone. "lr" keeps all its bits."""
        table = self._table(self.fde_at(registers["pc"]))
        row = table[bisect_right(table, registers["pc"], key=lambda row: row["pc"]) - 1]
        names, cfa = NAMES[self.arch], row["cfa"]
        if cfa.expr:
            sp = self._evaluate(cfa.expr, registers, read)
        else:
            sp = registers[names[cfa.reg]] + cfa.offset
        caller = registers | {"sp": sp}
        for column in row.keys() - {"pc", "cfa"}:
            rule, name = row[column], names[column]
            if rule.type == "UNDEFINED":
                caller[name] = None
            elif rule.type == "REGISTER":
                caller[name] = registers[names[rule.arg]]
            elif rule.type == "VAL_EXPRESSION":
                caller[name] = self._evaluate(rule.arg, registers, read)
            elif rule.type != "SAME_VALUE":
                assert rule.type in ("OFFSET", "EXPRESSION")
                by_offset = rule.type == "OFFSET"
                slot = sp + rule.arg if by_offset else self._evaluate(rule.arg, registers, read)
                size = 8 if name[0] == "d" else WORD[self.arch]
                caller[name] = int.from_bytes(read(slot, size), "little")
        return caller

    def _table(self, fde):
        """pyelftools drops a last row that has only a CFA expression, so one more is begun."""
        if fde.offset not in self._tables:
            longer = copy.copy(fde)
            advance = CallFrameInstruction(DW_CFA.advance_loc4, [fde["address_range"]])
            longer.instructions = [*fde.instructions, advance]
            self._tables[fde.offset] = longer.get_decoded().table
        return self._tables[fde.offset]

    def signed(self, pc, *, remembers):
        """pyelftools skips negate_ra_state, so its instructions are followed here."""
        fde = self.fde_at(pc)
        at, signed, remembered = fde["initial_location"], False, []
        for instruction in fde.instructions:
            name = instruction.opcode.name
            if name.startswith("advance_loc"):
                at += instruction.args[0] * fde.cie["code_alignment_factor"]
            if at > pc:
                break
            if instruction.opcode == 0x2D:
                signed = not signed
            elif name == "remember_state":
                remembered.append(signed)
            elif name == "restore_state" and remembers:
                signed = remembered.pop()
        return signed

    def _evaluate(self, expression, registers, read):
        stack = []
        for operation in DWARFExprParser(self._structs).parse_expr(expression):
            name = operation.op_name.removeprefix("DW_OP_")
            if name == "deref":
                stack.append(int.from_bytes(read(stack.pop(), WORD[self.arch]), "little"))
            elif name == "consts":
                stack.append(operation.args[0])
            elif name == "plus":
                stack.append(stack.pop() + stack.pop())
            else:
                base = NAMES[self.arch][int(name.removeprefix("breg"))]
                stack.append(registers[base] + operation.args[0])
        return stack.pop()


def assembly(section):
    """Source that puts a section into an ELF object."""
    words = ", ".join(str(word) for (word,) in struct.iter_unpack("<I", bytes(section)))
    return f'.section .eh_frame, "a"\n.long {words}\n'


def names_of(arch):
    return NAMES[arch] | ({30: "x30"} if arch == "arm64" else {})


def random_rule(arch, rng, key):
    registers = [name for name in names_of(arch).values() if name != "sp"]
    holders = [name for name in registers if name[0] != "d"] + ["d15"] * (arch == "arm64")

    def location():
        slot = WORD[arch] * rng.choice([-1, -2, -3, -70, -5000, 0, 1, 100])
        return rng.choice([slot, slot, slot, slot + 2, None, rng.choice(holders)])

    base = rng.choice(["sp", "sp", registers[0], registers[11], rng.choice(registers)])
    saved = {name: location() for name in rng.sample(registers, rng.randrange(6))}
    return ju.Rule((base, rng.choice([0, 16, 16, 4096, -32])), saved, rng.choice([key, None]))
