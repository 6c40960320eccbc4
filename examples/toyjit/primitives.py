"""The procedures that the runtime does in Python, and the slow paths of arithmetic.

Showing a circular list, or a value that is nested deeper than `MAX_DEPTH`, is an error.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .reader import Symbol
from .values import MAX_ARGUMENTS, ErrorObject

MAX_DEPTH = 100


class Vector(NamedTuple):
    address: int
    items: Callable[[], list[Any]]


class Pair(NamedTuple):
    address: int
    items: Callable[[], list[Any]]  # the car and the cdr


class SchemeError(Exception):
    """Asks the runtime to raise an error object, with a message and any irritants."""


def show(value: object, depth: int = 0) -> str:
    if depth > MAX_DEPTH:
        raise SchemeError("cannot show a value that is circular or this deep")
    match value:
        case bool():
            return "#t" if value else "#f"
        case float() if not math.isfinite(value):
            return f"{value:+}.0"
        case float():
            return repr(value).replace("e+", "e").replace("e-0", "e-")
        case Symbol(name):
            return name
        case ErrorObject(message, irritants):
            return " ".join([message, *irritants])
        case Vector(_, items):
            return f"#({' '.join(show(item, depth + 1) for item in items())})"
        case Pair():
            return _show_list(value, depth)
        case None:
            return "#<unspecified>"
    return str(value)


def _show_list(rest: object, depth: int) -> str:
    cars: dict[int, str] = {}
    while isinstance(rest, Pair):
        address, (car, rest) = rest.address, rest.items()
        if address in cars:
            raise SchemeError("cannot show a circular list")
        cars[address] = show(car, depth + 1)
    tail = "" if rest == () else f" . {show(rest, depth + 1)}"
    return f"({' '.join(cars.values())}{tail})"


def _print(text: str) -> None:
    sys.stdout.write(text)


def _error(*parts: object) -> None:
    raise SchemeError(*map(show, parts))


def _message(error: object) -> str:
    if not isinstance(error, ErrorObject):
        raise SchemeError(f"error-object-message: expected an error, got {show(error)}")
    return error.message


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, float) and value.is_integer())


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, Vector | Pair) and isinstance(b, Vector | Pair):
        return a.address == b.address
    return repr(a) == repr(b)  # unlike ==, this keeps 1, 1.0 and #t apart


def _divide(a: float, b: float) -> float:
    if isinstance(a, float) or isinstance(b, float):
        return a / b if b else a * math.copysign(math.inf, b)
    if a % b:
        raise SchemeError(f"/: fractions such as {a}/{b} are not supported")
    return a // b


def _remainder(a: float, b: float) -> float:
    return abs(a) % abs(b) * (-1 if a < 0 else 1)


class Procedure(NamedTuple):
    run: Callable[..., object]
    least: int
    most: int


def _numeric(name: str, run: Callable[..., object], count: int, whole: bool = False) -> Procedure:
    accepts, kind = (_is_integer, "an integer") if whole else (_is_number, "a number")

    def checked(*arguments: object) -> object:
        for argument in arguments:
            if not accepts(argument):
                raise SchemeError(f"{name}: expected {kind}, got {show(argument)}")
        try:
            return run(*arguments)
        except ZeroDivisionError:
            raise SchemeError(f"{name}: division by zero") from None

    return Procedure(checked, count, count)


def _extreme(name: str, pick: Callable[[tuple[float, ...]], float]) -> Procedure:
    def run(*numbers: float) -> float:  # one float makes the result a float
        return float(pick(numbers)) if float in map(type, numbers) else pick(numbers)

    return _numeric(name, run, 1)._replace(most=MAX_ARGUMENTS)


_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
    "<=": operator.le,
    ">=": operator.ge,
}

PROCEDURES = {
    **{name: _numeric(name, run, 2) for name, run in _OPERATORS.items()},
    "quotient": _numeric("quotient", lambda a, b: (a - _remainder(a, b)) // b, 2, whole=True),
    "remainder": _numeric("remainder", _remainder, 2, whole=True),
    "modulo": _numeric("modulo", operator.mod, 2, whole=True),
    "abs": _numeric("abs", abs, 1),
    "min": _extreme("min", min),
    "max": _extreme("max", max),
    "even?": _numeric("even?", lambda n: n % 2 == 0, 1, whole=True),
    "odd?": _numeric("odd?", lambda n: n % 2 == 1, 1, whole=True),
    "eq?": Procedure(_is_same, 2, 2),
    "eqv?": Procedure(_is_same, 2, 2),
    "number?": Procedure(_is_number, 1, 1),
    "integer?": Procedure(_is_integer, 1, 1),
    "string?": Procedure(lambda value: isinstance(value, str), 1, 1),
    "symbol?": Procedure(lambda value: isinstance(value, Symbol), 1, 1),
    "error-object?": Procedure(lambda value: isinstance(value, ErrorObject), 1, 1),
    "error-object-message": Procedure(_message, 1, 1),
    "error": Procedure(_error, 1, MAX_ARGUMENTS),
    "display": Procedure(lambda value: _print(show(value)), 1, 1),
    "newline": Procedure(lambda: _print("\n"), 0, 0),
}
