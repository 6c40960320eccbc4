"""`analyze` on small listings. Each expected rule is read off the instructions."""

import pickle

import pytest

import jitunwind as ju
from jitunwind import Rule
from tests.support.build import assemble

PROLOG, EPILOG = "stp x29,x30,[sp,#-16]!; mov x29,sp", "ldp x29,x30,[sp],#16; ret"
RECORD = {"x29": -16, "x30": -8}
LEAF, PUSHED, CHAINED = (
    Rule(("sp", 0)),
    Rule(("sp", 16), RECORD),
    Rule(("x29", 16), RECORD, depth=16),
)


def analyze(text, arch="arm64", **options):
    code = assemble(arch, text)
    rules = ju.analyze(arch, code, **options)
    assert ju.verify(code, rules)
    return rules


def lone_link(depth):
    return Rule(("sp", depth), {"x30": -16})


# A listing, and the rule at some of its offsets.
TRAITS = {
    "a pair in any order": (
        "stp x30,x19,[sp,#-16]!; mov x19,x0; blr x1; ldp x30,x19,[sp],#16; ret",
        {0: LEAF, 8: Rule(("sp", 16), {"x30": -16, "x19": -8}), 16: LEAF},
    ),
    "a frame on each path": (
        "cbz x0,1f; str x30,[sp,#-16]!; blr x1; ldr x30,[sp],#16; ret;"
        "1: stp x21,x30,[sp,#-32]!; blr x1; ldp x21,x30,[sp],#32; ret",
        {8: lone_link(16), 20: LEAF, 24: Rule(("sp", 32), {"x21": -32, "x30": -24})},
    ),
    "a late prolog": (
        "add x0,x0,#1;" * 80 + f"{PROLOG}; blr x1; {EPILOG}",
        {320: LEAF, 328: CHAINED},
    ),
    "a q register": (
        "str q8,[sp,#-16]!; fmov d8,x0; ldr q8,[sp],#16; ret",
        {8: Rule(("sp", 16), {"d8": -16})},
    ),
    "a save in a register": ("mov x9,x30; mov x30,#0; ret x9", {8: Rule(("sp", 0), {"x30": "x9"})}),
    "key A": (
        f"paciasp; {PROLOG}; blr x1; ldp x29,x30,[sp],#16; autiasp; ret",
        {0: LEAF, 12: Rule(("x29", 16), RECORD, "A", 16), 20: Rule(("sp", 0), key="A"), 24: LEAF},
    ),
    "retaa": ("paciasp; nop; retaa", {8: Rule(("sp", 0), key="A")}),
    "retab": ("pacibsp; nop; retab", {8: Rule(("sp", 0), key="B")}),
    "bti": (f"hint #34; {PROLOG}; hint #36; {EPILOG}", {4: LEAF, 8: PUSHED, 16: CHAINED}),
    "a trap between two saves": (
        f"{PROLOG}; cmp sp,x16; b.lo 1f; str x19,[sp,#-16]!; mov x19,x0; ldr x19,[sp],#16;"
        f"{EPILOG}; 1: brk #1",
        {24: Rule(("x29", 16), RECORD | {"x19": -32}, depth=32), 36: CHAINED},
    ),
    "saves after x29, then alloca": (
        f"{PROLOG}; str x19,[sp,#-16]!; mov x19,x0; sub sp,sp,x2; blr x1; sub sp,x29,#16;"
        f"ldr x19,[sp],#16; {EPILOG}",
        {20: Rule(("x29", 16), RECORD | {"x19": -32}), 32: CHAINED},
    ),
    "a realigned frame": (
        f"{PROLOG}; sub x9,sp,#64; and sp,x9,#-64; blr x1; mov sp,x29; {EPILOG}",
        {16: Rule(("x29", 16), RECORD), 24: CHAINED},
    ),
    "a probe loop without x29": (
        "sub x9,sp,#16,lsl #12; 1: sub sp,sp,#1,lsl #12; cmp sp,x9; str xzr,[sp]; b.ne 1b;"
        "add sp,sp,#16,lsl #12; ret",
        {12: Rule(("x9", 0x10000)), 20: Rule(("sp", 0x10000)), 24: LEAF},
    ),
    "a jump table elsewhere": (
        f"{PROLOG}; ldr x9,[x1,x0,lsl #3]; br x9; blr x2; {EPILOG}; blr x3; {EPILOG}",
        {16: CHAINED, 24: LEAF, 28: CHAINED},
    ),
    "a landing pad": (f"{PROLOG}; blr x1; {EPILOG}; mov x2,x0; blr x3", {16: LEAF, 20: CHAINED}),
    "a call at the end": (f"{PROLOG}; blr x1", {8: CHAINED}),
    "a call that does not return": (
        f"cbz x0,1f; {PROLOG}; blr x1; 1: ret",
        {12: CHAINED, 16: LEAF},
    ),
    "a callee that frees its arguments": (
        "str x30,[sp,#-16]!; sub sp,sp,#32; blr x1; sub sp,sp,#32; add sp,sp,#32;"
        "ldr x30,[sp],#16; ret",
        {8: lone_link(48), 12: lone_link(16), 16: lone_link(48)},
    ),
    "freeing its own arguments": ("add sp,sp,#32; ret", {4: Rule(("sp", -32))}),
    "a subroutine inside": (f"{PROLOG}; bl 1f; {EPILOG}; 1: add x0,x0,#1; ret", {24: CHAINED}),
    "a side exit through a literal": (
        f"{PROLOG}; cbz x0,1f; blr x1; {EPILOG}; 1: ldr x16,2f; br x16; 2: .quad 0x12345678",
        {20: LEAF, 28: CHAINED},
    ),
    "a second entry that nothing names": (
        f"{PROLOG}; 1: blr x1; cbnz x0,1b; {EPILOG}; {PROLOG}; mov x0,x2; b 1b",
        {24: LEAF, 28: PUSHED, 36: CHAINED},
    ),
}


@pytest.mark.parametrize("trait", TRAITS)
def test_the_bytes_alone_give_the_rules(trait):
    text, expected = TRAITS[trait]
    rules = analyze(text)
    assert {offset: rules.at(offset) for offset in expected} == expected


def test_thumb_code_may_reuse_its_frame_pointer():
    text = "push {r7,lr}; mov r7,sp; push {r5,r6}; mov r7,r0; blx r1; pop {r5,r6}; pop {r7,pc}"
    saved = {"r5": -16, "r6": -12, "r7": -8, "lr": -4}
    assert analyze(text, "arm").at(8) == Rule(("sp", 16), saved)


def test_preserved_decides_which_registers_get_a_rule():
    text = "stp x9,x19,[sp,#-16]!; mov x9,#0; mov x19,#0; ldp x9,x19,[sp],#16; ret"
    assert analyze(text).at(12).saved == {"x19": -8}
    assert analyze(text, preserved=["X9", "sp"]).at(12).saved == {"x9": -16}
    assert analyze(text, preserved=()).at(12).saved == {}


def test_entries_start_as_offset_0_does_or_in_a_frame_of_their_own():
    text = f"{PROLOG}; blr x1; {EPILOG}; add x0,x0,#1; br x2"
    assert analyze(text).at(20) == CHAINED  # taken for a landing pad
    assert analyze(text, entries=[20]).at(20) == LEAF
    assert analyze(text, entries={20: lone_link(48)}).at(20) == lone_link(48)


def test_a_stub_takes_down_the_frame_of_its_parent():
    parent = analyze(f"{PROLOG}; str x19,[sp,#-16]!; br x1").at(12)
    stub = analyze(f"mov x19,#1; blr x1; ldr x19,[sp],#16; {EPILOG}", parent=parent)
    whole = Rule(("x29", 16), RECORD | {"x19": -32}, depth=32)
    assert list(stub) == [(0, whole), (12, CHAINED), (16, LEAF)]


def test_a_stencil_may_add_to_the_frame_of_its_parent():
    text = "str x20,[sp,#-16]!; mov x20,#1; blr x1; ldr x20,[sp],#16"
    assert analyze(text, parent=PUSHED).at(8) == Rule(("sp", 32), RECORD | {"x20": -32})


@pytest.mark.parametrize("change", [-16, 0, 16])
def test_helper_calls_say_how_far_a_callee_moves_sp(change):
    text = f"str x30,[sp,#-16]!; sub sp,sp,#32; blr x1; add sp,sp,#{32 - change}; ldr x30,[sp],#16"
    rules = analyze(f"{text}; ret", helper_calls={8: change})
    assert [rules.at(8), rules.at(12)] == [lone_link(48), lone_link(48 - change)]


@pytest.mark.parametrize(
    ("jumps", "expected"),
    [
        ({12: "stays", 16: "leaves"}, CHAINED),
        ({12: "leaves", 16: "stays"}, LEAF),
        ({12: [20]}, CHAINED),
        ({16: [20]}, LEAF),
    ],
)
def test_jumps_say_which_computed_jump_stays(jumps, expected):
    text = f"cbz x0,1f; {PROLOG}; br x1; 1: br x2; mov x0,#1; br x3"
    assert analyze(text, jumps=jumps).at(20) == expected


def test_a_backtrace_ends_in_a_fiber_and_in_its_stubs():
    fiber = analyze("mov sp,x0; mov x29,#0; blr x1; brk #0", outermost=True)
    stub = analyze("mov x19,#0; blr x1; br x2", parent=fiber.at(8))
    assert [rule.saved for rules in (fiber, stub) for _, rule in rules] == [{"x30": None}] * 2


def test_rules_are_values():
    code = assemble("arm64", f"{PROLOG}; {EPILOG}")
    rules = ju.analyze("arm64", code)
    stated = ju.Rules("arm64", 16, {0: LEAF, 4: PUSHED, 8: CHAINED, 12: LEAF})
    same = [stated, pickle.loads(pickle.dumps(rules)), ju.analyze("arm64", bytearray(code))]
    assert {rules, *same} == {rules}
    assert (rules.arch, rules.length) == ("arm64", 16)
    with pytest.raises(TypeError):
        rules.at(4).saved["x19"] = -24


def test_a_change_of_depth_alone_prints_no_line():
    lines = str(analyze(f"{PROLOG}; sub sp,sp,#32; mov sp,x29; {EPILOG}")).splitlines()
    assert [line[:6] for line in lines] == ["0x0000", "0x0004", "0x0008", "0x0014"]


def test_a_stated_rule_prints_as_a_found_one_does():
    rule = Rule((("x29", 8), 16), {"x19": ("sp", 8), "x20": "x9", "x30": None}, "B")
    places = "x19 at sp+8, x20 in x9, x30 gone"
    assert str(rule) == f"caller's sp = [x29+8]+16, {places}, signed with key B"
