"""Parses the JSON in which `encode` prints functions, and in which any JIT can write its own."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from jitunwind._analysis.assumptions import setting_for
from jitunwind._errors import UnwindError
from jitunwind._isa import BY_NAME, Architecture, architecture, fields
from jitunwind._rules import Rule
from jitunwind._rules.premises import Premises, checked_premises
from jitunwind._source.relocations import Relocation
from jitunwind._source.text import decode
from jitunwind._xdata.block import Block

_RULE_KEYS = ("caller_sp", "saved", "key", "depth")
_KEYS = (
    *("arch", "functions", "name", "code", "address", "section", "offset", "relocations"),
    *("blocks", "eh_frame", "eh_frame_address", *_RULE_KEYS),
    *("preserved", "entries", "parent", "helper_calls", "jumps", "outermost"),
)
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
_LONGEST_QUOTE = 60
_T = TypeVar("_T")


class JsonFunction(NamedTuple):
    """One element of `functions`, checked."""

    name: str
    place: str  # for messages
    arch: Architecture
    code: bytes
    address: int | None
    section: str | None
    offset: int
    relocations: list[Relocation]
    premises: Premises
    blocks: list[Block] | None
    eh_frame: bytes | None
    eh_frame_address: int
    outside: list[tuple[int, int]]
    handler: tuple[str, bytes, list[Relocation]] | None


def parse(content: bytes, arch: str | None) -> list[JsonFunction]:
    """`arch` is for a file that does not name its own."""
    document = _load(decode(content))
    if not isinstance(document, dict) or "functions" not in document:
        raise UnwindError('this JSON has no "functions", unlike that of `encode --json`')
    items = _typed(_object(document, "the file").get("functions"), list, "functions")
    if not items:
        raise UnwindError('"functions" is empty')
    isa = _architecture(document, arch)
    return [_function(isa, item, index) for index, item in enumerate(items)]


def _load(text: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        is_cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON is cut off" if is_cut_off else f"this is not JSON: {error.msg}"
        cause = cause if text.strip() else "the file is empty"
        raise UnwindError(cause, place=f"line {error.lineno}, column {error.colno}") from None
    except (RecursionError, ValueError):
        raise UnwindError("the JSON is nested too deeply, or has too long a number") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise UnwindError(f"an object has the key {_quote(key)} twice")
        members[key] = value
    return members


def _architecture(document: dict[str, Any], given: str | None) -> Architecture:
    if (named := document.get("arch")) is not None:
        arch = architecture(_typed(named, str, "arch"))
        if given and architecture(given) is not arch:
            raise UnwindError(f"the file is for {arch.name}, but --arch says {given}")
        return arch
    if given:
        return architecture(given)
    # Version 1 names none, but each of its blocks gives its length in bytes and in instructions.
    with suppress(LookupError, TypeError, UnwindError, ZeroDivisionError):
        units = {_unit(block) for each in document["functions"] for block in each["blocks"]}
        for arch in BY_NAME.values():
            if units == {arch.unit}:
                return arch
    raise UnwindError('the file names no architecture: add "arch": "arm64" or "arm", or --arch')


def _unit(item: object) -> float:
    block = _block(BY_NAME["arm64"], item)
    header = int.from_bytes((block.xdata or b"")[:4], "little")
    count = fields.PACKED_LENGTH.get(block.packed) if block.packed else fields.LENGTH.get(header)
    return (block.end - block.start) / count


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UnwindError as error:
        raise UnwindError(str(error), place=place) from None


def _function(arch: Architecture, item: object, index: int) -> JsonFunction:
    place = f"functions[{index}]"
    with _within(place):
        members = _object(item, "a function")
        name = _typed(members.get("name", place), str, "name")
    place += f" ({_quote(name)})" if "name" in members else ""

    def optional(key: str, read: Any, default: Any = None) -> Any:
        return read(members[key], key) if key in members else default

    with _within(place):
        code = _hex(members.get("code"), "code")
        function = JsonFunction(
            name=name,
            place=place,
            arch=arch,
            code=code,
            address=optional("address", _address),
            section=optional("section", lambda value, key: _typed(value, str, key)),
            offset=optional("offset", _address, 0),
            relocations=_relocations(members, code),
            premises=_premises(arch, len(code), members),
            blocks=optional("blocks", lambda value, key: _blocks(arch, value)),
            eh_frame=optional("eh_frame", _hex),
            eh_frame_address=optional("eh_frame_address", _address, 0),
            outside=optional("outside", _outside, []),
            handler=optional("handler", _handler),
        )
        setting_for(arch, code, function.premises)  # refuses an option at the wrong instruction
        start = function.offset if function.address is None else function.address
        if start % arch.unit or (start + len(code)) >> 8 * arch.word:
            hint = "; leave out the Thumb bit" if start & arch.thumb_bit else ""
            raise UnwindError(f"{arch.name} code cannot lie at {start:#x}{hint}")
    return function


def _premises(arch: Architecture, length: int, members: dict[str, Any]) -> Premises:
    def by_offset(key: str) -> dict[int, Any]:
        given = _typed(members.get(key, {}), dict, key)
        return {_number(at, f"a key of {key}"): value for at, value in given.items()}

    def numbers(values: object, key: str) -> list[int]:
        return [_number(each, f"an offset in {key}") for each in _typed(values, list, key)]

    preserved, entries = members.get("preserved"), members.get("entries", [])
    if preserved is not None:
        preserved = [_typed(it, str, "a register") for it in _typed(preserved, list, "preserved")]
    if isinstance(entries, dict):
        entries = {at: _rule(rule, "an entry") for at, rule in by_offset("entries").items()}
    else:
        entries = numbers(entries, "entries")
    parent = _rule(members["parent"], "parent") if "parent" in members else None
    calls = {at: _number(by, "a helper's change") for at, by in by_offset("helper_calls").items()}
    jumps = {
        at: to if isinstance(to, str) else numbers(to, "jumps")
        for at, to in by_offset("jumps").items()
    }
    options: Any = preserved, entries, parent, calls, jumps, members.get("outermost", False)
    return checked_premises(arch, length, *options)


def options_of(premises: Premises) -> dict[str, object]:
    """The keys that say these again. Those that say nothing are left out."""
    given = {key: it for key, it in vars(premises).items() if it != getattr(Premises(), key)}
    if premises.preserved is not None:
        given["preserved"] = sorted(premises.preserved)
    if "entries" in given:
        given["entries"] = {
            at: {key: getattr(rule, key) for key in _RULE_KEYS}
            for at, rule in premises.entries.items()
        }
    return given


def _rule(value: object, what: str) -> Rule:
    members = _object(value, what)
    saved = _typed(members.get("saved", {}), dict, f"saved in {what}")
    caller_sp: Any = _typed(members.get("caller_sp"), list, f"caller_sp in {what}")
    return Rule(caller_sp, saved, members.get("key"), members.get("depth"))


def _blocks(arch: Architecture, value: object) -> list[Block]:
    blocks = []
    for index, item in enumerate(_typed(value, list, "blocks")):
        with _within(f"blocks[{index}]"):
            blocks.append(_block(arch, item))
    return blocks


def _block(arch: Architecture, item: object) -> Block:
    members = _object(item, "a block")
    start, end = (_address(members.get(key), key) for key in ("start", "end"))
    xdata = _hex(members.get("xdata", ""), "xdata") or None
    packed = _number(members["packed"], "packed") if "packed" in members else None
    return Block(arch.name, start, end, xdata=xdata, packed=packed)


def _relocations(owner: dict[str, Any], data: bytes) -> list[Relocation]:
    found = []
    for item in _typed(owner.get("relocations", []), list, "relocations"):
        members = _object(item, "a relocation")
        offset, addend = members.get("offset"), members.get("addend", 0)
        if not 0 <= (offset := _number(offset, "a relocation's offset")) <= len(data) - 4:
            raise UnwindError(f"a relocation at {offset:#x} lies outside its {len(data)} bytes")
        kind, symbol = (
            _typed(members.get(key), str, f"a relocation's {key}") for key in ("kind", "symbol")
        )
        found.append(Relocation(offset, kind, symbol, _number(addend, "an addend")))
    return found


def _outside(value: object, key: str) -> list[tuple[int, int]]:
    items = [_object(item, f"an element of {key}") for item in _typed(value, list, key)]
    return [(_number(it.get("offset"), key), _number(it.get("target"), key)) for it in items]


def _handler(value: object, key: str) -> tuple[str, bytes, list[Relocation]]:
    members = _object(value, key)
    symbol = _typed(members.get("symbol"), str, "a handler's symbol")
    data = _hex(members.get("data", ""), "a handler's data")
    return symbol, data, _relocations(members, data)


def _object(value: object, what: str) -> dict[str, Any]:
    """Null is as good as absent. Keys of a writer's own are let be, unless they look misspelt."""
    members = {key: each for key, each in _typed(value, dict, what).items() if each is not None}
    for key in members:
        if meant := _misspelt(key):
            raise UnwindError(f'{what} has the key {_quote(key)}: is "{meant}" meant?')
    return members


@lru_cache(maxsize=256)
def _misspelt(key: str) -> str | None:
    near = [] if key in _KEYS else get_close_matches(key[:32].lower(), _KEYS, 1, 0.85)
    return near[0] if near else None


def _typed(value: object, kind: type[_T], what: str) -> _T:
    if value is None:
        raise UnwindError(f"{what} is missing")
    if type(value) is not kind:
        raise UnwindError(f"{what} must be {_KINDS[kind]}, not {_quote(value)}")
    return value


def _number(value: object, what: str) -> int:
    """It may be a string such as "0x40", since many writers of JSON lose the bits past 53."""
    with suppress(ValueError):
        value = int(value, 0) if isinstance(value, str) else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        value = int(value)
    if abs(number := _typed(value, int, what)) >> 64:
        raise UnwindError(f"{what} does not fit in 64 bits")
    return number


def _address(value: object, what: str) -> int:
    if (number := _number(value, what)) < 0:
        raise UnwindError(f"{what} is negative")
    return number


def _hex(value: object, what: str) -> bytes:
    try:
        return bytes.fromhex(_typed(value, str, what))
    except ValueError:
        cause = f"{what} must be bytes in memory order, two hex digits each, not {_quote(value)}"
        raise UnwindError(cause) from None


def _quote(value: object) -> str:
    if isinstance(value, dict | list):
        return _KINDS[type(value)]
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
