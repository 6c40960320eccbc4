"""Registering on Linux. What needs the code to run is in tests/native/."""

import gc
import os
import platform
import random
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import jitunwind as ju
from examples.native import BLR_X2, compile_function
from jitunwind import host
from jitunwind.host import _perf, _posix
from tests.host.arena import BASE, BLOCKS, CODE, SIZE, STRIDE, build_library, known

ROOT = Path(__file__).resolve().parents[2]


def pretend(monkeypatch, system, machine, bits):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(sys, "maxsize", (1 << bits - 1) - 1)
    monkeypatch.setattr(platform, "machine", lambda: "ARM64" if system == "win32" else machine)
    monkeypatch.setattr(sysconfig, "get_platform", lambda: f"win-{machine}")


@pytest.mark.parametrize(
    ("process", "arch", "options", "message"),
    [
        (("linux", "x86_64", 64), "arm64", {}, "runs x86_64 code, so it cannot register"),
        (("linux", "aarch64_be", 64), "arm64", {}, "runs aarch64_be code"),
        (("linux", "aarch64", 32), "arm64", {}, "runs arm code"),
        (("linux", "aarch64", 64), "arm", {}, "runs arm64 code"),
        (("linux", "armv7l", 32), "arm", {}, "32-bit Linux cannot register"),
        (("win32", "amd64", 64), "arm64", {}, "runs amd64 code"),
        (("freebsd14", "arm64", 64), "arm64", {}, "needs Linux, macOS or Windows"),
        (("darwin", "arm64", 64), "arm64", {"gdb": True}, "is for Linux, and this is macOS"),
        (("win32", "arm64", 64), "arm64", {"perf_map": True}, "are for Linux"),
        (("win32", "arm64", 64), "arm64", {"jitdump": "."}, "are for Linux and macOS"),
        (("win32", "arm64", 64), "arm64", {"personality": 4}, "give the blocks a handler"),
    ],
)
def test_other_hosts_are_refused(monkeypatch, process, arch, options, message):
    with monkeypatch.context() as patch:
        pretend(patch, *process)
        with pytest.raises(ju.UnwindError, match=message):
            host.register(ju.FunctionTable(arch, 0x1000, 0x1000), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"personality": 0}, "nonzero 64-bit address"),
        ({"personality": "gxx"}, "personality must be an integer"),
        ({"lsda": {}}, "needs a personality"),
        ({"personality": 4, "lsda": 8}, "lsda must map"),
        ({"personality": 4, "lsda": {BASE + STRIDE: -1}}, f"function at {BASE + STRIDE:#x}: lsda"),
    ],
)
def test_bad_options_register_nothing(table, options, message):
    table.add(BASE, BLOCKS)
    table.add(BASE + STRIDE, BLOCKS)
    with pytest.raises(ju.UnwindError, match=message):
        host.register(table, **options)
    assert known(BASE) is None
    host.register(table)
    assert known(BASE) == BASE


def test_only_a_table_is_taken():
    with pytest.raises(ju.UnwindError, match="needs a FunctionTable, not list"):
        host.register(list(BLOCKS))


def test_a_registration_lasts_until_it_is_closed(table):
    table.add(BASE, BLOCKS)
    with host.register(table) as registration:
        assert (known(BASE + len(CODE) - 4), known(BASE + len(CODE))) == (BASE, None)
    assert known(BASE) is None
    registration.close()
    with pytest.raises(ju.UnwindError, match="its registration is closed"):
        registration.update()


def test_dropping_it_frees_nothing(table):
    table.add(BASE, BLOCKS)
    host.register(table)
    gc.collect()
    assert known(BASE) == BASE


def test_an_address_is_registered_once(table):
    with host.register(table):
        with pytest.raises(ju.UnwindError, match=f"overlaps the arena at {BASE:#x}"):
            host.register(ju.FunctionTable("arm64", BASE + SIZE - 4, 8))
        host.register(ju.FunctionTable("arm64", BASE + SIZE, 8))


def test_updates_follow_any_history(table):
    choose, live = random.Random(1), {}
    longer = compile_function(BLR_X2 * 5, frame_pointer=True)[1]
    slots = range(BASE, BASE + 30 * STRIDE, STRIDE)
    registration = host.register(table)
    for _ in range(30):
        for address in choose.choices(slots, k=8):
            if live.pop(address, None):
                table.remove(address)
            else:
                live[address] = choose.choice([BLOCKS, longer])
                table.add(address, live[address])
        registration.update()
        for pc in range(BASE, slots.stop, 4):
            entry = table.lookup(pc)
            assert known(pc) == (entry and entry.address)


def test_an_update_sees_a_batch(table):
    registration, addresses = host.register(table), [BASE + STRIDE, BASE]
    shape = ju.build_frame("arm64", frame_pointer=True).shape
    table.add_batch(
        [shape],
        addresses=addresses,
        lengths=[20, 20],
        shape_indexes=[0, 0],
        epilog_offsets=[12, 12],
    )
    registration.update()
    assert [known(address + 8) for address in addresses] == addresses


def test_an_update_visits_only_what_changed(table, monkeypatch):
    for address in range(BASE, BASE + 500 * STRIDE, STRIDE):
        table.add(address, BLOCKS)
    registration, visited = host.register(table), []
    entries_at = _posix.FrameTable._entries_at
    monkeypatch.setattr(
        _posix.FrameTable,
        "_entries_at",
        lambda self, at: visited.append(at) or entries_at(self, at),
    )
    table.remove(BASE + STRIDE)
    table.add(BASE + 600 * STRIDE, BLOCKS)
    registration.update()
    registration.update()
    assert visited == [BASE + STRIDE, BASE + 600 * STRIDE]


def test_a_failed_update_changes_nothing_and_can_be_repeated(table):
    table.add(BASE, BLOCKS)
    lsda = {BASE + STRIDE: "here"}
    registration = host.register(table, personality=4, lsda=lsda)
    table.remove(BASE)
    table.add(BASE + STRIDE, BLOCKS)
    with pytest.raises(ju.UnwindError, match="lsda must be an integer"):
        registration.update()
    assert (known(BASE), known(BASE + STRIDE)) == (BASE, None)
    lsda[BASE + STRIDE] = 8
    registration.update()
    assert (known(BASE), known(BASE + STRIDE)) == (None, BASE + STRIDE)


@pytest.fixture
def perf_map(monkeypatch, tmp_path):
    monkeypatch.setattr(_perf, "_PATH", str(tmp_path / "perf-{pid}.map"))
    return tmp_path / f"perf-{os.getpid()}.map"


def test_the_perf_map_has_a_line_for_each_function(table, perf_map):
    table.add(BASE, BLOCKS, owner="fib")
    with host.register(table, perf_map=True) as registration:
        table.add(BASE + 0x40, BLOCKS, owner="fib", offset=28)
        table.add(BASE + 0x80, BLOCKS, owner="two\nlines \0é")
        table.add(BASE + 0xC0, BLOCKS)
        registration.update()
    assert perf_map.read_text(encoding="utf-8").splitlines() == [
        f"7e5700000000 {len(CODE):x} fib",
        f"7e5700000040 {len(CODE):x} fib.part.28",
        f"7e5700000080 {len(CODE):x} two\\nlines \\x00é",
        f"7e57000000c0 {len(CODE):x} jit_7e57000000c0",
    ]
    assert perf_map.stat().st_mode & 0o777 == 0o600


def test_rules_are_registered_under_their_name(table, perf_map):
    rules = ju.Rules("arm64", 12, {0: ju.Rule(("sp", 0), {"x30": "x9"})})
    table.add(BASE, rules, owner=object(), name="f\n")
    table.add(BASE + 0x40, BLOCKS, owner=object(), offset=12, name="f.cold")
    with host.register(table, perf_map=True) as registration:
        assert [known(BASE + at) for at in (0, 11, 12)] == [BASE, BASE, None]
        table.remove(BASE)
        registration.update()
        assert known(BASE) is None
    lines = ["7e5700000000 c f\\n", f"7e5700000040 {len(CODE):x} f.cold"]
    assert perf_map.read_text().splitlines() == lines


def test_the_perf_map_follows_no_link(table, perf_map, tmp_path):
    perf_map.symlink_to(tmp_path / "other")
    table.add(BASE, BLOCKS)
    with pytest.raises(ju.UnwindError, match="cannot write the perf map"):
        host.register(table, perf_map=True)
    assert known(BASE) is None
    assert not (tmp_path / "other").exists()


@pytest.mark.judge
@pytest.mark.usefixtures("table")
def test_an_unknown_unwinder_is_refused(tmp_path):
    (tmp_path / "odd.c").write_text("void _Unwind_RaiseException(void) {}")
    library = build_library(tmp_path / "odd.c", tmp_path / "odd.so")
    program = "from jitunwind.host._unwinders import find_unwinders; find_unwinders()"
    environment = os.environ | {"LD_PRELOAD": str(library)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert f"UnwindError: exceptions in this process are thrown by {library}" in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a host that is not ARM64")
def test_the_example_says_where_it_cannot_run():
    command = [sys.executable, "-m", "examples.native"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("This example cannot run here: this process runs x86_64 code")


def test_a_closed_registration_cannot_be_entered(table):
    registration = host.register(table)
    registration.close()
    with pytest.raises(ju.UnwindError, match="is closed"), registration:
        pass


def test_the_manuals_example(table):
    """It cannot run where the others do, since that process is not ARM64."""
    page = (ROOT / "docs" / "registering.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    names = {"table": table, "address": BASE, "rules": ju.analyze("arm64", CODE), "known": known}
    exec(f"{example}    found = known(address + 4)", names)
    assert (names["found"], known(BASE + 4)) == (BASE, None)
