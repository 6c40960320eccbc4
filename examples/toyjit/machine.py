"""An emulated ARM64 processor with an image loaded, and the values in its memory."""

import ctypes
import mmap
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence

from unicorn import (
    UC_ARCH_ARM64,
    UC_MODE_ARM,
    UC_PROT_EXEC,
    UC_PROT_READ,
    UC_PROT_WRITE,
    Uc,
    UcError,
    arm64_const,
)

import jitunwind as ju

from . import values
from .link import Image
from .primitives import Pair, SchemeError, Vector
from .reader import Symbol
from .values import SPECIALS, TAG_BITS, TAG_MASK, ErrorObject, Objects, Tag

EXIT = 0x1000  # where the top level returns to
DATA = 0x10_0000
STACK, STACK_SIZE = 0x100_0000, 8 << 20
HEAP, HEAP_SIZE = 0x200_0000, 96 << 20
CODE = 0x4000_0000

CALLEE_SAVED = [f"x{n}" for n in range(19, 30)] + [f"d{n}" for n in range(8, 16)]
_WALKED = ["pc", "sp", "x30", *CALLEE_SAVED]
_IDS = {
    name: getattr(arm64_const, f"UC_ARM64_REG_{name.upper()}")
    for name in _WALKED + [f"x{n}" for n in range(9)]
}
_SPECIAL_VALUES = {word: value for value, word in SPECIALS.items()} | {values.POISON: "#<poison>"}


class Machine:
    def __init__(self, image: Image, objects: Objects) -> None:
        self.image = image
        self.objects = objects
        self.table = image.function_table(CODE)
        self.cpu = Uc(UC_ARCH_ARM64, UC_MODE_ARM)
        self._read_walked = _batch_reader(self.cpu, [_IDS[name] for name in _WALKED])
        executable, writable = UC_PROT_READ | UC_PROT_EXEC, UC_PROT_READ | UC_PROT_WRITE
        for address, size in [(EXIT, 4), (CODE, len(image.code))]:
            self.cpu.mem_map(address, size + -size % 4096, executable)
        # What is writable is our own buffer, which is far quicker to use than `mem_read`.
        self.memory = mmap.mmap(-1, HEAP + HEAP_SIZE)
        origin = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        for address, size in [(DATA, values.DATA_SIZE), (STACK, STACK_SIZE), (HEAP, HEAP_SIZE)]:
            self.cpu.mem_map_ptr(address, size + -size % 4096, writable, origin + address)
        self.cpu.mem_write(CODE, image.code)
        self.store(DATA + values.STACK_LIMIT, STACK + 4096)  # a prolog saves before it checks
        self.store(DATA + values.GLOBALS, *[values.UNDEFINED] * values.MAX_GLOBALS)
        # Distinct values, so that a register restored from the wrong slot shows.
        self.set_registers({name: 0xABC00 + 8 * n for n, name in enumerate(CALLEE_SAVED)})
        self.set_registers({"sp": STACK + STACK_SIZE, "x28": DATA, "x30": EXIT})

    def register(self, name: str) -> int:
        return int(self.cpu.reg_read(_IDS[name]))

    def registers(self) -> dict[str, int]:
        """All that a walk can use."""
        return dict(zip(_WALKED, self._read_walked(), strict=True))

    def set_registers(self, registers: Mapping[str, int]) -> None:
        for name, value in registers.items():
            self.cpu.reg_write(_IDS[name], value)

    def walk(self, registers: Mapping[str, int]) -> Iterator[ju.Frame]:
        return ju.walk(self.table, registers, lambda at, size: self.memory[at : at + size])

    def load(self, address: int) -> int:
        return int.from_bytes(self.memory[address : address + 8], "little")

    def store(self, address: int, *words: int) -> None:
        struct.pack_into(f"<{len(words)}Q", self.memory, address, *words)

    def fields(self, word: int) -> range:
        """The addresses of the words inside a value."""
        address = word & ~TAG_MASK
        if word & TAG_MASK == Tag.VECTOR:
            return range(address + 16, address + 16 + self.load(address), 8)
        return range(address, address + 16, 8) if word & TAG_MASK == Tag.PAIR else range(0)

    def argument(self, index: int) -> int:
        if index < values.ARGUMENT_REGISTERS:
            return self.register(f"x{index}")
        return self.load(DATA + values.ARGUMENTS + 8 * index)

    def decode(self, word: int) -> object:
        def items() -> list[object]:
            return [self.decode(self.load(field)) for field in self.fields(word)]

        address = word & ~TAG_MASK
        match word & TAG_MASK:
            case Tag.INTEGER:
                return (word - (word >> 63 << 64)) >> TAG_BITS
            case Tag.FLOAT:
                return struct.unpack_from("<d", self.memory, address)[0]
            case Tag.VECTOR:
                return Vector(address, items)
            case Tag.PAIR:
                return Pair(address, items)
            case Tag.OBJECT:
                return self.objects[word]
        return _SPECIAL_VALUES[word]

    def encode(self, value: object) -> int:
        """The word of a value that takes no room on the heap."""
        match value:
            case bool() | None:
                return SPECIALS[value]
            case int():
                if value not in values.INTEGERS:
                    raise SchemeError(f"integer overflow: {value} does not fit in 61 bits")
                return (value << TAG_BITS) % (1 << 64)
            case str() | Symbol() | ErrorObject():
                return self.objects.word(value)
        raise TypeError(f"{value!r} is not a Scheme value")


def _batch_reader(cpu: Uc, ids: list[int]) -> Callable[[], Sequence[int]]:
    """Reads 64-bit registers in one C call. Unicorn's public calls build a buffer for each."""
    read_batch = getattr(cpu, "_do_reg_read_batch", None)
    if read_batch is None:  # it is private, so another version may lack it
        return lambda: [cpu.reg_read(register) for register in ids]
    count = len(ids)
    registers, words = (ctypes.c_int * count)(*ids), (ctypes.c_uint64 * count)()
    pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(words) + 8 * n for n in range(count)))

    def read() -> Sequence[int]:
        if status := read_batch(registers, pointers, count):
            raise UcError(status)
        return words[:]

    return read
