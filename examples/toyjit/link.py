"""Lays routines out in one image, and takes their unwind info from `close` to `allocate`.

| hot parts | cold parts | runtime stub | call-site tables |
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import jitunwind as ju
from jitunwind.asm import Assembler

from .builder import RUNTIME
from .frame import Routine, emit_body, emit_prolog
from .tables import Owner, describe

# Every fragment repeats the handler's data, so that only says where the routine's table is.
HANDLER_DATA = struct.Struct("<II")  # the RVA of the table, and its number of call sites
CALL_SITE = struct.Struct("<II")  # the RVAs of a return address and of its landing pad


class Part(NamedTuple):
    """The hot or the cold part of a routine. Its blocks count from its own start."""

    owner: Owner
    start: int
    offset: int  # within the routine, as if its cold part came right after its hot part
    blocks: list[ju.Block]


class Image(NamedTuple):
    code: bytes  # starts with the top level
    parts: list[Part]
    reserved: int  # the bytes of .xdata, as promised before branches shrank

    @property
    def blocks(self) -> list[ju.Block]:
        return [block.shifted(part.start) for part in self.parts for block in part.blocks]

    def listing(self) -> Iterator[str]:
        yield f"{len(self.code)} bytes of code, {self.reserved} bytes of .xdata"
        for part in self.parts:
            yield f"\n{part.owner.name}{' (cold)' if part.offset else ''}:"
            yield ju.dump(
                self.code, [block.shifted(part.start) for block in part.blocks], body=True
            )

    def function_table(self, base: int) -> ju.FunctionTable:
        table = ju.FunctionTable("arm64", base=base, size=len(self.code))
        for part in self.parts:
            table.add(base + part.start, part.blocks, owner=part.owner, offset=part.offset)
        return table


def link(routines: list[Routine], max_fragment: int | None = None) -> Image:
    asm = Assembler("arm64")
    asm.emit("image:")
    hot, hot_ends, cold = {}, {}, {}
    for routine in routines:
        hot[routine] = emit_prolog(asm, routine)
        emit_body(asm, hot[routine], routine, routine.hot)
        hot_ends[routine] = asm.location()
    for routine, info in hot.items():
        cut = asm.location()
        emit_body(asm, info, routine, routine.cold)
        info.close()
        cold[routine] = info.hot_cold_split_codes(cut, hot_end=hot_ends[routine])

    # The stub leaves sp and lr alone, so it needs no unwind info: a walk takes it for a leaf.
    asm.emit(f"{RUNTIME}: svc #0; ret")
    for routine in routines:
        asm.emit(f"{routine.label}_sites:")
        for call in routine.protected_calls:
            asm.emit(f".word {call.return_address} - image, {call.landing_pad} - image")

    # Offsets are still estimates, but the size of the unwind info is settled here. This is when
    # a JIT asks for the memory that code and tables will share.
    reserved = 0
    for routine in routines:
        _set_handler(asm, hot[routine], routine)
        for info in (hot[routine], cold[routine]):
            info.split(max_size=max_fragment)
            reserved += sum(info.reserve())

    code = asm.finish()  # branches shrink

    parts = []
    for routine in routines:
        _set_handler(asm, hot[routine], routine)  # again, now that the offsets are exact
        parts += _parts(asm, routine, hot[routine], cold[routine])
    return Image(code, parts, reserved)


def _parts(asm: Assembler, routine: Routine, hot: ju.UnwindInfo, cold: ju.UnwindInfo) -> list[Part]:
    hot_blocks, cold_blocks = hot.allocate(), cold.allocate()
    hot_size, cold_size = hot_blocks[-1].end, cold_blocks[-1].end

    def offset(label: str) -> int:
        rva = _rva(asm, label)
        return rva - hot.start if rva < cold.start else rva - cold.start + hot_size

    calls = {offset(call.return_address): call for call in routine.calls}
    owner = describe(routine, hot_size + cold_size, calls)
    return [Part(owner, hot.start, 0, hot_blocks), Part(owner, cold.start, hot_size, cold_blocks)]


def _set_handler(asm: Assembler, info: ju.UnwindInfo, routine: Routine) -> None:
    if count := len(routine.protected_calls):
        data = HANDLER_DATA.pack(_rva(asm, f"{routine.label}_sites"), count)
        info.set_handler(_rva(asm, RUNTIME), data)


def _rva(asm: Assembler, label: str) -> int:
    return asm.offset(asm.label(label))
