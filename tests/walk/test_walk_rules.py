"""A walk over rules must agree with execution, also in frames that Windows' codes cannot say."""

from itertools import accumulate

import pytest
import unicorn

import jitunwind as ju
from jitunwind.debug import Location, SourceMap
from jitunwind.gcinfo import GcInfo, Slot
from tests.support import emulate
from tests.support.build import assemble
from tests.support.emulate import CALLEE_SAVED, INTEGERS, register_id
from tests.support.generate import generate

OUTER, INNER, NATIVE, SP = 0x1000, 0x1100, 0x8000, 0x4000


def rule(base, offset, key=None, **saved):
    return ju.Rule((base, offset), saved, key)


# Each instruction, with the rule before it. The outer function keeps its return address and a
# caller's register in other registers, and passes stack arguments, which the inner one frees.
PROGRAMS = {
    "arm64": (
        [
            ("str x19, [sp, #-16]!", rule("sp", 0)),
            ("mov x19, x30", rule("sp", 16, x19=-16)),
            ("str x21, [sp, #8]", rule("sp", 16, x19=-16, x30="x19")),
            ("mov x21, x20", rule("sp", 16, x19=-16, x21=-8, x30="x19")),
            ("mov x20, #7", rule("sp", 16, x19=-16, x21=-8, x30="x19", x20="x21")),
            ("sub sp, sp, #32", rule("sp", 16, x19=-16, x21=-8, x30="x19", x20="x21")),
            ("blr x1", rule("sp", 48, x19=-16, x21=-8, x30="x19", x20="x21")),
            ("mov x20, x21", rule("sp", 16, x19=-16, x21=-8, x30="x19", x20="x21")),
            ("mov x30, x19", rule("sp", 16, x19=-16, x21=-8, x30="x19")),
            ("ldp x19, x21, [sp], #16", rule("sp", 16, x19=-16, x21=-8)),
            ("ret", rule("sp", 0)),
        ],
        [
            (".inst 0xd503237f", rule("sp", 0)),  # pacibsp
            ("stp x30, x19, [sp]", rule("sp", 0, "B")),
            ("fmov d0, x21", rule("sp", 0, "B", x30=0, x19=8)),
            ("mov x21, #1", rule("sp", 0, "B", x30=0, x19=8, x21="d0")),
            ("mov x19, #2", rule("sp", 0, "B", x30=0, x19=8, x21="d0")),
            ("ldp x30, x19, [sp]", rule("sp", 0, "B", x30=0, x19=8, x21="d0")),
            (".inst 0xd50323ff", rule("sp", 0, "B", x21="d0")),  # autibsp
            ("add sp, sp, #32", rule("sp", 0, x21="d0")),
            ("fmov x21, d0", rule("sp", -32, x21="d0")),
            ("ret", rule("sp", -32)),
        ],
    ),
    "arm": (
        [
            ("push {r4, r6}", rule("sp", 0)),
            ("mov r4, lr", rule("sp", 8, r4=-8, r6=-4)),
            ("mov r6, r5", rule("sp", 8, r4=-8, r6=-4, lr="r4")),
            ("movs r5, #7", rule("sp", 8, r4=-8, r6=-4, lr="r4", r5="r6")),
            ("sub sp, #32", rule("sp", 8, r4=-8, r6=-4, lr="r4", r5="r6")),
            ("blx r1", rule("sp", 40, r4=-8, r6=-4, lr="r4", r5="r6")),
            ("mov r5, r6", rule("sp", 8, r4=-8, r6=-4, lr="r4", r5="r6")),
            ("mov lr, r4", rule("sp", 8, r4=-8, r6=-4, lr="r4")),
            ("pop {r4, r6}", rule("sp", 8, r4=-8, r6=-4)),
            ("bx lr", rule("sp", 0)),
        ],
        [
            ("strd lr, r4, [sp]", rule("sp", 0)),
            ("mov r0, r6", rule("sp", 0, lr=0, r4=4)),
            ("movs r6, #1", rule("sp", 0, lr=0, r4=4, r6="r0")),
            ("movs r4, #2", rule("sp", 0, lr=0, r4=4, r6="r0")),
            ("ldrd lr, r4, [sp]", rule("sp", 0, lr=0, r4=4, r6="r0")),
            ("add sp, #32", rule("sp", 0, r6="r0")),
            ("mov r6, r0", rule("sp", -32, r6="r0")),
            ("bx lr", rule("sp", -32)),
        ],
    ),
}


def stated(arch, listing):
    pieces = [bytes(assemble(arch, text)) for text, _ in listing]
    *offsets, length = accumulate(map(len, pieces), initial=0)
    rows = {offset: rule for offset, (_, rule) in zip(offsets, listing, strict=True)}
    return b"".join(pieces), ju.Rules(arch, length, rows)


def execute(arch):
    """Before each instruction: the frames, the registers, the stack, and the true callers."""
    cpu, thumb = emulate.processor(arch), int(arch == "arm")
    cpu.mem_map(0, 0x10000)
    table = ju.FunctionTable(arch, OUTER, 0x1000)
    for address, name, listing in zip((OUTER, INNER), ("f", "g"), PROGRAMS[arch], strict=True):
        code, rules = stated(arch, listing)
        cpu.mem_write(address, code)
        table.add(address, rules, name=name)
    names, callers, steps = [*INTEGERS[arch], *(f"d{n}" for n in range(16))], [], []
    start = {name: 0x100 + number for number, name in enumerate(names) if name != "pc"}
    for name, value in (start | {"sp": SP, "lr": NATIVE | thumb, names[1]: INNER | thumb}).items():
        cpu.reg_write(register_id(arch, name), value)

    def step(cpu, pc, size, _):
        registers = {name: cpu.reg_read(register_id(arch, name)) for name in names}
        if pc in (OUTER, INNER):
            kept = {name: registers[name] for name in ["sp", *CALLEE_SAVED[arch]]}
            callers.insert(0, kept | {"pc": registers["lr"] & ~1})
        elif pc == callers[0]["pc"]:
            del callers[0]
        frames = list(ju.walk(table, registers, cpu.mem_read))
        steps.append((frames, registers, bytes(cpu.mem_read(0, SP)), callers.copy()))

    cpu.hook_add(unicorn.UC_HOOK_CODE, step)
    cpu.emu_start(OUTER | thumb, NATIVE)
    return steps


@pytest.mark.parametrize("arch", PROGRAMS)
def test_every_instruction_gives_the_true_callers(arch):
    steps = execute(arch)
    assert len(steps) == sum(map(len, PROGRAMS[arch]))
    for frames, registers, memory, callers in steps:
        assert [dict(frame.registers) for frame in frames[1:]] == callers
        assert [frame.name for frame in frames] == ["g", "f", None][-len(frames) :]
        for frame in frames[1:]:
            assert not frame.saved_at.keys() & frame.held_in.keys()
            for name in CALLEE_SAVED[arch]:
                if name in frame.saved_at:
                    slot = memory[frame.saved_at[name] :][: 4 if arch == "arm" else 8]
                    assert frame.registers[name] == int.from_bytes(slot, "little")
                else:
                    assert frame.registers[name] == registers[frame.held_in.get(name, name)]


@pytest.mark.parametrize("arch", PROGRAMS)
def test_the_rules_of_generated_functions_give_the_true_caller(arch):
    functions = [generate(arch, seed) for seed in range(20)]
    for function in (f for f in functions if not any(e.condition for e in f.epilogs)):
        table = ju.FunctionTable(arch, emulate.CODE, emulate.SPACING)
        table.add(emulate.CODE, ju.analyze(arch, function.code))
        for state in emulate.every_state(function):
            _, caller = ju.walk(table, state.registers, state.read)
            assert caller.registers == state.callers[0], (function, state.offset)


def test_a_root_is_where_the_callee_has_moved_it():
    walks = {frames[0].pc: frames for frames, *_ in execute("arm64")}
    inner, outer, _ = walks[INNER + 36]
    moved = walks[INNER + 16][1]
    gc = GcInfo(44, safepoints={28: [Slot("x19"), Slot("x21")]})
    assert [(root.address, root.register) for root in gc.roots(moved)] == [
        (SP - 48 + 8, None),
        (None, "d0"),
    ]
    assert GcInfo(40, safepoints={36: []}).roots(inner, caller_sp=outer.sp) == []


def test_a_source_map_finds_the_call():
    call, after = Location(file="f.py", line=1), Location(file="f.py", line=2)
    outer = next(frames[1] for frames, *_ in execute("arm64") if len(frames) == 3)
    assert SourceMap([(24, call), (28, after)]).locations(outer) == (call,)


def walk(rules, stack=b"", interrupted=True, **registers):
    table = ju.FunctionTable("arm64", OUTER, 0x1000)
    for address, each in zip((OUTER, INNER), rules, strict=False):
        table.add(address, each)

    def read(address, size):
        return stack[address - SP :][:size]

    return list(ju.walk(table, {"sp": SP} | registers, read, interrupted=interrupted))


def only(rule, **options):
    return ju.Rules("arm64", 16, {0: rule}, **options)


def test_a_backtrace_ends_where_the_return_address_is_gone():
    frames = walk([only(rule("sp", 16, x30=None)), only(rule("sp", 0))], pc=INNER, x30=OUTER + 4)
    assert [(frame.pc, frame.part) for frame in frames] == [(INNER, "body"), (OUTER + 4, "body")]


def test_a_caller_knows_what_the_convention_preserves():
    inner = only(rule("sp", 0, x10=None), preserved=["x9", "x10"])
    outer = only(rule("sp", 16, x30=-16))
    given = {"pc": INNER, "x30": OUTER + 4, "x9": 9, "x10": 10, "x19": 19}
    _, caller, native = walk([outer, inner], NATIVE.to_bytes(8, "little"), **given)
    assert caller.registers == {"pc": OUTER + 4, "sp": SP, "x9": 9}
    assert native.registers == {"pc": NATIVE, "sp": SP + 16}
    gc = GcInfo(16, safepoints={4: [Slot("x9")]})
    assert [root.register for root in gc.roots(caller)] == ["x9"]


def test_a_walk_from_a_return_address_keeps_what_the_convention_preserves():
    rules = only(rule("x9", 16, x30=-16), preserved=["x9"])
    frames = walk([rules], NATIVE.to_bytes(8, "little"), interrupted=False, pc=OUTER + 4, x9=SP)
    assert frames[1].pc == NATIVE


def test_parts_follow_the_size_of_the_frame():
    saved = {"x29": -16, "x30": -8}
    built = [rule("sp", 0), rule("sp", 16, **saved), ju.Rule(("x29", 16), saved, depth=16)]
    body = ju.Rule(("x29", 16), saved, depth=48)
    rules = ju.Rules(
        "arm64", 28, dict(zip(range(0, 28, 4), [*built, body, *built[1::-1], body], strict=True))
    )
    given = {"x29": SP, "x30": NATIVE}
    parts = [walk([rules], bytes(16), pc=OUTER + at, **given)[0].part for at in range(0, 28, 4)]
    assert parts == ["prolog"] * 3 + ["body", "epilog", "epilog", "body"]
    alloca = ju.Rules("arm64", 8, {0: body, 4: rule("x29", 16, **saved)})
    assert walk([alloca], bytes(16), pc=OUTER, **given)[0].part == "body"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (rule("sp", -16, x30="x19"), "the stack is cyclic"),
        (rule("sp", 0, x30="x9"), "the return address is in x9, which is not known"),
        (rule("x19", 0), "below this frame"),
        (rule("sp", -2 * SP), "below this frame"),
    ],
)
def test_a_stack_that_cannot_be_walked_is_refused(bad, message):
    with pytest.raises(ju.UnwindError, match=message):
        walk([only(bad)], pc=OUTER, x19=OUTER + 4)


def test_a_dump_has_each_rule_beside_its_instruction():
    code, rules = stated("arm", PROGRAMS["arm"][1])
    assert ju.dump(code, rules).splitlines()[:3] == [
        "rules 0x0..0x14",
        "    0x0000  strd lr, r4, [sp]                 caller's sp = sp+0",
        "    0x0004  mov r0, r6                        caller's sp = sp+0, lr at 0, r4 at 4",
    ]
    whole = [line.split()[:2] for line in ju.dump(code, rules, body=True).splitlines()[1:]]
    assert [name for _, name in whole] == [text.split()[0] for text, _ in PROGRAMS["arm"][1]]
    assert [int(offset, 16) for offset, _ in whole] == [0, 4, 6, 8, 10, 14, 16, 18]
    assert len(ju.dump(b"", rules).splitlines()) == 1 + len(list(rules))
