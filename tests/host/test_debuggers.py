"""What debuggers are told. What needs one to run is in tests/native/."""

import ctypes
import json
import random
import subprocess
from pathlib import Path

import pytest

import jitunwind as ju
from jitunwind import host
from jitunwind.debug import Location, SourceMap
from jitunwind.host import _gdb
from tests.host.arena import BASE, BLOCKS, CODE, STRIDE, build_library, known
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


@pytest.fixture
def library(tmp_path, monkeypatch, table):
    """Another JIT, in the global scope."""
    library = ctypes.CDLL(build_library(ROOT / "tests/native/other_jit.c", tmp_path / "jit.so"))
    monkeypatch.setattr(_gdb, "process", lambda: library)
    return library


@pytest.mark.judge
def test_the_list_of_another_jit_is_shared(table, library, tmp_path):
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


@pytest.fixture
def symbolize(table, library, tmp_path):
    """What LLVM reads in the file of a function: the name, file, line and column of each word."""

    def symbolize(length=4, **options):
        table.add(BASE, ju.Rules("arm64", length, {0: ju.Rule(("sp", 0), {})}), **options)
        with host.register(table, gdb=True):
            (file,) = gdb_files(_gdb._Descriptor.in_dll(library, "__jit_debug_descriptor"))
        table.remove(BASE)
        (path := tmp_path / "function").write_bytes(file)
        subprocess.run([judges.tool("llvm-dwarfdump-22"), "--verify", path], check=True)
        command = [judges.tool("llvm-symbolizer-22"), "--output-style=JSON", f"--obj={path}"]
        addresses = map(hex, range(BASE, BASE + length, 4))
        done = subprocess.run([*command, *addresses], capture_output=True, check=True)
        assert done.stderr == b""
        symbols = [each["Symbol"][0] for each in json.loads(done.stdout)]
        return [(at["FunctionName"], at["FileName"], at["Line"], at["Column"]) for at in symbols]

    return symbolize


@pytest.mark.judge
@pytest.mark.parametrize("seed", range(6))
def test_llvm_reads_the_lines_of_any_part(symbolize, seed):
    choose = random.Random(seed)
    files = ["a.toy", "/src/b c.toy", 'é "%s"\n.toy', *(f"{n}.toy" for n in range(300))]
    rows, expected = [], []
    for _ in range(600):
        place = choose.choice(files), choose.choice([1, 7, 200, 2**31 - 1]), choose.randrange(300)
        has_source = choose.random() < 0.8
        nowhere = choose.choice([None, Location(None, 3), Location("a.toy", 0)])
        rows.append((4 * len(expected), Location(*place) if has_source else nowhere))
        expected += [("f", *place) if has_source else ("f", "", 0, 0)] * choose.randint(1, 4)
    start = choose.randrange(100) if seed else 0
    read = symbolize(4000, owner=SourceMap(rows), offset=4 * start, name="f")
    assert read == expected[start : start + 1000]


def source(*fields, **more):
    return SourceMap([(0, Location(*fields, **more))])


@pytest.mark.judge
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"owner": source("a", 1, scope="g", inlined_at=Location("a", 2, scope="f"))}, "f"),
        ({"owner": source("a", 1, scope="f"), "offset": 8}, "f.part.8"),
        ({"owner": source("a", 1, scope="f"), "name": "é\0%s\n"}, "é\\x00%s\\n"),
        ({"owner": source("a", 1, scope=object())}, f"jit_{BASE:x}"),
        ({"owner": SourceMap([])}, f"jit_{BASE:x}"),
        ({"owner": object()}, f"jit_{BASE:x}"),
        ({"owner": source}, f"jit_{BASE:x}"),
        ({"owner": "<stub at 0x10>"}, "<stub at 0x10>"),
        ({"owner": 17}, "17"),
    ],
)
def test_names(symbolize, options, name):
    assert symbolize(**options)[0][0] == name


@pytest.mark.judge
@pytest.mark.parametrize(
    ("file", "shown"), [(Path("a/b.toy"), "a/b.toy"), ("a\0b", "a\\x00b"), ("\udc80", "\\udc80")]
)
def test_file_names(symbolize, file, shown):
    assert symbolize(owner=source(file, 2), name="f") == [("f", shown, 2, 0)]


@pytest.mark.judge
@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((3, 1), "file must be a name or None, not 3"),
        (("a", "1"), "line must be an integer"),
        (("a", -1), "line must be from 0 to 2147483647, not -1"),
        (("a", 1, 2**31), "column must be from 0"),
    ],
)
def test_a_bad_location_registers_nothing(table, fields, message):
    table.add(BASE, BLOCKS, owner=source(*fields))
    with pytest.raises(ju.UnwindError, match=f"function at {BASE:#x}: a location's {message}"):
        host.register(table, gdb=True)
    assert known(BASE) is None
