"""Before every instruction, compares a walk of the whole stack with the true call stack.

The truth is a shadow stack, kept from the calls and returns that run. It uses no unwind info. Each
caller's pc, sp, x19-x29 and d8-d15 must agree with it.

Beyond the first caller, a walk depends only on that caller's registers and on the memory that it
reads. While those and the shadow stack are unchanged, so is the verdict, and the walk stops there.
"""

from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest

from unicorn import UC_HOOK_CODE

import jitunwind as ju

from .heap import Heap
from .machine import CALLEE_SAVED, CODE, EXIT, Machine

RET, SVC = 0xD65F03C0, 0xD4000001
BL_MASK, BL = 0xFC000000, 0x94000000


class CheckError(Exception):
    """The unwind info gives a stack that is not the real one."""


class Checker:
    def __init__(self, machine: Machine, heap: Heap) -> None:
        self.instructions = 0
        self._machine = machine
        self._heap = heap
        # What each caller will find when its call returns. A tail call changes nothing here.
        self._callers = [_on_return(machine.registers(), EXIT)]
        self._after_svc: int | None = None
        # The first caller in the last full walk, and what was read beyond it.
        self._checked: ju.Frame | None = None
        self._checked_reads: list[tuple[slice, bytes]] = []
        self._reads: list[tuple[slice, bytes]] = []
        end = CODE + len(machine.image.code)
        machine.cpu.hook_add(UC_HOOK_CODE, self._step, begin=CODE, end=end)

    def _step(self, _cpu: object, pc: int, *_: object) -> None:
        machine = self._machine
        registers = machine.registers()
        try:
            if self._after_svc not in (None, pc):
                self._follow_exception(registers)
            self._check_walk(registers)
        except (CheckError, ju.UnwindError) as error:
            entry = machine.table.lookup(pc)
            place = entry.owner.name if entry else "the runtime"
            raise CheckError(f"check failed at {pc - CODE:#x}, in {place}: {error}") from None
        self.instructions += 1

        word = int.from_bytes(machine.image.code[pc - CODE : pc - CODE + 4], "little")
        self._after_svc = pc + 4 if word == SVC else None
        if word & BL_MASK == BL:
            self._callers.append(_on_return(registers, pc + 4))
        elif word == RET:
            self._callers.pop()
        if word & BL_MASK == BL or word in (RET, SVC):  # the runtime may raise or collect
            self._checked = None

    def _check_walk(self, registers: dict[str, int]) -> None:
        frames = ju.walk(self._machine.table, registers, self._read)
        next(frames)  # the innermost frame is the processor itself
        caller = next(frames)  # code in the arena always has one
        self._reads.clear()
        if not self._is_checked(caller):
            self._check_callers(chain([caller], frames))
            self._checked, self._checked_reads = caller, self._reads.copy()

    def _read(self, address: int, size: int) -> bytes:
        span = slice(address, address + size)
        data = self._machine.memory[span]
        self._reads.append((span, data))
        return data

    def _is_checked(self, caller: ju.Frame) -> bool:
        """Whether the rest of this walk has the very inputs of the last full one."""
        checked, memory = self._checked, self._machine.memory
        return (
            checked is not None
            and caller.interrupted == checked.interrupted
            and caller.registers == checked.registers
            and all(memory[span] == data for span, data in self._checked_reads)
        )

    def _check_callers(self, frames: Iterator[ju.Frame]) -> None:
        for depth, (frame, truth) in enumerate(zip_longest(frames, reversed(self._callers)), 1):
            if frame is None or truth is None:
                raise CheckError(f"the walk and the {len(self._callers)} real callers end apart")
            if self._after_svc:
                self._follow_collection(frame.registers, truth)
            _compare(f"frame {depth}", frame.registers, truth)

    def _follow_collection(self, found: Mapping[str, int], truth: dict[str, int]) -> None:
        """A register may follow its object. One that no frame needs is left as it was."""
        for name in CALLEE_SAVED:
            if name in found and found[name] == self._heap.moved.get(truth[name]):
                truth[name] = found[name]

    def _follow_exception(self, registers: dict[str, int]) -> None:
        """The runtime has jumped to a landing pad, which must get its frame back as it was."""
        truth = self._callers.pop()
        while self._callers and truth["sp"] < registers["sp"]:
            truth = self._callers.pop()
        _compare("the landing pad", registers, truth | {"pc": registers["pc"]})


def _on_return(registers: Mapping[str, int], return_address: int) -> dict[str, int]:
    return {"pc": return_address} | {name: registers[name] for name in ("sp", *CALLEE_SAVED)}


def _compare(place: str, found: Mapping[str, int], truth: dict[str, int]) -> None:
    if truth.items() <= found.items():
        return
    for name, value in truth.items():
        if found.get(name) != value:
            shown = hex(found[name]) if name in found else "unknown"
            raise CheckError(f"{name} of {place} is really {value:#x}, but unwinds to {shown}")
