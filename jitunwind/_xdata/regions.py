"""From a function's rules to blocks, as MSVC describes shrink-wrapped code.

A region starts in any frame, which is its phantom prolog. While each further rule is one code more
than the last, that is its own prolog. A run of rules that comes down to a leaf's, a code at a time,
is one of its epilogs. Any other change of rule starts the next region.

    region   phantom     prolog    body    epilog      body
    rules    A           A  B  C   D       C  A  leaf  D

A code here stands for the change of rule, and need not be what its instruction does.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from jitunwind._errors import UnwindError
from jitunwind._isa import architecture
from jitunwind._isa.steps import ALWAYS
from jitunwind._rules import Rule, Rules
from jitunwind._xdata.block import Block
from jitunwind._xdata.codes import END_C, SIGN_WITH_KEY_A, join
from jitunwind._xdata.encode import MAX_CODE_BYTES, MAX_EPILOGS, FragmentCodes, known_plan, stamp
from jitunwind._xdata.rules import BlockRules, FoldedRule, fold
from jitunwind._xdata.unfold import Codes, code_towards, gives, unfold

_MAX_NOPS = 15  # in a row: one more costs as much as the smallest region
_MAX_INSTRUCTIONS = 64  # in a prolog or an epilog
_IT_BLOCK = 18  # bytes, at most
_CODE_ROOM = MAX_CODE_BYTES - 8  # less the end codes and the mark of key A


class _Region(NamedTuple):
    """Its codes are in unwinding order, and an epilog's lack their end."""

    start: int
    end: int
    phantom: Codes
    prolog: Codes
    epilogs: dict[int, Codes]  # by their offsets in the function


def blocks_for(rules: Rules, *, compact: bool = True, max_size: int | None = None) -> list[Block]:
    """Raises `UnwindError` at the first rule that Windows' codes cannot say."""
    cutter, blocks = _Cutter(rules, max_size), list[Block]()
    while (start := blocks[-1].end if blocks else 0) < rules.length:
        blocks.append(cutter.block(cutter.region_at(start), compact))
    return blocks


class _Cutter:
    """Makes each region as long as it can be."""

    def __init__(self, rules: Rules, max_size: int | None) -> None:
        self._arch = arch = architecture(rules.arch)
        self._rules, self._code, self._length = rules._rules, rules._code, rules.length
        self._edges = [*rules._offsets, rules.length]
        longest = arch.max_length - _IT_BLOCK * arch.has_narrow_instructions
        self._max_size = max(min(max_size or longest, longest) & -arch.unit, arch.unit)
        # Thumb's codes must match instructions in size, which rules do not tell, and a fragment
        # there has no prolog of its own.
        self._has_scopes = not arch.has_narrow_instructions

    def region_at(self, start: int) -> _Region:
        limit = self._limit(start)
        try:
            phantom = unfold(self._arch, self._rule_at(start))
        except UnwindError as error:
            raise self._refusal(start, error.cause) from None
        prolog = self._prolog(start, limit, phantom) if self._has_scopes else ()
        body = fold(self._arch, prolog + phantom)
        room, epilogs = _CODE_ROOM - len(join(prolog + phantom)), dict[int, Codes]()
        at, distinct = start + 4 * len(prolog), set[Codes]()
        while (at := self._holds_until(body, at, limit)) < limit and self._has_scopes:
            codes = self._epilog(at, limit, body)
            if codes is None or len(epilogs) == MAX_EPILOGS:
                break
            if codes not in distinct and (room := room - len(join(codes)) - 1) < 0:
                break
            distinct.add(codes)
            epilogs[at] = codes
            at += 4 * len(codes) + 4
        return _Region(start, at, phantom, prolog, epilogs)

    def block(self, region: _Region, compact: bool) -> Block:
        arch, (start, end, phantom, prolog, epilogs) = self._arch, region
        is_fragment = bool(start or phantom)
        has_bit = is_fragment and bool(arch.phantom_bit.bits)
        shape = FragmentCodes(
            arch,
            compact,
            prolog=join(phantom[::-1]) + END_C * (is_fragment and not has_bit) + join(prolog[::-1]),
            phantoms=int(has_bit),
            epilogs=tuple((join(codes) + arch.end, ALWAYS) for codes in epilogs.values()),
            ends_in_epilog=any(at + 4 * len(codes) + 4 == end for at, codes in epilogs.items()),
            packable=not is_fragment and end <= arch.max_packed_length,
            key_a=SIGN_WITH_KEY_A in phantom + prolog,
        )
        block = stamp(arch, known_plan(shape), start, end, [at - start for at in epilogs], b"")
        for span in BlockRules(arch, block.decode()):
            stop = start + span.end
            if (at := self._holds_until(span.rule, start + span.start, stop)) < stop:
                raise self._refusal(at, "the codes that come nearest give another")
        return block

    def _limit(self, start: int) -> int:
        """How far a region may reach. It is never cut inside an instruction or an IT block."""
        code, limit = self._code, start + self._max_size
        while code and limit < self._length:
            if self._arch.pending_conditions(lambda at, end: code[at:end], start, limit) == ():
                break
            limit += self._arch.unit
        return min(limit, self._length)

    def _prolog(self, start: int, limit: int, phantom: Codes) -> Codes:
        codes, kept = phantom, phantom
        for at in range(start + 4, min(limit, start + 4 * _MAX_INSTRUCTIONS), 4):
            code = code_towards(self._arch, _active(codes), self._rule_at(at))
            if not code or len(codes) - len(kept) > _MAX_NOPS:
                break
            codes = (code, *codes)
            kept = kept if code.step.kind == "nop" else codes
        return kept[: len(kept) - len(phantom)]

    def _epilog(self, start: int, limit: int, body: FoldedRule) -> Codes | None:
        """The codes from here to an instruction that has no frame."""
        arch, leaf = self._arch, fold(self._arch, ())
        places = range(start, min(limit, start + 4 * _MAX_INSTRUCTIONS), 4)
        last = next((at for at in places if gives(arch, leaf, self._rule_at(at))), None)
        if last is None:
            return None
        if (end := self._holds_until(leaf, last, limit)) - last <= 4 * _MAX_NOPS:
            last = end - 4
        elif last == start:
            return None
        codes: Codes = ()
        for at in range(last - 4, start - 4, -4):
            rule = self._rule_at(at)
            code = code_towards(arch, _active(codes), rule)
            if not code or rule.key not in (None, body.key):  # a block has one key
                return None
            codes = (code, *codes)
        return codes

    def _holds_until(self, folded: FoldedRule, start: int, limit: int) -> int:
        for row, end in self._rows(start, limit):
            if not gives(self._arch, folded, row):
                break
            start = end
        return start

    def _rows(self, start: int, limit: int) -> Iterator[tuple[Rule, int]]:
        """Each rule between two offsets, and where it ends."""
        index = bisect_right(self._edges, start)
        while start < limit:
            yield self._rules[index - 1], (start := min(self._edges[index], limit))
            index += 1

    def _rule_at(self, offset: int) -> Rule:
        return self._rules[bisect_right(self._edges, offset) - 1]

    def _refusal(self, offset: int, cause: str) -> UnwindError:
        """A rule comes about by the instruction before it, unless a branch leads there."""
        where = "here"
        if self._code:
            where = f"at `{self._arch.instruction_at(self._code, offset).text}`"
        if self._code and offset and self._has_scopes:
            before = self._arch.instruction_at(self._code, offset - 4)
            where = f"after `{before.text}`" if before.flow == "next" else where
        return UnwindError(f"Windows cannot unwind {where}: {cause}", offset=offset)


def _active(codes: Codes) -> Codes:
    return tuple([code for code in codes if code.step.kind != "nop"])
