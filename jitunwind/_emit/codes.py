"""The codes of a prolog or an epilog, as far as it has been described.

They never change: adding a code gives other codes, and that step is cached. So the first function
with a given frame pays for capstone and the checks, and later ones for a look-up per code.
Errors count their offset from the start of the prolog or epilog.
"""

from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitunwind._cache import SizedCache
from jitunwind._emit import check, checked, plain
from jitunwind._emit.check import named
from jitunwind._emit.checked import MOVES_SP, Checked, uses_key_a
from jitunwind._emit.describe import end_code
from jitunwind._emit.plain import Frame
from jitunwind._errors import UnwindError
from jitunwind._isa import Architecture
from jitunwind._isa.steps import ALWAYS, Code
from jitunwind._rules import Rule
from jitunwind._xdata.codes import END_C, decode_code, join, resolve, save_next_beside, scan
from jitunwind._xdata.encode import MAX_CODE_BYTES
from jitunwind._xdata.unfold import Codes, unfold

_CACHE_BYTES = 32 << 20


class UnwindCodes:
    """The codes of a prolog or an epilog (C++: `UnwindPrologCodes`, `UnwindEpilogCodes`).

    One object, with its read-only `buffer`, is shared by all functions that have these codes.
    """

    __slots__ = (
        *("scope", "buffer", "last", "ended", "count", "length"),
        *("machine_code", "frame", "_checked", "signs_with_key_a"),
    )

    def __init__(
        self,
        scope: "Scope",
        buffer: NDArray[np.uint8],
        last: Code | None,
        count: int,
        length: int,
        machine_code: bytes | None,
        frame: Frame | None,
        checked: Checked | None,
        signs_with_key_a: bool,
    ) -> None:
        self.scope = scope
        self.buffer = buffer  # in execution order
        self.last = last
        self.ended = last is not None and last.step.kind == "end"
        self.count = count
        self.length = length  # of the instructions that the codes stand for
        # What they were checked against, less an epilog's return. None if taken on trust.
        self.machine_code = machine_code
        self.frame = frame  # what is on the stack now, as long as every instruction has been plain
        self._checked = checked
        self.signs_with_key_a = signs_with_key_a

    @property
    def checked(self) -> Checked:
        """The general check's state, which plain instructions have no need of."""
        if self._checked is None:
            scope, prolog = self.scope, self.scope.prolog
            if prolog:
                done = checked.begin_epilog(prolog.checked, scope.may_be_early, bool(scope.parent))
            else:
                done = checked.begin_prolog(scope.arch, scope.parent)
            for code in self.decoded():
                written = (self.machine_code or b"")[done.length :][: code.opsize]
                done = check.check_code(done, code, written) if written else done
            self._checked = done
        return self._checked

    @property
    def branches(self) -> bool:
        """Whether a path may leave before the last instruction."""
        return not self.frame and self.checked.branches

    def stored(self) -> bytes:
        """An epilog as a block has it. One that goes on in a parent's frame ends in its codes."""
        own, phantom = self.buffer.tobytes(), self.scope.phantom
        return own[:-1] + END_C + join(phantom) + own[-1:] if phantom and self.ended else own

    def decoded(self) -> tuple[Code, ...]:
        """In a prolog, each `save_next` is resolved."""
        arch = self.scope.arch
        codes = tuple(scan(arch, self.buffer.tobytes()))
        return codes if self.scope.prolog else resolve(arch, codes[::-1])[::-1]

    def __deepcopy__(self, memo: object) -> "UnwindCodes":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raw = self.buffer.tobytes()
        return _unpickled, (self.scope, raw, self.machine_code, self.signs_with_key_a)


class Scope:
    """Where codes stand: in a prolog, or in an epilog that follows `prolog`.

    `parent` is the rule of the frame that a prolog starts in, or that an epilog leaves standing.
    """

    def __init__(
        self,
        arch: Architecture,
        prolog: UnwindCodes | None = None,
        may_be_early: bool = False,
        condition: int = ALWAYS,
        governed: int = 0,
        parent: Rule | None = None,
    ) -> None:
        self.arch, self.prolog, self.condition = arch, prolog, condition
        self.may_be_early = may_be_early  # a branch may lead here with only a part of the frame
        self.governed = governed  # how many instructions the epilog's IT block has for it
        self.parent = parent
        self.phantom: Codes = unfold(arch, parent) if parent else ()


def _call(call: tuple[Any, ...]) -> Any:
    return call[0](*call[1:])


def _bytes_kept(call: tuple[Any, ...], result: object) -> int:
    if isinstance(result, UnwindCodes):
        return 600 + result.length * (2 if result.frame else 64)
    return 200 + 64 * len(call)


# `cached[function, a, b]` is `function(a, b)`, for less than it costs to call a wrapper.
cached = SizedCache(_call, _bytes_kept, _CACHE_BYTES)
_NO_CODES = np.frombuffer(b"", np.uint8)


def begin_prolog(arch: Architecture, parent: Rule | None) -> UnwindCodes:
    return _begin(Scope(arch, parent=parent))


def begin_epilog(
    prolog: UnwindCodes,
    may_be_early: bool,
    to_parent: bool,
    condition: int = ALWAYS,
    governed: int = 0,
) -> UnwindCodes:
    arch, parent = prolog.scope.arch, prolog.scope.parent if to_parent else None
    if to_parent and not (parent and not arch.phantom_bit.bits):
        cause = "to_parent needs ARM64 code with a parent's frame; a branch alone needs no epilog"
        raise UnwindError(cause)
    return _begin(Scope(arch, prolog, may_be_early, condition, governed, parent))


def _begin(scope: Scope) -> UnwindCodes:
    frame = scope.prolog.frame if scope.prolog else None if scope.parent else plain.EMPTY
    key_a = bool(scope.parent and scope.parent.key == "A")
    return UnwindCodes(scope, _NO_CODES, None, 0, 0, b"", frame, None, key_a)


def extend(codes: UnwindCodes, raw: bytes, written: bytes | None) -> UnwindCodes:
    """Add a code for what was written since the last one. None takes the code on trust."""
    scope, frame, checked = codes.scope, None, None
    try:
        code = _admit(codes, decode_code(scope.arch, raw))
        if codes.frame and written is not None:
            frame = _plain_frame(codes, codes.frame, code, written)
        if not frame and written is not None:
            checked = check.check_code(codes.checked, code, written)
        awaits_anchor = scope.prolog and codes.last and codes.last.name == "save_next"
        if not frame and awaits_anchor and code.step.kind != "next":
            _check_save_next(codes, code, checked)
    except UnwindError as error:
        offset = codes.length if error.offset is None else error.offset
        raise UnwindError(error.cause, offset=offset) from None
    if code.step.kind == "end":
        # Epilogs that differ only in their last branch become the same codes.
        ended: UnwindCodes = cached[_end, codes, raw, written is not None]
        return ended
    return _appended(codes, code, written, frame, checked)


def _appended(
    codes: UnwindCodes,
    code: Code,
    written: bytes | None,
    frame: Frame | None,
    checked: Checked | None,
) -> UnwindCodes:
    before, signing = codes.machine_code, checked if code.step.kind == "sign" else None
    return UnwindCodes(
        codes.scope,
        np.frombuffer(codes.buffer.tobytes() + code.raw, np.uint8),
        code,
        codes.count + 1,
        codes.length + code.opsize,
        None if before is None or written is None else before + written,
        frame,
        checked,
        codes.signs_with_key_a or bool(signing and signing.signs_with_key_a),
    )


def sign_on_trust(codes: UnwindCodes, raw: bytes, written: bytes) -> UnwindCodes:
    """Add `pac_sign_lr` without a check. Its instruction tells only the key."""
    signed = extend(codes, raw, None)
    signed.signs_with_key_a |= uses_key_a(codes.scope.arch.lift(written))
    return signed


def _end(codes: UnwindCodes, raw: bytes, is_checked: bool) -> UnwindCodes:
    code, governed = decode_code(codes.scope.arch, raw), codes.scope.governed
    if governed and governed != sum(each.opsize > 0 for each in (*codes.decoded(), code)):
        raise UnwindError("a conditional epilog must end where its IT block does", offset=0)
    if not is_checked:
        return _appended(codes, code, None, None, None)
    frame = codes.frame if codes.frame is plain.EMPTY else None
    return _appended(codes, code, b"", frame, None if frame else codes.checked)


def _plain_frame(codes: UnwindCodes, frame: Frame, code: Code, written: bytes) -> Frame | None:
    arch, in_epilog = codes.scope.arch, codes.scope.prolog is not None
    did = cached[plain.step_of, arch, written, in_epilog] if len(written) == code.opsize else None
    if in_epilog:
        return plain.undone(arch, frame, code.step, did, codes.last)
    return plain.built(arch, frame, did) if did == code.step else None


def extend_by_inference(codes: UnwindCodes, written: bytes) -> UnwindCodes:
    """Add the code that describes one instruction."""
    try:
        code = check.infer_code(codes.checked, written)
    except UnwindError as error:
        raise UnwindError(error.cause, offset=codes.length) from None
    extended: UnwindCodes = cached[extend, codes, code.raw, written]
    return extended


def check_first_of_body(prolog: UnwindCodes, following: bytes) -> None:
    """Catch a prolog whose last allocation was given no code."""
    arch = prolog.scope.arch
    if arch.touches(following) & arch.bits["sp"]:
        instruction = arch.lift(following)
        moves_sp = "sp" in instruction.writes and instruction.flow == "next"
        if moves_sp and not prolog.checked.context.sp_is_free:
            raise UnwindError(f"`{instruction.text}` {MOVES_SP}", offset=prolog.length)


def end_checked(epilog: UnwindCodes, following: bytes) -> UnwindCodes:
    """End an epilog with the instruction that follows its last code."""
    arch = epilog.scope.arch
    has_returned = not epilog.frame and epilog.checked.has_returned
    written = b"" if has_returned else following[: arch.lift(following).size]
    return extend(epilog, end_code(arch, len(written)).raw, written)


def end_on_trust(epilog: UnwindCodes, last: bytes, following: bytes) -> UnwindCodes:
    """The same without a check. The instructions tell only which end code it takes."""
    arch = epilog.scope.arch
    after = arch.lift(following)
    has_returned = last and arch.lift(last).leaves
    return extend(
        epilog, end_code(arch, after.size * (after.leaves and not has_returned)).raw, None
    )


def replay(
    codes: UnwindCodes, prolog: UnwindCodes | None, code: bytes, start: int, *, mend: bool = False
) -> UnwindCodes:
    """Check codes anew, against the code at the offset `start`, and an epilog against `prolog`.

    With `mend`, a code that fails is inferred instead.
    """
    scope = codes.scope
    done: UnwindCodes = cached[begin_prolog, scope.arch, scope.parent]
    if prolog:
        is_early, to_parent = scope.may_be_early or prolog.branches, bool(scope.parent)
        done = cached[begin_epilog, prolog, is_early, to_parent, scope.condition, scope.governed]
    try:
        for each in codes.decoded():
            written = code[done.length : done.length + each.opsize]
            try:
                done = cached[extend, done, each.raw, written]
            except UnwindError:
                if not (mend and written):
                    raise
                done = cached[extend_by_inference, done, written]
    except UnwindError as error:
        raise UnwindError(error.cause, offset=start + (error.offset or 0)) from None
    return done


def _unpickled(scope: Scope, raw: bytes, machine_code: bytes | None, key_a: bool) -> UnwindCodes:
    codes = _begin(scope)
    codes.signs_with_key_a = key_a
    for code in scan(scope.arch, raw):
        if code.step.kind == "end":
            return _end(codes, code.raw, machine_code is not None)
        written = machine_code and machine_code[codes.length :][: code.opsize]
        codes = extend(codes, code.raw, written)
    return codes


def _admit(codes: UnwindCodes, code: Code) -> Code:
    """Refuse a code that cannot stand here, whatever the instruction."""
    kind, in_epilog = code.step.kind, codes.scope.prolog is not None
    before = codes.last.step.kind if codes.last else None
    if before == "end":
        cause = "follows the end of the epilog; call add_epilog to start another"
    elif codes.count >= MAX_CODE_BYTES:
        raise UnwindError(f"a prolog or an epilog holds at most {MAX_CODE_BYTES:,} codes")
    elif kind == "reserved":
        raise UnwindError(f"{code.raw.hex(' ')} is reserved, and unwinders disagree on its meaning")
    elif kind == "end_c":
        cause = "is written by split and hot_cold_split_codes, not by add_code"
    elif codes.scope.parent and codes.scope.arch.phantom_bit.bits:
        cause = "cannot follow a parent's frame, since Thumb has no prolog there: use infer"
    elif kind == "end" and not in_epilog:
        cause = "is implied in a prolog; call add_epilog before an epilog"
    # Unwinders skip one code for each instruction, so they must never skip a custom code.
    elif before == "custom" and in_epilog and kind not in ("custom", "end"):
        cause = "follows a custom code, which must come last in an epilog"
    elif kind == "custom" and not in_epilog and (codes.length or codes.scope.parent):
        cause = "must come before the first instruction of a prolog"
    elif kind == "next" and not in_epilog:
        return save_next_beside(codes.scope.arch, codes.last)
    else:
        return code
    raise UnwindError(f"{named(code)} {cause}")


def _check_save_next(epilog: UnwindCodes, anchor: Code, checked: Checked | None) -> None:
    """In an epilog, save_next comes before the code that gives it its meaning."""
    waiting = takewhile(lambda code: code.name == "save_next", reversed(epilog.decoded()))
    resolved = resolve(epilog.scope.arch, [*waiting, anchor])
    if checked:
        for line, code in zip(checked.lines[-2::-1], resolved[-2::-1], strict=False):
            if line.did != code.step:
                cause = check.mismatch(checked.context, line.instruction, code, line.did)
                raise UnwindError(cause, offset=line.offset)
