"""The roots of walked frames, on a stack whose every word is laid out here."""

import struct

import pytest

import jitunwind as ju
from jitunwind.gcinfo import GcInfo, Header, Slot
from tests.support import files

# stp x29, x30, [sp, #-32]!;  str x19, [sp, #16];  mov x29, sp;  blr x1;  nop;
# ldr x19, [sp, #16];  ldp x29, x30, [sp], #32;  ret
SAVES_X19 = bytes.fromhex("fd7bbea9 f30b00f9 fd030091 20003fd6 1f2003d5 f30b40f9 fd7bc2a8 c0035fd6")
X0, X19, X20 = Slot("x0"), Slot("x19"), Slot("x20")
RETURN = 16  # the offset behind the call


def stack(interrupted=True, without=None):
    """`outer` called `plain`, which leaves x19 alone. That called `inner`, which has saved it."""
    table = ju.FunctionTable("arm64", 0x10000, 0x1000)
    table.add(0x10000, ju.infer("arm64", SAVES_X19), owner="inner")
    table.add(0x10100, ju.infer("arm64", files.FUNCTION), owner="plain")
    table.add(0x10200, ju.infer("arm64", SAVES_X19), owner="outer")
    words = [0x8020, 0x1010C, 0xAAAA, 0, 0x8030, 0x10210, 0, 0x77770000, 0xBBBB, 0]
    memory = struct.pack("<10Q", *words)
    registers = {"pc": 0x10010, "sp": 0x8000, "x29": 0x8000, "x0": 1, "x19": 2, "x20": 3}
    registers.pop(without, None)
    frames = ju.walk(
        table, registers, lambda at, size: memory[at - 0x8000 :][:size], interrupted=interrupted
    )
    return list(frames)


def places(gc, frame, **options):
    return {root.slot: root.register or root.address for root in gc.roots(frame, **options)}


def at_the_call(*slots, **header):
    return GcInfo(32, safepoints={RETURN: slots}, header=Header(frame_register="x29", **header))


def test_a_register_is_where_the_nearest_callee_saved_it():
    inner, _, outer, _ = stack()
    gc = at_the_call(X19, X20)
    assert places(gc, inner) == {X19: "x19", X20: "x20"}
    assert places(gc, outer) == {X19: 0x8010, X20: "x20"}
    assert [(root.address, root.register) for root in gc.roots(outer)] == [
        (0x8010, None),
        (None, "x20"),
    ]


def test_each_stack_base():
    *_, outer, native = stack()
    slots = {Slot("sp", 24): 0x8048, Slot("frame", 32): 0x8050, Slot("caller_sp", 8): 0x8058}
    assert places(at_the_call(*slots), outer, caller_sp=native.sp) == slots


def test_scratch_places_count_only_in_an_interrupted_frame():
    argument, local = Slot("sp", 8), Slot("sp", 16)
    gc = at_the_call(X0, X19, argument, local, outgoing_area=16)
    assert places(gc, stack()[0]).keys() == {X0, X19, argument, local}
    assert places(gc, stack(interrupted=False)[0]).keys() == {X19, local}


def test_a_place_with_two_names_is_one_root():
    gc = GcInfo(
        32,
        safepoints={RETURN: [Slot("sp", 24, interior=True)]},
        untracked=[Slot("caller_sp", -8, pinned=True)],
    )
    (root,) = gc.roots(stack()[0], caller_sp=0x8020)
    assert (root.address, root.slot.interior, root.slot.pinned) == (0x8018, True, True)


@pytest.mark.parametrize(("version", "in_a_caller"), [(2, X19), (3, X19), (4, X20)])
def test_a_return_address_in_a_range_follows_its_version(version, in_a_caller):
    lifetimes = {X19: [(12, RETURN)], X20: [(RETURN, 20)]}
    built = GcInfo(32, interruptible=[(12, 20)], lifetimes=lifetimes)
    gc = GcInfo.decode(built.encode(version=version), version=version)
    inner, _, outer, _ = stack()
    assert places(gc, inner).keys() == gc.live_at(RETURN) == {X20}
    assert places(gc, outer).keys() == {in_a_caller}


def test_a_safepoint_serves_an_interrupted_frame_from_version_3():
    data = at_the_call(X19).encode(version=2)
    inner, _, outer, _ = stack()
    assert places(GcInfo.decode(data, version=3), inner) == {X19: "x19"}
    assert places(GcInfo.decode(data, version=2), outer) == {X19: 0x8010}
    with pytest.raises(ju.UnwindError, match="cannot serve an interrupted frame"):
        GcInfo.decode(data, version=2).roots(inner)


@pytest.mark.parametrize(
    ("slot", "depth", "options", "message"),
    [
        (X19, 1, {}, r"of 'plain'\+0xc>: this is neither a safepoint nor interruptible"),
        (X19, 3, {}, "in no function"),
        (X20, 2, {}, "x20 is live, but the walk does not know x20"),
        (Slot("caller_sp", -8), 0, {}, "pass the next frame's sp as caller_sp"),
        (Slot("caller_sp", -8), 2, {"caller_sp": 0x8000}, "caller_sp must be from 0x8030"),
        (Slot("frame", -8), 0, {}, "0x7ff8, which is off the stack"),
    ],
)
def test_what_cannot_be_located_is_refused(slot, depth, options, message):
    with pytest.raises(ju.UnwindError, match=message):
        at_the_call(slot).roots(stack(without="x20")[depth], **options)


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_an_unlisted_call_has_the_untracked_slots_if_asked(version):
    local = Slot("sp", 24)
    _, plain, outer, _ = stack()  # they return to 12 and to 16
    blob = GcInfo(32, safepoints={12: [X19]}, untracked=[local]).encode(version=version)
    gc = GcInfo.decode(blob, version=version)
    assert places(gc, outer, unlisted_calls=True) == {local: 0x8048}
    assert places(gc, plain, unlisted_calls=True) == {X19: 0x8010, local: 0x8038}
    with pytest.raises(ju.UnwindError, match="neither a safepoint nor interruptible"):
        gc.roots(outer)


def test_ranges_matter_to_an_unlisted_call_only_with_tracked_slots():
    gc = GcInfo(32, interruptible=[(20, 24)], untracked=[Slot("sp", 24)])
    assert places(gc, stack()[2], unlisted_calls=True) == {Slot("sp", 24): 0x8048}


@pytest.mark.parametrize(
    ("gc", "depth", "message"),
    [
        (GcInfo(32), 0, "neither a safepoint nor interruptible"),
        (GcInfo(12), 2, "not in the method's body"),
        (GcInfo(32, interruptible=[(20, 24)], lifetimes={X19: [(20, 24)]}), 2, "known to be dead"),
    ],
)
def test_what_is_no_unlisted_call_is_still_refused(gc, depth, message):
    with pytest.raises(ju.UnwindError, match=message):
        gc.roots(stack()[depth], unlisted_calls=True)


def test_a_call_in_the_prolog_has_no_untracked_slots_yet():
    table = ju.FunctionTable("arm64", 0x10000, 0x1000)
    # save_fplr_x 16, a nop for the call of a stack probe, and alloc_s 32
    table.add(0x10000, [ju.Block("arm64", 0, 32, xdata=bytes.fromhex("08000008 02e381e4"))])
    registers = {"pc": 0x10008, "sp": 0x8000, "x29": 0}
    frame = next(ju.walk(table, registers, lambda at, size: bytes(size), interrupted=False))
    with pytest.raises(ju.UnwindError, match="not in the method's body"):
        GcInfo(32, untracked=[Slot("sp", 0)]).roots(frame, unlisted_calls=True)


def test_a_thumb_frame_is_refused():
    table = ju.FunctionTable("arm", 0x10000, 0x1000)
    table.add(0x10000, ju.infer("arm", files.THUMB_FUNCTION))
    frame = next(ju.walk(table, {"pc": 0x10004, "sp": 0x8000, "r4": 0}, lambda at, size: None))
    with pytest.raises(ju.UnwindError, match="Thumb-2"):
        GcInfo(8, safepoints=[4]).roots(frame)
