"""One row of a table of unwind codes, which is read both to decode and to encode."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

from jitunwind._isa.steps import Kind, Step, width

Registers = Callable[[int], tuple[str, ...]]


def fixed(*names: str) -> Registers:
    """The registers of a code that has no register field."""
    return lambda _: names


@dataclass(frozen=True, eq=False)
class Row:
    """One unwind code of a specification.

    In `pattern`, the bits marked `r` select the registers and those marked `n` hold a number.
    (n + `bias`) times `offset` is the step's offset, and times `size` its size. A row that
    `pushes` moves sp by exactly the room that its registers take.
    """

    name: str
    pattern: str
    kind: Kind
    registers: Registers = fixed()  # noqa: RUF009 - a function, so nothing mutable is shared
    offset: int = 0
    size: int = 0
    bias: int = 0
    pushes: bool = False
    scalable: bool = False
    opsize: int = 4

    @cached_property
    def length(self) -> int:
        return len(self.pattern.split())

    @cached_property
    def first_bytes(self) -> frozenset[int]:
        choices = (bit if bit in "01" else "01" for bit in self.pattern[:8])
        return frozenset(int("".join(bits), 2) for bits in product(*choices))

    def matches(self, raw: bytes) -> bool:
        zeros, ones = self._masks["0"], self._masks["1"]
        return int.from_bytes(raw, "big") & (zeros | ones) == ones

    def decode(self, raw: bytes) -> Step:
        value = int.from_bytes(raw, "big")
        registers = self.registers(_gather(value, self._masks["r"]))
        number = _gather(value, self._masks["n"]) + self.bias
        size = sum(map(width, registers)) if self.pushes else number * self.size
        return Step(self.kind, registers, number * self.offset, size, self.scalable)

    def takes(self, registers: tuple[str, ...]) -> bool:
        return registers in self._selectors

    def encode(self, step: Step) -> bytes | None:
        """The code for a step, if this row can say it."""
        if step.kind != self.kind or not self.takes(step.registers):
            return None
        number = step.offset // self.offset if self.offset else step.size // (self.size or 1)
        value = self._masks["1"] | _scatter(self._selectors[step.registers], self._masks["r"])
        raw = (value | _scatter(number - self.bias, self._masks["n"])).to_bytes(self.length, "big")
        # Reading it back catches every number that is out of range or misaligned.
        return raw if self.decode(raw) == step else None

    @cached_property
    def _masks(self) -> dict[str, int]:
        bits = self.pattern.replace(" ", "")[::-1]
        return {mark: sum(1 << n for n, at in enumerate(bits) if at == mark) for mark in "01rn"}

    @cached_property
    def _selectors(self) -> dict[tuple[str, ...], int]:
        return {self.registers(field): field for field in range(1 << self.pattern.count("r"))}


def _gather(value: int, mask: int) -> int:
    """The bits of a value that a mask selects, side by side."""
    gathered = 0
    for run, distance in _runs(mask):
        gathered |= (value & run) >> distance
    return gathered


def _scatter(value: int, mask: int) -> int:
    scattered = 0
    for run, distance in _runs(mask):
        scattered |= value << distance & run
    return scattered


@cache
def _runs(mask: int) -> list[tuple[int, int]]:
    """Each run of ones in a mask, and how many zeros lie below it."""
    runs: dict[int, int] = {}
    for rank, place in enumerate(n for n in range(mask.bit_length()) if mask >> n & 1):
        runs[place - rank] = runs.get(place - rank, 0) | 1 << place
    return [(run, distance) for distance, run in runs.items()]
