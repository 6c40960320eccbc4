"""`dump` and `verify` on a real ReadyToRun image."""

import json
import struct

import pefile
import pytest

from tests.support import binaries, readobj, ready_to_run
from tests.support.cli import jitunwind

pytestmark = pytest.mark.judge

ENTRIES = 831


def run(command, path, *options, status=0):
    result = jitunwind(command, path, "--json", *options)
    assert (result.status, result.errors) == (status, "")
    return json.loads(result.output)


def test_dump_agrees_with_readobj(tmp_path):
    # llvm-readobj needs Windows' machine number, and the table in a section named .pdata.
    pe = pefile.PE(ready_to_run.path(), fast_load=True)
    pe.FILE_HEADER.Machine = pefile.MACHINE_TYPE["IMAGE_FILE_MACHINE_ARM64"]
    table, alias = pe.OPTIONAL_HEADER.DATA_DIRECTORY[3], pe.sections[-1]
    alias.PointerToRawData = pe.get_offset_from_rva(table.VirtualAddress)
    alias.Name, alias.VirtualAddress = b".pdata", table.VirtualAddress
    alias.SizeOfRawData = alias.Misc_VirtualSize = table.Size
    pe.OPTIONAL_HEADER.DATA_DIRECTORY[5].VirtualAddress = 0  # relocations, which that section held
    pe.write(tmp_path / "windows.dll")
    expected = readobj.entries(tmp_path / "windows.dll", "arm64", pe.OPTIONAL_HEADER.ImageBase)
    found = run("dump", ready_to_run.path())
    assert (found["machine"], len(expected)) == ("ARM64 (ReadyToRun for Linux)", ENTRIES)
    assert [readobj.from_dump(entry, "arm64") for entry in found["entries"]] == expected


def test_funclets_are_those_that_the_exception_clauses_name():
    found = run("dump", ready_to_run.path(), "--gc")
    assert (found["runtime"], found["gc_version"]) == ("ReadyToRun 16.0", 4)
    assert {entry["start"]: entry["gc"]["kind"] for entry in found["entries"]} == {
        function.rva: "funclet" if function.rva in ready_to_run.funclets() else "method"
        for function in binaries.functions("readytorun")
    }


def test_every_entry_is_proved_and_none_is_missing():
    report = run("verify", ready_to_run.path())
    assert (report["wrong"], report["unknown"], report["missing"]) == ([], [], [])
    assert report["proved"] == ENTRIES


def test_an_entry_that_is_taken_out_is_missing(tmp_path):
    funclet = 0x1E0FC  # a finally, which its method calls with `bl` at 0x1df20
    pe = pefile.PE(ready_to_run.path(), fast_load=True)
    table = pe.OPTIONAL_HEADER.DATA_DIRECTORY[3]
    rows = struct.iter_unpack("<I4s", pe.get_data(table.VirtualAddress, table.Size))
    kept = b"".join(struct.pack("<I4s", *row) for row in rows if row[0] != funclet)
    pe.set_bytes_at_rva(table.VirtualAddress, kept)
    table.Size = len(kept)
    pe.write(tmp_path / "cut.dll")
    report = run("verify", tmp_path / "cut.dll", f"--address={funclet}", status=1)
    assert [entry["start"] for entry in report["missing"]] == [funclet]
