"""ARM64 ELF files and archives, made by LLVM's tools."""

import tempfile
from pathlib import Path

from tests.support import llvm

# A frame that its CFI describes at every instruction.
FRAME = """
    .globl {name}
    .type {name}, %function
{name}:
    .cfi_startproc
    stp x29, x30, [sp, #-32]!
    .cfi_def_cfa_offset 32
    .cfi_offset x29, -32
    .cfi_offset x30, -24
    str x19, [sp, #16]
    .cfi_offset x19, -16
    mov x19, x0
    bl elsewhere
    ldr x19, [sp, #16]
    .cfi_restore x19
    ldp x29, x30, [sp], #32
    .cfi_def_cfa_offset 0
    .cfi_restore x29
    .cfi_restore x30
    ret
    .cfi_endproc
    .size {name}, . - {name}
"""


def frames(*names):
    return "".join(FRAME.format(name=name) for name in names)


def assembled(source, *options, triple="aarch64-linux-gnu"):
    arguments = [f"-triple={triple}", "-filetype=obj", *options, "-o", "-"]
    return llvm.run("llvm-mc-22", *arguments, source=source.encode())


def compiled(source, *options):
    arguments = ["--target=aarch64-linux-gnu", "-x", "c", *options, "-c", "-", "-o", "-"]
    return llvm.run("clang-22", *arguments, source=source.encode())


def _from_files(tool, arguments, files):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        paths = [Path(folder, name) for name in ("output", *files)]
        llvm.run(tool, *arguments, *paths, source=b"")
        return paths[0].read_bytes()


def linked(data, *options):
    arguments = ["--unresolved-symbols=ignore-all", *options, "-o"]
    return _from_files("ld.lld-22", arguments, {"input.o": data})


def archive(members, form="gnu"):
    return _from_files("llvm-ar-22", [f"--format={form}", "rc"], members)


def samples():
    """Small files for the fuzzers."""
    source = frames("first", "second")
    debug = assembled(f".cfi_sections .debug_frame\n{source}", "--compress-debug-sections=zlib")
    return [assembled(source), debug, linked(assembled(source), "-shared", "--nmagic")]


def archives():
    members = {"a.o": assembled(frames("f")), "a_name_of_some_length.o": assembled(frames("g"))}
    return [archive(members, form) for form in ("gnu", "bsd")]
