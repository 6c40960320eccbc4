"""Runs generated functions under Unicorn, and plays their callees."""

import random
from functools import cache, lru_cache
from typing import NamedTuple

import unicorn

from tests.support import emulate
from tests.support.any_frame.record import PATH_BITS
from tests.support.emulate import CALLEE_SAVED, CALLER, CODE, SPACING, STACK, STACK_SIZE, State

CALLEE, _ARGUMENTS = CALLER + 0x100, CALLER + 0x1000
_GARBAGE = 0x0BAD_0BAD
CALL_SIZE = {"arm64": 4, "arm": 2}
_BRK = bytes.fromhex("200020d4")


class Run(NamedTuple):
    entry: int
    path: int
    calls: list[int]  # their offsets, in order, up to the first that throws


class Trace(NamedTuple):
    """States are taken once for each step from one instruction to another, so on both sides of a
    join, and once in each call: what its callee unwinds to."""

    runs: list[Run]
    states: list[tuple[State, bool]]  # and whether it is in a call
    traits: set[str]  # those whose instructions ran


@lru_cache(maxsize=300)
def trace(program):
    """Random paths from each way in. Half of the calls that have a landing pad throw."""
    return _machine(program.arch).trace(program, [0] * 16 + [*program.entries] * 2)


@cache
def _machine(arch):
    return _Machine(arch)


class _Machine:
    def __init__(self, arch):
        self.arch, self.thumb = arch, int(arch == "arm")
        self.word = 4 if self.thumb else 8
        self.names = [*emulate.INTEGERS[arch], *(f"d{n}" for n in range(8, 17))]
        self.ids = [emulate.register_id(arch, name) for name in self.names]
        self.volatile = {*self.names[1:]} - {*CALLEE_SAVED[arch], "sp", "pc"}
        self.cpu = emulate.processor(arch)
        self.cpu.mem_map(CALLER, CODE - CALLER + SPACING)
        self.cpu.mem_map(STACK, STACK_SIZE)
        self.cpu.hook_add(unicorn.UC_HOOK_CODE, self._before_instruction)
        self.cpu.hook_add(unicorn.UC_HOOK_MEM_WRITE, self._on_store)
        self.sp = emulate.register_id(arch, "sp")

    def trace(self, program, entries):
        self.cpu.mem_write(CODE, program.code)
        self.cpu.ctl_remove_cache(CODE, CODE + SPACING)
        self.program, self.states, rng = program, {}, random.Random(program.seed)
        runs = [self._run(entry, rng.getrandbits(PATH_BITS), rng) for entry in entries]
        ran = {state.offset for state, in_call in self.states.values() if not in_call}
        traits = {trait for trait, offsets in program.traits.items() if offsets & ran}
        return Trace(runs, list(self.states.values()), traits)

    def _run(self, entry, path, rng):
        program = self.program
        arguments = [path, CALLEE | self.thumb]
        self.cpu.mem_write(_ARGUMENTS, b"".join(n.to_bytes(self.word, "little") for n in arguments))
        registers = {name: self._known_value(n, name) for n, name in enumerate(self.names)}
        registers |= {self.names[0]: _ARGUMENTS, "sp": STACK + STACK_SIZE - 0x100}
        registers |= {"lr": CALLER | self.thumb, "pc": CODE + entry}
        kept = CALLEE_SAVED[self.arch] if program.preserved is None else program.preserved
        self.caller = {name: registers[name] for name in ["sp", *kept]} | {"pc": CALLER}
        self.stack, self.calls, self.has_thrown, self.last_pc = {}, [], False, None
        while registers:
            self._write(registers)
            self.cpu.emu_start(registers["pc"] | self.thumb, CALLER)
            registers = self._after_leaving(self._registers(), rng)
        return Run(entry, path, self.calls)

    def _after_leaving(self, registers, rng):
        """Plays the callee. Returns the registers to go on with, if the run does."""
        program, returned = self.program, registers["lr"] & ~1
        if registers["pc"] not in (CALLER, CALLEE):
            return None  # at a trap
        if registers["pc"] == CALLER or returned == CALLER:
            left = registers | {"pc": CALLER, "sp": registers["sp"] - program.frees}
            assert self.caller.items() <= left.items(), f"{program} broke its convention"
            return None
        registers = registers | dict.fromkeys(self.volatile, _GARBAGE) | {"pc": returned}
        call = returned - CALL_SIZE[self.arch] - CODE
        self.states.setdefault(call, (self._state(registers), True))
        if not self.has_thrown:
            self.calls.append(call)
        if call in program.never_return:
            return None
        if call in program.landing_pads and rng.random() < 0.5:
            self.has_thrown = True
            return registers | {"pc": CODE + program.landing_pads[call]}
        return registers | {"sp": registers["sp"] + program.helper_calls.get(call, 0)}

    def _known_value(self, number, name):
        return int.from_bytes(bytes([0x40 + number]) * (8 if name[0] == "d" else self.word), "big")

    def _registers(self):
        return dict(zip(self.names, self.cpu.reg_read_batch(self.ids), strict=True))

    def _write(self, registers):
        values = zip(self.ids, map(registers.get, self.names), self.names, strict=True)
        self.cpu.reg_write_batch([(id, value) for id, value, name in values if name != "pc"])

    def _state(self, registers):
        return State(self.program, CODE, registers, (self.caller,), self.stack)

    def _on_store(self, cpu, access, address, size, value, _):
        data = (value % (1 << 8 * size)).to_bytes(size, "little")
        self.stack = self.stack | {address + n: data[n : n + 4] for n in range(0, size, 4)}

    def _before_instruction(self, cpu, pc, size, _):
        sp = cpu.reg_read(self.sp)
        if self.stack and min(self.stack) < sp:  # a signal may destroy what lies below sp
            self.stack = {at: word for at, word in self.stack.items() if at >= sp}
        if pc >= CODE:
            step, self.last_pc = (self.last_pc, pc), pc
            if step not in self.states:
                self.states[step] = self._state(self._registers()), False
        if pc < CODE or self.program.code[pc - CODE : pc - CODE + size] == _BRK:
            cpu.emu_stop()
