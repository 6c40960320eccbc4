"""Expands built-in procedures and quoted data into the few nodes of `tree`.

So a quoted list is built anew each time it is evaluated.
"""

from functools import reduce
from itertools import pairwise

from .forms import DOT
from .primitives import PROCEDURES
from .reader import Form, ProgramError
from .tree import Constant, If, Let, Node, Primitive, Variable
from .values import INTEGERS, MAX_ARGUMENTS

ARITHMETIC = ("+", "-", "*", "/")
COMPARISONS = ("<", ">", "=", "<=", ">=")
ARITIES = {
    **{name: (procedure.least, procedure.most) for name, procedure in PROCEDURES.items()},
    **{name: (0 if name in ("+", "*") else 1, MAX_ARGUMENTS) for name in ARITHMETIC},
    **dict.fromkeys(COMPARISONS, (2, MAX_ARGUMENTS)),
    **dict.fromkeys(("not", "zero?", "raise", "vector-length"), (1, 1)),
    **dict.fromkeys(("car", "cdr", "null?", "pair?"), (1, 1)),
    **dict.fromkeys(("cons", "set-car!", "set-cdr!"), (2, 2)),
    "list": (0, MAX_ARGUMENTS),
    "make-vector": (1, 2),
    "vector-ref": (2, 2),
    "vector-set!": (3, 3),
}


def constant_of(form: Form) -> Node:
    value = form.value
    if isinstance(value, list):
        if len(value) > 2 and value[-2].value == DOT:
            return Primitive(
                "cons", [constant_of(item) for item in (*value[:-2], value[-1])], form.line
            )
        return expand("list", [constant_of(item) for item in value], form.line)
    if value == DOT:
        raise ProgramError(form.line, "a dot must come before the last item of a list")
    if isinstance(value, int) and value not in INTEGERS:
        raise ProgramError(form.line, f"integer overflow: {value} does not fit in 61 bits")
    return Constant(value)


def expand(name: str, arguments: list[Node], line: int) -> Node:
    if name == "not":
        return If(arguments[0], Constant(False), Constant(True))
    if name == "zero?":
        return Primitive("=", [arguments[0], Constant(0)], line)
    if name == "list":  # in the tree, `cons` takes any number of cars before its cdr
        return Primitive("cons", [*arguments, Constant(())], line) if arguments else Constant(())
    if name == "make-vector" and len(arguments) == 1:
        arguments.append(Constant(0))
    if name in ARITHMETIC:
        if not arguments:
            return Constant(0 if name == "+" else 1)
        if len(arguments) == 1:
            factor = Constant(-1 if name == "-" else 1)  # 0 - x would lose the sign of -0.0
            return Primitive("/" if name == "/" else "*", [factor, *arguments], line)
        return reduce(lambda left, right: Primitive(name, [left, right], line), arguments)
    if name in COMPARISONS and len(arguments) > 2:
        bindings = [(Variable("operand"), argument) for argument in arguments]
        pairs = pairwise(variable for variable, _ in bindings)
        return Let(bindings, all_of([Primitive(name, list(pair), line) for pair in pairs]))
    return Primitive(name, arguments, line)


def all_of(tests: list[Node]) -> Node:
    return reduce(lambda rest, test: If(test, rest, Constant(False)), reversed(tests))


def either(first: Node, second: Node) -> Node:
    value = Variable("test")
    return Let([(value, first)], If(value, value, second))
