"""Runs statements, appending what they produce to the present section."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitunwind._asm import arm64, data, engine, thumb
from jitunwind._asm.engine import BeyondAssemblerError, ItSlot
from jitunwind._asm.expressions import MAX_NESTING
from jitunwind._asm.section import Section
from jitunwind._asm.streamer import Streamer
from jitunwind._asm.syntax import LABEL, Statement
from jitunwind._errors import UnwindError

MAX_REPEATED = 4_000_000  # statements, not counting a body whose bytes are just copied
_INSTRUCTIONS = {"arm64": arm64.instruction, "arm": thumb.instruction}
_NEEDS_EXPANSION = (".macro", ".irp", ".if", ".include")


class Repeat(NamedTuple):
    """A `.rept`, its body and its `.endr`."""

    statement: Statement
    body: "list[Statement | Repeat]"
    closing: Statement


class Interpreter:
    """Expands each `.rept`, and hands every other statement to the code that knows it."""

    def __init__(self, out: Streamer) -> None:
        engine.load()
        self.out = out
        self._repeated = 0
        self._encoded: dict[tuple[str, str, tuple[ItSlot, ...]], bytes] = {}

    def blame(self, statement: Statement, error: UnwindError) -> UnwindError:
        return UnwindError(f"{statement}: {error.cause}")

    def run(self, statements: Iterable[Statement]) -> None:
        self._repeated = 0
        self._run(self._nest(iter(statements), 0))

    def _nest(self, statements: Iterator[Statement], depth: int) -> Iterator[Statement | Repeat]:
        """Gather each `.rept` with its body. Inside one, stop after its `.endr`."""
        for statement in statements:
            if statement.name in (".rept", ".rep"):
                if depth == MAX_NESTING:
                    raise self.blame(statement, UnwindError(f"nested more than {depth} deep"))
                body = list(self._nest(statements, depth + 1))
                closing = body.pop() if body else None
                if not isinstance(closing, Statement) or closing.name != ".endr":
                    raise self.blame(statement, UnwindError(".endr is missing"))
                yield Repeat(statement, body, closing)
            elif statement.name != ".endr":
                yield statement
            elif depth:
                yield statement
                return
            else:
                raise self.blame(statement, UnwindError("no .rept is open"))

    def _run(self, body: Iterable[Statement | Repeat]) -> None:
        for item in body:
            if isinstance(item, Repeat):
                self.run_repeat(item)
                continue
            try:
                self.execute(item)
            except UnwindError as error:
                raise self.blame(item, error) from None

    def run_repeat(self, repeat: Repeat) -> None:
        out = self.out
        try:
            count = out.count(repeat.statement.operands)
        except UnwindError as error:
            raise self.blame(repeat.statement, error) from None
        for left in reversed(range(count)):
            state, start, repeated = self._state(), len(out.section.data), self._repeated
            self._run(repeat.body)
            self._repeated += len(repeat.body)
            out.statement = repeat.statement
            try:
                if self._state() != state:
                    if self._repeated + left * (self._repeated - repeated) > MAX_REPEATED:
                        raise UnwindError(f"expands to more than {MAX_REPEATED:,} statements")
                # A body of odd size gets a second round, which finds a misaligned instruction.
                elif left < count - 1 or (len(out.section.data) - start) % out.section.unit == 0:
                    self.copy_round(start, left)
                    return
            except UnwindError as error:
                raise self.blame(repeat.statement, error) from None

    def copy_round(self, start: int, times: int) -> None:
        """Stand in for the rounds of a `.rept` that would only append the same bytes again."""
        self.out.repeat(bytes(self.out.section.data[start:]), times)

    def _state(self) -> object:
        return self.out.effects, self.out.symbols.changes, self.out.slots

    def execute(self, statement: Statement) -> None:
        out, name, operands = self.out, statement.name, statement.operands
        out.statement = statement
        if name == LABEL:
            out.symbols.define_label(operands)
        elif operands.startswith((".req ", ".req\t")):
            raise BeyondAssemblerError("names for registers are not supported; expand them")
        elif name.startswith("."):
            self.directive(name, operands)
        elif code := self._encoded.get((name, operands, out.slots)):
            out.append_instruction(code)
        elif name:
            reads = out.symbols.reads
            try:
                item = _INSTRUCTIONS[out.arch](out, name, operands)
            except UnwindError:
                engine.refuse_if_lacking(out.arch, name, operands)
                raise
            if isinstance(item, bytes) and out.symbols.reads == reads:
                self._encoded[name, operands, out.slots] = item
            out.append_instruction(item)
        elif operands.startswith("#"):
            raise BeyondAssemblerError("this is for the C preprocessor; run that first")
        else:
            raise UnwindError(
                "the comment is never closed"
                if operands == "/*"
                else "expected an instruction, a directive or a label"
            )

    def directive(self, name: str, operands: str) -> None:
        if handler := data.DIRECTIVES[self.out.arch].get(name):
            handler(self.out, operands)
        elif name.startswith(_NEEDS_EXPANSION):
            raise BeyondAssemblerError(
                "macros, conditionals and includes are not supported; expand them"
            )
        else:
            raise BeyondAssemblerError(
                f"unknown directive for {self.out.arch}; leave it out if it makes no bytes"
            )

    def close(self, section: Section) -> None:
        """End a section, which puts its last literal pool in place."""
        if self.out.slots:
            raise self.blame(self.out.statement, UnwindError("the code ends inside an IT block"))
        self.out.section = section
        self.out.flush_literals()
