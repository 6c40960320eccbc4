"""Finds the functions of assembly source that has only labels to mark them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from jitunwind._analysis.flow import Setting, Walk
from jitunwind._analysis.program import Program, Segment
from jitunwind._analysis.state import entry_state, state_of
from jitunwind._analysis.values import Vague
from jitunwind._asm.expressions import Symbol
from jitunwind._asm.marks import Mark
from jitunwind._asm.pieces import Reference
from jitunwind._asm.section import Blame, Section
from jitunwind._asm.syntax import Statement, quote
from jitunwind._errors import UnwindError
from jitunwind._isa import architecture
from jitunwind._source.line_table import LineTable
from jitunwind._source.relocations import Relocation

Span = tuple[int, int]

_ENCLOSE = "put it between .seh_proc and .seh_endproc"


class Label(NamedTuple):
    """A label in code, where a function may start."""

    mark: Mark
    statement: Statement
    symbol: Symbol | None  # None if it is local


class SymbolUses:
    """What a laid-out file does with its symbols."""

    def __init__(self, arch: str, sections: Iterable[Section], exported: set[str]) -> None:
        self.exported = exported
        self.calls: dict[Section, list[tuple[int, Symbol]]] = defaultdict(list)
        self.measured: set[Symbol] = set()  # in a distance between labels, as in a jump table
        self.addressed: set[Symbol] = set()
        for section in sections:
            for piece in section.pieces:
                symbols, flow = piece.symbols, "next"
                if isinstance(piece, Reference):
                    flow = architecture(arch).lift(piece.placeholder()).flow
                if flow == "call":
                    self.calls[section] += [(piece.mark.offset, s) for s in symbols]
                elif flow not in ("branch", "jump"):
                    (self.measured if len(symbols) > 1 else self.addressed).update(symbols)
        self.called = {symbol for calls in self.calls.values() for _, symbol in calls}

    def is_function(self, symbol: Symbol | None) -> bool:
        return symbol is not None and (symbol.is_function or symbol in self.called)

    def is_entry(self, symbol: Symbol | None) -> bool:
        """Whether it is entered from elsewhere, if it is code at all."""
        return symbol is not None and (symbol.name in self.exported or self.is_function(symbol))


class _Candidate:
    """A function's start, and what the analysis has reached from there before `limit`."""

    def __init__(self, program: Program, start: int, limit: int, last_calls: set[int]) -> None:
        self.start, self.limit, own = start, limit, range(start, limit)
        setting = Setting(program, lambda at: own if at in own else None, no_return=last_calls)
        self.walk = Walk(setting).enter(start, entry_state(program.arch))

    @property
    def jumps_indirectly(self) -> bool:
        exits = self.walk.exits.values()
        return bool(self.walk.open_tables) or any(each.kind == "computed" for each in exits)


class FunctionFinder:
    """The functions of one section."""

    def __init__(
        self, arch: str, lines: LineTable, code: bytes, relocations: list[Relocation], blame: Blame
    ) -> None:
        self._arch, self._lines, self._code = architecture(arch), lines, code
        relocated = dict.fromkeys(relocation.offset for relocation in relocations)
        self._program = Program(self._arch, [Segment(0, code)], relocated=relocated, partial=True)
        self._instruction = self._program.instruction_at
        self._blame, self._kept = blame, {"sp", *self._arch.preserved}

    def functions(
        self, labels: list[Label], uses: SymbolUses, taken: list[Span], *, is_mixed: bool
    ) -> Iterator[tuple[Label, Span]]:
        """Those outside the spans that are `taken`. A file `is_mixed` if it has any .seh_proc."""
        offsets = [label.mark.offset for label in labels]
        edges = [0, *(edge for span in taken for edge in span), len(self._code)]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            first, last = bisect_left(offsets, start), bisect_left(offsets, end)
            places = self._places(zip(offsets[first:last], labels[first:last], strict=True), uses)
            places = self._of_code(places, end, uses)
            starts = self._divide(places, end, uses)
            if not is_mixed:
                self._refuse_code_between(start, starts[0][1].start if starts else end)
            for label, function in starts:
                stop = self._end(function)
                runs_on = self._runs_on(function, stop)
                has_frame = self._has_frame(function)
                if runs_on and has_frame and stop == function.limit < len(self._code):
                    cause = f"this runs on into the next function; if they are one, {_ENCLOSE}"
                    raise self._blame(self._lines.at(stop - 1).statement, UnwindError(cause))
                # Among described functions, a leaf was left out on purpose: it needs no entry.
                if has_frame or not is_mixed:
                    yield label, (function.start, stop)

    def is_leaf(self, start: int, end: int) -> bool:
        """Whether nothing in it could make a frame, wherever it is entered and wherever it jumps.

        Data is read as code too, since it may be meant so.
        """
        at = start
        while at < end:
            instruction, item = self._instruction(at), self._lines.at(at)
            is_unknown = instruction.flow == "invalid" and item.kind == "instruction"
            if is_unknown or instruction.flow == "call" or instruction.writes & self._kept:
                return False
            # On Thumb, data may look like the first half of the instruction after it.
            at += instruction.size if item.kind == "instruction" else self._arch.unit
        return start < end

    def check_entries(self, functions: list[tuple[str, int, int, bool]]) -> None:
        """Inference takes a function to be entered at its start only, and left to another's.

        Each function is its name, start and end, and whether it is inferred. A leaf may be
        entered anywhere.
        """
        functions = sorted(functions, key=lambda function: function[1])
        starts, is_leaf = [function[1] for function in functions], cache(self.is_leaf)
        for _, start, end, is_inferred in functions:
            for at, target in self._lines.section.references(start, end):
                name, low, high, other_is_inferred = functions[bisect_right(starts, target) - 1]
                if not (low < target < high and (is_inferred or other_is_inferred)):
                    continue
                if is_leaf(low, high):
                    continue
                instruction = self._instruction(at)
                if instruction.flow == "call" and target != at + instruction.size:
                    advice = "give the routine a label that is not local, outside any .seh_proc"
                elif instruction.flow in ("branch", "jump") and low != start:
                    advice = f"if they are one function, {_ENCLOSE}"
                else:
                    continue
                cause = f"this leads into the middle of {quote(name)}; {advice}"
                raise self._blame(self._lines.at(at).statement, UnwindError(cause))

    @staticmethod
    def _places(labels: Iterable[tuple[int, Label]], uses: SymbolUses) -> dict[int, Label]:
        """One label for each offset: the last of those that best name a function."""

        def rank(label: Label) -> tuple[bool, bool, bool]:
            return uses.is_function(label.symbol), uses.is_entry(label.symbol), bool(label.symbol)

        places: dict[int, Label] = {}
        for offset, label in labels:
            places[offset] = max(label, places.get(offset, label), key=rank)
        return places

    def _of_code(self, places: dict[int, Label], end: int, uses: SymbolUses) -> dict[int, Label]:
        """Leave out the labels of data, and those that only mark the end of what came before."""

        def is_code(at: int) -> bool:
            while (item := self._lines.at(at)).kind == "padding":
                at = item.end
                if at >= end or (at in places and places[at].symbol):
                    return False
            return item.kind == "instruction"

        return {at: it for at, it in places.items() if uses.is_function(it.symbol) or is_code(at)}

    def _divide(
        self, places: dict[int, Label], end: int, uses: SymbolUses
    ) -> list[tuple[Label, _Candidate]]:
        entries = [at for at, label in places.items() if uses.is_entry(label.symbol)] + [end]
        found: list[tuple[Label, _Candidate]] = []
        last_calls = self._calls_before_data(min(places, default=end), end)
        any_frame = state_of(self._arch, {"sp": Vague.SOMEWHERE})
        for at, label in places.items():
            if label.symbol and (not found or self._starts_anew(found[-1][1], at, label, uses)):
                if found:
                    found[-1][1].limit = at
                limit = entries[bisect_right(entries, at)]
                found.append((label, _Candidate(self._program, at, limit, last_calls)))
            # A local label may be the case of a jump table, so it counts as reached.
            if found and at not in found[-1][1].walk.states:
                found[-1][1].walk.enter(at, any_frame)
        return found

    def _starts_anew(self, before: _Candidate, at: int, label: Label, uses: SymbolUses) -> bool:
        walk = before.walk
        if uses.is_entry(label.symbol):
            return True
        if before.jumps_indirectly and label.symbol in uses.measured:
            return False
        if walk.call_before(at) is not None and at not in walk.targets:
            doubt = "where the call before it returns"
        elif at in walk.computed_targets or (before.jumps_indirectly and at not in walk.states):
            doubt = "a target of the indirect jump before it"
        else:
            doubt = ""
        # From code without a frame, a jump to a case is as good as a tail call.
        if doubt and label.symbol in uses.addressed and self._has_frame(before):
            cause = (
                f"this may be a function, or {doubt}; "
                "mark a function with .globl, and begin any other name with .L"
            )
            raise self._blame(label.statement, UnwindError(cause))
        return at not in walk.states

    def _calls_before_data(self, start: int, end: int) -> set[int]:
        """Only more instructions show that a call returns."""
        others = (item for item in self._lines.items(start, end) if item.kind != "instruction")
        return {item.start - size for item in others if item.end > item.start for size in (2, 4)}

    def _has_frame(self, function: _Candidate) -> bool:
        """Whether it changes sp, or a register that its caller gets back."""
        return any(self._instruction(at).writes & self._kept for at in function.walk.states)

    def _end(self, function: _Candidate) -> int:
        """After the last instruction, even one that is written as data."""
        written = self._lines.end_of_instructions(function.start, function.limit)
        last = max(at for at in function.walk.states if at < function.limit)
        return min(max(written, last + self._instruction(last).size), function.limit)

    def _runs_on(self, function: _Candidate, end: int) -> bool:
        last = max(at for at in function.walk.states if at < end)
        instruction = self._instruction(last)
        # A nop keeps the return address of a call that never returns inside its function.
        is_filler = instruction.is_nop and function.walk.call_before(last) is not None
        return instruction.flow in ("next", "branch") and not is_filler

    def _refuse_code_between(self, start: int, end: int) -> None:
        for item in self._lines.items(start, end):
            if item.kind == "instruction":
                cause = "this belongs to no function; put a label before it that is not local"
                raise self._blame(item.statement, UnwindError(cause))
