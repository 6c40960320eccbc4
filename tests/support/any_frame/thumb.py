"""The layers and exits of Thumb-2 functions."""

from tests.support.any_frame.writer import Writer


class ThumbWriter(Writer):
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
