"""pyelftools must read from the section the rules that went into it, whatever they are."""

import random
import re
from bisect import bisect_right

import pytest
from elftools.dwarf.dwarf_expr import DWARFExprParser

import jitunwind as ju
from jitunwind import dwarf
from tests.support.cfi import Reader, names_of, random_rule

ADDRESS = 0x1000
LEAF = ju.Rule(("sp", 0))
BODY = ju.Rule(("x29", 32), {"x29": -32, "x30": -24, "x19": -16, "x20": -8})


def rule_read(reader, pc):
    names, table = names_of(reader.arch), reader.fde_at(pc).get_decoded().table
    row = table[bisect_right(table, pc, key=lambda row: row["pc"]) - 1]

    def address(expression):
        (operation,) = DWARFExprParser(reader._structs).parse_expr(expression)
        column = operation.op_name.removeprefix("DW_OP_breg")
        return names[operation.args[0] if column == "x" else int(column)], operation.args[-1]

    cfa = row["cfa"]
    caller_sp = address(cfa.expr) if cfa.expr else (names[cfa.reg], cfa.offset)

    def location(rule):
        if rule.type == "EXPRESSION":
            base, offset = address(rule.arg)
            assert base == caller_sp[0]
            return offset - caller_sp[1]
        if rule.type == "VAL_EXPRESSION":
            holder, offset = address(rule.arg)
            assert offset == 0
            return holder
        if rule.type == "REGISTER":
            return names[rule.arg]
        return {"OFFSET": rule.arg, "UNDEFINED": None}[rule.type]

    return caller_sp, {
        names[column]: location(row[column]) for column in row.keys() - {"pc", "cfa"}
    }


def instructions(rules):
    (fde,) = Reader(rules.arch, dwarf.eh_frame(rules, address=ADDRESS)).fdes
    return [each.opcode.name for each in fde.instructions if each.opcode.name != "nop"]


@pytest.mark.parametrize(("arch", "key"), [("arm64", "A"), ("arm64", "B"), ("arm", None)])
def test_any_rules_are_read_back(arch, key):
    rng = random.Random(14)
    for _ in range(60):
        few = [random_rule(arch, rng, key) for _ in range(4)]  # so that rows come back
        offsets = [0, *sorted(rng.sample(range(4, rng.choice([64, 1 << 19]), 4), 9))]
        rows = {offset: rng.choice(few) for offset in offsets}
        rows[offsets[-1]] = LEAF  # pyelftools drops a last row that has only an expression
        rules = ju.Rules(arch, offsets[-1] + 4, rows)
        reader = Reader(arch, dwarf.eh_frame(rules, address=ADDRESS))
        assert reader.ranges == [(ADDRESS, rules.length)]
        signs_with_b = any(rule.key == "B" for _, rule in rules)
        assert (b"B" in reader.fdes[0].cie["augmentation"]) == signs_with_b
        for offset in {*offsets, *(offset - 4 for offset in offsets[1:])}:
            rule, pc = rules.at(offset), ADDRESS + offset
            assert rule_read(reader, pc) == (rule.caller_sp, rule.saved)
            for remembers in (False, True):
                assert reader.signed(pc, remembers=remembers) == bool(rule.key)


def test_the_body_is_remembered_across_each_epilog():
    rules = ju.Rules("arm64", 28, {0: LEAF, 4: BODY, 8: LEAF, 12: BODY, 16: LEAF, 20: BODY})
    names = instructions(rules)
    assert [names.count(name) for name in ("offset", "remember_state", "restore_state")] == [
        4,
        2,
        2,
    ]


def test_a_depth_costs_nothing():
    deeper = ju.Rule(BODY.caller_sp, BODY.saved, depth=64)
    with_depth = ju.Rules("arm64", 8, {0: BODY, 4: deeper})
    assert instructions(with_depth) == instructions(ju.Rules("arm64", 8, {0: BODY}))


def test_a_frame_in_x0_is_an_expression():
    """LLVM's libunwind takes register 0 to mean that there is an expression."""
    assert instructions(ju.Rules("arm64", 4, {0: ju.Rule(("x0", 16))})) == ["def_cfa_expression"]


@pytest.mark.parametrize(
    ("name", "holder", "instruction"),
    [
        ("x26", "x24", "val_expression"),  # libgcc would restore x24, and then copy that
        ("x24", "x26", "register"),
        ("x26", "x9", "register"),
        ("x30", "x24", "register"),
        ("d8", "d9", "register"),
    ],
)
def test_a_value_in_a_register_that_libgcc_restores_first(name, holder, instruction):
    rules = ju.Rules("arm64", 4, {0: ju.Rule(("sp", 0), {name: holder})})
    assert instructions(rules) == [instruction]


def test_no_form_serves_both_unwinders_for_a_lower_d_register():
    rules = ju.Rules("arm64", 4, {0: ju.Rule(("sp", 0), {"d9": "d8"})})
    with pytest.raises(ju.UnwindError, match="d8 holds the caller's value of a higher register"):
        instructions(rules)


def test_a_table_may_mix_rules_and_blocks():
    table = ju.FunctionTable("arm64", ADDRESS, 0x100)
    table.add(ADDRESS, ju.Rules("arm64", 8, {0: BODY}))
    table.add(ADDRESS + 8, ju.infer("arm64", bytes.fromhex("ff4300d1 ff430091 c0035fd6")))
    table.add(ADDRESS + 20, ju.Rules("arm64", 4, {0: LEAF}))
    reader = Reader("arm64", dwarf.eh_frame(table, personality=8, lsda={ADDRESS: 16}))
    assert reader.ranges == [(ADDRESS, 8), (ADDRESS + 8, 12), (ADDRESS + 20, 4)]
    assert [rule_read(reader, ADDRESS + at)[0] for at in (4, 12, 20)] == [
        ("x29", 32),
        ("sp", 16),
        ("sp", 0),
    ]


BOTH_KEYS = {0: ju.Rule(("sp", 0), key="A"), 4: LEAF, 8: ju.Rule(("sp", 0), key="B")}
THUMB = ju.Rules("arm", 4, {0: LEAF})
ENTRIES = [ju.Entry(0, None, None, 0, ju.Rules("arm64", 4, {0: LEAF}))]


@pytest.mark.parametrize(
    ("given", "address", "message"),
    [
        (ju.Rules("arm64", 12, BOTH_KEYS), ADDRESS, "0x1000: offset 0x8: its return address is"),
        (THUMB, None, "rules need the address"),
        (THUMB, ADDRESS + 1, "without the Thumb bit"),
        ([*ENTRIES, ju.Entry(8, None, None, 0, THUMB)], None, "0x8: its rules are for arm,"),
        (ENTRIES * 2, None, "overlaps"),
    ],
)
def test_what_cannot_be_said_is_refused(given, address, message):
    with pytest.raises(ju.UnwindError, match=re.escape(message)):
        dwarf.eh_frame(given, address=address)
