"""A prolog and its epilogs, checked once for all the functions that have them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jitunwind._emit import codes as steps
from jitunwind._emit.check import SIGNS
from jitunwind._emit.codes import UnwindCodes, cached
from jitunwind._errors import UnwindError
from jitunwind._isa import architecture
from jitunwind._isa.steps import Code
from jitunwind._xdata.codes import scan


@dataclass(frozen=True, eq=False, init=False, slots=True)
class FrameShape:
    """A prolog and its epilogs with their codes, checked once for all functions that have them.

    `FunctionTable.add_batch` takes shapes. Keep and reuse them, since the work for each object is
    cached. A function's n-th epilog is its shape's n-th, and the last one repeats, so one is
    usually enough. On ARM64, a return and a tail call have the same codes and can use the same
    epilog. On Thumb-2 they differ, so give the shape each in its turn.

    Args:
        codes: One `bytes` with the prolog's codes and then one for each epilog, each in execution
            order. By default the codes are inferred.

    Attributes:
        arch: "arm64" or "arm".
        prolog: The machine code of the prolog.
        epilogs: The machine code of each epilog, with its return or tail branch.
        prolog_codes: The prolog's codes, in execution order.
        epilog_codes: Each epilog's codes, with its end code.

    Raises:
        UnwindError: `UnwindInfo` would refuse the prolog or an epilog, the codes do not cover
            exactly the machine code, or lr is signed with key A.
    """

    arch: str
    prolog: bytes
    epilogs: tuple[bytes, ...]
    prolog_codes: tuple[Code, ...]
    epilog_codes: tuple[tuple[Code, ...], ...]

    def __init__(
        self,
        arch: str,
        prolog: bytes,
        epilogs: Iterable[bytes],
        *,
        codes: Iterable[bytes] | None = None,
    ) -> None:
        start = cached[steps.begin_prolog, architecture(arch), None]
        prolog, epilogs = _bytes(prolog, "the prolog"), _each_bytes(epilogs, "epilogs")
        given: Sequence[bytes | None] = [None] * (1 + len(epilogs))
        if codes is not None and len(given := _each_bytes(codes, "codes")) != 1 + len(epilogs):
            raise UnwindError(
                f"codes needs {1 + len(epilogs)} items, one for the prolog and one for each "
                f"epilog, not {len(given)}"
            )
        head = _described(start, prolog, given[0], "prolog")
        start = cached[steps.begin_epilog, head, False, False]
        tails = [
            _described(start, epilog, given[number + 1], f"epilog {number}")
            for number, epilog in enumerate(epilogs)
        ]
        object.__setattr__(self, "arch", architecture(arch).name)
        object.__setattr__(self, "prolog", prolog)
        object.__setattr__(self, "epilogs", epilogs)
        object.__setattr__(self, "prolog_codes", head.decoded())
        object.__setattr__(self, "epilog_codes", tuple(tail.decoded() for tail in tails))


def _described(done: UnwindCodes, code: bytes, codes: bytes | None, part: str) -> UnwindCodes:
    arch = done.scope.arch
    try:
        if codes is None:
            for instruction in arch.each_instruction(code):
                done = cached[steps.extend_by_inference, done, instruction]
        else:
            for each in scan(arch, codes):
                done = cached[steps.extend, done, each.raw, code[done.length :][: each.opsize]]
            if len(done.buffer) != len(codes):
                raise UnwindError("more codes follow the end code", offset=done.length)
        if done.scope.prolog and not done.ended:
            done = steps.end_checked(done, code[done.length :][:4])
        if done.signs_with_key_a:
            raise UnwindError(f"a shape cannot sign with key A: {SIGNS}", offset=0)
        if done.length != len(code):
            cause = f"the codes stand for {done.length} bytes, but it has {len(code)}"
            raise UnwindError(cause, offset=done.length)
    except UnwindError as error:
        offset = done.length if error.offset is None else error.offset
        raise UnwindError(error.cause, place=f"{part}, offset {offset:#x}", offset=offset) from None
    return done


def _bytes(value: object, name: str) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise UnwindError(f"{name} must be bytes, not {type(value).__name__}")
    return bytes(value)


def _each_bytes(values: object, name: str) -> tuple[bytes, ...]:
    if isinstance(values, bytes | bytearray | memoryview) or not isinstance(values, Iterable):
        raise UnwindError(f"{name} must be a list of bytes objects, not {type(values).__name__}")
    return tuple(_bytes(value, f"each of {name}") for value in values)
