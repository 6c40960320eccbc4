"""Turns metadata records into a graph of nodes, by the table of kinds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from jitunwind._isa.fields import signed
from jitunwind.debug._dxil.bitstream import Record
from jitunwind.debug._dxil.kinds import KINDS, TUPLE, Kind
from jitunwind.debug._dxil.values import Value, Values

_STRING, _VALUE, _TUPLE, _DISTINCT_TUPLE = 1, 2, 3, 5
_UNNUMBERED = (4, 6, 10)  # named metadata, and the names of attachments
_KINDS_BY_NAME = {kind.name: kind for kind in (*KINDS.values(), TUPLE)}


def u32(number: int) -> int:
    return number & 0xFFFF_FFFF


def column(number: int) -> int:
    """LLVM has 16 bits for the column of a location, and takes a wider one as unknown."""
    return u32(number) if u32(number) < 1 << 16 else 0


_NUMBER_ENCODINGS: dict[str, Callable[[int], int]] = {
    "bool": bool,
    "u32": u32,
    "u64": int,
    "column": column,
    "i64": lambda number: signed(number, 64),
    "rotated": lambda number: ~(number >> 1) if number & 1 else number >> 1,
}
_LIST_ENCODINGS = ("numbers", "references")  # these take the rest of the record


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """A node of a shader's metadata.

    Nodes form cycles, so they compare and hash by identity, and those of two `read` calls are never
    equal. A *reference* is a `Node`, a string, a `Value` or `None`.

    Attributes:
        id: Its position among the file's metadata. dxc's listing numbers nodes in another order.
        kind: One of LLVM 3.7's 22 kinds of debug node, such as `"DISubprogram"`. Or `"MDTuple"` for
            a plain list, which is not in `DebugInfo.nodes` and is reached only through fields.
        distinct: Whether LLVM keeps it apart from other nodes with the same contents.
        fields: Every field of the kind, under its name in dxc's listing. Tags, flags and encodings
            are numbers.
    """

    id: int
    kind: str
    distinct: bool
    fields: Mapping[str, Any]

    @property
    def operands(self) -> tuple[Node | str | Value | None, ...]:
        """Its references in LLVM's order, with `None` for a null. For an `MDTuple`, its items."""
        operands: list[Node | str | Value | None] = []
        for name in _KINDS_BY_NAME[self.kind].operands.split():
            value = self.fields.get(name.removesuffix("?"))
            if isinstance(value, tuple):
                operands += value
            elif value is not None or not name.endswith("?"):
                operands.append(value)
        return tuple(operands)

    @property
    def scope(self) -> Node | str | Value | None:
        """What encloses a location, a local variable, a lexical block or a subprogram.

        It is `None` for the other kinds, even those that have `fields["scope"]`.
        """
        return self.fields["scope"] if _KINDS_BY_NAME[self.kind].scoped else None

    def __repr__(self) -> str:
        name = self.fields.get("name")
        return f"<{self.kind} !{self.id}{f' {name!r}' if isinstance(name, str) else ''}>"


class Metadata:
    """The strings, values and nodes that records can refer to at this point of the module."""

    def __init__(self, values: Values) -> None:
        self.nodes: list[Node] = []
        self.visible: list[Node | str | Value] = []
        self._values = values
        self._next_id = 0  # unlike the indexes of `visible`, not reused by the next function

    def add(self, records: Iterable[Record]) -> None:
        # References may point forwards, so every node exists before any gets its fields.
        unfilled: list[tuple[Kind, Record, dict[str, Any]]] = []
        for record in records:
            if record.code in _UNNUMBERED:
                continue
            if record.code == _STRING:
                self.visible.append(record.text())
            elif record.code == _VALUE:
                self.visible.append(self._values[record.number(1)])
            else:
                kind, distinct = _identify(record)
                fields: dict[str, Any] = {}
                node = Node(self._next_id, kind.name, distinct, MappingProxyType(fields))
                self.visible.append(node)
                if kind is not TUPLE:
                    self.nodes.append(node)
                unfilled.append((kind, record, fields))
            self._next_id += 1
        for kind, record, fields in unfilled:
            fields.update(self._fields(kind, record))

    def reference(self, stored: int, record: Record) -> Node | str | Value | None:
        """A reference is stored as the id plus one, which leaves 0 for null."""
        if stored > len(self.visible):
            raise record.error(
                f"a reference to metadata {stored - 1}, but there are only {len(self.visible)}"
            )
        return self.visible[stored - 1] if stored else None

    def _fields(self, kind: Kind, record: Record) -> Iterator[tuple[str, object]]:
        layout = [field.partition(":")[::2] for field in kind.fields.split()]
        first = 0 if kind is TUPLE else 1
        _check_length(kind, record, first + len(layout), layout[-1][1] in _LIST_ENCODINGS)
        for index, (name, encoding) in enumerate(layout, first):
            rest = record.numbers[index:]
            number = rest[0] if rest else 0
            if encoding in _NUMBER_ENCODINGS:
                yield name, _NUMBER_ENCODINGS[encoding](number)
            elif encoding == "numbers":
                yield name, tuple(rest)
            elif encoding == "references":
                yield name, tuple(self.reference(each, record) for each in rest)
            elif encoding in ("u16", "zero"):
                if number > (0xFFFF if encoding == "u16" else 0):
                    raise record.error(f"a {kind.name} has the unknown {name} {number}")
                if encoding == "u16":
                    yield name, number
            else:  # an "id" cannot be null, and is stored as it is
                yield name, self.reference(number + (encoding == "id"), record)


def _identify(record: Record) -> tuple[Kind, bool]:
    """The kind of a node, and whether it is distinct."""
    if record.code in (_TUPLE, _DISTINCT_TUPLE):
        return TUPLE, record.code == _DISTINCT_TUPLE
    if record.code not in KINDS:
        raise record.error(f"metadata record {record.code} is not one that dxc writes")
    return KINDS[record.code], any(record.numbers[:1])


def _check_length(kind: Kind, record: Record, usual: int, ends_in_list: bool) -> None:
    found, lengths = len(record.numbers), kind.lengths or (usual,)
    if ends_in_list:
        fits, wanted = found >= usual - 1, f"at least {usual - 1}"
    else:
        fits, wanted = found in lengths, " or ".join(map(str, lengths))
    if not fits:
        raise record.error(f"a {kind.name} record has {found} operands, but needs {wanted}")
