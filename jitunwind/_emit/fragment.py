"""One stretch of a function that gets one block."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitunwind._arch import ARM
from jitunwind._emit.emitter import Emitter
from jitunwind._emit.recorder import EpilogSite, Recorder
from jitunwind._errors import UnwindError
from jitunwind._format.block import Block
from jitunwind._format.plan import Form, Shape, plan, stamp_packed, stamp_xdata
from jitunwind._format.thumb import instruction_size


def require_final(emitter: Emitter[Any], start: Any, end: Any) -> None:
    if not emitter.is_final(start, end):
        raise UnwindError(
            "allocate needs final offsets, but branches may still shrink: finish first"
        )


class UnwindFragmentInfo:
    """A fragment with its epilogs (C++: `UnwindFragmentInfo`). `UnwindInfo` creates these."""

    def __init__(
        self,
        recorder: Recorder,
        compact: bool,
        origin: Any,
        start: Any,
        end: Any,
        epilogs: Sequence[EpilogSite],
        phantoms: int,
        before_cold: bool,
    ) -> None:
        self._recorder = recorder
        self._compact = compact
        self._origin = origin
        self._start = start
        self._end = end
        self._epilogs = epilogs
        self._phantoms = phantoms
        self._before_cold = before_cold
        self._form: Form | None = None
        self._reserved_length = 0

    @property
    def start(self) -> int:
        """Where the fragment starts in its `UnwindInfo`, as far as the emitter knows now."""
        return self._offset(self._start)

    @property
    def end(self) -> int:
        return self._offset(self._end)

    @property
    def has_phantom_prolog(self) -> bool:
        """Whether the prolog ran in another fragment (C++: `ufiHasPhantomProlog`)."""
        return self._phantoms > 0

    @property
    def epilog_count(self) -> int:
        """C++: `EpilogCount`."""
        return len(self._epilogs)

    @property
    def codes(self) -> NDArray[np.uint8]:
        """The merged and padded codes, read-only. Empty if the fragment is packed."""
        return np.frombuffer((self._form or self._plan()[0]).codes, np.uint8)

    def reserve(self) -> int:
        """Merge the codes, fix the form and return its size (C++: `Reserve`, `MergeCodes`)."""
        form = self._form or self._freeze(self._plan())
        return form.size and form.size + len(self._recorder.handler)

    def allocate(self) -> Block:
        """The block, from the final offsets (C++: `Allocate`, `Finalize`)."""
        recorder = self._recorder
        require_final(recorder.emitter, self._origin, self._end)
        form = self._form or self._freeze(self._plan())
        arch, offset = recorder.arch, recorder.emitter.offset
        origin, start, end = offset(self._origin), offset(self._start), offset(self._end)
        starts = [offset(epilog.mark) - start for epilog in self._epilogs]
        if cause := self._broken_plan(form, start, end - start, starts):
            raise UnwindError(cause, offset=start - origin)
        if not form.codes:
            word = stamp_packed(arch, form, end - start)
            return Block(arch.name, start - origin, end - origin, packed=word)
        xdata = stamp_xdata(arch, form, end - start, starts, recorder.handler)
        return Block(arch.name, start - origin, end - origin, xdata=xdata)

    def _offset(self, mark: Any) -> int:
        emitter = self._recorder.emitter
        return emitter.offset(mark) - emitter.offset(self._origin)

    def _shape(self, ends_in_epilog: bool = False, packable: bool = False) -> Shape:
        recorder = self._recorder
        codes = recorder.codes
        epilogs = tuple([(codes(site.first, site.last), site.condition) for site in self._epilogs])
        prolog = codes(0, recorder.prolog_size)
        return Shape(
            recorder.arch, self._compact, prolog, self._phantoms, epilogs, ends_in_epilog, packable
        )

    def _plan(self) -> tuple[Form, int]:
        """The form, and the length that it was chosen for."""
        recorder = self._recorder
        arch, offset = recorder.arch, recorder.emitter.offset
        end = offset(self._end)
        length = end - offset(self._start)
        ends_in_epilog = False
        # CoreCLR does not see that the last epilog of a hot part ends its fragment.
        if len(self._epilogs) == 1 and (self._compact or not self._before_cold):
            ends_in_epilog = offset(self._epilogs[0].mark) + self._epilogs[0].length == end
        packable = length <= arch.max_packed_length and not recorder.handler
        try:
            if length > arch.max_length:
                raise UnwindError(
                    f"a fragment holds at most {arch.max_length:#x} bytes, not {length:#x}: "
                    "split it, at a place that the emitter allows"
                )
            return plan(self._shape(ends_in_epilog, packable)), length
        except UnwindError as error:
            raise UnwindError(error.cause, offset=self.start) from None

    def _freeze(self, planned: tuple[Form, int]) -> Form:
        self._form, self._reserved_length = planned
        self._recorder.reserved = True
        return self._form

    def _broken_plan(self, form: Form, start: int, length: int, starts: list[int]) -> str | None:
        """How the final offsets contradict what `reserve` relied on."""
        recorder = self._recorder
        unit = recorder.arch.unit
        if length > self._reserved_length:
            return f"the fragment grew from {self._reserved_length} to {length} bytes after reserve"
        if length <= 0 or length % unit:
            return f"the fragment shrank to {length} bytes, which no block can describe"
        used = 0 if self._phantoms else recorder.prolog.length
        for site, at in zip(self._epilogs, starts, strict=True):
            if at < used or at % unit:
                return f"the epilog at {at:#x} has moved into the prolog or epilog before it"
            used = at + site.length
            if (
                recorder.check
                and recorder.arch is ARM
                and not self._keeps_its_ending(site, start + at)
            ):
                return f"the branch that ends the epilog at {at:#x} changed its size"
        if used > length:
            return "a prolog or an epilog shrank after its codes were added"
        if starts and not form.scopes and used != length:
            return "the epilog no longer ends the fragment, as it did at reserve"
        return None

    def _keeps_its_ending(self, site: EpilogSite, start: int) -> bool:
        """A wide tail branch that was narrowed would pull the next instruction into its epilog."""
        if self._recorder.codes(site.last - 1, site.last) != b"\xfe":
            return True
        end = start + site.length
        return instruction_size(self._recorder.emitter.read(end - 4, end - 2)) == 4
