"""Shows a fragment's codes while it is being built, before there is a block to decode."""

from collections.abc import Iterator, Sequence

from jitunwind._isa.steps import ALWAYS, CONDITIONS
from jitunwind._xdata.codes import scan
from jitunwind._xdata.encode import BlockTemplate, FragmentCodes


def listing(
    extent: range,
    shape: FragmentCodes,
    epilog_starts: Sequence[int],
    template: BlockTemplate | None,
    reserved: int | None,
) -> str:
    """`template` is the form that the fragment has or would get, once it is closed."""
    arch = shape.arch
    form = "open" if template is None else "xdata" if template.codes else "packed"
    form += f", {reserved} bytes reserved" if reserved else ""
    lines = [f"fragment {extent.start:#x}..{extent.stop:#x}  {form}"]
    titles = ["phantom prolog" if shape.phantoms else "prolog"]
    parts = [shape.prolog, *(raw for raw, _ in shape.epilogs)]
    if shape.parent:
        titles, parts = ["parent's frame", *titles], [shape.parent, *parts]
    notes = _sharing(shape, template) if template else iter(())
    for number, (start, (_, when)) in enumerate(zip(epilog_starts, shape.epilogs, strict=True)):
        condition = "" if when == ALWAYS else f" if {CONDITIONS[when]}"
        titles.append(f"epilog {number} at {start:#x}{condition}{next(notes, '')}")
    for title, codes in zip(titles, parts, strict=True):
        lines += [f"  {title}", *(f"    {c.raw.hex(' '):12}{c}" for c in scan(arch, codes))]
    if template and template.codes:
        lines.append(f"  merged codes: {template.codes.hex(' ')}")
    return "\n".join(lines)


def _sharing(shape: FragmentCodes, template: BlockTemplate) -> Iterator[str]:
    """Where each epilog finds its codes among the merged ones, and whose they are."""
    arch, merged = shape.arch, template.codes
    if not merged:
        return
    indexes = [*map(arch.scope_index.get, template.scopes)]
    indexes = indexes or [arch.epilog_count.get(template.header)]
    ends = [
        index + sum(len(code.raw) for code in scan(arch, merged, index)) for index in (0, *indexes)
    ]
    owners = {ends[0]: "the prolog"}
    for number, (index, end) in enumerate(zip(indexes, ends[1:], strict=True)):
        owner = owners.setdefault(end, own := f"epilog {number}")
        yield f": from index {index}, " + (
            "its own codes" if owner == own else f"shared with {owner}"
        )
