"""A fragment owns its codes: taking them, showing them, and being copied or replaced."""

import copy
import pickle

import numpy as np
import pytest

import jitunwind as ju
from jitunwind import arm, arm64
from jitunwind.asm import Assembler
from tests.support.build import assemble, build, play, xdata_of
from tests.support.generate import emit, generate

PROLOG = "stp x29, x30, [sp, #-16]! => ?\nsub sp, sp, #32 => ?\nnop\n"
LEAVE = "epilog\nadd sp, sp, #32 => ?\nldp x29, x30, [sp], #16 => ?\nret\n"
OTHER = "epilog\nadd sp, sp, #16 => ?\n" + LEAVE.replace("epilog\n", "").replace("32", "16")


def test_the_last_fragment_takes_codes_as_its_info_does():
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code, layout="coreclr")
    (fragment,) = info.fragments
    code.write(assemble("arm64", "sub sp, sp, #16"))
    fragment.add_code(arm64.alloc(16))
    fragment.add_epilog()
    code.write(assemble("arm64", "add sp, sp, #16"))
    info.add_code(arm64.alloc(16))
    code.write(assemble("arm64", "ret"))
    assert (fragment.end, fragment.epilog_count) == (12, 1)
    with pytest.raises(ju.UnwindError, match="call close"):
        fragment.reserve()
    info.close()
    assert xdata_of([fragment.allocate()]) == ["03002008 01e4e4e4"]
    with pytest.raises(ju.UnwindError, match="closed"):
        fragment.add_code(arm64.nop())


def test_a_dump_shows_the_codes_at_each_stage():
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code)
    assert info.dump() == "fragment 0x0..0x0  open\n  prolog"
    play(info, code, "arm64", PROLOG + LEAVE + OTHER + OTHER)
    assert "epilog 2 at 0x28\n    01          alloc_s 16" in info.dump()
    info.close()
    info.reserve()
    assert [line for line in info.dump().splitlines() if not line.startswith("    ")] == [
        "fragment 0x0..0x38  xdata, 24 bytes reserved",
        "  prolog",
        "  epilog 0 at 0xc: from index 0, shared with the prolog",
        "  epilog 1 at 0x18: from index 3, its own codes",
        "  epilog 2 at 0x28: from index 3, shared with epilog 1",
        "  merged codes: 02 81 e4 01 01 81 e4 e4",
    ]


def test_a_dump_has_each_fragment():
    info, _ = build("arm64", PROLOG + LEAVE)
    assert "fragment 0x0..0x18  " in info.dump()
    info.split(max_size=12)
    assert info.dump() == "\n".join(fragment.dump() for fragment in info.fragments)
    assert "0xc..0x18  xdata\n  phantom prolog" in info.dump()


def test_a_fragment_from_before_the_hot_cold_split_is_refused():
    info, _ = build("arm64", PROLOG + "nop\n" + LEAVE)
    stale = info.fragments
    info.split(max_size=16)
    stale += info.fragments
    info.hot_cold_split_codes(12)
    for fragment in stale:
        for call in (fragment.reserve, fragment.allocate):
            with pytest.raises(ju.UnwindError, match="has replaced this fragment"):
                call()


@pytest.mark.parametrize("check", [True, False])
def test_a_second_function_in_a_buffer_gets_the_same_blocks(check):
    code = ju.CodeBuffer()
    blocks = []
    for reserves in (False, False, True):
        info = ju.UnwindInfo("arm64", code, check=check)
        play(info, code, "arm64", PROLOG + LEAVE + LEAVE)
        info.close()
        if reserves:
            info.reserve()
        blocks += info.allocate()
    assert xdata_of(blocks) == ["09008008 03000000 06000000 0281e4e4"] * 3


COPIES = [copy.copy, copy.deepcopy, lambda info: pickle.loads(pickle.dumps(info))]


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_a_copy_goes_on_by_itself(arch, copied):
    for seed in range(12):
        info = emit(generate(arch, seed), check=bool(seed % 3))
        other = copied(info)
        whole = other.allocate()
        info.split(max_size=16)
        assert copied(info).allocate() == info.allocate()
        assert other.allocate() == whole == emit(generate(arch, seed)).allocate()


def test_an_open_function_can_be_copied_with_its_buffer():
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code)
    play(info, code, "arm64", PROLOG + "epilog\nadd sp, sp, #32 => ?")
    info, code = pickle.loads(pickle.dumps((info, code)))
    play(info, code, "arm64", "ldp x29, x30, [sp], #16 => ?\nret")
    info.close()
    assert info.allocate() == build("arm64", PROLOG + LEAVE)[0].allocate()


def test_a_copy_over_an_assembler_keeps_its_marks_and_a_pickle_is_refused():
    class Named(ju.UnwindInfo):
        __slots__ = ("name",)

    asm = Assembler("arm64")
    info = Named("arm64", asm)
    info.name = "f"
    asm.emit("nop; cbz x0, 1f; 1: nop; cold: ret")
    info.close()
    shallow, (deep, other) = copy.copy(info), copy.deepcopy((info, asm))
    assert asm.finish() == other.finish()
    assert [each.allocate()[0].end for each in (shallow, deep)] == [16, 16]
    assert info.hot_cold_split_codes(asm.label("cold")).name == shallow.name == "f"
    with pytest.raises(ju.UnwindError, match="cannot be pickled"):
        pickle.dumps(ju.UnwindInfo("arm64", asm))


def test_check_must_be_said():
    with pytest.raises(ju.UnwindError, match="True or False"):
        ju.UnwindInfo("arm64", ju.CodeBuffer(), check=None)


@pytest.mark.parametrize("nothing", [b"", None])
@pytest.mark.parametrize("script", ["nop", "sub sp, sp, #16 => 01", "epilog\nret"])
def test_the_check_needs_an_emitter_that_gives_its_code_back(script, nothing):
    class WriteOnly(ju.CodeBuffer):
        def read(self, start, end):
            return nothing

    def blocks(code, check):
        info = ju.UnwindInfo("arm64", code, check=check)
        play(info, code, "arm64", script)
        info.close()
        return info.allocate()

    with pytest.raises(ju.UnwindError, match="the emitter's read"):
        blocks(WriteOnly(), True)
    assert blocks(WriteOnly(), False) == blocks(ju.CodeBuffer(), True)


def test_without_the_check_an_emitter_that_cannot_read_may_still_sign():
    class WriteOnly(ju.CodeBuffer):
        def read(self, start, end):
            raise NotImplementedError

    def blocks(code, check):
        info = ju.UnwindInfo("arm64", code, check=check)
        play(info, code, "arm64", "pacibsp => fc\nbrk #1")
        info.close()
        return info.allocate()

    assert blocks(WriteOnly(), False) == blocks(ju.CodeBuffer(), True)


@pytest.mark.parametrize("number", [np.uint8, np.int64])
def test_numpy_integers_are_integers(number):
    assert arm64.save_regp(number(19), number(16)).hex() == "c802"
    assert arm64.alloc_z(number(200)).hex() == "dfc8"
    assert arm.save_regs([number(4), "lr"]) + arm.alloc(number(8)) == bytes.fromhex("d402")
    code = ju.CodeBuffer()
    code.write(bytes(260))
    code.patch(number(254), b"abcd")
    assert code.read(number(254), 258) == b"abcd"
    assert type(code.offset(number(4))) is int
