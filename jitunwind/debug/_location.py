"""A place in the source, as every front end describes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Location:
    """Lines and columns count from 1, and 0 is unknown.

    `scope` is whatever the front end calls the function or block around this place. If that
    function was inlined, `inlined_at` is the place of the call that it replaced.
    """

    file: str | None
    line: int
    column: int = 0
    scope: Any = None
    inlined_at: Location | None = None
