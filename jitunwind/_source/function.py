"""A function of a file, and its unwind info: replayed from its directives, or else inferred."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from jitunwind import arm, arm64, dwarf
from jitunwind._analysis.rules import analyze, ends_backtraces
from jitunwind._emit.emitter import CodeBuffer
from jitunwind._emit.final import Callees
from jitunwind._emit.info import UnwindInfo, checked_max_size, handler_bytes, is_compact
from jitunwind._errors import UnwindError
from jitunwind._infer import infer_function
from jitunwind._infer.fragments import Form
from jitunwind._isa import architecture
from jitunwind._isa.steps import CONDITION_NUMBERS
from jitunwind._rules import LEAF, Rules
from jitunwind._rules.premises import Premises, checked_premises
from jitunwind._source.relocations import Relocation, pointed_outside
from jitunwind._verify import verify
from jitunwind._xdata.block import Block
from jitunwind._xdata.regions import blocks_for
from jitunwind._xdata.unfold import NO_END

_COMMON_BOUNDARIES = (".seh_endprologue", ".seh_startepilogue", ".seh_endepilogue")
BOUNDARIES = {"arm64": _COMMON_BOUNDARIES, "arm": (*_COMMON_BOUNDARIES, ".seh_startepilogue_cond")}
# The codes that end a Thumb epilog, by its last directive. A nop there stands for the return.
_THUMB_ENDINGS = {
    arm.nop(): (arm.end(opsize=2),),
    arm.nop(wide=True): (arm.end(opsize=4),),
    **{code: (code,) for code in (arm.end(), arm.end(opsize=2), arm.end(opsize=4))},
}
# Only JSON can give these options.
_ADVICE_ON_OPTIONS = re.compile(
    r"(; |, or )[^;,]*`(entries|jumps|outermost|parent|preserved)\b[^;]*"
)


class Handler(NamedTuple):
    """What `.seh_handler` names, and what follows `.seh_handlerdata`."""

    symbol: str
    data: bytes
    relocations: list[Relocation]


class SehDirective(NamedTuple):
    """A `.seh_*` directive: one of the boundaries, or else an unwind code."""

    offset: int
    place: str
    name: str
    operands: str
    code: bytes


@dataclass(frozen=True)
class Function:
    """The machine code of one function, with all that its file says about it."""

    name: str
    arch: str
    code: bytes
    place: str  # file:line
    place_of: Callable[[int], str]  # the same for an offset in the code
    section: str = ".text"
    offset: int = 0  # within the section
    relocations: list[Relocation] = field(default_factory=list)
    # An instruction's offset, and its target's in the section.
    outside: list[tuple[int, int]] = field(default_factory=list)
    handler: Handler | None = None
    notes: list[SehDirective] = field(default_factory=list)
    helper_calls: Mapping[int, int] = field(default_factory=dict)  # as for `infer`
    stated: Premises | None = None  # all options of `analyze`, if its file can give them
    address: int | None = None
    is_leaf: bool = False  # it is known to make no frame, on any path

    @property
    def is_inferred(self) -> bool:
        return not self.notes

    def encode(self, *, layout: str, max_fragment: int | None, no_regions: str = "") -> list[Block]:
        if self.is_inferred:
            with self.blamed():
                try:
                    return self._inferred(layout, max_fragment, no_regions)
                except UnwindError:
                    if not self.is_leaf or self.handler:
                        raise
                # Where a leaf's jumps lead makes no difference to its unwind info.
                limit = checked_max_size(max_fragment)
                return blocks_for(self._rules(), compact=is_compact(layout), max_size=limit)
        with self.blamed():
            replay = _Replay(self, layout)
        with self.blamed(lambda: replay.place):
            info = replay.run()
        with self.blamed():
            if self.handler:
                info.set_handler(0, self.handler.data)  # its address is the linker's to give
            if max_fragment is not None:
                info.split(max_size=max_fragment)
            return info.allocate()

    @property
    def premises(self) -> Premises:
        arch, length = architecture(self.arch), len(self.code)
        return self.stated or checked_premises(arch, length, helper_calls=self.helper_calls)

    def eh_frame(self) -> bytes:
        """A whole section, for the code at its address, or else at its offset."""
        blocks = None if self.is_inferred else self.encode(layout="compact", max_fragment=None)
        address = self.offset if self.address is None else self.address
        with self.blamed():
            return bytes(dwarf.eh_frame(blocks or self._rules(), address=address))

    def _rules(self) -> Rules:
        if self.is_leaf:
            return Rules(self.arch, len(self.code), {0: LEAF})
        code = pointed_outside(self.code, self.relocations)
        return analyze(self.arch, code, **vars(self.premises))

    def _inferred(self, layout: str, max_fragment: int | None, no_regions: str) -> list[Block]:
        """Nothing is taken on trust, unless options say what `verify` cannot see."""
        arch, code = architecture(self.arch), pointed_outside(self.code, self.relocations)
        if ends_backtraces(arch, premises := self.premises):
            raise UnwindError(NO_END)
        plain, handler = Form(is_compact(layout)), b""
        if self.handler:
            handler = handler_bytes(arch, 0, self.handler.data)
            no_regions = "a handler would not be called in the prolog of a region"
        blocks = infer_function(arch, code, premises, plain, no_regions)
        if premises == Premises(helper_calls=premises.helper_calls):
            for each in verify(code, blocks, helper_calls=self.helper_calls).findings:
                raise UnwindError(f"no table can be proved: {each.message}", offset=each.offset)
        form = Form(plain.compact, checked_max_size(max_fragment), handler)
        return blocks if form == plain else infer_function(arch, code, premises, form)

    @contextmanager
    def blamed(self, otherwise: Callable[[], str] | None = None) -> Iterator[None]:
        """Turn the offset of an error into its place in the file."""
        try:
            yield
        except UnwindError as error:
            cause = error.cause.replace("call add_epilog", "put .seh_startepilogue")
            if self.stated:
                cause = cause.replace("`outermost=True`", '`"outermost": true`')
            else:
                cause = _ADVICE_ON_OPTIONS.sub("", cause)
                cause = cause.replace("with helper_calls", "with --helper")
            cause = re.sub(r"(an |its )?add_code", "a .seh_ directive", cause)
            if error.offset is not None and error.offset < len(self.code):
                raise UnwindError(cause, place=self.place_of(error.offset)) from None
            raise UnwindError(cause, place=otherwise() if otherwise else self.place) from None


class _Replay:
    """Writes the code up to each directive, then does what a JIT would do there."""

    def __init__(self, function: Function, layout: str) -> None:
        self._function = function
        self._buffer = CodeBuffer()
        self._info = UnwindInfo(function.arch, self._buffer, layout=layout)
        probes = {each.offset for each in function.relocations if each.symbol == "__chkstk"}
        self._info._whole._callees = Callees(function.helper_calls, probes)
        self._code = pointed_outside(function.code, function.relocations)
        self._part = "prolog"  # then "body" and "epilog" in turn
        self.place = function.place

    def run(self) -> UnwindInfo:
        function, notes = self._function, self._function.notes
        for note, following in pairwise([*notes, SehDirective(0, "", ".seh_endproc", "", b"")]):
            self.place = note.place
            if note.offset < self._buffer.location():
                raise UnwindError("a return or a tail branch must follow .seh_endepilogue")
            is_last = (following.name, following.offset) == (".seh_endepilogue", note.offset)
            if note.code:
                self._add_code(note, is_last)
            elif is_last and note.name.startswith(".seh_start") and function.arch == "arm":
                raise UnwindError("the epilog is empty; on Thumb it includes its return")
            else:
                self._boundary(note)
        if self._part != "body":
            raise UnwindError(f".seh_end{self._part}ue is missing")
        self.place = function.place
        self._write_to(len(function.code))
        self._info.close()
        return self._info

    def _write_to(self, offset: int) -> None:
        self._buffer.write(self._code[self._buffer.location() : offset])

    def _add_code(self, note: SehDirective, is_last: bool) -> None:
        if self._part == "body":
            raise UnwindError(f"{note.name} is outside the prolog and any epilog")
        self._write_to(note.offset)
        if not (is_last and self._part == "epilog" and self._function.arch == "arm"):
            self._info.add_code(note.code)
        else:
            for code in _THUMB_ENDINGS.get(note.code, (note.code, arm.end())):
                self._info.add_code(code)

    def _boundary(self, note: SehDirective) -> None:
        if note.name == ".seh_endprologue":
            self._leave(note, "prolog")
        elif note.name == ".seh_endepilogue":
            self._leave(note, "epilog")
            if self._function.arch == "arm64":
                if note.offset == len(self._function.code):
                    raise UnwindError("a return or a tail branch must follow .seh_endepilogue")
                self._write_to(note.offset + 4)
                self._info.add_code(arm64.end())
        elif self._part != "body":
            raise UnwindError(f".seh_end{self._part}ue is missing before this")
        else:
            condition = note.operands.lower() or None
            if condition and condition not in CONDITION_NUMBERS:
                raise UnwindError("expected a condition, such as eq")
            self._write_to(note.offset)
            self._info.add_epilog(condition=condition)
            self._part = "epilog"

    def _leave(self, note: SehDirective, part: str) -> None:
        if self._part != part:
            raise UnwindError(f"{note.name} is outside any {part}")
        if (described := self._buffer.location()) < note.offset:
            cause = f"this instruction has no .seh_ directive, but comes before {note.name}"
            if part == "epilog" and self._function.arch == "arm64":
                cause += " (the return goes after it)"
            raise UnwindError(
                f"{cause}; one that leaves the frame alone takes .seh_nop", offset=described
            )
        self._part = "body"
