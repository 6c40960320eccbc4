"""What `jitunwind dump` prints for a DXIL container."""

import json
from collections.abc import Iterable, Iterator
from itertools import count

from jitunwind.debug import Location, dxil

# One long string can be named by any number of nodes.
_MAX_STRING = 4096


def _nodes_and_lists(info: dxil.DebugInfo) -> list[dxil.Node]:
    """The debug nodes, and the plain lists that they lead to."""
    found, unvisited = set(info.nodes), list(info.nodes)
    while unvisited:
        new = {each for each in unvisited.pop().operands if isinstance(each, dxil.Node)} - found
        found |= new
        unvisited += new
    return sorted(found, key=lambda node: node.id)


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_STRING else f"{text[:_MAX_STRING]}..."


def as_text(info: dxil.DebugInfo) -> Iterator[str]:
    yield f"DXIL debug info, {len(info.nodes)} {'node' if len(info.nodes) == 1 else 'nodes'}"
    yield ""
    for node in _nodes_and_lists(info):
        yield f"!{node.id} = {'distinct ' if node.distinct else ''}{_node_text(node)}"
    for name, locations in info.locations.items():
        yield ""
        yield f"function {_cut(name)}"
        yield "  runs  debug  (the index in the shader that runs, and in the debug module)"
        running = count()
        for index, location in enumerate(locations):
            runs = "-" if index in info.debug_calls[name] else next(running)
            place = _location_text(location) if location else "no location"
            yield f"  {runs:>4}  {index:5}  {place}"


def _node_text(node: dxil.Node) -> str:
    if node.kind == "MDTuple":
        return _text(node.operands)
    fields = (f"{name}: {_text(it)}" for name, it in node.fields.items() if it is not None)
    return f"{node.kind}({', '.join(fields)})"


def _location_text(location: Location) -> str:
    place = f"{_cut(location.file or '?')}:{location.line}:{location.column}"
    call = f", inlined at {_location_text(location.inlined_at)}" if location.inlined_at else ""
    return f"{place} in {_text(location.scope)}{call}"


def _text(field: object) -> str:
    if isinstance(field, dxil.Node):
        return f"!{field.id}"
    if isinstance(field, tuple):
        return f"{{{', '.join(map(_text, field))}}}"
    if isinstance(field, dxil.Value):
        if field.name is not None:
            return f"@{_cut(field.name)}"
        return f"value #{field.id}" if field.integer is None else _text(field.integer)
    return json.dumps(_json(field), ensure_ascii=False)


def as_json(info: dxil.DebugInfo) -> Iterator[str]:
    """One document, a line at a time, so that it is never in memory as a whole."""
    yield '{"format": "dxil", "nodes": ['
    yield from _json_lines(
        {
            "id": node.id,
            "kind": node.kind,
            "distinct": node.distinct,
            "fields": {name: _json(field) for name, field in node.fields.items()},
        }
        for node in _nodes_and_lists(info)
    )
    yield '], "functions": ['
    for index, (name, locations) in enumerate(info.locations.items()):
        yield f'{", " if index else ""}{{"name": {json.dumps(_cut(name))}, "locations": ['
        yield from _json_lines(map(_json, locations))
        yield '], "stripped_locations": ['
        yield from _json_lines(map(_json, info.stripped_locations[name]))
        yield f'], "debug_calls": {sorted(info.debug_calls[name])}}}'
    yield "]}"


def _json_lines(items: Iterable[object]) -> Iterator[str]:
    return (f"{',' if index else ' '} {json.dumps(item)}" for index, item in enumerate(items))


def _json(field: object) -> object:
    if isinstance(field, dxil.Node):
        return {"node": field.id}
    if isinstance(field, tuple):
        return [_json(each) for each in field]
    if isinstance(field, dxil.Value):
        return {"value": field.id, "name": _json(field.name), "integer": field.integer}
    if isinstance(field, Location):
        names = ("file", "line", "column", "scope", "inlined_at")
        return {name: _json(getattr(field, name)) for name in names}
    return _cut(field) if isinstance(field, str) else field
