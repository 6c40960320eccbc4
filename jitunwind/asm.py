"""An emitter for assembly text. It needs keystone, which the rest of jitunwind does not."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import lru_cache
from typing import NoReturn

from jitunwind._asm import syntax
from jitunwind._asm.expressions import Symbol
from jitunwind._asm.interpreter import Interpreter
from jitunwind._asm.marks import Mark
from jitunwind._asm.pieces import Piece, unresolved
from jitunwind._asm.streamer import Streamer
from jitunwind._errors import UnwindError

__all__ = ["Assembler"]

_LONGEST_CACHED_TEXT = 200


class Assembler:
    """Assembles ARM64 or Thumb-2 text, and serves as the `Emitter` of an `UnwindInfo`.

    Branches to labels start in their long form and shrink at `finish`, so call that before
    `UnwindInfo.allocate`. A call that raises `UnwindError` changes nothing.
    """

    __slots__ = ("_code", "_interpreter", "_out", "_section")

    def __init__(self, arch: str) -> None:
        self._out = _JitStreamer(arch)
        self._interpreter = Interpreter(self._out)
        self._section = self._out.section
        self._code: bytes | None = None

    def emit(self, text: str, /) -> None:
        """Append statements: instructions, labels and data directives, as llvm-mc reads them."""
        self._check_open()
        if not isinstance(text, str):
            raise UnwindError(f"emit takes text, not {type(text).__name__}; write takes bytes")
        with self._out:
            self._interpreter.run(_statements(self._out.arch, text))

    def write(self, data: bytes | bytearray | memoryview, /) -> None:
        """Append machine code or data as it is."""
        self._check_open()
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UnwindError(f"write takes bytes, not {type(data).__name__}; emit takes text")
        if self._out.slots:
            raise UnwindError("inside an IT block, emit raw instructions with .inst")
        self._out.append(bytes(data))

    def finish(self) -> bytes:
        """Shrink the branches, resolve the labels and return the code. Offsets are now exact."""
        if self._code is None:
            with self._out:
                self._interpreter.close(self._section)
                self._section.lay_out(self._interpreter.blame)
                self._code = self._section.encode(self._interpreter.blame, _refuse_relocation)
        return self._code

    def label(self, name: str, /) -> Mark:
        """The mark of a label that has been emitted."""
        symbol = self._out.symbols.find(name) if isinstance(name, str) else None
        if symbol is None or symbol.mark is None:
            raise UnwindError(f"{name!r} is not a label")
        return symbol.mark

    def location(self) -> Mark:
        """The mark of the place where the next statement will go."""
        return self._section.here()

    def offset(self, mark: Mark, /) -> int:
        """The byte offset of a mark: an upper bound before `finish`, and exact after it."""
        return self._own(mark).offset

    def is_final(self, start: Mark, end: Mark, /) -> bool:
        """Whether the code is finished, or nothing between two marks can shrink."""
        return self._own(start).distance_to(self._own(end)) is not None

    def read(self, start: int, end: int, /) -> bytes:
        """The bytes between two present offsets. A branch that is read alone keeps its size."""
        return self._section.read(start, end) if self._code is None else self._code[start:end]

    def settle_from(self, start: int, singly: bool, /) -> None:
        """Give each branch or load from an offset on a size that it will keep.

        With `singly`, each becomes one instruction, even where that does not reach as far.
        """
        if self._code is None:
            self._section.settle(start, singly)

    def cuts(self, start: Mark, end: Mark, /) -> Sequence[Mark]:
        """The places between two marks where a fragment may begin."""
        return self._section.cuts(self._own(start), self._own(end))

    def _own(self, mark: Mark) -> Mark:
        if not isinstance(mark, Mark) or mark.layout is not self._section.layout:
            raise UnwindError("expected a mark from this assembler's location() or label()")
        return mark

    def _check_open(self) -> None:
        if self._code is not None:
            raise UnwindError("the code is finished; use a new Assembler for more")


class _JitStreamer(Streamer):
    """As a context manager, it takes back whatever a failed step has done."""

    far_branches = True

    def __reduce__(self) -> NoReturn:
        raise UnwindError("an Assembler cannot be pickled: pickle its code and the blocks instead")

    def __deepcopy__(self, memo: dict[int, object]) -> "_JitStreamer":
        other = memo[id(self)] = object.__new__(_JitStreamer)
        vars(other).update(deepcopy(vars(self), memo))
        return other

    def __enter__(self) -> None:
        section = self.section
        self._before = section.here(), self.slots, section.literals, len(section.literals)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.symbols.commit()
            return
        mark, self.slots, literals, count = self._before
        while len(literals) > count:
            literals.popitem()
        self.section.literals = literals
        self.section.truncate(mark)
        self.size = mark.position
        self.symbols.roll_back()


def _statements(arch: str, text: str) -> Iterable[syntax.Statement]:
    if len(text) > _LONGEST_CACHED_TEXT:
        return syntax.statements(arch, text)
    return _cached_statements(arch, text)


@lru_cache(maxsize=4096)
def _cached_statements(arch: str, text: str) -> tuple[syntax.Statement, ...]:
    return tuple(syntax.statements(arch, text))


def _refuse_relocation(piece: Piece, symbol: Symbol, addend: int, kind: str) -> NoReturn:
    raise unresolved(symbol)
