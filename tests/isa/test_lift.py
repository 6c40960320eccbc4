"""What the lifters say of an instruction, against what it does under Unicorn."""

import random
import re
from collections import Counter
from dataclasses import fields

import pytest

from jitunwind._isa import architecture
from jitunwind._isa.arm64.lift import lift_text
from jitunwind._isa.instruction import (
    EVERYTHING,
    Access,
    Compare,
    Fill,
    Instruction,
    Move,
    Scaled,
    TableBranch,
)
from tests.support.single_step import (
    BITS,
    CODE,
    MEMORY_SIZE,
    REGISTERS,
    STARTS,
    VECTOR_LENGTH,
    Snapshot,
    can_run,
    how_many,
    random_instructions,
    starts,
    stepper,
)

ARCHES = ["arm64", "arm"]
FIELDS = [field.name for field in fields(Instruction)]
IT_ALWAYS = bytes.fromhex("e8bf")
PLAIN_ACCESS = re.compile(r"(ld|st)(r|n?p)s?[bhw]? ")


def extended(value, bits, is_signed):
    value %= 1 << bits
    return value - (value >> bits - 1 << bits) * is_signed


class Trial:
    """One instruction, run once. Each `check_` compares a part of what the lifter said."""

    def __init__(self, arch, raw, start):
        self.arch, self.bits, self.start = arch, BITS[arch], start
        self.lifted = architecture(arch).lift(raw)
        # The lifter tells what an instruction does to the flags inside an IT block.
        self.is_in_it_block = arch == "arm" and self.lifted.flow == "next"
        self.code = IT_ALWAYS * self.is_in_it_block + raw
        self.address = CODE + len(self.code) - len(raw)
        self.before = Snapshot(start.registers, stepper(arch).memory_with(self.code))
        self.after = self.run(start)

    def run(self, start):
        return stepper(self.arch).run(start, self.code, count=1 + self.is_in_it_block)

    def old(self, name):
        if name == "pc":
            return self.address + 4 * (self.arch == "arm")
        return self.before.registers[name] if name and name != "xzr" else 0

    def term(self, term):
        if not isinstance(term, Scaled):
            return term or 0
        return extended(self.old(term.register), term.bits, term.signed) * term.scale

    def expect(self, name, value):
        # Bit 0 of a new pc chooses the instruction set.
        mask = (1 << (64 if name[0] == "d" else self.bits)) - 1 - (name == "pc")
        assert self.after.registers[name] & mask == value & mask, f"the value of {name}"

    def check(self):
        self.check_writes()
        self.check_flow()
        match effect := self.lifted.effect:
            case Move():
                self.check_move(effect)
            case Access():
                self.check_access(effect)
            case Compare():
                self.check_compare(effect)
            case TableBranch(base, selector, width):
                place = self.old(base) + width * self.old(selector)
                entry = self.before.read(place % (1 << 32), width)
                self.expect("pc", self.old("pc") + 2 * int.from_bytes(entry, "little"))
            case None if self.lifted.flow == "next":
                self.check_reads()
        may_store = isinstance(effect, Fill) or (isinstance(effect, Access) and not effect.load)
        assert may_store or self.after.memory == self.before.memory, "an unknown store"

    def check_writes(self):
        old, new = self.before.registers, self.after.registers
        changed = {name for name in REGISTERS[self.arch] if new[name] != old[name] % (1 << 64)}
        assert changed <= self.lifted.writes, "an unknown write"
        if self.is_in_it_block:
            assert new["nzcv"] == old["nzcv"] or self.lifted.sets_flags, "the flags"

    def check_flow(self):
        lifted, following = self.lifted, CODE + len(self.code)
        if lifted.flow == "next":
            self.expect("pc", following)
        elif lifted.distance is not None:
            ends = [self.address + lifted.distance, *[following] * (lifted.flow == "branch")]
            if lifted.condition is not None:
                ends = [ends[not holds(lifted.condition, self.old("nzcv"))]]
            assert self.after.registers["pc"] in [end % (1 << self.bits) for end in ends], "target"
        elif lifted.through != "pc" and lifted.effect is None:
            target = self.old(lifted.through)
            assert (self.after.registers["pc"] - target) % (1 << 48) in (0, (1 << 48) - 1), "target"

    def check_move(self, move):
        constant = move.constant * (VECTOR_LENGTH // 8 if move.scalable else 1)
        value = (self.old(move.source) & move.keep) + self.term(move.addend) + constant
        assert move.target in self.lifted.writes
        self.expect(move.target, value)

    def check_compare(self, compare):
        bits = 32 if self.arch == "arm" or self.code[3] < 0x80 else 64
        other = self.old(compare.other) if isinstance(compare.other, str) else compare.other
        left, right = self.old(compare.register) % (1 << bits), other % (1 << bits)
        assert holds(9, self.after.registers["nzcv"]) == (left <= right), "the comparison"
        for value in (right - 1, right, right + 1):
            start = stepper(self.arch).start({compare.register: value % (1 << bits)}, self.start)
            assert holds(0, self.run(start).registers["nzcv"]) == (value == right), "the constant"

    def check_access(self, access):
        unit = VECTOR_LENGTH // 8 if access.scalable else 1
        base = self.old("pc") & -4 if access.base == "pc" else self.old(access.base)
        address = (base + access.offset * unit + self.term(access.indexed)) % (1 << self.bits)
        size = access.size * unit
        if access.write_back:
            self.expect(access.base, base + self.term(access.write_back))
        if not access.load:
            first = address % MEMORY_SIZE
            old, new = (each.memory[first:] + each.memory[:first] for each in self.both_ends)
            assert old[size:] == new[size:], "the extent of the store"
        each = size // (len(access.registers) or 1)
        for number, name in enumerate(access.registers):
            home, known = architecture(self.arch).homes.get(name, name), min(each, 8)
            data = int.from_bytes(self.after.read(address + number * each, known), "little")
            if home.startswith("p") and home != "pc":
                continue
            if not access.load:
                assert data == self.old(home) % (1 << 8 * known), f"the store of {name}"
            elif name:
                self.expect(home, extended(data, 8 * known, access.signed))

    @property
    def both_ends(self):
        return self.before, self.after

    def check_reads(self):
        """With other values in all other registers, the results come out the same."""
        written = self.lifted.writes.intersection(REGISTERS[self.arch])
        if not written or self.lifted.text.startswith(("mrc", "mrrc", "mrs")):  # may read a timer
            return
        sources = [*self.lifted.reads.intersection(REGISTERS[self.arch]), *written, "nzcv"]
        other = stepper(self.arch).start({n: self.old(n) for n in sources}, starts(self.arch)[0])
        again = self.run(other).registers
        assert all(again[name] == self.after.registers[name] for name in written), "the sources"


def holds(condition, nzcv):
    n, z, c, v = (bool(nzcv >> bit & 1) for bit in (3, 2, 1, 0))
    is_true = [z, c, n, v, c and not z, n == v, n == v and not z, True][condition // 2]
    return is_true != (condition % 2 == 1)


@pytest.mark.parametrize("arch", ARCHES)
def test_random_instructions_do_what_the_lifter_says(arch):
    lift, counts, faults = architecture(arch).lift, Counter(), {}
    for number, raw in enumerate(random_instructions(arch, how_many(5000), "lift")):
        lifted = lift(raw)
        counts.update(generated=1, decoded=lifted.flow != "invalid")
        if lifted.flow in ("invalid", "opaque") or lifted.governs or not can_run(lifted.text):
            continue
        trial = Trial(arch, raw, starts(arch)[1 + number % (STARTS - 1)])
        if trial.after:
            counts.update(["ran", type(lifted.effect).__name__])
            try:
                trial.check()
            except (AssertionError, KeyError) as error:
                cause = str(error).partition("\n")[0]
                faults[lifted.text.split()[0], cause[:12]] = f"{raw.hex()} {lifted.text}: {cause}"
    print(dict(counts))
    assert not faults, "\n".join(faults.values())
    assert min(counts["ran"] // 8, counts["Move"], counts["Access"]) > counts["generated"] // 40


@pytest.mark.parametrize("arch", ARCHES)
def test_any_bytes_are_lifted(arch):
    chance, lift = random.Random(arch), architecture(arch).lift
    for size in range(5):
        for raw in {chance.randbytes(size) for _ in range(how_many(3000))}:
            is_whole = size == 4 or (arch == "arm" and size > 1 and raw[1] < 0xE8)
            lifted = lift(raw)
            assert lifted.size <= size
            assert is_whole or lifted.flow == "invalid"


@pytest.mark.parametrize(
    "word",
    [
        pytest.param("23ed972f", id="vstr fpscr, [r3, #-92]!"),
        pytest.param("42f80d00", id="str.w r0, [r2, sp]"),
        pytest.param("04e962cc", id="stmdb r4, {r1, r5, r6, r10, r11, lr, pc}"),
    ],
)
def test_what_the_arm_arm_gives_no_meaning_is_not_followed(word):
    assert architecture("arm").lift(bytes.fromhex(word)).flow in ("opaque", "invalid")


def test_a_template_gives_what_the_text_does():
    lift, from_templates = architecture("arm64").lift, 0
    for raw in set(random_instructions("arm64", count := how_many(5000), "templates")):
        quick, general = lift.__wrapped__(raw), lift_text(raw)
        from_templates += not isinstance(quick.disassembly, str)
        assert quick.text == general.text
        assert [getattr(quick, f) for f in FIELDS] == [getattr(general, f) for f in FIELDS]
    assert from_templates > count // 10


def test_the_screen_lets_nothing_through():
    arm64 = architecture("arm64")
    for raw in random_instructions("arm64", how_many(10_000), "screen"):
        lifted = arm64.lift(raw)
        names = set(lifted.writes)
        match lifted.effect:
            case Move(source=source, addend=addend) if not lifted.text.startswith("adrp"):
                names |= {source, addend and addend.register}
            case Access(base=base, registers=registers, indexed=index):
                names.add(index and index.register)
                names |= {base, *(arm64.homes.get(name) for name in registers)}
            case Fill(base):
                names.add(base)
        if lifted.flow == "opaque":  # of those, only unpredictable loads and stores are screened
            named = re.findall(r"\b(?:[xw]\d+|sp)\b", lifted.text)
            names = {name.replace("w", "x") for name in named}
        names -= {None}
        if lifted.flow != "invalid":
            is_unpredictable = lifted.flow == "opaque" and PLAIN_ACCESS.match(lifted.text)
            is_special = (lifted.flow != "next" and not is_unpredictable) or "pc" in names
            needed = EVERYTHING if is_special else sum(arm64.bits.get(n, 1 << 99) for n in names)
            assert not needed & ~arm64.touches(raw), f"{raw.hex()} {lifted.text}"
