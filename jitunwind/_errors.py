"""The one exception that bad input raises, and the checks of what a user gave."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn


class UnwindError(Exception):
    """The exception that all bad input raises. Its message is `place: cause`.

    Args:
        cause: What is wrong.
        place: Where it is wrong, in words. The default names `offset`, if there is one.
        offset: The instruction at fault.

    Attributes:
        cause: The message without its place.
        offset: The byte offset of the instruction at fault within its function, or None.
    """

    def __init__(self, cause: str, *, place: str | None = None, offset: int | None = None) -> None:
        if place is None and offset is not None:
            place = f"offset {offset:#x}"
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause = cause
        self.offset = offset


def integer(value: Any, name: str) -> int:
    """A Python int, also for one of numpy's, whose arithmetic would wrap."""
    try:
        return operator.index(value)
    except TypeError:
        raise UnwindError(f"{name} must be an integer, not {value!r}") from None


def each(values: Iterable[Any], requirement: str) -> Iterator[Any]:
    """Starts to go through what a user gave as a list."""
    try:
        return iter(values)
    except TypeError:
        raise UnwindError(f"{requirement}, not {type(values).__name__}") from None


def assert_never(variant: NoReturn) -> NoReturn:
    """Ends a `match`, so that mypy reports a variant that it leaves out."""
    raise TypeError(f"unhandled variant {variant!r}")
