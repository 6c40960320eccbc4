"""The source location of each instruction of a function."""

from jitunwind.debug._dxil.bitstream import Block, Record
from jitunwind.debug._dxil.metadata import Metadata, Node, column, u32
from jitunwind.debug._location import Location

# A `Location` compares and prints by recursion, which this keeps within Python's limit.
MAX_INLINING = 128

_BLOCK_COUNT, _SAME_LOCATION, _CALL, _LOCATION = 1, 33, 34, 35
_STATES_ITS_TYPE = 1 << 15  # a flag of a call
_INSTRUCTIONS = {*range(2, 14), 15, 16, 19, 20, 23, 24, *range(26, 32), 34, *range(36, 48)}


class LocationReader:
    """Reads the locations of function blocks, which share their chains of inlined calls."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._calls: dict[Node, tuple[Location, int]] = {}  # each with the length of its chain

    def locations(self, function: Block) -> tuple[Location | None, ...]:
        locations: list[Location | None] = []
        latest = None
        for record in function.records:
            if record.code in _INSTRUCTIONS:
                locations.append(None)
            elif record.code in (_LOCATION, _SAME_LOCATION):
                if not locations:
                    raise record.error("a location comes before the first instruction")
                if record.code == _LOCATION:
                    latest = self._location(record)
                elif latest is None:
                    raise record.error("a location is repeated before there is one")
                locations[-1] = latest
            elif record.code != _BLOCK_COUNT:
                raise record.error(f"function record {record.code} is not one that dxc writes")
        return tuple(locations)

    def _location(self, record: Record) -> Location:
        scope, call = (self._metadata.reference(u32(record.number(i)), record) for i in (2, 3))
        line, column_ = u32(record.number(0)), column(record.number(1))
        return Location(_file(scope, record), line, column_, scope, self._call(call, record))

    def _call(self, node: object, record: Record) -> Location | None:
        """A `DILocation`, with all that it was inlined at."""
        new: list[Node] = []
        location, depth = None, 0
        while node is not None and len(new) <= MAX_INLINING:
            if not isinstance(node, Node) or node.kind != "DILocation":
                raise record.error("an instruction is inlined at something that is no DILocation")
            if node in self._calls:
                location, depth = self._calls[node]
                break
            new.append(node)
            node = node.fields["inlinedAt"]
        if depth + len(new) > MAX_INLINING:
            raise record.error(f"calls are inlined in a cycle, or over {MAX_INLINING} deep")
        for length, call in enumerate(reversed(new), depth + 1):
            line, column_ = call.fields["line"], call.fields["column"]
            location = Location(_file(call.scope, record), line, column_, call.scope, location)
            self._calls[call] = location, length
        return location


def debug_calls(function: Block, types: set[int]) -> frozenset[int]:
    """The indexes of the instructions that call a function of one of these types."""
    instructions = (record for record in function.records if record.code in _INSTRUCTIONS)
    calls = ((index, it) for index, it in enumerate(instructions) if types and it.code == _CALL)
    return frozenset(index for index, call in calls if _callee_type(call) in types)


def _callee_type(call: Record) -> int:
    if not call.number(1) & _STATES_ITS_TYPE:
        raise call.error("a call does not state its type, as all of dxc's do")
    return call.number(2)


def _file(scope: object, record: Record) -> str | None:
    if scope is None:
        return None
    if not isinstance(scope, Node):
        raise record.error("the scope of a location is not a node")
    file = scope.fields.get("file", scope)  # a DIFile is its own file
    name = file.fields.get("filename") if isinstance(file, Node) else None
    return name if isinstance(name, str) else None
