"""A table takes rules beside blocks, and converts them only for one who asks for `pdata`."""

import copy
import pickle
import random

import pytest

import jitunwind as ju
from jitunwind._xdata.regions import blocks_for

BASE, SIZE = 0x10000, 0x10000
LEAF = ju.Rule(("sp", 0))
# sub sp, sp, #16;  add sp, sp, #16;  ret
BLOCKS = ju.infer("arm64", bytes.fromhex("ff4300d1 ff430091 c0035fd6"))
NOT_FOR_WINDOWS = ju.Rules("arm64", 12, {0: LEAF, 8: ju.Rule(("sp", 0), {"x30": "x9"})})


def regions(arch, size):
    """Two frames, of which no one instruction turns the first into the second."""
    first, second = ("x19", "x21") if arch == "arm64" else ("r4", "r5")
    slot = -16 if arch == "arm64" else -4
    rows = {0: ju.Rule(("sp", size), {first: slot}), 8: ju.Rule(("sp", 16), {second: slot})}
    return ju.Rules(arch, 16, rows)


def as_windows_reads(table):
    """Each start with its packed word, or the length and first codes of its xdata."""
    return [
        (start, word if word & 3 else bytes(table.xdata[word - SIZE :][:8]))
        for start, word in table.pdata.tolist()
    ]


def test_an_entry_has_its_rules_or_its_block_and_its_name():
    table = ju.FunctionTable("arm64", BASE, SIZE)
    table.add(BASE + 12, NOT_FOR_WINDOWS, owner=1, offset=8, name="f")
    table.add(BASE, BLOCKS, name="g")
    entries = [
        ju.Entry(BASE, BLOCKS[0], None, 0, None, "g"),
        ju.Entry(BASE + 12, None, 1, 8, NOT_FOR_WINDOWS, "f"),
    ]
    for each in table, copy.copy(table), copy.deepcopy(table), pickle.loads(pickle.dumps(table)):
        assert list(each) == entries
        assert [each.lookup(BASE + at) for at in (8, 23, 24)] == [*entries, None]
        assert each.lookup_rows([BASE + 11, BASE + 12, BASE + 24]).tolist() == [0, 1, -1]
    twin = copy.copy(table)
    table.remove(BASE + 12)
    table.add(BASE + 12, BLOCKS)
    assert (table[1], twin[1]) == (ju.Entry(BASE + 12, BLOCKS[0], None, 0), entries[1])


def test_a_batch_takes_names_and_minds_rules():
    table = ju.FunctionTable("arm64", BASE, SIZE)
    table.add(BASE + 64, NOT_FOR_WINDOWS)
    shapes = [ju.build_frame("arm64", save=["x19"]).shape]
    two = {"lengths": [32, 32], "shape_indexes": [0, 0], "epilog_offsets": [16, 16]}
    for addresses, names, message in [
        ([BASE, BASE + 48], ["f", "g"], "overlaps"),
        ([BASE, BASE + 32], ["f"], "2 addresses, but 1 names"),
        ([BASE, BASE + 32], ["f", 2], "a name must be text, not int"),
    ]:
        with pytest.raises(ju.UnwindError, match=message):
            table.add_batch(shapes, addresses=addresses, names=names, **two)
    table.add_batch(shapes, addresses=[BASE + 32, BASE], names=["f", "g"], **two)
    assert [entry.name for entry in table] == ["g", "f", None]


@pytest.mark.parametrize(
    ("address", "rules", "name", "message"),
    [
        (BASE + 8, NOT_FOR_WINDOWS, "f", "overlaps"),
        (BASE + SIZE - 8, NOT_FOR_WINDOWS, "f", "not in the arena"),
        (BASE + 18, NOT_FOR_WINDOWS, "f", "not a multiple of 4"),
        (BASE + 16, ju.Rules("arm", 4, {0: LEAF}), "f", "its rules are for arm,"),
        (BASE + 16, NOT_FOR_WINDOWS, b"f", "a name must be text, not bytes"),
    ],
)
def test_a_refused_function_leaves_nothing(address, rules, name, message):
    table = ju.FunctionTable("arm64", BASE, SIZE)
    table.add(BASE, BLOCKS)
    before = pickle.dumps(table)
    with pytest.raises(ju.UnwindError, match=f"function at {address:#x}: .*{message}"):
        table.add(address, rules, name=name)
    assert pickle.dumps(table) == before


@pytest.mark.parametrize("member", ["pdata", "xdata"])
def test_what_windows_cannot_say_is_refused_when_it_is_asked_for(member):
    table = ju.FunctionTable("arm64", BASE, SIZE)
    table.add(BASE, regions("arm64", 32))
    table.add(BASE + 16, NOT_FOR_WINDOWS, name="f")
    before = pickle.dumps(table)
    with pytest.raises(ju.UnwindError, match="function 'f' at 0x10010: offset 0x8") as caught:
        getattr(table, member)
    assert (caught.value.offset, pickle.dumps(table)) == (8, before)
    table.remove(BASE + 16)
    assert table.pdata[:, 0].tolist() == [0, 8]


@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_pdata_is_that_of_the_same_functions_as_blocks(arch):
    rng, live = random.Random(14), set()
    table, twin = ju.FunctionTable(arch, BASE, SIZE), ju.FunctionTable(arch, BASE, SIZE)
    for _ in range(400):
        address = BASE + 16 * rng.randrange(12)
        if address in live:
            table.remove(address)
            twin.remove(address)
        else:
            rules = regions(arch, 16 * rng.randrange(2, 30))
            table.add(address, rng.choice([rules, rules, blocks_for(rules)]))
            twin.add(address, blocks_for(rules))
        live ^= {address}
        if rng.random() < 0.4:
            entries = list(table)
            assert as_windows_reads(table) == as_windows_reads(twin)
            assert list(table) == entries
    assert len(table.xdata) < 24 * 2 * len(live) + 200  # what was removed has been freed
