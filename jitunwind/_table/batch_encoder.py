"""Encodes a batch: a template for each distinct frame, with lengths and offsets stamped in bulk."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitunwind._cache import SizedCache
from jitunwind._emit.emitter import CodeBuffer
from jitunwind._emit.info import UnwindInfo
from jitunwind._errors import UnwindError
from jitunwind._frames.shape import FrameShape
from jitunwind._isa import architecture
from jitunwind._isa.fields import PACKED_LENGTH
from jitunwind._isa.steps import ALWAYS, Code
from jitunwind._table.batch import Batch
from jitunwind._table.storage import Integers, Words, repeated, runs, starts_of
from jitunwind._xdata.block import Block
from jitunwind._xdata.codes import join
from jitunwind._xdata.encode import FragmentCodes, plan, stamp

# Blocks are handled this many at a time, so that temporary arrays stay small.
CHUNK = 1 << 15


class _Template(NamedTuple):
    """A block whose length and offsets are still zero, or already what they will be."""

    xdata: bytes = b""
    packed: int = 0
    first_scope: int = 0  # the index of that word, or 0 if there is no scope to fill in


_NEEDS_SPLIT = _Template()


class EncodedBatch:
    """The blocks of a checked batch, in its order. Each array has one item for each block."""

    def __init__(
        self,
        batch: Batch,
        ends_in_epilog: NDArray[np.bool_],
        layout: str,
        code: memoryview | None,
    ) -> None:
        self._batch, self._layout, self._code = batch, layout, code
        self.functions = np.arange(len(batch.starts))
        self.offsets = np.zeros_like(self.functions)  # within the function
        self.lengths, self._epilog_counts = batch.lengths, batch.epilog_counts
        self._templates, self._choices = self._choose(ends_in_epilog)

        overflows = np.array([template is _NEEDS_SPLIT for template in self._templates])
        needs_split = overflows[self._choices] | (batch.lengths > batch.arch.max_length)
        if needs_split.any():
            self._split(np.flatnonzero(needs_split))

        xdata, packed, first_scopes = zip(*self._templates, strict=True)
        self._words = np.frombuffer(b"".join(xdata), "<u4")
        self._sizes = np.fromiter(map(len, xdata), np.int64) // 4
        self._packed = np.array(packed, np.int64)
        self._first_scopes = np.array(first_scopes, np.int64)

    def xdata_sizes(self) -> Integers:
        """In bytes, and zero for a packed block."""
        return 4 * self._sizes[self._choices]

    def packed_words(self) -> Integers:
        """Zero for a block that has `.xdata`."""
        words, lengths = self._packed[self._choices], self.lengths // self._batch.arch.unit
        return np.where(words, words | lengths << PACKED_LENGTH.shift, 0)

    def xdata(self) -> Iterator[tuple[Integers, Words, Integers]]:
        """Chunks of the blocks that have `.xdata`: their indexes, words and counts of words."""
        unit, sources, done = self._batch.arch.unit, starts_of(self._sizes), 0
        for first in range(0, len(self.lengths), CHUNK):
            chunk = slice(first, first + CHUNK)
            choices, counts = self._choices[chunk], self._epilog_counts[chunk]
            epilogs = self._batch.epilogs[done : (done := done + int(counts.sum()))]
            sizes, first_scopes = self._sizes[choices], self._first_scopes[choices]
            headers, unpacked = starts_of(sizes), np.flatnonzero(sizes)
            words = self._words[runs(sources[choices], sizes)]
            words[headers[unpacked]] |= (self.lengths[chunk][unpacked] // unit).astype(np.uint32)

            scoped = repeated(first_scopes > 0, counts)
            scopes = runs(headers + first_scopes, counts)[scoped]
            words[scopes] |= (epilogs[scoped] // unit).astype(np.uint32)
            yield first + unpacked, words, sizes[unpacked]

    def each_xdata(self) -> Iterator[bytes]:
        for _, words, counts in self.xdata():
            yield from (words[a:b].tobytes() for a, b in pairwise([0, *np.cumsum(counts)]))

    def _choose(self, ends_in_epilog: NDArray[np.bool_]) -> tuple[list[_Template], Integers]:
        """The templates of whole functions, and which of them each function takes."""
        batch = self._batch
        packable = batch.lengths <= batch.arch.max_packed_length
        columns = batch.shape_indexes, batch.epilog_counts, ends_in_epilog, packable
        keys = batch.epilog_counts * len(batch.shapes) + batch.shape_indexes
        keys = 4 * keys + 2 * ends_in_epilog + packable
        _, firsts, choices = np.unique(keys, return_index=True, return_inverse=True)
        distinct = zip(*(column[firsts].tolist() for column in columns), strict=True)
        compact = self._layout == "compact"
        templates = [
            _TEMPLATES[batch.shapes[shape], compact, count, at_end, short]
            for shape, count, at_end, short in distinct
        ]
        return templates, choices

    def _split(self, functions: Integers) -> None:
        """Replaces each of these functions by its fragments, of which the first has all epilogs."""
        batch = self._batch
        first_epilogs, repeats = starts_of(batch.epilog_counts), np.ones_like(batch.lengths)
        rows = []
        for index in functions.tolist():
            epilogs = batch.epilogs[first_epilogs[index] :][: batch.epilog_counts[index]].tolist()
            try:
                blocks = self._emit(index, epilogs)
            except UnwindError as error:
                raise batch.error(index, error.cause) from None
            repeats[index] = len(blocks)
            for block in blocks:
                count = 0 if block.start else len(epilogs)
                rows.append((block.start, block.end - block.start, count, len(self._templates)))
                self._templates.append(_Template(block.xdata or b"", block.packed or 0))
        self.functions = repeated(self.functions, repeats)
        whole = (self.offsets, self.lengths, self._epilog_counts, self._choices)
        columns = repeated(whole, repeats)
        columns[:, runs(starts_of(repeats)[functions], repeats[functions])] = np.transpose(rows)
        self.offsets, self.lengths, self._epilog_counts, self._choices = columns

    def _emit(self, index: int, epilogs: list[int]) -> list[Block]:
        """The blocks that an `UnwindInfo` makes of one function."""
        batch = self._batch
        frame = batch.shapes[batch.shape_indexes[index]]
        rva, length = int(batch.starts[index]), int(batch.lengths[index])
        code = bytes(self._code[rva : rva + length]) if self._code else b""
        if batch.arch.has_narrow_instructions and len(code) < length:
            raise UnwindError(
                "it needs a split, and only its bytes show where a Thumb instruction starts: "
                "pass the arena's as code"
            )
        code, buffer = code.ljust(length, b"\0"), CodeBuffer()
        info = UnwindInfo(frame.arch, buffer, layout=self._layout, check=False)
        parts = zip(
            [0, *epilogs], [frame.prolog_codes, *_epilogs(frame, len(epilogs))], strict=True
        )
        for number, (start, codes) in enumerate(parts):
            buffer.write(code[buffer.location() : start])
            if number:
                info.add_epilog()
            for each in codes:
                buffer.write(code[start : (start := start + each.opsize)])
                info.add_code(each.raw)
        buffer.write(code[buffer.location() :])
        info.close()
        return info.allocate()


def _epilogs(frame: FrameShape, count: int) -> tuple[tuple[Code, ...], ...]:
    return frame.epilog_codes[:count] + frame.epilog_codes[-1:] * (count - len(frame.epilogs))


def _template(key: tuple[FrameShape, bool, int, bool, bool]) -> _Template:
    frame, compact, count, at_end, packable = key
    arch, prolog = architecture(frame.arch), join(frame.prolog_codes)
    epilogs = tuple((join(codes), ALWAYS) for codes in _epilogs(frame, count))
    try:
        form = plan(FragmentCodes(arch, compact, prolog, 0, epilogs, at_end, packable))
    except UnwindError:
        return _NEEDS_SPLIT
    block = stamp(arch, form, 0, 0, [0] * count, b"")
    first_scope = 1 + bool(form.extension) if form.scopes else 0
    return _Template(block.xdata or b"", block.packed or 0, first_scope)


_TEMPLATES = SizedCache(_template, lambda _, template: 256 + len(template.xdata), limit=1 << 21)
