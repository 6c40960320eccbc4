"""A copying collector. It learns what the stack holds only from a walk and the GC info.

Objects live in one space. A collection copies those that can be reached to the addresses right
behind it, or back to the start of the heap, so a stale reference stays wrong for a long time.

A float takes 8 bytes, and a pair 16. More than 32 MiB of live objects raise an error. A local keeps
its object alive to the end of its scope.
"""

import struct
from functools import cache

from jitunwind.gcinfo import GcInfo

from .machine import DATA, HEAP, HEAP_SIZE, Machine
from .primitives import SchemeError
from .values import HEAP_END, HEAP_NEXT, POISON, SIZES, TAG_MASK, Tag

SPACE = HEAP_SIZE // 3  # with three, the start of the heap is free when the end is too near
LEAST_ROOM = 1 << 20

_decoded = cache(GcInfo.decode)


class Heap:
    def __init__(self, machine: Machine, *, stress: bool = False) -> None:
        self.moved: dict[int, int] = {}  # the old and new words of the last collection
        self._machine = machine
        self._stress = stress
        self._old = self._new = range(HEAP, HEAP)
        self._unscanned: list[int] = []  # addresses of words that may point into the old space
        machine.store(DATA + HEAP_NEXT, HEAP, HEAP)
        self._leave_room(0)

    def box(self, value: float) -> int:
        machine, size = self._machine, SIZES[Tag.FLOAT]
        if machine.load(DATA + HEAP_NEXT) + size > machine.load(DATA + HEAP_END):
            self.make_room(size)
        address = machine.load(DATA + HEAP_NEXT)
        machine.store(DATA + HEAP_NEXT, address + size)
        struct.pack_into("<d", machine.memory, address, value)
        return address | Tag.FLOAT

    def make_room(self, size: int) -> None:
        self._collect()
        if len(self._new) + size > SPACE:
            self._leave_room(0)
            raise SchemeError("out of memory")
        self._leave_room(size)

    def _leave_room(self, size: int) -> None:
        """Under stress there is room for just this allocation, so the next one collects too."""
        spare = 0 if self._stress else max(len(self._new), LEAST_ROOM)
        end = min(self._new.stop + size + spare, self._new.start + SPACE)
        self._machine.store(DATA + HEAP_NEXT, self._new.stop, end)

    def _collect(self) -> None:
        machine = self._machine
        self._old = old = range(self._new.start, machine.load(DATA + HEAP_NEXT))
        start = old.stop if old.stop + SPACE <= HEAP + HEAP_SIZE else HEAP
        self._new, self.moved = range(start, start), {}
        self._unscanned = [DATA + offset for offset in machine.objects.globals]
        self._scan_stack()
        while self._unscanned:
            address = self._unscanned.pop()
            machine.store(address, self._forward(machine.load(address)))
        if self._stress:
            machine.store(old.start, *[POISON] * (len(old) // 8))

    def _scan_stack(self) -> None:
        machine = self._machine
        for frame in machine.walk(machine.registers()):
            if not frame.owner:  # the runtime stub, or the caller of the top level
                continue
            for root in _decoded(frame.owner.gc_info).roots(frame):
                if root.register:  # no callee has saved it, so it is in the processor
                    word = self._forward(machine.register(root.register))
                    machine.set_registers({root.register: word})
                elif root.address:
                    self._unscanned.append(root.address)

    def _forward(self, word: int) -> int:
        """The word after the move. A new word stays, so a funclet may repeat its parent's roots."""
        if word in self.moved:
            return self.moved[word]
        tag, address = word & TAG_MASK, word & ~TAG_MASK
        if tag == Tag.VECTOR:  # it stays on the stack, but its items may move
            new_word = word
        elif tag in SIZES and address in self._old:
            memory, size, copy = self._machine.memory, SIZES[Tag(tag)], self._new.stop
            memory[copy : copy + size] = memory[address : address + size]
            self._new = range(self._new.start, copy + size)
            new_word = copy | tag
        else:
            return word
        self.moved[word] = new_word
        self._unscanned += self._machine.fields(new_word)
        return new_word
