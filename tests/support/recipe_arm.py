"""Random Thumb-2 frames. The codes follow Microsoft's specification, not jitunwind's tables."""

import struct

from tests.support.recipe import PROBE, TAIL_TARGET, Exit, Op, Recipe, code

RUNTIME = ["lsls r4, r4, #2", "bx lr", "bx lr", "nop"]  # __chkstk turns words into bytes
FILLER = ["mov r3, r2", "eor.w r2, r3, r0", "nop", "movw r3, #59392", "ldr r2, [r0]"]
ALLOCA = ["ldr r2, [r0]", "adds r2, #1", "sub.w sp, sp, r2, lsl #3"]
LOAD_EXIT = "ldr r2, [r0]"
COMPARE_EXIT = "cmp r2, #{}"
LOAD_CALLEE = ["ldr r3, [r0, #4]", "cmp r3, #0"]
CALL = ["adds r0, #12", "blx r3", "subs r0, #12"]

LR, PC = 14, 15
NOP16, NOP32 = code(0xFB), code(0xFC)
NEAR_MISSES = ["wide push", "wide sub", "folded", "hole", "nop", "both banks"]


def overwrite(register):
    return f"vmov {register}, r0, r0" if register[0] == "d" else f"add.w {register}, r0, #1"


def branch(condition, distance):
    """A forward b<cond>.w. Keystone gets the target of this one wrong."""
    high, low = divmod((distance - 4) // 2, 1 << 11)
    return struct.pack("<HH", 0xF000 | condition << 6 | high, 0x8000 | low)


def recipe(rng, exit_count):
    frame = _Frame(rng)
    style = rng.choices(["canonical", "near miss", "free", "leaf"], [27, 15, 55, 3])[0]
    frame.traits.add(style)
    if style == "free":
        _free(frame, rng)
    elif style != "leaf":
        _canonical(frame, rng, rng.choice(NEAR_MISSES) if style == "near miss" else None)
    exact = style in ("canonical", "near miss")
    return frame.finish(1 if exact and rng.random() < 0.8 else exit_count, exact)


def _canonical(frame, rng, miss):
    """The template of the packed form, but for one optional difference."""
    floats, link = rng.random() < 0.3, rng.random() < 0.8
    chained = link and rng.random() < 0.4
    registers = set() if floats else set(range(4, rng.randint(5, 12)))
    registers |= {"folded": {2, 3}, "hole": {9}}.get(miss, set())
    registers |= {11, LR} if chained else {LR} if link else set()
    if rng.random() < 0.25:
        frame.home()
    frame.push(registers, wide=miss == "wide push")
    if chained:
        frame.chain()
    if miss == "nop":
        frame.prolog.append(Op("nop", NOP16))
    if (floats and rng.random() < 0.8) or miss == "both banks":
        frame.vpush(8, rng.randint(8, 15))
    words = rng.choice([0, 0, 1, 2, 127, 128, 1011, 1012, rng.randint(1, 200)])
    frame.allocate(4 * words, wide=miss == "wide sub")


def _free(frame, rng):
    """Any registers in one or two pushes, any frame register, and then any kind of locals."""
    if rng.random() < 0.2:
        frame.home()
    pool = rng.choice([range(2, 8), range(2, 13), range(4, 12)])
    registers = {n for n in pool if rng.random() < 0.6} | ({LR} if rng.random() < 0.85 else set())
    later = {n for n in registers if 8 <= n < LR} if rng.random() < 0.2 else set()
    frame.push(registers - later, wide=rng.random() < 0.2)
    frame.push(later)
    if rng.random() < 0.2:
        frame.prolog.append(rng.choice([Op("mov r3, r2", NOP16), Op("movw r3, #1", NOP32)]))
    candidates = sorted(registers & set(range(5, 12)))
    fp = rng.choice(candidates) if candidates and rng.random() < 0.5 else None
    if fp and rng.random() < 0.3:
        frame.set_fp(fp)
    for low, high, chance in [(8, 15, 0.4), (16, 31, 0.1)]:
        if rng.random() < chance:
            first = rng.choice([low, rng.randint(low, high)])
            frame.vpush(first, rng.randint(first, high))
    if fp and frame.fp is None:
        frame.set_fp(fp)
    kind = rng.choice(["none", "small", "small", "large", "register", "probe"])
    large = rng.randint(1, 255) << rng.choice([6, 12])  # fits one instruction's immediate
    if kind == "small":
        frame.allocate(4 * rng.choice([rng.randint(1, 127), rng.randint(128, 1023)]))
    elif kind == "large":
        frame.allocate(large)
    elif kind == "register":
        frame.allocate_through_register(large, probe=False)
    elif kind == "probe" and {4, LR} <= registers:
        frame.allocate_through_register(large, probe=True)


class _Frame:
    """Collects a prolog, and the steps that undo it."""

    def __init__(self, rng):
        self.rng = rng
        self.prolog = []
        self.undo = []  # in the prolog's order, without the homing and the first push
        self.homed = False
        self.first_push = None  # its registers and whether it is wide: each exit pops it anew
        self.saved = []
        self.fp = None
        self.fp_index = None  # where undo takes sp from the frame register
        self.anchored = False  # whether the body may move sp
        self.traits = set()

    def home(self):
        self.traits.add("homed")
        self.homed = True
        self.prolog.append(Op("push {r0, r1, r2, r3}", self.rng.choice([code(4), code(0xEC0F, 2)])))

    def push(self, registers, wide=False):
        if not registers:
            return
        self.prolog.append(self._transfer("push", registers, wide))
        if self.first_push:
            self.undo.append(self._transfer("pop", registers, wide))
        else:
            self.first_push = registers, wide
        self.saved += map(_name, sorted(registers))

    def chain(self):
        """Point r11 at its own slot. The unwinder does not need it, so its code is a nop."""
        below = 4 * sum(n < 11 for n in self.first_push[0])
        self.fp = "r11"
        self.prolog.append(Op(f"add.w r11, sp, #{below}", NOP32) if below else _SHORT_CHAIN)

    def set_fp(self, number):
        self.fp, self.fp_index, self.anchored = _name(number), len(self.undo), True
        self.prolog.append(Op(f"mov {self.fp}, sp", code(0xC0 | number)))
        self.undo.append(Op(f"mov sp, {self.fp}", code(0xC0 | number)))

    def vpush(self, first, last):
        names = [f"d{n}" for n in range(first, last + 1)]
        raw = code((0xF500 if first < 16 else 0xF600) | first % 16 << 4 | last % 16, 2)
        if first == 8 and self.rng.random() < 0.8:
            raw = code(0xE0 | last - 8)
        self.prolog.append(Op(f"vpush {{{', '.join(names)}}}", raw))
        self.undo.append(Op(f"vpop {{{', '.join(names)}}}", raw))
        self.saved += names
        self.anchored = False  # an unwinder finds these through sp

    def allocate(self, size, wide=False):
        if size:
            wide = wide or size > 508
            operands = f"{'w' if size < 4096 else '.w'} sp, sp" if wide else " sp"
            self.prolog.append(Op(f"sub{operands}, #{size}", _alloc(size, wide)))
            self.undo.append(Op(f"add{operands}, #{size}", _alloc(size, wide)))

    def allocate_through_register(self, size, probe):
        self.traits.add("probe" if probe else "register allocation")
        load = Op(f"mov.w r12, #{size}", NOP32)
        if probe:
            self.prolog += [Op(f"mov.w r4, #{size // 4}", NOP32), Op(f"bl @{PROBE}", NOP32)]
        else:
            self.prolog.append(load)
        self.prolog.append(Op(f"sub.w sp, sp, {'r4' if probe else 'r12'}", _alloc(size, True)))
        self.undo += [Op("add sp, r12", _alloc(size, False)), load]

    def finish(self, exit_count, exact):
        alloca = self.anchored and self.rng.random() < 0.5
        return Recipe(
            prolog=self.prolog,
            exits=[self._exit(exact, alloca) for _ in range(exit_count)],
            overwritable=[name for name in self.saved if name != self.fp],
            alloca=alloca,
            traits=self.traits,
        )

    def _exit(self, exact, alloca):
        rng, steps, lead_in = self.rng, list(self.undo), []
        if self.fp_index is not None:
            ways = ["from fp", "in the body"] * self.anchored + ["mirror", "from sp"] * (not alloca)
            way = rng.choice(ways)
            if way == "from sp":
                del steps[self.fp_index]
            elif way != "mirror":
                del steps[self.fp_index + 1 :]
                if way == "in the body":
                    lead_in.append(steps.pop().text)
        if not exact and steps and rng.random() < 0.3:
            nop = rng.choice([Op("mov r3, r2", NOP16), Op("movw r3, #2", NOP32)])
            steps.insert(rng.randrange(len(steps)), nop)
        ending = self._ending()
        if ending[-1].text.startswith(("b.w", "bx r1")):
            self.traits.add("tail call")
        if ending[-1].text == "bx r1":
            lead_in.insert(0, "ldr r1, [r0, #8]")
        return Exit(lead_in, [*reversed(steps), *ending])

    def _ending(self):
        """Undo the first push and the homing, and leave."""
        registers, wide = self.first_push or (set(), False)
        loads_pc = LR in registers and self.rng.random() < 0.7
        if loads_pc:
            registers = registers - {LR} if self.homed else registers - {LR} | {PC}
        ops = [self._transfer("pop", registers, wide)] if registers else []
        if self.homed:
            ops.append(_UNHOME_AND_RETURN if loads_pc else Op("add sp, #16", code(4)))
        if not loads_pc:
            ops.append(Op(self.rng.choice(["bx lr", "bx lr", "bx r1", f"b.w @{TAIL_TARGET}"])))
        return ops

    def _transfer(self, mnemonic, registers, wide):
        """A push or a pop, with the short code where there is one, mostly."""
        wide = wide or not registers <= {*range(8), LR if mnemonic == "push" else PC}
        names = ", ".join(map(_name, sorted(registers)))
        text = f"{mnemonic}{'.w' * wide} {{{names}}}"
        if wide and len(registers) == 1:
            text = f"str {names}, [sp, #-4]!" if mnemonic == "push" else f"ldr {names}, [sp], #4"
        plain = sorted(registers - {LR, PC})
        link = len(plain) < len(registers)
        is_range = plain and plain == list(range(4, plain[-1] + 1))
        if is_range and plain[-1] // 4 == 1 + wide and self.rng.random() < 0.8:
            return Op(text, code(0xD0 | wide << 3 | link << 2 | plain[-1] % 4))
        if wide and not plain and self.rng.random() < 0.5:
            return Op(text, code(0xEF01, 2))
        mask = sum(1 << n for n in plain)
        return Op(text, code((0x8000 | link << 13 if wide else 0xEC00 | link << 8) | mask, 2))


_SHORT_CHAIN = Op("mov r11, sp", NOP16)
_UNHOME_AND_RETURN = Op("ldr pc, [sp], #20", code(0xEF05, 2))


def _name(number):
    return {LR: "lr", PC: "pc"}.get(number, f"r{number}")


def _alloc(size, wide):
    words = size // 4
    if words < (1024 if wide else 128):
        return code(0xE800 | words, 2) if wide else code(words)
    if words < 0x10000:
        return code((0xF90000 if wide else 0xF70000) | words, 3)
    return code((0xFA000000 if wide else 0xF8000000) | words, 4)
