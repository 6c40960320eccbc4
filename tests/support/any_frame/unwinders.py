"""pyelftools, the walker and Wine, each as a function from a state to its caller."""

from dataclasses import replace

import jitunwind as ju
from jitunwind import dwarf
from tests.support import wine
from tests.support.any_frame.machine import CALL_SIZE, trace
from tests.support.cfi import Reader
from tests.support.emulate import CODE, SPACING
from tests.support.verdicts import ADDRESS_BITS


def address_of(program, lr):
    """Without its signature or Thumb bit."""
    return lr and lr & ADDRESS_BITS & ~int(program.arch == "arm")


def errors(state, caller):
    """The registers that an unwinder got wrong. `caller` is None if it found none."""
    if state.function.outermost or caller is None:
        return set() if state.function.outermost == (caller is None) else {"pc"}
    return {name for name, value in state.callers[0].items() if caller.get(name) != value}


def dwarf_unwinder(program, parts):
    sections = [dwarf.eh_frame(part.rules, address=CODE + part.start) for part in parts]
    return reader_unwinder(program, [Reader(program.arch, section) for section in sections])


def reader_unwinder(program, readers):
    """pyelftools, over the `.eh_frame` of each part. It steps out of a subroutine too."""

    def step(registers, read, in_call):
        pc = registers["pc"] - in_call
        (reader,) = (readers[n] for n, part in enumerate(program.parts) if pc - CODE in part)
        caller = reader.caller(registers | {"pc": pc}, read)
        if caller["lr"] is None:
            return None
        is_signed, augmentation = caller["lr"] > ADDRESS_BITS, reader.fde_at(pc).cie["augmentation"]
        has_wrong_key = is_signed and (b"B" in augmentation) != ("key B" in program.traits)
        if has_wrong_key or is_signed != reader.signed(pc, remembers=True):
            return caller | {"pc": 0}
        return caller | {"pc": address_of(program, caller["lr"])}

    def unwind(state, in_call):
        caller = step(state.registers, state.read, in_call)
        if caller and 0 < caller["pc"] - CODE <= len(program.code):
            return step(caller, state.read, True)
        return caller

    return unwind


def table_of(program, parts):
    table = ju.FunctionTable(program.arch, CODE, SPACING)
    for part in parts:
        table.add(CODE + part.start, part.rules)
    return table


def walker(program, parts):
    table = table_of(program, parts)

    def unwind(state, in_call):
        *_, last = ju.walk(table, state.registers, state.read, interrupted=not in_call)
        return {"pc": last.pc, **last.registers} if last.part == "outside" else None

    return unwind


def blocks_in(table):
    """What Windows would read. Each block is taken to reach the end of the arena."""
    xdata = table.xdata.tobytes()
    return [
        ju.Block(table.arch, start & ~1, SPACING, packed=word)
        if word & 3
        else ju.Block(table.arch, start & ~1, SPACING, xdata=xdata[word - SPACING :])
        for start, word in table.pdata.tolist()
    ]


def wine_unwinder(program, blocks):
    """The blocks are in order, and count from the start of the program."""

    def step(state, in_call):
        if in_call:  # as Wine's own dispatcher does, for a context that was unwound to a call
            pc = state.registers["pc"] - CALL_SIZE[program.arch]
            state = replace(state, registers=state.registers | {"pc": pc})
        block = next(each for each in reversed(blocks) if each.start <= state.offset)
        unwound = wine.unwind(state, block.start, block)
        if not unwound:
            return {"pc": None}
        caller = unwound.registers
        if "key A" in program.traits:  # Wine knows only key B, and marks the signature as bad
            caller["pc"] &= ADDRESS_BITS
        return caller | {"d16": state.callers[0].get("d16")}  # `wine` reads a context up to d15

    def unwind(state, in_call):
        caller = step(state, in_call)
        if caller["pc"] and 0 < caller["pc"] - CODE <= len(program.code):
            return step(replace(state, registers=caller), True)
        return caller

    return unwind


def mistakes(program, unwind):
    """The offsets at which an unwinder is wrong, each with the registers."""
    states = trace(program).states
    found = ((state.offset, errors(state, unwind(state, in_call))) for state, in_call in states)
    return {offset: sorted(names) for offset, names in found if names}
