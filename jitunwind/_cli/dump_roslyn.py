"""What `jitunwind dump` prints for Roslyn's custom debug info."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from jitunwind._errors import UnwindError
from jitunwind.debug import roslyn


def of_blob(blob: bytes, *, as_json: bool) -> list[str]:
    records = _records(roslyn.CustomDebugInfo.decode(blob))
    if as_json:
        return [json.dumps({"format": "roslyn", "records": records})]
    return [f"Roslyn custom debug info, {_counted(len(records), 'record')}", *_text(records)]


def of_methods(methods: Sequence[roslyn.Method], *, as_json: bool) -> tuple[list[str], int]:
    """The lines, and how many methods have a blob that cannot be read."""
    lines: list[str] = []
    bad = 0
    # A module is named once, since a long name times many methods could exhaust memory.
    for module, members in groupby(methods, lambda method: method.module):
        described = [_method(each) for each in members]
        bad += sum(bool(each["problem"]) for each in described)
        if as_json:
            lines.append(json.dumps({"name": module, "methods": described}))
        else:
            lines += ["", f"module {module}"]
            lines += (f"  {line}" for each in described for line in _method_text(each))
    if as_json:
        return [f'{{"format": "roslyn-pdb", "modules": [{", ".join(lines)}]}}'], bad
    summary = f"Windows PDB, {_counted(len(methods), 'method')}" + (f", {bad} bad" if bad else "")
    return [summary, *lines], bad


def _method(method: roslyn.Method) -> dict[str, Any]:
    try:
        records, problem = _records(method.custom_debug_info), None
    except UnwindError as error:
        records, problem = [], str(error)
    return {"token": method.token, "name": method.name, "records": records, "problem": problem}


def _method_text(method: dict[str, Any]) -> Iterator[str]:
    yield f"method {method['token']:#010x} {method['name']}"
    if method["problem"]:
        yield f"  bad blob: {method['problem']}"
    yield from _text(method["records"])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _records(info: roslyn.CustomDebugInfo) -> list[dict[str, Any]]:
    return [{"kind": it.kind, "name": it.kind_name} | _contents(it) for it in info.records]


def _contents(
    record: roslyn.RawRecord | roslyn.DynamicLocals | roslyn.TupleNames,
) -> dict[str, Any]:
    if isinstance(record, roslyn.RawRecord):
        return {"value": record.value, "body": record.body.hex()}
    return {"locals": [asdict(local) for local in record.locals]}


def _text(records: list[dict[str, Any]]) -> Iterator[str]:
    for record in records:
        title = f"  {record['name']} (kind {record['kind']}):"
        if "locals" in record:
            yield title
            yield from (f"    {_local_text(local)}" for local in record["locals"])
        else:
            yield f"{title} {_value_text(record['value'], record['body']) or 'empty'}"


def _value_text(value: object, body: str) -> str:
    if isinstance(value, int):
        return f"{value:#010x}"
    if isinstance(value, tuple):
        return ", ".join(_scope_text(*it) if isinstance(it, tuple) else str(it) for it in value)
    return value if isinstance(value, str) else bytes.fromhex(body).hex(" ")


def _scope_text(start: int, end: int) -> str:
    return f"IL {start:#x}..{end:#x}" if start or end else "no scope"


def _local_text(local: dict[str, Any]) -> str:
    if "flags" in local:
        flags = "".join(str(int(flag)) for flag in local["flags"]) or "none"
        return f"{local['name']} in slot {local['slot']}, flags {flags}"
    names = ", ".join(name or "_" for name in local["element_names"])
    scope = _scope_text(local["scope_start"], local["scope_end"])
    return f"{local['name']} in slot {local['slot']}, {scope}, elements ({names})"
