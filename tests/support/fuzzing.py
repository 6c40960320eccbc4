"""What the fuzzers feed, shared by the atheris harness and by the seeded test.

A target takes any bytes, and returns whether they were accepted. It may raise nothing.
"""

import json
from itertools import pairwise

import jitunwind as ju
from jitunwind import dwarf
from jitunwind._binaries import dotnet
from jitunwind._binaries.detect import read_binary, read_file
from jitunwind._cli import dump, gc_info, verdicts, verify
from jitunwind.gcinfo import GcDump, GcInfo
from tests.support import elf, files, fuzzing_debug, gc_blobs


def decoder(data):
    """The first byte picks the architecture and the form. The rest is the block and its code."""
    choice, rest = int.from_bytes(data[:1], "little"), data[1:]
    form = {"packed": int.from_bytes(rest[:4], "little")} if choice & 2 else {"xdata": rest}
    block = ju.Block("arm" if choice & 1 else "arm64", 0, len(rest), **form)
    try:
        block.decode()
    except ju.UnwindError:
        return False
    assert ju.dump(rest, [block]).startswith("block ")
    return True


def reader(data):
    """Reads a file, and dumps it in both forms."""
    try:
        file = read_file(data)
    except ju.UnwindError:
        return False
    for binary in file.binaries:
        blocks = binary.blocks
        assert all(first.start <= second.start for first, second in pairwise(blocks))
        for entry in binary.entries:
            assert (
                entry.problem or entry.fde or (entry.record and blocks[entry.index] is entry.block)
            )
            assert dump.as_text(binary, entry)
            json.dumps(dump.as_json(binary, entry))
    return not file.failures


def verifier(data):
    try:
        binary = read_binary(data)
    except ju.UnwindError:
        return False
    reports = verdicts.reports_on(binary, binary.entries)
    assert len(reports) == len(binary.entries)
    assert all(report or report.findings for report in reports)
    faulty = [entry for entry, report in zip(binary.entries, reports, strict=True) if not report]
    for entry in [*faulty, *verdicts.missing_in(binary, calls_only=False)]:
        assert entry.start is None or verify._fix(binary, entry.start, entry.end)
    return True


def eh_frame(data):
    """What is read must verify without an error, and if it can be written, be read back."""
    try:
        fdes = dwarf.read_eh_frame("arm64", data, address=0x8000)
    except ju.UnwindError:
        return False
    for fde in fdes:
        assert ju.verify(files.FUNCTION, fde.rules).verdict
        try:
            written = dwarf.eh_frame(fde.rules, address=0x1000)
        except ju.UnwindError:
            continue
        assert dwarf.read_eh_frame("arm64", written) == [dwarf.Fde(0x1000, fde.rules)]
    return True


def gc_blob(data):
    """The first byte picks the version. What decodes must dump, and survive encoding."""
    version, rest = 2 + int.from_bytes(data[:1], "little") % 3, data[1:]
    try:
        gc = GcInfo.decode(rest, version=version)
    except ju.UnwindError:
        return False
    printer = GcDump(version=version, output=len)
    assert printer.header(rest) + printer.table(rest) <= len(rest)
    again = GcInfo.decode(gc.encode(version=version), version=version)
    for name in ("code_length", "header", "safepoints", "interruptible"):
        assert getattr(again, name) == getattr(gc, name)
    inside = [at for span in gc.interruptible[:8] for at in range(*span, 4)[:150]]
    assert all(again.live_at(at) == gc.live_at(at) for at in [*gc.safepoints, *inside])
    return True


def gc_image(data):
    try:
        binary = read_binary(data)
        runtime = dotnet.runtime_of(binary)
    except ju.UnwindError:
        return False
    tables = dotnet.GcTables(binary, runtime, runtime.gc_version or 4)
    for found in map(tables.find, binary.entries):
        assert list(gc_info.as_text(found))
        json.dumps(gc_info.as_json(found))
    return True


def _eh_frames():
    plain = ju.analyze("arm64", files.FUNCTION)
    unusual = ju.Rule((("sp", 8), 16), {"x19": ("x29", -8), "x26": "x24", "d8": None}, "B")
    odd = ju.Rules("arm64", plain.length, {**dict(plain), 8: unusual})
    return [
        bytes(dwarf.eh_frame(plain, address=0x1000)),
        bytes(dwarf.eh_frame(odd, address=0x1000, personality=0x2000, lsda=0x3000)),
    ]


def _gc_blobs():
    # Real blobs have more bytes behind them, which a changed count may run into.
    return [bytes([it.version - 2]) + it.data + bytes(16) for it in gc_blobs.BLOBS.values()]


def _gc_images():
    one, two = gc_blobs.small_blob(), gc_blobs.small_blob(2)
    return [
        gc_blobs.native_aot([b"", b"\4\0\0\0\0" + two, b"\1", b"\0" + one]),
        gc_blobs.ready_to_run([two, b"", one]),
    ]


def _blocks():
    return [
        b"\0" + files.FUNCTION_XDATA_WITH_HANDLER + files.FUNCTION,
        b"\0"
        + bytes.fromhex("40000000 02000400 08000000 10004001 e6c802e5 e4e71401 e0000100 fce201e4"),
        b"\1" + files.THUMB_XDATA + files.THUMB_FUNCTION,
        b"\1" + bytes.fromhex("40000021 08001000 1000e003 f58901fd cba800fe"),
        b"\2" + files.FUNCTION_PACKED.to_bytes(4, "little") + files.FUNCTION,
        b"\3" + bytes.fromhex("39003100") + files.THUMB_FUNCTION,
    ]


def _images():
    return [files.three_functions(), files.thumb_image(), files.arm64ec_image()]


def _objects():
    return [files.two_functions(), files.two_functions(big=True), files.thumb_object()]


# Each name's target, and the inputs that it starts from.
TARGETS = {
    "decoder": (decoder, _blocks),
    "image": (reader, _images),
    "object": (reader, _objects),
    "elf": (reader, elf.samples),
    "elf-verifier": (verifier, elf.samples),
    "archive": (reader, elf.archives),
    "eh_frame": (eh_frame, _eh_frames),
    "gcinfo": (gc_blob, _gc_blobs),
    "dotnet": (gc_image, _gc_images),
    "verifier": (verifier, lambda: _images() + _objects()),
    "dxil": (fuzzing_debug.shader, fuzzing_debug.shaders),
    "roslyn": (fuzzing_debug.custom_debug_info, fuzzing_debug.blobs),
    "dxil-pdb": (fuzzing_debug.shader, fuzzing_debug.shader_pdbs),
    "roslyn-pdb": (fuzzing_debug.methods, fuzzing_debug.dotnet_pdbs),
}
