"""A place in the source, as every front end describes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Location:
    """A place in the source. It is frozen, and can be hashed if its scope can.

    Attributes:
        file: The file's name, or `None`.
        line: Counts from 1, and 0 is unknown.
        column: Counts from 1, and 0 is unknown.
        scope: Any object for the function or block around the place, such as its name.
        inlined_at: If that function was inlined, the location of the call that it replaced.
    """

    file: str | None
    line: int
    column: int = 0
    scope: Any = None
    inlined_at: Location | None = None
