"""The verifier on four real binaries. Each "wrong" that it finds is confirmed by running."""

from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest
import unicorn

from jitunwind._check.verifier import verify_program
from jitunwind._check.verifier.helpers import instruction_at
from jitunwind._files.binary import read_binary
from tests.support import binaries, emulate, judges, wine

pytestmark = pytest.mark.judge

# The entry, and the first offset at which Wine recovers a wrong caller.
FAULTS = {
    "msvc": {0x7ADC8: 0x18, 0x7B064: 0x14},
    "ryujit": {0x5B9930: 0x8, 0x5B99C4: 0x80, 0x5B9B20: 0xD4, 0x5B9C88: 0xC4, 0x5B9EA0: 0x38},
    "clang": {},
    "rustc": {},
}


@cache
def program_of(producer):
    return read_binary(judges.cached(f"{producer}.dll").read_bytes()).program


@pytest.mark.parametrize(
    ("producer", "share"), [("ryujit", 0.99), ("msvc", 0.95), ("clang", 0.99), ("rustc", 0.99)]
)
def test_whole_functions_are_proved(producer, share):
    program = program_of(producer)
    reports = {program.blocks[i].start: report for i, report in verify_program(program).items()}
    whole = [f.rva for f in binaries.functions(producer) if f.unwind.is_whole]
    assert Counter(reports[rva].verdict for rva in whole)["proved"] >= share * len(whole)
    wrong = {rva: r.findings[0].offset for rva, r in reports.items() if r.verdict == "wrong"}
    assert wrong == FAULTS[producer]


def route(program, start, goal):
    """Instructions that lead from one address to another. A jump table may lead straight there."""
    paths, seen = [[start]], {start}
    for path in paths:
        pc = path[-1]
        if pc == goal:
            return path
        instruction = instruction_at(program, pc)
        onward = [pc + 4] if instruction.flow in ("next", "call", "branch") else []
        onward += [pc + instruction.target] if instruction.flow in ("branch", "jump") else []
        onward += [goal] if instruction.text.startswith("br ") else []
        paths += [[*path, to] for to in onward if to not in seen]
        seen.update(onward)
    raise AssertionError(f"nothing leads to {goal:#x}")


def run_along(program, path):
    """The registers at both ends of a path, and the stack at its end. Branches are forced."""
    cpu = emulate.processor("arm64")
    cpu.mem_map(emulate.STACK, emulate.STACK_SIZE)
    cpu.mem_map(wine.IMAGE_BASE, emulate.STACK - wine.IMAGE_BASE)
    for section in program.sections:
        cpu.mem_write(wine.IMAGE_BASE + section.address, bytes(section.data))

    def map_on_demand(cpu, access, address, size, value, data):
        cpu.mem_map(address & ~0xFFF, 0x1000)
        return True

    cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, map_on_demand)
    names = [*emulate.INTEGERS["arm64"], *(f"d{n}" for n in range(8, 16))]
    ids = [emulate.register_id("arm64", name) for name in names]
    top = emulate.STACK + emulate.STACK_SIZE - 0x100
    first = {name: 0x1000_0000 + 0x10000 * n for n, name in enumerate(names)} | {"sp": top}
    cpu.reg_write_batch(list(zip(ids, first.values(), strict=True)))
    for pc in path[:-1]:
        if instruction_at(program, pc).flow == "next":
            cpu.emu_start(wine.IMAGE_BASE + pc, wine.IMAGE_BASE + pc + 4, count=1)
    last = dict(zip(names, cpu.reg_read_batch(ids), strict=True))
    stack = {at: bytes(cpu.mem_read(at, 4)) for at in range(last["sp"], top, 4)}
    return first, last | {"pc": wine.IMAGE_BASE + path[-1]}, stack


def wine_is_right(program, path):
    first, last, stack = run_along(program, path)
    block = next(block for block in program.blocks if block.start <= path[-1] < block.end)
    function = SimpleNamespace(arch="arm64")
    state = emulate.State(function, wine.IMAGE_BASE, last, (), stack)
    caller = wine.unwind(state, block.start, block).registers
    truth = {name: first[name] for name in ["sp", *emulate.CALLEE_SAVED["arm64"]]}
    return (truth | {"pc": first["lr"]}).items() <= caller.items()


@pytest.mark.parametrize(
    ("producer", "rva"), [(producer, rva) for producer in FAULTS for rva in FAULTS[producer]]
)
def test_each_fault_shows_under_emulation(producer, rva):
    program = program_of(producer)
    earlier = [block for block in program.blocks if block.start <= rva]
    start = next(block.start for block in earlier[::-1] if not block.decode().phantom)
    path = route(program, start, rva + FAULTS[producer][rva])
    assert wine_is_right(program, path[:2])
    if instruction_at(program, path[-1]).text == "ret":
        first, last, _ = run_along(program, path)
        assert last["sp"] != first["sp"], "it returns with its frame still on the stack"
    else:
        assert not wine_is_right(program, path)
