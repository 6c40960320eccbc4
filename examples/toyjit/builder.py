"""Collects the instructions of one function, and finds homes for its values."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from jitunwind.debug import Location

from .frame import CallSite, Exit, Routine
from .tree import Function
from .values import ARGUMENT_REGISTERS, ARGUMENTS, STACK_LIMIT, Objects, Request

RUNTIME = "runtime"  # the label of the only way out of compiled code
WORD_REGISTERS = [f"x{n}" for n in range(19, 28)]
FLOAT_REGISTERS = [f"d{n}" for n in range(8, 16)]


class Home(NamedTuple):
    """Where a value survives calls: a callee-saved register, or the number of a stack slot."""

    place: str | int
    is_float: bool  # a bare double, not a tagged word


class Builder:
    """x0-x8 carry arguments and results. x9-x11 are scratch, and x16 holds far addresses.

    The collector runs only inside calls, and updates only homes. So a home holds a value from
    `keep` to the end of its scope, on every path, and no other word is used after a call.
    """

    def __init__(self, function: Function, label: str, objects: Objects, file: str) -> None:
        # Without a reason for a frame pointer, slots are found from sp.
        has_frame_pointer = function.makes_vectors or function.has_funclets
        self._slot_base = "x29" if has_frame_pointer else "sp"
        self.routines = [Routine(function.name, label, has_frame_pointer, self._slot_base)]
        self.objects = objects
        self._routine = self.routines[0]
        self._file = file
        self._inlined: tuple[str, Location] | None = None  # a function, and the call of it
        self._lines = self._routine.hot
        self._landing_pad: str | None = None
        self._homes: list[Home] = []
        self._labels = (f"{label}_{n}" for n in count())

    def label(self) -> str:
        return next(self._labels)

    def emit(self, *lines: str | Exit) -> None:
        self._lines.extend(lines)

    @contextmanager
    def cold(self, label: str) -> Iterator[None]:
        """Sends what is emitted to the cold section. It must not fall off its end."""
        outer, self._lines = self._lines, [f"{label}:"]
        yield
        self._routine.cold += self._lines
        self._lines = outer

    @contextmanager
    def protected(self, landing_pad: str) -> Iterator[None]:
        """If a call in here raises, execution goes on at the landing pad."""
        outer, self._landing_pad = self._landing_pad, landing_pad
        yield
        self._landing_pad = outer

    @contextmanager
    def funclet(self, label: str) -> Iterator[None]:
        """Starts a routine that reads the function's registers, and shares its slots by x29."""
        outer = self._routine, self._lines, self._landing_pad
        self._routine = Routine(f"clean-up in {self.routines[0].name}", label, False, "x29")
        self._lines, self._landing_pad = self._routine.hot, None
        self.routines.append(self._routine)
        yield
        self._routine, self._lines, self._landing_pad = outer

    @contextmanager
    def inlined(self, name: str, line: int) -> Iterator[None]:
        """What is emitted in here is the body of a function that this line calls."""
        outer, self._inlined = self._inlined, (name, self._location(line))
        yield
        self._inlined = outer

    def _location(self, line: int) -> Location:
        name, call = self._inlined or (self._routine.name, None)
        return Location(self._file, line, scope=name, inlined_at=call)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Frees the homes that are taken inside it."""
        depth = len(self._homes)
        yield
        del self._homes[depth:]

    def keep(self, register: str) -> Home:
        """Copies a scratch register to a new home."""
        is_float = register.startswith("d")
        taken = {home.place for home in self._homes}
        free = [r for r in (FLOAT_REGISTERS if is_float else WORD_REGISTERS) if r not in taken]
        if free:
            home = Home(free[0], is_float)
            self._routine.saved.add(free[0])
            self.emit(f"{'fmov' if is_float else 'mov'} {free[0]}, {register}")
        else:
            slot = sum(isinstance(place, int) for place in taken)
            home = Home(slot, is_float)
            self.routines[0].slots = max(self.routines[0].slots, slot + 1)
            self.access("str", register, self._slot_base, 8 * slot)
        self._homes.append(home)
        return home

    def fetch(self, register: str, home: Home) -> None:
        if isinstance(home.place, int):
            self.access("ldr", register, self._slot_base, 8 * home.place)
        else:
            self.emit(f"{'fmov' if home.is_float else 'mov'} {register}, {home.place}")

    def access(self, mnemonic: str, register: str, base: str, offset: int) -> None:
        if offset < 8 << 12:
            self.emit(f"{mnemonic} {register}, [{base}, #{offset}]")
        else:
            self.constant("x16", offset)
            self.emit(f"{mnemonic} {register}, [{base}, x16]")

    def constant(self, register: str, word: int) -> None:
        self.emit(f"movz {register}, #{word & 0xFFFF}")
        for shift in (16, 32, 48):
            if part := word >> shift & 0xFFFF:
                self.emit(f"movk {register}, #{part}, lsl #{shift}")

    def parameter(self, index: int) -> Home:
        if index < ARGUMENT_REGISTERS:
            return self.keep(f"x{index}")
        self.access("ldr", "x9", "x28", ARGUMENTS + 8 * index)
        return self.keep("x9")

    def call(self, label: str, line: int) -> None:
        words = [home.place for home in self._homes if not home.is_float]
        site = CallSite(self.label(), self._landing_pad, words, self._location(line))
        self._routine.calls.append(site)
        self.emit(f"bl {label}", f"{site.return_address}:")

    def request(self, name: str, argument_count: int, line: int) -> None:
        self.constant("x8", self.objects.word(Request(name, argument_count)))
        self.call(RUNTIME, line)

    def failure(self, message: str, line: int, culprit: str | None = None) -> str:
        """The label of cold code that raises an error, with the value in register `culprit`."""
        label = self.label()
        with self.cold(label):
            if culprit:
                self.emit(f"mov x1, {culprit}")
            self.constant("x0", self.objects.word(message))
            self.request("error", 2 if culprit else 1, line)
            self.emit("brk #1")  # keeps the return address inside the function
        return label

    def check_stack(self, register: str, line: int) -> None:
        overflow = self.failure("stack overflow", line)
        self.emit(f"ldr x10, [x28, #{STACK_LIMIT}]", f"cmp {register}, x10", f"b.lt {overflow}")
