"""The object that a JIT's emitter talks to."""

from bisect import bisect_left
from copy import copy
from itertools import pairwise
from typing import Any

from jitunwind._arch import ARM, architecture
from jitunwind._emit.emitter import Emitter
from jitunwind._emit.fragment import UnwindFragmentInfo, require_final
from jitunwind._emit.recorder import EpilogSite, Recorder
from jitunwind._errors import UnwindError
from jitunwind._format.block import Block
from jitunwind._format.plan import MAX_CODE_BYTES
from jitunwind._format.split import Splitter
from jitunwind._format.thumb import pending_conditions


class UnwindInfo:
    """The unwind info of one function or funclet, from the emitter's present location.

    C++: `UnwindInfo`, with `InitUnwindInfo`. A call that raises leaves it as it was.
    """

    def __init__(
        self, arch: str, emitter: Emitter[Any], *, layout: str = "compact", check: bool = True
    ) -> None:
        if layout not in ("compact", "coreclr"):
            raise UnwindError(f"unknown layout {layout!r}: use 'compact' or 'coreclr'")
        if isinstance(emitter, type) or not hasattr(emitter, "is_final"):
            raise UnwindError(f"this {type(emitter).__name__} is not an Emitter: try CodeBuffer()")
        self._recorder = Recorder(architecture(arch), emitter, check)
        self._compact = layout == "compact"
        self._start = self._recorder.start
        self._end: Any = None
        self._epilogs = self._recorder.epilogs
        self._phantoms = 0
        self._has_cold_part = False
        self._max_size: int | None = None
        self._fragments: list[UnwindFragmentInfo] = []

    def add_code(self, code: bytes, /) -> None:
        """Describe the prolog or epilog instruction that was just written (C++: `AddCode`)."""
        self._recorder.add_code(code)

    def infer_codes(self) -> None:
        """Describe every instruction written since the last code, or since `add_epilog`."""
        self._recorder.infer_codes()

    def add_epilog(self, *, condition: str | None = None) -> None:
        """Start an epilog at the present location (C++: `AddEpilog`).

        A conditional Thumb epilog starts after its IT instruction, and names its `condition`.
        """
        self._recorder.add_epilog(condition)

    def set_handler(self, rva: int, data: bytes = b"") -> None:
        """Give every fragment of the function, hot or cold, an exception handler and its data.

        After `reserve`, it may be called again with the final values, if the size is the same.
        """
        recorder = self._recorder
        if not isinstance(rva, int) or not 0 <= rva < 1 << 32:
            raise UnwindError(f"a handler's RVA has 32 bits, which {rva!r} does not")
        rva |= recorder.arch.thumb_bit
        if rva % recorder.arch.unit != recorder.arch.thumb_bit:
            raise UnwindError(f"the handler's RVA {rva:#x} is not a multiple of 4")
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UnwindError(f"handler data must be bytes, not {type(data).__name__}")
        handler = rva.to_bytes(4, "little") + bytes(data)
        handler += bytes(-len(handler) % 4)
        if recorder.reserved and len(handler) != len(recorder.handler):
            raise UnwindError(
                f"the handler and its data take {len(handler)} bytes, "
                f"but {len(recorder.handler)} were reserved"
            )
        recorder.handler = handler

    def close(self) -> None:
        """End the function at the present location."""
        self._end = self._recorder.close()

    def hot_cold_split_codes(self, location: Any, *, hot_end: Any = None) -> "UnwindInfo":
        """Hand the code from `location` on to a new, cold `UnwindInfo` (C++: `HotColdSplitCodes`).

        The hot part ends there too, or at `hot_end` if other code lies between the two.
        """
        self._require_unreserved("hot_cold_split_codes")
        hot_end = location if hot_end is None else hot_end
        offset = self._recorder.emitter.offset
        splitter, start = self._splitter(), offset(self._start)
        for at in (offset(hot_end), offset(location)):
            if not start < at < offset(self._end):
                raise UnwindError(
                    "the hot and the cold part both need some code", offset=at - start
                )
            if not splitter.allows(start, at):
                cause = "the cut lies inside a prolog, an epilog, an instruction or an IT block"
                raise UnwindError(cause, offset=at - start)
        hot_count, first_cold = self._epilogs_before(hot_end), self._epilogs_before(location)
        if hot_count != first_cold or offset(hot_end) > offset(location):
            cause = "hot_end must come before the cold part, with no epilog between them"
            raise UnwindError(cause, offset=offset(hot_end) - start)

        cold = copy(self)
        cold._fragments, self._fragments = [], []
        cold._start, cold._epilogs = location, self._epilogs[first_cold:]
        cold._phantoms += 1
        self._end, self._epilogs, self._has_cold_part = hot_end, self._epilogs[:hot_count], True
        return cold

    def split(self, *, max_size: int | None = None) -> None:
        """Cut the function wherever a field would overflow (C++: `Split`).

        `max_size` asks for smaller fragments, like `JitSplitFunctionSize`. One is larger only where
        a prolog, an epilog or an IT block leaves no place to cut.
        """
        self._require_unreserved("split")
        if max_size is not None and not (isinstance(max_size, int) and max_size > 0):
            raise UnwindError(f"max_size must be a positive number of bytes, not {max_size!r}")
        self._fragments, self._max_size = self._cut(max_size), max_size

    def reserve(self) -> list[int]:
        """Fix each fragment's form; return its `.xdata` bytes, 0 if packed (C++: `Reserve`).

        From here on, distances in the emitter may shrink but not grow.
        """
        self._freeze("reserve")
        return [fragment.reserve() for fragment in self._fragments]

    def allocate(self) -> list[Block]:
        """The final blocks, of exactly the reserved sizes (C++: `Allocate`)."""
        self._require_closed("allocate")
        require_final(self._recorder.emitter, self._start, self._end)
        self._freeze("allocate")
        return [fragment.allocate() for fragment in self._fragments]

    @property
    def fragments(self) -> tuple[UnwindFragmentInfo, ...]:
        """The fragments in address order. Runs `split` if it was skipped."""
        self._require_closed("fragments")
        self._fragments = self._fragments or self._cut(self._max_size)
        return tuple(self._fragments)

    def _require_closed(self, name: str) -> None:
        if not self._recorder.closed:
            raise UnwindError(f"{name} needs the function's end: call close after its last byte")

    def _require_unreserved(self, name: str) -> None:
        self._require_closed(name)
        if any(fragment._form for fragment in self._fragments):
            raise UnwindError(f"{name} must come before reserve")

    def _freeze(self, name: str) -> None:
        self._require_closed(name)
        fragments = self._fragments or self._cut(self._max_size)
        # Planning can fail, so nothing is frozen until all of it is done.
        plans = [(fragment, fragment._plan()) for fragment in fragments if not fragment._form]
        for fragment, planned in plans:
            fragment._freeze(planned)
        self._fragments = fragments

    def _cut(self, max_size: int | None) -> list[UnwindFragmentInfo]:
        recorder = self._recorder
        offset, arch = recorder.emitter.offset, recorder.arch
        limit = min(max_size or arch.max_length, arch.max_length)
        code_bytes = self._epilogs[-1].last + self._phantoms if self._epilogs else 0
        surely_fit = min(arch.scope_index.limit, MAX_CODE_BYTES)
        if offset(self._end) - offset(self._start) <= limit and code_bytes < surely_fit:
            return [self._fragment(self._start, self._end, self._epilogs)]
        marks = [self._start, *self._splitter().cuts(limit), self._end]
        counts = [self._epilogs_before(mark) for mark in marks]
        return [
            self._fragment(start, end, self._epilogs[first:last])
            for (start, first), (end, last) in pairwise(zip(marks, counts, strict=True))
        ]

    def _fragment(self, start: Any, end: Any, epilogs: list[EpilogSite]) -> UnwindFragmentInfo:
        phantoms = self._phantoms + (start is not self._start)
        before_cold = self._has_cold_part and end is self._end
        return UnwindFragmentInfo(
            self._recorder, self._compact, self._start, start, end, epilogs, phantoms, before_cold
        )

    def _epilogs_before(self, mark: Any) -> int:
        offset = self._recorder.emitter.offset
        return bisect_left(self._epilogs, offset(mark), key=lambda site: offset(site.mark))

    def _splitter(self) -> Splitter[Any]:
        recorder = self._recorder
        emitter, arch = recorder.emitter, recorder.arch
        start = emitter.offset(self._start)
        spans = [(start, start + (0 if self._phantoms else recorder.prolog.length))]
        spans += [(at := emitter.offset(site.mark), at + site.length) for site in self._epilogs]

        def is_boundary(floor: int, offset: int) -> bool:
            if (offset - start) % arch.unit:
                return False
            return arch is not ARM or pending_conditions(emitter.read, floor, offset) == ()

        shape = self._fragment(self._start, self._end, self._epilogs)._shape()
        places = emitter.cuts(self._start, self._end)
        return Splitter(
            shape, spans, emitter.offset(self._end), places, emitter.offset, is_boundary
        )
