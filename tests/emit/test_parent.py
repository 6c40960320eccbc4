"""Code that starts inside another frame has that frame as its phantom prolog."""

import pickle
import random
from dataclasses import replace

import pytest

import jitunwind as ju
from tests.support import emulate
from tests.support.build import block_of, build, xdata_of
from tests.support.effort import THOROUGH
from tests.support.generate import assemble_at, emit, generate, replay
from tests.support.verdicts import verdicts

FUNCTIONS = 600 if THOROUGH else 40
CHAINED = ju.Rule(("x29", 16), {"x29": -16, "x30": -8}, depth=48)
PLAIN = ju.Rule(("sp", 16), {"x30": -16})
PUSH, POP = "stp x19, x20, [sp, #-16]! => ?\nnop\n", "ldp x19, x20, [sp], #16 => ?\n"
RETURN = "ldr x30, [sp], #16 => ?\nret"


def rest_of(function, start):
    """As if a JIT wrote a function from this offset on."""

    def moved(instructions):
        kept = (each for each in instructions if each.start >= start)
        return tuple(each._replace(start=each.start - start, end=each.end - start) for each in kept)

    epilogs = [each._replace(instructions=moved(each.instructions)) for each in function.epilogs]
    code, prolog = function.code[start:], moved(function.prolog)
    return replace(function, code=code, prolog=prolog, epilogs=epilogs)


def rule_at(function, offset):
    code = function.code[:offset] + assemble_at(function.arch, "nop; nop")
    return ju.analyze(function.arch, code).at(offset)


def pointers_set(function, end):
    """The frame pointer that a prolog has set by then, or else all that a rule may count from."""
    codes = replay(function, layout="coreclr")[0][1].decode().prolog
    steps = (code.step for code, at in zip(codes, function.prolog, strict=True) if at.end <= end)
    return next((step.registers for step in steps if step.kind == "frame"), ("sp", "r11"))


def wrong_offsets(function, start, blocks):
    states = [state for state in emulate.every_state(function) if state.offset >= start]
    assert states
    found = verdicts(states, [(start + at, block) for at, block in blocks])
    return [state.offset for state, each in zip(states, found, strict=True) if each == "wrong"]


@pytest.mark.judge
@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_wine_unwinds_the_rest_of_a_function_under_the_rule_at_its_start(arch):
    tried = 0
    for seed in range(FUNCTIONS):
        function, rng = generate(arch, seed), random.Random(seed)
        # A probe's size, and a pair that save_next continues, would be cut off from their use.
        is_whole = arch == "arm" or any(each.code == b"\xe6" for each in function.prolog)
        is_whole = is_whole or any("x15" in each.text for each in function.prolog)
        if not function.prolog:
            continue
        start = (function.prolog[-1] if is_whole else rng.choice(function.prolog)).end
        parent, rest = rule_at(function, start), rest_of(function, start)
        if parent.caller_sp.base not in pointers_set(function, start):
            continue  # the rule does not tell of a register that the rest takes sp from
        cuts = [at - start for at in function.cuts if at > max(start, function.prolog[-1].end)]
        cut = {"cold_at": rng.choice(cuts or [None]), "max_fragment": 24, "layout": "coreclr"}
        for options in ({}, cut):
            blocks = replay(rest, parent=parent, **options)
            assert wrong_offsets(function, start, blocks) == [], function
            assert blocks == replay(rest, parent=parent, check=False, **options)
        info = emit(rest, parent=parent)
        assert pickle.loads(pickle.dumps(info)).allocate() == info.allocate()
        tried += 1
    assert tried > FUNCTIONS / 2


@pytest.mark.judge
def test_wine_unwinds_a_stub_that_goes_back_to_its_parent():
    """The stub stands for the first instruction of the body, and runs it last."""
    for seed in range(FUNCTIONS):
        function = generate("arm64", seed)
        at, start = function.prolog[-1].end if function.prolog else 0, len(function.code)
        if not function.in_body(at) or (parent := rule_at(function, at)) == ju.Rule(("sp", 0)):
            continue
        code = ju.CodeBuffer()
        info = ju.UnwindInfo("arm64", code, parent=parent)
        for text in ("stp d14, d15, [sp, #-16]!", "sub sp, sp, #32"):
            code.write(assemble_at("arm64", text))
        info.infer_codes()
        code.write(assemble_at("arm64", "fmov d15, xzr") + function.code[at : at + 4])
        info.add_epilog(to_parent=True)
        code.write(assemble_at("arm64", "add sp, sp, #32; ldp d14, d15, [sp], #16"))
        code.write(assemble_at("arm64", f"b @{at + 4}", start + code.location()))
        info.infer_codes()
        info.close()
        there = assemble_at("arm64", f"b @{start}", at)
        whole = function.code[:at] + there + function.code[at + 4 :] + bytes(code)
        blocks = [(0, block) for block in info.allocate()]
        assert wrong_offsets(replace(function, code=whole), start, blocks) == [], function


@pytest.mark.parametrize(
    ("listing", "xdata"),
    [
        ("blr x0\nb #64", "02000008 e5d561e4"),
        (f"{PUSH}epilog\n{POP}{RETURN}", "05006019 22e5d561 e422d561 e4e4e4e4"),
        (f"{PUSH}epilog to parent\n{POP}br x9", "04004010 02000000 22e5d561 e4e4e4e4"),
    ],
)
def test_its_own_codes_come_before_end_c(listing, xdata):
    assert xdata_of([block_of("arm64", listing, parent=PLAIN)]) == [xdata]


def test_a_parent_without_a_frame_changes_nothing():
    listing = f"{PUSH}epilog\n{POP}ret"
    assert block_of("arm64", listing, parent=ju.Rule(("sp", 0))) == block_of("arm64", listing)


def test_the_key_of_the_parent_is_kept():
    parent, listing = replace(PLAIN, key="A"), f"nop\nepilog\n{RETURN[:-3]}hint #29 => ?\nret"
    assert block_of("arm64", listing, parent=parent).xdata.endswith(b"\xe4\xfc")
    with pytest.raises(ju.UnwindError, match="another key"):
        block_of("arm64", listing.replace("#29", "#31"), parent=parent)


@pytest.mark.parametrize(
    ("parent", "listing", "message"),
    [
        (PLAIN, "nop\nret", "starts with add_epilog"),
        (PLAIN, "nop\nepilog\nadd sp, sp, #16 => ?\nret", "does not restore it"),
        (PLAIN, f"{PUSH}epilog\n{POP}br x9", "to_parent=True"),
        (PLAIN, f"{PUSH}epilog to parent\n{POP}ret", "as the function is left"),
        (PLAIN, f"{PUSH}epilog to parent\nbr x9", "takes it to be at sp.16"),
        (PLAIN, f"{PUSH}epilog to parent\nadd sp, sp, #16 => ?\nbr x9", "does not restore it"),
        (PLAIN, "nop\nnop\nsub sp, sp, #16\nb #64", "only the prolog may change"),
        (CHAINED, "nop\nmov x29, x0\nb #64", "`mov x29, x0`"),
        (CHAINED, "nop\nepilog\nldp x29, x30, [sp], #16 => ?\nret", "body must leave the frame"),
        (None, "nop\nepilog to parent\nbr x9", "to_parent needs"),
        (ju.Rule(("sp", 0), {"x30": "x9"}), "ret", "parent's frame: the caller's x30 is in x9"),
        ("x29", "ret", "parent must be a Rule"),
    ],
)
def test_refused(parent, listing, message):
    with pytest.raises(ju.UnwindError, match=message):
        block_of("arm64", listing, parent=parent)


def test_thumb_has_no_prolog_under_a_parent():
    with pytest.raises(ju.UnwindError, match="use infer"):
        build("arm", "push {r4, r5} => ?", parent=ju.Rule(("sp", 8), {"lr": -4}))
