"""Seeded, runnable functions whose frames keep to no platform's habits.

A function takes the address of two words, and preserves it. The bits of the first word choose the
path. The second is a function, which each call passes the next two words. The body overwrites what
it has saved, so an unwinder gets a caller's value only from the right place.

A frame is a stack of layers, each with the instructions that build it and those that remove it.
A layer can be added at any point of any path, and an exit removes all that are there.
"""

import random
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from jitunwind.asm import Assembler
from tests.support.emulate import CALLEE_SAVED

PATH_BITS = 24
TRAITS = {
    "arm": {
        "a call last",
        "a call that never returns",
        "a frame on one path",
        "alloca",
        "another frame pointer",
        "landing pad",
    }
}
TRAITS["arm64"] = TRAITS["arm"] | {
    *("BTI", "key A", "key B", "retaa", "retab"),
    *("a save after x29", "kept in a register", "probe loop", "realigned"),
    *("jump table", "subroutine", "tail call", "a jump that stays"),
    *("frees its arguments", "its callee frees arguments", "preserved"),
    *("entries", "outermost", "parent"),
}


@dataclass(frozen=True, repr=False, eq=False)
class Program:
    """A function, and after it the side exits that start inside its frames. Places are offsets."""

    arch: str
    seed: int
    source: str
    code: bytes
    traits: frozenset[str]
    parts: tuple[range, ...]
    side_exits: dict[int, int]  # the start of a later part, to the branch that leads there
    entries: tuple[int, ...]
    preserved: tuple[str, ...] | None
    outermost: bool
    frees: int  # bytes of its own stack arguments
    helper_calls: dict[int, int]  # a call, to the bytes of arguments that its callee frees
    landing_pads: dict[int, int]  # by their calls
    never_return: frozenset[int]  # calls
    jumps: dict[int, str | tuple[int, ...]]  # the truth about each computed jump and unusual call
    untold: frozenset[int]  # jumps of which the JIT says only that they stay

    def __repr__(self):
        return f"program({self.arch!r}, {self.seed})"


@cache
def program(arch, seed):
    return {"arm64": _Arm64, "arm": _Thumb}[arch](seed).finish()


def programs(arch, seeds):
    """Those of a range of seeds, and each later one that has a trait which none before it had."""
    chosen = [program(arch, seed) for seed in seeds]
    missing = TRAITS[arch].difference(*(each.traits for each in chosen))
    for seed in range(seeds.stop, seeds.stop + 1000):
        if missing and missing & (each := program(arch, seed)).traits:
            chosen.append(each)
            missing -= each.traits
    return chosen


class Layer(NamedTuple):
    build: list[str]
    remove: list[str]


@dataclass(frozen=True)
class Frame:
    layers: tuple[Layer, ...] = ()
    saved: frozenset[str] = frozenset()
    busy: frozenset[str] = frozenset()  # registers that the frame itself needs
    depth: int | None = 0  # of sp below the caller's, if it is fixed
    pointer: tuple[str, int] | None = None  # the frame pointer and its depth
    has_record: bool = False  # the frame pointer points at its own saved value and the link's
    may_call: bool = True  # False while a caller's value is in a register that calls destroy

    def plus(self, build, remove, *, grows=0, saves=(), uses=(), **changes):
        return replace(
            self,
            layers=(*self.layers, Layer(build, remove)),
            saved=self.saved | {*saves},
            busy=self.busy | {*uses},
            **{"depth": None if self.depth is None else self.depth + grows} | changes,
        )


@dataclass
class _Notes:
    """What a Program has, by labels."""

    side_exits: dict = field(default_factory=dict)
    entries: list = field(default_factory=list)
    helper_calls: dict = field(default_factory=dict)
    landing_pads: dict = field(default_factory=dict)
    never_return: list = field(default_factory=list)
    jumps: dict = field(default_factory=dict)
    untold: list = field(default_factory=list)


class _Writer:
    """Control flow. A subclass has the instructions, the layers, and more statements and exits."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(f"any frame {self.arch} {seed}")
        self.lines, self.traits, self.notes, self.labels = [], set(), _Notes(), 0
        self.out_of_line, self.side_exits = [], []
        self.preserved, self.outermost, self.frees = None, False, 0
        self.budget = self.rng.choice([4, 8, 16, 24])

    def finish(self):
        self.choose_convention()
        self.emit(*self.first_instructions())
        self.run_to_exit(Frame())
        self.write_out_of_line()
        while self.side_exits:
            label, frame = self.side_exits.pop(0)
            self.emit(f"{label}:")
            self.budget = 3
            self.run_to_exit(frame)
            self.write_out_of_line()
        return self.assemble()

    def assemble(self):
        assembler, source, notes = Assembler(self.arch), "\n".join(self.lines), self.notes
        assembler.emit(source)
        code = assembler.finish()

        def at(label):
            return assembler.offset(assembler.label(label))

        starts = [0, *map(at, notes.side_exits)]
        return Program(
            self.arch,
            self.seed,
            source,
            code,
            frozenset(self.traits),
            tuple(map(range, starts, [*starts[1:], len(code)])),
            {at(part): at(branch) for part, branch in notes.side_exits.items()},
            tuple(map(at, notes.entries)),
            self.preserved,
            self.outermost,
            self.frees,
            {at(call): size for call, size in notes.helper_calls.items()},
            {at(call): at(pad) for call, pad in notes.landing_pads.items()},
            frozenset(map(at, notes.never_return)),
            {
                at(jump): where if isinstance(where, str) else tuple(map(at, where))
                for jump, where in notes.jumps.items()
            },
            frozenset(map(at, notes.untold)),
        )

    def choose_convention(self):
        pass

    def first_instructions(self):
        return []

    def emit(self, *lines):
        self.lines += lines

    def label(self):
        self.labels += 1
        return f"L{self.labels}"

    def mark(self, *lines):
        """Writes these lines, and returns a label of the first."""
        self.emit(f"{(label := self.label())}:", *lines)
        return label

    def chance(self, probability, trait=None):
        if (happens := self.rng.random() < probability) and trait:
            self.traits.add(trait)
        return happens

    def bit(self):
        return self.rng.randrange(PATH_BITS)

    def write_out_of_line(self):
        while self.out_of_line:
            label, write = self.out_of_line.pop(0)
            self.emit(f"{label}:")
            write()
        if self.notes.never_return and self.lines[-2] == f"{self.notes.never_return[-1]}:":
            self.traits.add("a call last")

    def later(self, write):
        self.out_of_line.append((label := self.label(), write))
        return label

    def kept(self):
        return CALLEE_SAVED[self.arch] if self.preserved is None else self.preserved

    def unsaved(self, frame, bank):
        """The registers of one bank that can still be saved, in a random order."""
        names = sorted({*self.kept(), self.link, self.frame_pointer} - frame.saved)
        names = [name for name in names if (name[0] == "d") == (bank == "d")]
        return self.rng.sample(names, len(names))

    def grow(self, frame, count):
        for _ in range(count):
            if grown := self.rng.choice(self.layers())(frame):
                frame = self.enter(grown)
        return frame

    def enter(self, frame):
        self.emit(*frame.layers[-1].build)
        if self.chance(0.7):
            self.overwrite(frame)
        return frame

    def shrink(self, frame, outer):
        for layer in reversed(frame.layers[len(outer.layers) :]):
            self.emit(*layer.remove)

    def overwrite(self, frame):
        free = sorted((frame.saved | {*CALLEE_SAVED[self.arch]} - {*self.kept()}) - frame.busy)
        self.emit(*map(self.zero, self.rng.sample(free, min(len(free), 4))))

    def run_to_exit(self, frame):
        frame = self.grow(frame, self.rng.choice([0, 1, 2, 4, 6]) if self.budget > 0 else 0)
        self.statements(frame)
        if (self.outermost or self.chance(0.15)) and self.ready_to_call(frame):
            return self.call_and_never_return()
        if self.outermost:
            return self.emit(self.trap)
        self.shrink(frame, Frame())
        return self.leave()

    def statements(self, frame):
        for _ in range(self.rng.randint(1, 4)):
            self.budget -= 1
            choices = self.kinds_of_statement() if self.budget > 0 else [self.overwrite, self.call]
            self.rng.choice(choices)(frame)

    def kinds_of_statement(self):
        return [self.call, self.call, self.nest, self.choose, self.leave_early, self.loop]

    def nest(self, frame):
        inner = self.grow(frame, self.rng.randint(1, 3))
        self.statements(inner)
        self.shrink(inner, frame)

    def choose(self, frame):
        self.traits.add("a frame on one path")
        self.branch_maybe(joined := self.label())
        self.nest(frame)
        self.emit(f"{joined}:")

    def leave_early(self, frame):
        if self.chance(0.5):
            self.branch_maybe(self.later(lambda: self.run_to_exit(frame)))
        else:
            self.branch_maybe(stays := self.label())
            self.run_to_exit(frame)
            self.emit(f"{stays}:")

    def loop(self, frame):
        """Its backward branch is never taken, which no analysis can know."""
        top = self.mark()
        self.nest(frame)
        self.emit(self.branch_never.format(top))

    def ready_to_call(self, frame):
        """The frame, after saving whatever a call destroys. None if that cannot be done."""
        if not frame.may_call:
            return None
        for name in sorted({self.link, *self.kept()} - {*CALLEE_SAVED[self.arch]} - frame.saved):
            if frame.depth is None:
                return None
            frame = self.enter(self.push(frame, [name]))
        return frame

    def call(self, frame):
        if inner := self.ready_to_call(frame):
            self.emit(*self.before_call)
            call = self.mark(self.call_instruction)
            returned = self.mark()
            resumed = self.mark(self.after_call)
            if self.chance(0.15, "landing pad"):
                pad = self.later(lambda: self.landing_pad(inner, resumed))
                self.notes.landing_pads[call], self.notes.jumps[call] = pad, [returned, pad]
            self.shrink(inner, frame)

    def landing_pad(self, frame, resumed):
        self.overwrite(frame)
        if self.chance(0.5):
            self.emit(f"b {resumed}")
        else:
            self.emit(self.after_call)
            self.run_to_exit(frame)

    def call_and_never_return(self):
        self.traits.add("a call that never returns")
        self.emit(*self.before_call)
        self.notes.never_return.append(call := self.mark(self.call_instruction))
        self.notes.jumps[call] = "leaves"

    def set_pointer(self, frame):
        name = self.frame_pointer
        if frame.pointer or frame.depth is None or name in frame.busy:
            return None
        if name not in frame.saved:
            return self.push(frame, [name, *{self.link} - frame.saved])
        if others := self.spare(frame):
            name = others[0] if self.chance(0.1, "another frame pointer") else name
        offset = self.rng.choice([0, 0, 16]) if frame.depth >= 16 else 0
        build = f"add {name}, sp, #{offset}" if offset else f"mov {name}, sp"
        has_record = build == "mov x29, sp" and frame.layers[-1].build[0].startswith("stp x29, x30")
        pointer = name, frame.depth - offset
        return frame.plus([build], [], uses=[name], pointer=pointer, has_record=has_record)

    def spare(self, frame):
        """Saved integer registers that calls preserve, and that the frame does not need."""
        names = frame.saved & {*CALLEE_SAVED[self.arch]} & {*self.kept()} - frame.busy
        return sorted(name for name in names if name[0] != "d" and name != self.frame_pointer)

    def move_sp(self, frame, trait, build):
        """A layer that leaves sp at no fixed depth."""
        if not frame.pointer:
            return self.set_pointer(frame)
        name, depth = frame.pointer
        if frame.depth is None:
            return None
        self.traits.add(trait)
        return frame.plus(build, self.restore_sp(name, frame.depth - depth), depth=None)


class _Arm64(_Writer):
    arch, link, frame_pointer, trap = "arm64", "x30", "x29", "brk #1"
    before_call = ("ldr x16, [x0, #8]", "add x0, x0, #16")
    call_instruction, after_call, branch_never = "blr x16", "sub x0, x0, #16", "cbz x0, {}"

    def choose_convention(self):
        self.key = self.rng.choice("ab")
        if self.chance(0.12, "preserved"):
            names = [*CALLEE_SAVED["arm64"], "x13", "x14", "x15", "d16"]
            self.preserved = tuple(self.rng.sample(names, self.rng.choice([0, 3, 12, 20])))
        elif self.chance(0.05, "outermost"):
            self.outermost = True
        elif self.chance(0.1, "frees its arguments"):
            self.frees = self.rng.choice([16, 48])

    def first_instructions(self):
        if self.outermost:
            return ["mov x29, #0", "mov x30, #0"]
        return ["bti c"] if self.chance(0.2, "BTI") else []

    def zero(self, name):
        return f"fmov {name}, xzr" if name[0] == "d" else f"mov {name}, #{self.rng.randrange(99)}"

    def branch_maybe(self, label):
        self.emit("ldr x9, [x0]", f"tbz x9, #{self.bit()}, {label}")

    def restore_sp(self, pointer, distance):
        if distance < 4096:
            return [f"sub sp, {pointer}, #{distance}" if distance else f"mov sp, {pointer}"]
        pages, rest = divmod(distance, 4096)
        return [f"sub x9, {pointer}, #{pages}, lsl #12", f"sub sp, x9, #{rest}"]

    def leave(self):
        if self.frees:
            self.emit(f"add sp, sp, #{self.frees}")
        if self.lines[-1].startswith("auti") and self.chance(0.5, f"reta{self.key}"):
            self.lines[-1] = f"reta{self.key}"
        elif self.chance(0.2, "tail call"):
            self.emit("ldr x16, [x0, #8]")
            self.notes.jumps[self.mark("br x16")] = "leaves"
        else:
            self.emit("ret")

    def run_to_exit(self, frame):
        if not frame.layers and self.chance(0.3):
            frame = self.enter(self.sign(frame))
        super().run_to_exit(frame)

    # Layers. Each returns the grown frame, or None if it does not fit this one.

    def layers(self):
        usual = [self.push, self.push, self.store, self.set_pointer, self.set_pointer, self.alloca]
        return [*usual, *usual, self.locals, self.probe_loop, self.realign, self.copy, self.sign]

    def sign(self, frame):
        if frame.layers:
            return None
        self.traits.add(f"key {self.key.upper()}")
        return frame.plus([f"paci{self.key}sp"], [f"auti{self.key}sp"])

    def pick(self, frame):
        return self.unsaved(frame, self.rng.choice("xxd"))[: self.rng.choice([1, 2, 2])]

    def note_save(self, frame):
        if frame.pointer:
            self.traits.add("a save after x29")

    def push(self, frame, names=None):
        if frame.depth is None or not (names := names or self.pick(frame)):
            return None
        self.note_save(frame)
        size, registers = self.rng.choice([16, 16, 32, 96]), ", ".join(names)
        store, load = ("stp", "ldp") if len(names) == 2 else ("str", "ldr")
        remove = [f"{load} {registers}, [sp], #{size}"]
        if self.chance(0.2):
            remove = [f"{load} {registers}, [sp]", f"add sp, sp, #{size}"]
        return frame.plus(
            [f"{store} {registers}, [sp, #-{size}]!"], remove, grows=size, saves=names
        )

    def store(self, frame):
        """Makes room, saves into it in one order, and restores in another."""
        if frame.depth is None:
            return None
        count = self.rng.choice([1, 2, 3, 10])
        size, stores, loads, saved = 16 * count, [], [], frame.saved
        for offset in self.rng.sample(range(0, size, 16), count):
            if not (names := self.pick(replace(frame, saved=saved))):
                continue
            self.note_save(frame)
            saved, slot = saved | {*names}, f"[sp, #{offset}]"
            if frame.pointer and (distance := frame.depth + size - offset - frame.pointer[1]) < 256:
                slot = self.rng.choice([slot, f"[{frame.pointer[0]}, #-{distance}]"])
            operands = f"{'p' if len(names) == 2 else 'r'} {', '.join(names)}, {slot}"
            stores += [f"st{operands}", *map(self.zero, names[: self.rng.randint(0, 2)])]
            loads.insert(self.rng.randint(0, len(loads)), f"ld{operands}")
        build, remove = [f"sub sp, sp, #{size}", *stores], [*loads, f"add sp, sp, #{size}"]
        return frame.plus(build, remove, grows=size, saves=saved)

    def copy(self, frame):
        """Keeps a caller's value in another register."""
        names = self.unsaved(frame, "x")
        spare = [*self.spare(frame)[:1], *{"x11"} - frame.busy]
        if not names or not spare:
            return None
        self.traits.add("kept in a register")
        name, home = names[0], spare[0]
        may_call = frame.may_call and home != "x11"
        build, remove = [f"mov {home}, {name}", self.zero(name)], [f"mov {name}, {home}"]
        return frame.plus(build, remove, saves=[name], uses=[home], may_call=may_call)

    def locals(self, frame):
        size = self.rng.choice([16, 208, 4080, 8192, 40_000])
        if size == 40_000:
            build, remove = ([f"mov x9, #{size}", f"{op} sp, sp, x9"] for op in ("sub", "add"))
        else:
            build, remove = ([f"{op} sp, sp, #{size}"] for op in ("sub", "add"))
        return frame.plus([*build, "str xzr, [sp]"], remove, grows=size)

    def probe_loop(self, frame):
        """LLVM's."""
        self.traits.add("probe loop")
        size = 4096 * self.rng.randint(2, 5)
        build = [f"sub x9, sp, #{size}", "1: sub sp, sp, #4096", "str xzr, [sp]", "cmp sp, x9"]
        return frame.plus([*build, "b.ne 1b"], [f"add sp, sp, #{size}"], grows=size)

    def alloca(self, frame):
        build = ["ldr x9, [x0]", "and x9, x9, #0xf0", "add x9, x9, #16"]
        build += self.rng.choice(
            [["sub sp, sp, x9"], ["mov x10, sp", "sub x9, x10, x9", "mov sp, x9"]]
        )
        return self.move_sp(frame, "alloca", [*build, "str xzr, [sp]"])

    def realign(self, frame):
        build = ["sub x9, sp, #80", f"and sp, x9, #-{self.rng.choice([32, 256])}", "str xzr, [sp]"]
        return self.move_sp(frame, "realigned", build)

    # Statements

    def kinds_of_statement(self):
        rare = [self.switch, self.subroutine, self.pass_arguments, self.entry, self.side_exit]
        return [*super().kinds_of_statement() * 2, *rare]

    def switch(self, frame):
        self.traits.add("jump table")
        table, joined, *arms = (self.label() for _ in range(6))
        self.emit("ldr x9, [x0]", f"ubfx x9, x9, #{self.bit()}, #2", f"adr x16, {table}")
        if self.chance(0.5):  # as Cranelift writes it
            self.emit("ldrsw x17, [x16, x9, lsl #2]", "add x16, x16, x17")
            targets, rows = arms, [f".word {arm} - {table}" for arm in arms]
        else:
            self.emit("add x16, x16, x9, lsl #2")
            targets = [self.label() for _ in arms]
            rows = [f"{target}: b {arm}" for target, arm in zip(targets, arms, strict=True)]
        self.notes.jumps[jump := self.mark("br x16")] = targets
        if self.chance(0.3, "a jump that stays"):
            self.notes.untold.append(jump)
        self.emit(f"{table}:", *rows)
        for arm in arms:
            self.emit(f"{arm}:", *["bti j"] * ("BTI" in self.traits))
            self.rng.choice([self.overwrite, self.overwrite, self.call, self.nest])(frame)
            self.emit(f"b {joined}")
        self.emit(f"{joined}:")

    def subroutine(self, frame):
        if inner := self.ready_to_call(frame):
            self.traits.add("subroutine")
            body = ["add x1, x1, #1"]
            if self.chance(0.4):
                body = ["str x30, [sp, #-16]!", *body, "ldr x30, [sp], #16"]
            self.emit(f"bl {self.later(lambda: self.emit(*body, 'ret'))}")
            self.shrink(inner, frame)

    def pass_arguments(self, frame):
        if inner := self.ready_to_call(frame):
            self.traits.add("its callee frees arguments")
            self.emit("stp x1, x2, [sp, #-32]!", *self.before_call)
            self.notes.helper_calls[self.mark(self.call_instruction)] = 32
            self.emit(self.after_call)
            self.shrink(inner, frame)

    def entry(self, frame):
        """Another way in, which builds the same frame and joins here."""
        if not self.notes.side_exits.keys() - dict(self.side_exits).keys():
            self.traits.add("entries")
            lines = [line for layer in frame.layers for line in layer.build]
            joined = self.mark()
            self.notes.entries.append(self.later(lambda: self.emit(*lines, f"b {joined}")))

    def side_exit(self, frame):
        if frame.pointer and frame.depth is not None and not frame.has_record:
            return  # its rule counts from sp, and cannot tell a side exit of the frame pointer
        self.traits.add("parent")
        self.side_exits.append((part := self.label(), frame))
        self.branch_maybe(stays := self.label())
        if self.chance(0.5):
            branch = self.mark(f"b {part}")
        else:
            self.emit(f"adr x16, {part}")
            self.notes.jumps[branch := self.mark("br x16")] = "leaves"
        self.notes.side_exits[part] = branch
        self.emit(f"{stays}:")


class _Thumb(_Writer):
    arch, link, trap = "arm", "lr", "udf #1"
    before_call = ("ldr r3, [r0, #4]", "adds r0, #8")
    call_instruction, after_call = "blx r3", "subs r0, #8"
    branch_never = "cmp r0, #0; beq {}"

    def choose_convention(self):
        self.frame_pointer = self.rng.choice(["r7", "r11"])

    def zero(self, name):
        return (
            f"vmov {name}, r0, r0" if name[0] == "d" else f"mov {name}, #{self.rng.randrange(99)}"
        )

    def branch_maybe(self, label):
        self.emit("ldr r3, [r0]", f"tst r3, #{1 << self.bit()}", f"beq {label}")

    def restore_sp(self, pointer, distance):
        if not distance:
            return [f"mov sp, {pointer}"]
        return [f"movw r3, #{distance}", f"sub r3, {pointer}, r3", "mov sp, r3"]

    def leave(self):
        if self.lines[-1].startswith("pop") and self.lines[-1].endswith("lr}"):
            self.lines[-1] = self.lines[-1].replace("lr", "pc")
        else:
            self.emit("bx lr")

    def layers(self):
        return [self.push, self.push, self.vpush, self.set_pointer, self.alloca, self.locals]

    def push(self, frame, names=None):
        names = names or self.unsaved(frame, "r")[: self.rng.randint(1, 5)]
        if frame.depth is None or not names:
            return None
        listed = ", ".join(sorted(names, key=lambda name: 14 if name == "lr" else int(name[1:])))
        build, remove = [f"push {{{listed}}}"], [f"pop {{{listed}}}"]
        return frame.plus(build, remove, grows=4 * len(names), saves=names)

    def vpush(self, frame):
        first = self.rng.randint(8, 14)
        names = [f"d{n}" for n in range(first, self.rng.randint(first + 1, 16))]
        if frame.depth is None or frame.saved & {*names}:
            return None
        build, remove = ([f"{op} {{{', '.join(names)}}}"] for op in ("vpush", "vpop"))
        return frame.plus(build, remove, grows=8 * len(names), saves=names)

    def locals(self, frame):
        size = self.rng.choice([4, 24, 1024])
        return frame.plus([f"sub sp, sp, #{size}"], [f"add sp, sp, #{size}"], grows=size)

    def alloca(self, frame):
        build = ["ldr r3, [r0]", "and r3, r3, #0xf0", "sub.w sp, sp, r3"]
        return self.move_sp(frame, "alloca", build)
