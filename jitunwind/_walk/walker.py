"""Walks a stack: finds the site of each pc, and applies its plan to registers and memory."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from jitunwind._errors import UnwindError, integer
from jitunwind._isa import architecture
from jitunwind._rules import LEAF, Address
from jitunwind._table.table import Entry, FunctionTable
from jitunwind._walk.loads import CONTEXT_FLAGS, UNWOUND_TO_CALL, Plan, plan_of, size_of
from jitunwind._walk.registers import checked, holds, without_signature
from jitunwind._walk.sites import Part, Site, site_at, site_in

ReadMemory = Callable[[int, int], bytes | bytearray | memoryview | None]

_OUTSIDE = Site("outside", "the table does not cover this code")


@dataclass(frozen=True, slots=True, eq=False, repr=False, kw_only=True)
class Frame:
    """One call that is under way on a stack, as `walk` yields it.

    To resume in a frame, write its `registers` to the processor, and on Thumb-2 set the pc's Thumb
    bit. A moving collector writes a register's new value to its `saved_at` address. One that is not
    listed there is still in the processor, under its own name unless `held_in` has another.

    A return address is looked up as the call before it, so `part` and `handler` are the call's, and
    `offset` can equal the function's length. The call counts as not yet run, which is right for
    stack probes and for helpers that move sp on behalf of a prolog or epilog.

    Attributes:
        pc: The next instruction to run, without a Thumb bit.
        sp: The stack pointer.
        interrupted: `False` if the pc is a return address.
        registers: Those whose value in this frame is known, as they were first read. A caller has
            `pc`, `sp` and the callee-saved ones, which are x19-x29 or r4-r11, and d8-d15. Above a
            function with rules it has those that the rules list, and the rest of their `preserved`.
        saved_at: The stack address that each register was read from. `"pc"` is the slot of the
            return address. A slot carries over through frames that leave its register alone.
        part: `"prolog"`, `"body"` or `"epilog"` in a function, `"leaf"` elsewhere in the arena, and
            `"outside"` beyond it. With rules, a call is in the body. Any other pc is in an epilog
            if the rule before has more of a frame, or else in a prolog if the next rule has.
        owner: As given to `FunctionTable.add`. `None` in a leaf and outside.
        offset: How far the pc is into its code, plus the `offset` that the code was added with.
            `None` in a leaf and outside.
        handler: The address of the block's handler, without a Thumb bit, or `None`. As on Windows,
            only the body has one.
        handler_data: That handler's data, or no bytes.
        name: As given to `FunctionTable.add`. `None` in a leaf and outside.
        held_in: For a value that a callee's rule has moved to another register, that register.
    """

    pc: int
    sp: int
    interrupted: bool
    registers: Mapping[str, int]
    saved_at: Mapping[str, int]
    part: Part
    owner: Any
    offset: int | None
    handler: int | None
    handler_data: bytes
    name: str | None = None
    held_in: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        place = "" if self.offset is None else f" of {self.name or self.owner!r}+{self.offset:#x}"
        return f"<Frame pc={self.pc:#x} sp={self.sp:#x} {self.part}{place}>"


class _Draft:
    """Laid out like a `Frame`, but not frozen, which makes it much quicker to fill."""

    __slots__ = Frame.__slots__


def walk(
    table: FunctionTable,
    registers: Mapping[str, int],
    read_memory: ReadMemory,
    *,
    interrupted: bool = True,
    vector_length: int | None = None,
    address_bits: int = 48,
) -> Iterator[Frame]:
    """Yields the frames of a stack, from the innermost outwards.

    It works from any instruction and on any host, and reads memory only when asked for the next
    frame. The last frame is the first one outside the arena, which has the native caller's
    registers, or one whose rule says that the return address is gone. An interrupted pc that is in
    the arena but in no function is a leaf, whose return address is in the link register.

    Windows' custom codes give these callers:

    - `machine_frame`: an interrupted one, with sp and pc from the stack. Its volatile registers are
      known if the function saved them.
    - `context`: one with the registers of the `CONTEXT` on the stack. It is interrupted unless that
      has `CONTEXT_UNWOUND_TO_CALL`.
    - `clear_unwound_to_call`: one that is interrupted at the return address, so its call has run.

    A custom code belongs before the prolog's first instruction. Windows leaves a later one out of
    the prolog's length, yet counts it when it skips the codes that have not run. The walk skips the
    same codes, and refuses the frame wherever the custom code is among those left.

    The walk fails, after yielding the good frames, if:

    - a return address is in the arena, but in no function;
    - the pc is misaligned, or inside an instruction of a prolog or epilog;
    - sp would leave the address space, or be misaligned (a call needs 16, or 4 on Thumb-2);
    - sp would go down, even to another stack, unless a rule counts back from sp, as in a
      callee that has freed its arguments;
    - the same pc comes up again, and sp has not grown;
    - `read_memory` raises, or returns `None` or the wrong length;
    - a register or the vector length is needed, and not known;
    - the frame has `trap_frame`, `ec_context` or a reserved code, such as Thumb's `ee`.

    Args:
        table: The functions of the arena.
        registers: Unsigned values by name. It needs `pc` and `sp`, and whatever else the frames
            are found through, such as the link register and a frame pointer. A conditional Thumb
            epilog needs `cpsr`, whose flags say whether it runs. The names are `sp`, `pc`, `cpsr`,
            d0-d31, and x0-x30 or r0-r12 and `lr`. Aliases such as `fp`, `ip` and `r13` work too.
        read_memory: Takes an address and a size, and returns that many bytes, as Unicorn's
            `mem_read` does.
        interrupted: Pass `False` if the pc is a return address, as in a runtime's helper.
        vector_length: SVE's, in bytes, for frames that depend on it. A multiple of 16 up to 256.
        address_bits: The width of virtual addresses, from 32 to 55, such as 47 on macOS. The bits
            above are stripped from a signed return address, which is not authenticated.

    Raises:
        UnwindError: An argument is bad, which is raised at once, or the walk fails as listed above.
    """
    if not isinstance(table, FunctionTable):
        raise UnwindError(f"a walk needs a FunctionTable, not {type(table).__name__}")
    if not callable(read_memory):
        raise UnwindError("read_memory must be a function of an address and a size")
    if vector_length is not None:
        vector_length = integer(vector_length, "vector_length")
        if vector_length not in range(16, 257, 16):
            raise UnwindError(f"vector_length is a multiple of 16 up to 256, not {vector_length}")
    address_bits = integer(address_bits, "address_bits")
    if not 32 <= address_bits <= 55:
        raise UnwindError(f"address_bits must be from 32 to 55, not {address_bits}")
    walker = _Walker(table, read_memory, vector_length, address_bits)
    first = _State(checked(walker.arch, registers), {}, {}, bool(interrupted))
    return walker.frames(walker.entered(first))


@dataclass(slots=True)
class _State:
    """The registers of one frame, and where each was found."""

    registers: dict[str, int]
    saved_at: dict[str, int]
    held_in: dict[str, str]
    interrupted: bool

    def keep_only(self, names: frozenset[str]) -> None:
        for name in self.registers.keys() - names:
            del self.registers[name]
            self.saved_at.pop(name, None)
            self.held_in.pop(name, None)


class _Walker:
    """Goes from a frame to its caller, over one table and one memory."""

    def __init__(
        self,
        table: FunctionTable,
        read_memory: ReadMemory,
        vector_length: int | None,
        address_bits: int,
    ) -> None:
        self.arch = architecture(table.arch)
        self._table = table
        self._read_memory = read_memory
        self._vector_length = vector_length
        self._address_bits = address_bits
        self._address_limit = 1 << 8 * self.arch.word

    def frames(self, state: _State) -> Iterator[Frame]:
        # A cycle never takes sp higher than it has been.
        pcs_since_highest: set[int] = set()
        depth, highest = 0, state.registers["sp"]
        while True:
            pc, sp = state.registers["pc"], state.registers["sp"]
            try:
                if pc in pcs_since_highest:
                    raise UnwindError("the walk has been here before, so the stack is cyclic")
                entry, site = self._locate(state)
                yield self._frame(state, entry, site)
                if site.part == "outside":
                    return
                if isinstance(site.plan, str):
                    raise UnwindError(site.plan)
                if site.plan.outermost:
                    return
                state = self._caller(state, site.plan)
            except UnwindError as error:
                place = f"frame {depth} (pc {pc:#x}, sp {sp:#x})"
                raise UnwindError(error.cause, place=place) from error.__cause__
            if state.registers["sp"] > highest:
                highest = state.registers["sp"]
                pcs_since_highest.clear()
            else:
                pcs_since_highest.add(pc)
            depth += 1

    def entered(self, state: _State) -> _State:
        """Makes a frame's state of a whole set of registers."""
        state.registers["pc"] &= ~self.arch.thumb_bit
        if not state.interrupted:
            known, entry = self.arch.preserved, self._table.lookup(state.registers["pc"] - 1)
            if entry and entry.rules:
                known |= entry.rules._premises.convention(self.arch).preserved
            state.keep_only(known - {self.arch.link} | {"pc", "sp"})
        return state

    def _locate(self, state: _State) -> tuple[Entry | None, Site]:
        arch, table, pc = self.arch, self._table, state.registers["pc"]
        # A call may be the last instruction of its block, so it is the call that is looked up.
        inside = pc if state.interrupted else pc - arch.unit
        if not 0 <= inside - table.base < table.size:
            return None, _OUTSIDE
        if pc % arch.unit:
            raise UnwindError(f"the pc is not a multiple of {arch.unit}")
        entry = table.lookup(inside)
        if entry and entry.rules:
            return entry, site_in(entry.rules, pc - entry.address, state.interrupted)
        if entry is None or entry.block is None:
            if not state.interrupted:
                raise UnwindError("this return address is in the arena, but in no function")
            return None, Site("leaf", plan_of(arch, LEAF))
        block = entry.block
        offset = pc - entry.address - block.start
        site = site_at(
            arch, block.packed, block.xdata, offset, state.interrupted, self._vector_length
        )
        if site.unless:
            condition, body = site.unless
            if "cpsr" not in state.registers:
                raise UnwindError(f"this epilog runs only if {condition} holds: pass cpsr")
            if not holds(condition, state.registers["cpsr"]):
                return entry, body
        return entry, site

    def _frame(self, state: _State, entry: Entry | None, site: Site) -> Frame:
        frame: Any = _Draft()
        frame.pc, frame.sp = state.registers["pc"], state.registers["sp"]
        frame.interrupted, frame.part = state.interrupted, site.part
        frame.registers = MappingProxyType(state.registers)
        frame.saved_at = MappingProxyType(state.saved_at)
        frame.held_in = MappingProxyType(state.held_in)
        frame.name, frame.owner = (entry.name, entry.owner) if entry else (None, None)
        frame.offset = entry.offset + frame.pc - entry.address if entry else None
        frame.handler = None if site.handler is None else self._table.base + site.handler
        frame.handler_data = site.handler_data
        frame.__class__ = Frame
        return frame  # type: ignore[no-any-return]

    def _caller(self, callee: _State, plan: Plan) -> _State:
        link = self.arch.link
        sp = self._caller_sp(callee.registers, plan)
        caller = self._restore(callee, plan)
        values, saved_at = caller.registers, caller.saved_at
        values["sp"] = sp
        if plan.signed and link in values:
            values[link] = without_signature(values[link], self._address_bits)
        if plan.entrance == "context":
            del saved_at[CONTEXT_FLAGS]
            caller.interrupted = not values.pop(CONTEXT_FLAGS) & UNWOUND_TO_CALL
            return self.entered(caller)
        if plan.entrance != "machine_frame":
            if link not in values:
                raise UnwindError(self._why_no_return_address(callee, plan))
            values["pc"] = values.pop(link)
            if link in saved_at:
                saved_at["pc"] = saved_at.pop(link)
            elif link in caller.held_in:
                caller.held_in["pc"] = caller.held_in.pop(link)
        values["pc"] &= ~self.arch.thumb_bit
        return caller

    def _why_no_return_address(self, callee: _State, plan: Plan) -> str:
        if holder := dict(plan.moves).get(self.arch.link):
            return f"the return address is in {holder}, which is not known"
        why = "is not known" if callee.interrupted else "was overwritten by its call"
        return f"the frame has not saved {self.arch.link}, which {why}"

    def _caller_sp(self, registers: dict[str, int], plan: Plan) -> int:
        sp = self._evaluate(plan.caller_sp, registers)
        called = plan.entrance == "call"
        alignment = self.arch.sp_alignment if called else self.arch.word
        # A callee that has freed its stack arguments is above its caller, and its rule says so.
        lowest = 0 if plan.caller_sp.base == "sp" else registers["sp"]
        if sp < lowest:
            raise UnwindError(f"the caller's sp would be {sp:#x}, which is below this frame")
        if sp >= self._address_limit:
            raise UnwindError(f"the caller's sp would be {sp:#x}, which is past the last address")
        if sp % alignment:
            raise UnwindError(f"the caller's sp would be {sp:#x}, not a multiple of {alignment}")
        return sp

    def _restore(self, callee: _State, plan: Plan) -> _State:
        """The caller's registers and their slots. What the callee left alone carries over."""
        values, saved_at = callee.registers.copy(), callee.saved_at.copy()
        caller = _State(values, saved_at, callee.held_in.copy(), plan.entrance != "call")
        caller.keep_only(plan.kept)
        for name, source in plan.moves:
            if source in callee.registers:
                values[name] = callee.registers[source] % (1 << 8 * size_of(self.arch, name))
                if source in callee.saved_at:
                    saved_at[name] = callee.saved_at[source]
                else:
                    caller.held_in[name] = callee.held_in.get(source, source)
        for address, layout, size, names, offsets in plan.loads:
            start = self._evaluate(address, callee.registers)
            loaded = struct.unpack(layout, self._read(start, size))
            for name, value, offset in zip(names, loaded, offsets, strict=True):
                values[name], saved_at[name] = value, start + offset
        if caller.held_in:
            caller.held_in = {
                name: at for name, at in caller.held_in.items() if name not in saved_at
            }
        return caller

    def _evaluate(self, address: Address, registers: dict[str, int]) -> int:
        base, offset = address
        if isinstance(base, Address):
            word = self._read(self._evaluate(base, registers), self.arch.word)
            return int.from_bytes(word, "little") + offset
        if base not in registers:
            raise UnwindError(f"the frame is found through {base}, which is not known")
        return registers[base] + offset

    def _read(self, address: int, size: int) -> bytes:
        try:
            in_range = 0 <= address <= self._address_limit - size
            found = self._read_memory(address, size) if in_range else None
            data = b"" if found is None else bytes(memoryview(found))
        except Exception as error:  # each emulator and debugger has an error type of its own
            raise UnwindError(f"cannot read {size} bytes at {address:#x}: {error!r}") from error
        if len(data) != size:
            raise UnwindError(f"cannot read {size} bytes at {address:#x}: got {len(data)}")
        return data
