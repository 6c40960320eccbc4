"""Tells cheaply that most functions are right, so that only the others need the analysis.

With a plain or exact prolog and such epilogs, the table is right as long as the body leaves the
frame alone, and no branch leads into the middle of these. Data in the body may raise a false alarm.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

from jitunwind._emit import exact
from jitunwind._emit.closer_look import CloserLook
from jitunwind._emit.codes import UnwindCodes, cached
from jitunwind._emit.plain import Frame
from jitunwind._isa import Architecture
from jitunwind._isa.description import BodyReader


class _Screen(NamedTuple):
    """What is needed to screen the bodies that have one frame."""

    frame: Frame
    marks: Callable[[bytes], bytes]
    guarded: int  # the bits of sp, the saves, and the preserved registers that it cannot use


def is_harmless(
    code: bytes, prolog: UnwindCodes, epilogs: Sequence[UnwindCodes], starts: Sequence[int]
) -> bool:
    """True if the analysis would find nothing wrong. `starts` are those of the epilogs."""
    arch, length = prolog.scope.arch, prolog.length
    reader, screen = arch.body, cached[_screen_for, prolog, 0]
    if not (reader and screen) or len(code) % 4 or code[:length] != prolog.machine_code:
        return False
    for epilog in epilogs:
        if not epilog.frame:
            screen, length = _screen_by_depth(code, prolog, screen.frame, epilogs)
            break
    if not screen:
        return False
    # Places count words here. No branch may lead to one that is shut.
    marks, at = screen.marks(code), length >> 2
    suspects: list[int] = []
    shut, tails = [range(at)], []
    for epilog, start in zip(epilogs, starts, strict=True):
        last = start + epilog.length - 4
        if code[start:last] != epilog.machine_code or start < length:
            return False
        if code[last : last + 4] != reader.plain_return:
            tails.append(last)
        suspects += compress(range(at, start >> 2), marks[at : start >> 2])
        shut.append(range(start + 4 >> 2, at := last + 4 >> 2))
    if at < len(marks):
        suspects += compress(range(at, len(marks)), marks[at:])
    if not (suspects or tails):
        return True
    targets, others, stores_by_sp = reader.sift(code, suspects, screen.guarded)
    if targets and not all(map(set(targets).isdisjoint, shut)):
        return False
    if not (others or tails):
        return True
    look = CloserLook(arch, code, screen.frame, shut, targets, stores_by_sp)
    return look.passes([4 * at for at in others], tails, epilogs)


def _screen_for(prolog: UnwindCodes, allocated: int) -> _Screen | None:
    """`allocated` is what the body takes from sp before it does anything else."""
    arch = prolog.scope.arch
    reader = arch.body
    if not reader or prolog.scope.parent or not (frame := prolog.frame or exact.frame_of(prolog)):
        return None
    frame = frame._replace(depth=frame.depth + allocated) if allocated else frame
    marks, guarded = cached[_screen_by_registers, arch, reader, frame.saved]
    for depth in range(8, frame.taken.bit_length() + 1, 8):
        if frame.taken >> depth - 1 & 1:
            guarded |= reader.slot_bit("sp", frame.depth - depth)
            if frame.pointer is not None:
                guarded |= reader.slot_bit(arch.chain, frame.pointer - depth)
    return _Screen(frame, marks, guarded)


def _screen_by_registers(
    arch: Architecture, reader: BodyReader, saved: frozenset[str]
) -> tuple[Callable[[bytes], bytes], int]:
    unusable = arch.preserved - saved | {arch.chain, "sp"}
    return reader.screen_for(saved), sum(arch.bits[name] for name in unusable)


def _screen_by_depth(
    code: bytes, prolog: UnwindCodes, frame: Frame, epilogs: Sequence[UnwindCodes]
) -> tuple[_Screen | None, int]:
    """For epilogs that are not all plain: the screen, and where the frame is complete."""
    first = code[prolog.length : prolog.length + 8] if frame.sp_is_free else b""
    sizes = cached[exact.first_allocations, prolog.scope.arch, first]
    depths = {cached[exact.depth_released, epilog] for epilog in epilogs}
    if not depths <= {exact.ANY_DEPTH, frame.depth + sum(sizes)}:
        return None, 0
    return cached[_screen_for, prolog, sum(sizes)], prolog.length + 4 * len(sizes)
