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

    Offsets count bytes from the start of the method, and describe the moment before the instruction
    there runs. A span is a pair of offsets, and leaves out its end.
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
        """The safe offsets are the `safepoints`, which are return addresses, and each offset in
        the `interruptible` spans.

        A slot is live in the spans of its `lifetimes`, and at each safepoint that maps to it. The
        `untracked` stack slots are live everywhere.
        """
        header = Header() if header is None else header
        lifetimes = {} if lifetimes is None else lifetimes
        self._table = build(code_length, header, safepoints, interruptible, lifetimes, untracked)
        self._version = version_of(4)

    @classmethod
    def decode(cls, data: bytes | bytearray | memoryview, *, version: int = 4) -> "GcInfo":
        """Reads the blob at the start of `data`. A blob does not state its version."""
        info = cls.__new__(cls)
        info._version = version_of(version)
        info._table = Decoder(data, info._version).table()
        return info

    def encode(self, *, version: int | None = None) -> bytes:
        """The blob, by default in the version that was decoded, or else in 4.

        Whatever the version cannot hold is refused. `live_at` stays the same in any version, but
        `roots` may not, since version 4 looks up a return address differently.
        """
        return encode(self._table, self._version if version is None else version_of(version))

    @property
    def code_length(self) -> int:
        """In bytes, with the method's funclets."""
        return self._table.code_length

    @property
    def header(self) -> Header:
        return self._table.header

    @property
    def safepoints(self) -> tuple[int, ...]:
        """The offsets of return addresses, ascending."""
        return tuple(self._table.safepoints)

    @property
    def interruptible(self) -> tuple[Span, ...]:
        """The spans in which every instruction is safe, ascending."""
        return self._table.ranges

    @property
    def untracked(self) -> frozenset[Slot]:
        return frozenset(self._table.untracked)

    def live_at(self, offset: int) -> frozenset[Slot]:
        """The slots that hold references, untracked ones too. An unsafe offset is an error."""
        return self._table.live_at(offset)

    def roots(
        self, frame: Frame, *, caller_sp: int | None = None, unlisted_calls: bool = False
    ) -> list[Root]:
        """Where the live references of a frame of this method are, each place once.

        `caller_sp` is the `sp` of the next frame of the walk, and is needed if a live slot counts
        from it. Scratch registers and outgoing arguments count only in an interrupted frame.

        A call that is not safe is refused. With `unlisted_calls` it has the untracked slots, as in
        CoreCLR, whose JIT lists no safepoint for some calls at which nothing else is live.
        """
        return roots(self._table, self._version, frame, caller_sp, unlisted_calls)

    def __repr__(self) -> str:
        table = self._table
        return (
            f"<GcInfo of {table.code_length} bytes of code: safepoints={len(table.safepoints)} "
            f"ranges={len(table.ranges)} slots={len(table.tracked) + len(table.untracked)}>"
        )
