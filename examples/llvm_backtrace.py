"""Compiles a function with llvmlite, analyses its bytes, and takes a native backtrace through it.

It needs ARM64 Linux. Only the function's bytes are copied from LLVM's object file, as in a JIT with
its own code cache, so the process has no unwind info for them until they are registered.
"""

import ctypes
import mmap
import sys

import jitunwind as ju
from examples.native import ARENA_SIZE, Runtime
from jitunwind import host

try:
    from llvmlite import binding as llvm
except ImportError:
    sys.exit("This example needs llvmlite: pip install llvmlite")

# It realigns its frame, and calls `next`. That is itself first, and then `_Unwind_Backtrace`.
SOURCE = """
define void @hop(ptr %visit, ptr %data, ptr %next, ptr %last) nounwind {
  %buffer = alloca [200 x i8], align 64
  call void %next(ptr %visit, ptr %buffer, ptr %last)
  ret void
}
"""


def compile_function(source):
    """The machine code of a module's only function, which must need no relocations."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    compiled = llvm.ObjectFileRef.from_data(machine.emit_object(llvm.parse_assembly(source)))
    return b"".join(section.data() for section in compiled.sections() if section.is_text())


def main():
    code = compile_function(SOURCE)
    rules = ju.analyze("arm64", code)
    print(rules)

    arena = mmap.mmap(-1, ARENA_SIZE, flags=mmap.MAP_PRIVATE)
    arena.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(arena))
    table = ju.FunctionTable("arm64", address, ARENA_SIZE)
    table.add(address, rules, name="hop")
    try:
        registration = host.register(table)
    except ju.UnwindError as error:
        sys.exit(f"This example cannot run the code here: {error}")

    with registration:
        runtime = Runtime()
        runtime.make_executable(address, ARENA_SIZE)
        for number, pc in enumerate(runtime.backtrace_through(address, address)):
            entry = table.lookup(pc)
            name = f"{entry.name}+{pc - entry.address:#x} (JIT)" if entry else runtime.name(pc)
            print(f"#{number:<2} {name}")


if __name__ == "__main__":
    main()
