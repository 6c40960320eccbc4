"""Registering on Windows, against a stand-in that enforces Microsoft's signatures and rules."""

import ctypes
import gc
import random
import struct
import sys
import sysconfig
import tracemalloc

import numpy as np
import pytest

import jitunwind as ju
from jitunwind import host
from jitunwind.host import _process
from tests.support.ntdll import IS_64_BIT, MEM_COMMIT, MEM_RESERVE, PAGE, Windows

SIZE, ROOM = 0x40000, 0x4000
SLOT = 16  # the bytes from one function to the next
XDATA = 16  # the bytes of each tagged function's
FRAMES = {
    "arm64": ("fd7bbfa9 fd030091", "fd7bc1a8 c0035fd6"),  # stp x29, x30; mov x29, sp / ldp; ret
    "arm": ("10b5", "10bd"),  # push {r4, lr} / pop {r4, pc}
}


@pytest.fixture
def windows(monkeypatch):
    return Windows(monkeypatch, SIZE + ROOM)


@pytest.fixture
def table(windows):
    return ju.FunctionTable("arm64", windows.base, SIZE)


def blocks(arch, tag=None):
    """A packed function, or one whose .xdata holds this tag."""
    code = ju.CodeBuffer()
    info = ju.UnwindInfo(arch, code)
    prolog, epilog = map(bytes.fromhex, FRAMES[arch])
    code.write(prolog)
    info.infer_codes()
    info.add_epilog()
    code.write(epilog)
    info.infer_codes()
    if tag is not None:
        info.set_handler(0x100, struct.pack("<I", tag))
    info.close()
    return info.allocate()


def add(table, slots, *, packed=False):
    for slot in slots:
        table.add(table.base + SLOT * slot, blocks(table.arch, None if packed else slot))


def remove(table, slots):
    for slot in slots:
        table.remove(table.base + SLOT * slot)


def described(table):
    """The packed word or the .xdata of each function, by its first word of .pdata."""
    rva = (table.arch == "arm") - table.base
    return {entry.address + rva: entry.block.packed or entry.block.xdata for entry in table}


def read(registered):
    """The same, as an unwinder finds it in memory."""
    return {
        start: word if word & 3 else ctypes.string_at(registered.begin + word, XDATA)
        for start, word in registered.read(len(registered.rows)).tolist()
    }


def seen(windows):
    (registered,) = windows.tables.values()
    return read(registered)


@pytest.mark.parametrize(
    ("build", "bits", "runs"),
    [
        ("win-arm64", 64, "arm64"),
        ("win-arm32", 32, "arm"),
        ("mingw_aarch64", 64, "arm64"),
        ("mingw_aarch64_ucrt_llvm", 64, "arm64"),
        ("mingw_armv7_ucrt_llvm", 32, "arm"),
        ("mingw_x86_64_ucrt_gnu", 64, "x86_64"),
        ("mingw_x86_64_clang", 64, "x86_64"),
    ],
)
def test_each_build_of_python_takes_its_own_architecture(monkeypatch, build, bits, runs):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "maxsize", (1 << bits - 1) - 1)
        patch.setattr(sysconfig, "get_platform", lambda: build)
        for arch in FRAMES:
            if arch == runs:
                assert _process.system_for(arch) == "Windows"
            else:
                with pytest.raises(ju.UnwindError, match=f"runs {runs} code"):
                    _process.system_for(arch)


@pytest.mark.parametrize("arch", FRAMES)
def test_windows_sees_the_table_until_it_is_closed(windows, arch):
    # A Thumb arena lies in the lowest 4 GiB, where a 64-bit test can map nothing.
    table = ju.FunctionTable(arch, 0x10000 if arch == "arm" and IS_64_BIT else windows.base, SIZE)
    add(table, [0, 1], packed=True)
    with host.register(table) as registration:
        (registered,) = windows.tables.values()
        assert (registered.begin, registered.end) == (table.base, table.base + SIZE)
        assert seen(windows) == described(table)
    registration.close()
    assert windows.calls == ["add", "delete"]
    assert not windows.heap


def test_the_xdata_is_copied_behind_the_code_and_nowhere_else(windows, table):
    add(table, range(3))
    host.register(table, xdata_room=3 * XDATA)
    assert windows.memory[:] == bytes(SIZE) + table.xdata.tobytes().ljust(ROOM, b"\0")
    assert seen(windows) == described(table)


def test_a_dropped_registration_keeps_its_entries(windows, table):
    add(table, range(3))
    host.register(table, xdata_room=ROOM)
    gc.collect()
    assert seen(windows) == described(table)


def test_appending_grows_the_table(windows, table):
    registration = host.register(table, xdata_room=ROOM)
    for slot in range(10):
        add(table, [slot], packed=slot % 2)
        registration.update()
        registration.update()
        assert seen(windows) == described(table)
    assert windows.calls == ["add"] + 10 * ["grow"]


def test_outgrown_arrays_are_few_and_stay_until_closing(windows, table):
    registration = host.register(table, xdata_room=ROOM)
    arrays = {}
    for slot in range(ROOM // XDATA):
        add(table, [slot])
        registration.update()
        arrays |= windows.tables
    assert seen(windows) == described(table)
    assert 1 < len(arrays) <= 5
    assert all(read(old).items() <= seen(windows).items() for old in arrays.values())
    registration.close()
    assert not windows.heap


def test_an_append_does_not_visit_the_earlier_functions(windows, table):
    packed, count = blocks("arm64"), 16_000
    for slot in range(count):
        table.add(table.base + SLOT * slot, packed)
    registration = host.register(table, xdata_room=ROOM)
    add(table, [count])
    registration.update()  # the table has moved its own rows to a larger buffer

    add(table, [count + 1])
    (registered,) = windows.tables.values()
    registered.read = lambda count: np.empty((0, 2))  # the stand-in's checks visit every row
    tracemalloc.start()
    registration.update()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < count  # copying or comparing takes at least a byte for each
    assert windows.calls == ["add", "grow", "grow"]


@pytest.mark.parametrize("seed", range(5))
def test_functions_that_stay_are_described_at_every_moment(windows, table, seed):
    rng, slots, xdata_starts = random.Random(seed), set(), set()
    most = 40
    # Twice the most that the pool holds, which includes what awaits compacting.
    registration = host.register(table, xdata_room=2 * XDATA * most)

    def check(*call):
        assert windows.tables
        for registered in windows.tables.values():
            assert staying <= read(registered).items()

    windows.after_call = check
    for _ in range(60):
        before, (old,) = described(table), windows.tables.values()
        leaving = rng.sample(
            sorted(slots), rng.choice([0, min(1, len(slots)), len(slots) * 4 // 5])
        )
        remove(table, leaving)
        slots.difference_update(leaving)
        coming = set(rng.sample(range(most), rng.randrange(8))) - slots
        add(table, sorted(coming), packed=rng.random() < 0.2)
        slots |= coming
        staying = before.items() & described(table).items()
        registration.update()
        assert seen(windows) == described(table)
        assert before.items() <= read(old).items()  # for an unwind still under way
        (new,) = windows.tables.values()
        xdata_starts |= set((new.rows[:, 1] - table.pdata[:, 1]).tolist())
    assert xdata_starts == {0, XDATA * most}


def test_replaced_arrays_do_not_pile_up(windows, table):
    registration = host.register(table, xdata_room=ROOM)
    arrays = {}
    for slot in reversed(range(20)):
        add(table, [slot])
        registration.update()
        arrays |= windows.tables
    assert [not old.array.is_freed for old in arrays.values()] == 18 * [False] + 2 * [True]


def test_xdata_that_outgrows_the_upper_part_moves_back_down(windows, table):
    add(table, range(9))
    registration = host.register(table, xdata_room=11 * XDATA)
    remove(table, range(8))
    for slot in range(9, 19):
        add(table, [slot])
        registration.update()
        assert seen(windows) == described(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "32 bytes of .xdata do not fit in an xdata_room of 0: reserve more writable memory"),
        ({"xdata_room": 31}, "do not fit in an xdata_room of 31"),
        ({"xdata_room": -1}, "xdata_room must be from 0 to"),
        ({"xdata_room": 1 << 32}, "the reach of a 32-bit RVA"),
        ({"xdata_room": 4.0}, "xdata_room must be an integer"),
        ({"xdata_room": ROOM + 1}, "not committed, writable memory"),
    ],
)
def test_a_wrong_room_is_refused(windows, table, options, message):
    add(table, range(2))
    with pytest.raises(ju.UnwindError, match=message):
        host.register(table, **options)
    assert not windows.calls
    assert not any(windows.memory[SIZE:])


@pytest.mark.parametrize(
    "page",
    [(MEM_RESERVE, 0x04), (MEM_COMMIT, 0x02), (MEM_COMMIT, 0x20), (MEM_COMMIT, 0x104)],
    ids=["reserved", "read-only", "executable", "guard"],
)
def test_a_page_that_is_not_writable_is_named(windows, table, page):
    address = table.base + SIZE + 2 * PAGE
    windows.pages[address] = page
    with pytest.raises(ju.UnwindError, match=f"writable memory at {address:#x}"):
        host.register(table, xdata_room=ROOM)


@pytest.mark.skipif(not IS_64_BIT, reason="a 32-bit process registers no such table")
def test_a_room_outside_the_address_space_is_refused(windows):
    with pytest.raises(ju.UnwindError, match="not committed, writable memory"):
        host.register(ju.FunctionTable("arm64", 1 << 60, SIZE), xdata_room=ROOM)


def test_a_failure_to_add_is_reported_with_its_status(windows, table):
    windows.status = 0xC000009A
    with pytest.raises(ju.UnwindError, match="failed with status 0xc000009a"):
        host.register(table)
    assert not windows.tables
    assert not windows.heap


@pytest.mark.parametrize("fault", ["status", "protection", "full", "crowded"])
def test_a_failed_update_leaves_what_was_registered(windows, table, fault):
    add(table, range(1, 10))
    registration = host.register(table, xdata_room=10 * XDATA)
    before = described(table)
    add(table, [0])
    if fault == "status":
        windows.status, message = 0xC000009A, "failed with status"
    elif fault == "protection":
        windows.pages[table.base + SIZE], message = (MEM_COMMIT, 0x02), "not committed, writable"
    elif fault == "full":
        add(table, [10])
        message = "176 bytes of .xdata do not fit in"
    else:
        remove(table, range(1, 8))
        message = "do not fit beside the copy in use"
    with pytest.raises(ju.UnwindError, match=message):
        registration.update()
    assert seen(windows) == before

    windows.status, windows.pages = 0, {}
    for entry in table:
        table.remove(entry.address)
    add(table, [5])
    registration.update()
    assert seen(windows) == described(table)
