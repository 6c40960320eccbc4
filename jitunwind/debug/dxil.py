"""Reads the debug info of a shader that dxc built with `-Zi`.

https://github.com/microsoft/DirectXShaderCompiler/blob/main/docs/DXIL.rst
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
    """`nodes` are the debug nodes, in the order of the file.

    The mappings have each function with a body, by name. `locations` is the place of each
    instruction of the debug module. The shader that runs lacks the calls of `llvm.dbg.*`, whose
    indexes are `debug_calls`. The places of its instructions are `stripped_locations`.
    """

    nodes: tuple[Node, ...]
    locations: Mapping[str, tuple[Location | None, ...]]
    stripped_locations: Mapping[str, tuple[Location | None, ...]] = field(
        default_factory=dict, repr=False
    )
    debug_calls: Mapping[str, frozenset[int]] = field(default_factory=dict)


def read(container: bytes | bytearray | memoryview) -> DebugInfo:
    """Reads a DXIL container, dxc's PDB, or the bare bitcode from either."""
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
