"""The jitdump, read as its specification says. tests/native/test_perf.py has perf read it."""

import ctypes
import mmap
import os
import struct
import sys
import time
from pathlib import Path

import pytest

import jitunwind as ju
from jitunwind import host
from jitunwind.debug import Location, SourceMap
from jitunwind.dwarf import eh_frame
from jitunwind.host import _jitdump
from tests.host.arena import BLOCKS, CODE, known

LOAD, DEBUG_INFO, UNWINDING_INFO = 0, 2, 4


@pytest.fixture
def arena(table):
    """A table of two pages of real memory, with a copy of the code every 64 bytes."""
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    memory.write(CODE.ljust(64, b"\0") * (len(memory) // 64))
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    yield ju.FunctionTable("arm64", base, len(memory))
    memory.close()


@pytest.fixture
def dump(tmp_path):
    return tmp_path / f"jit-{os.getpid()}.dump"


def records(path):
    """Each one's kind, time and fields."""
    data, at, found = path.read_bytes(), 40, []
    while at < len(data):
        kind, size, when = struct.unpack_from("<2IQ", data, at)
        found.append((kind, when, data[at + 16 : at + size]))
        at += size
    assert at == len(data)
    return found


def loads(path):
    """Each one's index and name."""
    fields = [fields for kind, _, fields in records(path) if kind == LOAD]
    return [(struct.unpack_from("<Q", each, 32)[0], each[40:].split(b"\0")[0]) for each in fields]


def test_lines_and_frames_come_before_the_code(arena, dump):
    source = SourceMap([(0, Location("é.c", 7, 3)), (8, None)])
    arena.add(at := arena.base, BLOCKS, owner=source, name="f")
    before = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    host.register(arena, jitdump=dump.parent).close()
    after = time.clock_gettime_ns(time.CLOCK_MONOTONIC)

    *header, created, flags = struct.unpack_from("<4s5I2Q", dump.read_bytes())
    assert (*header, flags) == (b"DTiJ", 1, 40, 183, 0, os.getpid(), 0)
    kinds, times, (lines, _, load) = zip(*records(dump), strict=True)
    assert kinds == (DEBUG_INFO, UNWINDING_INFO, LOAD)
    assert all(before <= when <= after for when in (created, *times))
    rows = [(at, 7, 3, "é.c"), (at + 8, 0, 0, "?"), (at + len(CODE), 0, 0, "?")]
    entries = [struct.pack("<Q2I", *row) + file.encode() + b"\0" for *row, file in rows]
    assert lines == struct.pack("<2Q", at, 3) + b"".join(entries)
    assert load[8:] == struct.pack("<4Q", at, at, len(CODE), 0) + b"f\0" + CODE
    assert dump.stat().st_mode & 0o777 == 0o600
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert [line.split()[1] for line in maps if line.endswith(str(dump))] == ["r-xp"]


def test_frames_claim_neither_a_neighbour_nor_what_follows_the_arena(arena, dump):
    for offset in 0, 64, 512, arena.size - 64:
        arena.add(arena.base + offset, BLOCKS)
    host.register(arena, jitdump=dump.parent)
    sizes = [struct.unpack_from("<3Q", each[2]) for each in records(dump)[::2]]
    size = len(bytes(eh_frame(BLOCKS, address=0))) + 20
    assert sizes == [(size, 20, mapped) for mapped in (0, size, size, 0)]


def test_registrations_share_the_file_of_a_folder(arena, dump, monkeypatch):
    other = ju.FunctionTable("arm64", arena.base + 1024, 1024)
    first = ju.FunctionTable("arm64", arena.base, 1024)
    first.add(first.base, BLOCKS, name="a")
    host.register(first, jitdump=dump.parent).close()
    monkeypatch.chdir(dump.parent)
    with host.register(other, jitdump=".") as registration:
        monkeypatch.chdir("/")
        other.add(other.base, BLOCKS, name="b")
        registration.update()
    assert loads(dump) == [(0, b"a"), (1, b"b")]


def test_a_file_that_was_deleted_is_begun_again(arena, dump):
    arena.add(arena.base, BLOCKS, name="f")
    host.register(arena, jitdump=dump.parent).close()
    dump.unlink()
    host.register(arena, jitdump=dump.parent)
    assert loads(dump) == [(0, b"f")]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_writes_its_own_file(arena, dump):
    arena.add(arena.base, BLOCKS, name="parent")
    with host.register(arena, jitdump=dump.parent) as registration:
        if not (child := os.fork()):
            try:
                arena.add(arena.base + 512, BLOCKS, name="child")
                registration.update()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert loads(dump) == [(0, b"parent")]
    assert loads(dump.with_name(f"jit-{child}.dump")) == [(0, b"child")]


@pytest.mark.parametrize("readable", [0, 8])
def test_code_that_cannot_be_read_is_refused_until_it_can(arena, dump, readable):
    page = arena.base + mmap.PAGESIZE

    def protect(flags):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, flags)

    with host.register(arena, jitdump=dump.parent) as registration:
        arena.add(arena.base, BLOCKS, name="good")
        arena.add(at := page - readable, BLOCKS, name="late")
        protect(0)
        with pytest.raises(ju.UnwindError, match=f"function at {at:#x}: .*not in readable memory"):
            registration.update()
        assert (records(dump), known(arena.base)) == ([], None)
        protect(mmap.PROT_READ)
        registration.update()
    assert [name for _, name in loads(dump)] == [b"good", b"late"]


def test_the_file_of_another_jit_is_kept_and_that_of_an_earlier_process_replaced(arena, dump):
    with dump.open("wb", buffering=0) as theirs:
        theirs.write(b"theirs")
        with pytest.raises(ju.UnwindError, match="has that jitdump open; name another folder"):
            host.register(arena, jitdump=dump.parent)
    assert dump.read_bytes() == b"theirs"
    host.register(arena, jitdump=dump.parent)
    assert (dump.stat().st_size, dump.stat().st_mode & 0o777) == (40, 0o600)


@pytest.mark.parametrize("obstacle", ["link", "pipe", "another user's"])
def test_what_else_is_in_its_place_is_refused(arena, dump, monkeypatch, obstacle):
    if obstacle == "link":
        dump.symlink_to(dump.with_name("other"))
    elif obstacle == "pipe":
        os.mkfifo(dump)
    else:
        dump.touch()
        monkeypatch.setattr(os, "geteuid", lambda: dump.stat().st_uid + 1)
    with pytest.raises(ju.UnwindError, match="is in the place of the jitdump"):
        host.register(arena, jitdump=dump.parent)
    assert list(dump.parent.iterdir()) == [dump]


@pytest.mark.parametrize("folder", [True, 3, "", "no such folder", "a\0b", __file__])
def test_it_needs_a_folder(table, folder):
    with pytest.raises(ju.UnwindError, match="jitdump must be"):
        host.register(table, jitdump=folder)


def test_macos_gets_the_file_without_the_mapping(arena, dump, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        _jitdump.append(str(dump.parent), arena, [])
    assert dump.stat().st_size == 40
    assert str(dump) not in Path("/proc/self/maps").read_text()
