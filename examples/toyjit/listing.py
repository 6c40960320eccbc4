"""Shows every instruction of an image, and beside it the unwind code that describes it."""

from collections.abc import Iterator

import capstone

import jitunwind as ju

from .link import Image


def listing(image: Image) -> Iterator[str]:
    # capstone 6 has renamed the architecture.
    arch = getattr(capstone, "CS_ARCH_AARCH64", None) or capstone.CS_ARCH_ARM64
    disassembler = capstone.Cs(arch, capstone.CS_MODE_ARM)
    yield f"{len(image.code)} bytes of code, {image.reserved} bytes of .xdata"
    for part in image.parts:
        for block in part.blocks:
            start, end = part.start + block.start, part.start + block.end
            record = block.decode()
            yield f"\n{part.routine.name}{' (cold)' * part.is_cold}: {_form(block, record)}"
            codes = _codes_by_offset(record)
            for at, _, mnemonic, operands in disassembler.disasm_lite(image.code[start:end], start):
                line = f"  {at:06x}  {mnemonic:6} {operands:32}"
                code = codes.get(at - start)
                yield f"{line} {code.raw.hex(' '):12} {code}" if code else line.rstrip()


def _form(block: ju.Block, record: ju.Record) -> str:
    form = f"xdata {block.xdata.hex(' ', -4)}" if block.xdata else f"packed {block.packed:#010x}"
    return form + ", phantom prolog" * bool(record.phantom) + ", handler" * bool(record.handler)


def _codes_by_offset(record: ju.Record) -> dict[int, ju.Code]:
    found = {}
    for offset, codes in [(0, record.prolog), *((e.start, e.codes) for e in record.epilogs)]:
        for code in codes:
            if code.opsize:
                found[offset] = code
                offset += code.opsize
    return found
