"""Takes forms apart, and complains when one has the wrong shape."""

from collections.abc import Iterator

from .reader import Form, ProgramError, Symbol
from .tree import Variable

DOT = Symbol(".")


def spliced(forms: list[Form]) -> Iterator[Form]:
    """The top-level forms. A `begin` among them may hold definitions."""
    pending = forms[::-1]
    while pending:
        form = pending.pop()
        if starts_with(form, "begin"):
            pending += items_of(form, "(begin ...)")[:0:-1]
        else:
            yield form


def starts_with(form: Form, keyword: str) -> bool:
    items = form.value
    return isinstance(items, list) and bool(items) and items[0].value == Symbol(keyword)


def items_of(form: Form, shape: str, least: int = 0, most: int | None = None) -> list[Form]:
    items = form.value
    if not isinstance(items, list) or not least <= len(items) <= (most or len(items)):
        raise ProgramError(form.line, f"expected {shape}")
    return items


def name_of(form: Form) -> str:
    if not isinstance(form.value, Symbol):
        raise ProgramError(form.line, "expected a name")
    if form.value == DOT:
        raise ProgramError(form.line, "a dot is supported only in a quoted list")
    return form.value.name


def bindings_of(form: Form) -> list[list[Form]]:
    return [items_of(pair, "(name value)", 2, 2) for pair in items_of(form, "((name value) ...)")]


def variables_of(forms: list[Form]) -> list[Variable]:
    variables: dict[str, Variable] = {}
    for form in forms:
        name = name_of(form)
        if name in variables:
            raise ProgramError(form.line, f"`{name}` is bound twice")
        variables[name] = Variable(name)
    return list(variables.values())
