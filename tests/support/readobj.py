"""`llvm-readobj --unwind` and `jitunwind dump --json`, brought into one form for comparing.

llvm-readobj spells each code as an instruction, so that text is the judge of what a code means.
"""

import re
from functools import cache
from typing import NamedTuple

from tests.support import llvm

CONDITIONS = "eq ne cs cc mi pl vs vc hi ls ge lt gt le".split()  # noqa: SIM905
_WORDS = {
    "save next": "save_next",
    "restore next": "save_next",
    "pacibsp": "pac_sign_lr",
    "autibsp": "pac_sign_lr",
    "nop.w": "nop_w",
    "bx <reg>": "end_nop",
    "b.w <target>": "end_nop_w",
    "machine frame": "machine_frame",
    "clear unwound to call": "clear_unwound_to_call",
}
_ENDS = ("end", "end_c", "end_nop", "end_nop_w")


class Entry(NamedTuple):
    """A code is its bytes in hex (None if packed) and its effect. Prologs are in .xdata's order."""

    start: int
    length: int
    xdata_address: int | None
    prolog: list
    phantom: list
    epilogs: list | None  # start, condition and codes; None where llvm-readobj does not show them
    handler: int | None


def entries(path, arch, image_base):
    text = llvm.run("llvm-readobj-22", "--unwind", str(path), source=b"").decode()
    return [_their_entry(each, arch, image_base) for each in text.split("RuntimeFunction {")[1:]]


def _their_entry(text, arch, image_base):
    fields = dict(re.findall(r"(?m)^ *(\w+): (.*)", text))
    thumb, packed = arch == "arm", "ExceptionRecord" not in fields

    def address(key):
        found = re.findall(r"0x\w+", fields.get(key, ""))
        return int(found[-1], 16) - image_base & ~thumb if found else None

    def sequences(title):
        found = re.findall(rf"(?ms)^ *{title} \[\n(.*?)^ *\]$", text)
        return [[_their_code(line.strip()) for line in each.splitlines()] for each in found]

    (codes,) = sequences("Prologue")
    length = int(fields["FunctionLength"])
    scopes = re.findall(r"StartOffset: (\d+)\s+(?:Condition: (\d+))?", text)
    epilogs = [
        (int(start) * (2 if thumb else 4), dict(enumerate(CONDITIONS)).get(int(when or 14)), each)
        for (start, when), each in zip(scopes, sequences("Opcodes"), strict=True)
    ]
    if packed and not thumb:
        epilogs = None
    elif fields.get("EpiloguePacked") == "Yes" or sequences("Epilogue"):
        # With index 0 the epilog is the prolog, which is not printed twice.
        (last,) = sequences("Epilogue") or [codes]
        size = None if last[0][1] == "end_c" else "at the end"
        epilogs = [(size, None, last)] if size else []

    effects = [effect for _, effect in codes]
    own = effects.index("end_c") if "end_c" in effects else len(codes)
    own = 0 if fields.get("Fragment") == "Yes" else own
    prolog, phantom = (
        [c for c in part if c[1] not in _ENDS] for part in (codes[:own], codes[own:])
    )
    xdata, handler = address("ExceptionRecord"), address("Routine")
    return Entry(address("Function"), length, xdata, prolog, phantom, epilogs, handler)


@cache
def _their_code(line):
    raw, _, text = map(str.strip, line.rpartition(";"))
    if raw:
        return re.sub("0x| ", "", raw), _their_effect(text)
    # A packed word is shown as the real instructions, where a code says only what unwinding needs.
    homing_and_chain = {"push {r0-r3}": "sub sp, #16", "mov r11, sp": "nop"}
    text = re.sub(r"^stp x[0246], .*\]$", "nop", re.sub(r"^add.w r11, .*", "nop.w", text))
    return None, _their_effect(homing_and_chain.get(text, text))


def _their_effect(text):
    if re.fullmatch(r"\w+", text) or text in _WORDS:
        return _WORDS.get(text, text)
    mnemonic, operands = text.split(" ", 1)
    number = re.search(r"#\(?-?(\d+)( \* 4)?", operands)
    amount = int(number[1]) * (4 if number[2] else 1) if number else 0
    registers = _registers(operands)
    if mnemonic.startswith(("mov", "add", "sub")):
        return ("frame", registers, amount) if registers else ("alloc", (), amount)
    if "push" in mnemonic or "pop" in mnemonic:
        return "save", registers, sum(8 if name[0] == "d" else 4 for name in registers)
    moves_sp = "!" in operands or "]," in operands
    registers = tuple(
        name.replace("lr", "x30") if mnemonic != "ldr.w" else name for name in registers
    )
    return "save_x" if moves_sp and registers != ("lr",) else "save", registers, amount


def _registers(operands):
    names = []
    for alias, bank, first, last in re.findall(
        r"\b(?:(fp|lr|pc)|([xdqr])(\d+)(?:-\w(\d+))?)", operands
    ):
        if alias:
            names.append("x29" if alias == "fp" else "lr")
        else:
            names += [f"{bank}{n}" for n in range(int(first), int(last or first) + 1)]
    return tuple(names)


def from_dump(entry, arch):
    """One of the entries of `jitunwind dump --json`."""
    packed, length = entry["packed"] is not None, entry["end"] - entry["start"]

    def codes(listed):
        # llvm-readobj leaves out Thumb's plain end.
        shown = (each for each in listed if each["code"] != "ff")
        return [(None if packed else each["code"], _our_effect(each["meaning"])) for each in shown]

    at_end = packed or bytes.fromhex(entry["xdata"])[2] & 0x20  # the E bit
    epilogs = [
        (
            "at the end" if at_end and each["end"] == length else each["start"],
            each["condition"],
            codes(each["codes"]),
        )
        for each in entry["epilogs"]
    ]
    return Entry(
        entry["start"],
        length,
        entry["xdata_address"],
        codes(entry["prolog"])[::-1],
        codes(entry["phantom"])[::-1],
        None if packed and arch == "arm64" else epilogs,
        entry["handler"] and entry["handler"]["address"],
    )


@cache
def _our_effect(meaning):
    name, *operands = re.split(",? ", meaning)
    if not operands or name == "save_next":
        return name
    amount = int(operands.pop()) if operands[-1].isdigit() else 0
    registers = tuple(operands[0].split("/")) if operands else ()
    if name in ("set_fp", "add_fp", "save_sp"):
        return "frame", registers, amount
    if name.startswith("alloc"):
        return "alloc", registers, amount
    return "save_x" if name.endswith("_x") else "save", registers, amount
