"""Serves the calls that compiled code makes, and dispatches exceptions by walking the stack."""

from typing import cast

from unicorn import UC_HOOK_INTR

import jitunwind as ju

from .link import CALL_SITE, HANDLER_DATA
from .machine import CODE, EXIT, Machine
from .primitives import PROCEDURES, SchemeError, show
from .reader import ProgramError
from .values import TAG_BITS, TAG_MASK, ErrorObject, Request, Tag


class RaisedError(ProgramError):
    """A raised value, and the routines that it has left so far."""

    def __init__(self, line: int, word: int, value: object) -> None:
        prefix = "" if isinstance(value, ErrorObject) else "uncaught exception: "
        super().__init__(line, prefix + show(value))
        self.word = word
        self.backtrace: list[str] = []


class Runtime:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._caught: list[RaisedError] = []  # a ticket is an index into this

    def run(self) -> None:
        """Runs the program to its end. What it does not catch comes out as `RaisedError`."""
        self._machine.cpu.hook_add(UC_HOOK_INTR, self._serve)
        self._machine.cpu.emu_start(CODE, EXIT)

    def _serve(self, *_: object) -> None:
        machine = self._machine
        name, count, line = cast(Request, machine.objects[machine.register("x8")])
        words = [machine.argument(index) for index in range(count)]
        try:
            if name == "reraise":
                self._dispatch(self._caught[words[0] >> TAG_BITS])
            elif name == "raise":
                if words[0] & TAG_MASK == Tag.VECTOR:
                    raise SchemeError("raise: a vector cannot be raised, since it is on the stack")
                self._dispatch(RaisedError(line, words[0], machine.decode(words[0])))
            else:
                result = PROCEDURES[name].run(*map(machine.decode, words))
                machine.set_registers({"x0": machine.encode(result)})
        except SchemeError as error:
            value = ErrorObject(error.args[0], error.args[1:])
            self._dispatch(RaisedError(line, machine.encode(value), value))

    def _dispatch(self, raised: RaisedError) -> None:
        """Resumes at the nearest landing pad, with the registers that its frame had."""
        for frame in self._machine.walk(self._machine.registers()):
            if landing_pad := self._landing_pad(frame):
                ticket = len(self._caught) << TAG_BITS
                self._caught.append(raised)
                arguments = {"x0": raised.word, "x1": ticket}
                self._machine.set_registers({**frame.registers, **arguments, "pc": landing_pad})
                return
            if frame.owner:  # neither the runtime stub nor the caller of the top level
                raised.backtrace.append(frame.owner.name)
        raise raised

    def _landing_pad(self, frame: ju.Frame) -> int | None:
        if frame.handler is None:
            return None
        table, count = HANDLER_DATA.unpack(frame.handler_data)
        sites = self._machine.cpu.mem_read(CODE + table, count * CALL_SITE.size)
        for return_address, landing_pad in CALL_SITE.iter_unpack(sites):
            if CODE + return_address == frame.pc:
                return CODE + int(landing_pad)
        return None
