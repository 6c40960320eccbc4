"""The rules of a function in a file, whose conventions nobody has stated."""

import pytest

import jitunwind as ju
from jitunwind import Rule
from jitunwind._analysis.program import Program, Segment
from jitunwind._isa import ARM64
from jitunwind._verify.rules import verify_function
from tests.support.build import assemble

LEAF, PUSHED = Rule(("sp", 0)), Rule(("sp", 16), {"x30": -16})
PUSH, POP = "str x30, [sp, #-16]!", "ldr x30, [sp], #16"


def verify(text, rows, *, calls_only=False):
    code = assemble("arm64", text)
    program = Program(ARM64, [Segment(0x1000, code)], works=True)
    rules = ju.Rules("arm64", len(code), {0: LEAF} | rows)
    return verify_function(program, 0x1000, rules, is_called=True, calls_only=calls_only)


def test_an_outlined_piece_is_not_wrong_and_gets_no_advice_that_a_file_cannot_take():
    report = verify("ldr x19, [sp, #8]; ret", {})
    assert report.verdict == "unknown"
    assert report.findings[0].message.endswith("overwrites x19, which is saved nowhere")
    assert not any(each.affects_call for each in report.findings)


def test_a_return_address_that_is_saved_nowhere_is_wrong():
    assert verify("blr x1; brk #1", {}, calls_only=True).verdict == "wrong"


def test_a_callee_may_free_its_arguments():
    text = f"{PUSH}; str x0, [sp, #-16]!; blr x1; blr x2; {POP}; ret"
    report = verify(text, {4: PUSHED, 8: Rule(("sp", 32), {"x30": -16}), 12: PUSHED, 20: LEAF})
    assert report.verdict == "unknown"


def test_a_scratch_register_that_is_saved_does_not_outlast_a_call():
    text = "stp x9, x30, [sp, #-16]!; mov x9, sp; blr x1; ldp x9, x30, [sp], #16; ret"
    by_sp, by_x9 = (Rule((base, 16), {"x9": -16, "x30": -8}) for base in ("sp", "x9"))
    assert verify(text, {4: by_sp, 16: LEAF})
    assert verify(text, {4: by_sp, 8: by_x9, 12: by_sp, 16: LEAF}).verdict == "wrong"


def test_an_unwinder_authenticates_with_the_callers_sp():
    text = "sub sp, sp, #16; paciasp; nop; autiasp; add sp, sp, #16; ret"
    plain, signed = Rule(("sp", 16)), Rule(("sp", 16), key="A")
    report = verify(text, {4: plain, 8: signed, 16: plain, 20: LEAF})
    assert (report.verdict, report.findings[0].offset) == ("wrong", 8)


def test_a_fault_at_a_call_in_a_landing_pad_is_not_hidden_by_a_harmless_one():
    text = f"{PUSH}; nop; blr x1; {POP}; ret; mov x1, x0; blr x2; brk #1"
    rows = {8: PUSHED, 16: LEAF, 20: PUSHED, 24: LEAF}
    found = [(each.offset, each.affects_call) for each in verify(text, rows).findings]
    assert found == [(4, False), (24, True)]


@pytest.mark.parametrize(("start", "verdict"), [(16, "proved"), (20, "unknown")])
def test_a_landing_pad_whose_first_rule_is_wrong_is_not_taken_for_data(start, verdict):
    text = f"cbz x0, 1f; {PUSH}; blr x1; b 2f; mov x1, x0; ldr x30, [sp]; 2: {POP}; 1: br x3"
    rows = {8: PUSHED, 16: LEAF, start: PUSHED, 28: LEAF}
    assert verify(text, rows).verdict == verdict


@pytest.mark.parametrize(("base", "verdict"), [("x29", "proved"), ("sp", "unknown")])
def test_a_landing_pad_may_be_that_of_a_call_after_alloca(base, verdict):
    text = (
        "stp x29, x30, [sp, #-16]!; mov x29, sp; blr x1; sub sp, sp, x0; blr x1;"
        "1: mov sp, x29; ldp x29, x30, [sp], #16; ret; mov x1, x0; b 1b"
    )
    by = {name: Rule((name, 16), {"x29": -16, "x30": -8}) for name in ("sp", "x29")}
    assert verify(text, {4: by["sp"], 8: by["x29"], 28: LEAF, 32: by[base]}).verdict == verdict


def test_rules_do_not_prove_which_call_a_landing_pad_belongs_to():
    text = f"{PUSH}; blr x1; str x19, [sp, #-16]!; blr x1; ldr x19, [sp], #16; {POP}; ret; blr x2"
    deeper = Rule(("sp", 32), {"x19": -32, "x30": -16})
    for pad in PUSHED, deeper:
        rows = {4: PUSHED, 12: deeper, 20: PUSHED, 24: LEAF, 28: pad}
        assert verify(text, rows, calls_only=True).verdict == "unknown"
