"""A frame is a stack of layers, each with the instructions that build it and those that remove it.

A layer can be added at any point of any path, and an exit removes all that are there.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Layer(NamedTuple):
    build: list[str]
    remove: list[str]


@dataclass(frozen=True)
class Frame:
    layers: tuple[Layer, ...] = ()
    saved: frozenset[str] = frozenset()
    busy: frozenset[str] = frozenset()  # registers that the frame itself needs
    depth: int | None = 0  # of sp below the caller's, if it is fixed
    pointer: tuple[str, int] | None = None  # the frame pointer and its depth
    has_record: bool = False  # the frame pointer points at its own saved value and the link's
    has_late_save: bool = False  # one that follows the setting of the frame pointer
    may_call: bool = True  # False while a caller's value is in a register that calls destroy

    def plus(self, build, remove, *, grows=0, saves=(), uses=(), **changes):
        return replace(
            self,
            layers=(*self.layers, Layer(build, remove)),
            saved=self.saved | {*saves},
            busy=self.busy | {*uses},
            **{"depth": None if self.depth is None else self.depth + grows} | changes,
        )
