"""Turns source text into nested forms that remember their lines."""

import re
from dataclasses import dataclass


class ProgramError(Exception):
    """A mistake in the Scheme program."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True)
class Symbol:
    name: str


Atom = bool | int | float | str | Symbol


@dataclass(frozen=True)
class Form:
    value: "Atom | list[Form]"
    line: int


_TOKEN = re.compile(r"""\s+|;[^\n]*|"(?:[^"\\]|\\.)*"|[()'"]|[^\s()'";]+""", re.DOTALL)
_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NOT_A_NAME = re.compile(r"#|[+-]?\.?[0-9]|.*[][{}`,|\x00-\x1f]")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", '"': '"', "\\": "\\"}
_CONSTANTS: dict[str, Atom] = {
    "#t": True,
    "#true": True,
    "#f": False,
    "#false": False,
    **{f"{word}.0": float(word) for word in ("+inf", "-inf", "+nan")},
}


def read(text: str) -> list[Form]:
    forms: list[Form] = []
    # Each unfinished list: its opening token, its line, and the list that it will join.
    unfinished: list[tuple[str, int, list[Form]]] = []
    line = 1
    for token in _TOKEN.findall(text):
        if token in ("(", "'"):
            unfinished.append((token, line, forms))
            forms = [Form(Symbol("quote"), line)] if token == "'" else []
        elif token == ")":
            if not unfinished or unfinished[-1][0] != "(":
                raise ProgramError(line, "unexpected `)`")
            forms = _close(forms, *unfinished.pop()[1:])
        elif not token.isspace() and not token.startswith(";"):
            forms.append(Form(_atom(token, line), line))
        while unfinished and unfinished[-1][0] == "'" and len(forms) == 2:
            forms = _close(forms, *unfinished.pop()[1:])
        line += token.count("\n")
    if unfinished:
        token, line, _ = unfinished[-1]
        raise ProgramError(line, "this `(` is never closed" if token == "(" else "nothing to quote")
    return forms


def _close(items: list[Form], line: int, outer: list[Form]) -> list[Form]:
    outer.append(Form(items, line))
    return outer


def _atom(token: str, line: int) -> Atom:
    if token.startswith('"'):
        return _string(token, line)
    if token in _CONSTANTS:
        return _CONSTANTS[token]
    if _INTEGER.fullmatch(token):
        if len(token) > 100:  # Python refuses to convert very long ones
            raise ProgramError(line, "this integer has too many digits")
        return int(token)
    if _FLOAT.fullmatch(token):
        return float(token)
    if _NOT_A_NAME.match(token):
        raise ProgramError(line, f"the syntax {token!r} is not supported")
    return Symbol(token)


def _string(token: str, line: int) -> str:
    if token == '"':
        raise ProgramError(line, "this string is never closed")
    try:
        return re.sub(r"\\(.)", lambda match: _ESCAPES[match[1]], token[1:-1], flags=re.DOTALL)
    except KeyError as error:
        raise ProgramError(line, f"a backslash before {error} is not supported") from None
