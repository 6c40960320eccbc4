"""Reading an `.eh_frame` into rules."""

import random

import pytest

import jitunwind as ju
from jitunwind import dwarf
from tests.support.cfi import random_rule
from tests.support.cfi_changes import Cfi, Directive

BODY = ju.Rule(("x29", 32), {"x29": -32, "x30": -24, "x19": -16})
RULES = ju.Rules("arm64", 16, {0: ju.Rule(("sp", 0)), 8: BODY})


@pytest.mark.parametrize(("arch", "key"), [("arm64", "A"), ("arm64", "B"), ("arm", None)])
def test_any_rules_that_were_written_are_read_back(arch, key):
    rng = random.Random(16)
    for _ in range(100):
        few = [random_rule(arch, rng, key) for _ in range(4)]
        offsets = [0, *sorted(rng.sample(range(4, rng.choice([64, 1 << 19]), 4), 9))]
        rules = ju.Rules(arch, offsets[-1] + 4, {offset: rng.choice(few) for offset in offsets})
        section = dwarf.eh_frame(rules, address=0x1000)
        assert dwarf.read_eh_frame(arch, section) == [dwarf.Fde(0x1000, rules)]


def test_the_personality_and_lsda_are_kept():
    section = dwarf.eh_frame(RULES, address=0x1000, personality=0x2000, lsda=0x3000)
    assert dwarf.read_eh_frame("arm64", section) == [
        dwarf.Fde(0x1000, RULES, 0x2000, False, 0x3000)
    ]


def test_a_section_that_is_cut_off_names_its_entry():
    section = bytes(dwarf.eh_frame(RULES, address=0x1000))
    with pytest.raises(ju.UnwindError, match="entry at 0x18 of the section: it is cut off"):
        dwarf.read_eh_frame("arm64", section[:-8])


def section_of(directives):
    return bytes(Cfi("arm64", 1 << 20, (Directive(0, "def_cfa", (31, 0)), *directives), False))


def test_only_so_many_states_are_remembered():
    with pytest.raises(ju.UnwindError, match="over 1024 states"):
        dwarf.read_eh_frame("arm64", section_of([Directive(0, "remember_state", ())] * 1025))


def test_few_bytes_cannot_ask_for_any_number_of_large_rules(monkeypatch):
    monkeypatch.setattr("jitunwind._cfi.interpreter._MAX_LOCATIONS", 1000)
    saves = [Directive(0, "offset_extended", (n, n + 1)) for n in range(30)]
    two_rules = [Directive(4 * n, "def_cfa_offset", (n % 2,)) for n in range(100)]
    assert dwarf.read_eh_frame("arm64", section_of(saves + two_rules))
    all_different = [Directive(4 * n, "def_cfa_offset", (n,)) for n in range(100)]
    with pytest.raises(ju.UnwindError, match="over 1000 locations"):
        dwarf.read_eh_frame("arm64", section_of(saves + all_different))
