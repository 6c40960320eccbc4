"""What one instruction changes in a state: it is run on symbols instead of numbers."""

from bisect import bisect_left, bisect_right
from dataclasses import replace

from jitunwind._analysis.program import Program
from jitunwind._analysis.state import Changes, State
from jitunwind._analysis.values import (
    Caller,
    Case,
    Compared,
    Counter,
    Index,
    Number,
    Pointer,
    Probed,
    Resume,
    Signed,
    Spilled,
    Stack,
    Vague,
    Value,
    is_on_stack,
)
from jitunwind._errors import assert_never
from jitunwind._isa.fields import signed
from jitunwind._isa.instruction import (
    PAGE_MASK,
    Access,
    Compare,
    Fill,
    Instruction,
    Move,
    Scaled,
    Sign,
    TableBranch,
)
from jitunwind._isa.steps import VL_EIGHTH, width

ELSEWHERE = -(1 << 48)  # stands for an address that depends on where the code is placed
_MAX_INDEX = 0xFFFF


def address_of(program: Program, value: Value | None) -> int | None:
    if isinstance(value, Number) and program.base is not None:
        return value.value % (1 << 8 * program.arch.word) - program.base
    return value.address if isinstance(value, Pointer) else None


def below(state: State, sp: int) -> Changes:
    """An interrupt may destroy whatever lies below sp."""
    return {slot: None for slot in state.slots if slot < sp}


class Execution:
    """One instruction at work. It reads the old state, and collects the changes to it."""

    def __init__(self, state: State, program: Program | None, pc: int) -> None:
        self._state, self._arch, self._program, self._pc = state, state.arch, program, pc
        self._changes: Changes = {"flags": None}

    def run(self, instruction: Instruction) -> Changes:
        state, changes, effect = self._state, self._changes, instruction.effect
        sources = [state.facts[name] for name in instruction.reads if name in state.facts]
        for name in instruction.writes:
            # What is computed from a value in an unknown way might be that value again.
            same = (state.facts.get(name), Caller(name), Vague.UNSURE) if sources else ()
            may_be_same = same and name in self._arch.preserved and any(s in same for s in sources)
            changes[name] = Vague.UNSURE if may_be_same else None
        match effect:
            case Move():
                self._set(effect.target, self._move(effect))
            case Access():
                self._access(effect, sources, instruction.writes)
                if not instruction.writes:
                    del changes["flags"]  # a probe may stand between a compare and its branch
            case Fill():
                self._fill(effect.base)
            case TableBranch():
                case = self._case(effect.base, effect.selector, effect.width, is_signed=False)
                self._set("pc", case and replace(case, scale=2, origin=self._pc + 4))
            case Compare():
                changes["flags"] = Compared(*effect)
            case Sign():
                self._set(self._arch.link, self._sign(effect))
            case None:
                pass
            case _:
                assert_never(effect)
        if "sp" in instruction.writes:
            if not is_on_stack(sp := changes["sp"]):
                changes["sp"] = Vague.SOMEWHERE
            elif type(sp) is Stack and (state.sp is None or sp.offset > state.sp):
                stored = [key for key in changes if type(key) is int and key < sp.offset]
                changes |= below(state, sp.offset) | dict.fromkeys(stored)
        return changes

    def _get(self, name: str | None) -> Value | None:
        if name == "pc":
            return Pointer(self._pc + self._arch.pc_ahead) if self._program else None
        return Number(0) if name is None else self._state.facts.get(name)

    def _set(self, name: str, value: Value | None) -> None:
        if value is not None:
            self._changes[name] = value

    def _move(self, move: Move) -> Value | None:
        program = self._program
        if program and self._pc in program.relocated:
            target = program.relocated[self._pc]
            return Pointer(ELSEWHERE if target is None else target)
        if program and program.partial and move.source == "pc" and move.keep == PAGE_MASK:
            return Pointer(ELSEWHERE)
        source = self._get(move.source)
        if move.keep != -1:
            source = self._masked(source, move.keep)
        if move.addend:
            return self._sum(source, move.addend, allocates=move.target == "sp")
        return self._plus(source, move.constant * (VL_EIGHTH if move.scalable else 1))

    def _masked(self, value: Value | None, mask: int) -> Value | None:
        if isinstance(value, Number):
            return Number(value.value & mask)
        if mask >= 0:
            if isinstance(value, Index):
                return replace(value, limit=min(value.limit, mask + 1))
            if isinstance(value, Case) and not value.signed and mask >> 8 * value.width - 1:
                return value
            return Index(mask + 1, False) if mask < _MAX_INDEX else None
        if isinstance(value, Pointer):
            return Pointer(value.address & mask)
        if type(value) is Stack:
            is_aligned = -mask <= self._arch.sp_alignment
            return Stack(value.offset & mask) if is_aligned else Vague.VARYING
        return value if isinstance(value, Vague) else None

    def _plus(self, value: Value | None, amount: int) -> Value | None:
        if not amount:
            return value
        if type(value) is Stack:
            return Stack(value.offset + amount)
        if isinstance(value, Number):
            return Number(signed(value.value + amount, 8 * self._arch.word))
        if isinstance(value, Pointer):
            return Pointer(value.address + amount)
        if value is Vague.VARYING and amount > 0:
            return Vague.SOMEWHERE  # this may be the amount that was not known
        return value if isinstance(value, Vague | Counter) else None

    def _amount(self, term: Scaled) -> int | None:
        if not isinstance(value := self._get(term.register), Number):
            return None
        low = signed(value.value, term.bits) if term.signed else value.value % (1 << term.bits)
        return low * term.scale

    def _sum(self, source: Value | None, term: Scaled, *, allocates: bool = False) -> Value | None:
        addend = self._get(term.register)
        if allocates and isinstance(addend, Probed) and term.scale < 0:
            return self._plus(source, addend.value * term.scale * self._arch.probe[1])
        if (amount := self._amount(term)) is not None:
            return self._plus(source, amount)
        is_plain = term.scale == 1 and term.bits == 64
        if is_plain and isinstance(source, Number):
            return self._plus(addend, source.value)
        for case, origin in [(addend, source), (source, addend)][: 1 + is_plain]:
            if isinstance(case, Case) and case.origin is None and isinstance(origin, Pointer):
                is_signed = term.signed if term.bits == 8 * case.width else case.signed
                return replace(case, scale=term.scale, origin=origin.address, signed=is_signed)
        if is_on_stack(source) and is_on_stack(addend):
            return None  # a distance
        if is_on_stack(source):
            # A second unknown amount may undo the first.
            lowers = term.scale < 0 and type(source) is Stack and addend is None
            return Vague.VARYING if lowers else Vague.SOMEWHERE
        return Vague.UNSURE if source is Vague.UNSURE else None

    def _sign(self, sign: Sign) -> Value | None:
        address, link = Caller(self._arch.link), self._get(self._arch.link)
        modifier = self._get(sign.modifier)
        signature = Signed(sign.key, modifier if isinstance(modifier, Stack | Number) else None)
        if link is Vague.UNSURE:
            return link
        match sign.action:
            case "sign":
                return signature if link == address else None
            case "strip":
                return address if link == address or isinstance(link, Signed) else None
            case "authenticate":
                if not isinstance(link, Signed) or link.key != sign.key:
                    return None
                if None in (link.modifier, signature.modifier):
                    return Vague.UNSURE
                return address if link == signature else None
            case _:
                assert_never(sign.action)

    def _access(self, access: Access, sources: list[Value], writes: frozenset[str]) -> None:
        index = access.indexed
        is_plain = index and index == Scaled(index.register)
        if index and is_plain and _is_in_index(self._get(access.base), self._get(index.register)):
            # The pointer is the index, and the base is what is added to it.
            access = access._replace(base=index.register, indexed=Scaled(access.base))
        base, step = self._get(access.base), access.write_back
        if step:
            moved = self._sum(base, step) if isinstance(step, Scaled) else self._plus(base, step)
            self._set(access.base, moved)
        unit = VL_EIGHTH if access.scalable else 1
        distance = self._amount(access.indexed) if access.indexed else 0
        if type(base) is Stack and (distance is not None or not access.load):
            start = base.offset + access.offset * unit + (distance or 0)
            if access.load:
                self._load(access, start, access.size * unit, writes)
            elif distance is not None:
                self._store(access, start, access.size * unit, sources)
            elif access.indexed and self._get(access.indexed.register) != Counter():
                # A counter's first value has been seen. Any other index must be into an array.
                is_array = access.base != "sp" and not self._overlapped(start, access.size)
                self._fill(None if is_array else access.base)
        elif access.load and is_on_stack(base):
            self._changes.update(dict.fromkeys(self._loaded(access), Vague.UNSURE))
        elif access.load and len(access.registers) == 1:
            self._set(self._home(access.registers[0]), self._load_constant(access))
        if self._program:
            self._track_spills(access, writes, sources)

    def _track_spills(self, access: Access, writes: frozenset[str], sources: list[Value]) -> None:
        """What is put aside and loaded again, as by `setjmp`, is not surely lost."""
        facts, changes = self._state.facts, self._changes
        if access.load:
            if "memory" in facts and access.size >= self._arch.word:
                lost = [name for name in writes - {"pc"} if changes[name] is None]
                changes |= dict.fromkeys(lost, Vague.UNSURE)
        elif Caller in map(type, sources) or any(map(self._is_spilled, self._loaded(access))):
            changes["memory"] = Spilled()

    def _is_spilled(self, name: str) -> bool:
        value = self._state.facts.get(name)
        is_frame_pointer = type(value) is Stack and name in self._arch.frame_pointers
        matters = is_frame_pointer or isinstance(value, Caller | Signed)
        return matters and value not in self._changes.values()

    def _home(self, name: str) -> str:
        return self._arch.homes.get(name, name)

    def _loaded(self, access: Access) -> list[str]:
        return [self._home(name) for name in access.registers if name]

    def _room(self, value: Value) -> int:
        return width(value.register) if type(value) is Caller else self._arch.word

    def _overlapped(self, start: int, size: int) -> list[int]:
        facts, slots = self._state.facts, self._state.slots
        near = slots[bisect_right(slots, start - 8) : bisect_left(slots, start + size)]
        return near and [slot for slot in near if start < slot + self._room(facts[slot])]

    def _load(self, access: Access, start: int, size: int, writes: frozenset[str]) -> None:
        if not self._overlapped(start, size):
            return
        if not access.registers:
            changed = self._arch.preserved & writes - {access.base}
            self._changes.update(dict.fromkeys(changed, Vague.UNSURE))
        each = size // (len(access.registers) or 1)
        for number, name in enumerate(access.registers):
            slot, home = start + number * each, self._home(name)
            value = self._state.facts.get(slot)
            if name and value and _is_whole(access, name) and self._room(value) == width(home):
                self._changes[home] = value
            elif name and self._overlapped(slot, min(each, 8)):
                self._changes[home] = Vague.UNSURE

    def _store(self, access: Access, start: int, size: int, sources: list[Value]) -> None:
        if access.scalable or abs(start) > VL_EIGHTH // 2:
            for slot in self._state.slots:
                if _can_meet(start - slot, size, self._room(self._state.facts[slot])):
                    self._changes[slot] = Vague.UNSURE
        # Only a branch that is never taken may have led another pointer to a saved register.
        is_deliberate = access.base in ("sp", self._arch.chain)
        for slot in self._overlapped(start, size):
            self._changes[slot] = None if is_deliberate else Vague.UNSURE
        if any(isinstance(source, Caller | Signed) for source in sources):
            words = range(start, start + size, self._arch.word)
            self._changes.update(dict.fromkeys(words, Vague.UNSURE))
        each = size // (len(access.registers) or 1)
        for number, name in enumerate(access.registers):
            value = self._state.facts.get(self._home(name))
            is_worth_keeping = isinstance(value, Caller | Signed | Resume) or value is Vague.UNSURE
            # A prolog may push a copy of sp. A callee may change any other pointer in memory.
            is_worth_keeping |= type(value) is Stack and bool(access.write_back)
            if value and is_worth_keeping and _is_whole(access, name):
                self._changes[start + number * each] = value

    def _fill(self, base: str | None) -> None:
        if is_on_stack(self._get(base)) and not (self._program and self._program.works):
            self._changes.update(dict.fromkeys(self._state.slots, Vague.UNSURE))

    def _load_constant(self, access: Access) -> Value | None:
        program = self._program
        if access.indexed:
            return self._case(access.base, access.indexed.register, access.size, access.signed)
        if not program or access.base != "pc" or access.size != self._arch.word:
            return None
        address = (self._pc + self._arch.pc_ahead & -4) + access.offset
        data = program.read(address, access.size)
        if address in program.relocated or len(data) < access.size:
            return None
        return Number(int.from_bytes(data, "little", signed=True))

    def _case(self, base: str, selector: str, size: int, is_signed: bool) -> Case | None:
        table = address_of(self._program, self._get(base)) if self._program else None
        index = self._get(selector)
        bound = index if isinstance(index, Index) else None
        return None if table is None else Case(table, size, is_signed, bound)


def _is_in_index(base: Value | None, index: Value | None) -> bool:
    return type(index) is Stack and not is_on_stack(base)


def _can_meet(distance: int, size: int, room: int) -> bool:
    """Whether a store at this distance from a slot overlaps it at some vector length."""

    def in_bytes(amount: int, eighth: int) -> int:
        return amount + round(amount / VL_EIGHTH) * (eighth - VL_EIGHTH)

    return any(-in_bytes(size, n) < in_bytes(distance, n) < room for n in range(2, 33, 2))


def _is_whole(access: Access, name: str) -> bool:
    return access.size == width(name) * len(access.registers)
