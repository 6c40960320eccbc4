"""An emulated ARM64 processor with an image loaded, and the values in its memory."""

import ctypes
import struct
from collections.abc import Iterator, Mapping

from unicorn import (
    UC_ARCH_ARM64,
    UC_MODE_ARM,
    UC_PROT_EXEC,
    UC_PROT_READ,
    UC_PROT_WRITE,
    Uc,
    arm64_const,
)

import jitunwind as ju

from . import values
from .link import Image
from .primitives import SchemeError, Vector
from .reader import Symbol
from .values import SPECIALS, TAG_BITS, TAG_MASK, ErrorObject, Objects, Tag

EXIT = 0x1000  # where the top level returns to
DATA = 0x10_0000
STACK, STACK_SIZE = 0x100_0000, 8 << 20
HEAP, HEAP_SIZE = 0x1000_0000, 256 << 20
CODE = 0x4000_0000

CALLEE_SAVED = [f"x{n}" for n in range(19, 30)] + [f"d{n}" for n in range(8, 16)]
_WALKED = ["pc", "sp", "x30", *CALLEE_SAVED]
_IDS = {
    name: getattr(arm64_const, f"UC_ARM64_REG_{name.upper()}")
    for name in _WALKED + [f"x{n}" for n in range(9)]
}
_SPECIAL_VALUES = {word: value for value, word in SPECIALS.items()}


class Machine:
    def __init__(self, image: Image, objects: Objects) -> None:
        self.image = image
        self.objects = objects
        self.table = image.function_table(CODE)
        self.cpu = Uc(UC_ARCH_ARM64, UC_MODE_ARM)
        executable, writable = UC_PROT_READ | UC_PROT_EXEC, UC_PROT_READ | UC_PROT_WRITE
        for address, size, access in [
            (EXIT, 4, executable),
            (CODE, len(image.code), executable),
            (DATA, values.DATA_SIZE, writable),
            (HEAP, HEAP_SIZE, writable),
        ]:
            self.cpu.mem_map(address, size + -size % 4096, access)
        # The stack is our own buffer, which is far quicker to read than through `mem_read`.
        stack = ctypes.create_string_buffer(STACK_SIZE)
        self._stack = memoryview(stack)
        self.cpu.mem_map_ptr(STACK, STACK_SIZE, writable, ctypes.addressof(stack))
        self.cpu.mem_write(CODE, image.code)
        self.store(DATA + values.STACK_LIMIT, STACK + 4096)  # a prolog saves before it checks
        self.store(DATA + values.HEAP_NEXT, HEAP)
        self.store(DATA + values.HEAP_END, HEAP + HEAP_SIZE)
        self.store(DATA + values.GLOBALS, *[values.UNDEFINED] * values.MAX_GLOBALS)
        # Distinct values, so that a register restored from the wrong slot shows.
        self.set_registers({name: 0xABC00 + 8 * n for n, name in enumerate(CALLEE_SAVED)})
        self.set_registers({"sp": STACK + STACK_SIZE, "x28": DATA, "x30": EXIT})

    def register(self, name: str) -> int:
        return int(self.cpu.reg_read(_IDS[name]))

    def registers(self) -> dict[str, int]:
        """All that a walk can use."""
        return {name: self.cpu.reg_read(_IDS[name]) for name in _WALKED}

    def set_registers(self, registers: Mapping[str, int]) -> None:
        for name, value in registers.items():
            self.cpu.reg_write(_IDS[name], value)

    def walk(self, registers: Mapping[str, int]) -> Iterator[ju.Frame]:
        return ju.walk(self.table, registers, self._read_stack)

    def _read_stack(self, address: int, size: int) -> memoryview | None:
        start = address - STACK
        return self._stack[start : start + size] if start >= 0 else None

    def load(self, address: int) -> int:
        return int.from_bytes(self.cpu.mem_read(address, 8), "little")

    def store(self, address: int, *words: int) -> None:
        self.cpu.mem_write(address, struct.pack(f"<{len(words)}Q", *words))

    def argument(self, index: int) -> int:
        if index < values.ARGUMENT_REGISTERS:
            return self.register(f"x{index}")
        return self.load(DATA + values.ARGUMENTS + 8 * index)

    def decode(self, word: int) -> object:
        address = word & ~TAG_MASK
        match word & TAG_MASK:
            case Tag.INTEGER:
                return (word - (word >> 63 << 64)) >> TAG_BITS
            case Tag.FLOAT:
                return struct.unpack("<d", self.cpu.mem_read(address, 8))[0]
            case Tag.VECTOR:
                items = range(address + 16, address + 16 + self.load(address), 8)
                return Vector(address, lambda: [self.decode(self.load(item)) for item in items])
            case Tag.OBJECT:
                return self.objects[word]
        return _SPECIAL_VALUES[word]

    def encode(self, value: object) -> int:
        match value:
            case bool() | None:
                return SPECIALS[value]
            case int():
                if value not in values.INTEGERS:
                    raise SchemeError(f"integer overflow: {value} does not fit in 61 bits")
                return (value << TAG_BITS) % (1 << 64)
            case float():
                address = self.load(DATA + values.HEAP_NEXT)
                if address == HEAP + HEAP_SIZE:
                    raise SchemeError("out of memory")
                self.store(DATA + values.HEAP_NEXT, address + 8)
                self.cpu.mem_write(address, struct.pack("<d", value))
                return address | Tag.FLOAT
            case str() | Symbol() | ErrorObject():
                return self.objects.word(value)
        raise TypeError(f"{value!r} is not a Scheme value")
