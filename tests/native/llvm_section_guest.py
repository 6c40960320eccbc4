"""Reads the `.eh_frame` that llvmlite wrote, verifies and registers it, and takes a backtrace."""

import ctypes
import mmap

from llvmlite import binding as llvm

import jitunwind as ju
from examples.llvm_backtrace import SOURCE
from examples.native import ARENA_SIZE, Runtime
from jitunwind import dwarf, host

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
module = llvm.parse_assembly(SOURCE.replace("nounwind", "uwtable"))
compiled = llvm.ObjectFileRef.from_data(machine.emit_object(module))
sections = {each.name(): each.data() for each in compiled.sections()}
(fde,) = dwarf.read_eh_frame("arm64", sections[b".eh_frame"])
print(ju.verify(sections[b".text"], fde.rules))

arena = mmap.mmap(-1, ARENA_SIZE, flags=mmap.MAP_PRIVATE)
arena.write(sections[b".text"])
address = ctypes.addressof(ctypes.c_char.from_buffer(arena))
table = ju.FunctionTable("arm64", address, ARENA_SIZE)
table.add(address, fde.rules, name="hop")
with host.register(table):
    runtime = Runtime()
    runtime.make_executable(address, ARENA_SIZE)
    for pc in runtime.backtrace_through(address, address):
        print(entry.name if (entry := table.lookup(pc)) else runtime.name(pc))
