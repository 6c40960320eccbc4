"""GC info against blobs spelled bit by bit from the format, and against a plain model."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jitunwind import UnwindError
from jitunwind.gcinfo import GcDump, GcInfo, Header, Slot
from tests.support.gc_blobs import BLOBS, S, U, blob

X0, X19, X20 = Slot("x0"), Slot("x19"), Slot("x20")


def test_the_core_does_not_import_it():
    program = "import sys, jitunwind; print([name for name in sys.modules if 'gcinfo' in name])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("name", BLOBS)
def test_a_spelled_blob_is_read_and_written(name):
    version, data, gc, live = BLOBS[name]
    decoded = GcInfo.decode(data + b"\xff" * 9, version=version)
    assert (decoded.code_length, decoded.header) == (gc.code_length, gc.header)
    for offset in range(0, gc.code_length + 4, 4):
        for each in (gc, decoded):
            if offset in live:
                assert each.live_at(offset) == live[offset]
            else:
                with pytest.raises(UnwindError, match=f"offset {offset:#x}: this is neither"):
                    each.live_at(offset)
    assert gc.encode(version=version) == decoded.encode(version=version) == data


@pytest.mark.parametrize("name", BLOBS)
def test_every_truncation_is_refused(name):
    version, data, _, _ = BLOBS[name]
    for size in range(len(data)):
        with pytest.raises(UnwindError, match=r"GC info's .*, at bit \d+: it is cut short"):
            GcInfo.decode(data[:size], version=version)


FLAGS = {"interior": st.booleans(), "pinned": st.booleans()}
REGISTERS = st.builds(Slot, st.sampled_from([f"x{n}" for n in range(31) if n != 18]), **FLAGS)
STACK_SLOTS = st.builds(
    Slot,
    st.sampled_from(["sp", "caller_sp", "frame"]),
    (st.integers(-40, 40) | st.integers(-1 << 28, (1 << 28) - 1)).map(lambda words: 8 * words),
    **FLAGS,
)


@given(st.data(), st.integers(2, 300), st.sampled_from([2, 3, 4, 5]))
def test_liveness_survives_encoding(data, instructions, version):
    offsets = st.integers(0, instructions).map(lambda count: 4 * count)
    spans = st.lists(st.tuples(offsets, offsets).map(sorted), max_size=4)
    slots = st.sampled_from(data.draw(st.lists(REGISTERS | STACK_SLOTS, min_size=1, max_size=40)))
    calls = offsets.filter(lambda offset: 0 < offset < 4 * instructions)
    safepoints = data.draw(st.dictionaries(calls, st.sets(slots), max_size=30))
    ranges, lifetimes = data.draw(spans), data.draw(st.dictionaries(slots, spans))
    untracked = data.draw(st.sets(STACK_SLOTS, max_size=3))
    built = GcInfo(
        4 * instructions,
        safepoints=safepoints,
        interruptible=ranges,
        lifetimes=lifetimes,
        untracked=untracked,
        header=Header(frame_register="x29"),
    )
    gc = GcInfo.decode(built.encode(version=version), version=version)

    def within(spans, offset):
        return any(start <= offset < end for start, end in spans)

    assert gc.safepoints == tuple(sorted(safepoints))
    for offset in range(0, 4 * instructions + 4, 4):
        assert within(gc.interruptible, offset) == within(ranges, offset)
        if offset in safepoints or within(ranges, offset):
            living = {slot for slot in lifetimes if within(lifetimes[slot], offset)}
            assert gc.live_at(offset) == living | untracked | safepoints.get(offset, set())


def test_a_lifetime_reaches_a_safepoint_at_the_end_of_the_code():
    gc = GcInfo(12, safepoints=[8, 12], lifetimes={X19: [(4, 12)], X20: [(4, 8)]})
    assert GcInfo.decode(gc.encode()).live_at(12) == gc.live_at(8) == {X19}


def test_sets_are_not_shared_beside_ranges():
    """CoreCLR would skip a matrix to find the chunks, whether or not there is one."""
    safepoints = {at: [Slot("sp", 8 * n) for n in range(40)] for at in range(8, 168, 4)}
    assert 8 * len(GcInfo(200, safepoints=safepoints).encode()) < 40 * 40
    assert 8 * len(GcInfo(200, safepoints=safepoints, interruptible=[(0, 4)]).encode()) > 40 * 40


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Slot("x18"), "x0 to x17 or x19 to x30, not 'x18'"),
        (lambda: Slot("sp"), "without an offset"),
        (lambda: Slot("x29", 16), "counts from 'sp', 'caller_sp' or 'frame', not 'x29'"),
        (lambda: Slot("sp", 12), "multiple of 8: 0xc"),
        (lambda: Slot("sp", 1 << 31), "must be from"),
        (lambda: Slot("x0", pinned=2), "pinned must be True or False"),
        (lambda: Header(frame_register="x18"), "cannot be the frame register"),
        (lambda: Header(gs_cookie=8), "prolog_size exactly if"),
        (lambda: Header(generics_context=8, prolog_size=4), "generics_kind exactly if"),
        (lambda: Header(outgoing_area=None), "must be an integer"),
        (lambda: Header(returns=[X0]), "returns must be a tuple"),
        (lambda: Header(returns=([],)), "returns must be a tuple"),
        (lambda: Header(edit_and_continue=8), "tuple of two sizes"),
        (lambda: GcInfo(0), "code length must be from"),
        (lambda: GcInfo(6), "code length must be a multiple of 4"),
        (lambda: GcInfo(8, safepoints=[0]), "safepoint must be from 0x4 to 0x8"),
        (lambda: GcInfo(8, safepoints={4: X19}), "safepoint 0x4 must be a collection"),
        (lambda: GcInfo(8, safepoints={4: ["x19"]}), "must hold Slot values"),
        (lambda: GcInfo(8, interruptible=(0, 8)), "must be a pair"),
        (lambda: GcInfo(8, interruptible=[(8, 4)]), "end of an interruptible range"),
        (lambda: GcInfo(8, lifetimes={X19: [(0, 12)]}), "end of a lifetime of x19"),
        (lambda: GcInfo(8, untracked=[X19]), "only stack slots"),
        (lambda: GcInfo(8, untracked=[Slot("frame", 8)]), "needs a frame_register"),
        (lambda: GcInfo(8, interruptible=[(0, 8)]).live_at(2), "multiple of 4"),
        (lambda: GcInfo(8, interruptible=[(0, 8)]).live_at(-4), "must be from"),
        (lambda: GcInfo(8).encode(version=6), "must be 2, 3, 4 or 5"),
        (lambda: GcInfo(16, safepoints=[16]).encode(), "offset 0x10: version 4 cannot hold"),
        (lambda: GcInfo(8, header=Header(psp=-8)).encode(), "cannot hold the header's psp"),
        (lambda: GcInfo(8, header=Header(returns=(X0,))).encode(), "header's returns"),
        (lambda: BLOBS["all of a header"].gc.encode(version=3), "header's security_object"),
        (lambda: GcInfo.decode("00"), "must be bytes"),
        (lambda: GcDump(output=None), "output must be a function"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(UnwindError, match=message):
        make()


SLIM = "0 0", U(16, 8)  # no frame register, and 64 bytes of code
FAT = "1 0000000000", U(16, 8), U(0, 3)
ONE_SAFEPOINT = *SLIM, U(1, 3), "1000"
ONE_RANGE = *FAT, U(0, 3), U(1, 1), U(0, 6), U(15, 6)
ONLY_X0 = "1", U(1, 3), "0", U(0, 3), "00"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["0 0", U(0, 8)], "header, at bit 11: the code length"),
        (["0 0", "1" * 90], "runs past 32 bits"),
        (["1 0001000000", U(16, 8)], "flag for psp, unlike version 4"),
        (["1 0000001000", U(16, 8), U(64, 2)], "no register 93"),
        ([*SLIM, U(2, 3), "0100 1000"], "safepoint 0x4 is not above 0x8"),
        ([*SLIM, U(1 << 31, 3)], "cut short"),
        (["0 0", U(1, 8), U(1 << 31, 3)], "not above"),  # such offsets take no bits
        ([*FAT, U(0, 3), U(1, 1), U(0, 6), U(16, 6)], "range's end must be from"),
        ([*SLIM, U(0, 3), "0 1", U(0, 2), U(1 << 31, 1)], "cut short"),
        ([*SLIM, U(0, 3), "1", U(1, 3), "0", U(18, 3), "00"], "not 'x18'"),
        ([*SLIM, U(0, 3), "0 1", U(1, 2), U(0, 1), "11"], "no stack base 3"),
        ([*SLIM, U(0, 3), "0 1", U(1, 2), U(0, 1), "01", S(1, 6), "00"], "needs a frame_register"),
        ([*SLIM, U(0, 3), "01", U(2, 2), U(0, 1), "10", S(1, 6), "00 10", U(0, 4)], "twice"),
        ([*ONE_SAFEPOINT, *ONLY_X0, "1", U(99, 3)], "width of a pointer"),
        ([*ONE_SAFEPOINT, *ONLY_X0, "1", U(0, 3), "0|10", U(0, 4), U(1 << 31, 2)], "a set covers"),
        ([*SLIM, U(2, 3), "1000 0100", *ONLY_X0, "1", U(0, 3), "0 1|01"], "leads back"),
        ([*ONE_RANGE, *ONLY_X0, U(20, 3), "1" * 20], "cut short"),
    ],
)
def test_corrupt_blobs_are_refused(parts, message):
    with pytest.raises(UnwindError, match=message):
        GcInfo.decode(blob(*parts) + bytes(8))


def test_a_huge_method_costs_nothing():
    length = (1 << 32) - 4
    gc = GcInfo(length, interruptible=[(0, length)], untracked=[Slot("sp", 0)])
    assert GcInfo.decode(gc.encode(version=2), version=2).live_at(length - 4) == {Slot("sp", 0)}


def test_a_few_bytes_cannot_stand_for_gigabytes_of_sets():
    count, slots = 1 << 13, 1 << 16
    offsets = [f"{n + 1:014b}"[::-1] for n in range(count)]
    table = ["0 1", U(slots, 2), U(0, 1), "10", S(0, 6), "00", ("10" + U(1, 4)) * (slots - 1)]
    data = blob("0 0", U(1 << 14, 8), U(count, 3), *offsets, *table, "1", U(13, 3), *offsets)
    with pytest.raises(UnwindError, match="8192 sets of 65536 tracked slots are more than"):
        GcInfo.decode(data)


def dumped(job, name, *arguments, **options):
    version, data, _, _ = BLOBS[name]
    lines = []
    dump = GcDump(version=version, output=lines.append, **options)
    return getattr(dump, job)(data + b"\xff", *arguments), lines


@pytest.mark.parametrize("name", BLOBS)
def test_the_two_sizes_add_up(name):
    assert dumped("header", name)[0] + dumped("table", name)[0] == len(BLOBS[name].data)


def test_dumping_a_header():
    assert dumped("header", "slim", max_bytes=1, code_offsets=False) == (
        2,
        ["42    slim header", "42..  code_length 0x40", "      frame_register x29"],
    )
    _, lines = dumped("header", "all of a header", max_bytes=0, code_offsets=False)
    assert {"varargs", "returns x0, x1 interior", "psp -0x18", "generics_kind this"} < set(lines)


def test_dumping_a_table():
    assert dumped("table", "chunks", max_bytes=0)[1] == [
        "        safepoints 0, ranges 2",
        "0x0008  interruptible for 0x10 bytes",
        "0x0020  interruptible for 0x200 bytes",
        "        tracked x0",
        "        tracked x19",
        "0x0008  +x19",
        "0x0010  +x0",
        "0x0024  -x0",
        "0x0214  -x19",
    ]


def test_dumping_a_frame(capsys):
    GcDump(max_bytes=0).frame(BLOBS["slim"].data, 0x24)
    assert capsys.readouterr().out.splitlines() == [
        "0x0024  tracked x20",
        "0x0024  tracked [frame+0x18]",
        "0x0024  untracked [caller_sp-0x8] pinned",
    ]
    assert dumped("frame", "chunks", 0x214, max_bytes=0)[1] == ["0x0214  no references"]
    with pytest.raises(UnwindError, match="neither a safepoint nor interruptible"):
        dumped("frame", "slim", 0x20)


@pytest.mark.parametrize("name", [name for name in BLOBS if BLOBS[name].version == 4])
def test_version_5_has_the_bytes_of_version_4(name):
    _, data, gc, live = BLOBS[name]
    decoded = GcInfo.decode(data, version=5)
    assert {offset: decoded.live_at(offset) for offset in live} == live
    assert gc.encode(version=5) == decoded.encode() == data


def test_a_decoded_table_keeps_its_version():
    blob = GcInfo(32, safepoints={16: [Slot("x19")]}).encode(version=2)
    assert GcInfo.decode(blob, version=2).encode() == blob
    assert GcInfo.decode(blob, version=2).encode(version=4) != blob
