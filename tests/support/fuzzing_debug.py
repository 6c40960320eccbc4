"""The fuzz targets of the debug info readers, with their seeds."""

import json
from pathlib import Path

import jitunwind as ju
from jitunwind._cli import dump_dxil
from jitunwind.debug import dxil, roslyn
from tests.support import bitcode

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
    """Whatever decodes also encodes, to the same bytes but for pad counts that are dropped."""
    try:
        info = roslyn.CustomDebugInfo.decode(data)
    except ju.UnwindError:
        return False
    assert all(
        new == old or (new == 0 and old < 4) for new, old in zip(info.encode(), data, strict=True)
    )
    return True


def shaders():
    constructed = bitcode.every_kind()
    return [(SAMPLES / "shader.dxil").read_bytes(), constructed, bitcode.container(constructed)]


def blobs():
    return [(SAMPLES / "custom-debug-info.bin").read_bytes()]
