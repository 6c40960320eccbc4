"""The object that a JIT's emitter talks to."""

from bisect import bisect_left
from copy import copy, deepcopy
from itertools import pairwise
from typing import Any

import numpy as np

from jitunwind._emit.emitter import Emitter
from jitunwind._emit.fragment import UnwindFragmentInfo
from jitunwind._errors import UnwindError, integer
from jitunwind._isa import Architecture, architecture
from jitunwind._rules.rule import Rule, checked_rule
from jitunwind._xdata.block import Block
from jitunwind._xdata.split import Splitter, needs_no_cut
from jitunwind._xdata.unfold import unfold


class UnwindInfo:
    """The unwind info of one function or funclet, from the emitter's present location.

    C++: `UnwindInfo`, with `InitUnwindInfo`. A call that raises leaves it as it was. `parent` is
    the rule of a frame that the code starts in, which becomes its phantom prolog.
    """

    def __init__(
        self,
        arch: str,
        emitter: Emitter[Any],
        *,
        layout: str = "compact",
        check: bool = True,
        parent: Rule | None = None,
    ) -> None:
        target, compact = architecture(arch), is_compact(layout)
        if check is None:
            raise UnwindError("check must be True or False, not None")
        parent = None if parent is None else _checked_parent(target, parent)
        # Nothing is cut before the end is known, so this is the last fragment while codes arrive.
        self._whole = UnwindFragmentInfo(target, emitter, compact, bool(check), parent)
        self._fragments: list[UnwindFragmentInfo] | None = None  # once the cuts are known
        self._max_size: int | None = None

    def add_code(self, code: bytes, /) -> None:
        """Describe the prolog or epilog instruction that was just written (C++: `AddCode`)."""
        self._whole.add_code(code)

    def infer_codes(self) -> None:
        """Describe every instruction written since the last code, or since `add_epilog`."""
        self._whole._infer_codes()

    def add_epilog(self, *, condition: str | None = None, to_parent: bool = False) -> None:
        """Start an epilog at the present location (C++: `AddEpilog`).

        A conditional Thumb epilog starts after its IT instruction, and names its `condition`. One
        that goes `to_parent` undoes only the code's own prolog, and branches on in that frame.
        """
        self._whole.add_epilog(condition=condition, to_parent=to_parent)

    def update_codes(self) -> None:
        """Describe anew each prolog or epilog instruction that was patched after it got its code.

        This is how a frame size that is known last gets into the table.
        """
        whole = self._whole
        if whole._has_reserved or whole._parts or self._fragments not in (None, [whole]):
            raise UnwindError("update_codes must come before reserve, and before any cut is made")
        whole._update_codes()
        self._fragments = None

    def close(self) -> None:
        """End the function at the present location."""
        self._whole._close()

    def set_handler(self, rva: int, data: bytes = b"") -> None:
        """Give every fragment of the function, hot or cold, an exception handler and its data.

        After `reserve`, it may be called again with the final values, if the size is the same.
        """
        before, handler = self._whole._handler, handler_bytes(self._whole._arch, rva, data)
        parts = self._whole._parts or [self._whole]
        if any(part._has_reserved for part in parts) and len(handler) != len(before):
            raise UnwindError(
                f"the handler and its data take {len(handler)} bytes, "
                f"but {len(before)} were reserved"
            )
        for part in parts:
            part._handler = handler

    def hot_cold_split_codes(self, location: Any, *, hot_end: Any = None) -> "UnwindInfo":
        """Hand the code from `location` on to a new, cold `UnwindInfo` (C++: `HotColdSplitCodes`).

        The hot part ends there too, or at `hot_end` if other code lies between the two.
        """
        self._require_unreserved("hot_cold_split_codes")
        location, hot_end = (
            int(m) if isinstance(m, np.integer) else m for m in (location, hot_end)
        )
        hot_end = location if hot_end is None else hot_end
        whole, offset = self._whole, self._whole._emitter.offset
        splitter, start = self._splitter(), self.start
        for at in (offset(hot_end), offset(location)):
            if not start < at < offset(whole._end):
                raise UnwindError(
                    "the hot and the cold part both need some code", offset=at - start
                )
            if not splitter.allows(start, at):
                cause = "the cut lies inside a prolog, an epilog, an instruction or an IT block"
                raise UnwindError(cause, offset=at - start)
        skips_epilog = self._epilogs_before(hot_end) != self._epilogs_before(location)
        if skips_epilog or offset(hot_end) > offset(location):
            cause = "hot_end must come before the cold part, with no epilog between them"
            raise UnwindError(cause, offset=offset(hot_end) - start)

        hot, cold = self._piece(whole._start, hot_end), self._piece(location, whole._end)
        parts = whole._parts or [whole]
        parts[(index := parts.index(whole)) : index + 1] = hot, cold
        hot._parts = cold._parts = parts
        hot._cut_from = cold._cut_from = None
        hot._has_cold_part, whole._closed = True, False
        self._whole, self._fragments = hot, None
        return self._with(cold, None)

    def split(self, *, max_size: int | None = None) -> None:
        """Cut the function wherever a field would overflow (C++: `Split`).

        `max_size` asks for smaller fragments, like `JitSplitFunctionSize`. One is larger only where
        a prolog, an epilog or an IT block leaves no place to cut.
        """
        self._require_unreserved("split")
        max_size = checked_max_size(max_size)
        self._fragments, self._max_size = self._cut(max_size), max_size

    def reserve(self) -> list[int]:
        """Fix each fragment's form; return its `.xdata` bytes, 0 if packed (C++: `Reserve`).

        From here on, distances in the emitter may shrink but not grow.
        """
        fragments, sizes = self._planned("reserve"), []
        for fragment in fragments:
            sizes.append(fragment.reserve())
        self._fragments = fragments
        return sizes

    def allocate(self) -> list[Block]:
        """The final blocks, of exactly the reserved sizes (C++: `Allocate`).

        With the check on, the final bytes of the whole function must agree with them.
        """
        fragments, blocks = self._planned("allocate"), []
        for fragment in fragments:
            blocks.append(fragment.allocate())
        self._fragments = fragments
        return blocks

    def dump(self) -> str:
        """Each fragment's codes so far, and which of them each epilog shares (C++: `Dump`)."""
        return "\n".join(each.dump() for each in self._fragments or [self._whole])

    @property
    def start(self) -> int:
        """The emitter's offset of this function or cold part, from which its blocks count."""
        return self._whole._origin()

    @property
    def fragments(self) -> tuple[UnwindFragmentInfo, ...]:
        """The fragments in address order. After `close`, this runs `split` if it was skipped."""
        if self._whole._closed:
            self._fragments = self._fragments or self._cut(self._max_size)
        return tuple(self._fragments or [self._whole])

    def __copy__(self) -> "UnwindInfo":
        """One that goes on by itself, over the same emitter."""
        shared = [self._whole._emitter]
        for each in [*(self._whole._parts or [self._whole]), *(self._fragments or ())]:
            shared += [each._start, each._end, each._mark, *each._marks]
        memo = {id(each): each for each in shared}
        return self._with(*deepcopy((self._whole, self._fragments), memo))

    def _with(
        self, whole: UnwindFragmentInfo, fragments: list[UnwindFragmentInfo] | None
    ) -> "UnwindInfo":
        """A copy with other fragments, and with whatever a subclass has added."""
        other = object.__new__(type(self))
        state: Any = self.__reduce_ex__(2)[2]
        for attributes in state if isinstance(state, tuple) else [state]:  # the dict and the slots
            for name, value in attributes.items():
                setattr(other, name, value)
        other._whole, other._fragments = whole, fragments
        return other

    def _require_unreserved(self, name: str) -> None:
        self._whole._require_closed(name)
        if self._whole._has_reserved:
            raise UnwindError(f"{name} must come before reserve")

    def _planned(self, name: str) -> list[UnwindFragmentInfo]:
        if not self._whole._closed:
            self._whole._require_closed(name)
        fragments = self._fragments or self._cut(self._max_size)
        if len(fragments) > 1:  # planning can fail, so none is fixed until all are planned
            for fragment in fragments:
                if fragment._template is None:
                    fragment._plan()
        return fragments

    def _cut(self, max_size: int | None) -> list[UnwindFragmentInfo]:
        whole, arch = self._whole, self._whole._arch
        limit = arch.max_length if max_size is None else min(max_size, arch.max_length)
        code_bytes = whole._phantoms + len(whole._prolog.buffer)
        for epilog in whole._epilogs:
            code_bytes += len(epilog.buffer)
        is_short = whole._offset(whole._end) - whole._offset(whole._start) <= limit
        if is_short and needs_no_cut(arch, code_bytes) and not whole._prolog.scope.parent:
            return [whole]
        marks = [whole._start, *self._splitter().cuts(limit), whole._end]
        return [self._piece(*ends) for ends in pairwise(marks)] if len(marks) > 2 else [whole]

    def _piece(self, start: Any, end: Any) -> UnwindFragmentInfo:
        whole, piece = self._whole, copy(self._whole)
        own = slice(self._epilogs_before(start), self._epilogs_before(end))
        piece._start, piece._end, piece._cut_from = start, end, whole
        piece._epilogs, piece._marks = whole._epilogs[own], whole._marks[own]
        piece._phantoms += whole._offset(start) > self.start
        piece._template, piece._checked_code = None, b""
        return piece

    def _epilogs_before(self, mark: Any) -> int:
        offset = self._whole._offset
        return bisect_left(self._whole._marks, offset(mark), key=offset)

    def _splitter(self) -> Splitter[Any]:
        whole, start = self._whole, self.start
        emitter, arch = whole._emitter, whole._arch
        spans = [(start, start + (0 if whole._phantoms else whole._prolog.length))]
        for at, epilog in zip(map(emitter.offset, whole._marks), whole._epilogs, strict=True):
            spans.append((at, at + epilog.length))

        def is_boundary(floor: int, offset: int) -> bool:
            if (offset - start) % arch.unit:
                return False
            return arch.pending_conditions(emitter.read, floor, offset) == ()

        shape = whole._shape()
        places = emitter.cuts(whole._start, whole._end)
        return Splitter(
            shape, spans, emitter.offset(whole._end), places, emitter.offset, is_boundary
        )


def _checked_parent(arch: Architecture, parent: Rule) -> Rule | None:
    """None if it has no frame."""
    parent = checked_rule(arch, parent, "parent")
    try:
        return parent if unfold(arch, parent) else None
    except UnwindError as error:
        raise UnwindError(f"Windows cannot unwind the parent's frame: {error.cause}") from None


def handler_bytes(arch: Architecture, rva: int, data: bytes) -> bytes:
    """What follows the codes of a block that has a handler."""
    if not 0 <= (rva := integer(rva, "a handler's RVA")) < 1 << 32:
        raise UnwindError(f"a handler's RVA has 32 bits, which {rva!r} does not")
    rva |= arch.thumb_bit
    if rva % arch.unit != arch.thumb_bit:
        raise UnwindError(f"the handler's RVA {rva:#x} is not a multiple of 4")
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UnwindError(f"handler data must be bytes, not {type(data).__name__}")
    handler = rva.to_bytes(4, "little") + bytes(data)
    return handler + bytes(-len(handler) % 4)


def is_compact(layout: str) -> bool:
    if layout not in ("compact", "coreclr"):
        raise UnwindError(f"unknown layout {layout!r}: use 'compact' or 'coreclr'")
    return layout == "compact"


def checked_max_size(max_size: int | None) -> int | None:
    if max_size is not None and (max_size := integer(max_size, "max_size")) <= 0:
        raise UnwindError(f"max_size must be a positive number of bytes, not {max_size!r}")
    return max_size
