"""Writes and reads DWARF's `.eh_frame`, which Linux, macOS and debuggers use."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from jitunwind._analysis.program import code_bytes
from jitunwind._cfi.program import PROGRAMS, FdeProgram, program_of
from jitunwind._cfi.reader import read_fdes
from jitunwind._cfi.section import TERMINATOR, lay_out
from jitunwind._errors import UnwindError, each, integer
from jitunwind._isa import Architecture, architecture
from jitunwind._rules import Rules
from jitunwind._table.table import Entry
from jitunwind._xdata.block import Block

__all__ = ["EhFrame", "Fde", "eh_frame", "read_eh_frame"]


class EhFrame:
    """What `eh_frame` returns.

    `bytes(frame)` is the whole section with its zero terminator, as libgcc's `__register_frame`
    takes it. Its addresses are absolute and of the target's word size, so it may lie at any
    distance from the code. Align it to a word.
    """

    _data = TERMINATOR
    _fde_offsets: tuple[int, ...] = ()

    @property
    def fde_offsets(self) -> tuple[int, ...]:
        """Where each FDE starts in the section, in the address order of their code.

        LLVM's libunwind registers one FDE at a time.
        """
        return self._fde_offsets

    def __bytes__(self) -> bytes:
        return self._data

    def __repr__(self) -> str:
        return f"<EhFrame of {len(self._data)} bytes, {len(self._fde_offsets)} FDEs>"


@dataclass(frozen=True, slots=True)
class Fde:
    """One function of an `.eh_frame`, as `read_eh_frame` returns it.

    Attributes:
        address: Where its code starts, without a Thumb bit.
        rules: What its call frame instructions say, which `verify` can check.
        personality: The address of its personality routine, or `None`.
        personality_is_indirect: `personality` is where the routine's address is stored.
        lsda: The address of its data for that routine, or `None`.
    """

    address: int
    rules: Rules
    personality: int | None = None
    personality_is_indirect: bool = False
    lsda: int | None = None


def read_eh_frame(arch: str, section: bytes, *, address: int = 0) -> list[Fde]:
    """Returns the functions of another producer's `.eh_frame`, in address order.

    An object file's pointers are not filled in yet, so its functions have the address 0 and come in
    the section's order. An FDE that covers no code is left out.

    Args:
        arch: `"arm64"`, or `"arm"` for Thumb-2.
        section: Its bytes. It ends with them, or at a zero word.
        address: Where a loaded section lies, since its pointers may count from there.

    Raises:
        UnwindError: It names an entry that is malformed, or that no rule can say, such as a signal
            frame, memory tags, or SVE and other computed values. A section's different rules may
            have 2**20 locations in all, and a function may remember 1,024 states at a time.
    """
    isa, data = architecture(arch), code_bytes(section, "the section")
    found = []
    for fde in read_fdes(isa, data, integer(address, "address")):
        if fde.start is None or fde.rules is None or fde.is_tagged:
            cause = str(fde.problem or "its frame has memory tags, which no rule can say")
            raise UnwindError(cause, place=f"entry at {fde.offset:#x} of the section")
        found.append(Fde(fde.start, fde.rules, fde.personality, fde.is_indirect, fde.lsda))
    return sorted(found, key=attrgetter("address"))


# What makes one FDE: its start and end, its function's address, and rules or adjoining blocks.
_Run = tuple[int, int, int, Rules | list[Block]]


def eh_frame(
    blocks: Rules | Iterable[Block] | Iterable[Entry],
    *,
    address: int | None = None,
    personality: int | None = None,
    lsda: int | Mapping[int, int] | None = None,
) -> EhFrame:
    """Writes rules or blocks as an `.eh_frame` section that is right at every instruction.

    Each function gets one FDE (frame description entry), which covers all its adjoining fragments.
    A cold part at its own address has its own FDE and its own LSDA. A block's Windows handler is
    not carried over, since a personality routine is called differently.

    A register that is outside the rules' `preserved`, and that no rule lists, is not described. So
    a native caller needs a frame in between that saves it. LLVM's libunwind cannot follow a value
    that is moved between the integer and the floating-point registers.

    Thumb-2's section serves only debuggers, since exceptions on 32-bit Linux use `.ARM.exidx`.
    DWARF cannot depend on the flags, so a conditional epilog is described as it is when it runs.
    That is wrong only for a thread that is interrupted past the first instruction of an epilog
    whose condition fails. `walk` is right there too.

    A frame is refused in these cases:

    - It has a reserved code, or a custom one such as `machine_frame`, which stands for a
      structure of Windows' own.
    - The caller or a callee-saved register is found by the SVE vector length, which not
      every unwinder knows. SVE locals below x29 are fine if `mov sp, x29` leaves them.
    - It signs with both keys, while an FDE can name only one.
    - Its blocks sign the return address after sp has moved, while DWARF unwinders
      authenticate it with the caller's sp.
    - A rule keeps a d register in a lower one of d8-d14, where a catch under libgcc would
      lose it.

    Args:
        blocks: The rules or the blocks of one function or cold part. Or a `FunctionTable`, or any
            of its entries in any order. An empty table gives only the terminator.
        address: Where the offsets of rules or blocks count from, without a Thumb bit. Leave it out
            for entries, which have their own.
        personality: The address of the personality routine, which all the functions share.
        lsda: The address of the function's data for that routine, whose call sites count from the
            function's start. For several functions, a mapping from where each starts to its data.
            One that it leaves out has a null LSDA.

    Raises:
        UnwindError: A frame is refused as listed above, blocks are malformed, misaligned or
            overlap, or `lsda` lacks a personality or names no function's start.
    """
    runs = _runs(blocks, address)
    lsdas = {} if lsda is None else _lsdas(lsda, [run[0] for run in runs])
    if lsdas and personality is None:
        raise UnwindError("an lsda needs a personality to read it")
    # With no code to tell the architecture, the wider one judges the personality.
    arch = architecture(_arch_of(runs[0][3]) if runs else "arm64")
    if personality is not None:
        personality = _pointer(arch, personality, "personality")
    fdes = []
    for start, end, function, run in runs:
        try:
            if start % arch.unit:
                hint = ", without the Thumb bit" if arch.thumb_bit else ""
                raise UnwindError(f"its code must start at a multiple of {arch.unit}{hint}")
            if function < 0 or end >> 8 * arch.word:
                raise UnwindError(f"its code does not fit the addresses of {arch.name}")
            program = _program(arch, run)
            data = _pointer(arch, lsdas[start], "lsda") if start in lsdas else 0
        except UnwindError as error:
            raise UnwindError(str(error), place=f"function at {function:#x}") from None
        fdes.append((start, end, program, data))
    frame = EhFrame()
    frame._data, frame._fde_offsets = lay_out(arch, fdes, personality, bool(lsdas))
    return frame


def _arch_of(run: Rules | list[Block]) -> str:
    return run.arch if isinstance(run, Rules) else run[0].arch


def _program(arch: Architecture, run: Rules | list[Block]) -> FdeProgram:
    if not isinstance(run, Rules):
        return PROGRAMS[arch, tuple(run)]
    if run.arch != arch.name:
        raise UnwindError(f"its rules are for {run.arch}, but the first function for {arch.name}")
    return program_of(run)


def _runs(given: Iterable[object], address: int | None) -> list[_Run]:
    """In address order."""
    if address is not None:
        address = integer(address, "address")
    if isinstance(given, Rules):
        if address is None:
            raise UnwindError("rules need the address of their function: pass `address`")
        return [_run(address, given)]
    runs = []
    for item in each(given, "eh_frame needs rules, blocks, a table or entries"):
        if isinstance(item, Block):
            if address is None:
                raise UnwindError("blocks need the address of their function: pass `address`")
            runs.append(_run(address, item))
        elif isinstance(item, Entry) and (info := item.rules or item.block):
            if address is not None:
                raise UnwindError("entries have their own addresses, so leave out `address`")
            runs.append(_run(item.address, info))
        else:
            raise UnwindError(f"eh_frame needs blocks or entries, not {type(item).__name__}")
    if address is not None and not runs:
        raise UnwindError("it has no blocks", place=f"function at {address:#x}")
    return _joined(runs) if len(runs) > 1 else runs


def _run(address: int, info: Rules | Block) -> _Run:
    if isinstance(info, Rules):
        return address, address + info.length, address, info
    return address + info.start, address + info.end, address, [info]


def _joined(runs: list[_Run]) -> list[_Run]:
    runs.sort(key=itemgetter(0))
    joined = runs[:1]
    for run in runs[1:]:
        (first, end, function, blocks), (start, new_end, address, more) = joined[-1], run
        if start < end:
            raise UnwindError(
                f"the block at {start:#x} overlaps the one that ends at {end:#x}; "
                f"a cold part needs its own address, or its blocks shifted"
            )
        adjoins = address == function and start == end
        if adjoins and isinstance(blocks, list) and isinstance(more, list):
            blocks += more
            joined[-1] = first, new_end, function, blocks
        else:
            joined.append(run)
    return joined


def _lsdas(lsda: int | Mapping[int, int], starts: list[int]) -> Mapping[int, int]:
    """By the start of the FDE, since that is what an LSDA's call sites count from."""
    if not isinstance(lsda, Mapping):
        if len(starts) != 1:
            raise UnwindError(
                f"one lsda cannot serve {len(starts)} FDEs; map the start of each to its own"
            )
        return {starts[0]: lsda}
    known = set(starts)
    for key in lsda:
        if (start := integer(key, "a key of lsda")) not in known:
            nearest = min(starts, key=lambda other: abs(other - start), default=None)
            hint = "" if nearest is None else f"; the nearest FDE starts at {nearest:#x}"
            raise UnwindError(
                f"there is an lsda for {start:#x}, but no function starts there{hint}"
            )
    return lsda


def _pointer(arch: Architecture, value: int, name: str) -> int:
    value = integer(value, name)
    if not 0 < value < 1 << 8 * arch.word:
        raise UnwindError(f"{name} must be a nonzero {8 * arch.word}-bit address, not {value:#x}")
    return value
