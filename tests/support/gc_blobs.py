"""GC info spelled bit by bit from the format's definition, and .NET images that hold it."""

import struct
from typing import NamedTuple

from jitunwind.gcinfo import GcInfo, Header, Slot
from tests.support import files


def U(value, group):  # noqa: N802
    """A number in groups, least significant bit first. A bit after each says whether more come."""
    rest, low = divmod(value, 1 << group)
    return f"{low:0{group}b}"[::-1] + ("1" + U(rest, group) if rest else "0")


def S(value, group):  # noqa: N802
    """A signed number that fits in one group."""
    assert -1 << group - 1 <= value < 1 << group - 1
    return U(value % (1 << group), group)


def blob(*parts):
    """Bits in the order that they are read. A bar pads to the next byte."""
    runs = "".join(parts).replace(" ", "").split("|")
    return bytes(int(run[at : at + 8][::-1], 2) for run in runs for at in range(0, len(run), 8))


class Example(NamedTuple):
    version: int
    data: bytes
    gc: GcInfo
    live: dict  # at every safe offset


_X0, _X19, _X20, _X2 = Slot("x0"), Slot("x19"), Slot("x20"), Slot("x2", interior=True)
_LOCAL, _PINNED = Slot("frame", 24), Slot("caller_sp", -8, pinned=True)
_WORDS = [Slot("sp", 8 * n) for n in range(20)]
_CALLS = {0x10: {_X2, _X19}, 0x24: {_X20, _LOCAL}}
_SHARED = {at: set(_WORDS if at < 16 else _WORDS[15:19]) for at in range(4, 32, 4)}
_SLOTS_AND_MATRIX = (
    *("1", U(3, 3), "1", U(1, 2), U(1, 1)),  # three registers, a stack slot and an untracked one
    *(U(2, 3), "10", U(19, 3), "00", U(0, 2)),
    *("01", S(3, 6), "00", "00", S(-1, 6), "01"),
    "0 1100 0011",
)


def _two_calls(version, *start, **header):
    header = Header(frame_register="x29", **header)
    gc = GcInfo(64, safepoints=_CALLS, untracked=[_PINNED], header=header)
    live = {offset: slots | {_PINNED} for offset, slots in _CALLS.items()}
    return Example(version, blob(*start, *_SLOTS_AND_MATRIX), gc, live)


BLOBS = {
    "slim": _two_calls(4, "0 1", U(16, 8), U(2, 3), "0010 1001"),
    # A return kind, and offsets in bytes less one.
    "slim in version 3": _two_calls(
        3, "0 1 10", U(16, 8), U(2, 3), "111100 110001", returns=(_X0,)
    ),
    "shared sets": Example(
        4,
        blob(
            *("0 0", U(8, 8), U(7, 3), "100 010 110 001 101 011 111"),
            *("0 1", U(20, 2), U(0, 1), "10", S(0, 6), "00", ("10" + U(1, 4)) * 19),
            *("1", U(3, 3), "0000" * 3, "1111" * 4, "|"),
            *("1 1", U(0, 2), U(19, 4)),  # 15 bits, with the group sizes swapped
            *("1 0", U(15, 4), U(3, 2), U(0, 4)),
        ),
        GcInfo(32, safepoints=_SHARED),
        _SHARED,
    ),
    "chunks": Example(
        4,
        blob(
            *("1 0000000000", U(137, 8), U(0, 3), U(0, 3), U(2, 1)),
            *(U(2, 6), U(3, 6), U(2, 6), U(127, 6)),
            *("1", U(2, 3), "0", U(0, 3), "00", U(18, 2)),
            *(U(5, 3), "10000 00000 01101", "|"),  # nothing changes in the second chunk
            "0 11 01  1 010000 1 101000 0  0",
            "0 01 0  1 100000 0",
        ),
        GcInfo(
            0x224,
            interruptible=[(8, 0x18), (0x20, 0x220)],
            lifetimes={_X0: [(0x10, 0x24)], _X19: [(0, 0x214)]},
        ),
        {
            at: {slot for slot, live in [(_X0, 0x10 <= at < 0x24), (_X19, at < 0x214)] if live}
            for at in [*range(8, 0x18, 4), *range(0x20, 0x220, 4)]
        },
    ),
    "chunks in version 2": Example(
        2,
        blob(
            *("1 0000000000 1100", U(20, 8), U(0, 3), U(0, 3), U(1, 1), U(4, 6), U(71, 6)),
            *("1", U(1, 3), "0", U(19, 3), "00"),
            *(U(1, 3), "0 1", "|", "0 1 1  1 001000 0"),
        ),
        GcInfo(80, interruptible=[(4, 76)], lifetimes={_X19: [(72, 80)]}),
        {at: {_X19} if at == 72 else set() for at in range(4, 76, 4)},
    ),
    "all of a header": Example(
        2,
        blob(
            *("1 1111111111 1001", U(16, 8), U(11, 5), U(8, 3)),
            *(S(-1, 6), S(-2, 6), S(-3, 6), S(-4, 6), U(2, 2), U(16, 4), U(48, 4), S(5, 6)),
            *(U(4, 3), U(0, 3), U(0, 1), "0 0"),
        ),
        GcInfo(
            64,
            header=Header(
                varargs=True,
                tail_calls=True,
                returns=(_X0, Slot("x1", interior=True)),
                prolog_size=12,
                epilog_size=8,
                security_object=-8,
                gs_cookie=-16,
                psp=-24,
                generics_context=-32,
                generics_kind="this",
                frame_register="sp",
                edit_and_continue=(16, 48),
                reverse_pinvoke=40,
                outgoing_area=32,
            ),
        ),
        {},
    ),
}


def small_blob(functions=1, version=4):
    """For that many copies of `files.FUNCTION`, with x19 live across the first call."""
    width = (5 * functions - 1).bit_length()
    start, safepoint = (
        ("0 1", f"{3:0{width}b}") if version >= 4 else ("0 1 00", f"{11:0{width + 2}b}")
    )
    slots = "1", U(1, 3), "0", U(19, 3), "00"
    return blob(start, U(5 * functions, 8), U(1, 3), safepoint[::-1], *slots, "0 1")


def _image(records, header, **options):
    """One `files.FUNCTION` for each record. The header lies at the start of their section."""
    xdata, entries = header, []
    for index, record in enumerate(records):
        entries.append((files.TEXT + 20 * index, files.XDATA + len(xdata)))
        xdata += record + bytes(-len(record) % 4)
    return files.image(files.FUNCTION * len(records), xdata, files.pdata(*entries), **options)


def native_aot(tails, version=(16, 0)):
    """Each tail follows a block: the flag byte and the rest, or nothing for native code."""
    header = struct.pack("<4sHHIHBBI", b"RTR", *version, 0, 1, 24, 1, 201)
    return _image([files.FUNCTION_XDATA + tail for tail in tails], header)


def ready_to_run(blobs, version=(16, 0), *, composite=False):
    """A funclet has an empty blob."""
    header = struct.pack("<64xII4sHH", files.XDATA + 72, 16, b"RTR", *version)
    records = [files.FUNCTION_XDATA_WITH_HANDLER + each for each in blobs]
    if composite:
        return _image(records, header, exports={b"RTR_HEADER": files.XDATA + 72})
    return _image(records, header, directories={14: (files.XDATA, 72)})
