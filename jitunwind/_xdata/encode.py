"""Chooses a fragment's form from its shape, and later stamps lengths and offsets into it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture, fields
from jitunwind._isa.steps import ALWAYS
from jitunwind._xdata.block import Block, unchecked_block
from jitunwind._xdata.codes import END_C, KEY_A_MARK, join, resolve, scan, shorten
from jitunwind._xdata.merge import Pool, compact_merges, merge_like_coreclr
from jitunwind._xdata.packed import pack

MAX_CODE_BYTES = 4 * fields.EXTENDED_WORDS.limit
MAX_EPILOGS = fields.EXTENDED_EPILOGS.limit
_WORD = struct.Struct("<I").pack
_HAS_HANDLER = fields.HAS_HANDLER.put(1)
_PACKED_LENGTH = fields.PACKED_LENGTH.shift


class FragmentCodes(NamedTuple):
    """All that a fragment's form depends on. Real code has few distinct shapes."""

    arch: Architecture
    compact: bool
    prolog: bytes  # in execution order, without an end code
    phantoms: int  # how many times the prolog was handed on to reach this fragment
    epilogs: tuple[tuple[bytes, int], ...]  # the codes, with their end, and the condition
    ends_in_epilog: bool = False
    packable: bool = False  # short enough, and without a handler
    key_a: bool = False  # the prolog signs lr with key A
    parent: bytes = b""  # the codes of a frame that stood before the prolog, in execution order


@dataclass(slots=True)
class BlockTemplate:
    """A packed word or an `.xdata` block, with every length and offset still zero."""

    header: int
    extension: bytes = b""
    scopes: tuple[int, ...] = ()
    codes: bytes = b""  # empty in a packed word
    size: int = 0  # without a handler


def plan(shape: FragmentCodes) -> BlockTemplate:
    """The form of a fragment, or an error if a field would overflow."""
    arch, shape = shape.arch, _with_parent(shape) if shape.parent else shape
    if len(shape.epilogs) > MAX_EPILOGS:
        raise UnwindError(f"a fragment holds at most {MAX_EPILOGS:,} epilogs")
    implicit_epilog = shape.ends_in_epilog and [when for _, when in shape.epilogs] == [ALWAYS]
    backwards = resolve(arch, [*scan(arch, shape.prolog)][::-1])
    epilogs = [*dict(shape.epilogs)]

    may_pack = shape.compact and shape.packable and not (shape.phantoms or shape.key_a)
    if may_pack and (implicit_epilog or not epilogs):
        epilog = resolve(arch, scan(arch, b"".join(epilogs)))
        if word := pack(arch, backwards[::-1], epilog):
            return BlockTemplate(word)

    # CoreCLR adds an end_c each time it hands the prolog on, where one would do.
    marks = 0 if arch.phantom_bit.bits else shape.phantoms
    pools = [merge_like_coreclr(END_C * marks + join(backwards) + arch.end, epilogs)]
    if shape.compact:
        # CoreCLR's pool stays in the running, so this layout is never the larger one.
        prolog = END_C * (marks > 0) + join(shorten(arch, backwards))
        compact = [*compact_merges(arch, prolog, epilogs)]
        pools = compact if pools[0] in compact else compact + pools
    if shape.key_a:
        pools = [
            Pool(codes + arch.end * (~len(codes) % 4) + KEY_A_MARK[1:], at) for codes, at in pools
        ]
    forms = [_lay_out(shape, pool, implicit_epilog) for pool in pools if _fits(arch, pool)]
    if not forms:
        raise UnwindError(
            f"the prolog and an epilog need more codes than one block holds ({MAX_CODE_BYTES:,} "
            f"bytes, with every epilog starting in the first {arch.scope_index.limit + 1:,})"
        )
    return min(forms, key=lambda form: form.size)


known_plan = lru_cache(maxsize=2048)(plan)


def _with_parent(shape: FragmentCodes) -> FragmentCodes:
    """The parent's frame is a phantom prolog. The code's own is one only in later fragments."""
    if shape.prolog and not shape.phantoms:
        return shape._replace(prolog=shape.parent + END_C + shape.prolog, packable=False)
    return shape._replace(prolog=shape.parent + shape.prolog, phantoms=shape.phantoms or 1)


def _fits(arch: Architecture, pool: Pool) -> bool:
    last_index = max(pool.indexes.values(), default=0)
    return len(pool.codes) <= MAX_CODE_BYTES and last_index <= arch.scope_index.limit


def _lay_out(shape: FragmentCodes, pool: Pool, implicit_epilog: bool) -> BlockTemplate:
    arch = shape.arch
    codes = pool.codes + arch.end * (-len(pool.codes) % 4)
    words, count = len(codes) // 4, len(shape.epilogs)
    header = arch.phantom_bit.put(shape.phantoms > 0)
    extended = words > arch.code_words.limit or count > arch.epilog_count.limit

    if implicit_epilog and not extended:
        (index,) = pool.indexes.values()
        if index <= (arch.epilog_count.limit if shape.compact else 0):
            header |= fields.EPILOG_IN_HEADER.put(1) | arch.epilog_count.put(index)
            return BlockTemplate(
                header | arch.code_words.put(words), codes=codes, size=4 + len(codes)
            )

    scope_words = {
        (epilog, when): arch.scope_index.put(pool.indexes[epilog]) | arch.scope_condition.put(when)
        for epilog, when in set(shape.epilogs)
    }
    scopes = tuple(map(scope_words.__getitem__, shape.epilogs))
    size = 4 + 4 * count + len(codes)
    if extended:
        extension = fields.EXTENDED_EPILOGS.put(count) | fields.EXTENDED_WORDS.put(words)
        return BlockTemplate(header, _WORD(extension), scopes, codes, size + 4)
    header |= arch.epilog_count.put(count) | arch.code_words.put(words)
    return BlockTemplate(header, b"", scopes, codes, size)


def stamp(
    arch: Architecture,
    form: BlockTemplate,
    start: int,
    end: int,
    epilogs: Sequence[int],
    handler: bytes,
) -> Block:
    """The final block, given where its epilogs start. `handler` is its address and padded data."""
    unit = arch.unit
    length = (end - start) // unit
    if not form.codes:
        return unchecked_block(arch.name, start, end, None, form.header | length << _PACKED_LENGTH)
    pieces = [_WORD(form.header | length | (_HAS_HANDLER if handler else 0)), form.extension]
    for index, scope in enumerate(form.scopes):
        pieces.append(_WORD(scope | epilogs[index] // unit))
    return unchecked_block(arch.name, start, end, b"".join(pieces) + form.codes + handler, None)
