"""The one exception that bad input raises."""


class UnwindError(Exception):
    """Bad input. The message is `place: cause`.

    `offset` is the byte offset of the instruction at fault within its function, if there is one.
    """

    def __init__(self, cause: str, *, place: str | None = None, offset: int | None = None) -> None:
        if place is None and offset is not None:
            place = f"offset {offset:#x}"
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause = cause
        self.offset = offset
