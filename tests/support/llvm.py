"""Runs llvm-mc and clang, and reads the code out of their COFF objects."""

import re
import struct
import subprocess
from typing import NamedTuple

from tests.support.judges import tool

TRIPLES = {"arm64": "aarch64-windows-msvc", "arm": "thumbv7-windows-msvc"}
_FEATURES = {"arm64": "+sve,+pauth,+bti,+crc", "arm": "+neon,+vfp4,+hwdiv"}


class Text(NamedTuple):
    code: bytes
    relocations: list[int]  # their offsets


def run(name, *arguments, source, check=True):
    result = subprocess.run([tool(name), *arguments], input=source, capture_output=True)
    if check and result.returncode:
        raise RuntimeError(result.stderr.decode(errors="replace"))
    return result.stdout


def object_file(arch, source):
    options = [f"-triple={TRIPLES[arch]}", f"-mattr={_FEATURES[arch]}", "-filetype=obj"]
    return run("llvm-mc-22", *options, "-o", "-", source=source.encode())


def text(arch, source):
    """The .text section that llvm-mc makes of this source. It is the object's first."""
    coff = object_file(arch, source)
    size, start, relocations, _, count = struct.unpack_from("<IIIIH", coff, 36)
    offsets = [struct.unpack_from("<I", coff, relocations + 10 * n)[0] for n in range(count)]
    return Text(coff[start : start + size], sorted(offsets))


def code(arch, source):
    """The bytes of .text, without llvm-mc's unwind info: it aborts on some right input."""
    return text(arch, re.sub(r"(?m)^\s*\.seh_(?!handlerdata).*", "", source)).code


def compile_c(arch, source, *options):
    arguments = [f"--target={TRIPLES[arch]}", "-x", "c", *options, "-S", "-", "-o", "-"]
    return run("clang-22", *arguments, source=source.encode()).decode()
