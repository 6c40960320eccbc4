"""Random ARM64 frames. The codes follow Microsoft's specification, not jitunwind's tables."""

from typing import NamedTuple

from tests.support.recipe import PROBE, TAIL_TARGET, Exit, Op, Recipe, code

RUNTIME = ["ret", "ret"]
FILLER = ["add x9, x9, #1", "eor x10, x9, x0", "nop", "mul x11, x9, x9", "ldr x12, [x0]"]
ALLOCA = ["ldr x9, [x0]", "add x9, x9, #1", "sub sp, sp, x9, lsl #4"]
LOAD_EXIT = "ldr x9, [x0]"
COMPARE_EXIT = "cmp x9, #{}"
LOAD_CALLEE = ["ldr x10, [x0, #8]", "cmp x10, #0"]
CALL = ["add x0, x0, #24", "blr x10", "sub x0, x0, #24"]

NOP = code(0xE3)
NEAR_MISSES = ["homed", "gap", "order", "registers", "nop", "two steps", "sub first", "mov sp"]


def overwrite(register):
    number = 30 if register == "lr" else int(register[1:])
    return f"fmov d{number}, x0" if register[0] in "dq" else f"add {register}, x0, #{number}"


def branch(condition, distance):
    """A forward b.cond."""
    return (0x54000000 | distance // 4 << 5 | condition).to_bytes(4, "little")


def recipe(rng, exit_count):
    frame = _Frame(rng)
    style = rng.choices(["canonical", "near miss", "free", "leaf"], [25, 20, 52, 3])[0]
    frame.traits.add(style)
    if style == "free":
        _free(frame, rng)
    elif style != "leaf":
        _canonical(frame, rng, rng.choice(NEAR_MISSES) if style == "near miss" else None)
    exact = style in ("canonical", "near miss")
    return frame.finish(1 if exact and rng.random() < 0.8 else exit_count, exact)


def _canonical(frame, rng, miss):
    """The template of the packed form, but for one optional difference."""
    chain = rng.choice(["none", "lr", "signed", "chained", "chained"])
    first = 21 if miss == "registers" else 19
    integers = [f"x{n}" for n in range(first, rng.randint(first, 29))] + ["lr"] * (chain == "lr")
    floats = [f"d{n}" for n in range(8, 8 + rng.choice([0, 0, 0, *range(1, 9)]))]
    groups = _in_pairs(integers) + _in_pairs(floats)
    if miss == "order" and len(groups) > 1:
        groups.insert(0, groups.pop())
    if chain == "signed":
        frame.sign()
    if groups:
        spare = {"homed": 64, "gap": 16}.get(miss, 0)
        used = frame.save_area(groups, spare, pre_index=miss != "sub first")
        for n in range(0, 8 if miss == "homed" else 0, 2):
            frame.nop(f"stp x{n}, x{n + 1}, [sp, #{used + 8 * n}]")
    if miss == "nop":
        frame.nop("mov x9, #1")
    size = 16 * rng.choice([0, 1, 2, 31, 32, 33, 255, 256, 257, rng.randint(1, 40), 300])
    chained = chain in ("signed", "chained")
    if miss == "two steps":
        frame.allocate(16)
    if chained and size <= 512:
        frame.save(("x29", "lr"), -max(size, 16))
    else:
        frame.allocate(min(size, 4080))
        frame.allocate(max(size - 4080, 0))
        if chained:
            frame.save(("x29", "lr"), 0)
    if chained:
        frame.set_fp(0)
    frame.mirror_fp = miss == "mov sp"


def _free(frame, rng):
    """Any registers in any order, in one or two save areas, and then any kind of locals."""
    if rng.random() < 0.2:
        frame.sign()
    groups = _random_groups(rng, "x", 19, 28) + _random_groups(rng, "dddq", 8, 15)
    if rng.random() < 0.2:
        groups += _random_groups(rng, "x", 2, 7) + _random_groups(rng, "dq", 16, 19)
    if rng.random() < 0.3:
        rng.shuffle(groups)
    link = rng.choice([None, ("lr",), ("x29", "lr"), ("x29", "lr"), ("x29", "lr")])
    if link:
        groups.insert(rng.choice([0, len(groups)]), link)
    split = rng.choice([0, rng.randint(0, len(groups))])
    wants_fp = link == ("x29", "lr") and rng.random() < 0.8
    for area in filter(None, [groups[:split], groups[split:]]):
        frame.save_area(area, rng.choice([0, 0, 16, 96, 240]), pre_index=rng.random() < 0.75)
        if rng.random() < 0.15:
            frame.nop(rng.choice(["nop", "mov x9, #1", "add x10, x0, x1"]))
        if wants_fp and link in area:
            frame.set_fp(rng.choice([0, frame.offsets["x29"]]))
    kind = rng.choice(["none", "small", "small", "large", "register", "probe"])
    if kind == "small":
        frame.allocate(16 * rng.randint(1, 255))
    elif kind == "large":
        frame.allocate(4096 * rng.choice([1, 4, 7, 8, 300]))
        frame.allocate(16 * rng.randint(0, 40))
    elif kind == "register":
        frame.allocate_through_register(16 * rng.randint(256, 4095))
    elif kind == "probe" and link:
        frame.allocate_with_probe(16 * rng.choice([256, 2047, 2048, rng.randint(256, 0xFFFF)]))


def _in_pairs(registers):
    return [tuple(registers[i : i + 2]) for i in range(0, len(registers), 2)]


def _random_groups(rng, banks, first, last):
    bank, groups = rng.choice(banks), []
    number = rng.choice([first, first, rng.randint(first, last)])
    while number <= last and rng.random() < 0.7:
        count = 2 if number < last and rng.random() < 0.75 else 1
        groups.append(tuple(f"{bank}{number + i}" for i in range(count)))
        number += count + (rng.random() < 0.15)
    return groups


class _Save(NamedTuple):
    """A store to the stack. A negative offset is pre-indexed."""

    registers: tuple[str, ...]
    offset: int

    @property
    def bank(self):
        return self.registers[0][0].replace("l", "x")

    @property
    def number(self):
        return 30 if self.registers[0] == "lr" else int(self.registers[0][1:])

    @property
    def size(self):
        return len(self.registers) * (16 if self.bank == "q" else 8)

    @property
    def is_classic(self):
        return self.number >= 19 if self.bank == "x" else self.bank == "d" and self.number < 16

    def follows(self, other):
        """Whether save_next, after the other store, stands for this one."""
        return (
            isinstance(other, _Save)
            and len(self.registers) == len(other.registers) == 2
            and "lr" not in self.registers + other.registers
            and (self.bank, self.is_classic) == (other.bank, other.is_classic)
            and (self.number, self.offset) == (other.number + 2, max(other.offset, 0) + other.size)
        )

    def text(self, load):
        mnemonic = ("ld" if load else "st") + "rp"[len(self.registers) - 1]
        address = f"[sp, #{self.offset}]"
        if self.offset < 0:
            address = f"[sp], #{-self.offset}" if load else address + "!"
        return f"{mnemonic} {', '.join(self.registers)}, {address}"

    def code(self):
        pair, pre = len(self.registers) == 2, self.offset < 0
        if not self.is_classic:
            unit = 16 if pair or pre or self.bank == "q" else 8
            fields = pair << 14 | pre << 13 | self.number << 8 | "xdq".index(self.bank) << 6
            return code(0xE70000 | fields | abs(self.offset) // unit - pre, 3)
        z = abs(self.offset) // 8 - pre
        x = self.number - (19 if self.bank == "x" else 8)
        if self.registers == ("x29", "lr"):
            return code((0x80 if pre else 0x40) | z)
        if self.registers == ("x19", "x20") and -248 <= self.offset < 0:
            return code(0x20 | z + 1)
        if self.registers[1:] == ("lr",):
            return code(0xD600 | x // 2 << 6 | z, 2)
        if pre and not pair:
            return code({"x": 0xD400, "d": 0xDE00}[self.bank] | x << 5 | z, 2)
        opcodes = {"x": (0xD000, 0xC800, 0xCC00), "d": (0xDC00, 0xD800, 0xDA00)}[self.bank]
        return code(opcodes[pair + pre] | x << 6 | z, 2)


class _Frame:
    """Collects a prolog, and the steps that undo it."""

    def __init__(self, rng):
        self.rng = rng
        self.prolog = []  # of Op and _Save
        self.undo = []  # the same, still in the prolog's order
        self.offsets = {}  # of each saved register, in its save area
        self.fp_index = None  # where undo takes sp from x29
        self.mirror_fp = False
        self.uses_save_next = rng.random() < 0.4
        self.traits = set()

    def nop(self, text):
        self.prolog.append(Op(text, NOP))

    def sign(self):
        self.traits.add("pac")
        self.prolog.append(Op("hint #27", code(0xFC)))  # pacibsp, which keystone cannot spell
        self.undo.append(Op("hint #31", code(0xFC)))  # autibsp

    def save(self, registers, offset):
        self.prolog.append(_Save(registers, offset))
        if -offset < 256 * len(registers):
            self.undo.append(_Save(registers, offset))
        else:  # post-indexing does not reach as far as pre-indexing
            self.undo += [Op(f"add sp, sp, #{-offset}", _alloc(-offset)), _Save(registers, 0)]
        self.offsets.update(dict.fromkeys(registers, max(offset, 0)))

    def save_area(self, groups, spare, pre_index):
        """Allocate room for the groups and store them from the bottom. Returns the bytes used."""
        saves, used = [], 0
        for group in groups:
            save = _Save(group, used)
            saves.append(save if save.is_classic else _Save(group, _align(used)))
            used = saves[-1].offset + save.size
        size = _align(used) + spare
        first = groups[0]
        has_no_pre_indexed_code = first[1:] == ("lr",) and first[0] != "x29"
        if pre_index and not has_no_pre_indexed_code and size <= 256 * len(first):
            saves[0] = _Save(first, -size)
        else:
            self.allocate(size)
        for save in saves:
            self.save(*save)
        return used

    def set_fp(self, offset):
        self.fp_index = len(self.undo)
        raw = code(0xE200 | offset // 8, 2) if offset else code(0xE1)
        self.prolog.append(Op(f"add x29, sp, #{offset}", raw))
        self.undo.append(Op(f"sub sp, x29, #{offset}" if offset else "mov sp, x29", raw))

    def allocate(self, size):
        if size:
            self.prolog.append(Op(f"sub sp, sp, #{size}", _alloc(size)))
            self.undo.append(Op(f"add sp, sp, #{size}", _alloc(size)))

    def allocate_through_register(self, size):
        self.traits.add("register allocation")
        self.nop(f"mov x8, #{size}")
        self.prolog.append(Op("sub sp, sp, x8", _alloc(size)))
        self.undo += [Op("add sp, sp, x17", _alloc(size)), Op(f"mov x17, #{size}", NOP)]

    def allocate_with_probe(self, size):
        self.traits.add("probe")
        self.nop(f"mov x15, #{size // 16}")
        self.nop(f"bl @{PROBE}")
        self.prolog.append(Op("sub sp, sp, x15, lsl #4", _alloc(size)))
        parts = filter(None, [size & 0xFFF, size & ~0xFFF])
        self.undo += [Op(f"add sp, sp, #{part}", _alloc(part)) for part in parts]

    def finish(self, exit_count, exact):
        has_fp = self.fp_index is not None
        # An unwinder finds whatever was stored after x29 was set through sp, so sp must stay.
        anchored = has_fp and not any(isinstance(s, _Save) for s in self.undo[self.fp_index :])
        alloca = anchored and not exact and self.rng.random() < 0.5
        return Recipe(
            prolog=self._ops(self.prolog, load=False),
            exits=[self._exit(exact, anchored, alloca) for _ in range(exit_count)],
            overwritable=[name for name in self.offsets if not (has_fp and name == "x29")],
            alloca=alloca,
            traits=self.traits,
        )

    def _exit(self, exact, anchored, alloca):
        rng, steps, lead_in = self.rng, list(self.undo), []
        if self.fp_index is not None:
            ways = ["from fp", "in the body"] * anchored + ["mirror", "from sp"] * (not alloca)
            way = ["from sp", "mirror"][self.mirror_fp] if exact else rng.choice(ways)
            if way == "from sp":
                del steps[self.fp_index]
            elif way != "mirror":
                del steps[self.fp_index + 1 :]
                if way == "in the body":
                    lead_in.append(steps.pop().text)
        if not exact and len(steps) > 1 and rng.random() < 0.4:
            at = rng.randrange(1, len(steps))
            if all(isinstance(s, _Save) and s.offset >= 0 for s in steps[at - 1 : at + 1]):
                steps.insert(at - 1, steps.pop(at))
            else:
                steps.insert(at, Op("mov x9, #2", NOP))
        ending = rng.choice(["ret", "ret", "ret", f"b @{TAIL_TARGET}", "br x16"])
        if ending != "ret":
            self.traits.add("tail call")
        if ending == "br x16":
            lead_in.insert(0, "ldr x16, [x0, #16]")
        return Exit(lead_in, [*reversed(self._ops(steps, load=True)), Op(ending)])

    def _ops(self, steps, load):
        ops = []
        for previous, step in zip([None, *steps], steps, strict=False):
            if isinstance(step, _Save):
                is_next = self.uses_save_next and step.follows(previous)
                step = Op(step.text(load), code(0xE6) if is_next else step.code())
            ops.append(step)
        return ops


def _align(size):
    return (size + 15) & ~15


def _alloc(size):
    units = size // 16
    if units < 32:
        return code(units)
    return code(0xC000 | units, 2) if units < 2048 else code(0xE0000000 | units, 4)
