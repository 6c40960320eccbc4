"""Writes prologs and epilogs, and has jitunwind describe them.

    | the caller's frame |
    | d8 ...             |
    | x19 ...            |  only those that the routine uses
    | [x29] lr           |
    | slots              |
    +--------------------+  <- sp after the prolog, and x29 if there is a frame pointer
    | vectors            |

x29 does not point at the saved x29, and most routines never set it, so there is no chain to follow.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jitunwind as ju
from jitunwind.asm import Assembler
from jitunwind.debug import Location


class Exit(NamedTuple):
    """Stands for an epilog, which ends in this return or tail branch."""

    instruction: str


class CallSite(NamedTuple):
    """What the runtime must know of a frame that waits for a call to return."""

    return_address: str
    landing_pad: str | None
    words: list[str | int]  # the registers and slot numbers that hold tagged words
    location: Location


@dataclass(eq=False)
class Routine:
    """A function or a funclet."""

    name: str
    label: str
    has_frame_pointer: bool
    slot_base: str  # sp or x29. A funclet finds slots by its parent's x29.
    saved: set[str] = field(default_factory=set)
    slots: int = 0
    hot: list[str | Exit] = field(default_factory=list)
    cold: list[str | Exit] = field(default_factory=list)
    calls: list[CallSite] = field(default_factory=list)

    @property
    def protected_calls(self) -> list[CallSite]:
        return [call for call in self.calls if call.landing_pad]


def emit_prolog(asm: Assembler, routine: Routine) -> ju.UnwindInfo:
    asm.emit(f"{routine.label}:")
    info = ju.UnwindInfo("arm64", asm)
    asm.emit("\n".join(do for do, _ in _frame_steps(routine)))
    info.infer_codes()
    return info


def emit_body(
    asm: Assembler, info: ju.UnwindInfo, routine: Routine, lines: list[str | Exit]
) -> None:
    epilog = "\n".join(undo for _, undo in reversed(_frame_steps(routine)))
    for line in lines:
        if isinstance(line, Exit):
            info.add_epilog()
            asm.emit(epilog)
            info.infer_codes()
            asm.emit(line.instruction)
        else:
            asm.emit(line)


def _frame_steps(routine: Routine) -> list[tuple[str, str]]:
    """Each instruction of the prolog, with the one that undoes it."""
    groups = [["x29", "x30"] if routine.has_frame_pointer else ["x30"]]
    for bank in "xd":
        names = sorted((r for r in routine.saved if r[0] == bank), key=lambda r: int(r[1:]))
        groups += [names[n : n + 2] for n in range(0, len(names), 2)]
    save_area = _aligned(8 * sum(map(len, groups)))

    steps, offset = [], 0
    for group in groups:
        store, load = ("stp", "ldp") if len(group) == 2 else ("str", "ldr")
        registers = ", ".join(group)
        if offset:
            down = up = f"[sp, #{offset}]"
        else:
            down, up = f"[sp, #-{save_area}]!", f"[sp], #{save_area}"
        steps.append((f"{store} {registers}, {down}", f"{load} {registers}, {up}"))
        offset += 8 * len(group)

    # An immediate has 12 bits, so a large frame takes two steps.
    pages, rest = divmod(_aligned(8 * routine.slots), 4096)
    for size in filter(None, (pages * 4096, rest)):
        steps.append((f"sub sp, sp, #{size}", f"add sp, sp, #{size}"))
    if routine.has_frame_pointer:
        steps.append(("mov x29, sp", "mov sp, x29"))
    return steps


def _aligned(size: int) -> int:
    return size + -size % 16
