"""A refusal of `analyze` names the instruction at fault, and what would settle it."""

import re

import pytest

import jitunwind as ju
from jitunwind import Rule
from tests.support.build import assemble

PROLOG, EPILOG = "stp x29,x30,[sp,#-16]!; mov x29,sp", "ldp x29,x30,[sp],#16; ret"
PUSH, POP = "str x30,[sp,#-16]!", "ldr x30,[sp],#16; ret"
RECORD = {"x29": -16, "x30": -8}


def refusal(text, **options):
    """The message, which must be about the instruction that is marked with `>`."""
    with pytest.raises(ju.UnwindError) as raised:
        ju.analyze("arm64", assemble("arm64", text.replace(">", "")), **options)
    assert raised.value.offset == 4 * text.partition(">")[0].count(";"), raised.value
    return raised.value.cause


@pytest.mark.parametrize(
    ("text", "cause", "options"),
    [
        ("nop; >add x20,x20,#1; br x2", "`add x20, x20, #1` overwrites x20", {"preserved": ()}),
        ("str w19,[sp,#-16]!; >mov x19,x0; br x1", "overwrites x19", {"preserved": ["x20"]}),
        ("nop; >fmov d8,x0; ret", "overwrites d8", {"preserved": ["d9"]}),
        ("nop; >blr x1; brk #0", "overwrites the return address", {"outermost": True}),
        ("nop; >mov sp,x0; br x1", "moves sp by an unknown amount", {"outermost": True}),
        (f"nop; >blr x1; {EPILOG}", "saved nowhere", {"parent": Rule(("sp", 16), RECORD)}),
        (
            "nop; >ldr x19,[sp],#16; ret",
            "overwrites x19",
            {"parent": Rule(("sp", 16), {"x19": -16})},
        ),
        (f"{PUSH}; blr x1; >add sp,sp,#16; {POP}", "frees the slot", {"helper_calls": {4: -16}}),
        (f"{PUSH}; sub sp,sp,#16; blr x1; >{POP}", "`ret` at 0x10", {"helper_calls": {8: 16}}),
        (
            f"paciasp; {PUSH}; sub sp,sp,#16; blr x1; >ldr x30,[sp],#16; retaa",
            "`retaa` at 0x14",
            {"helper_calls": {12: 16}},
        ),
        (
            f"{PUSH}; 1: >sub sp,sp,#16; blr x1; cbnz x0,1b; {POP}",
            "sp is 32 below the caller's after `cbnz",
            {"helper_calls": {8: 16}},
        ),
        (
            "cbz x0,1f; str x19,[sp,#-16]!; b 2f; 1: sub sp,sp,#16; 2: >mov x19,#1; br x1",
            "x19 is in x19 after `sub sp, sp, #16` at 0xc, but saved at -16 after `b",
            {"preserved": ()},
        ),
        (
            f"cbz x0,1f; {PROLOG}; br x1; 1: br x2; >mov x0,#1; br x3",
            "may run in the frame at 0xc or 0x10",
            {"jumps": {12: [20]}},
        ),
        (
            f"nop; ret; >blr x1; {EPILOG}",
            "fits no frame",
            {"entries": {8: Rule(("sp", 16), RECORD)}},
        ),
    ],
)
def test_the_option_that_is_named_settles_it(text, cause, options):
    (option,) = options
    message = refusal(text)
    assert cause in message
    assert f"`{option}" in message
    code = assemble("arm64", text.replace(">", ""))
    assert ju.verify(code, ju.analyze("arm64", code, **options))


def test_a_parent_needs_a_depth_if_the_code_counts_from_sp():
    assert "`depth`" in refusal(f"nop; >{EPILOG}", parent=Rule(("x29", 16), RECORD))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{PUSH}; cbz x0,1f; sub sp,sp,#16; 1: >nop; {POP}", "point x29 at the frame first"),
        ("cbz x0,1f; paciasp; 1: >nop; ret", "x30 is in x30 and signed after `paciasp` at 0x4"),
        (f"{PROLOG}; >sub sp,sp,x1; blr x2; {EPILOG}", "at 0x10 needs it; before that, set sp"),
        (f"{PROLOG}; >sub sp,sp,x1; mov x29,x0; br x1", "`mov x29, x0` at 0xc needs it"),
        (f"{PROLOG}; blr x1; >str x0,[sp,#8]; {EPILOG}", "slot that holds the return address"),
        ("paciasp; nop; >retab", "with key B, but key A signed"),
        ("pacibsp; >autiasp; ret", "with key A, but key B signed"),
        (f"paciasp; {PUSH}; blr x1; ldr x30,[sp],#16; >retab", "with key B, but key A signed"),
        (f"paciasp; {PUSH}; blr x1; ldr x30,[sp],#16; >ret", "still signed"),
        (f"{PUSH}; blr x1; ldr x30,[sp],#16; >retaa", "is not signed"),
        ("paciasp; >paciasp; retaa", "signed already"),
        ("paciasp; add sp,sp,#32; >autiasp; ret", "with another sp"),
        ("sub sp,sp,#16; >paciasp; autiasp; add sp,sp,#16; ret", "another modifier"),
        ("nop; >.inst 0x043f57ff; .inst 0x043f503f; ret", "`addvl sp, sp, #-1` makes the frame"),
        ("nop; >.inst 0xffffffff; ret", "is no known instruction"),
    ],
)
def test_no_option_is_named_where_the_code_must_change(text, cause):
    message = refusal(text)
    assert cause in message
    assert not re.search("`(helper_calls|jumps|entries|parent)`", message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arch": "x86"}, "unknown architecture 'x86'"),
        ({"code": "c0035fd6"}, "must be bytes, not str"),
        ({"code": 8}, "must be bytes, not int"),
        ({"code": b""}, "0 bytes are not a whole, positive number"),
        ({"code": bytes(5)}, "5 bytes are not a whole"),
        ({"preserved": "x19"}, "preserved must list registers"),
        ({"preserved": 19}, "preserved must list registers"),
        ({"preserved": ["r4"]}, "preserved names 'r4'"),
        ({"entries": 4}, "entries must be offsets"),
        ({"entries": [2]}, "an offset in entries is 2"),
        ({"entries": [20]}, "an offset in entries is 20"),
        ({"entries": {4: None}}, "a value of entries must be a Rule"),
        ({"entries": {0: Rule(("sp", 0))}, "parent": Rule(("sp", 16))}, "two different rules"),
        ({"parent": ("sp", 0)}, "parent must be a Rule"),
        ({"parent": Rule("sp")}, "parent needs a register and an offset"),
        ({"parent": Rule(("sp", 1.5))}, "must be an integer"),
        ({"parent": Rule(("sp", 1 << 31))}, "ends at 2 GiB"),
        ({"parent": Rule(("sp", 0), key="a")}, "the keys are 'A' and 'B'"),
        ({"parent": Rule(("sp", 0), key="A"), "arch": "arm"}, "only ARM64 has keys"),
        ({"parent": Rule(("sp", 0), {"sp": -8})}, "parent names 'sp'"),
        ({"parent": Rule(("sp", 16), {"x30": -8, "lr": -16})}, "one register under two names"),
        ({"parent": Rule(("sp", 16), depth=32)}, "depth 32, but the caller's sp at sp+16"),
        ({"helper_calls": [8]}, "helper_calls must map"),
        ({"helper_calls": {4: 16}}, "offset 0x4: helper_calls names this, but it is no call"),
        ({"helper_calls": {-4: 16}}, "an offset in helper_calls is -4"),
        ({"helper_calls": {8: "16"}}, "a value of helper_calls must be an integer"),
        ({"jumps": {4: "leaves"}}, "offset 0x4: jumps names this, but it is no call"),
        ({"jumps": {8: "leave"}}, "'leaves', 'stays' or offsets, not 'leave'"),
        ({"jumps": {8: 12}}, "'leaves', 'stays' or offsets, not int"),
        ({"jumps": {8: [400]}}, "an offset in jumps is 400"),
        ({"outermost": 1}, "True or False"),
    ],
)
def test_bad_input_is_named(arguments, message):
    good = {"arch": "arm64", "code": assemble("arm64", f"{PROLOG}; blr x1; {EPILOG}")}
    with pytest.raises(ju.UnwindError, match=re.escape(message)):
        ju.analyze(**good | arguments)
