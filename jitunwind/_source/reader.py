"""Assembles a file written for llvm-mc, and notes where its `.seh_*` directives stand."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from jitunwind._asm import data, syntax
from jitunwind._asm.engine import BeyondAssemblerError
from jitunwind._asm.expressions import Symbol, evaluate
from jitunwind._asm.interpreter import Interpreter, Repeat
from jitunwind._asm.marks import Mark
from jitunwind._asm.pieces import Piece, unresolved
from jitunwind._asm.section import Section
from jitunwind._asm.streamer import Streamer
from jitunwind._asm.syntax import LABEL, Statement, expect, quote, split, symbol_name
from jitunwind._errors import UnwindError
from jitunwind._source import seh
from jitunwind._source.function import BOUNDARIES, Function, Handler, SehDirective
from jitunwind._source.function_bounds import FunctionFinder, Label, SymbolUses
from jitunwind._source.line_table import LineTable
from jitunwind._source.relocations import Relocation
from jitunwind._source.text import decode

_IF_RAW = "for machine code, give --input binary or --input hex"
_OBJECT_ROUTE = (
    "or build the file with your own assembler, and run `jitunwind verify` on the object"
)

# These change neither the code nor its unwind info.
_IGNORED = re.compile(
    r"\.(?:extern|scl|file|ident|loc|size|addrsig(?:_sym)?|comm"
    r"|linkonce|thumb_func|arch(?:_extension)?|cpu|fpu|eabi_attribute|cv_\w+|cfi_\w+)"
)
# Nothing in these sections bears on the code, and they have directives of their own.
_METADATA_SECTIONS = (".debug", ".gfids", ".giats", ".gljmp", ".gehcont", ".impcall", ".hybmp")
_SWITCHES = (".text", ".data", ".bss", ".section", ".pushsection", ".popsection", ".previous")
_EXPORTS = (".globl", ".global", ".weak")
_IN_ANY_SECTION = (*_SWITCHES, *_EXPORTS, ".seh_", ".def", ".type", ".endef", ".set", ".equ")
_PRIVATE_PREFIXES = {"arm64": ".L", "arm": "$M"}
_COFF_FUNCTION_TYPE = 2


@dataclass
class _Procedure:
    """What lies between `.seh_proc` and `.seh_endproc`."""

    name: str
    opening: Statement
    section: Section
    start: Mark
    end: Mark | None = None
    closing: Statement | None = None
    notes: list[tuple[Mark, Statement, bytes]] = field(default_factory=list)
    handler: str | None = None
    handler_data: Section | None = None


class Origin(NamedTuple):
    """A function, and what is needed to find it again in the text."""

    function: Function
    lines: LineTable
    opening: Statement  # its .seh_proc, or else its label
    closing: Statement | None  # its .seh_endproc


class Source(NamedTuple):
    """An assembled file, with its functions in the order of the text."""

    path: str
    text: str  # with plain line ends
    origins: list[Origin]

    @property
    def functions(self) -> list[Function]:
        return [origin.function for origin in self.origins]

    def error(self, statement: Statement, predicate: str) -> UnwindError:
        return UnwindError(f"{statement} {predicate}", place=f"{self.path}:{statement.line}")


def read_source(
    content: bytes, arch: str, path: str, helpers: Mapping[str, int] | None = None
) -> Source:
    """`helpers` says, by name, how far a routine has moved sp when it returns."""
    text = decode(content, path)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        cause = f"this is a binary file, not assembly text; {_IF_RAW}"
        raise UnwindError(cause, place=f"{path}:{line}")
    reader = _Reader(arch, path, helpers or {})
    reader.run(syntax.statements(arch, text))
    return Source(path, text, reader.link())


class _Reader(Interpreter):
    """Adds what an object file needs to the assembler: sections, relocations and `.seh_*`."""

    def __init__(self, arch: str, path: str, helpers: Mapping[str, int]) -> None:
        super().__init__(Streamer(arch))
        self._helpers = helpers
        self._path = path
        self._sections = {(".text", ""): self.out.section}
        self._previous = self.out.section
        self._pushed: list[Section] = []
        self._described: Symbol | None = None  # between .def and .endef
        self._procedures: list[_Procedure] = []
        self._open: _Procedure | None = None
        self._line_tables: dict[Section, LineTable] = {}
        self._labels: dict[Section, list[Label]] = defaultdict(list)
        self._exported: set[str] = set()
        self._anti_dependencies: set[str] = set()
        self._linked: dict[Section, tuple[bytes, list[Relocation]]] = {}
        self._repeat_depth = 0
        self._is_assembly = False  # some statement has made sense

    def blame(self, statement: Statement, error: UnwindError) -> UnwindError:
        may_be_raw = not self._is_assembly and not (
            statement.name or statement.operands
        ).startswith((".", "#"))
        cause = f"{statement}: {error.cause}"
        if isinstance(error, BeyondAssemblerError):
            cause += f", {_OBJECT_ROUTE}"
        cause += f" ({_IF_RAW})" * may_be_raw
        return UnwindError(cause, place=self._place(statement))

    def _place(self, statement: Statement) -> str:
        return f"{self._path}:{statement.line}"

    def _lines(self, section: Section) -> LineTable:
        if section not in self._line_tables:
            self._line_tables[section] = LineTable(section)
        return self._line_tables[section]

    def execute(self, statement: Statement) -> None:
        section, name = self.out.section, statement.name
        if section.name.startswith(_METADATA_SECTIONS) and not name.startswith(_IN_ANY_SECTION):
            return
        start = len(section.data)
        super().execute(statement)
        self._is_assembly = True
        if name != LABEL:
            self._lines(section).record(start, statement)
        elif section.is_code:
            text = statement.operands
            symbol = None if text.isdigit() else self.out.symbols.get(symbol_name(text))
            is_local = text.strip('"').startswith((".L", _PRIVATE_PREFIXES[self.out.arch]))
            label = Label(section.here(), statement, None if is_local else symbol)
            self._labels[section].append(label)

    def run_repeat(self, repeat: Repeat) -> None:
        section, start = self.out.section, self.out.section.here()
        self._repeat_depth += 1
        super().run_repeat(repeat)
        self._repeat_depth -= 1
        if not self._repeat_depth and self.out.section is section:
            self._lines(section).record_repeat(start, repeat)

    def copy_round(self, start: int, times: int) -> None:
        end = len(self.out.section.data)
        super().copy_round(start, times)
        self._lines(self.out.section).record_copy(start, end, times, self.out.statement)

    def directive(self, name: str, operands: str) -> None:
        if name in _SWITCHES:
            self._switch(name, operands)
        elif name.startswith(".seh_"):
            self._seh(name, operands)
        elif name == ".def":
            self._described = self.out.symbols.get(symbol_name(operands))
        elif name == ".endef":
            self._described = None
        elif name == ".type":
            if self._described:
                derived_type = self.out.constant(operands) >> 4
                self._described.is_function = derived_type == _COFF_FUNCTION_TYPE
        elif name in _EXPORTS:
            self._exported.update(each.strip('"') for each in split(operands))
        elif name == ".weak_anti_dep":
            self._anti_dependencies.update(map(symbol_name, split(operands)))
        elif name == ".set" and symbol_name(expect(operands, 2)[0]) in self._anti_dependencies:
            pass  # ARM64EC makes two names stand for each other, and the linker picks one
        elif name == ".lcomm":
            self._reserve(*expect(operands, 2, 3))
        elif not _IGNORED.fullmatch(name):
            super().directive(name, operands)

    def _named(self, name: str, group: str = "", *, is_code: bool = False) -> Section:
        is_code = is_code or name.startswith(".text")
        new = Section(name, self.out.section.unit, is_code=is_code)
        return self._sections.setdefault((name, group), new)

    def _enter(self, section: Section) -> None:
        if self.out.slots:
            raise UnwindError("the IT block before this is not finished")
        self._previous, self.out.section = self.out.section, section
        self.out.effects += 1

    def _switch(self, directive: str, operands: str) -> None:
        if directive in (".section", ".pushsection"):
            name, flags, _, *group = expect(operands, 1, 7)
            if directive == ".pushsection":
                self._pushed.append(self.out.section)
            self._enter(self._named(symbol_name(name), "".join(group), is_code="x" in flags))
            return
        expect(operands, 0)
        if directive == ".popsection":
            if not self._pushed:
                raise UnwindError("no section was pushed")
            self._enter(self._pushed.pop())
        else:
            self._enter(self._previous if directive == ".previous" else self._named(directive))

    def _reserve(self, name: str, size: str, alignment: str) -> None:
        """`.lcomm`: a label and its room in .bss."""
        section, self.out.section = self.out.section, self._named(".bss")
        data.DIRECTIVES[self.out.arch][".balign"](self.out, alignment or "1")
        self.out.symbols.define_label(name)
        self.out.repeat(b"\0", self.out.count(size))
        self.out.section = section

    def _seh(self, name: str, operands: str) -> None:
        self.out.effects += 1
        section, statement = self.out.section, self.out.statement
        procedure, here = self._open, section.here()
        if name == ".seh_proc":
            if procedure:
                raise UnwindError(f"the .seh_proc of line {procedure.opening.line} is still open")
            if here.position % section.unit:
                raise UnwindError("the data before this function misaligns it; add .p2align 2")
            self._open = _Procedure(symbol_name(operands), statement, section, here)
        elif procedure is None:
            raise UnwindError("this must come between .seh_proc and .seh_endproc")
        elif name == ".seh_handler":
            procedure.handler = _handler_name(operands)
        elif name == ".seh_handlerdata":
            expect(operands, 0)
            if procedure.handler_data is None:
                procedure.handler_data = Section(".xdata", section.unit, is_code=False)
            self._enter(procedure.handler_data)
        elif section is not procedure.section:
            raise UnwindError(f"switch back to {procedure.section.name} before this")
        elif name == ".seh_endproc":
            expect(operands, 0)
            procedure.end, procedure.closing = procedure.end or here, statement
            self._procedures.append(procedure)
            self._open = None
        elif procedure.end:
            raise UnwindError("the function has already ended, at .seh_endfunclet")
        elif name == ".seh_endfunclet":
            expect(operands, 0)
            procedure.end = here
        elif name in BOUNDARIES[self.out.arch]:
            expect(operands, 1 if name.endswith("_cond") else 0)
            procedure.notes.append((here, statement, b""))
        else:
            procedure.notes.append((here, statement, seh.unwind_code(self.out, name, operands)))

    def link(self) -> list[Origin]:
        if self._open:
            raise self.blame(self._open.opening, UnwindError(".seh_endproc is missing"))
        tables = [each.handler_data for each in self._procedures if each.handler_data]
        for section in (*self._sections.values(), *tables):
            end = len(section.data)
            self.close(section)
            if len(section.data) > end:
                self._lines(section).record(end, self.out.statement._replace(name=".pool"))
            section.lay_out(self.blame)
        # A mistake in code is refused even outside a function. Other sections only give addresses.
        wanted = [section for section in self._sections.values() if section.is_code]
        wanted += [each.section for each in self._procedures]
        self._linked = {each: self._encode(each) for each in dict.fromkeys(wanted + tables)}
        uses = SymbolUses(self.out.arch, self._sections.values(), self._exported)
        for name in self._helpers.keys() - {symbol.name for symbol in uses.called}:
            cause = f"--helper names {quote(name)}, but no bl here calls it"
            raise UnwindError(cause, place=f"{self._path}:1")
        procedures: dict[Section, list[_Procedure]] = {section: [] for section in wanted}
        for procedure in self._procedures:
            procedures[procedure.section].append(procedure)
        origins = [each for item in procedures.items() for each in self._functions(*item, uses)]
        if not origins:
            cause = f"no function found: start each with a label or .seh_proc ({_IF_RAW})"
            raise UnwindError(cause, place=f"{self._path}:1")
        return sorted(origins, key=lambda origin: origin.opening.start)

    def _functions(
        self, section: Section, procedures: list[_Procedure], uses: SymbolUses
    ) -> list[Origin]:
        lines = self._lines(section)
        finder = FunctionFinder(self.out.arch, lines, *self._linked[section], self.blame)
        spans = [(p.start.offset, (p.end or p.start).offset) for p in procedures]
        found = list(zip(procedures, spans, strict=True))
        labels, is_mixed = self._labels[section], bool(self._procedures)
        for label, span in finder.functions(labels, uses, spans, is_mixed=is_mixed):
            name = symbol_name(label.statement.operands)
            found.append((_Procedure(name, label.statement, section, label.mark), span))
        finder.check_entries([(each.name, *span, not each.notes) for each, span in found])
        helper_calls = [
            (at, self._helpers[symbol.name])
            for at, symbol in uses.calls[section]
            if symbol.name in self._helpers
        ]
        origins = []
        for each, span in found:
            is_leaf = not each.notes and finder.is_leaf(*span)
            function = self._function(each, *span, helper_calls, is_leaf=is_leaf)
            origins.append(Origin(function, lines, each.opening, each.closing))
        return origins

    def _encode(self, section: Section) -> tuple[bytes, list[Relocation]]:
        relocations = []

        def relocate(piece: Piece, symbol: Symbol, addend: int, kind: str) -> int:
            is_private = self._is_private(symbol)
            if not kind or (is_private and symbol.mark is None):
                raise unresolved(symbol)
            name = symbol.name
            if symbol.mark and (alias := self._alias_of(symbol, piece)):
                name, addend = alias.name, addend - evaluate((alias,)).number
            elif is_private and symbol.mark:  # it is not in the object file, but its section is
                name = symbol.mark.layout.section_name
                addend += symbol.mark.offset
            relocations.append(Relocation(piece.mark.offset, kind, name, addend))
            return addend

        return section.encode(self.blame, relocate), relocations

    def _is_private(self, symbol: Symbol) -> bool:
        return symbol.name.startswith(_PRIVATE_PREFIXES[self.out.arch]) or symbol.is_nameless

    def _alias_of(self, label: Symbol, piece: Piece) -> Symbol | None:
        """The name by which a piece refers to a label, if a linker will see that name."""
        names = (it for it in piece.symbols if it.expression and not self._is_private(it))
        return next((name for name in names if evaluate((name,)).symbol is label), None)

    def _function(
        self,
        procedure: _Procedure,
        start: int,
        end: int,
        helper_calls: list[tuple[int, int]],
        *,
        is_leaf: bool,
    ) -> Function:
        section, linked = procedure.section, self._linked
        code, relocations = linked[section]
        first, last = (bisect_left(relocations, n, key=attrgetter("offset")) for n in (start, end))
        table = linked[procedure.handler_data] if procedure.handler_data else (b"", [])
        if table[0] and procedure.handler is None:
            raise self.blame(procedure.opening, UnwindError("handler data needs a .seh_handler"))

        calls = slice(bisect_left(helper_calls, (start,)), bisect_left(helper_calls, (end,)))
        lines, references = self._lines(section), section.references(start, end)
        return Function(
            name=procedure.name,
            arch=self.out.arch,
            section=section.name,
            offset=start,
            code=code[start:end],
            relocations=[
                each._replace(offset=each.offset - start) for each in relocations[first:last]
            ],
            outside=[(at - start, to) for at, to in references if not start <= to < end],
            handler=None if procedure.handler is None else Handler(procedure.handler, *table),
            notes=[
                SehDirective(mark.offset - start, self._place(s), s.name, s.operands, raw)
                for mark, s, raw in procedure.notes
            ],
            helper_calls={at - start: change for at, change in helper_calls[calls]},
            is_leaf=is_leaf,
            place=self._place(procedure.opening),
            place_of=lambda offset: self._place(lines.at(start + offset).statement),
        )


def _handler_name(operands: str) -> str:
    # On Thumb, @ starts a comment: there the flags are written with %, or they vanish.
    name, *flags = split(operands) or [""]
    if not all(re.fullmatch(r"(?i)[@%](?:unwind|except)|", flag) for flag in flags):
        raise UnwindError("expected @unwind or @except after the handler's name")
    return symbol_name(name)
