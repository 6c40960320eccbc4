"""A finding says whether a call is affected, which is all that matters to an exception."""

import pytest

import jitunwind as ju
from tests.support.build import assemble

FRAME = "stp x29, x30, [sp, #-16]!; nop; {}; nop; ldp x29, x30, [sp], #16; ret"
PUSH, POP = "str x0, [sp, #-16]!", "add sp, sp, #16"


@pytest.mark.parametrize("describe", [ju.infer, ju.analyze])
@pytest.mark.parametrize(
    ("body", "affects_call"),
    [
        (f"{PUSH}; nop; blr x1; {POP}", True),
        (f"{PUSH}; cbz x0, 1f; blr x1; 1: {POP}", True),
        (f"{PUSH}; nop; {POP}; blr x1", False),
        (f"blr x1; {PUSH}; nop; {POP}", False),
    ],
)
def test_a_push_that_the_table_lacks(describe, body, affects_call):
    table = describe("arm64", assemble("arm64", FRAME.format("nop; nop; nop; nop")))
    (finding,) = ju.verify(assemble("arm64", FRAME.format(body)), table).findings
    assert (finding.verdict, finding.affects_call) == ("wrong", affects_call)


@pytest.mark.parametrize("describe", [ju.infer, ju.analyze])
def test_a_call_that_overwrites_the_return_address(describe):
    table = describe("arm64", assemble("arm64", "nop; nop; brk #1"))
    assert ju.verify(assemble("arm64", "blr x1; nop; brk #1"), table).findings[0].affects_call
