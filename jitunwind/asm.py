"""An emitter that takes ARM64 or Thumb-2 text. It reads llvm-mc's syntax, and gives its bytes.

It needs keystone, which is installed with jitunwind on x86 hosts with glibc, macOS or Windows.
Elsewhere, `pip install keystone-engine==0.9.2` builds it from source with CMake 3. Keystone is
under the GPLv2, and only assembling text imports it.

**Syntax**

- Instructions: ARMv8.0 and Thumb-2, with floating point and NEON. Also the pointer authentication
  hints, `retaa`, `retab`, `bti`, `udf`, and of SVE `addvl` and the `ldr` and `str` of z and p
  registers. Write others with `.inst`, or on Thumb also `.inst.n` and `.inst.w`.
- Labels: `name:`, `"any name":`, `1:` with `1b` and `1f`, and `.` for the present place.
- Comments: `//`, `/* */`, `#` at the start of a line, and `@` on Thumb.
- Expressions: 64-bit integers, characters, names and differences of labels, with the operators and
  precedence of GNU as. Thumb also has `:lower16:` and `:upper16:`.
- Names: `.set`, `.equ` and `name = value`.
- Data: `.byte`, `.short`, `.hword`, `.word`, `.long`, `.int`, `.quad`, `.xword`, `.dword`,
  `.2byte`, `.4byte`, `.8byte`, `.float`, `.single`, `.double`, `.ascii`, `.asciz` and `.string`.
- Space: `.space`, `.skip`, `.zero`, `.fill`, `.p2align`, `.align`, `.balign`, and Thumb's `.even`.
- Repetition: `.rept` to `.endr`, within one `emit`.
- Literal pools: `ldr x0, =value`. The pool goes at the next `.ltorg` or `.pool`, or at the end.

Macros, `.if`, `.irp`, `.include`, `.req` and the C preprocessor's lines are refused. So are a
conditional Thumb instruction without its `it`, and most cases in which llvm-mc would swap an
instruction for its opposite to fit a negative immediate.

The code runs at any address that is a multiple of 4 and of its largest alignment. Whatever needs
the address is refused, such as `adrp` of a label, `:lo12:label` and `.quad label`. Use `adr`, or a
distance such as `.word case - table`. A plain number as a target is a displacement: `b #8` counts
from the instruction on ARM64, and from 4 bytes past it on Thumb.

**Branch sizes**

Until `Assembler.finish`, whatever depends on a label counts at its largest size, so distances
shrink and never grow. A backward branch that is in reach is short from the start.

- ARM64's `b.cond`, `cbz`, `cbnz`, `tbz` and `tbnz` start as 8 bytes, the inverted branch over a
  `b`. They shrink to 4 if the target is in reach.
- Thumb's branches, and its `adr` and `ldr` of a label, start as 4 bytes. They shrink to 2 if the
  narrow form reaches. The suffixes `.n` and `.w` fix the width.
- An alignment starts as the most padding possible.

An unwind code records its instruction's size, so in a prolog or an epilog these become one
instruction of a fixed size as they get their codes. That is the wide form on Thumb, and the near
form on ARM64, which reaches 1 MiB. A `tbz` reaches only 32 KiB, so `infer_codes` keeps its far form
in a prolog. An alignment there cannot be fixed, and `allocate` raises if it shrinks, so align
before you create the `UnwindInfo`.

Other references are refused when out of reach: 1 MiB for ARM64's `adr` and literal loads and for
Thumb's conditional branches, 4 KiB for Thumb's `adr` and literal loads, and 126 bytes forward for
its `cbz`.

**Limits**

- 256 MiB of code and data, and an alignment of 1 MiB.
- 100 levels of `.rept`, of an expression, or of names defined by names.
- 4,000,000 statements run by `.rept` in one `emit`. A body with no label, reference, alignment or
  `.set` is assembled once and copied, and does not count.
- 200 passes in which Thumb branches push each other out of reach.
"""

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

    Branches shrink at `finish`, so call that before `UnwindInfo.allocate`. A call that raises
    `UnwindError` changes nothing. Separate assemblers can be used from separate threads. One can be
    deep-copied, but not pickled.

    Args:
        arch: "arm64", or "arm" for Thumb-2.

    Raises:
        UnwindError: The architecture is unknown, or keystone is not installed.
    """

    __slots__ = ("_code", "_interpreter", "_out", "_section")

    def __init__(self, arch: str) -> None:
        self._out = _JitStreamer(arch)
        self._interpreter = Interpreter(self._out)
        self._section = self._out.section
        self._code: bytes | None = None

    def emit(self, text: str, /) -> None:
        """Appends the statements of `text`, which newlines or `;` separate.

        Raises:
            UnwindError: The code is finished, or a statement is wrong. The message quotes it.
        """
        self._check_open()
        if not isinstance(text, str):
            raise UnwindError(f"emit takes text, not {type(text).__name__}; write takes bytes")
        with self._out:
            self._interpreter.run(_statements(self._out.arch, text))

    def write(self, data: bytes | bytearray | memoryview, /) -> None:
        """Appends the bytes `data` as they are.

        Raises:
            UnwindError: The code is finished, or an IT block is open. Use `.inst` there.
        """
        self._check_open()
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UnwindError(f"write takes bytes, not {type(data).__name__}; emit takes text")
        if self._out.slots:
            raise UnwindError("inside an IT block, emit raw instructions with .inst")
        self._out.append(bytes(data))

    def finish(self) -> bytes:
        """Shrinks the branches, resolves the labels and returns the code.

        Offsets are then exact, and nothing more can be appended.

        Raises:
            UnwindError: A label is undefined or out of reach, or its address is needed.
        """
        if self._code is None:
            with self._out:
                self._interpreter.close(self._section)
                self._section.lay_out(self._interpreter.blame)
                self._code = self._section.encode(self._interpreter.blame, _refuse_relocation)
        return self._code

    def label(self, name: str, /) -> Mark:
        """Returns the mark of the label `name`, or raises `UnwindError` if none was emitted."""
        symbol = self._out.symbols.find(name) if isinstance(name, str) else None
        if symbol is None or symbol.mark is None:
            raise UnwindError(f"{name!r} is not a label")
        return symbol.mark

    def location(self) -> Mark:
        """Returns the mark of the place where the next statement will go."""
        return self._section.here()

    def offset(self, mark: Mark, /) -> int:
        """Returns the byte offset of `mark`: an upper bound before `finish`, and exact after it.

        Raises:
            UnwindError: The mark is not one of this assembler's.
        """
        return self._own(mark).offset

    def is_final(self, start: Mark, end: Mark, /) -> bool:
        """Returns whether nothing between the marks `start` and `end` can shrink any more."""
        return self._own(start).distance_to(self._own(end)) is not None

    def read(self, start: int, end: int, /) -> bytes:
        """Returns the bytes from the present offset `start` up to `end`.

        Before `finish`, a branch that is read alone keeps its size.
        """
        return self._section.read(start, end) if self._code is None else self._code[start:end]

    def settle_from(self, start: int, singly: bool, /) -> None:
        """Gives each branch or load from the offset `start` on a size that it will keep.

        With `singly`, each becomes one instruction, even where that does not reach as far.
        """
        if self._code is None:
            self._section.settle(start, singly)

    def cuts(self, start: Mark, end: Mark, /) -> Sequence[Mark]:
        """Returns the marks between `start` and `end` where a fragment may begin."""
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
