"""Assembles a file written for llvm-mc, and notes where its `.seh_*` directives stand."""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter

from jitunwind._asm import data, syntax
from jitunwind._asm.expressions import Symbol
from jitunwind._asm.pieces import unresolved
from jitunwind._asm.program import Program
from jitunwind._asm.section import Mark, Section
from jitunwind._asm.syntax import Statement, expect, split, symbol_name
from jitunwind._errors import UnwindError
from jitunwind._files import seh
from jitunwind._files.function import BOUNDARIES, Function, Handler, Note, Relocation

MAX_FILE_SIZE = 1 << 26

# These change neither the code nor its unwind info.
_IGNORED = re.compile(
    r"\.(?:globa?l|extern|weak(?:_anti_dep)?|scl|file|ident|loc|size|addrsig(?:_sym)?|comm"
    r"|linkonce|thumb_func|arch(?:_extension)?|cpu|fpu|eabi_attribute|cv_\w+|cfi_\w+)"
)
# Nothing in these sections bears on the code, and they have directives of their own.
_METADATA_SECTIONS = (".debug", ".gfids", ".giats", ".gljmp", ".gehcont", ".impcall", ".hybmp")
_SWITCHES = (".text", ".data", ".bss", ".section", ".pushsection", ".popsection", ".previous")
_GLOBAL = (*_SWITCHES, ".seh_", ".def", ".type", ".endef", ".set", ".equ")  # act in any section
_PRIVATE_PREFIXES = {"arm64": ".L", "arm": "$M"}
_COFF_FUNCTION_TYPE = 2


@dataclass
class _Procedure:
    """What lies between `.seh_proc` and `.seh_endproc`."""

    name: str
    opening: Statement
    start: Mark
    end: Mark | None = None
    notes: list[tuple[Mark, Statement, bytes]] = field(default_factory=list)
    handler: str | None = None
    handler_data: Section | None = None


def read_source(content: bytes, arch: str, path: str) -> list[Function]:
    if len(content) > MAX_FILE_SIZE:
        raise UnwindError(f"the file is larger than {MAX_FILE_SIZE >> 20} MiB", place=f"{path}:1")
    encoding = json.detect_encoding(content)
    # Comments in a legacy code page do no harm, and strings keep their bytes.
    text = content.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UnwindError("this is a binary file, not assembly text", place=f"{path}:{line}")
    reader = _Reader(arch, path)
    reader.run(syntax.statements(arch, text.removesuffix("\x1a")))
    return reader.link()


class _Reader(Program):
    def __init__(self, arch: str, path: str) -> None:
        super().__init__(arch)
        self._path = path
        self._sections = {(".text", ""): self.section}
        self._previous = self.section
        self._pushed: list[Section] = []
        self._described: Symbol | None = None  # between .def and .endef
        self._procedures: list[_Procedure] = []
        self._open: _Procedure | None = None
        # Of each section: where its statements start, and their lines.
        self._lines: dict[Section, tuple[array[int], array[int]]] = defaultdict(
            lambda: (array("L"), array("L"))
        )

    def blame(self, statement: Statement, error: UnwindError) -> UnwindError:
        return UnwindError(f"{statement}: {error.cause}", place=f"{self._path}:{statement.line}")

    def execute(self, statement: Statement) -> None:
        section = self.section
        if section.name.startswith(_METADATA_SECTIONS) and not statement.name.startswith(_GLOBAL):
            return
        start = len(section.data)
        super().execute(statement)
        if len(section.data) > start:
            starts, lines = self._lines[section]
            starts.append(start)
            lines.append(statement.line)

    def directive(self, name: str, operands: str) -> None:
        if name in _SWITCHES:
            self._switch(name, operands)
        elif name.startswith(".seh_"):
            self._seh(name, operands)
        elif name == ".def":
            self._described = self.symbols.get(symbol_name(operands))
        elif name == ".endef":
            self._described = None
        elif name == ".type":
            if self._described:
                self._described.is_function = self.constant(operands) >> 4 == _COFF_FUNCTION_TYPE
        elif name == ".lcomm":
            self._reserve(*expect(operands, 2, 3))
        elif not _IGNORED.fullmatch(name):
            super().directive(name, operands)

    def _named(self, name: str, group: str = "", *, is_code: bool = False) -> Section:
        is_code = is_code or name.startswith(".text")
        new = Section(name, self.section.unit, is_code=is_code)
        return self._sections.setdefault((name, group), new)

    def _enter(self, section: Section) -> None:
        if self.slots:
            raise UnwindError("the IT block before this is not finished")
        self._previous, self.section = self.section, section
        self.effects += 1

    def _switch(self, directive: str, operands: str) -> None:
        if directive in (".section", ".pushsection"):
            name, flags, _, *group = expect(operands, 1, 7)
            if directive == ".pushsection":
                self._pushed.append(self.section)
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
        section, self.section = self.section, self._named(".bss")
        data.DIRECTIVES[self.arch][".balign"](self, alignment or "1")
        self.symbols.define_label(name)
        self.repeat(b"\0", self.count(size))
        self.section = section

    def _seh(self, name: str, operands: str) -> None:
        self.effects += 1
        procedure, here = self._open, self.section.here()
        if name == ".seh_proc":
            if procedure:
                raise UnwindError(f"the .seh_proc of line {procedure.opening.line} is still open")
            if here.position % self.section.unit:
                raise UnwindError("the data before this function misaligns it; add .p2align 2")
            self._open = _Procedure(symbol_name(operands), self.statement, here)
        elif procedure is None:
            raise UnwindError("this must come between .seh_proc and .seh_endproc")
        elif name == ".seh_handler":
            procedure.handler = _handler_name(operands)
        elif name == ".seh_handlerdata":
            expect(operands, 0)
            if procedure.handler_data is None:
                procedure.handler_data = Section(".xdata", self.section.unit, is_code=False)
            self._enter(procedure.handler_data)
        elif here.section is not procedure.start.section:
            raise UnwindError(f"switch back to {procedure.start.section.name} before this")
        elif name == ".seh_endproc":
            expect(operands, 0)
            procedure.end = procedure.end or here
            self._procedures.append(procedure)
            self._open = None
        elif procedure.end:
            raise UnwindError("the function has already ended, at .seh_endfunclet")
        elif name == ".seh_endfunclet":
            expect(operands, 0)
            procedure.end = here
        elif name in BOUNDARIES[self.arch]:
            expect(operands, 1 if name.endswith("_cond") else 0)
            procedure.notes.append((here, self.statement, b""))
        else:
            procedure.notes.append((here, self.statement, seh.unwind_code(self, name, operands)))

    def link(self) -> list[Function]:
        if self._open:
            raise self.blame(self._open.opening, UnwindError(".seh_endproc is missing"))
        if not self._procedures:
            cause = "no function found: put each between .seh_proc and .seh_endproc"
            raise UnwindError(cause, place=f"{self._path}:1")
        tables = [each.handler_data for each in self._procedures if each.handler_data]
        for section in (*self._sections.values(), *tables):
            self.close(section)
            section.lay_out(self.blame)
        # A mistake in code is refused even outside a function. Other sections only give addresses.
        wanted = [section for section in self._sections.values() if section.is_code]
        wanted += [each.start.section for each in self._procedures] + tables
        linked = {section: self._encode(section) for section in dict.fromkeys(wanted)}
        return [self._function(procedure, linked) for procedure in self._procedures]

    def _encode(self, section: Section) -> tuple[bytes, list[Relocation]]:
        relocations = []

        def relocate(address: int, symbol: Symbol, addend: int, kind: str) -> int:
            is_private = symbol.name.startswith(_PRIVATE_PREFIXES[self.arch]) or symbol.is_nameless
            if not kind or (is_private and symbol.mark is None):
                raise unresolved(symbol)
            name = symbol.name
            if is_private and symbol.mark:  # it is not in the object file, but its section is
                name = symbol.mark.section.name
                addend += symbol.mark.section.offset(symbol.mark)
            relocations.append(Relocation(address, kind, name, addend))
            return addend

        return section.encode(self.blame, relocate), relocations

    def _function(
        self, procedure: _Procedure, linked: dict[Section, tuple[bytes, list[Relocation]]]
    ) -> Function:
        section = procedure.start.section
        code, relocations = linked[section]
        marks = procedure.start, procedure.end or procedure.start
        start, end = map(section.offset, marks)
        first, last = (bisect_left(relocations, n, key=attrgetter("offset")) for n in (start, end))
        table = linked[procedure.handler_data] if procedure.handler_data else (b"", [])
        if table[0] and procedure.handler is None:
            raise self.blame(procedure.opening, UnwindError("handler data needs a .seh_handler"))

        def place(offset: int) -> str:
            starts, lines = self._lines[section]
            index = bisect_right(
                starts, start + offset, key=lambda at: section.offset(section.mark_at(at))
            )
            return f"{self._path}:{lines[index - 1] if index else procedure.opening.line}"

        return Function(
            name=procedure.name,
            arch=self.arch,
            section=section.name,
            offset=start,
            code=code[start:end],
            relocations=[
                each._replace(offset=each.offset - start) for each in relocations[first:last]
            ],
            outside=[
                (at - start, to) for at, to in section.references(*marks) if not start <= to < end
            ],
            handler=None if procedure.handler is None else Handler(procedure.handler, *table),
            notes=[
                Note(section.offset(mark) - start, f"{self._path}:{line}", name, operands, code)
                for mark, (line, name, operands), code in procedure.notes
            ],
            place=f"{self._path}:{procedure.opening.line}",
            place_of=place,
        )


def _handler_name(operands: str) -> str:
    # On Thumb, @ starts a comment: there the flags are written with %, or they vanish.
    name, *flags = split(operands) or [""]
    if not all(re.fullmatch(r"(?i)[@%](?:unwind|except)|", flag) for flag in flags):
        raise UnwindError("expected @unwind or @except after the handler's name")
    return symbol_name(name)
