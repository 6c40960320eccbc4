"""`GcInfo`, the public face of a table."""

from collections.abc import Iterable, Mapping

from jitunwind._walk.walker import Frame
from jitunwind.gcinfo._build import build
from jitunwind.gcinfo._decode import Decoder
from jitunwind.gcinfo._encode import encode
from jitunwind.gcinfo._format import version_of
from jitunwind.gcinfo._model import Header, Slot, Span
from jitunwind.gcinfo._roots import Root, roots


class GcInfo:
    """Where the references of one method are, at each offset where a collector may look.

    Spans lie within the code. They may come in any order, and may overlap.

    Args:
        code_length: In bytes, with the method's funclets. A positive multiple of 4, below `2**32`.
        safepoints: Return addresses, as offsets from 4 to `code_length`. Either a mapping to the
            slots that are live at each, or only the offsets.
        interruptible: The spans in which every instruction is safe.
        lifetimes: Maps slots to the spans where they are live. They apply at every safe offset, so
            they add to a safepoint's own slots. A reference that is needed after a call must be
            live at the return address, so its span ends beyond that. Only a span that ends with the
            code also covers a safepoint at its end.
        untracked: Stack slots that are live at every safe offset, so the prolog must clear them.
        header: By default, `Header()`.

    Raises:
        UnwindError: An offset is misaligned or outside the code, a register is untracked, or there
            are more slots than the module's limits allow. Or the header lacks the `frame_register`
            that a slot counts from, or its prolog and epilog do not fit in the code.
    """

    def __init__(
        self,
        code_length: int,
        *,
        safepoints: Mapping[int, Iterable[Slot]] | Iterable[int] = (),
        interruptible: Iterable[Span] = (),
        lifetimes: Mapping[Slot, Iterable[Span]] | None = None,
        untracked: Iterable[Slot] = (),
        header: Header | None = None,
    ) -> None:
        header = Header() if header is None else header
        lifetimes = {} if lifetimes is None else lifetimes
        self._table = build(code_length, header, safepoints, interruptible, lifetimes, untracked)
        self._version = version_of(4)

    @classmethod
    def decode(cls, data: bytes | bytearray | memoryview, *, version: int = 4) -> "GcInfo":
        """Reads a blob. Each bit is read once.

        Args:
            data: Starts with the blob. What follows it is ignored.
            version: The blob's, from 2 to 5.

        Raises:
            UnwindError: The blob is truncated, corrupt or past the module's limits. The message
                names the part and the bit.
        """
        info = cls.__new__(cls)
        info._version = version_of(version)
        info._table = Decoder(data, info._version).table()
        return info

    def encode(self, *, version: int | None = None) -> bytes:
        """Returns the blob.

        Another version keeps the results of `live_at`, but may change those of `roots`. The table
        does not say where its calls are, so it cannot be adjusted to that version's rules:

        - For versions 2 and 3, make whatever survives a call in an interruptible span live at the
          call too, and have the span agree with any safepoint in it.
        - Do not encode a version 2 table in a later version for a runtime that interrupts at
          safepoints, since they leave out what their calls return.
        - `Header.generics_context` is not converted.

        Args:
            version: From 2 to 5. By default, a decoded table keeps its own, and a built one gets 4.

        Raises:
            UnwindError: The version cannot hold the table. Version 2 holds any. From version 3 on,
                a `security_object` is refused. From version 4 on, so are a `psp`, references in
                `returns`, and a safepoint at the very end of code whose length is a power of two.
        """
        return encode(self._table, self._version if version is None else version_of(version))

    @property
    def code_length(self) -> int:
        """The method's length in bytes, with its funclets."""
        return self._table.code_length

    @property
    def header(self) -> Header:
        """What the runtime is told about the frame besides its references."""
        return self._table.header

    @property
    def safepoints(self) -> tuple[int, ...]:
        """The offsets of the listed return addresses, ascending."""
        return tuple(self._table.safepoints)

    @property
    def interruptible(self) -> tuple[Span, ...]:
        """The spans in which every instruction is safe, ascending."""
        return self._table.ranges

    @property
    def untracked(self) -> frozenset[Slot]:
        """The stack slots that are live at every safe offset."""
        return frozenset(self._table.untracked)

    def live_at(self, offset: int) -> frozenset[Slot]:
        """Returns the slots that hold references at `offset`, the untracked ones too.

        At a safepoint in an interruptible span, these are the safepoint's.

        Raises:
            UnwindError: The offset is not safe. An empty answer would lose objects.
        """
        return self._table.live_at(offset)

    def roots(
        self, frame: Frame, *, caller_sp: int | None = None, unlisted_calls: bool = False
    ) -> list[Root]:
        """Finds where the live references of a walked frame are now.

        Each frame is taken by itself, so a runtime with funclets must skip a parent whose funclet
        has already reported their shared slots. Add a funclet to the `FunctionTable` with its
        `offset` in the method.

        Which slots are live depends on the version, as in CoreCLR. A built table follows version 4,
        and a decoded one its blob's.

        - A return address in an interruptible span has the state at that address from version 4 on.
          In versions 2 and 3 it has the state at the call.
        - A safepoint counts before a span that contains it, except in an interrupted frame of
          version 2 or 3.
        - From version 3 on, a safepoint also serves a frame that is interrupted there, so it must
          list a reference that the call returns. A safepoint of version 2 cannot serve one.

        In an interrupted frame, every live slot is a root. Any other frame is inside a call:

        - Scratch registers are not roots there, nor are tracked slots in the `outgoing_area`. For
          instance, the x0 that is live at the return address does not exist yet.
        - A scratch register that the callee's rules have among their `preserved` is still a root.
        - A live x29 is a root, although CoreCLR skips it as scratch.

        Args:
            frame: A frame of this method, from `walk`. Start the walk with x19 to x29, and with all
                registers if it is interrupted.
            caller_sp: The next frame's `sp`. It is needed only if a live slot counts from it.
            unlisted_calls: Accepts a return address that is not safe, and takes only the untracked
                slots as live there, as CoreCLR does. Set it for the tables of .NET's RyuJIT, which
                lists no safepoint for some calls at which no tracked slot is live. In your own
                JIT's tables it would hide a forgotten safepoint. It does not apply to an
                interrupted frame, to a call outside the body, or to a method that has both
                interruptible spans and tracked slots.

        Returns:
            A root for each place. Two live slots at one place give one, with the flags of both.

        Raises:
            UnwindError: The frame is Thumb-2, in no function, or at an offset that is not safe for
                it. Or a slot needs `caller_sp` or a register that the walk does not know, or a root
                or `caller_sp` lies off the stack.
        """
        return roots(self._table, self._version, frame, caller_sp, unlisted_calls)

    def __repr__(self) -> str:
        table = self._table
        return (
            f"<GcInfo of {table.code_length} bytes of code: safepoints={len(table.safepoints)} "
            f"ranges={len(table.ranges)} slots={len(table.tracked) + len(table.untracked)}>"
        )
