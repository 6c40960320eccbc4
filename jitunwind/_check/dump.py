"""Shows each code of a block beside its instruction."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from jitunwind._arch import architecture
from jitunwind._check.disassemble import disassemble, instruction_bytes
from jitunwind._format.block import Block
from jitunwind._model import Code


def dump(code: bytes, blocks: Iterable[Block]) -> str:
    """A readable listing of a function's blocks. `code` starts where their offsets count from."""
    code = bytes(code)
    return "\n".join(line for block in blocks for line in _block_lines(code, block))


def _block_lines(code: bytes, block: Block) -> Iterator[str]:
    record = block.decode()
    if block.xdata is None:
        form = f"packed {block.packed:#010x}"
    else:
        shown = block.xdata[:32].hex(" ", -4) + (" ..." if len(block.xdata) > 32 else "")
        form = f"xdata, {len(block.xdata)} bytes: {shown}"
    yield f"block {block.start:#x}..{block.end:#x}  {form}"
    if record.phantom:
        yield "  phantom prolog"
        yield from (_line("", unwind_code, "") for unwind_code in record.phantom)
    if record.prolog:
        yield "  prolog"
        yield from _beside(code, block.arch, block.start, record.prolog)
    for epilog in record.epilogs:
        yield "  epilog" + (f" if {epilog.condition}" if epilog.condition else "")
        own = list(takewhile(lambda unwind_code: unwind_code.name != "end_c", epilog.codes))
        yield from _beside(code, block.arch, block.start + epilog.start, own)
        yield from (_line("", unwind_code, "") for unwind_code in epilog.codes[len(own) :])
    if record.handler is not None:
        data = f", data {record.handler_data.hex()}" if record.handler_data else ""
        yield f"  handler {record.handler:#x}{data}"


def _beside(code: bytes, arch_name: str, offset: int, codes: Iterable[Code]) -> Iterator[str]:
    arch = architecture(arch_name)
    for unwind_code in codes:
        raw = instruction_bytes(arch, code, offset) if unwind_code.opsize and offset >= 0 else b""
        text = disassemble(arch, raw).text if raw else ""
        yield _line(f"{offset:#06x}" if unwind_code.opsize else "", unwind_code, text)
        offset += unwind_code.opsize


def _line(place: str, code: Code, text: str) -> str:
    return f"    {place:6}  {text:32}  {code.raw.hex(' '):8}  {code}"
