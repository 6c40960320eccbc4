"""The part of the generator that knows no instruction set."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from jitunwind.asm import Assembler
from tests.support.any_frame.frame import Frame
from tests.support.any_frame.record import PATH_BITS, Program
from tests.support.emulate import CALLEE_SAVED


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


class Writer:
    """Control flow. A subclass has the instructions, the layers, and more statements and exits."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(f"any frame {self.arch} {seed}")
        self.lines, self.notes, self.labels = [], _Notes(), 0
        self.traits = defaultdict(set)  # the numbers of the lines that show each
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
            self.note("parent")
            self.emit(f"{label}:")
            self.budget = 3
            self.run_to_exit(frame)
            self.write_out_of_line()
        return self.assemble()

    def assemble(self):
        assembler, lines, notes = Assembler(self.arch), self.lines.copy(), self.notes
        for number in set().union(*self.traits.values()):
            lines[number] = f"T{number}:\n{lines[number]}"
        source = "\n".join(lines)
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
            {trait: {at(f"T{n}") for n in numbers} for trait, numbers in self.traits.items()},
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

    def note(self, trait, lines_back=0):
        """Whoever runs the next line, or an earlier one, has met this trait."""
        self.traits[trait].add(len(self.lines) - lines_back)

    def chance(self, probability, trait=None):
        if (happens := self.rng.random() < probability) and trait:
            self.note(trait)
        return happens

    def bit(self):
        return self.rng.randrange(PATH_BITS)

    def write_out_of_line(self):
        while self.out_of_line:
            label, write = self.out_of_line.pop(0)
            self.emit(f"{label}:")
            write()
        if self.notes.never_return and self.lines[-2] == f"{self.notes.never_return[-1]}:":
            self.note("a call last", lines_back=1)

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
        return inner

    def choose(self, frame):
        self.branch_maybe(joined := self.label())
        start = len(self.lines)
        if self.nest(frame) != frame:
            self.note("a frame on one path", lines_back=len(self.lines) - start)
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
            if self.chance(0.15):
                pad = self.later(lambda: self.landing_pad(inner, resumed))
                self.notes.landing_pads[call], self.notes.jumps[call] = pad, [returned, pad]
            self.shrink(inner, frame)

    def landing_pad(self, frame, resumed):
        self.note("landing pad")
        self.overwrite(frame)
        if self.chance(0.5):
            self.emit(f"b {resumed}")
        else:
            self.emit(self.after_call)
            self.run_to_exit(frame)

    def call_and_never_return(self):
        self.note("a call that never returns")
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
        self.note(trait)
        if frame.has_late_save and name == "x29":
            self.note("sp moves after a late save")
        return frame.plus(build, self.restore_sp(name, frame.depth - depth), depth=None)
