"""Reads and writes the custom debug info that Roslyn attaches to a method in a Windows PDB.

`import jitunwind` does not load this module. The format's only specification is Roslyn's own
reader, `CustomDebugInfoReader.cs`, in
https://github.com/dotnet/roslyn/tree/main/src/Dependencies/CodeAnalysis.Debugging

A method's *blob* is a list of records, each with a `kind` and a `kind_name`. Kinds 5 and 8 decode
to `DynamicLocals` and `TupleNames`, and any other to a `RawRecord`.

The classes are frozen. They take any sequence and keep it as a tuple, and raise `UnwindError` for
an item of the wrong type. Names and ranges are checked only by `CustomDebugInfo.encode`.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jitunwind._errors import UnwindError
from jitunwind.debug import _symbols
from jitunwind.debug._pdb import Pdb
from jitunwind.debug._reader import Reader, as_bytes

__all__ = [
    "CustomDebugInfo",
    "DynamicLocal",
    "DynamicLocals",
    "Method",
    "RawRecord",
    "TupleLocal",
    "TupleNames",
    "read_pdb",
]

_VERSION = 4
_USING_GROUPS, _FORWARD_TO_METHOD, _FORWARD_TO_MODULE, _HOISTED_SCOPES, _STATE_MACHINE = range(5)
_DYNAMIC_LOCALS, _TUPLE_NAMES = 5, 8
_KIND_NAMES = (
    "using groups",
    "forward to method",
    "forward to module",
    "hoisted local scopes",
    "state machine name",
    "dynamic locals",
    "edit-and-continue local slots",
    "edit-and-continue lambdas",
    "tuple names",
    "edit-and-continue states",
)
_LAST_KIND_WITHOUT_PAD_COUNT = 5
_MAX_RECORDS = 0xFF
_MAX_FLAGS = _NAME_UNITS = 64

_HEADER = struct.Struct("<BB2x")  # version, record count
_RECORD_HEADER = struct.Struct("<BBxBI")  # version, kind, pad count, size with the header
_COUNT = struct.Struct("<I")
_DYNAMIC_LOCAL = struct.Struct(f"<{_MAX_FLAGS}sii{2 * _NAME_UNITS}s")  # flags, count, slot, name
_TUPLE_PLACE = struct.Struct("<iII")  # slot, scope start, scope end


@dataclass(frozen=True, slots=True)
class DynamicLocal:
    """A local whose type mentions `dynamic`.

    Attributes:
        name: Of fewer than 64 UTF-16 units.
        slot: Its index among the method's locals. A negative one is written as 0, as by Roslyn.
        flags: For each part of the type, whether it is `dynamic`. There are 1 to 64, but early
            compilers wrote none for a local that did not fit.
    """

    name: str
    slot: int
    flags: Sequence[bool]

    def __post_init__(self) -> None:
        _keep_as_tuple(self, "flags", int)


@dataclass(frozen=True, slots=True)
class DynamicLocals:
    """The record of the locals whose type mentions `dynamic`.

    Attributes:
        kind: 5.
        kind_name: `"dynamic locals"`.
        locals: A `DynamicLocal` for each.
    """

    kind: ClassVar[int] = _DYNAMIC_LOCALS
    kind_name: ClassVar[str] = _KIND_NAMES[_DYNAMIC_LOCALS]
    locals: Sequence[DynamicLocal]

    def __post_init__(self) -> None:
        _keep_as_tuple(self, "locals", DynamicLocal)


@dataclass(frozen=True, slots=True)
class TupleLocal:
    """A local whose type has tuples with named elements.

    Attributes:
        name: The local's name.
        slot: Its index among the method's locals, or -1 for a constant.
        element_names: The name of each element, or `None` for one without. `""` is not a name.
        scope_start: The IL offset where its scope starts.
        scope_end: The IL offset where its scope ends.
    """

    name: str
    slot: int
    element_names: Sequence[str | None]
    scope_start: int = 0
    scope_end: int = 0

    def __post_init__(self) -> None:
        _keep_as_tuple(self, "element_names", str, type(None))


@dataclass(frozen=True, slots=True)
class TupleNames:
    """The record of the locals whose type has tuples with named elements.

    Attributes:
        kind: 8.
        kind_name: `"tuple names"`.
        locals: A `TupleLocal` for each.
    """

    kind: ClassVar[int] = _TUPLE_NAMES
    kind_name: ClassVar[str] = _KIND_NAMES[_TUPLE_NAMES]
    locals: Sequence[TupleLocal]

    def __post_init__(self) -> None:
        _keep_as_tuple(self, "locals", TupleLocal)


@dataclass(frozen=True, slots=True)
class RawRecord:
    """A record of any kind but 5 and 8, kept as bytes.

    Attributes:
        kind: From 0 to 255.
        body: What follows the record's header. It is written padded to four bytes. Only kinds above
            5 store the amount, so a decoded body of kinds 0 to 4 includes its padding.

    Raises:
        UnwindError: The kind is 5 or 8, or the body is not bytes.
    """

    kind: int
    body: bytes

    def __post_init__(self) -> None:
        if not isinstance(self.body, bytes | bytearray | memoryview):
            raise UnwindError(f"a RawRecord's body must be bytes, not {type(self.body).__name__}")
        if self.kind in (_DYNAMIC_LOCALS, _TUPLE_NAMES):
            raise UnwindError(f"kind {self.kind} is DynamicLocals or TupleNames, not a RawRecord")
        object.__setattr__(self, "body", bytes(self.body))

    @property
    def kind_name(self) -> str:
        """What the kind is called, such as `"using groups"`, or `"unknown"` above 9."""
        return _KIND_NAMES[self.kind] if self.kind in range(len(_KIND_NAMES)) else "unknown"

    @property
    def value(self) -> Any:
        """What the body says, which depends on the kind.

        - 0, using groups: the number of imports in each enclosing namespace, from the inside out.
        - 1 and 2, forward to method or module: the token of the method that has the imports.
        - 3, hoisted local scopes: IL offsets `(start, end)` for each local, without the end.
          `(0, 0)` is no scope.
        - 4, state machine name: the name.
        - 6, 7 and 9, the maps for edit and continue, and unknown kinds: `None`.

        Raises:
            UnwindError: The body is too short for its kind or its count.
        """
        reader = Reader(self.body + bytes(-len(self.body) % 4), self.kind_name)
        if self.kind == _USING_GROUPS:
            return tuple(reader.number(2) for _ in reader.count(2))
        if self.kind in (_FORWARD_TO_METHOD, _FORWARD_TO_MODULE):
            return reader.number()
        if self.kind == _HOISTED_SCOPES:
            # The stored end is the last offset inside. A local without a scope has two zeros.
            stored = ((reader.number(), reader.number()) for _ in reader.count())
            return tuple((start, end + 1 if start or end else 0) for start, end in stored)
        if self.kind == _STATE_MACHINE:
            return _utf16_name(reader.take(reader.left))
        return None


@dataclass(frozen=True, slots=True)
class CustomDebugInfo:
    """The custom debug info of one method.

    Attributes:
        records: In the order of the blob.
    """

    records: Sequence[DynamicLocals | TupleNames | RawRecord]

    def __post_init__(self) -> None:
        _keep_as_tuple(self, "records", DynamicLocals, TupleNames, RawRecord)

    @classmethod
    def decode(cls, data: bytes | bytearray | memoryview) -> CustomDebugInfo:
        """Reads the blob in `data`.

        It accepts what Roslyn's reader accepts, and so ignores reserved bytes, padding and a tail
        too short for a record. So `encode` need not give the same bytes back, and refuses a local
        that today's Roslyn would not write.

        Raises:
            UnwindError: The blob is cut short or damaged. Or, unlike in Roslyn, its version is not
                4, it counts more items than follow, or it has over 255 records.
        """
        reader = Reader(as_bytes(data, "a blob"), "header")
        version, count = reader.unpack(_HEADER)
        if version != _VERSION:
            raise reader.error(f"the version is {version}, not {_VERSION}")
        records: list[DynamicLocals | TupleNames | RawRecord] = []
        while len(records) < count or reader.left >= _RECORD_HEADER.size:
            if len(records) == _MAX_RECORDS:
                raise UnwindError(f"over {_MAX_RECORDS} records follow", place="header")
            records.append(_read_record(reader, len(records)))
        return cls(records)

    def encode(self) -> bytes:
        """Returns the blob.

        Raises:
            UnwindError: There are over 255 records, a number does not fit its field, a name has a
                NUL or a lone surrogate, or an element's name is `""`. Or a `DynamicLocal` has too
                long a name, no flags or too many, where Roslyn would leave it out.
        """
        _check_range("the record count", len(self.records), 0, _MAX_RECORDS, "header")
        records = (_write_record(each, f"record {i}") for i, each in enumerate(self.records))
        return _HEADER.pack(_VERSION, len(self.records)) + b"".join(records)


@dataclass(frozen=True, slots=True)
class Method:
    """A .NET method of a Windows PDB.

    Attributes:
        token: Its metadata token in the assembly.
        module: The PDB's module that holds it. C# and Visual Basic name that after the type that
            declares the method.
        name: Its name, without the type's.
        blob: Its encoded custom debug info, or `None`.
    """

    token: int
    module: str
    name: str
    blob: bytes | None

    @property
    def custom_debug_info(self) -> CustomDebugInfo:
        """The decoded blob. A method without one has no records.

        It is decoded on each use, so that one damaged blob does not hide the other methods.

        Raises:
            UnwindError: `CustomDebugInfo.decode` refuses the blob.
        """
        return CustomDebugInfo(()) if self.blob is None else CustomDebugInfo.decode(self.blob)


def read_pdb(data: bytes | bytearray | memoryview) -> tuple[Method, ...]:
    """Returns the .NET methods of a Windows PDB, in the order of the file.

    Args:
        data: The bytes of the PDB. Nothing checks that it belongs to your assembly.

    Raises:
        UnwindError: The PDB is portable, or has no .NET method. Or it is cut short or damaged. A
            PDB that uses a block twice is refused, so none can describe more bytes than it has.
    """
    data = as_bytes(data, "a PDB")
    if methods := tuple(Method(*fields) for fields in _symbols.methods(Pdb(data))):
        return methods
    if Pdb(data).take_shader():  # afresh, since a module may have taken that stream
        raise UnwindError("it is the PDB of a shader, which `dxil.read` takes")
    raise UnwindError("the PDB has no .NET method and no shader; unwind info is in the image")


def _keep_as_tuple(owner: object, field: str, *kinds: type) -> None:
    """So that a record stays as it was given, and equals the one that is read back."""
    given = getattr(owner, field)
    items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if items is None or not all(isinstance(item, kinds) for item in items):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise UnwindError(f"{field} must be a list of {names}", place=type(owner).__name__)
    object.__setattr__(owner, field, items)


def _write_record(record: DynamicLocals | TupleNames | RawRecord, place: str) -> bytes:
    if isinstance(record, DynamicLocals):
        kind, body = _DYNAMIC_LOCALS, _counted([_write_dynamic(x, place) for x in record.locals])
    elif isinstance(record, TupleNames):
        kind, body = _TUPLE_NAMES, _counted([_write_tuple(x, place) for x in record.locals])
    else:
        kind, body = record.kind, record.body
        _check_range("the kind", kind, 0, 0xFF, place)
    padding = -len(body) % 4
    size = _RECORD_HEADER.size + len(body) + padding
    _check_range("the size", size, 0, 0xFFFF_FFFF, place)
    pad_count = padding if kind > _LAST_KIND_WITHOUT_PAD_COUNT else 0
    return _RECORD_HEADER.pack(_VERSION, kind, pad_count, size) + body + bytes(padding)


def _counted(items: list[bytes]) -> bytes:
    return _COUNT.pack(len(items)) + b"".join(items)


def _write_dynamic(local: DynamicLocal, record: str) -> bytes:
    place = f"{record}, dynamic local {local.name!r}"
    name = _write_name(local.name, "utf-16-le", place)
    _check_range("the name's length in UTF-16 units", len(name) // 2, 0, _NAME_UNITS - 1, place)
    _check_range("the flag count", len(local.flags), 1, _MAX_FLAGS, place)
    _check_range("the slot", local.slot, -(1 << 31), (1 << 31) - 1, place)
    flags = bytes(map(bool, local.flags))
    return _DYNAMIC_LOCAL.pack(flags, len(flags), max(local.slot, 0), name)


def _write_tuple(local: TupleLocal, record: str) -> bytes:
    place = f"{record}, tuple local {local.name!r}"
    if "" in local.element_names:
        raise UnwindError("give a list of element names, with None for an empty one", place=place)
    _check_range("the slot", local.slot, -(1 << 31), (1 << 31) - 1, place)
    _check_range("the scope's start", local.scope_start, 0, 0xFFFF_FFFF, place)
    _check_range("the scope's end", local.scope_end, 0, 0xFFFF_FFFF, place)
    elements = [_write_name(name or "", "utf-8", place) + b"\0" for name in local.element_names]
    where = _TUPLE_PLACE.pack(local.slot, local.scope_start, local.scope_end)
    return _counted(elements) + where + _write_name(local.name, "utf-8", place) + b"\0"


def _write_name(name: str, encoding: str, place: str) -> bytes:
    if not isinstance(name, str) or "\0" in name:
        raise UnwindError(f"a name must be a string without NUL, not {name!r}", place=place)
    try:
        return name.encode(encoding)
    except UnicodeEncodeError:
        raise UnwindError(f"the name {name!r} has a lone surrogate", place=place) from None


def _check_range(what: str, value: int, least: int, most: int, place: str) -> None:
    if not (isinstance(value, int) and least <= value <= most):
        raise UnwindError(f"{what} is {value!r}, but must be {least} to {most}", place=place)


def _read_record(reader: Reader, index: int) -> DynamicLocals | TupleNames | RawRecord:
    reader.place = f"record {index}"
    _version, kind, pad_count, size = reader.unpack(_RECORD_HEADER)
    if size < _RECORD_HEADER.size:
        raise reader.error(f"the size is {size}, but its header alone has {_RECORD_HEADER.size}")
    padded = reader.take(size - _RECORD_HEADER.size)
    if kind == _DYNAMIC_LOCALS:
        items = Reader(padded, reader.place)
        return DynamicLocals(tuple(_read_dynamic(items) for _ in items.count()))
    most = min(3, len(padded))
    if _LAST_KIND_WITHOUT_PAD_COUNT < kind <= _TUPLE_NAMES:
        _check_range("the pad count", pad_count, 0, most, reader.place)
    elif pad_count > most or not padded.endswith(bytes(pad_count)):
        pad_count = 0  # Roslyn ignores it for these kinds, since old compilers left junk there
    body = padded[: len(padded) - pad_count]
    if kind == _TUPLE_NAMES:
        items = Reader(body, reader.place)
        return TupleNames(tuple(_read_tuple(items) for _ in items.count()))
    return RawRecord(kind, body)


def _read_dynamic(reader: Reader) -> DynamicLocal:
    flags, count, slot, units = reader.unpack(_DYNAMIC_LOCAL)
    if count < 0:
        raise reader.error(f"the flag count is {count}")
    return DynamicLocal(_utf16_name(units), slot, tuple(map(bool, flags[:count])))


def _read_tuple(reader: Reader) -> TupleLocal:
    element_names = tuple(reader.utf8_name() or None for _ in reader.count())
    slot, scope_start, scope_end = reader.unpack(_TUPLE_PLACE)
    return TupleLocal(reader.utf8_name(), slot, element_names, scope_start, scope_end)


def _utf16_name(units: bytes) -> str:
    """A name that fills its room has no terminator."""
    return units.decode("utf-16-le", "surrogatepass").partition("\0")[0]
