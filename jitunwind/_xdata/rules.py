"""Folds a block's codes into the rule that they give at each offset."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple

from jitunwind._errors import UnwindError, assert_never
from jitunwind._isa import Architecture
from jitunwind._isa.steps import VL_EIGHTH, Code, slots
from jitunwind._rules import Address, Key, Rule
from jitunwind._xdata.codes import SIGN_WITH_KEY_A
from jitunwind._xdata.record import Epilog, Record

ANY_VECTOR_LENGTH = 8 * VL_EIGHTH


@dataclass(frozen=True, eq=False)
class FoldedRule(Rule):
    """A rule that was made from codes, with what they say beyond it."""

    saved: Mapping[str, Address]
    # Custom and reserved codes, each with the value of sp when its turn comes.
    special: tuple[tuple[Code, Address], ...] = ()
    scalable: bool = False  # it holds only for the vector length that it was folded with
    reads: tuple[Address, ...] = ()  # every slot that an unwinder loads, needed or not

    # Equal ones are shared, and identity is quicker.
    __eq__, __hash__ = object.__eq__, object.__hash__


class Span(NamedTuple):
    """A stretch of a block that has one rule: one coded instruction, or a part of the body."""

    start: int
    end: int
    part: Literal["prolog", "body", "epilog"]
    rule: FoldedRule
    code: Code | None = None
    condition: str | None = None  # unless it holds, the body's rule applies


@lru_cache(maxsize=8192)
def fold(
    arch: Architecture, codes: tuple[Code, ...], vector_length: int = ANY_VECTOR_LENGTH
) -> FoldedRule:
    """The rule of running these codes in order."""
    sp, scalable = Address("sp", 0), False
    key: Key | None = None
    saved: dict[str, Address] = {}
    special, reads = [], []
    for code in codes:
        step = code.step
        match step.kind:
            case "save":
                unit = vector_length // 8 if step.scalable else 1
                scalable |= step.scalable
                for name, offset in slots(step).items():
                    saved[arch.homes[name]] = Address(sp.base, sp.offset + offset * unit)
                    reads.append(saved[arch.homes[name]])
                sp = Address(sp.base, sp.offset + step.size * unit)
            case "frame":
                (name,) = step.registers
                sp = Address(saved.get(name, name), -step.offset)
            case "sign":
                key = "A" if code == SIGN_WITH_KEY_A else "B"
            case "custom" | "reserved":
                special.append((code, sp))
            case "nop" | "end" | "end_c":
                pass
            case "next":
                raise UnwindError("save_next (e6) needs a register pair to follow")
            case _:
                assert_never(step.kind)
    return FoldedRule(sp, saved, key, None, tuple(special), scalable, tuple(reads))


class BlockRules:
    """The rules of one block. `vector_length` is SVE's, in bytes."""

    def __init__(
        self, arch: Architecture, record: Record, vector_length: int = ANY_VECTOR_LENGTH
    ) -> None:
        self.arch, self.record, self._vector_length = arch, record, vector_length
        self._prolog, self.body = _prolog_spans(arch, record.phantom, record.prolog, vector_length)
        self.prolog_length = self._prolog[-1].end if self._prolog else 0

    def __iter__(self) -> Iterator[Span]:
        """In address order. Where two scopes overlap, as MSVC's may, unwinders take the first."""
        yield from self._prolog
        done = self.prolog_length
        for epilog in self.record.epilogs:
            if done < epilog.start:
                yield Span(done, epilog.start, "body", self.body)
            yield from (span for span in self._in_epilog(epilog) if span.start >= done)
            done = max(done, epilog.end)
        if done < self.record.length:
            yield Span(done, self.record.length, "body", self.body)

    def at(self, offset: int) -> Span:
        epilogs, index = self.record.epilogs, bisect_right(self._ends, offset)
        if offset < self.prolog_length:
            spans: Iterator[Span] = iter(self._prolog)
        elif index < len(epilogs) and epilogs[index].start <= offset:
            spans = self._in_epilog(epilogs[index])
        else:
            end = epilogs[index].start if index < len(epilogs) else self.record.length
            return Span(offset, end, "body", self.body)
        span = next(span for span in spans if offset < span.end)
        if span.start != offset:
            raise UnwindError(f"the pc lies inside the instruction that {span.code} stands for")
        return span

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate((epilog.end for epilog in self.record.epilogs), max))

    def _in_epilog(self, epilog: Epilog) -> Iterator[Span]:
        at = epilog.start
        for size, rule, code in _epilog_rows(self.arch, epilog.codes, self._vector_length):
            if at < epilog.end:
                yield Span(at, at + size, "epilog", rule, code, epilog.condition)
                at += size


# An unwinder skips one code for each instruction, even where that is a custom code, which stands
# for none. Both functions below do the same.


@lru_cache(maxsize=4096)
def _prolog_spans(
    arch: Architecture, phantom: tuple[Code, ...], prolog: tuple[Code, ...], vector_length: int
) -> tuple[tuple[Span, ...], FoldedRule]:
    """The spans of a prolog, and the rule of the body after it."""
    backwards, sized = (*phantom, *prolog)[::-1], [code for code in prolog if code.opsize]
    spans, at = [], 0
    for done, code in enumerate(sized):
        rule = _fold_rest(arch, backwards[len(sized) - done :], vector_length)
        spans.append(Span(at, at := at + code.opsize, "prolog", rule, code))
    return tuple(spans), _fold_rest(arch, backwards, vector_length)


@lru_cache(maxsize=4096)
def _epilog_rows(
    arch: Architecture, codes: tuple[Code, ...], vector_length: int
) -> list[tuple[int, FoldedRule, Code | None]]:
    """Each instruction's size, rule and code, and one more row for an epilog without an end."""
    own = takewhile(lambda code: code.step.kind != "end_c", codes)
    sized = [*(code for code in own if code.opsize), None]
    return [
        (code.opsize if code else 4, _fold_rest(arch, codes[done:], vector_length), code)
        for done, code in enumerate(sized)
    ]


def _fold_rest(arch: Architecture, codes: tuple[Code, ...], vector_length: int) -> FoldedRule:
    """Without the codes that do nothing, more sequences share one rule."""
    active = (code for code in codes if code.step.kind not in ("nop", "end", "end_c"))
    return fold(arch, tuple(active), vector_length)
