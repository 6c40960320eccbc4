"""gdb's JIT interface: a list of ELF files in memory, and a function that gdb has a breakpoint in.

gdb finds both by name among the symbols of the files that the process has loaded. Python code has
no such file, so where the process lacks them, a library of one instruction is written and loaded.

https://sourceware.org/gdb/current/onlinedocs/gdb.html/JIT-Interface.html
"""

import ctypes
import os
import struct
from collections.abc import Sequence
from functools import cache

from jitunwind._errors import UnwindError
from jitunwind.host import _elf as elf
from jitunwind.host._debug_info import debug_sections
from jitunwind.host._function import Function
from jitunwind.host._memory import Buffer, address_of, function, process

_DESCRIPTOR, _BREAKPOINT = "__jit_debug_descriptor", "__jit_debug_register_code"
_VERSION = 1
_NO_ACTION, _REGISTER, _UNREGISTER = range(3)
_RET = bytes.fromhex("c0035fd6")


class _Descriptor(ctypes.Structure):
    """gdb's `jit_descriptor`: the head of the list, and what has just changed."""

    _fields_ = (
        ("version", ctypes.c_uint32),
        ("action", ctypes.c_uint32),
        ("relevant", ctypes.c_void_p),
        ("first", ctypes.c_void_p),
    )


class _CodeEntry(ctypes.Structure):
    """gdb's `jit_code_entry`: one ELF file of the list."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("previous", ctypes.c_void_p),
        ("file", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
    )


class Interface:
    """The list of one library, which may hold the files of other JITs too."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._descriptor = _Descriptor.in_dll(library, _DESCRIPTOR)
        self._breakpoint = function(library, _BREAKPOINT, None)
        if (version := self._descriptor.version) != _VERSION:
            raise UnwindError(f"this process has version {version} of {_DESCRIPTOR}, and not 1")
        self._nodes: dict[int, Buffer] = {}  # by the address of their function

    def replace(self, removed: Sequence[Function], added: Sequence[Function]) -> None:
        for each in removed:
            self.remove(self._nodes.pop(each.address))
        for each in added:
            self._nodes[each.address] = self.add(symbol_file(each))

    def add(self, file: bytes) -> Buffer:
        """Returns the node, with the file behind it."""
        first = self._descriptor.first
        buffer = Buffer(bytes(_CodeEntry(next=first, size=len(file))) + file)
        _CodeEntry.from_address(buffer.address).file = buffer.address + ctypes.sizeof(_CodeEntry)
        if first:
            _CodeEntry.from_address(first).previous = buffer.address
        self._descriptor.first = buffer.address
        self._announce(_REGISTER, buffer)
        return buffer

    def remove(self, buffer: Buffer) -> None:
        node = _CodeEntry.from_address(buffer.address)
        if node.previous:
            _CodeEntry.from_address(node.previous).next = node.next
        else:
            self._descriptor.first = node.next
        if node.next:
            _CodeEntry.from_address(node.next).previous = node.previous
        self._announce(_UNREGISTER, buffer)
        buffer.free()

    def _announce(self, action: int, buffer: Buffer) -> None:
        self._descriptor.action, self._descriptor.relevant = action, buffer.address
        self._breakpoint()
        self._descriptor.action, self._descriptor.relevant = _NO_ACTION, None


def find_interface() -> Interface:
    """The process's own if it has one, since old debuggers watch only one."""
    has_one = all(address_of(process(), name) for name in (_DESCRIPTOR, _BREAKPOINT))
    return Interface(process() if has_one else _load_library())


def symbol_file(described: Function) -> bytes:
    """An ELF file with a function's name, unwind info and lines. It has no copy of the code."""
    name, address, size = described.name, described.address, described.size
    symbols, names = elf.symbol_table([elf.Symbol(name, elf.STT_FUNC, 1, address, size)])
    executable = elf.SHF_ALLOC | elf.SHF_EXECINSTR
    sections = [
        elf.ElfSection(".text", elf.SHT_NOBITS, flags=executable, address=address, size=size),
        elf.ElfSection(".eh_frame", elf.SHT_PROGBITS, described.eh_frame),
        elf.ElfSection(".strtab", elf.SHT_STRTAB, names),
        elf.ElfSection(".symtab", elf.SHT_SYMTAB, symbols, link=3),
    ]
    for section, data in debug_sections(described).items():
        sections.append(elf.ElfSection(section, elf.SHT_PROGBITS, data))
    return elf.elf_file(elf.ET_EXEC, sections)


def library_file() -> bytes:
    """A shared library that defines an empty list and the function for gdb's breakpoint."""
    text, strings, symtab, hashes, text_end = 0x200, 0x240, 0x280, 0x300, 0x340
    data = elf.LARGEST_PAGE + text_end  # on a page of its own, which is writable
    descriptor = bytes(_Descriptor(version=_VERSION))
    dynamic = data + len(descriptor)

    symbols, names = elf.symbol_table(
        [
            elf.Symbol(_BREAKPOINT, elf.STT_FUNC, 1, text, len(_RET)),
            elf.Symbol(_DESCRIPTOR, elf.STT_OBJECT, 5, data, len(descriptor)),
        ]
    )
    one_bucket = struct.pack("<6I", 1, 3, 1, 0, 2, 0)  # two counts, the bucket, and its chain
    tags = {
        elf.DT_HASH: hashes,
        elf.DT_STRTAB: strings,
        elf.DT_STRSZ: len(names),
        elf.DT_SYMTAB: symtab,
        elf.DT_SYMENT: elf.SYMBOL.size,
        elf.DT_NULL: 0,
    }
    entries = b"".join(struct.pack("<2Q", *tag) for tag in tags.items())

    loaded, writable = elf.SHF_ALLOC, elf.SHF_ALLOC | elf.SHF_WRITE
    sections = [
        elf.ElfSection(".text", elf.SHT_PROGBITS, _RET, loaded | elf.SHF_EXECINSTR, text),
        elf.ElfSection(".dynstr", elf.SHT_STRTAB, names, loaded, strings),
        elf.ElfSection(".dynsym", elf.SHT_DYNSYM, symbols, loaded, symtab, link=2),
        elf.ElfSection(".hash", elf.SHT_HASH, one_bucket, loaded, hashes, link=3),
        elf.ElfSection(".data", elf.SHT_PROGBITS, descriptor, writable, data),
        elf.ElfSection(".dynamic", elf.SHT_DYNAMIC, entries, writable, dynamic, link=2),
    ]
    segments = [
        elf.ProgramHeader(elf.PT_LOAD, elf.PF_R | elf.PF_X, 0, text_end),
        elf.ProgramHeader(elf.PT_LOAD, elf.PF_R | elf.PF_W, data, len(descriptor) + len(entries)),
        elf.ProgramHeader(elf.PT_DYNAMIC, elf.PF_R | elf.PF_W, dynamic, len(entries)),
        elf.ProgramHeader(elf.PT_GNU_STACK, elf.PF_R | elf.PF_W),  # or the stack becomes executable
    ]
    return elf.elf_file(elf.ET_DYN, sections, segments)


@cache
def _load_library() -> ctypes.CDLL:
    """From a file in memory, which stays open for a debugger that attaches later."""
    try:
        with open(os.memfd_create("jitunwind-gdb"), "wb", closefd=False) as file:
            file.write(library_file())
        # gdb opens this path too, where /proc/self would be gdb.
        return ctypes.CDLL(f"/proc/{os.getpid()}/fd/{file.name}")
    except (OSError, AttributeError) as error:  # some builds of Python have no memfd_create
        raise UnwindError(
            f"this process has no {_DESCRIPTOR}, and cannot load a library with one: {error}"
        ) from None
