"""One stretch of a function, which owns its codes and epilogs and gets one block.

A JIT pays for these calls on every function, so each does little more than one cached step.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitunwind._emit import codes as steps
from jitunwind._emit.check import epilog_condition
from jitunwind._emit.codes import UnwindCodes, cached, extend
from jitunwind._emit.emitter import CodeBuffer, Emitter, bytes_in, check_emitter, offset_in
from jitunwind._emit.final import Callees, Part, check_function
from jitunwind._emit.listing import listing
from jitunwind._emit.screen import is_harmless
from jitunwind._errors import UnwindError
from jitunwind._isa import ARM64, Architecture
from jitunwind._rules import Rule
from jitunwind._xdata.block import Block
from jitunwind._xdata.codes import SIGN_WITH_KEY_A, join
from jitunwind._xdata.encode import MAX_CODE_BYTES, BlockTemplate, FragmentCodes, plan, stamp

_TWO_INSTRUCTIONS = 8
_SIGN = SIGN_WITH_KEY_A.raw
_NO_CALLEES = Callees()
_UNREADABLE = (
    "the emitter's read gives no code here, but the check needs all of it: "
    "keep the code until allocate, or pass check=False"
)


class UnwindFragmentInfo:
    """A stretch of a function that gets one block, with its codes and epilogs.

    Get one from `UnwindInfo.fragments`. An `UnwindInfo` starts with one for the whole function, and
    cuts any others from that. This is CoreCLR's `UnwindFragmentInfo`.
    """

    def __init__(
        self,
        arch: Architecture,
        emitter: Emitter[Any],
        compact: bool,
        check: bool,
        parent: Rule | None = None,
    ) -> None:
        self._arch, self._emitter, self._compact, self._check = arch, emitter, compact, check
        self._offset: Callable[[Any], int]
        self._read: Callable[[int, int], bytes]
        self._settle: Callable[[int, bool], None] | None
        if type(emitter) is CodeBuffer:
            # Its marks are its offsets, and `index` says so at a fifth of the cost.
            self._offset, self._read, self._settle = index, emitter.read, None
        else:
            check_emitter(emitter)
            self._offset, self._read = partial(offset_in, emitter), partial(bytes_in, emitter)
            self._settle = getattr(emitter, "settle_from", None)
        self._start = self._end = self._mark = emitter.location()
        self._prolog: UnwindCodes = cached[steps.begin_prolog, arch, parent]
        self._epilogs: list[UnwindCodes] = []
        self._marks: list[Any] = []  # where each epilog starts
        self._phantoms = 0  # how many times the prolog was handed on to get here
        # The prolog or epilog that takes the next code starts at `_mark`, whose offset is `_at`.
        self._open: UnwindCodes | None = self._prolog
        self._at = self._offset(self._mark)
        self._may_leave_early = False
        self._template: BlockTemplate | None = None
        self._reserved_length = 0
        self._cut_from: UnwindFragmentInfo | None = None
        # These hold for all fragments that are cut from this one.
        self._closed = self._has_reserved = self._has_cold_part = False
        self._checked_code = b""  # as of the last check of the whole function
        self._callees = _NO_CALLEES
        self._handler = b""
        self._parts: list[UnwindFragmentInfo] | None = None  # the hot one, and the cold ones

    def add_code(self, code: bytes, /) -> None:
        """Takes the next `code`, as `UnwindInfo.add_code` does (CoreCLR: `AddCode`)."""
        codes, written = self._open or self._require_open(), None
        step: Callable[..., UnwindCodes] = extend
        at = self._at + codes.length
        if self._settle:
            self._settle(at, True)
        if self._check:
            written = self._read(at, at + _TWO_INSTRUCTIONS)
        try:
            raw = code if type(code) is bytes else _raw(code)
            if written is None and raw == _SIGN and self._arch is ARM64:
                with suppress(Exception):  # an unchecked emitter need not give its code back
                    step, written = steps.sign_on_trust, self._read(at, at + 4)
            self._open = cached[step, codes, raw, written]
        except UnwindError as error:
            raise self._placed(error) from None

    def add_epilog(self, *, condition: str | None = None, to_parent: bool = False) -> None:
        """Starts an epilog at the present location (CoreCLR: `AddEpilog`).

        `condition`, `to_parent` and the errors are those of `UnwindInfo.add_epilog`.
        """
        mark = self._emitter.location()
        here = self._offset(mark)
        finished = self._finished(here)
        prolog = finished.scope.prolog or finished
        is_early = self._may_leave_early or (self._check and finished.branches)
        if condition is None and not self._arch.scope_condition.bits:
            self._open = cached[steps.begin_epilog, prolog, is_early, bool(to_parent)]
        else:
            when = self._condition_at(self._at + finished.length, here, condition)
            self._open = cached[(steps.begin_epilog, prolog, is_early, bool(to_parent), *when)]
        if finished is not prolog:
            self._epilogs.append(finished)
        self._marks.append(mark)
        self._prolog, self._mark, self._at, self._may_leave_early = prolog, mark, here, is_early

    def reserve(self) -> int:
        """Fixes the block's form, and returns its `.xdata` size, which is 0 if it is packed.

        It raises as `UnwindInfo.reserve` does. CoreCLR: `MergeCodes`, `Size` and `Reserve`.
        """
        whole = self._cut_from or self
        if self._template is None:
            self._template, self._reserved_length = self._plan()
            whole._has_reserved = True
        size = self._template.size
        return size and size + len(whole._handler)

    def allocate(self) -> Block:
        """Returns the block, from the final offsets and bytes.

        It raises as `UnwindInfo.allocate` does. CoreCLR: `Finalize` and `Allocate`.
        """
        whole, offset, template = self._cut_from or self, self._offset, self._template
        if not (whole._closed and self._emitter.is_final(whole._start, whole._end)):
            self._require_closed("allocate")
            raise UnwindError(
                "allocate needs final offsets, but some may still shrink: finish first"
            )
        if template is None:
            template, room = self._plan()
        else:
            room = self._reserved_length
        origin, start, end = offset(whole._start), offset(self._start), offset(self._end)
        starts = [offset(mark) - start for mark in self._marks]
        if cause := self._broken_plan(template, room, end - start, starts):
            raise UnwindError(cause, offset=start - origin)
        if self._check:
            if len(code := self._read(start, end)) < end - start:
                raise UnwindError(_UNREADABLE, offset=start - origin + len(code))
            is_alone = whole is self and not (self._parts or self._callees.sp_changes)
            is_right = is_alone and is_harmless(code, self._prolog, self._epilogs, starts)
            if not (is_right or whole._checked_code.startswith(code, start - origin)):
                whole._check_parts()
        self._template, self._reserved_length, whole._has_reserved = template, room, True
        return stamp(self._arch, template, start - origin, end - origin, starts, whole._handler)

    def dump(self) -> str:
        """Returns this fragment's part of `UnwindInfo.dump` (CoreCLR: `Dump`)."""
        starts = [self._offset(mark) - self._origin() for mark in self._marks]
        size = None if self._template is None else self.reserve()
        try:
            template = self._template or (self._plan()[0] if self._closed else None)
        except UnwindError:
            template = None
        return listing(range(self.start, self.end), self._shape(), starts, template, size)

    @property
    def start(self) -> int:
        """Its offset in its `UnwindInfo`, as far as is known now (CoreCLR: `GetStartOffset`)."""
        return self._offset(self._start) - self._origin()

    @property
    def end(self) -> int:
        """Where it ends. Until the function is closed, that is the present location."""
        end = self._emitter.location() if self._open else self._end
        return self._offset(end) - self._origin()

    @property
    def has_phantom_prolog(self) -> bool:
        """Whether the prolog ran before this fragment (CoreCLR: `ufiHasPhantomProlog`)."""
        return bool(self._phantoms or self._prolog.scope.parent)

    @property
    def epilog_count(self) -> int:
        """How many epilogs it has (CoreCLR: `EpilogCount`)."""
        return len(self._marks)

    @property
    def codes(self) -> NDArray[np.uint8]:
        """The merged and padded codes, read-only, or none if it is packed (CoreCLR: `GetCodes`).

        It raises `UnwindError` until the function is closed.
        """
        return np.frombuffer((self._template or self._plan()[0]).codes, np.uint8)

    # Taking codes

    def _infer_codes(self) -> None:
        codes = self._require_open()
        at = self._at + codes.length
        if self._settle:
            self._settle(at, bool(self._marks))  # in an epilog, a jump would end it
        if not self._check:  # inference builds on the codes that were taken on trust
            prolog = self._replayed(self._prolog, self._start, None) if self._marks else None
            codes = self._replayed(codes, self._mark, prolog)
        written = self._read(at, at + 4 * (MAX_CODE_BYTES + 1))
        try:
            for instruction in self._arch.each_instruction(written):
                codes = cached[steps.extend_by_inference, codes, instruction]
        except UnwindError as error:
            raise self._placed(error) from None
        self._open = codes

    def _update_codes(self) -> None:
        prolog, epilogs = self._so_far()
        prolog = self._replayed(prolog, self._start, None, mend=True)
        pairs = zip(epilogs, self._marks, strict=True)
        epilogs = [self._replayed(epilog, mark, prolog, mend=True) for epilog, mark in pairs]
        if self._open:
            self._open = epilogs.pop() if epilogs else prolog
        self._prolog, self._epilogs = prolog, epilogs

    def _replayed(
        self, codes: UnwindCodes, mark: Any, prolog: UnwindCodes | None, *, mend: bool = False
    ) -> UnwindCodes:
        """The same codes, checked against the emitter's present bytes."""
        at = self._offset(mark)
        code = self._read(at, at + codes.length)
        return steps.replay(codes, prolog, code, at - self._origin(), mend=mend)

    def _so_far(self) -> tuple[UnwindCodes, list[UnwindCodes]]:
        """The prolog and the epilogs, the open one included."""
        if self._open and self._marks:
            return self._prolog, [*self._epilogs, self._open]
        return self._open or self._prolog, self._epilogs

    def _close(self) -> None:
        mark = self._emitter.location()
        here = self._offset(mark)
        finished = self._finished(here)
        if self._marks:
            self._epilogs.append(finished)
        elif here == self._at:
            raise UnwindError("the function is empty: create the UnwindInfo before its code")
        else:
            self._prolog = finished
        self._end, self._closed, self._open = mark, True, None

    def _finished(self, here: int) -> UnwindCodes:
        """The open prolog or epilog with its ending, given that the next part starts here."""
        codes, read = self._open or self._require_open(), self._read
        self._at = start = self._offset(self._mark)
        end = start + codes.length
        try:
            if not self._marks:
                if self._check and end < here and not (codes.frame and codes.frame.sp_is_free):
                    # An odd count, since an emitter may keep a branch long that is read exactly.
                    steps.check_first_of_body(codes, read(end, end + 5)[:4])
            elif codes.ended:
                pass
            elif self._check:
                codes = cached[steps.end_checked, codes, read(end, end + 4)]
            elif self._arch.has_narrow_instructions:
                last = read(end - codes.last.opsize, end) if codes.last else b""
                codes = cached[steps.end_on_trust, codes, last, read(end, end + 4)]
            else:
                codes = cached[extend, codes, self._arch.end, None]
            if start + codes.length > here:
                cause = f"the codes stand for {codes.length} bytes, but {here - start} were written"
                raise UnwindError(cause, offset=0)
            if (here - start) % self._arch.unit:
                cause = f"this is not a multiple of {self._arch.unit} bytes into the function"
                raise UnwindError(cause, offset=here - start)
        except UnwindError as error:
            raise self._placed(error) from None
        return codes

    def _condition_at(self, floor: int, here: int, condition: str | None) -> tuple[int, int]:
        def pending() -> tuple[int, ...]:
            return self._arch.pending_conditions(self._read, floor, here) or ()

        try:
            return epilog_condition(self._arch, condition, pending if self._check else None)
        except UnwindError as error:
            raise UnwindError(error.cause, offset=here - self._origin()) from None

    def _require_open(self) -> UnwindCodes:
        if self._open is None:
            raise UnwindError("the function is closed, so it takes no more codes or epilogs")
        return self._open

    def _require_closed(self, name: str) -> None:
        if self._open:
            raise UnwindError(f"{name} needs the function's end: call close after its last byte")
        if not (self._cut_from or self)._closed:
            cause = "hot_cold_split_codes has replaced this fragment: get the fragments again"
            raise UnwindError(cause)

    def _placed(self, error: UnwindError) -> UnwindError:
        """Move an error's offset from the open prolog or epilog to the function."""
        at = self._at + (error.offset or 0)
        is_written = at < self._offset(self._emitter.location())
        is_unreadable = self._check and is_written and not self._read(at, at + 1)
        cause = _UNREADABLE if is_unreadable else error.cause
        return UnwindError(cause, offset=at - self._origin())

    def _origin(self) -> int:
        return self._offset((self._cut_from or self)._start)

    # Making the block

    def _shape(self) -> FragmentCodes:
        prolog, epilogs = self._so_far()
        return _shape_of(prolog, self._compact, self._phantoms, False, False, *epilogs)

    def _plan(self) -> tuple[BlockTemplate, int]:
        """The form of the block, and the length that it was chosen for."""
        whole, arch = self._cut_from or self, self._arch
        offset, epilogs = self._offset, self._epilogs
        if not whole._closed:
            self._require_closed("reserve")
        end = offset(self._end)
        length = end - offset(self._start)
        at_end = len(epilogs) == 1 and offset(self._marks[0]) + epilogs[0].length == end
        if whole._has_cold_part and not self._compact and self._end == whole._end:
            at_end = False  # CoreCLR does not see that the last epilog of a hot part ends it
        packable = length <= arch.max_packed_length and not whole._handler
        try:
            if length > arch.max_length:
                raise UnwindError(
                    f"a fragment holds at most {arch.max_length:#x} bytes, not {length:#x}, "
                    "and the emitter allows no cut in it"
                )
            prolog, compact, phantoms = self._prolog, self._compact, self._phantoms
            call = _template, prolog, compact, phantoms, at_end, packable, *epilogs
            return cached[call], length
        except UnwindError as error:
            raise UnwindError(error.cause, offset=self.start) from None

    def _broken_plan(
        self, template: BlockTemplate, room: int, length: int, starts: list[int]
    ) -> str | None:
        """How the final offsets contradict what `reserve` relied on."""
        unit = self._arch.unit
        if length > room:
            return f"the fragment grew from {room} to {length} bytes after reserve"
        if length <= 0 or length % unit:
            return f"the fragment shrank to {length} bytes, which no block can describe"
        used = 0 if self._phantoms else self._prolog.length
        for number, at in enumerate(starts):
            if at < used or at % unit:
                return f"the epilog at {at:#x} has moved into the prolog or epilog before it"
            used = at + self._epilogs[number].length
        if used > length:
            return "a prolog or an epilog shrank after its codes were added"
        if starts and not template.scopes and used != length:
            return "the epilog no longer ends the fragment, as it did at reserve"
        return None

    def _check_parts(self) -> None:
        """Check the function whole, with those of its hot and cold parts that are final."""
        offset, emitter, origin = self._offset, self._emitter, self._origin()
        parts = {}
        for each in self._parts or [self]:
            if emitter.is_final(each._start, each._end):
                start, end = offset(each._start), offset(each._end)
                starts = [offset(mark) - start for mark in each._marks]
                code = self._read(start, end)
                parts[each] = Part(start, code, each._phantoms > 0, each._epilogs, starts)
        check_function(self._prolog, list(parts.values()), origin, self._callees)
        self._checked_code = parts[self].code


def _raw(code: object) -> bytes:
    if not isinstance(code, bytes | bytearray | memoryview):
        raise UnwindError(f"add_code takes one code as bytes, not {type(code).__name__}")
    return bytes(code)


def _shape_of(
    prolog: UnwindCodes,
    compact: bool,
    phantoms: int,
    at_end: bool,
    packable: bool,
    *epilogs: UnwindCodes,
) -> FragmentCodes:
    spelled = tuple([(each.stored(), each.scope.condition) for each in epilogs])
    arch, codes, key_a = prolog.scope.arch, prolog.buffer.tobytes(), prolog.signs_with_key_a
    parent = join(prolog.scope.phantom[::-1])
    # An epilog that the header names is taken for none at all if it starts with end_c.
    at_end = at_end and not epilogs[0].scope.parent
    return FragmentCodes(arch, compact, codes, phantoms, spelled, at_end, packable, key_a, parent)


def _template(*shape: Any) -> BlockTemplate:
    return plan(_shape_of(*shape))
