"""What debuggers are told. What needs one to run is in tests/native/."""

import ctypes
import subprocess
from pathlib import Path

import pytest

import jitunwind as ju
from jitunwind import host
from jitunwind.host import _gdb
from tests.host.arena import BASE, BLOCKS, CODE, STRIDE, build_library
from tests.support import judges

ROOT = Path(__file__).resolve().parents[2]


def gdb_files(descriptor):
    """The files of gdb's list, whose links are checked both ways."""
    files, previous, address = [], None, descriptor.first
    while address:
        node = _gdb._CodeEntry.from_address(address)
        assert node.previous == previous
        files.append(ctypes.string_at(node.file, node.size))
        previous, address = address, node.next
    return files


@pytest.mark.judge
def test_the_list_of_another_jit_is_shared(table, tmp_path, monkeypatch):
    library = ctypes.CDLL(build_library(ROOT / "tests/native/other_jit.c", tmp_path / "jit.so"))
    monkeypatch.setattr(_gdb, "process", lambda: library)
    descriptor = _gdb._Descriptor.in_dll(library, "__jit_debug_descriptor")
    _gdb.Interface(library).add(b"theirs")
    for number in range(3):
        table.add(BASE + number * STRIDE, BLOCKS, owner=f"f{number}")
    with host.register(table, gdb=True) as registration:
        table.remove(BASE + STRIDE)
        registration.update()
        newest, _, theirs = gdb_files(descriptor)
    assert gdb_files(descriptor) == [theirs] == [b"theirs"]

    (tmp_path / "f2").write_bytes(newest)
    command = [judges.tool("llvm-nm-22"), "--print-size", tmp_path / "f2"]
    listed = subprocess.run(command, capture_output=True, text=True)
    assert (listed.stdout, listed.stderr) == (f"{BASE + 0x80:016x} {len(CODE):016x} T f2\n", "")

    descriptor.version = 2
    with pytest.raises(ju.UnwindError, match="version 2 of __jit_debug_descriptor"):
        host.register(table, gdb=True)
