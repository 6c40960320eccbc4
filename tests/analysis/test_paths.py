"""Which code the analysis reaches, and how it leaves."""

import pytest

import jitunwind as ju
from jitunwind._analysis.flow import Setting, Walk, sp_change
from jitunwind._analysis.function import Analysis
from jitunwind._analysis.program import Program, Segment
from jitunwind._analysis.state import entry_state
from jitunwind._isa import ARM64
from jitunwind._rules import Address
from tests.support.build import assemble

ENTER, LEAVE = "stp x29, x30, [sp, #-16]!", "ldp x29, x30, [sp], #16"


def program_of(text):
    return Program(ARM64, [Segment(0, assemble("arm64", text))], partial=True)


def analyzed(text, *, careful=False):
    program = program_of(text)
    own = range(len(program.segments[0].data))
    setting = Setting(program, lambda at: own if at in own else None, careful)
    analysis = Analysis(Walk(setting).enter(0, entry_state(ARM64)))
    analysis.guess_gaps([own])
    return analysis, analysis.unreached(own)


@pytest.mark.parametrize("careful", [False, True])
@pytest.mark.parametrize(
    ("text", "exits", "unreached"),
    [
        ("cbz x0, 1f; ret; 1: br x1", {4: "return", 8: "computed"}, []),
        ("mov x9, x30; br x9", {4: "return"}, []),
        ("nop; .inst 0x14000100", {4: "jump"}, []),
        ("nop; nop", {4: "fall"}, []),
        ("ldr w0, 1f; ret; 1: .long -1", {4: "return"}, []),
        ("b 1f; .long -1, -1; 1: ret", {12: "return"}, [range(4, 12)]),
        ("ret; brk #1; nop", {0: "return"}, []),
    ],
)
def test_the_ways_out_and_what_is_left(text, exits, unreached, careful):
    analysis, gaps = analyzed(text, careful=careful)
    assert {pc: each.kind for pc, each in analysis.reached.exits.items()} == exits
    assert gaps == unreached


def test_a_call_that_would_return_into_another_frame_is_taken_not_to():
    analysis, _ = analyzed(f"cbz x0, 1f; {ENTER}; blr x1; 1: ret")
    assert analysis.reached.states[12].is_frameless
    assert list(analysis.reached.doubts) == [8]


def test_a_landing_pad_starts_in_the_frame_of_the_calls():
    analysis, gaps = analyzed(f"{ENTER}; blr x1; 1: {LEAVE}; ret; mov x0, #0; b 1b")
    assert (gaps, analysis.whole.states[16].sp) == ([range(16, 24)], -16)


def test_a_state_gives_a_rule():
    text = f"{ENTER}; mov x29, sp; sub sp, sp, x0; mov x9, x20; mov x20, #0; brk #1"
    rule = analyzed(text)[0].reached.states[20].rule
    assert rule.caller_sp == Address("x29", 16)
    assert rule.saved == {
        "x20": "x9",
        "x29": -16,
        "x30": -8,
    }


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("ret", 0),
        ("sub sp, sp, #16; ret", -16),
        ("cbnz x0, 1f; add sp, sp, #16; ret; 1: blr x1", 16),
        ("cbz x0, 1f; sub sp, sp, #16; 1: ret", None),
        ("mov x19, #0; ret", None),
    ],
)
def test_how_far_a_helper_moves_sp(text, change):
    assert sp_change(program_of(text), 0) == change


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ENTER}; blr x1; add sp, sp, #16; ret", "0x8: `add sp, sp, #16` frees the slot"),
        ("str x30, [sp, #-16]!; blr x1; ret", "0x4: `blr x1` leaves something else"),
        (f"{ENTER}; blr x1; {LEAVE}; mov x19, x0; b #0x1000", "0xc: `mov x19, x0` overwrites x19"),
        (f"{ENTER}; blr x1; {LEAVE}; add sp, sp, x3; b #0x1000", "0xc: `add sp, sp, x3` moves sp"),
        (
            f"{ENTER}; bl 1f; add sp, sp, #4096; 1: str x30, [sp, #-16]!; ldr x30, [sp], #16; ret",
            "0xc: `str x30, .* is reached in two frames",
        ),
        (
            "cbz x0, 1f; str x30, [sp, #-32]!; blr x1; ldr x30, [sp], #16; 1: ret",
            "0x10: `ret` is reached in two frames",
        ),
        (
            "stp x19, x30, [sp, #-32]!; str x20, [sp, #16]; blr x1; ldr x20, [sp, #24]; "
            "ldp x19, x30, [sp], #32; ret",
            r"x20, which `ldr x20, \[sp, #24\]` at 0xc has overwritten",
        ),
    ],
)
def test_a_faulty_epilog_is_not_put_down_to_a_call_that_never_returns(text, message):
    with pytest.raises(ju.UnwindError, match=message):
        ju.analyze("arm64", assemble("arm64", text))


def test_a_case_runs_at_the_depth_of_its_jump_and_not_of_an_earlier_call():
    leave = f"add sp, sp, #64; {LEAVE}; ret"
    code = assemble("arm64", f"{ENTER}; mov x29, sp; blr x2; sub sp, sp, #64; br x1; {leave}")
    assert ju.analyze("arm64", code).at(len(code) - 12).depth == 80


def test_of_two_copies_the_one_that_is_loaded_again_is_the_save():
    text = """sub sp, sp, #32; str x19, [sp, #8]; stp x19, x30, [sp, #16]; mov x19, x1
              add x0, sp, #8; blr x1; ldp x19, x30, [sp, #16]; add sp, sp, #32; ret"""
    assert ju.analyze("arm64", assemble("arm64", text)).at(20).saved == {"x19": -16, "x30": -8}


@pytest.mark.parametrize(
    ("word", "changes"),
    [
        pytest.param(0xF8200433, True, id="ldraa x19, [x1]"),
        pytest.param(0xF8200420, False, id="ldraa x0, [x1]"),
        pytest.param(0xD9201E73, True, id="stg x19, [x19, #16]!"),
        pytest.param(0xD9200A73, False, id="stg x19, [x19]"),
        pytest.param(0x19010660, True, id="cpyfp [x0]!, [x1]!, x19!"),
        pytest.param(0x19D30420, False, id="setp [x0]!, x1!, x19"),
        pytest.param(0xD503477F, True, id="smstart"),
        pytest.param(0xD503457F, False, id="smstart za"),
        pytest.param(0xC0020008, True, id="mov z8.b, p0/m, za0h.b[w12, 0]"),
        pytest.param(0x80880100, False, id="fmopa za0.s, p0/m, p0/m, z8.s, z8.s"),
    ],
)
def test_whether_an_instruction_of_an_extension_changes_a_preserved_register(word, changes):
    code = assemble("arm64", f".long {word}; ret")
    if changes:
        with pytest.raises(ju.UnwindError, match=r"overwrites (x19|d\d+)"):
            ju.analyze("arm64", code)
    else:
        assert ju.verify(code, ju.infer("arm64", code))
