"""What is left of a program once its names are resolved and its shorthands are expanded."""

from __future__ import annotations

from dataclasses import dataclass, field

from .reader import Atom


@dataclass(eq=False)
class Variable:
    """A local. It never changes after it is bound."""

    name: str


@dataclass
class Constant:
    value: Atom | tuple[()] | None  # () is the empty list, and None the unspecified value


@dataclass
class Global:
    name: str
    index: int
    line: int


@dataclass
class Assign:
    target: Global
    value: Node


@dataclass
class If:
    test: Node
    then: Node
    otherwise: Node


@dataclass
class Let:
    bindings: list[tuple[Variable, Node]]
    body: Node


@dataclass
class Begin:
    steps: list[Node]


@dataclass
class Call:
    function: Function
    arguments: list[Node]
    line: int


@dataclass
class Primitive:
    name: str
    arguments: list[Node]
    line: int


@dataclass
class Guard:
    """`handler` runs if `body` raises. `ticket` lets it raise again with the first backtrace."""

    body: Node
    raised: Variable
    ticket: Variable
    handler: Node


@dataclass
class Protect:
    body: Node
    cleanup: Node
    line: int


Node = Variable | Constant | Global | Assign | If | Let | Begin | Call | Primitive | Guard | Protect


@dataclass(eq=False)
class Function:
    name: str
    line: int
    parameters: list[Variable] = field(default_factory=list)
    # There are no closures: a local function takes the locals around it as further arguments.
    captured: list[Variable] = field(default_factory=list)
    body: Node = field(default_factory=lambda: Constant(None))
    is_top_level: bool = False
    makes_vectors: bool = False
    has_funclets: bool = False
