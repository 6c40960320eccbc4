"""Builds small functions from a listing, for tests that spell out each instruction.

A listing has one statement a line. `stp ... => 81` gives an instruction its code, `=> ?` infers it,
and `epilog`, `epilog ne` or `epilog to parent` starts an epilog.
"""

from functools import cache

import jitunwind as ju
from jitunwind.asm import Assembler


@cache
def assemble(arch, text):
    assembler = Assembler(arch)
    assembler.emit(text)
    return assembler.finish()


def play(info, code, arch, listing):
    for line in filter(None, map(str.strip, listing.splitlines())):
        text, _, codes = map(str.strip, line.partition("=>"))
        if text == "epilog to parent":
            info.add_epilog(to_parent=True)
        elif text.startswith("epilog"):
            info.add_epilog(condition=text[7:] or None)
        elif text:
            code.write(assemble(arch, text))
        if codes == "?":
            info.infer_codes()
        elif codes:
            info.add_code(bytes.fromhex(codes))


def build(arch, listing, **options):
    """The closed UnwindInfo of a listing, and its machine code."""
    code = ju.CodeBuffer()
    info = ju.UnwindInfo(arch, code, **options)
    play(info, code, arch, listing)
    info.close()
    return info, bytes(code)


def block_of(arch, listing, **options):
    (block,) = build(arch, listing, **options)[0].allocate()
    return block


def xdata_of(blocks):
    """Each block as hex words, in the order of its bytes."""
    return [block.xdata.hex(" ", -4) for block in blocks]
