"""The layers, statements and exits of ARM64 functions."""

from dataclasses import replace

from tests.support.any_frame.writer import Writer
from tests.support.emulate import CALLEE_SAVED


class Arm64Writer(Writer):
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
        elif self.chance(0.1):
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
            self.note("frees its arguments")
            self.emit(f"add sp, sp, #{self.frees}")
        if self.lines[-1].startswith("auti") and self.chance(0.5):
            self.lines[-1] = f"reta{self.key}"
            self.note(self.lines[-1], lines_back=1)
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
        self.note(f"key {self.key.upper()}")
        return frame.plus([f"paci{self.key}sp"], [f"auti{self.key}sp"])

    def pick(self, frame):
        return self.unsaved(frame, self.rng.choice("xxd"))[: self.rng.choice([1, 2, 2])]

    def push(self, frame, names=None):
        if frame.depth is None or not (names := names or self.pick(frame)):
            return None
        size, registers = self.rng.choice([16, 16, 32, 96]), ", ".join(names)
        store, load = ("stp", "ldp") if len(names) == 2 else ("str", "ldr")
        remove = [f"{load} {registers}, [sp], #{size}"]
        if self.chance(0.2):
            remove = [f"{load} {registers}, [sp]", f"add sp, sp, #{size}"]
        build, is_late = [f"{store} {registers}, [sp, #-{size}]!"], bool(frame.pointer)
        return frame.plus(build, remove, grows=size, saves=names, has_late_save=is_late)

    def store(self, frame):
        """Makes room, saves into it in one order, and restores in another."""
        if frame.depth is None:
            return None
        count = self.rng.choice([1, 2, 3, 10])
        size, stores, loads, saved = 16 * count, [], [], frame.saved
        for offset in self.rng.sample(range(0, size, 16), count):
            if not (names := self.pick(replace(frame, saved=saved))):
                continue
            saved, slot = saved | {*names}, f"[sp, #{offset}]"
            if frame.pointer and (distance := frame.depth + size - offset - frame.pointer[1]) < 256:
                slot = self.rng.choice([slot, f"[{frame.pointer[0]}, #-{distance}]"])
            operands = f"{'p' if len(names) == 2 else 'r'} {', '.join(names)}, {slot}"
            stores += [f"st{operands}", *map(self.zero, names[: self.rng.randint(0, 2)])]
            loads.insert(self.rng.randint(0, len(loads)), f"ld{operands}")
        build, remove = [f"sub sp, sp, #{size}", *stores], [*loads, f"add sp, sp, #{size}"]
        is_late = frame.has_late_save or bool(frame.pointer and stores)
        return frame.plus(build, remove, grows=size, saves=saved, has_late_save=is_late)

    def copy(self, frame):
        """Keeps a caller's value in another register."""
        names = self.unsaved(frame, "x")
        spare = [*self.spare(frame)[:1], *{"x11"} - frame.busy]
        if not names or not spare:
            return None
        self.note("kept in a register")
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
        self.note("probe loop")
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
        self.note("jump table")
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
        if self.chance(0.3):
            self.note("a jump that stays", lines_back=1)
            self.notes.untold.append(jump)
        self.emit(f"{table}:", *rows)
        for arm in arms:
            self.emit(f"{arm}:", *["bti j"] * ("BTI" in self.traits))
            self.rng.choice([self.overwrite, self.overwrite, self.call, self.nest])(frame)
            self.emit(f"b {joined}")
        self.emit(f"{joined}:")

    def subroutine(self, frame):
        if inner := self.ready_to_call(frame):
            self.note("subroutine")
            body = ["add x1, x1, #1"]
            if self.chance(0.4):
                body = ["str x30, [sp, #-16]!", *body, "ldr x30, [sp], #16"]
            self.emit(f"bl {self.later(lambda: self.emit(*body, 'ret'))}")
            self.shrink(inner, frame)

    def pass_arguments(self, frame):
        if inner := self.ready_to_call(frame):
            self.note("its callee frees arguments")
            self.emit("stp x1, x2, [sp, #-32]!", *self.before_call)
            self.notes.helper_calls[self.mark(self.call_instruction)] = 32
            self.emit(self.after_call)
            self.shrink(inner, frame)

    def entry(self, frame):
        """Another way in, which builds the same frame and joins here."""
        if not self.notes.side_exits.keys() - dict(self.side_exits).keys():
            joined = self.mark()
            self.notes.entries.append(self.later(lambda: self.enter_and_join(frame, joined)))

    def enter_and_join(self, frame, joined):
        self.note("entries")
        self.emit(*(line for layer in frame.layers for line in layer.build), f"b {joined}")

    def side_exit(self, frame):
        counts_from_pointer = frame.depth is None or (frame.has_record and "x29" in self.kept())
        if frame.pointer and not counts_from_pointer:
            return  # its rule counts from sp, and cannot tell a side exit of the frame pointer
        self.side_exits.append((part := self.label(), frame))
        self.branch_maybe(stays := self.label())
        if self.chance(0.5):
            branch = self.mark(f"b {part}")
        else:
            self.emit(f"adr x16, {part}")
            self.notes.jumps[branch := self.mark("br x16")] = "leaves"
        self.notes.side_exits[part] = branch
        self.emit(f"{stays}:")
