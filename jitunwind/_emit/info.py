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
    """The unwind info of one function or funclet, which a JIT describes as it writes the code.

    The function starts where its emitter is now, and ends at `close`. The prolog ends with its last
    code. A call that raises `UnwindError` leaves the object as it was. This is CoreCLR's
    `UnwindInfo` with `InitUnwindInfo`, and a method names its counterpart there. What CoreCLR
    passes to its two callbacks is returned by `reserve` and `allocate`.

    Only prologs and epilogs need calls. A function needs a frame pointer only if its body moves sp.

    `copy.copy` gives an object that goes on by itself over the same emitter. `copy.deepcopy` and
    `pickle` take the emitter along. Separate objects can be used from several threads at once, but
    one object cannot. Wherever an integer is taken, a numpy integer is too.

    Args:
        arch: "arm64" (also "aarch64"), or "arm" (also "thumb") for Thumb-2.
        emitter: What the code is written to: a `CodeBuffer`, an `asm.Assembler` or your own
            `Emitter`.
        layout: "compact" gives small blocks, without the forms on which Windows' unwinders
            disagree. They are never larger than those of "coreclr", and may shrink between
            releases. "coreclr" gives RyuJIT's bytes, which never change.
        check: Whether to compare the codes with the machine code. Without the check, codes must
            still be valid and fit in the code. The blocks are the same. Only where the emitter
            cannot give a signing instruction back is its key taken to be B.
        parent: For code that starts in a frame that other code built, such as a side exit, the rule
            of that frame. It is taken on trust, and becomes the phantom prolog. On Thumb such code
            can have no prolog of its own; `infer` has no such limit.

    Raises:
        UnwindError: An argument is none of these, or no codes describe the frame of `parent`.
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
        """Describes the prolog or epilog instruction that was just written (CoreCLR: `AddCode`).

        Each instruction needs one code. The check allows these, because real compilers do them:

        - A `nop` code on whatever leaves the frame alone, such as a store of an argument or Thumb's
          `add r11, sp, #n`.
        - An allocation code on a push of scratch registers, or on a call that returns with sp
          moved.
        - An allocation through a register. Its size is checked only if the same prolog or epilog
          sets the register to a constant, also across a call to `__chkstk`.
        - Once there is a frame pointer: allocations without a code, an epilog that starts after sp
          was restored, restores through x29, and `set_fp` on an epilog's `add sp` or call.

        Args:
            code: The bytes of one code, as the functions of `arm64` and `arm` return them.

        Raises:
            UnwindError: The function is closed, or the code is invalid or out of place. With the
                check on, also if the code has no instruction, an earlier instruction has no code,
                or the two differ in size, registers, offset or direction. The message then gives
                the matching code. A `nop` code is refused where the instruction saves or restores a
                callee-saved register, overwrites an unsaved one, a saved slot or the frame pointer,
                first sets x29, or moves sp while unwinding depends on it. It does until there is a
                frame pointer, and again after a save that follows the frame pointer.
        """
        self._whole.add_code(code)

    def infer_codes(self) -> None:
        """Describes every instruction written since the last code, or since `add_epilog`.

        Each gets its shortest code. It reads the instructions even with `check=False`, but then
        does not compare an epilog with the prolog. Thumb's `mov rN, sp` is taken to set a frame
        pointer if rN is callee-saved and there is none yet. A call between `movw r4` and
        `sub sp, sp, r4` is taken to be `__chkstk`.

        Raises:
            UnwindError: The function is closed, or no code fits an instruction. An allocation of
                unknown size needs its code from `add_code`.
        """
        self._whole._infer_codes()

    def add_epilog(self, *, condition: str | None = None, to_parent: bool = False) -> None:
        """Starts an epilog at the present location (CoreCLR: `AddEpilog`).

        The epilog ends with the return or tail branch that follows its last code. That ending is
        checked at the next `add_epilog` or at `close`, or at once if you add an end code. An epilog
        need not mirror the prolog, but must restore sp, each saved register from its own slot, and
        the signature of lr. An exit that a branch in the prolog or in an epilog leads to is an
        epilog too, with codes for only what is left to undo. A return may also stand in the prolog,
        with a `nop` code, after a branch and before sp moves.

        Args:
            condition: The condition of a Thumb epilog, such as "ne". Call this after the IT
                instruction; the epilog must fill the rest of the IT block. Pass "al" if data in
                front of an unconditional epilog looks like an IT.
            to_parent: Whether the epilog undoes only this code's own prolog, and branches on in the
                frame of `parent`. ARM64 only. Otherwise it takes down that frame too. A branch back
                with nothing to undo needs no epilog.

        Raises:
            UnwindError: The function is closed, the epilog before this one is wrong or has no
                ending, or `condition` is not that of the IT block.
        """
        self._whole.add_epilog(condition=condition, to_parent=to_parent)

    def update_codes(self) -> None:
        """Gives a new code to each prolog or epilog instruction that was patched since it got one.

        This is how a frame size that is known last gets into the blocks. A code that still fits its
        instruction is kept.

        Raises:
            UnwindError: The function is already reserved or cut, or the patched code is wrong.
        """
        whole = self._whole
        if whole._has_reserved or whole._parts or self._fragments not in (None, [whole]):
            raise UnwindError("update_codes must come before reserve, and before any cut is made")
        whole._update_codes()
        self._fragments = None

    def close(self) -> None:
        """Ends the function at the present location.

        Raises:
            UnwindError: It is empty or already closed, or its last epilog is wrong or has no
                ending.
        """
        self._whole._close()

    def set_handler(self, rva: int, data: bytes = b"") -> None:
        """Gives every fragment of the function, hot or cold, an exception handler and its data.

        After `reserve`, it may be called again with final values of the same size.

        Args:
            rva: The handler's 32-bit offset from the base of the table. The Thumb bit is set for
                you.
            data: What the handler is given, which is padded to a multiple of four bytes. Every
                fragment repeats it, so put a large table elsewhere and store its RVA.

        Raises:
            UnwindError: `rva` is out of range or misaligned, or the size is not the reserved one.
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
        """Makes the end of the function a cold part (CoreCLR: `HotColdSplitCodes`).

        Call it after `close` and before `reserve`. It replaces `fragments`, and the old ones then
        refuse to give a block. Thumb data directly in front of the cut can look like half an
        instruction or an open IT block, and is then refused; four `nop` instructions after the data
        prevent that.

        Args:
            location: The emitter's mark at which the cold part starts.
            hot_end: The mark at which the hot part ends, if other code lies between the two. Keep
                the function open while you emit that code.

        Returns:
            The cold part, whose blocks count from its own start. This object keeps the hot part.

        Raises:
            UnwindError: A part would be empty, a cut lies inside a prolog, an epilog, an
                instruction or an IT block, or an epilog lies between the parts.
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
        """Cuts the function into fragments that each fit one block (CoreCLR: `Split`).

        Each fragment is as long as it can be, and all but the first repeat the prolog as a phantom
        prolog. One block holds at most:

        - 0xFFFFC bytes of machine code on ARM64, and 0x7FFFE on Thumb-2.
        - 65,535 epilogs.
        - 1,020 bytes of codes. On Thumb-2, an epilog's must start at an index of at most 255.

        Args:
            max_size: The most bytes that a fragment should have, like `JitSplitFunctionSize`. A
                fragment is longer only where there is no place to cut: a cut never falls inside a
                prolog, an epilog, an instruction or an IT block.

        Raises:
            UnwindError: The function is still open or already reserved, or `max_size` is not
                positive.
        """
        self._require_unreserved("split")
        max_size = checked_max_size(max_size)
        self._fragments, self._max_size = self._cut(max_size), max_size

    def reserve(self) -> list[int]:
        """Fixes the form and size of each block (CoreCLR: `Reserve`).

        It runs `split` if you did not. From here on, distances in the emitter may shrink but not
        grow.

        Returns:
            Each fragment's `.xdata` size in bytes, which is 0 if it is packed. A table that shares
            equal blocks may need less.

        Raises:
            UnwindError: The function is still open, or a fragment is too large and cannot be cut.
        """
        fragments, sizes = self._planned("reserve"), []
        for fragment in fragments:
            sizes.append(fragment.reserve())
        self._fragments = fragments
        return sizes

    def allocate(self) -> list[Block]:
        """Returns each fragment's block, of exactly the reserved size (CoreCLR: `Allocate`).

        It runs `split` and `reserve` if you did not. With the check on, it reads the whole
        function, so call it once your branches are patched.

        Raises:
            UnwindError: `reserve` would raise, the emitter's offsets are not final or no longer fit
                what was reserved, or the check finds the blocks wrong at some instruction.
        """
        fragments, blocks = self._planned("allocate"), []
        for fragment in fragments:
            blocks.append(fragment.allocate())
        self._fragments = fragments
        return blocks

    def dump(self) -> str:
        """Returns a listing of each fragment's codes, at any stage (CoreCLR: `Dump`).

        Once the function is closed, it also shows which codes each epilog shares.
        """
        return "\n".join(each.dump() for each in self._fragments or [self._whole])

    @property
    def start(self) -> int:
        """The emitter's offset of this function or cold part, from which its blocks count."""
        return self._whole._origin()

    @property
    def fragments(self) -> tuple[UnwindFragmentInfo, ...]:
        """The fragments in address order, one for each block.

        Until the function is closed there is one. After that, this runs `split` if you did not.
        """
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
