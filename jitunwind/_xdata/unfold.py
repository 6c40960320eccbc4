"""From a rule to codes that fold to it, whatever instructions built the frame.

Codes are in unwinding order. A slot is an offset from the caller's sp.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.steps import Code, Step, width
from jitunwind._rules import Address, Location, Rule
from jitunwind._xdata.codes import SIGN_WITH_KEY_A, code_for, decode_code
from jitunwind._xdata.rules import FoldedRule, fold

Codes = tuple[Code, ...]

NO_END = (
    "the return address is gone, but Windows ends a backtrace only at one that is zero: "
    "describe the function as an ordinary one, and enter it with lr zero"
)


@lru_cache(maxsize=1 << 12)
def gives(arch: Architecture, folded: FoldedRule, rule: Rule) -> bool:
    """Whether folded codes recover the caller wherever a rule holds."""
    places = _places(rule)
    if folded.key != rule.key or _slot(rule, folded.caller_sp) != 0 or _ends_walk(arch, rule):
        return False
    return places == {name: _slot(rule, at) for name, at in folded.saved.items()}


@lru_cache(maxsize=1 << 12)
def unfold(arch: Architecture, rule: Rule) -> Codes:
    """The codes of a phantom prolog for a rule. The error says why there are none."""
    if _ends_walk(arch, rule):
        raise UnwindError(NO_END)
    try:
        return _unfold_from(arch, rule, rule.caller_sp)
    except UnwindError:
        if rule.depth is None:
            raise
        return _unfold_from(arch, rule, Address("sp", rule.depth))


@lru_cache(maxsize=1 << 12)
def code_towards(arch: Architecture, codes: Codes, rule: Rule) -> Code | None:
    """The one code that turns these codes into a rule's, if it is put in front of them."""
    for step in _steps_towards(arch, fold(arch, codes), rule):
        code = _sign(arch, rule) if step.kind == "sign" else _code(arch, step)
        if code and gives(arch, fold(arch, (code, *codes)), rule):
            return code
    return None


def _steps_towards(arch: Architecture, folded: FoldedRule, rule: Rule) -> Iterator[Step]:
    """The best comes first: one that counts from a frame pointer holds while sp moves."""
    slots = {name: at for name, at in _places(rule).items() if isinstance(at, int)}
    base, distance = rule.caller_sp
    depth = distance if base == "sp" else rule.depth
    relied_on = _depth_relied_on(folded, slots)
    if isinstance(base, str) and base != "sp" and relied_on is not None:
        yield Step("frame", (base,), relied_on - distance)
    yield Step("nop")
    if rule.key and not folded.key and arch.link not in folded.saved:
        yield Step("sign")
    if depth is not None:
        size = 0 if relied_on is None else depth - relied_on
        new = sorted(slots.keys() - folded.saved.keys(), key=slots.__getitem__)
        yield Step("save", tuple(new), slots[new[0]] + depth if new else 0, size)


def _depth_relied_on(folded: FoldedRule, slots: Mapping[str, int]) -> int | None:
    """How far below the caller's sp codes take sp to be, unless they never look at it."""
    if folded.caller_sp.base == "sp":
        return folded.caller_sp.offset
    from_sp = (name for name, at in folded.saved.items() if at.base == "sp" and name in slots)
    return next((folded.saved[name].offset - slots[name] for name in from_sp), None)


def _ends_walk(arch: Architecture, rule: Rule) -> bool:
    return rule.saved.get(arch.link, 0) is None


def _places(rule: Rule) -> dict[str, Location]:
    """Any value will do for a register that is gone, so it needs no code."""
    return {name: _slot(rule, place) for name, place in rule.saved.items() if place is not None}


def _slot(rule: Rule, place: Location) -> Location:
    """A place as a slot, if the rule tells enough for that."""
    if isinstance(place, Address):
        if place.base == rule.caller_sp.base:
            return place.offset - rule.caller_sp.offset
        if place.base == "sp" and rule.depth is not None:
            return place.offset - rule.depth
    return place


def _unfold_from(arch: Architecture, rule: Rule, caller_sp: Address) -> Codes:
    slots, near_sp = dict[str, int](), dict[str, int]()
    for name, place in _places(rule).items():
        if isinstance(place, int):
            slots[name] = place
        elif isinstance(place, Address) and place.base == "sp":
            near_sp[name] = place.offset
        else:
            where = f"in {place}" if isinstance(place, str) else f"at {place}"
            cause = f"the caller's {name} is {where}, and codes find it only in a slot"
            advice = "; save it on the stack, or leave it out of `preserved`" * (name != arch.link)
            raise UnwindError(cause + advice)
    codes, at = _loads(arch, near_sp, 0)[0], -caller_sp.offset
    if caller_sp.base != "sp":
        # sp is taken to the lowest slot, since codes reach only upwards from it.
        lowest = min([at, *slots.values()]) & -arch.sp_alignment
        pointer = _code(arch, Step("frame", (str(caller_sp.base),), at - lowest))
        if not pointer or caller_sp.base in near_sp:
            below = f", with a slot {at - lowest} bytes below that register" * (at > lowest)
            raise UnwindError(f"no code finds the caller's sp at {caller_sp}{below}")
        codes, at = [*codes, pointer], lowest
    loads, at = _loads(arch, slots, at)
    codes += _released(arch, loads, -at)
    return (*codes, _sign(arch, rule)) if rule.key else tuple(codes)


def _loads(arch: Architecture, slots: Mapping[str, int], at: int) -> tuple[list[Code], int]:
    """Codes that load these slots, given where sp is, and where they leave it."""
    codes: list[Code] = []
    for slot, names in _neighbours(arch, slots):
        if slot < at:
            raise UnwindError(f"the caller's {names[0]} is saved where no code reaches")
        if not (code := _code(arch, Step("save", names, slot - at))):
            gap = (slot - at) & -arch.sp_alignment
            codes, at = _released(arch, codes, gap), at + gap
            code = _load(arch, names, slot - at)
        if not code:
            raise UnwindError(f"no code loads the caller's {names[0]} from sp{slot - at:+}")
        codes.append(code)
        at += code.step.size
    return codes, at


def _neighbours(arch: Architecture, slots: Mapping[str, int]) -> list[tuple[int, tuple[str, ...]]]:
    """Upwards, each run of registers that one code can load, and where it starts."""
    runs: list[tuple[int, tuple[str, ...]]] = []
    for name in sorted(slots, key=slots.__getitem__):
        start, names = runs[-1] if runs else (0, ())
        adjoins = names and slots[name] == start + sum(map(width, names))
        if adjoins and _load(arch, (*names, name), start % arch.sp_alignment):
            runs[-1] = start, (*names, name)
        else:
            runs.append((slots[name], (name,)))
    return runs


def _load(arch: Architecture, names: tuple[str, ...], offset: int) -> Code | None:
    pop = Step("save", names, offset, sum(map(width, names)))
    return _code(arch, pop._replace(size=0)) or _code(arch, pop)


def _released(arch: Architecture, loads: list[Code], size: int) -> list[Code]:
    """The same loads, and then sp raised. One from sp itself may do both, if it comes last."""
    if not size:
        return loads
    for index in range(len(loads) - 1, -1, -1):
        if (step := loads[index].step).size:
            break
        if not step.offset and (code := _code(arch, step._replace(size=size))):
            return [*loads[:index], *loads[index + 1 :], code]
    if not (code := _code(arch, Step("save", size=size))):
        raise UnwindError(f"no code {'raises' if size > 0 else 'lowers'} sp by {abs(size)}")
    return [*loads, code]


def _sign(arch: Architecture, rule: Rule) -> Code:
    return SIGN_WITH_KEY_A if rule.key == "A" else decode_code(arch, SIGN_WITH_KEY_A.raw)


def _code(arch: Architecture, step: Step) -> Code | None:
    """The shortest for any size of instruction."""
    if not (code := code_for(arch, step, arch.unit) or code_for(arch, step, 4)):
        return None
    # These need Windows 11, so they are kept for the registers that have no other code.
    is_needless = "save_any" in code.name and arch.preserved.issuperset(step.registers)
    is_misread = code.name == "save_freg_x" and code.raw[1] & 0x20  # an odd register, by Wine 10
    return None if is_needless or is_misread else code
