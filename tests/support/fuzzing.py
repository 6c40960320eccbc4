"""What the fuzzers feed, shared by the atheris harness and by the seeded test.

A target takes any bytes, and returns whether they were accepted. It may raise nothing.
"""

import json
from itertools import pairwise

import jitunwind as ju
from jitunwind._cli import dump, verify
from jitunwind._files.binary import read_binary
from tests.support import files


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
        binary = read_binary(data)
    except ju.UnwindError:
        return False
    blocks = binary.program.blocks
    assert all(first.start <= second.start for first, second in pairwise(blocks))
    for entry in binary.entries:
        assert entry.problem or (entry.record and blocks[entry.index] is entry.block)
        assert list(dump.as_text(binary.program, entry))
        json.dumps(dump.as_json(binary.program, entry))
    return True


def verifier(data):
    try:
        binary = read_binary(data)
    except ju.UnwindError:
        return False
    groups = verify.judge(binary, binary.entries)
    assert sum(map(len, groups.values())) == len(binary.entries)
    assert all(findings for _, findings in groups["wrong"] + groups["unknown"])
    return True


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
    "verifier": (verifier, lambda: _images() + _objects()),
}
