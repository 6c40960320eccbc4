"""The machine state: what each register and stack slot holds on every path to an instruction."""

from functools import cache, cached_property, lru_cache
from typing import cast

from jitunwind._analysis.values import (
    CONSTANT_TYPES,
    Caller,
    Counter,
    Number,
    Resume,
    Signed,
    Stack,
    Vague,
    Value,
    is_on_stack,
)
from jitunwind._isa import Architecture
from jitunwind._rules import Address, Location, Rule
from jitunwind._rules.rule import MAX_DISTANCE, Saved

# By a register's name, or by a slot's offset from the caller's sp. What is absent holds something
# else on some path. Only sp is never absent.
Facts = dict[str | int, Value]
Fact = tuple[str | int, Value]
Changes = dict[str | int, Value | None]  # None takes a fact away


class State:
    """Facts that never change. Equal ones are shared, so that work on them can be cached."""

    def __init__(self, arch: Architecture, items: frozenset[Fact]) -> None:
        self.arch, self.items = arch, items
        self.facts = facts = dict(items)
        sp = facts["sp"]
        self.sp = sp.offset if type(sp) is Stack else None
        self.slots = sorted([key for key in facts if type(key) is int])
        # An instruction that touches none of these registers leaves the state as it is.
        self.tracked = sum(filter(None, map(arch.bits.get, facts)))  # type: ignore[arg-type]
        self.has_constants = not CONSTANT_TYPES.isdisjoint(map(type, facts.values()))

    def but(self, key: str, value: Value | None) -> "State":
        """With one register changed."""
        return self.changed({key: value})

    def changed(self, changes: Changes) -> "State":
        facts = self.facts
        flipped: list[Fact] = []
        for key, new in changes.items():
            if (old := facts.get(key)) != new:
                flipped += [] if old is None else [(key, old)]
                flipped += [] if new is None else [(key, new)]
        return _shared(self.arch, self.items.symmetric_difference(flipped)) if flipped else self

    @property
    def frame(self) -> "State":
        """Without the constants."""
        return self._without_constants if self.has_constants else self

    @cached_property
    def _without_constants(self) -> "State":
        constants = [fact for fact in self.items if type(fact[1]) in CONSTANT_TYPES]
        return _shared(self.arch, self.items.difference(constants))

    @property
    def is_frameless(self) -> bool:
        """Whether sp and every preserved register are the caller's."""
        return self.sp == 0 and entry_state(self.arch).items <= self.items

    @property
    def is_restored(self) -> bool:
        """Whether it would be frameless, had it not freed or added stack arguments."""
        return self.sp is not None and self._displaced <= {"sp"}

    @cached_property
    def lost(self) -> frozenset[str]:
        """Those of sp and the preserved registers that cannot be recovered for the caller."""
        lost = self._displaced.difference(self.saves, ["sp"])
        if lost or self.sp is None:
            return (lost | {"sp"}) - {self.owner(value) for value in self.facts.values()}
        return lost

    @property
    def _displaced(self) -> frozenset[str]:
        """The preserved registers that do not hold the caller's values as they came."""
        return frozenset([cast(str, key) for key, _ in entry_state(self.arch).items - self.items])

    def owner(self, value: Value | None) -> str | None:
        """The register of the caller that a value would recover."""
        if type(value) is Caller:
            return value.register
        return "sp" if type(value) is Stack else self.arch.link if type(value) is Signed else None

    def holders(self, name: str) -> list[str | int]:
        """Where the caller's value of a register is: the best place for a rule comes first."""
        found = [key for key, value in self.facts.items() if self.owner(value) == name]
        slots = sorted((key for key in found if isinstance(key, int)), reverse=True)
        order = [name, self.arch.chain, *sorted(self.arch.preserved), *self.arch.bits, "pc"]
        return [*slots, *sorted((key for key in found if isinstance(key, str)), key=order.index)]

    @cached_property
    def saves(self) -> dict[str, int]:
        """The slot of each register that is saved. Of several, it is the highest."""
        facts, owner = self.facts, self.owner
        return {name: slot for slot in self.slots if (name := owner(facts[slot])) and name != "sp"}

    @cached_property
    def copies(self) -> list[int]:
        """The slots that hold a register which a higher one holds too."""
        if len(self.saves) == len(self.slots):
            return []
        return [
            at for at in self.slots if self.saves.get(self.owner(self.facts[at]) or "", at) != at
        ]

    def without_copies(self, first: dict[str, int]) -> "State":
        """Only the `first` slot of a register is its save. A callee may change any other."""
        owners = {slot: self.owner(self.facts[slot]) for slot in self.slots}
        kept = {name for name, slot in first.items() if owners.get(slot) == name}
        return self.changed(
            {slot: None for slot, name in owners.items() if name in kept and slot != first[name]}
        )

    @cached_property
    def rule(self) -> Rule | None:
        """One rule that recovers the caller from this state, if there is any."""
        if self.lost or (base := self._anchor()) is None:
            return None
        facts, saves, saved = self.facts, self.saves, dict[str, str | int]()
        for name in self.arch.tracked:
            if name in saves:
                saved[name] = saves[name]
            elif (value := facts.get(name)) != (name,) and self.owner(value) != name:
                saved.update((name, holder) for holder in self.holders(name)[:1])
        link, depth = facts[saved.get(self.arch.link, self.arch.link)], -cast(Stack, facts[base])[0]
        if type(link) is Signed and link.modifier != Stack(0):
            return None  # unwinders authenticate with the caller's sp
        if max(map(abs, (depth, *saves.values()))) >= MAX_DISTANCE:
            return None  # it depends on the vector length
        has_depth = base != "sp" and self.sp is not None and abs(self.sp) < MAX_DISTANCE
        return Rule(
            Address(base, depth),
            Saved(saved),
            link.key if type(link) is Signed else None,
            -cast(int, self.sp) if has_depth else None,
        )

    def _anchor(self) -> str | None:
        """The register to count from. One that links the frames stays while sp moves."""
        facts, chain = self.facts, self.arch.chain
        links_frames = type(at := facts.get(chain)) is Stack and facts.get(at.offset) == (chain,)
        if links_frames and chain in self.arch.preserved:
            return chain
        for key in (
            ["sp"] if self.sp is not None and abs(self.sp) < MAX_DISTANCE else self.holders("sp")
        ):
            if isinstance(key, str) and abs(cast(Stack, facts[key]).offset) < MAX_DISTANCE:
                return key
        return None


def state_of(arch: Architecture, facts: Facts) -> State:
    return _shared(arch, frozenset(facts.items()))


@lru_cache(maxsize=1 << 12)
def _shared(arch: Architecture, items: frozenset[Fact]) -> State:
    return State(arch, items)


@cache
def entry_state(arch: Architecture) -> State:
    return state_of(arch, {"sp": Stack(0), **{name: Caller(name) for name in arch.preserved}})


def state_under(arch: Architecture, rule: Rule, sp: int) -> State:
    """The least that a rule promises, for code that starts inside a frame.

    `sp` is its offset from the caller's. That counts only if the rule finds anything through it.
    """
    base, depth = rule.caller_sp
    facts: Facts = {"sp": Vague.VARYING if rule.depth is None else Stack(-rule.depth)}

    def put(place: Location, value: Value) -> None:
        if isinstance(place, str | int):
            facts[place] = value
        elif isinstance(place, Address) and place.base == base:
            facts[place.offset - depth] = value
        elif isinstance(place, Address) and place.base == "sp":
            facts["sp"], facts[place.offset + sp] = Stack(sp), value

    for name in arch.tracked:
        is_signed = rule.key and name == arch.link
        put(
            rule.saved.get(name, name),
            Signed(rule.key, Stack(0)) if rule.key and is_signed else Caller(name),
        )
    put(base, Stack(-depth))
    return state_of(arch, facts)


@lru_cache(maxsize=1 << 10)
def entered_under(arch: Architecture, rule: Rule) -> State:
    """The same for a user's rule, which says itself where sp is, if that is known."""
    by_sp = rule.caller_sp.base == "sp"
    state = state_under(arch, rule, -(rule.caller_sp.offset if by_sp else rule.depth or 0))
    if by_sp or rule.depth is not None:
        return state
    floating = [
        at.offset for at in rule.saved.values() if isinstance(at, Address) and at.base == "sp"
    ]
    return state.changed({"sp": Vague.VARYING, **dict.fromkeys(floating)})


@lru_cache(maxsize=1 << 11)
def join(old: State, new: State) -> State:
    """What holds on both paths. It is `old` itself if that has nothing to give up."""
    lacking = old.items - new.items
    return old.changed({key: _either(value, new.facts.get(key)) for key, value in lacking})


def _either(one: Value, other: Value | None) -> Value | None:
    """What is known of a place that holds different values on two paths."""
    if other is None:
        return None
    if is_on_stack(one) and is_on_stack(other):
        varies = Vague.VARYING in (one, other) and Vague.SOMEWHERE not in (one, other)
        return Vague.VARYING if varies else Vague.SOMEWHERE
    if type(one) is Resume and type(other) is Resume:
        return Resume(one.addresses | other.addresses)
    if isinstance(one, Number | Counter) and isinstance(other, Number | Counter):
        return Counter()
    return Vague.UNSURE if Vague.UNSURE in (one, other) else None
