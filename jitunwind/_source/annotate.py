"""Writes inferred unwind info into assembly text, as `.seh_*` directives for llvm-mc."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from jitunwind._asm.syntax import Statement
from jitunwind._errors import UnwindError
from jitunwind._isa import architecture
from jitunwind._source.function import Function
from jitunwind._source.line_table import POOLS, LineTable
from jitunwind._source.reader import Origin, Source
from jitunwind._source.seh import directive_for
from jitunwind._xdata.block import Block
from jitunwind._xdata.codes import extent
from jitunwind._xdata.record import Epilog

Side = Literal["before", "after"]

NO_REGIONS = ".seh_ directives cannot start a region"

_INDENT = "    "
_ONLY_A_COMMENT = re.compile(r"[\s;]*(?:/\*(?:(?!\*/).)*\*/\s*)*(?:(?://|@).*)?")


class _Dialect(NamedTuple):
    """What llvm-mc wants to read on one architecture, and what it can make of it."""

    comment: str
    preamble: tuple[str, ...]  # before a function's label
    inst: Callable[[bytes], str]  # writes an instruction as a number
    splits_functions: bool
    aligns_inside_functions: bool


def _thumb_inst(raw: bytes) -> str:
    return f".inst.{'n' if len(raw) == 2 else 'w'} 0x{raw[1::-1].hex()}{raw[:1:-1].hex()}"


_DIALECTS = {
    "arm64": _Dialect(
        comment="//",
        preamble=(".text", ".globl {}", ".p2align 2"),
        inst=lambda raw: f".inst 0x{raw[::-1].hex()}",
        splits_functions=True,
        aligns_inside_functions=False,
    ),
    "arm": _Dialect(
        comment="@",
        preamble=(".text", ".syntax unified", ".thumb", ".globl {}", ".p2align 2", ".thumb_func"),
        inst=_thumb_inst,
        splits_functions=False,
        aligns_inside_functions=True,
    ),
}


class Directive(NamedTuple):
    """A `.seh_*` directive to be written, and where in the function it belongs."""

    text: str
    offset: int
    side: Side  # before the instruction that starts there, or after the one that ends there
    encloses: range = range(0)  # the code that it opens or closes


def annotate_source(source: Source) -> str:
    # For each side of a statement: the directives that it needs, by the offset of the round.
    needs: dict[tuple[Statement, Side], dict[int, list[str]]] = defaultdict(dict)
    line_tables = {}
    for origin in source.origins:
        function, lines, opening, closing = origin
        if not function.is_inferred:
            function.encode(layout="compact", max_fragment=None)  # wrong directives are refused
            continue
        directives = _directives(function, None if closing else opening.operands)
        if not _DIALECTS[function.arch].aligns_inside_functions:
            _refuse_alignment(source, origin)
        for directive in directives:
            with function.blamed():
                statement = _anchor(function, lines, directive)
            rounds = needs[statement, directive.side]
            rounds.setdefault(function.offset + directive.offset, []).append(directive.text)
            line_tables[statement] = lines
    additions = {}
    for (statement, side), rounds in needs.items():
        first, *others = rounds.values()
        skips_a_round = len(rounds) < line_tables[statement].rounds[statement]
        if skips_a_round or any(other != first for other in others):
            cause = "needs different directives in the rounds of its .rept; write them out"
            raise source.error(statement, cause)
        additions[statement, side] = first
    return _insert(source.text, additions)


def annotate_raw(function: Function) -> str:
    arch, name, code = architecture(function.arch), function.name, function.code
    before = defaultdict(list)
    for directive in _directives(function, name):
        before[directive.offset].append(directive.text)
    dialect = _DIALECTS[function.arch]
    lines = [_INDENT + line.format(name) for line in dialect.preamble] + [f"{name}:"]
    stops = sorted(before)
    for start, end in zip(stops, [*stops[1:], len(code)], strict=True):
        lines += [_INDENT + text for text in before[start]]
        # Cutting at each directive keeps data from swallowing half of the next instruction.
        for raw in arch.each_instruction(code[start:end]):
            lines.append(f"{_INDENT}{dialect.inst(raw):24}{dialect.comment} {arch.lift(raw).text}")
    return "\n".join(lines) + "\n"


def _directives(function: Function, name: str | None) -> list[Directive]:
    blocks = function.encode(layout="coreclr", max_fragment=None, no_regions=NO_REGIONS)
    with function.blamed():
        return seh_directives(blocks, name)


def seh_directives(blocks: Sequence[Block], name: str | None) -> list[Directive]:
    """In the order in which they are written. With a name, .seh_proc and .seh_endproc too.

    The blocks have the `coreclr` layout, in which each code names what its own instruction does.
    """
    arch, whole, prolog = blocks[0].arch, range(blocks[-1].end), blocks[0].decode().prolog
    if len(blocks) > 1 and not _DIALECTS[arch].splits_functions:
        cause = "this function needs several fragments, and llvm-mc cannot split Thumb code"
        raise UnwindError(cause)
    directives = [Directive(f".seh_proc {name}", 0, "before", whole)] if name else []
    at = 0
    for code in prolog:
        at += code.opsize
        directives.append(Directive(directive_for(arch, code), at, "after"))
    side: Side = "after" if prolog else "before"
    directives.append(Directive(".seh_endprologue", at, side, range(at) or whole))
    for block in blocks:
        for epilog in block.decode().epilogs:
            directives += _of_epilog(arch, block.start + epilog.start, epilog)
    if name:
        directives.append(Directive(".seh_endproc", len(whole), "after", whole))
    return directives


def _of_epilog(arch: str, at: int, epilog: Epilog) -> Iterator[Directive]:
    # On ARM64 the return comes after the directives, and on Thumb among them.
    codes = epilog.codes[:-1] if epilog.codes[-1].name == "end" else epilog.codes
    span = range(at, at + extent(codes))
    condition = f"_cond {epilog.condition}" if epilog.condition else ""
    yield Directive(f".seh_startepilogue{condition}", at, "before", span)
    for code in codes:
        at += code.opsize
        yield Directive(directive_for(arch, code), at, "after")
    yield Directive(".seh_endepilogue", at, "after" if codes else "before", span)


def _anchor(function: Function, lines: LineTable, directive: Directive) -> Statement:
    """The statement that a directive is written beside."""
    is_after = directive.side == "after"
    offset = function.offset + directive.offset
    byte = offset - is_after
    if around := lines.repeat_at(byte):
        start, end, repeat = around
        is_enclosed = all(at - function.offset in directive.encloses for at in (start, end - 1))
        if is_enclosed and offset == (end if is_after else start):
            return repeat.closing if is_after else repeat.statement
    item = lines.at(byte)
    if offset != (item.end if is_after else item.start):
        raise UnwindError(
            f"{item.statement} makes several instructions, and {directive.text} must come between "
            "two of them; write them one by one",
            offset=byte - function.offset,
        )
    return item.statement


def _refuse_alignment(source: Source, origin: Origin) -> None:
    """llvm-mc needs an ARM64 function's length before it has laid out any padding."""
    function, lines, opening, closing = origin
    start, end = function.offset, function.offset + len(function.code)
    if closing is None:
        opening, closing = lines.at(start).statement, lines.at(end - 1).statement
    for item in lines.items(start, end + 1):
        aligns = item.kind == "padding" or (item.statement.name in POOLS and item.start < end)
        if aligns and opening.start <= item.statement.start <= closing.start:
            raise source.error(
                item.statement,
                "aligns inside a function, and llvm-mc aborts on that once the function has "
                "unwind info; pad with nop, or move this past the function's end",
            )


def _insert(text: str, additions: dict[tuple[Statement, Side], list[str]]) -> str:
    """Directives get lines of their own, unless that would mean breaking one of the text's."""
    text = text.removesuffix("\n") + "\n"
    edits = []
    for (statement, side), directives in additions.items():
        line_start = text.rfind("\n", 0, statement.start) + 1
        line_end = text.index("\n", statement.end)
        lead = text[line_start : statement.start]
        indent = _INDENT if lead.strip() else lead
        lines = "".join(f"{indent}{directive}\n" for directive in directives)
        if side == "before" and lead.strip():
            at, addition = statement.start, "".join(f"{each}; " for each in directives)
        elif side == "before":
            at, addition = line_start, lines
        elif _ONLY_A_COMMENT.fullmatch(text, statement.end, line_end):
            at, addition = line_end + 1, lines
        else:
            at, addition = statement.end, "".join(f"; {each}" for each in directives)
        edits.append((at, statement.start, addition))
    parts, done = [], 0
    for at, _, addition in sorted(edits):
        parts += [text[done:at], addition]
        done = at
    return "".join([*parts, text[done:]])
