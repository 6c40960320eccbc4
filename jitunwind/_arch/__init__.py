"""Opcode rows, header fields and limits of each architecture."""

from jitunwind._arch.arm import ARM
from jitunwind._arch.arm64 import ARM64
from jitunwind._arch.base import Architecture
from jitunwind._errors import UnwindError

__all__ = ["ARM", "ARM64", "Architecture", "architecture"]

_BY_NAME = {arch.name: arch for arch in (ARM64, ARM)}


def architecture(name: str) -> Architecture:
    try:
        return _BY_NAME[name]
    except (KeyError, TypeError):
        raise UnwindError(f"unknown architecture {name!r}: use 'arm64' or 'arm'") from None
