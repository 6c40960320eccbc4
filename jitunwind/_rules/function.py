"""The rules of a whole function."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from jitunwind._errors import UnwindError, integer
from jitunwind._isa import Architecture, architecture
from jitunwind._rules.premises import Entries, Jumps, Premises, checked_offset, checked_premises
from jitunwind._rules.rule import Rule, checked_rule


class Rules:
    """The rule before each instruction of one function. It cannot be changed.

    `analyze` finds the rules, and a JIT that knows its frames can state them. `FunctionTable`,
    `verify`, `dump` and `dwarf.eh_frame` take them in place of blocks.

    Iteration gives each offset where the rule changes, with that rule, in order. Two `Rules` are
    equal if those, `arch` and `length` are.

    `preserved`, `entries`, `parent`, `helper_calls`, `jumps` and `outermost` are the options of
    `analyze`. They are kept for `verify`, and `preserved` also tells `walk` which registers a
    caller knows.

    Args:
        arch: `"arm64"`, or `"arm"` for Thumb-2.
        length: The function's bytes.
        rules: Maps offset 0, and each offset where the rule changes, to a `Rule`.

    Raises:
        UnwindError: Offset 0 has no rule, an offset is misaligned or outside the function, or a
            rule or an option is malformed. Only `verify` compares the rules with the code.
    """

    __slots__ = ("_arch", "_code", "_length", "_offsets", "_premises", "_rules")

    def __init__(
        self,
        arch: str,
        length: int,
        rules: Mapping[int, Rule],
        *,
        preserved: Iterable[str] | None = None,
        entries: Entries = (),
        parent: Rule | None = None,
        helper_calls: Mapping[int, int] | None = None,
        jumps: Jumps | None = None,
        outermost: bool = False,
    ) -> None:
        isa, length = architecture(arch), integer(length, "length")
        options = preserved, entries, parent, helper_calls, jumps, outermost
        premises = checked_premises(isa, length, *options)
        if not isinstance(rules, Mapping) or 0 not in rules:
            raise UnwindError("rules must map offsets to rules, and have one for offset 0")
        rows = {}
        for value, rule in rules.items():
            offset = checked_offset(isa, length, value, "an offset in rules")
            rows[offset] = checked_rule(isa, rule, f"the rule at {offset:#x}")
        self._fill(isa, length, sorted(rows.items()), premises, None)

    def _fill(
        self,
        arch: Architecture,
        length: int,
        rows: Iterable[tuple[int, Rule]],
        premises: Premises,
        code: bytes | None,
    ) -> "Rules":
        self._arch, self._length, self._premises = arch, length, premises
        self._code = code  # if it is known, so that a message can show an instruction
        self._offsets: list[int] = []
        self._rules: list[Rule] = []
        last = None
        for offset, rule in rows:
            if rule is not last and rule != last:
                self._offsets.append(offset)
                self._rules.append(last := rule)
        return self

    @property
    def arch(self) -> str:
        """The architecture's name."""
        return self._arch.name

    @property
    def length(self) -> int:
        """The function's bytes."""
        return self._length

    def at(self, offset: int) -> Rule:
        """Returns the rule before the instruction at `offset`. A call's holds while it runs.

        Raises:
            UnwindError: The offset is misaligned, or outside the function.
        """
        offset = checked_offset(self._arch, self._length, offset, "the offset")
        return self._rules[bisect_right(self._offsets, offset) - 1]

    def __iter__(self) -> Iterator[tuple[int, Rule]]:
        return zip(self._offsets, self._rules, strict=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(self._contents())

    def _contents(self) -> tuple[object, ...]:
        return self._arch, self._length, *self

    def __repr__(self) -> str:
        return f"<Rules of {self._length} bytes of {self.arch}, in {len(self._rules)} rows>"

    def __str__(self) -> str:
        """Rules that differ only in `depth` share a line."""
        lines = groupby(self, key=lambda row: str(row[1]))
        return "\n".join(f"{next(rows)[0]:#06x}  {text}" for text, rows in lines)


def trusted_rules(
    arch: Architecture,
    length: int,
    rows: Iterable[tuple[int, Rule]],
    premises: Premises,
    code: bytes | None = None,
) -> Rules:
    """From rows that the package has made itself, in order and starting at offset 0."""
    return Rules.__new__(Rules)._fill(arch, length, rows, premises, code)
