"""Wine 10's RtlVirtualUnwind, running under Unicorn."""

import struct
from functools import cache
from typing import NamedTuple

import pefile
import unicorn

from tests.support import emulate, judges

_SCRATCH, _SCRATCH_SIZE = 0x0400_0000, 0x2_0000
_RETURN, _CONTEXT, _ENTRY, _RESULTS, _OWN_STACK, _XDATA = (
    _SCRATCH + offset for offset in (0, 0x1000, 0x2000, 0x3000, 0xF000, 0x1_0000)
)
IMAGE_BASE = emulate.CALLER  # what RVAs count from
_UNW_FLAG_EHANDLER = 1

# A CONTEXT up to d15: flags, the integer registers, and d8-d15 after whatever lies between.
_LAYOUTS = {
    "arm64": struct.Struct("<8x33Q128x" + "Q8x" * 8),
    "arm": struct.Struct("<4x16I76x8Q"),
}


class Unwound(NamedTuple):
    registers: dict[str, int]  # the caller's; the pc has no Thumb bit
    handler: int | None  # its RVA, when Wine would call one
    handler_data: bytes  # from where it starts to the end of the block


def unwind(state, start, block):
    """One step from an emulated state, with the block at offset `start` of its function.

    Returns None if Wine crashes, which it may do on a bad block.
    """
    return _wine(state.function.arch).unwind(state, start, block)


@cache
def _wine(arch):
    return _Wine(arch, judges.cached(f"ntdll-{arch}.dll"))


class _Wine:
    def __init__(self, arch, path):
        self.arch = arch
        self.thumb = int(arch == "arm")
        self.names = [*emulate.INTEGERS[arch], *(f"d{n}" for n in range(8, 16))]
        self.stack = {}
        self.cpu = emulate.processor(arch)
        self.cpu.mem_map(_SCRATCH, _SCRATCH_SIZE)
        self.cpu.mem_map(emulate.STACK, emulate.STACK_SIZE)
        self.cpu.mem_write(emulate.STACK, emulate.POISON * (emulate.STACK_SIZE // 4))
        self.entry_point = self._load(path)

    def _load(self, path):
        pe = pefile.PE(path, fast_load=True)
        pe.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_EXPORT"]])
        image = pe.get_memory_mapped_image()
        # A debug channel whose flags are still 0xFF would call into the Unix side of Wine.
        for channel in (b"seh\0", b"unwind\0"):
            image = image.replace(b"\xff" + channel, b"\0" + channel)
        base = pe.OPTIONAL_HEADER.ImageBase
        self.cpu.mem_map(base, pe.OPTIONAL_HEADER.SizeOfImage)
        self.cpu.mem_write(base, image)
        exports = {symbol.name: symbol.address for symbol in pe.DIRECTORY_ENTRY_EXPORT.symbols}
        return base + exports[b"RtlVirtualUnwind"] | self.thumb

    def unwind(self, state, start, block):
        cpu, layout = self.cpu, _LAYOUTS[self.arch]
        self._copy_stack(state.stack)
        registers = state.registers | {"pc": state.registers["pc"] | self.thumb}
        cpu.mem_write(_CONTEXT, layout.pack(*(registers[name] for name in self.names)))
        begin = state.address + start - IMAGE_BASE | self.thumb
        cpu.mem_write(_ENTRY, struct.pack("<II", begin, block.packed or _XDATA - IMAGE_BASE))
        if block.xdata:
            cpu.mem_write(_XDATA, bytes(block.xdata) + emulate.POISON * 4)
        arguments = [_UNW_FLAG_EHANDLER, IMAGE_BASE, registers["pc"], _ENTRY]
        try:
            handler = self._call([*arguments, _CONTEXT, _RESULTS, _RESULTS + 8, 0])
        except unicorn.UcError:
            return None
        values = layout.unpack(cpu.mem_read(_CONTEXT, layout.size))
        caller = dict(zip(self.names, values, strict=True))
        caller["pc"] &= ~self.thumb
        if not handler:
            return Unwound(caller, None, b"")
        (data,) = struct.unpack("<I", cpu.mem_read(_RESULTS, 4))
        return Unwound(caller, handler - IMAGE_BASE, (block.xdata or b"")[data - _XDATA :])

    def _copy_stack(self, stack):
        for address in self.stack.keys() - stack.keys():
            self.cpu.mem_write(address, emulate.POISON)
        for address, word in stack.items() - self.stack.items():
            self.cpu.mem_write(address, word)
        self.stack = stack

    def _call(self, arguments):
        in_registers = 4 if self.thumb else 8
        values = dict(zip(self.names[:in_registers], arguments, strict=False))
        values |= {"sp": _OWN_STACK, "lr": _RETURN | self.thumb}
        self.cpu.reg_write_batch(
            [(emulate.register_id(self.arch, n), v) for n, v in values.items()]
        )
        if self.thumb:
            self.cpu.mem_write(_OWN_STACK, struct.pack("<4I", *arguments[in_registers:]))
        self.cpu.emu_start(self.entry_point, _RETURN)
        return self.cpu.reg_read(emulate.register_id(self.arch, self.names[0]))
