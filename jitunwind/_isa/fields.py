"""Bit fields, and those of `.pdata` and `.xdata` that all architectures lay out alike."""


class Field:
    """Some adjacent bits of a word. A field that an architecture lacks has none."""

    def __init__(self, shift: int, bits: int) -> None:
        self.shift, self.bits, self.limit = shift, bits, (1 << bits) - 1

    def get(self, word: int) -> int:
        return word >> self.shift & self.limit

    def put(self, value: int) -> int:
        return (value & self.limit) << self.shift


LENGTH = Field(0, 18)
VERSION = Field(18, 2)
HAS_HANDLER = Field(20, 1)
EPILOG_IN_HEADER = Field(21, 1)
EXTENDED_EPILOGS = Field(0, 16)
EXTENDED_WORDS = Field(16, 8)
SCOPE_OFFSET = Field(0, 18)
PACKED_FLAG = Field(0, 2)
PACKED_LENGTH = Field(2, 11)


def signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half
