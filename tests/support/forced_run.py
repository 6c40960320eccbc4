"""Runs a library's function to one instruction, and unwinds there by its producer's own CFI.

The branches are forced, so the function needs no real arguments. Callees do nothing.
"""

from contextlib import suppress

import unicorn

from tests.support import emulate
from tests.support.emulate import CALLEE_SAVED, CALLER, CODE, POISON, STACK, STACK_SIZE
from tests.support.verdicts import ADDRESS_BITS

# A mask, the bits under it, and the lowest bit and the width of the distance.
_JUMP = 0xFC000000, 0x14000000, 0, 26
_BRANCHES = [
    _JUMP,
    (0xFF000010, 0x54000000, 5, 19),  # b.cond
    (0x7E000000, 0x34000000, 5, 19),  # cbz and cbnz
    (0x7E000000, 0x36000000, 5, 14),  # tbz and tbnz
]
_TOP = STACK + STACK_SIZE - 0x1000


def _successors(offset, word):
    for branch in _BRANCHES:
        mask, bits, lowest, width = branch
        if word & mask == bits:
            words = (word >> lowest) % (1 << width)
            target = offset + 4 * (words - (words >> width - 1 << width))
            return [target] if branch is _JUMP else [target, offset + 4]
    leaves = word & 0xFE200000 == 0xD6000000 or word >> 24 == 0xD4  # br, ret or brk
    return [] if leaves else [offset + 4]


def _path(function, goal):
    """The shortest by direct branches, without the goal itself. None if there is none."""
    words, paths, queue = dict(function.words()), {0: []}, [0]
    for offset in queue:
        for following in _successors(offset, words[offset]):
            if following in words and following not in paths:
                paths[following] = [*paths[offset], offset]
                queue.append(following)
    return paths.get(goal)


def lost_registers(function, offset, *, keeps_below_sp=False):
    """Those of the caller that the CFI does not recover there. None if no path is known."""
    if (path := _path(function, offset)) is None:
        return None
    cpu, words, calls = emulate.processor("arm64"), dict(function.words()), {*function.calls()}
    cpu.mem_map(CODE, -(-len(function.code) // 4096) * 4096)
    cpu.mem_map(STACK, STACK_SIZE)
    cpu.mem_write(CODE, function.code)
    caller = {name: 0x5500 + 8 * n for n, name in enumerate(CALLEE_SAVED["arm64"])}
    caller |= {"sp": _TOP, "x30": CALLER}
    for name, value in caller.items():
        cpu.reg_write(_id(name), value)
    for at in path:
        if at in calls:
            cpu.reg_write(_id("x30"), CODE + at + 4)
        elif _successors(at, words[at]) == [at + 4]:
            with suppress(unicorn.UcError):  # it has followed a pointer that was made up
                cpu.emu_start(CODE + at, CODE + at + 4, count=1)
    (base, distance), slots = function.frame_at(offset)
    found = {name: cpu.reg_read(_id(name)) for name in caller}
    sp, found["sp"] = found["sp"], cpu.reg_read(_id(base)) + distance
    if found["sp"] != _TOP:
        return {"sp"}
    for name, slot in slots.items():
        is_kept = keeps_below_sp or _TOP + slot >= sp  # a signal may overwrite what lies below
        data = cpu.mem_read(_TOP + slot, 8) if is_kept else POISON
        found[name] = int.from_bytes(data, "little")
    return {name for name in caller if found[name] & ADDRESS_BITS != caller[name]}


def _id(name):
    return emulate.register_id("arm64", name)
