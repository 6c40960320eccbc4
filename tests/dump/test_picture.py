"""The picture of a frame. Each expected slot is worked out from the instructions."""

import re

import pytest

import jitunwind as ju
from tests.support import cli, files
from tests.support.build import assemble

CODE = assemble(
    "arm64",
    """pacibsp; stp x19, x20, [sp, #-32]!; str d8, [sp, #16]; stp x29, x30, [sp, #-16]!
    mov x29, sp; sub sp, sp, #32; blr x0; mov sp, x29
    ldp x29, x30, [sp], #16; ldr d8, [sp, #16]; ldp x19, x20, [sp], #32; autibsp; ret""",
)
AT_THE_CALL = """\
frame before 0x0018: blr x0
  caller's sp -> +----------------------+
          x29+40 | (8 bytes)            |
          x29+32 | d8                   |
          x29+24 | x20                  |
          x29+16 | x19                  |
           x29+8 | x30 (return address) |
           x29+0 | x29                  |
          x29 -> +----------------------+
{}
           sp -> +----------------------+
  the return address is signed with key B"""


def slots(picture):
    return re.findall(r"(\S+) \| (.*?) *\|", picture)


def test_rules_know_how_far_sp_is_and_blocks_do_not():
    known, unknown = "          x29-32 | (32 bytes)           |", f"{'':17}| {'...':20} |"
    assert ju.dump(CODE, ju.analyze("arm64", CODE), at=24) == AT_THE_CALL.format(known)
    assert ju.dump(CODE, ju.infer("arm64", CODE), at=24) == AT_THE_CALL.format(unknown)


@pytest.mark.parametrize("describe", [ju.analyze, ju.infer])
def test_half_a_prolog(describe):
    picture = ju.dump(CODE, describe("arm64", CODE), at=8)
    assert slots(picture) == [("sp+16", "(16 bytes)"), ("sp+8", "x20"), ("sp+0", "x19")]
    assert "the return address is in x30" in picture


def test_thumb():
    code = assemble("arm", "push {r4, lr}; sub sp, #8; blx r0; add sp, #8; pop {r4, pc}")
    assert slots(ju.dump(code, ju.infer("arm", code), at=4)) == [
        ("sp+12", "lr (return address)"),
        ("sp+8", "r4"),
        ("sp+0", "(8 bytes)"),
    ]


def test_a_wrong_table_is_drawn_as_it_is():
    rule = ju.Rule(("sp", 16), {"x19": -8, "x20": -8, "x21": "x9", "x30": None})
    picture = ju.dump(b"", ju.Rules("arm64", 4, {0: rule}), at=0)
    assert slots(picture) == [("sp+8", "x19 and x20"), ("sp+0", "(8 bytes)")]
    assert picture.endswith("the return address is gone\n  x21 is in x9")


@pytest.mark.parametrize("describe", [ju.analyze, ju.infer])
@pytest.mark.parametrize("at", [-4, 2, len(CODE), "8"])
def test_a_place_without_an_instruction(describe, at):
    with pytest.raises(ju.UnwindError):
        ju.dump(CODE, describe("arm64", CODE), at=at)


def test_the_command(tmp_path):
    (tmp_path / "a.dll").write_bytes(files.three_functions())
    result = cli.jitunwind("dump", tmp_path / "a.dll", "--at", "0x101c")
    assert (result.status, result.output.splitlines()[0]) == (0, "second at 0x1014")
    assert slots(result.output) == [("x29+8", "x30 (return address)"), ("x29+0", "x29")]
    assert cli.jitunwind("dump", tmp_path / "a.dll", "--at", "0x9000").status == 2
