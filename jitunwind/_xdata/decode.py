"""Reads an `.xdata` block: header, extension word, epilog scopes, codes and handler."""

import struct
from functools import lru_cache
from typing import NamedTuple

from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture, fields
from jitunwind._isa.steps import ALWAYS, CONDITIONS, Code
from jitunwind._xdata.codes import KEY_A_MARK, SIGN_WITH_KEY_A, extent, resolve, scan
from jitunwind._xdata.record import Epilog, Record

Codes = tuple[Code, ...]


class Parts(NamedTuple):
    """Where the parts of a block start, which its first two words tell."""

    header: int
    epilog_field: int  # the number of scopes, or with the E bit the index of the only epilog
    scopes: int
    codes: int
    handler: int
    handler_data: int


@lru_cache(maxsize=16)  # a file's reader asks first, to learn how long the block is
def locate_parts(arch: Architecture, data: bytes) -> Parts:
    (header,) = _words(data, 0, 4, "header")
    if version := fields.VERSION.get(header):
        raise UnwindError(f"its version is {version}, but only version 0 exists")
    epilogs, words, scopes = arch.epilog_count.get(header), arch.code_words.get(header), 4
    if not epilogs and not words:
        (extension,) = _words(data, 4, 8, "extension word")
        epilogs, words = (
            fields.EXTENDED_EPILOGS.get(extension),
            fields.EXTENDED_WORDS.get(extension),
        )
        scopes = 8
    codes = scopes + (0 if fields.EPILOG_IN_HEADER.get(header) else 4 * epilogs)
    handler = codes + 4 * words
    data_start = handler + 4 * fields.HAS_HANDLER.get(header)
    return Parts(header, epilogs, scopes, codes, handler, data_start)


def read_xdata(arch: Architecture, data: bytes) -> Record:
    parts = locate_parts(arch, data[:8])
    _words(data, parts.scopes, parts.handler_data, "scopes, codes or handler")
    pool = data[parts.codes : parts.handler]
    length = fields.LENGTH.get(parts.header) * arch.unit

    prolog, phantom, is_fragment = _prologs(arch, pool, arch.phantom_bit.get(parts.header))
    if fields.EPILOG_IN_HEADER.get(parts.header):
        epilogs = _epilog_at_end(arch, pool, parts.epilog_field, length)
    else:
        epilogs = _scopes(arch, pool, _words(data, parts.scopes, parts.codes, "scopes"))
    if not fields.HAS_HANDLER.get(parts.header):
        return Record(length, prolog, phantom, epilogs, is_fragment=is_fragment)
    (handler,) = _words(data, parts.handler, parts.handler_data, "handler")
    handler &= ~arch.thumb_bit
    return Record(
        length, prolog, phantom, epilogs, handler, data[parts.handler_data :], is_fragment
    )


def _words(data: bytes, start: int, end: int, what: str) -> tuple[int, ...]:
    if end > len(data):
        raise UnwindError(f"it ends after {len(data)} bytes, but needs {end} for its {what}")
    return struct.unpack_from(f"<{(end - start) // 4}I", data, start)


def _sequence(arch: Architecture, pool: bytes, index: int) -> Codes:
    codes = resolve(arch, scan(arch, pool, index))
    if pool.endswith(KEY_A_MARK):
        return tuple(SIGN_WITH_KEY_A if code.step.kind == "sign" else code for code in codes)
    return codes


def _before_end_c(codes: Codes) -> Codes:
    for index, code in enumerate(codes):
        if code.step.kind == "end_c":
            return codes[:index]
    return codes


@lru_cache(maxsize=4096)
def _prologs(arch: Architecture, pool: bytes, is_phantom: int) -> tuple[Codes, Codes, bool]:
    """The block's own prolog, its phantom one, and whether it is a fragment."""
    codes = _sequence(arch, pool, 0)
    own = () if is_phantom else _before_end_c(codes)
    return _as_executed(own), _as_executed(codes[len(own) :]), len(own) < len(codes)


def _as_executed(prolog: Codes) -> Codes:
    return tuple([code for code in prolog[::-1] if code.step.kind not in ("end", "end_c")])


@lru_cache(maxsize=4096)
def _epilog_codes(arch: Architecture, pool: bytes, index: int) -> tuple[Codes, int]:
    """An epilog's codes, and the size of its instructions."""
    if index >= len(pool):
        raise UnwindError(f"an epilog starts at index {index} of only {len(pool)} code bytes")
    codes = _sequence(arch, pool, index)
    own = _before_end_c(codes)
    # ARM64 unwinders count one last instruction even where no `end` stands for it.
    unended = not arch.thumb_bit and not (own and own[-1].step.kind == "end")
    return codes, extent(own) + (4 if unended else 0)


def _epilog_at_end(arch: Architecture, pool: bytes, index: int, length: int) -> tuple[Epilog, ...]:
    codes, size = _epilog_codes(arch, pool, index)
    if codes[0].step.kind == "end_c":
        return ()  # the specification's way to say that a fragment has no epilog
    if size > 4 * (len(pool) - index):
        raise UnwindError("the epilog has no end code, so unwinders disagree on where it starts")
    return (Epilog(length - size, length, codes),)


def _scopes(arch: Architecture, pool: bytes, words: tuple[int, ...]) -> tuple[Epilog, ...]:
    epilogs: list[Epilog] = []
    for word in words:
        start, index = fields.SCOPE_OFFSET.get(word) * arch.unit, arch.scope_index.get(word)
        condition = arch.scope_condition.get(word) if arch.scope_condition.bits else ALWAYS
        if arch.scope_reserved.get(word) or condition > ALWAYS:
            raise UnwindError(f"the epilog scope {word:#010x} has reserved bits set")
        if epilogs and start < epilogs[-1].start:
            raise UnwindError(f"the epilog scope at {start:#x} is out of order")
        codes, size = _epilog_codes(arch, pool, index)
        size = min(size, 4 * (len(pool) - index))  # unwinders look no further, end code or not
        name = None if condition == ALWAYS else CONDITIONS[condition]
        epilogs.append(Epilog(start, start + size, codes, name))
    return tuple(epilogs)
