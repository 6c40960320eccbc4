"""The `.seh_*` or `.cfi_*` directives that a function of a binary needs, from its bytes alone.

They are given only if `verify` proves them where the function lies.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from jitunwind._analysis.flow import sp_change
from jitunwind._analysis.program import Program
from jitunwind._analysis.rules import analyzed, rules_of
from jitunwind._binaries.binary import Binary
from jitunwind._binaries.missing import function_end
from jitunwind._errors import UnwindError
from jitunwind._infer import infer_function
from jitunwind._infer.fragments import Form
from jitunwind._isa import ARM64, THUMB
from jitunwind._isa.instruction import Instruction
from jitunwind._rules.premises import Premises, checked_premises
from jitunwind._source.annotate import NO_REGIONS, Directive, seh_directives
from jitunwind._source.cfi import cfi_directives
from jitunwind._source.relocations import Relocation, pointed_outside
from jitunwind._verify import verify_table
from jitunwind._verify.entries import Table
from jitunwind._verify.report import Report
from jitunwind._verify.rules import verify_function
from jitunwind._xdata.block import unchecked_block
from jitunwind._xdata.codes import extent
from jitunwind._xdata.record import Record

# The kind of relocation that an instruction takes, by its text. The first match counts.
_RELOCATIONS = {
    ARM64: {
        r"bl? ": "BRANCH26",
        r"tbn?z ": "BRANCH14",
        r"adrp? ": "REL21",
        r"b\.|cbn?z |ldr[^[]*$": "BRANCH19",
    },
    THUMB: {r"(b|bl|blx)(\.w)? ": "BRANCH24T", r"b..\.w ": "BRANCH20T"},
}
_ADVICE = re.compile(
    r"(; |, or )[^;]*?`(entries|helper_calls|jumps|outermost|parent|preserved)\b[^)]*"
    r"|: state how far with .*"
)
_PLAIN_NAME = re.compile(r"[A-Za-z_.$][\w.$]*", re.ASCII)
_SPLIT_SIZES = range(4081, 8177)  # which packed data allocates with two instructions
_CONTEXT = 1  # instructions to show on each side of one that has directives


class Line(NamedTuple):
    """An instruction, and the directives to write before and after it."""

    address: int
    instruction: str
    before: tuple[str, ...]
    after: tuple[str, ...]


def directives(binary: Binary, start: int, end: int | None = None) -> list[Line]:
    """Every instruction of the function at `start`. An error's offset counts from there."""
    program, end = binary.program, end or function_end(binary, start)
    if end is None or not 0 < end - start == len(program.read(start, end - start)):
        raise UnwindError(f"there is no whole function at {start:#x}")
    try:
        code, premises = _on_its_own(program, start, end)
        if binary.has_cfi:
            found = _cfi(program, start, code, premises)
        else:
            found = _seh(program, start, code, premises, _name(binary, start))
    except UnwindError as error:
        raise UnwindError(without_advice(error.cause), offset=error.offset) from None
    return list(_lines(program, start, end, found))


def without_advice(refusal: str) -> str:
    """The options that it names are for callers of `analyze`, and a binary can give none."""
    return _ADVICE.sub("", refusal)


def listing(lines: list[Line]) -> Iterator[str]:
    """As text, less the instructions that are far from any directive."""
    start, is_skipping = lines[0].address, False
    for index, line in enumerate(lines):
        near = lines[max(index - _CONTEXT, 0) : index + _CONTEXT + 1]
        if not any(each.before or each.after for each in near):
            yield from [] if is_skipping else [f"{'':8}  ..."]
            is_skipping = True
            continue
        is_skipping = False
        yield from (f"{'':8}  {directive}" for directive in line.before)
        yield f"{line.address - start:+#8x}  {line.instruction}"
        yield from (f"{'':8}  {directive}" for directive in line.after)


def _instructions(program: Program, start: int, end: int) -> Iterator[tuple[int, Instruction]]:
    for raw in program.arch.each_instruction(program.read(start, end - start)):
        yield start, program.arch.lift(raw)
        start += len(raw)


def _on_its_own(program: Program, start: int, end: int) -> tuple[bytes, Premises]:
    """The function's code, and what only the rest of the file can tell about it."""
    relocations, helper_calls = [], {}
    for pc, instruction in _instructions(program, start, end):
        # An `adrp` counts from its own page, and the code is about to lose its address.
        if pc in program.relocated or instruction.text.startswith("adrp "):
            kinds = _RELOCATIONS[program.arch].items()
            kind = next((kind for text, kind in kinds if re.match(text, instruction.text)), "")
            relocations.append(Relocation(pc - start, kind, instruction.text, 0))
        target = program.target_of(pc, instruction) if instruction.flow == "call" else None
        is_elsewhere = target is not None and not start <= target < end
        if is_elsewhere and (change := sp_change(program, target or 0)):
            helper_calls[pc - start] = change
    code = pointed_outside(program.read(start, end - start), relocations)
    return code, checked_premises(program.arch, len(code), helper_calls=helper_calls)


def _seh(
    program: Program, start: int, code: bytes, premises: Premises, name: str
) -> list[Directive]:
    blocks = infer_function(program.arch, code, premises, Form(compact=False), NO_REGIONS)
    placed = [
        unchecked_block(it.arch, start + it.start, start + it.end, it.xdata, it.packed)
        for it in blocks
    ]
    for index, report in verify_table(Table(program, placed)).items():
        _require_proof(report, blocks[index].start)
    found = seh_directives(blocks, name)
    if program.arch is ARM64 and _would_be_packed_wrongly(record := blocks[0].decode()):
        count, end = 1 + len(record.prolog), extent(record.prolog) + 4
        longer = [Directive(text, end, "after") for text in (".seh_nop", ".seh_endprologue")]
        found[count : count + 1] = longer
    return found


def _would_be_packed_wrongly(record: Record) -> bool:
    """llvm-mc packs one large allocation, which then stands for two, unless there is a nop."""
    steps = [code.step for code in record.prolog]
    has_body = len(record.epilogs) == 1 and record.epilogs[0].start > extent(record.prolog)
    has_nop = any(step.kind == "nop" for step in steps)
    return has_body and not has_nop and any(step.size in _SPLIT_SIZES for step in steps)


def _cfi(program: Program, start: int, code: bytes, premises: Premises) -> list[Directive]:
    rules = rules_of(analyzed(program.arch, code, premises), premises)
    for offset, rule in rules:
        if rule.caller_sp.base == "sp" and rule.caller_sp.offset < 0:
            cause = "sp is above where it started, so this may be entered inside another frame"
            raise UnwindError(cause, offset=offset)
    _require_proof(verify_function(program, start, rules, is_called=True, calls_only=False), 0)
    found = [Directive(".cfi_startproc", 0, "before")]
    for offset, texts in cfi_directives(rules).items():
        # A change is the work of the instruction before it, unless that has gone elsewhere.
        follows = offset and not program.instruction_at(start + offset - 4).leaves
        found += [Directive(text, offset, "after" if follows else "before") for text in texts]
    return [*found, Directive(".cfi_endproc", len(code), "after")]


def _require_proof(report: Report, origin: int) -> None:
    for finding in report.findings:
        cause = f"no directives can be proved: {finding.message}"
        raise UnwindError(cause, offset=origin + finding.offset)


def _name(binary: Binary, start: int) -> str:
    name = next(iter(binary.names.get(start, ())), f"function_{start:x}")
    return name if _PLAIN_NAME.fullmatch(name) else f'"{name}"'


def _lines(program: Program, start: int, end: int, found: Iterable[Directive]) -> Iterator[Line]:
    texts = defaultdict[tuple[int, str], tuple[str, ...]](tuple)
    for directive in found:
        texts[start + directive.offset, directive.side] += (directive.text,)
    # Cutting at each directive keeps data from swallowing half of the next instruction.
    for first, last in pairwise(sorted({start, end, *(at for at, _ in texts)})):
        for pc, instruction in _instructions(program, first, last):
            after = texts.get((pc + instruction.size, "after"), ())
            yield Line(pc, instruction.text, texts.get((pc, "before"), ()), after)
