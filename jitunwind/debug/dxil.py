"""Reads the debug info of a shader that dxc built with `-Zi`.

`import jitunwind` does not load this module. The format is described in
https://github.com/microsoft/DirectXShaderCompiler/blob/main/docs/DXIL.rst

Numbers are read as dxc reads them: lines, tags and flags keep their low 32 bits, and a location's
column of 65,536 or more becomes 0.

Bitcode past these limits is refused:

- 16 nested blocks, and 128 nested inlined calls.
- 256 abbreviations in a block, and `2**22` blocks, records and abbreviations in all.
- One number in the records for each bit of bitcode, and `2**26` in all.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from jitunwind._errors import UnwindError
from jitunwind.debug._dxil.bitstream import Block, read_blocks
from jitunwind.debug._dxil.container import find_bitcode, pdb_name
from jitunwind.debug._dxil.locations import LocationReader, debug_calls
from jitunwind.debug._dxil.metadata import Metadata, Node
from jitunwind.debug._dxil.values import Value, Values, debug_call_types
from jitunwind.debug._location import Location
from jitunwind.debug._reader import as_bytes

__all__ = ["DebugInfo", "Node", "Value", "read"]

_MODULE_BLOCK, _FUNCTION_BLOCK, _IDENTIFICATION_BLOCK, _METADATA_BLOCK = 8, 12, 13, 15


@dataclass(frozen=True, slots=True, eq=False)
class DebugInfo:
    """The debug nodes of a shader, and where in the source each instruction came from.

    Instructions have two numberings, since dxc strips the calls of `llvm.dbg.*` from the shader
    that runs. An index of one numbering gives a wrong line in the other. The numbering of the
    shader that runs is derived from the debug module, and is known to hold only for dxc 1.9.

    The mappings have each function with a body, under its name, or else `#` and its number. A place
    is a `Location`, or `None` for an instruction without one. Its `scope` is a `Node` or `None`.

    Attributes:
        nodes: The debug nodes, in the order of the file. A subprogram need not list its variables,
            so to find them, follow each `DILocalVariable`'s own `scope`.
        locations: The place of each instruction of the debug module (the container's part `ILDB`),
            numbered as in dxc's listing.
        stripped_locations: The place of each instruction of the shader that runs (part `DXIL`).
        debug_calls: The indexes in `locations` of the calls that were stripped.
    """

    nodes: tuple[Node, ...]
    locations: Mapping[str, tuple[Location | None, ...]]
    stripped_locations: Mapping[str, tuple[Location | None, ...]] = field(
        default_factory=dict, repr=False
    )
    debug_calls: Mapping[str, frozenset[int]] = field(default_factory=dict)


def read(container: bytes | bytearray | memoryview) -> DebugInfo:
    """Reads the debug info of a shader.

    No hash is checked, so nothing says that a PDB belongs to your shader. The PDB of another build
    gives wrong lines without an error.

    Args:
        container: The bytes of the PDB from `dxc -Zi -Fd`, of a shader from
            `dxc -Zi -Qembed_debug`, or of the bare bitcode in either.

    Raises:
        UnwindError: The shader has no debug info, and the message names its PDB if it has one. Or
            the PDB is portable, is for other code, or is from `-Zs` and so holds only sources. Or
            the bitcode is from an LLVM later than 3.7, or past the module's limits. Or the input is
            cut short or damaged, as with a record of unknown kind or wrong length, or a PDB that
            uses a block twice.
    """
    data = as_bytes(container, "a container")
    module = _module(find_bitcode(data))
    values = Values(module)
    metadata = Metadata(values)
    metadata.add(module.records_in(_METADATA_BLOCK))
    reader, shared = LocationReader(metadata), len(metadata.visible)
    types = debug_call_types(module)
    locations, stripped, calls = {}, {}, {}
    for name, body in _bodies(module, values.defined_functions).items():
        metadata.add(body.records_in(_METADATA_BLOCK))
        locations[name], calls[name] = reader.locations(body), debug_calls(body, types)
        stripped[name] = tuple(it for i, it in enumerate(locations[name]) if i not in calls[name])
        del metadata.visible[shared:]  # a function's own metadata ends with it
    if not metadata.nodes:
        pdb = pdb_name(data)
        advice = f'read its PDB, "{pdb}"' if pdb else "build it with `dxc -Zi -Qembed_debug`"
        raise UnwindError(f"the shader has no debug info; {advice}")
    return DebugInfo(
        tuple(metadata.nodes),
        MappingProxyType(locations),
        MappingProxyType(stripped),
        MappingProxyType(calls),
    )


def _module(bitcode: bytes) -> Block:
    blocks = read_blocks(bitcode)
    # Later versions give the same records other layouts. They are the ones that name themselves.
    if any(block.id == _IDENTIFICATION_BLOCK for block in blocks):
        raise UnwindError("it is from an LLVM later than DXIL's 3.7", place="bitcode")
    modules = [block for block in blocks if block.id == _MODULE_BLOCK]
    if len(modules) != 1:
        raise UnwindError(f"it has {len(modules)} modules, not one", place="bitcode")
    return modules[0]


def _bodies(module: Block, functions: list[Value]) -> dict[str, Block]:
    bodies = [block for block in module.blocks if block.id == _FUNCTION_BLOCK]
    if len(bodies) != len(functions):
        raise UnwindError(
            f"it defines {len(functions)} functions, but has {len(bodies)} bodies", place="bitcode"
        )
    named = {}
    for function, body in zip(functions, bodies, strict=True):
        name = function.name or f"#{function.id}"
        if name in named:
            raise UnwindError(f"two functions are named {name!r}", place="bitcode")
        named[name] = body
    return named
