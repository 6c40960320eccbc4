"""As much of a module's values as its metadata needs: the names of globals, and integers."""

from dataclasses import dataclass

from jitunwind.debug._dxil.bitstream import Block, Record

_CONSTANTS_BLOCK, _SYMBOLS_BLOCK, _TYPES_BLOCK = 11, 14, 17
_VARIABLE, _FUNCTION, _OLD_ALIAS, _ALIAS = 7, 8, 9, 14
_IS_DECLARATION = 2  # an operand of a function's record
_TYPE_COUNT, _INTEGER_TYPE, _METADATA_TYPE, _STRUCT_NAME, _FUNCTION_TYPE = 1, 7, 16, 19, 21
_FIRST_PARAMETER = 2  # an operand of a function type's record
_SET_TYPE, _NULL, _INTEGER = 1, 2, 4
_SYMBOL = 1


@dataclass(frozen=True, slots=True)
class Value:
    """A value of the program that a node refers to. Its type is not decoded.

    Attributes:
        id: Its number among the module's values.
        name: The name of a global, and otherwise `None`.
        integer: The value of an integer constant, and otherwise `None`. Other constants are not
            decoded.
    """

    id: int
    name: str | None = None
    integer: int | None = None


class Values:
    """Globals are numbered first, then constants, then whatever a function has of its own."""

    def __init__(self, module: Block) -> None:
        kinds = (_VARIABLE, _FUNCTION, _OLD_ALIAS, _ALIAS)
        globals_ = [record for record in module.records if record.code in kinds]
        self._integers = dict(enumerate(_constants(module), len(globals_)))
        self._names = {
            record.number(0): record.text(1)
            for record in module.records_in(_SYMBOLS_BLOCK)
            if record.code == _SYMBOL
        }
        self.defined_functions = [
            self[id_]
            for id_, record in enumerate(globals_)
            if record.code == _FUNCTION and not record.number(_IS_DECLARATION)
        ]

    def __getitem__(self, id_: int) -> Value:
        return Value(id_, self._names.get(id_), self._integers.get(id_))


def debug_call_types(module: Block) -> set[int]:
    """The types of the functions that take metadata. In DXIL, only `llvm.dbg.*` do."""
    types = _types(module)
    metadata = {id_ for id_, r in enumerate(types) if r.code == _METADATA_TYPE}
    functions = ((id_, r) for id_, r in enumerate(types) if r.code == _FUNCTION_TYPE)
    return {id_ for id_, r in functions if metadata.intersection(r.numbers[_FIRST_PARAMETER:])}


def _types(module: Block) -> list[Record]:
    return [r for r in module.records_in(_TYPES_BLOCK) if r.code not in (_TYPE_COUNT, _STRUCT_NAME)]


def _constants(module: Block) -> list[int | None]:
    """The value of each integer constant, and None for any other."""
    widths = {id_: r.number(0) for id_, r in enumerate(_types(module)) if r.code == _INTEGER_TYPE}
    constants: list[int | None] = []
    width: int | None = 32
    for record in module.records_in(_CONSTANTS_BLOCK):
        if record.code == _SET_TYPE:
            width = widths.get(record.number(0))
        elif width and record.code in (_NULL, _INTEGER):
            value = _signed(record.number(0)) if record.code == _INTEGER else 0
            constants.append(bool(value) if width == 1 else value)
        else:
            constants.append(None)
    return constants


def _signed(stored: int) -> int:
    """Unlike in metadata, the low bit negates. Minus zero stands for the least number."""
    return (-(stored >> 1) or -(1 << 63)) if stored & 1 else stored >> 1
