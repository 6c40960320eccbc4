"""Real unwinders cross generated frames at each of their calls, under qemu.

The processor authenticates return addresses. What a backtrace must show is known from running the
same paths under Unicorn.
"""

import json
import pickle
import random
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

import jitunwind as ju
from jitunwind.asm import Assembler
from tests.native import linux
from tests.support.any_frame import programs, traits_run
from tests.support.any_frame.machine import trace
from tests.support.any_frame.record import TRAITS, Program
from tests.support.any_frame.rules import Part, accepted, changed, forgetting
from tests.support.effort import THOROUGH
from tests.support.emulate import CALLEE_SAVED

pytestmark = pytest.mark.native

GUEST = Path(__file__).with_name("any_frame_guest.py")
SEEDS = range(600 if THOROUGH else 60)
INTACT = {"caught": True, "damaged": []}
# What the process preloads, the probe, and the unwinder that it ends up with there.
SETUPS = {
    "libgcc 12": (None, "gnu", linux.LIBGCC_12),
    "LLVM": (None, "llvm", linux.LIBUNWIND),
    "libgcc 14": (linux.LIBGCC_14, "gnu", linux.LIBGCC_14),
}


class Link(NamedTuple):
    """A way to one call of a program. Places are offsets in the arena."""

    program: Program
    call: int  # in the program
    entries: list[int]  # a trampoline's if there is one, and the program's
    path: int
    frees: list[int]  # the bytes that each earlier callee takes off the stack
    returns: list[int]  # outermost first

    def __str__(self):
        return f"{self.program} at {self.call:#x}"


class Arena:
    def __init__(self):
        self.code, self.parts = bytearray(), []

    def add(self, parts):
        start = len(self.code)
        for part in parts:
            self.code += part.code
            self.parts.append((start + part.start, len(part.code), dict(part.rules)))
        return start

    def add_trampoline(self, preserved):
        """Saves what a JIT's own convention does not keep. Returns its start and its return."""
        saved = [name for name in [*CALLEE_SAVED["arm64"], "x30"] if name not in preserved]
        assembler = Assembler("arm64")
        assembler.emit("\n".join(f"str {name}, [sp, #-16]!" for name in saved))
        assembler.emit("ldr x16, [x0], #8; blr x16")
        code = assembler.finish()
        start = self.add([Part(0, code, ju.analyze("arm64", code))])
        return start, start + len(code)

    def links(self, program, parts):
        """Adds a program, and returns a link for each call that is reached with no exception."""
        start, found = self.add(parts), {}
        outer = [] if program.preserved is None else [self.add_trampoline(program.preserved)]
        for entry, path, calls in trace(program).runs:
            for index, call in enumerate(calls):
                entries, returns = zip(*outer, (start + entry, start + call + 4), strict=True)
                frees = [program.helper_calls.get(earlier, 0) for earlier in calls[:index]]
                found[call] = Link(program, call, entries, path, frees, returns)
        return list(found.values())

    def spoiled(self, link, spoil):
        """The same link, in a copy of its program whose rules have been changed."""
        parts, _ = accepted(link.program)
        parts = [part._replace(rules=changed(part.rules, spoil)) for part in parts]
        return next(each for each in self.links(link.program, parts) if each.call == link.call)


def is_overwritten(link, name):
    states = (state for state, in_call in trace(link.program).states if in_call)
    state = next(state for state in states if state.offset == link.call + 4)
    return name in state.callers[0] and state.registers[name] != state.callers[0][name]


@pytest.fixture(scope="module")
def job():
    """The arena, and chains of links by their kind and name. The first of a chain is outermost."""
    arena, rng = Arena(), random.Random(0)
    parts = {each: accepted(each)[0] for each in programs("arm64", SEEDS)}
    links = [link for each in parts for link in arena.links(each, parts[each])]
    usual = [link for link in links if not link.program.outermost]
    fibers = [link for link in links if link.program.outermost]
    chains = {
        "usual": [[link] for link in usual] + [rng.sample(usual, 4) for _ in SEEDS[::3]],
        "fiber": [[rng.choice(usual), link, rng.choice(usual)] for link in fibers],
    }
    for name in "x21", "d11":
        link = next(link for link in usual if is_overwritten(link, name))
        chains[f"without {name}"] = [[arena.spoiled(link, forgetting(name))]]
    for key in "AB":
        # One signature in 128 is zero, so the chain has several.
        signed = [link for link in usual if rule_at(link, parts[link.program]).key == key][:5]
        unsigned = [arena.spoiled(link, lambda rule: replace(rule, key=None)) for link in signed]
        chains[f"without key {key}"] = [unsigned]
    return arena, chains


def rule_at(link, parts):
    part = next(part for part in reversed(parts) if part.start <= link.call)
    return part.rules.at(link.call - part.start)


def name_of(kind, chain):
    return f"{kind}: {', '.join(map(str, chain))}"


@pytest.fixture(scope="module")
def run_guest(tmp_path_factory, job):
    folder, (arena, chains) = tmp_path_factory.mktemp("any_frame"), job
    probes = linux.build_probes(folder)
    orders = {
        name_of(kind, chain): ([(k.entries, k.path, k.frees) for k in chain], kind != "fiber")
        for kind in chains
        for chain in chains[kind]
    }
    (folder / "job").write_bytes(pickle.dumps((bytes(arena.code), arena.parts, orders)))

    @cache
    def run_guest(preload):
        used = [probes[probe] for each, probe, _ in SETUPS.values() if each == preload]
        command = linux.python(GUEST, folder / "job", *used, cpu=linux.WITH_PAC, preload=preload)
        return json.loads(linux.output(command, cwd=folder))

    return run_guest


@pytest.fixture(params=SETUPS)
def seen(request, job, run_guest):
    """For a kind of chain: the name of each, its links, and what was seen, or None on a crash."""
    preload, probe, unwinder = SETUPS[request.param]
    seen = run_guest(preload)[probe]
    assert unwinder.samefile(seen["unwinder"])

    def of_kind(kind):
        named = {name_of(kind, chain): chain for chain in job[1][kind]}
        assert named
        return [(name, chain, seen["chains"][name]) for name, chain in named.items()]

    return of_kind


def return_addresses(chain):
    return [offset for link in chain for offset in link.returns][::-1]


def from_jit_on(backtrace):
    return [place for place in backtrace if not str(place).startswith("take_backtrace")]


def test_the_calls_are_in_functions_with_every_trait(job):
    _, chains = job
    links = [link for kind in ("usual", "fiber") for chain in chains[kind] for link in chain]
    print({kind: len(each) for kind, each in chains.items()})
    assert traits_run(link.program for link in links) == TRAITS["arm64"]


def test_an_exception_crosses_each_frame_with_the_registers_restored(seen):
    throws = {name: result and result["throw"] for name, _, result in seen("usual")}
    assert {name: throw for name, throw in throws.items() if throw != INTACT} == {}


def test_a_backtrace_has_each_call_and_goes_on_into_python(seen):
    for name, chain, result in seen("usual"):
        assert result, name
        expected = [*return_addresses(chain), "escape_from"]
        assert from_jit_on(result["backtrace"])[: len(expected)] == expected, name
        assert "Py_BytesMain" in result["backtrace"], name


def test_a_backtrace_ends_at_an_outermost_frame(seen):
    for name, chain, result in seen("fiber"):
        assert result, name
        assert from_jit_on(result["backtrace"]) == return_addresses(chain[1:]), name


@pytest.mark.parametrize("register", ["x21", "d11"])
def test_a_rule_that_forgets_a_register_is_noticed(seen, register):
    ((_, _, result),) = seen(f"without {register}")
    assert result["throw"] == {"caught": True, "damaged": [register]}


@pytest.mark.parametrize("key", "AB")
def test_return_addresses_are_really_signed(seen, key):
    ((_, _, result),) = seen(f"without key {key}")
    assert result is None
