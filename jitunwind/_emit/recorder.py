"""Collects one function's codes as they arrive, and has each one checked."""

from typing import Any, NamedTuple

import numpy as np

from jitunwind._arch import ARM, Architecture
from jitunwind._check import trace as traces
from jitunwind._check.disassemble import each_instruction
from jitunwind._check.trace import Trace
from jitunwind._emit.emitter import Emitter
from jitunwind._errors import UnwindError
from jitunwind._format.thumb import pending_conditions
from jitunwind._model import ALWAYS, CONDITIONS

_CONDITION_NUMBERS = {name: n for n, name in enumerate(CONDITIONS)} | {"hs": 2, "lo": 3}
_TWO_INSTRUCTIONS = 8


class EpilogSite(NamedTuple):
    """A finished epilog. Its codes are `first` to `last` in the function's buffer."""

    mark: Any
    length: int
    condition: int
    first: int
    last: int


class Recorder:
    """Every method either succeeds or leaves the recorder as it was."""

    def __init__(self, arch: Architecture, emitter: Emitter[Any], check: bool) -> None:
        self.arch = arch
        self.emitter = emitter
        self.check = check
        self.start = emitter.location()
        self.closed = False
        self.prolog = traces.begin_prolog(arch)
        self.prolog_size = 0
        self.epilogs: list[EpilogSite] = []
        self.handler = b""
        self.reserved = False
        # All codes in the order of their arrival: the prolog's, then each epilog's with its end.
        self._buffer = np.empty(64, np.uint8).data
        self._size = 0
        # The prolog or epilog that is being described.
        self._trace = self.prolog
        self._mark = self.start
        self._first = 0
        self._condition = ALWAYS
        self._governed = 0

    def codes(self, first: int, last: int) -> bytes:
        return self._buffer[first:last].tobytes()

    def add_code(self, code: bytes) -> None:
        if type(code) is not bytes:
            code = self._as_bytes(code)
        start = self._open_start()
        written = self._written(start, _TWO_INSTRUCTIONS) if self.check else None
        try:
            self._trace = traces.extend(self._trace, code, written)
        except UnwindError as error:
            raise self._placed(error, start) from None
        self._append(code)

    def infer_codes(self) -> None:
        start, trace, codes = self._open_start(), self._trace, b""
        try:
            if not self.check:
                trace = self._checked(trace, start)
            for instruction in each_instruction(self.arch, self._written(start)):
                code = traces.infer_code(trace, instruction)
                trace = traces.extend(trace, code, instruction)
                codes += code
        except UnwindError as error:
            raise self._placed(error, start) from None
        self._trace = trace
        self._append(codes)

    def add_epilog(self, condition: str | None) -> None:
        start = self._open_start()
        mark = self.emitter.location()
        here = self.emitter.offset(mark)
        trace = self._finished(start, here)
        number, governed = self._condition_at(start + trace.length, here, condition)
        self._commit(trace)
        self._trace = traces.begin_epilog(self.prolog)
        self._mark, self._first = mark, self._size
        self._condition, self._governed = number, governed

    def close(self) -> Any:
        """Returns the mark of the function's end."""
        start = self._open_start()
        mark = self.emitter.location()
        here = self.emitter.offset(mark)
        if here == self.emitter.offset(self.start):
            raise UnwindError("the function is empty: create the UnwindInfo before its code")
        self._commit(self._finished(start, here))
        self.closed = True
        return mark

    def _open_start(self) -> int:
        if self.closed:
            raise UnwindError("the function is closed, so it takes no more codes or epilogs")
        return self.emitter.offset(self._mark)

    def _written(self, start: int, limit: int = 1 << 13) -> bytes:
        """What follows the last code's instruction."""
        emitter = self.emitter
        start += self._trace.length
        return emitter.read(start, min(emitter.offset(emitter.location()), start + limit))

    def _checked(self, trace: Trace, start: int) -> Trace:
        """Check codes that were taken on trust, because inference builds on them."""
        checked = traces.begin_prolog(self.arch)
        if trace.context.in_epilog:
            prolog = self._checked(self.prolog, self.emitter.offset(self.start))
            checked = traces.begin_epilog(prolog)
        for code in trace.codes:
            at = start + checked.length
            checked = traces.extend(checked, code.raw, self.emitter.read(at, at + code.opsize))
        return checked

    def _finished(self, start: int, here: int) -> Trace:
        """The open prolog or epilog with its ending, given that the next part starts here."""
        trace = self._trace
        try:
            end = start + trace.length
            if not trace.context.in_epilog:
                if self.check and end < here and not trace.context.frame.sp_is_free:
                    traces.check_first_of_body(trace, self._written(start, _TWO_INSTRUCTIONS))
            elif not trace.ended:
                trace = self._with_implied_end(trace, end, here)
            if start + trace.length > here:
                cause = f"the codes stand for {trace.length} bytes, but {here - start} were written"
                raise UnwindError(cause, offset=0)
            if (here - start) % self.arch.unit:
                cause = f"this is not a multiple of {self.arch.unit} bytes into the function"
                raise UnwindError(cause, offset=here - start)
            if self._governed not in (0, sum(code.opsize > 0 for code in trace.codes)):
                raise UnwindError("a conditional epilog must end where its IT block does", offset=0)
        except UnwindError as error:
            raise self._placed(error, start) from None
        return trace

    def _with_implied_end(self, trace: Trace, end: int, here: int) -> Trace:
        if not self.check and self.arch is not ARM:
            return traces.extend(trace, self.arch.end, None)
        following = self.emitter.read(end, min(end + 4, here))
        if self.check:
            return traces.checked_end(trace, following)
        last = self.emitter.read(end - trace.codes[-1].opsize, end) if trace.codes else b""
        return traces.extend(trace, traces.implied_end(last, following), None)

    def _commit(self, trace: Trace) -> None:
        if not trace.context.in_epilog:
            self.prolog, self.prolog_size = trace, self._size
            return
        if not self._trace.ended:
            self._append(trace.codes[-1].raw)
        site = EpilogSite(self._mark, trace.length, self._condition, self._first, self._size)
        self.epilogs.append(site)

    def _condition_at(self, floor: int, here: int, condition: str | None) -> tuple[int, int]:
        """An epilog's condition, and how many instructions its IT block has left."""
        if condition is None and self.arch is not ARM:
            return ALWAYS, 0
        offset = here - self.emitter.offset(self.start)
        number = _CONDITION_NUMBERS.get("al" if condition is None else str(condition).lower())
        if number is None or (number != ALWAYS and self.arch is not ARM):
            raise UnwindError(
                f"{self.arch.name} has no epilog condition {condition!r}", offset=offset
            )
        # An explicit "al" vouches that whatever looks like an IT is data.
        if not self.check or (number == ALWAYS and condition is not None):
            return number, 0
        pending = pending_conditions(self.emitter.read, floor, here) or ()
        if set(pending) - {ALWAYS} == {number} - {ALWAYS}:
            return number, len(pending) if number != ALWAYS else 0
        if not pending:
            cause = f"an epilog with the condition {condition} must follow an IT instruction"
        else:
            names = ", ".join(CONDITIONS[min(number, ALWAYS)] for number in pending)
            cause = f"the IT block runs this epilog on {names}, not on {CONDITIONS[number]}"
        raise UnwindError(cause, offset=offset)

    def _append(self, code: bytes) -> None:
        end = self._size + len(code)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end).data
        self._buffer[self._size : end] = code
        self._size = end

    def _as_bytes(self, code: object) -> bytes:
        if isinstance(code, bytes | bytearray | memoryview):
            return bytes(code)
        raise UnwindError(f"add_code takes one code as bytes, not {type(code).__name__}")

    def _placed(self, error: UnwindError, start: int) -> UnwindError:
        """Move an error's offset from the open prolog or epilog to the function."""
        offset = start - self.emitter.offset(self.start) + (error.offset or 0)
        return UnwindError(error.cause, offset=offset)
