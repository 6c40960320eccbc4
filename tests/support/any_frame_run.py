"""Runs the programs of `any_frame` under Unicorn, and tells `analyze` what it may know of them."""

import random
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import unicorn

import jitunwind as ju
from jitunwind import dwarf
from tests.support import emulate, wine
from tests.support.any_frame import PATH_BITS
from tests.support.cfi import Reader
from tests.support.emulate import CALLEE_SAVED, CALLER, CODE, SPACING, STACK, STACK_SIZE, State
from tests.support.verdicts import ADDRESS_BITS

CALLEE, _ARGUMENTS = CALLER + 0x100, CALLER + 0x1000
_GARBAGE = 0x0BAD_0BAD
_CALL_SIZE = {"arm64": 4, "arm": 2}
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


@lru_cache(maxsize=300)
def trace(program):
    """Random paths from each way in. Half of the calls that have a landing pad throw."""
    return _machine(program.arch).trace(program, [0] * 16 + [*program.entries] * 2)


def options(program, part):
    """The arguments of `analyze` for one part, but for `parent`."""

    def inside(mapping):
        return {at - part.start: value for at, value in mapping.items() if at in part}

    def moved(where):
        return where if isinstance(where, str) else [target - part.start for target in where]

    jumps = program.jumps | dict.fromkeys(program.untold, "stays")
    return {
        "preserved": program.preserved,
        "entries": [at - part.start for at in program.entries if at in part],
        "helper_calls": inside(program.helper_calls),
        "jumps": {at: moved(where) for at, where in inside(jumps).items()},
        "outermost": program.outermost,
    }


class Part(NamedTuple):
    start: int
    code: bytes
    rules: ju.Rules


def analyze(program):
    parts = []
    for part in program.parts:
        given = options(program, part)
        if part.start:
            branch = program.side_exits[part.start]
            parent = next(each for each in reversed(parts) if each.start <= branch)
            given["parent"] = parent.rules.at(branch - parent.start)
        code = program.code[part.start : part.stop]
        parts.append(Part(part.start, code, ju.analyze(program.arch, code, **given)))
    return parts


def accepted(program):
    """The parts, and whether "stays" was too little, so that a jump's targets had to be listed."""
    try:
        return analyze(program), False
    except ju.UnwindError as error:
        if not (program.untold and "`jumps`" in str(error)):
            raise AssertionError(f"{program} was refused") from error
    return analyze(replace(program, untold=frozenset())), True


def changed(rules, change):
    return ju.Rules(rules.arch, rules.length, {offset: change(rule) for offset, rule in rules})


def forgetting(name):
    """A change that makes a rule wrong: it says nothing of one register."""
    return lambda rule: replace(rule, saved={n: at for n, at in rule.saved.items() if n != name})


def address_of(program, lr):
    """Without its signature or Thumb bit."""
    return lr and lr & ADDRESS_BITS & ~(program.arch == "arm")


def errors(state, caller):
    """The registers that an unwinder got wrong. `caller` is None if it found none."""
    if state.function.outermost or caller is None:
        return set() if state.function.outermost == (caller is None) else {"pc"}
    return {name for name, value in state.callers[0].items() if caller.get(name) != value}


def dwarf_unwinder(program, parts):
    """pyelftools, over the `.eh_frame` of each part. It steps out of a subroutine too."""
    sections = [dwarf.eh_frame(part.rules, address=CODE + part.start) for part in parts]
    readers = [Reader(program.arch, section) for section in sections]

    def step(registers, read, in_call):
        pc = registers["pc"] - in_call
        (reader,) = (r for r, part in zip(readers, program.parts, strict=True) if pc - CODE in part)
        caller = reader.caller(registers | {"pc": pc}, read)
        if caller["lr"] is None:
            return None
        is_signed, augmentation = caller["lr"] > ADDRESS_BITS, reader.fde_at(pc).cie["augmentation"]
        has_wrong_key = is_signed and (b"B" in augmentation) != ("key B" in program.traits)
        if has_wrong_key or is_signed != reader.signed(pc, remembers=True):
            return caller | {"pc": 0}
        return caller | {"pc": address_of(program, caller["lr"])}

    def unwind(state, in_call):
        caller = step(state.registers, state.read, in_call)
        if caller and 0 < caller["pc"] - CODE <= len(program.code):
            return step(caller, state.read, True)
        return caller

    return unwind


def table_of(program, parts):
    table = ju.FunctionTable(program.arch, CODE, SPACING)
    for part in parts:
        table.add(CODE + part.start, part.rules)
    return table


def walker(program, parts):
    table = table_of(program, parts)

    def unwind(state, in_call):
        *_, last = ju.walk(table, state.registers, state.read, interrupted=not in_call)
        return {"pc": last.pc, **last.registers} if last.part == "outside" else None

    return unwind


def blocks_in(table):
    """What Windows would read. Each block is taken to reach the end of the arena."""
    xdata = table.xdata.tobytes()
    return [
        ju.Block(table.arch, start & ~1, SPACING, packed=word)
        if word & 3
        else ju.Block(table.arch, start & ~1, SPACING, xdata=xdata[word - SPACING :])
        for start, word in table.pdata.tolist()
    ]


def wine_unwinder(program, blocks):
    """The blocks are in order, and count from the start of the program."""

    def step(state, in_call):
        if in_call:  # as Wine's own dispatcher does, for a context that was unwound to a call
            pc = state.registers["pc"] - _CALL_SIZE[program.arch]
            state = replace(state, registers=state.registers | {"pc": pc})
        block = next(each for each in reversed(blocks) if each.start <= state.offset)
        unwound = wine.unwind(state, block.start, block)
        if not unwound:
            return {"pc": None}
        caller = unwound.registers
        if "key A" in program.traits:  # Wine knows only key B, and marks the signature as bad
            caller["pc"] &= ADDRESS_BITS
        return caller | {"d16": state.callers[0].get("d16")}  # `wine` reads a context up to d15

    def unwind(state, in_call):
        caller = step(state, in_call)
        if caller["pc"] and 0 < caller["pc"] - CODE <= len(program.code):
            return step(replace(state, registers=caller), True)
        return caller

    return unwind


def mistakes(program, unwind):
    """The offsets at which an unwinder is wrong, each with the registers."""
    states = trace(program).states
    found = ((state.offset, errors(state, unwind(state, in_call))) for state, in_call in states)
    return {offset: sorted(names) for offset, names in found if names}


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
        return Trace(runs, list(self.states.values()))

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
        call = returned - _CALL_SIZE[self.arch] - CODE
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
