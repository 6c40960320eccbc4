"""A generated function, and the truth about it."""

from dataclasses import dataclass

PATH_BITS = 24
TRAITS = {
    "arm": {
        "a call last",
        "a call that never returns",
        "a frame on one path",
        "alloca",
        "another frame pointer",
        "landing pad",
    }
}
TRAITS["arm64"] = TRAITS["arm"] | {
    *("BTI", "key A", "key B", "retaa", "retab"),
    *("sp moves after a late save", "kept in a register", "probe loop", "realigned"),
    *("jump table", "subroutine", "tail call", "a jump that stays"),
    *("frees its arguments", "its callee frees arguments", "preserved"),
    *("entries", "outermost", "parent"),
}


@dataclass(frozen=True, repr=False, eq=False)
class Program:
    """A function, and after it the side exits that start inside its frames. Places are offsets."""

    arch: str
    seed: int
    source: str
    code: bytes
    traits: dict[str, set[int]]  # each, to the instructions that show it
    parts: tuple[range, ...]
    side_exits: dict[int, int]  # the start of a later part, to the branch that leads there
    entries: tuple[int, ...]
    preserved: tuple[str, ...] | None
    outermost: bool
    frees: int  # bytes of its own stack arguments
    helper_calls: dict[int, int]  # a call, to the bytes of arguments that its callee frees
    landing_pads: dict[int, int]  # by their calls
    never_return: frozenset[int]  # calls
    jumps: dict[int, str | tuple[int, ...]]  # the truth about each computed jump and unusual call
    untold: frozenset[int]  # jumps of which the JIT says only that they stay

    def __repr__(self):
        return f"program({self.arch!r}, {self.seed})"
