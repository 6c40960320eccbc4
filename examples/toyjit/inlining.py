"""Decides which calls are replaced by the body of their function.

A function is inlined if it has at most `MAX_NODES` nodes with all that it calls, has no guard or
clean-up, and makes no vector. A backtrace still names it.
"""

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
