"""Builds prologs and epilogs from what a function needs, without an assembler."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from jitunwind._emit.emitter import CodeBuffer
from jitunwind._emit.info import UnwindInfo
from jitunwind._errors import UnwindError, integer
from jitunwind._frames import arm64, thumb
from jitunwind._frames.draft import Lines, Needs
from jitunwind._frames.shape import FrameShape
from jitunwind._isa import ARM64, THUMB, Architecture, architecture
from jitunwind._isa.steps import Step, slots
from jitunwind._xdata.codes import code_for, join

_BUILDERS = {ARM64: arm64, THUMB: thumb}

# Each instruction with its unwind code.
_Coded = tuple[tuple[bytes, bytes], ...]


@dataclass(frozen=True, eq=False, slots=True)
class FrameLayout:
    """An immutable frame from `build_frame`, with the machine code that builds and releases it.

    Offsets count up from sp as the prolog leaves it, which is a multiple of 16 on ARM64 and of 8 on
    Thumb-2::

                       ARM64               Thumb-2             Thumb-2 with alloca
        caller's sp -> +--------------+    +--------------+    +--------------+
                       | d8 ... d15   |    | r11, lr      |    | r4 ... r10   |
                       | x19 ... x28  |    | r4 ... r10   |    | d8 ... d15   |
                       | locals       |    | d8 ... d15   |    | locals       |
                       | x29, lr      |    | locals       |    | r11, lr      |
                 sp -> +--------------+    +--------------+    +--------------+

    Without a frame pointer, ARM64 saves lr after the other integer registers. Outgoing stack
    arguments go at sp. Where the locals start there, count the arguments in `locals_size`. Where
    the frame pointer and lr are there, ask for `alloca` and lower sp in the body.

    Attributes:
        shape: The `FrameShape`, which has the unwind codes.
        size: The offset of the caller's sp, where stack arguments start.
        locals_offset: Where the locals start. They are aligned like sp.
        saved: Each saved register with its offset, from the lowest.
        frame_pointer: The register and the offset that it points at, or None.
        reset_sp: With `alloca`, the `mov sp` that goes directly before each epilog, or else no
            bytes. It belongs to the body, which lets such an ARM64 frame pack.
    """

    shape: FrameShape = field(repr=False)
    size: int
    locals_offset: int
    saved: tuple[tuple[str, int], ...]
    frame_pointer: tuple[str, int] | None
    reset_sp: bytes
    _lines: tuple[_Coded, _Coded, _Coded] = field(repr=False)  # prolog, epilog and teardown

    @property
    def prolog(self) -> bytes:
        """The machine code of the prolog."""
        return self.shape.prolog

    @property
    def epilog(self) -> bytes:
        """The machine code of the epilog, with its return."""
        return self.shape.epilogs[0]

    @property
    def teardown(self) -> bytes:
        """The machine code of a tail call's epilog, without its branch."""
        return _machine_code(self._lines[2])

    def write_prolog(self, code: CodeBuffer, info: UnwindInfo) -> None:
        """Writes the prolog to `code`, and adds its codes to `info`.

        Raises:
            UnwindError: `info` is not an open `UnwindInfo` of that emitter and this architecture,
                or its function already has code.
        """
        self._check(code, info)
        if code.offset(code.location()) != info.start:
            raise UnwindError("a frame's prolog must be the first thing in its function")
        _write(self._lines[0], code, info)

    def write_epilog(
        self, code: CodeBuffer, info: UnwindInfo, *, tail_call: bytes | None = None
    ) -> None:
        """Writes `reset_sp` and an epilog to `code`, and adds the epilog to `info`.

        Args:
            tail_call: The bytes of one unconditional branch, which replaces the return.

        Raises:
            UnwindError: `info` is not an open `UnwindInfo` of that emitter that started with this
                frame's prolog, or `tail_call` is no such branch.
        """
        self._check(code, info)
        function = info._whole
        if tail_call is not None:
            _check_branch(function._arch, tail_call)
        codes = function._require_open()
        prolog = codes.scope.prolog or codes
        if not prolog.buffer.tobytes().startswith(join(self.shape.prolog_codes)):
            raise UnwindError("this function did not start with this frame's prolog")
        function._finished(code.offset(code.location()))  # so that nothing is written in vain
        code.write(self.reset_sp)
        info.add_epilog()
        _write(self._lines[1 if tail_call is None else 2], code, info)
        code.write(tail_call or b"")

    def _check(self, code: CodeBuffer, info: UnwindInfo) -> None:
        if not isinstance(info, UnwindInfo) or info._whole._emitter is not code:
            raise UnwindError("a frame is written to a CodeBuffer and an UnwindInfo of that buffer")
        if not hasattr(code, "write"):
            raise UnwindError(f"a frame is bytes, and {type(code).__name__} has no write method")
        if (arch := info._whole._arch.name) != self.shape.arch:
            raise UnwindError(f"the frame is for {self.shape.arch}, but the UnwindInfo for {arch}")
        info._whole._require_open()


def build_frame(
    arch: str,
    *,
    save: Iterable[str] = (),
    locals_size: int = 0,
    frame_pointer: bool = False,
    alloca: bool = False,
    leaf: bool = False,
    pac: bool = False,
) -> FrameLayout:
    """Lays out a frame and makes its prolog and epilog, without an assembler.

    It never saves an extra register, since restoring that would undo a change that your code meant
    to keep. It pads in one case: an ARM64 frame whose locals, x29 and lr take exactly 512 bytes
    gets 16 more, so that it packs.

    If 4,096 bytes or more are allocated below the saved registers, a loop in the prolog first
    touches each page from the top down, so no guard page is skipped. The loop overwrites the flags,
    and x16 or r12. What the body allocates, the body must probe.

    A function gets a packed word if it is under 8 KiB (4 KiB on Thumb-2), has no handler, ends in
    its only epilog, and has such a frame. A run of registers may be empty, and padding counts.

    - On ARM64: a run from x19, but not x19 and lr alone; a run from d8, but not d8 alone; at most
      4,080 bytes below these; and `pac` or x29 only with a frame pointer.
    - On Thumb-2: either a run from r4, or a run from d8 that stops before d15; at most 4,044 bytes
      below it; no `alloca`; and no tail call if lr is saved.

    Args:
        arch: "arm64" or "arm".
        save: Register names in any order, from x19-x30 or r4-r11 and lr, and d8-d15.
        locals_size: Bytes, up to 16,000,000 on ARM64 and 1,000,000 on Thumb-2.
        frame_pointer: Whether to save x29 or r11 beside lr, and point it at that pair.
        alloca: Whether the body may lower sp. It implies a frame pointer, from which the locals
            start at `locals_offset`.
        leaf: Whether the function makes no calls, so that lr need not be saved.
        pac: Whether to sign the return address with `pacibsp`. ARM64 only.

    Returns:
        The frame. The latest 1,024 are cached.

    Raises:
        UnwindError: A register or `locals_size` is out of range, or Thumb-2 is asked for `pac`.
    """
    target = architecture(arch)
    builder = _BUILDERS[target]
    if isinstance(save, str) or not isinstance(save, Iterable):
        raise UnwindError(f"save takes a list of register names, not {save!r}")
    saved = set(map(target.register, save))
    if others := saved - target.preserved:
        raise UnwindError(f"a frame on {arch} saves {builder.SAVABLE}, not {min(others)!r}")
    size = integer(locals_size, "locals_size")
    if not 0 <= size <= builder.MAX_LOCALS:
        raise UnwindError(f"locals_size must be from 0 to {builder.MAX_LOCALS:,}, not {size:,}")
    if pac and not code_for(target, Step("sign"), 4):
        raise UnwindError(f"{arch} has no pointer authentication")
    chained = bool(frame_pointer or alloca)
    if chained:
        saved.add(target.chain)
    if chained or not leaf:
        saved.add(target.link)
    return _build(target, Needs(frozenset(saved), size, chained, bool(alloca), bool(pac)))


@lru_cache(maxsize=1024)
def _build(arch: Architecture, needs: Needs) -> FrameLayout:
    builder = _BUILDERS[arch]
    draft = builder.draft(needs)
    prolog, epilog, teardown = (
        _coded(arch, lines) for lines in (draft.prolog, draft.epilog, draft.teardown)
    )
    codes = [b"".join(code for _, code in lines) for lines in (prolog, epilog)]
    shape = FrameShape(arch.name, _machine_code(prolog), [_machine_code(epilog)], codes=codes)
    size, saved = 0, dict[str, int]()
    for _, step in reversed(draft.prolog):
        saved |= {
            name: size + offset for name, offset in slots(step).items() if step.kind == "save"
        }
        size += step.size
    return FrameLayout(
        shape,
        size,
        draft.locals_offset,
        tuple(sorted(saved.items(), key=lambda slot: slot[1])),
        (arch.chain, draft.pointer_offset) if needs.frame_pointer else None,
        draft.reset_sp if needs.alloca else b"",
        (prolog, epilog, teardown),
    )


def _coded(arch: Architecture, lines: Lines) -> _Coded:
    codes = [(raw, code_for(arch, step, len(raw))) for raw, step in lines]
    return tuple((raw, code.raw if code else b"") for raw, code in codes)


def _machine_code(lines: _Coded) -> bytes:
    return b"".join(instruction for instruction, _ in lines)


def _write(lines: _Coded, code: CodeBuffer, info: UnwindInfo) -> None:
    for instruction, unwind_code in lines:
        code.write(instruction)
        info.add_code(unwind_code)


def _check_branch(arch: Architecture, branch: bytes) -> None:
    if not isinstance(branch, bytes):
        raise UnwindError(f"tail_call must be bytes, not {type(branch).__name__}")
    instruction = arch.instruction_at(branch)
    leaves = instruction.leaves and "sp" not in instruction.writes
    if not leaves or instruction.size != len(branch):
        raise UnwindError(f"tail_call must be one unconditional branch, not {branch.hex(' ')!r}")
