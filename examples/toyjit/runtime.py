"""Serves the calls that compiled code makes, and dispatches exceptions by walking the stack.

A wrong type, an integer overflow and an overflow of the 8 MiB stack raise errors that `guard` can
catch. Error objects, and the backtraces of caught raises, are never freed.
"""

from typing import cast

from unicorn import UC_HOOK_INTR

import jitunwind as ju
from jitunwind.debug import Location

from .heap import Heap
from .link import CALL_SITE, HANDLER_DATA
from .machine import CODE, EXIT, Machine
from .primitives import PROCEDURES, SchemeError, show
from .values import TAG_BITS, TAG_MASK, ErrorObject, Request, Tag


class UncaughtError(Exception):
    """A raised value that no guard took. Its backtrace starts where it was raised."""

    def __init__(self, value: object, backtrace: list[Location]) -> None:
        prefix = "" if isinstance(value, ErrorObject) else "uncaught exception: "
        try:
            super().__init__(prefix + show(value))
        except SchemeError as error:
            super().__init__(prefix + str(error))
        self.backtrace = backtrace


class Runtime:
    def __init__(self, machine: Machine, heap: Heap) -> None:
        self._machine = machine
        self._heap = heap
        self._backtraces: list[list[Location]] = []  # a ticket is an index into this

    def run(self) -> None:
        """Runs the program to its end, or to an `UncaughtError`."""
        self._machine.cpu.hook_add(UC_HOOK_INTR, self._serve)
        self._machine.cpu.emu_start(CODE, EXIT)

    def _serve(self, *_: object) -> None:
        machine = self._machine
        name, count = cast(Request, machine.objects[machine.register("x8")])
        words = [machine.argument(index) for index in range(count)]
        try:
            if name == "make-room":
                self._heap.make_room(words[0])
            elif name == "reraise":
                self._dispatch(words[0], self._backtraces[words[1] >> TAG_BITS])
            elif name == "raise":
                if words[0] & TAG_MASK == Tag.VECTOR:
                    raise SchemeError("raise: a vector cannot be raised, since it is on the stack")
                self._dispatch(words[0], [])
            else:
                result = PROCEDURES[name].run(*map(machine.decode, words))
                word = self._heap.box(result) if type(result) is float else machine.encode(result)
                machine.set_registers({"x0": word})
        except SchemeError as error:
            self._dispatch(machine.encode(ErrorObject(error.args[0], error.args[1:])), [])

    def _dispatch(self, raised: int, backtrace: list[Location]) -> None:
        """Resumes at the nearest landing pad, with the registers that its frame had."""
        machine = self._machine
        # Neither the runtime stub nor the caller of the top level has an owner.
        frames = (frame for frame in machine.walk(machine.registers()) if frame.owner)
        for depth, frame in enumerate(frames):
            if depth or not backtrace:  # a frame that raises again was listed when it caught
                backtrace += frame.owner.source_map.locations(frame)
            if landing_pad := self._landing_pad(frame):
                arguments = {"x0": raised, "x1": len(self._backtraces) << TAG_BITS}
                self._backtraces.append(backtrace)
                machine.set_registers({**frame.registers, **arguments, "pc": landing_pad})
                return
        raise UncaughtError(machine.decode(raised), backtrace)

    def _landing_pad(self, frame: ju.Frame) -> int | None:
        if frame.handler is None:
            return None
        table, count = HANDLER_DATA.unpack(frame.handler_data)
        sites = self._machine.cpu.mem_read(CODE + table, count * CALL_SITE.size)
        for return_address, landing_pad in CALL_SITE.iter_unpack(sites):
            if CODE + return_address == frame.pc:
                return CODE + int(landing_pad)
        return None
