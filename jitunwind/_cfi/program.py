"""The call frame instructions of a function's rules, or of a run of adjoining blocks.

A block is cut into stretches: its prolog, its epilogs, and the body between them. A stretch does
not depend on where it lies, so it is translated once per shape, and only the joints per function.

Each instruction that changes the frame starts a row; a change of a rule's `depth` alone does not.
A phantom prolog has no instructions, so its FDE starts with the whole frame. The code after a
block's epilog gets the body's row back by `restore_state`, and a rule does where that is shorter.
"""

from jitunwind._cache import SizedCache
from jitunwind._cfi import encoding as dw
from jitunwind._cfi.rows import ENTRY, Row, change, change_signing, row_of
from jitunwind._cfi.stretches import EPILOGS, PROLOGS, Stretch
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._rules import Key, Rules
from jitunwind._xdata.block import Block
from jitunwind._xdata.shape import take_apart

# An FDE's instructions, and whether its CIE must name key B. Without that, a reader takes key A.
FdeProgram = tuple[bytes, bool]

_TWO_KEYS = "its return address is signed with both keys, but an FDE can name one"


def program_of(rules: Rules) -> FdeProgram:
    arch, row, at, keys = rules._arch, ENTRY, 0, set[Key]()
    pieces: list[bytes] = []
    # The piece that last led to each row. States are not nested, so a restore forgets them all.
    latest: dict[bytes, int] = {}
    for offset, rule in rules:
        try:
            new = row_of(arch, rule)
            if new.key:
                keys.add(new.key)
            if len(keys) > 1:
                raise UnwindError(_TWO_KEYS)
        except UnwindError as error:
            raise UnwindError(error.cause, offset=offset) from None
        if not (instructions := change(arch, row, new)):
            continue
        contents = change(arch, ENTRY, new)
        if contents in latest and _restoring_pays(row, new, instructions):
            pieces[latest[contents]] += dw.REMEMBER_STATE
            instructions = _restore_state(row, new)
            latest.clear()
        latest[contents] = len(pieces)
        pieces.append(dw.advance(arch, offset - at) + instructions)
        row, at = new, offset
    return b"".join(pieces), "B" in keys


def _restoring_pays(old: Row, new: Row, instructions: bytes) -> bool:
    """Not within an epilog, where it would save little and forget the body."""
    cost = len(dw.REMEMBER_STATE + _restore_state(old, new))
    return len(new.saves) > len(old.saves) and len(instructions) > cost


def _restore_state(old: Row, new: Row) -> bytes:
    """Toggling first is right whether or not a reader remembers the signing with the row."""
    return change_signing(old, new) + dw.RESTORE_STATE


def _program(key: tuple[Architecture, tuple[Block, ...]]) -> FdeProgram:
    arch, blocks = key
    stretches = []
    for block in blocks:
        try:
            if block.arch != arch.name:
                raise UnwindError(
                    f"the block is for {block.arch}, but the first one for {arch.name}"
                )
            stretches += _cut(arch, block)
        except UnwindError as error:
            raise UnwindError(error.cause, offset=block.start) from None
    return _join(arch, stretches, blocks[0].start, blocks[-1].end)


def _bytes_kept(key: tuple[Architecture, tuple[Block, ...]], program: FdeProgram) -> int:
    size = len(program[0])
    for block in key[1]:
        size += 256 + len(block.xdata or b"")
    return size


PROGRAMS = SizedCache(_program, _bytes_kept, limit=1 << 22)


def _cut(arch: Architecture, block: Block) -> list[tuple[int, Stretch]]:
    """Each stretch with its start. Where two overlap the first one wins, as in `BlockRules`."""
    shape, starts, _ = take_apart(arch, block.end - block.start, block.xdata, block.packed)
    prolog, body = PROLOGS[arch, shape.phantom, shape.prolog]
    origin, end = block.start, block.end
    if prolog.size > end - origin:
        prolog = prolog.clipped(arch, 0, end - origin)
    stretches, done = [(origin, prolog)] if prolog.size else [], origin + prolog.size
    for start, epilog in zip(starts, shape.epilogs, strict=True):
        # CFI cannot test flags, so a conditional epilog is described as it is when it runs.
        stretch = EPILOGS[arch, epilog.codes, epilog.end - epilog.start]
        start += origin
        if start < done or start + stretch.size > end:
            stretch, start = stretch.clipped(arch, done - start, end - start), max(start, done)
        if stretch.size:
            if done < start:
                stretches.append((done, body))
            stretches.append((start, stretch))
            done = start + stretch.size
    if done < end:
        stretches.append((done, body))
    return stretches


def _join(
    arch: Architecture, stretches: list[tuple[int, Stretch]], at: int, end: int
) -> FdeProgram:
    """`at` and `row` are where the instructions so far leave a reader."""
    program, row, keys = bytearray(), ENTRY, set[Key]()
    for start, stretch in stretches:
        before, after = row, start + stretch.size
        comes_back = stretch.is_epilog and after < end and change(arch, before, stretch.last)
        if comes_back:
            program += dw.REMEMBER_STATE
        if joint := change(arch, row, stretch.first):
            program += dw.advance(arch, start - at) + joint
            at = start
        if stretch.instructions:
            program += dw.advance(arch, start + stretch.first_change - at) + stretch.instructions
            at = start + stretch.last_change
        row = stretch.last
        keys |= stretch.keys
        if comes_back:
            program += dw.advance(arch, after - at) + _restore_state(row, before)
            at, row = after, before
    if len(keys) > 1:
        raise UnwindError(_TWO_KEYS)
    return bytes(program), "B" in keys
