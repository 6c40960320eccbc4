"""Decides which calls are replaced by the body of their function."""

from .tree import Assign, Begin, Call, Constant, Function, Global, If, Let, Primitive, Variable

MAX_NODES = 12


def can_inline(function: Function) -> bool:
    """Whether a function is small, with all that it calls, and needs no frame of its own.

    A recursive function never is. No call is left in an inlined body, so no tail call is lost.
    """
    pending = [function.body]
    for _ in range(MAX_NODES):
        match pending.pop():
            case Variable() | Constant() | Global():
                pass
            case Assign(_, value):
                pending.append(value)
            case If(test, then, otherwise):
                pending += [test, then, otherwise]
            case Let(bindings, body):
                pending += [*(value for _, value in bindings), body]
            case Begin(steps):
                pending += steps
            case Call(callee, arguments):
                pending += [*arguments, callee.body]
            case Primitive(name, arguments) if name != "make-vector":
                pending += arguments
            case _:
                return False
        if not pending:
            return True
    return False
