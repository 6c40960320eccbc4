"""Tells `analyze` what it may know of a generated function, and spoils the rules that it finds."""

from dataclasses import replace
from typing import NamedTuple

import jitunwind as ju


def options(program, part):
    """The arguments of `analyze` for one part, but for `parent`."""

    def inside(mapping):
        return {at - part.start: value for at, value in mapping.items() if at in part}

    def moved(where):
        return where if isinstance(where, str) else [target - part.start for target in where]

    jumps = program.jumps | dict.fromkeys(program.untold, "stays")
    return {
        "preserved": program.preserved,
        "entries": [at - part.start for at in program.entries if at in part],
        "helper_calls": inside(program.helper_calls),
        "jumps": {at: moved(where) for at, where in inside(jumps).items()},
        "outermost": program.outermost,
    }


class Part(NamedTuple):
    start: int
    code: bytes
    rules: ju.Rules


def analyze(program):
    parts = []
    for part in program.parts:
        given = options(program, part)
        if part.start:
            branch = program.side_exits[part.start]
            parent = next(each for each in reversed(parts) if each.start <= branch)
            given["parent"] = parent.rules.at(branch - parent.start)
        code = program.code[part.start : part.stop]
        parts.append(Part(part.start, code, ju.analyze(program.arch, code, **given)))
    return parts


def accepted(program):
    """The parts, and whether "stays" was too little, so that a jump's targets had to be listed."""
    try:
        return analyze(program), False
    except ju.UnwindError as error:
        if not (program.untold and "`jumps`" in str(error)):
            raise AssertionError(f"{program} was refused") from error
    return analyze(replace(program, untold=frozenset())), True


def changed(rules, change):
    return ju.Rules(rules.arch, rules.length, {offset: change(rule) for offset, rule in rules})


def forgetting(name):
    """A change that makes a rule wrong: it says nothing of one register."""
    return lambda rule: replace(rule, saved={n: at for n, at in rule.saved.items() if n != name})
