"""The parts of a program whose bytes or size depend on where labels end up."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jitunwind._asm.expressions import Expression, Symbol, Value, evaluate
from jitunwind._asm.marks import Mark
from jitunwind._asm.syntax import Statement, quote
from jitunwind._errors import UnwindError

_ADDRESS_RELOCATIONS = {4: "ADDR32", 8: "ADDR64"}

# Takes a piece, a symbol whose address only a linker knows, an addend and the kind of COFF
# relocation ("" if there is none). Returns the number that the piece holds until it is linked.
Relocate = Callable[["Piece", Symbol, int, str], int]


class Piece(ABC):
    """Bytes that wait for the layout. The placeholder holds room for their largest size."""

    __slots__ = ("expression", "mark", "room", "size", "statement")
    expression: Expression  # what its bytes depend on
    mark: Mark
    room: int
    size: int
    statement: Statement

    @property
    def can_shrink(self) -> bool:
        return False

    @property
    def symbols(self) -> list[Symbol]:
        return [item for item in self.expression if isinstance(item, Symbol)]

    def shrink(self) -> None:  # noqa: B027 (most pieces have one size)
        """Take the smallest size, as the start of a layout."""

    def size_at(self, address: int) -> int:
        return self.size

    def grow(self) -> bool:
        """Take a larger size if the present one does not reach, and say so."""
        return False

    @abstractmethod
    def placeholder(self) -> bytes: ...

    @abstractmethod
    def encode(self, relocate: Relocate) -> bytes: ...


class Encoding(NamedTuple):
    """One encoding of a pc-relative instruction."""

    size: int
    reach: range  # the displacements that it can hold
    encode: Callable[[int], bytes]
    relocation: str = ""


def signed(bits: int, scale: int) -> range:
    return range(-scale << (bits - 1), scale << (bits - 1), scale)


class Reference(Piece):
    """A branch, an address or a literal load. Its forms go from the shortest to the longest."""

    __slots__ = ("_form", "_forms", "_origin", "is_jump")

    def __init__(
        self,
        target: Expression,
        forms: tuple[Encoding, ...],
        origin: Callable[[int], int],
        *,
        is_jump: bool = False,
    ) -> None:
        """`origin` maps the instruction's address to the one that displacements count from."""
        self.expression, self._forms, self._origin = target, forms, origin
        self.is_jump = is_jump  # whether it could be the tail branch of an epilog
        self._take(forms[-1])

    @property
    def can_shrink(self) -> bool:
        return len(self._forms) > 1

    def pin(self) -> None:
        self._forms = (self._form,)

    def settle(self, singly: bool) -> None:
        """Keep to the longest form that is one instruction, unless two may reach much further."""
        single = next(form for form in reversed(self._forms) if form.size <= 4)
        self._take(single if singly or single.reach.stop >= 1 << 20 else self._forms[-1])
        self.pin()

    def settle_if_backward(self, position: int) -> None:
        """Become short at once if the label is behind and near: it can only come nearer."""
        label, *rest = self.expression
        if isinstance(label, Symbol) and label.mark and not rest:
            displacement = label.mark.position - self._origin(position)
            if displacement in self._forms[0].reach:
                self.shrink()
                self.pin()

    def shrink(self) -> None:
        self._take(self._forms[0])

    def grow(self) -> bool:
        if self._form is self._forms[-1]:
            return False
        displacement = self._displacement(evaluate(self.expression))
        if isinstance(displacement, int) and displacement in self._form.reach:
            return False
        self._take(self._forms[-1])
        return True

    def placeholder(self) -> bytes:
        return self._form.encode(0)

    def encode(self, relocate: Relocate) -> bytes:
        value, form = evaluate(self.expression), self._form
        displacement = self._displacement(value)
        if isinstance(displacement, Symbol):
            displacement = relocate(self, displacement, value.number, form.relocation)
            if displacement and form.relocation.startswith("BRANCH"):
                raise UnwindError("a branch that needs a relocation must go straight to a symbol")
        if displacement % form.reach.step:
            raise UnwindError(f"the target is not aligned to {form.reach.step} bytes")
        if displacement not in form.reach:
            raise UnwindError(
                f"the target is {displacement} bytes away, and this instruction reaches "
                f"from {form.reach[0]} to {form.reach[-1]}"
            )
        return form.encode(displacement)

    def destination(self) -> int | None:
        """The offset that it refers to, unless that is left to a linker."""
        displacement = self._displacement(evaluate(self.expression))
        origin = self._origin(self.mark.offset)
        return origin + displacement if isinstance(displacement, int) else None

    def _take(self, form: Encoding) -> None:
        self._form, self.size = form, form.size

    def _displacement(self, value: Value) -> int | Symbol:
        """The displacement, or else the symbol that needs a relocation."""
        number, symbol = value
        if symbol is None:
            return number  # llvm-mc reads a plain number as a displacement
        # Like llvm-mc, leave references to COFF functions to the linker, which may redirect them.
        if symbol.mark is None or symbol.mark.layout is not self.mark.layout or symbol.is_function:
            return symbol
        return symbol.mark.offset + number - self._origin(self.mark.offset)


class Fixup(Piece):
    """Data or an instruction of a fixed size, holding a value that is not known yet."""

    __slots__ = ("_encode", "_relocation")

    def __init__(
        self, value: Expression, encode: Callable[[int], bytes], size: int, relocation: str = ""
    ) -> None:
        self.expression, self._encode, self.size, self._relocation = value, encode, size, relocation

    def placeholder(self) -> bytes:
        try:
            return self._encode(0)
        except UnwindError:  # the real value may be valid where zero is not
            return bytes(self.size)

    def encode(self, relocate: Relocate) -> bytes:
        number, symbol = evaluate(self.expression)
        if symbol:
            number = relocate(self, symbol, number, self._relocation)
        return self._encode(number)


def pack(size: int, number: int) -> bytes:
    if not -(1 << (8 * size - 1)) <= number < 1 << 8 * size:
        raise UnwindError(f"{number} does not fit in {8 * size} bits")
    return (number % (1 << 8 * size)).to_bytes(size, "little")


def data_fixup(value: Expression, size: int, relocation: str = "") -> Fixup:
    """An integer of this many bytes. Unless a relocation is given, a symbol means its address."""
    return Fixup(value, partial(pack, size), size, relocation or _ADDRESS_RELOCATIONS.get(size, ""))


class Padding(Piece):
    """What an alignment directive inserts, once its address is known."""

    __slots__ = ("_alignment", "_fill", "_limit")

    def __init__(self, alignment: int, fill: Callable[[int], bytes], limit: int, size: int) -> None:
        self._alignment, self._fill, self._limit = alignment, fill, limit
        self.expression, self.size = (), size

    @property
    def can_shrink(self) -> bool:
        return True

    def size_at(self, address: int) -> int:
        size = -address % self._alignment
        return size if size <= self._limit else 0

    def placeholder(self) -> bytes:
        return self._fill(self.size)

    def encode(self, relocate: Relocate) -> bytes:
        return self._fill(self.size)


def unresolved(symbol: Symbol) -> UnwindError:
    """The error for a symbol whose address is needed where no linker can supply it."""
    if not symbol.is_defined:
        return UnwindError(f"{quote(symbol.name)} is not defined")
    return UnwindError(
        f"the address of {quote(symbol.name)} is not known until the code is linked or loaded; "
        "use a distance between two labels, or adr"
    )
