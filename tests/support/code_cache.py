"""A first-fit code cache, in which functions of random sizes come and go."""

import random
import struct
from functools import cache

import jitunwind as ju

_PROLOG, _EPILOG = (0xA9BF7BFD, 0x910003FD), (0xA8C17BFD, 0xD65F03C0)
_CALL_NEXT = 0xF8408410, 0xD63F0200  # ldr x16, [x0], #8; blr x16
_NOP = 0xD503201F


@cache
def function_of(size):
    """Its code and blocks. It calls from its end, which is the part that libgcc can lose."""
    words = *_PROLOG, *[_NOP] * (size // 4 - 6), *_CALL_NEXT, *_EPILOG
    code = struct.pack(f"<{len(words)}I", *words)
    return code, ju.infer("arm64", code)


class CodeCache:
    def __init__(self, table, capacity, seed):
        self.table, self.capacity, self.choose = table, capacity, random.Random(seed)
        self.live = {}  # sizes by address
        self._used = bytearray(table.size // 16)

    def step(self, keep=()):
        """Removes a function that is not in `keep`, or adds one and returns its address."""
        if self.choose.randrange(self.capacity) < 4 * len(self.live) - 3 * self.capacity:
            address = self.choose.choice([at for at in self.live if at not in keep])
            self.table.remove(address)
            self._mark(address, self.live.pop(address), 0)
            return None
        size = 16 * self.choose.choice([*range(2, 32), 600])
        address = self.table.base + 16 * self._used.index(bytes(size // 16))
        self.table.add(address, function_of(size)[1])
        self.live[address] = size
        self._mark(address, size, 1)
        return address

    def _mark(self, address, size, value):
        first = (address - self.table.base) // 16
        self._used[first : first + size // 16] = bytes([value]) * (size // 16)
