"""The fuzz targets of the debug info readers, with their seeds."""

import json
from pathlib import Path

import jitunwind as ju
from jitunwind._cli import dump_dxil, dump_roslyn
from jitunwind.debug import dxil, roslyn
from tests.support import bitcode, pdb

SAMPLES = Path(__file__).resolve().parents[1] / "samples"


def shader(data):
    """Reads a container or bitcode, prints and hashes the result, and dumps it in both forms."""
    try:
        info = dxil.read(data)
    except ju.UnwindError:
        return False
    assert repr(info).startswith("DebugInfo(")
    assert all(node.scope is None or node.scope in node.operands for node in info.nodes)
    assert all(len(set(each)) <= len(each) for each in info.locations.values())
    assert list(dump_dxil.as_text(info))
    assert len(json.loads("".join(dump_dxil.as_json(info)))["nodes"]) >= len(info.nodes)
    return True


def custom_debug_info(data):
    """Whatever decodes and can be encoded reads back the same, once it is padded."""
    try:
        info = roslyn.CustomDebugInfo.decode(data)
        text, (document,) = (dump_roslyn.of_blob(data, as_json=it) for it in (False, True))
        written = info.encode()
    except ju.UnwindError:
        return False
    assert len(text) > len(json.loads(document)["records"]) == len(info.records)
    assert roslyn.CustomDebugInfo.decode(written).encode() == written
    return True


def methods(data):
    try:
        found = roslyn.read_pdb(data)
    except ju.UnwindError:
        return False
    (document,), bad = dump_roslyn.of_methods(found, as_json=True)
    assert sum(len(it["methods"]) for it in json.loads(document)["modules"]) == len(found)
    assert dump_roslyn.of_methods(found, as_json=False)[1] == bad
    return not bad


def dotnet_pdbs():
    return [pdb.of_blob(*blobs())]


def shader_pdbs():
    """The shader is small, so that most changes fall on what holds it."""
    return [
        pdb.container([b"", bytes(600), None, b"", b"", bitcode.container(bitcode.every_kind())])
    ]


def shaders():
    constructed = bitcode.every_kind()
    return [(SAMPLES / "shader.dxil").read_bytes(), constructed, bitcode.container(constructed)]


def blobs():
    return [(SAMPLES / "custom-debug-info.bin").read_bytes()]
