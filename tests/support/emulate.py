"""Runs generated functions under Unicorn. What happens there is the truth about their frames."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import unicorn
from unicorn import arm64_const, arm_const

from tests.support.generate import Function, runtime
from tests.support.recipe import TAIL_TARGET

# Function n of a chain is loaded at CODE + n * SPACING. The outermost one returns to CALLER.
CODE, SPACING, MAX_DEPTH = 0x0101_0000, 0x1_0000, 8
CALLER = 0x0100_0000
STACK, STACK_SIZE = 0x0200_0000, 0x0100_0000
POISON = b"\xad\xde\xad\xde"
_ARGUMENTS = CALLER + 0x1000

_FLOATS = [f"d{n}" for n in range(8, 16)]
INTEGERS = {
    "arm64": [*(f"x{n}" for n in range(30)), "lr", "sp", "pc"],
    "arm": [*(f"r{n}" for n in range(13)), "sp", "lr", "pc"],
}
CALLEE_SAVED = {
    "arm64": [*(f"x{n}" for n in range(19, 30)), *_FLOATS],
    "arm": [*(f"r{n}" for n in range(4, 12)), *_FLOATS],
}


class Call(NamedTuple):
    function: Function
    exit: int = 0


@dataclass(frozen=True)
class State:
    """The machine just before one instruction. No pc in here has a Thumb bit."""

    function: Function
    address: int  # of the function
    registers: dict[str, int]  # the integer ones, d8-d15, and on Thumb cpsr
    # Innermost first: pc, sp and the callee-saved registers, as each caller will get them back.
    callers: tuple[dict[str, int], ...]
    stack: dict[int, bytes]  # the words written at or above sp; an interrupt may destroy the rest
    skipped: bool = False  # the instruction is in an IT block, and its condition fails

    @property
    def offset(self):
        return self.registers["pc"] - self.address

    def read(self, address, size):
        return b"".join(self.stack.get(at, POISON) for at in range(address, address + size, 4))


def run(*chain):
    """The states of one run in which each Call calls the next. All but the last need `can_call`."""
    return _machine(chain[0].function.arch).run(chain)


def every_state(function):
    """One state for each instruction that any path reaches; two if an IT block can skip it."""
    states = {}
    for number in range(len(function.epilogs)):
        for state in run(Call(function, number)):
            states.setdefault((state.offset, state.skipped), state)
    if function.can_call:
        for state in run(Call(function), Call(function)):
            if len(state.callers) == 1:
                states.setdefault((state.offset, state.skipped), state)
    return list(states.values())


def processor(arch):
    """A Unicorn with floating point, and on ARM64 with return addresses really signed."""
    if arch == "arm":
        cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
        cpu.reg_write(arm_const.UC_ARM_REG_FPEXC, 1 << 30)
        return cpu
    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
    cpu.ctl_set_cpu_model(arm64_const.UC_CPU_ARM64_MAX)
    for register, bits in [
        ((3, 6, 1, 1, 0), 1 << 17 | 1 << 16 | 1 << 10 | 1),  # SCR_EL3: API, APK, RW, NS
        ((3, 4, 1, 1, 0), 1 << 41 | 1 << 40 | 1 << 31),  # HCR_EL2: API, APK, RW
        ((3, 0, 1, 0, 0), 1 << 31 | 1 << 30),  # SCTLR_EL1: EnIA, EnIB
        ((3, 0, 2, 1, 0), 0x0FED_CBA9_8765_4321),  # APIAKeyLo_EL1
        ((3, 0, 2, 1, 2), 0x0123_4567_89AB_CDEF),  # APIBKeyLo_EL1
    ]:
        cpu.cpr_write(*register, cpu.cpr_read(*register) | bits)
    return cpu


@cache
def register_id(arch, name):
    constants = arm64_const if arch == "arm64" else arm_const
    return getattr(constants, f"UC_{arch}_REG_{name}".upper())


@cache
def _machine(arch):
    return _Machine(arch)


class _Machine:
    def __init__(self, arch):
        self.arch = arch
        self.thumb = int(arch == "arm")
        self.word = 4 if self.thumb else 8
        self.names = [*INTEGERS[arch], *_FLOATS, *["cpsr"] * self.thumb]
        self.ids = [register_id(arch, name) for name in self.names]
        self.cpu = processor(arch)
        self.cpu.mem_map(CALLER, CODE - CALLER + MAX_DEPTH * SPACING)
        self.cpu.mem_map(STACK, STACK_SIZE)
        self.cpu.hook_add(unicorn.UC_HOOK_CODE, self._before_instruction)
        self.cpu.hook_add(unicorn.UC_HOOK_MEM_WRITE, self._on_store)

    def run(self, chain):
        self.loaded = {CODE + n * SPACING: call.function for n, call in enumerate(chain)}
        self.states, self.callers, self.stack, self.it_block = [], (), {}, []
        self._load(chain)
        entry = {name: self._known_value(n, name) for n, name in enumerate(self.names)}
        entry |= {self.names[0]: _ARGUMENTS, "sp": STACK + STACK_SIZE - 0x100}
        entry["lr"] = CALLER | self.thumb
        for name in entry.keys() - {"pc", "cpsr"}:
            self.cpu.reg_write(register_id(self.arch, name), entry[name])
        self.cpu.emu_start(CODE | self.thumb, CALLER)
        self._note_return(self._registers())
        assert not self.callers, f"{chain} did not return"
        return self.states

    def _known_value(self, number, name):
        size = 8 if name in _FLOATS else self.word
        return int.from_bytes(bytes([0x40 + number]) * size, "little")

    def _load(self, chain):
        prefix, arguments = runtime(self.arch), []
        for address, (function, number) in zip(self.loaded, chain, strict=True):
            self.cpu.mem_write(address - len(prefix), prefix + function.code)
            self.cpu.ctl_remove_cache(address - len(prefix), address + len(function.code))
            calls = address + SPACING in self.loaded
            assert function.can_call or not calls, f"{function} does not save lr"
            callee = address + SPACING | self.thumb if calls else 0
            arguments += [number, callee, address + TAIL_TARGET | self.thumb]
        self.cpu.mem_write(_ARGUMENTS, b"".join(n.to_bytes(self.word, "little") for n in arguments))

    def _registers(self):
        return dict(zip(self.names, self.cpu.reg_read_batch(self.ids), strict=True))

    def _on_store(self, cpu, access, address, size, value, _):
        data = (value % (1 << 8 * size)).to_bytes(size, "little")
        self.stack = self.stack | {address + n: data[n : n + 4] for n in range(0, size, 4)}

    def _before_instruction(self, cpu, pc, size, _):
        address = pc - pc % SPACING
        function = self.loaded.get(address)
        if function is None or pc >= address + len(function.code):
            return  # a runtime routine
        registers = self._registers()
        self._note_return(registers)
        if pc == address:
            caller = {name: registers[name] for name in ["sp", *CALLEE_SAVED[self.arch]]}
            self.callers = (caller | {"pc": registers["lr"] & ~1}, *self.callers)
        self.stack = {at: word for at, word in self.stack.items() if at >= registers["sp"]}
        # Unicorn passes over an instruction whose condition fails, but an interrupt can land there.
        while self.it_block and (passed := self.it_block.pop(0)) != pc:
            there = registers | {"pc": passed}
            self.states.append(State(function, address, there, self.callers, self.stack, True))
        self.states.append(State(function, address, registers, self.callers, self.stack))
        if self.thumb and not self.it_block:
            self.it_block = [address + at for at in _it_block(function.code, pc - address)]

    def _note_return(self, registers):
        if self.callers and registers["pc"] == self.callers[0]["pc"]:
            assert self.callers[0].items() <= registers.items(), f"{self.loaded} broke the ABI"
            self.callers = self.callers[1:]


def _it_block(code, offset):
    """The offsets of the instructions that an IT at this offset governs; none for anything else."""
    mask = code[offset] & 0xF if code[offset + 1] == 0xBF else 0
    offset += 2
    while mask:
        yield offset
        offset += 4 if code[offset + 1] >= 0xE8 else 2
        mask = mask << 1 & 0xF
