"""Rules that a JIT states itself, checked against its code."""

import pytest

import jitunwind as ju
from jitunwind import Rule
from tests.support.build import assemble

FUNCTION = "stp x29,x30,[sp,#-16]!; mov x29,sp; blr x1; ldp x29,x30,[sp],#16; ret"
RECORD = {"x29": -16, "x30": -8}
LEAF, PUSHED = Rule(("sp", 0)), Rule(("sp", 16), RECORD)


def verify(text, rows, arch="arm64", **options):
    code = assemble(arch, text)
    return ju.verify(code, ju.Rules(arch, len(code), rows, **options))


def first_finding(report):
    return report.verdict, report.findings[0].offset, report.findings[0].found


@pytest.mark.parametrize(
    "body",
    [
        PUSHED,
        Rule(("fp", 16), {"FP": -16, "lr": -8, "x19": "x19"}),
        Rule(("x29", 16), RECORD, depth=16),
        Rule(("sp", 16), {"x29": ("sp", 0), "x30": ("x29", 8)}),
    ],
    ids=str,
)
def test_any_right_rule_is_proved(body):
    assert verify(FUNCTION, {16: LEAF, 0: LEAF, 4: PUSHED, 8: body})


@pytest.mark.parametrize(
    ("rows", "offset", "found"),
    [
        ({4: LEAF, 8: PUSHED}, 4, "at sp+0"),
        ({16: PUSHED}, 16, "at sp+16"),
        ({0: PUSHED}, 0, "at sp+16"),
        ({4: Rule(("sp", 32), RECORD)}, 4, "at sp+32"),
        ({4: Rule(("x29", 16), RECORD)}, 4, "at x29+16"),
        ({8: Rule(("x29", 16), RECORD, depth=32)}, 8, "at sp+32"),
        ({4: Rule(("sp", 16), {"x29": -8, "x30": -16})}, 4, "saved at sp+8"),
        ({4: Rule(("sp", 16), {"x30": -8})}, 8, "still in x29"),
        ({4: Rule(("sp", 16), {"x29": -16})}, 8, "still in x30"),
        ({4: Rule(("sp", 16), RECORD | {"x19": -24})}, 4, "saved at sp-8"),
        ({4: Rule(("sp", 16), RECORD | {"x19": "x20"})}, 4, "in x20"),
        ({4: Rule(("sp", 16), RECORD, "A")}, 4, "signed"),
    ],
)
def test_a_wrong_rule_is_found_where_it_first_fails(rows, offset, found):
    report = verify(FUNCTION, {0: LEAF, 4: PUSHED, 16: LEAF} | rows)
    assert first_finding(report) == ("wrong", offset, found)


@pytest.mark.parametrize(
    ("saved", "found"), [({"x19": None}, "gone"), ({"x30": None}, "gone"), ({"x9": -24}, "saved")]
)
def test_giving_up_a_register_or_listing_a_volatile_one_is_not_proved(saved, found):
    report = verify(FUNCTION, {0: LEAF, 4: Rule(("sp", 16), RECORD | saved), 16: LEAF})
    assert first_finding(report) == ("unknown", 4, found)


@pytest.mark.parametrize(("key", "verdict"), [("A", "proved"), ("B", "wrong"), (None, "wrong")])
def test_the_key_matters(key, verdict):
    rows = {0: LEAF, 4: Rule(("sp", 0), key=key), 12: LEAF}
    assert verify("paciasp; nop; autiasp; ret", rows).verdict == verdict


def test_the_rule_of_a_thumb_call_must_hold_to_its_last_byte():
    text, pushed = "push {r4,lr}; bl .+0x100; pop {r4,pc}", Rule(("sp", 8), {"r4": -8, "lr": -4})
    assert verify(text, {0: LEAF, 2: pushed}, "arm")
    report = verify(text, {0: LEAF, 2: pushed, 4: LEAF, 6: pushed}, "arm")
    assert first_finding(report) == ("wrong", 2, "at sp+0")


@pytest.mark.parametrize(
    ("text", "rows", "options"),
    [
        ("mov x19,x0; ret", {0: LEAF}, {"preserved": ()}),
        ("blr x1; ldp x29,x30,[sp],#16; ret", {0: PUSHED, 8: LEAF}, {"parent": PUSHED}),
        ("ret; ldp x29,x30,[sp],#16; ret", {0: LEAF, 4: PUSHED, 8: LEAF}, {"entries": {4: PUSHED}}),
        ("blr x1; brk #0", {0: Rule(("sp", 0), {"lr": None})}, {"outermost": True}),
    ],
)
def test_rules_are_checked_with_their_options(text, rows, options):
    assert verify(text, rows, **options)
    assert not verify(text, rows)


def test_helper_calls_may_be_given_to_verify():
    code = assemble("arm64", "str x30,[sp,#-32]!; blr x1; ldr x30,[sp,#16]; add sp,sp,#48; ret")
    before, after = (Rule(("sp", depth), {"x30": -32}) for depth in (32, 48))
    rules = ju.Rules("arm64", 20, {0: LEAF, 4: before, 8: after, 16: LEAF})
    assert ju.verify(code, rules, helper_calls={4: -16})
    assert not ju.verify(code, rules)


def test_an_outermost_function_must_end_the_backtrace():
    assert verify(FUNCTION, {0: LEAF}, outermost=True).verdict == "wrong"


def test_nothing_is_proved_across_an_unknown_instruction():
    assert first_finding(verify("nop; .inst 0xffffffff; ret", {0: LEAF})) == ("unknown", 4, None)


def test_bytes_that_were_taken_for_data_are_listed():
    report = verify("nop; ret; .inst 0xffffffff; .inst 0xffffffff", {0: LEAF})
    assert (report.verdict, report.unreached) == ("proved", (range(8, 16),))
    assert verify("ldr x0,1f; ret; 1: .quad -1", {0: LEAF}).unreached == ()


def test_the_length_must_be_that_of_the_code():
    report = ju.verify(assemble("arm64", "nop; ret"), ju.Rules("arm64", 4, {0: LEAF}))
    assert report.verdict == "wrong"
    assert "for 4 bytes, but 8 are here" in str(report)


@pytest.mark.parametrize(
    ("length", "rows", "message"),
    [
        (6, {0: LEAF}, "6 bytes are not a whole"),
        ("8", {0: LEAF}, "length must be an integer"),
        (8, [LEAF], "must map offsets to rules"),
        (8, {4: LEAF}, "one for offset 0"),
        (8, {0: LEAF, 8: LEAF}, "an offset in rules is 8"),
        (8, {0: LEAF, 4: ("sp", 16)}, "the rule at 0x4 must be a Rule"),
        (8, {0: LEAF, 4: Rule(("r7", 8))}, "the rule at 0x4 names 'r7'"),
    ],
)
def test_bad_rules_are_named(length, rows, message):
    with pytest.raises(ju.UnwindError, match=message):
        ju.Rules("arm64", length, rows)
