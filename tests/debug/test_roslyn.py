"""Custom debug info, judged by a blob from Roslyn's own encoder."""

from pathlib import Path

import pytest

import jitunwind as ju
from jitunwind.debug.roslyn import (
    CustomDebugInfo,
    DynamicLocal,
    DynamicLocals,
    RawRecord,
    TupleLocal,
    TupleNames,
)

SAMPLE = (Path(__file__).parents[1] / "samples" / "custom-debug-info.bin").read_bytes()
STATE_MACHINE = "ab\0".encode("utf-16-le")
USING_GROUPS = bytes.fromhex("0200 0200 0100")
TYPED = (
    DynamicLocals((DynamicLocal("d", 3, (False, True)),)),
    TupleNames((TupleLocal("t", 1, ("x", None)),)),
)


def test_the_sample_decodes_and_encodes_back():
    info = CustomDebugInfo.decode(SAMPLE)
    padded = RawRecord(4, STATE_MACHINE + bytes(2)), RawRecord(0, USING_GROUPS + bytes(2))
    assert info.records == (*padded, *TYPED)
    assert info.encode() == SAMPLE


def test_the_sample_is_built_from_its_values():
    records = [RawRecord(4, STATE_MACHINE), RawRecord(0, USING_GROUPS), *TYPED]
    assert CustomDebugInfo(records).encode() == SAMPLE


@pytest.mark.parametrize(("kind", "pad_count"), [(0, "00"), (4, "00"), (6, "03"), (255, "03")])
def test_the_pad_count_is_written_for_later_kinds_and_read_for_all(kind, pad_count):
    info = CustomDebugInfo((RawRecord(kind, b"\7"),))
    blob = "04010000 04{:02x}00{} 0c000000 07000000"
    assert info.encode() == bytes.fromhex(blob.format(kind, pad_count))
    assert CustomDebugInfo.decode(bytes.fromhex(blob.format(kind, "03"))) == info


def test_the_largest_locals_survive():
    dynamic = DynamicLocal("\U0001f600" * 31 + "é", 2**31 - 1, (True,) * 64)
    constant = TupleLocal("é" * 99, -1, (None, "ß"), 5, 2**32 - 1)
    info = CustomDebugInfo((DynamicLocals((dynamic,) * 2), TupleNames((constant,) * 2)))
    assert CustomDebugInfo.decode(info.encode()) == info


def test_a_negative_dynamic_slot_is_written_as_zero():
    blob = CustomDebugInfo([DynamicLocals([DynamicLocal("c", -1, [True])])]).encode()
    assert blob[80:90] == bytes.fromhex("01000000 00000000 6300")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (DynamicLocals([DynamicLocal("d", 0, [])]), "local 'd': the flag count is 0"),
        (DynamicLocals([DynamicLocal("d", 0, [True] * 65)]), "local 'd': the flag count is 65"),
        (DynamicLocals([DynamicLocal("\U0001f600" * 32, 0, [True])]), "units is 64"),
        (DynamicLocals([DynamicLocal("a\0b", 0, [True])]), "without NUL"),
        (DynamicLocals([DynamicLocal("d", 2**31, [True])]), "the slot"),
        (TupleNames([TupleLocal("\ud800", 0, [])]), "lone surrogate"),
        (TupleNames([TupleLocal("t", 0, [""])]), "None for an empty one"),
        (TupleNames([TupleLocal("t", 0, [], -1)]), "scope's start"),
        (RawRecord(256, b""), "the kind is 256"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(record, message):
    with pytest.raises(ju.UnwindError, match=f"^record 0.*{message}"):
        CustomDebugInfo([record]).encode()


@pytest.mark.parametrize(
    "construct",
    [
        lambda: CustomDebugInfo([b""]),
        lambda: DynamicLocal("d", 1, "01"),
        lambda: DynamicLocal("d", 1, None),
        lambda: DynamicLocals([TupleLocal("t", 1, [])]),
        lambda: TupleLocal("t", 1, "xy"),
        lambda: RawRecord(4, "ab"),
        lambda: RawRecord(5, b""),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(construct):
    with pytest.raises(ju.UnwindError):
        construct()


def test_records_keep_what_they_were_given():
    info = CustomDebugInfo([TupleNames([TupleLocal("t", 1, iter(["x", None]))])])
    assert {CustomDebugInfo.decode(info.encode())} == {info}
    assert info.records[0].locals[0].element_names == ("x", None)


def test_the_record_count_is_one_byte():
    assert CustomDebugInfo([RawRecord(1, b"")] * 255).encode()[1] == 255
    with pytest.raises(ju.UnwindError, match="over 255 records"):
        CustomDebugInfo.decode(b"\4\0\0\0" + bytes.fromhex("04010000 08000000") * 256)
    with pytest.raises(ju.UnwindError, match="record count is 256"):
        CustomDebugInfo([RawRecord(1, b"")] * 256).encode()


@pytest.mark.parametrize(
    ("offset", "byte", "message"),
    [
        (0x00, 3, "header: the version is 3"),
        (0x01, 5, "record 4: it is cut short"),
        (0x08, 4, "size is 4"),
        (0x2F, 0xFF, "record 2: it is cut short"),
        (0x73, 0x80, "flag count is -"),
        (0xFB, 4, "pad count is 4"),
        (0x118, 1, "no terminator"),
    ],
)
def test_damage_is_named(offset, byte, message):
    with pytest.raises(ju.UnwindError, match=message):
        decode_with(offset, byte)


def decode_with(offset, byte):
    return CustomDebugInfo.decode(SAMPLE[:offset] + bytes([byte]) + SAMPLE[offset + 1 :])


@pytest.mark.parametrize(
    ("offset", "byte"),
    [
        (1, 3),
        (2, 9),
        (4, 3),
        (6, 1),
        (7, 0xFF),
        (0x27, 3),
        (0x31, 2),
        (0x32, 1),
        (0x7C, 1),
        (0x11B, 1),
    ],
)
def test_what_roslyn_does_not_look_at_changes_nothing(offset, byte):
    assert decode_with(offset, byte) == CustomDebugInfo.decode(SAMPLE + bytes(7))


@pytest.mark.parametrize(
    ("offset", "byte", "local"),
    [
        (0x70, 0, DynamicLocal("d", 3, ())),
        (0x70, 65, DynamicLocal("d", 3, [False, True] + [False] * 62)),
        (0x77, 0x80, DynamicLocal("d", 3 - 2**31, (False, True))),
        (0x79, 0xD8, DynamicLocal("\ud864", 3, (False, True))),
    ],
)
def test_odd_dynamic_locals_are_read_as_roslyn_reads_them(offset, byte, local):
    assert decode_with(offset, byte).records[2].locals == (local,)


@pytest.mark.parametrize("kind", [0, 4, 9, 255])
def test_a_false_pad_count_is_ignored_for_most_kinds(kind):
    for count in (1, 4):
        blob = bytes.fromhex(f"04010000 04{kind:02x}00{count:02x} 0c000000 00000007")
        assert CustomDebugInfo.decode(blob).records == (RawRecord(kind, b"\0\0\0\7"),)


def test_the_blob_of_an_old_compiler():
    (record,) = CustomDebugInfo.decode(bytes.fromhex("040100000401ffff0c00000001000006")).records
    assert (record.kind_name, record.value) == ("forward to method", 0x06000001)


@pytest.mark.parametrize(
    ("record", "value"),
    [
        (RawRecord(0, USING_GROUPS), (2, 1)),
        (RawRecord(2, b"\7\0\0\6"), 0x06000007),
        (
            RawRecord(3, bytes.fromhex("02000000 00000000 00000000 1f000000 84000000")),
            ((0, 0), (0x1F, 0x85)),
        ),
        (RawRecord(4, STATE_MACHINE), "ab"),
        (RawRecord(4, STATE_MACHINE[:4]), "ab"),
        (RawRecord(6, b"\1"), None),
    ],
)
def test_the_values_of_the_simple_kinds(record, value):
    assert record.value == value


def test_a_value_that_is_cut_short_still_decodes_as_a_raw_record():
    info = CustomDebugInfo([RawRecord(3, b"\xff" * 4)])
    assert CustomDebugInfo.decode(info.encode()) == info
    with pytest.raises(ju.UnwindError, match="hoisted local scopes: it is cut short"):
        _ = info.records[0].value


def test_every_truncation_is_refused():
    for size in range(len(SAMPLE)):
        with pytest.raises(ju.UnwindError, match="cut short"):
            CustomDebugInfo.decode(SAMPLE[:size])
