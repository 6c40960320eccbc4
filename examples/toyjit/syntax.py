"""Checks forms, resolves their names, and expands them into the few nodes of `tree`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from . import tree
from .primitives import PROCEDURES
from .reader import Form, ProgramError, Symbol
from .tree import Begin, Constant, Function, If, Let, Node, Primitive, Variable
from .unsupported import complaint
from .values import INTEGERS, MAX_ARGUMENTS, MAX_GLOBALS

MAX_COPIES = 100_000
DOT = Symbol(".")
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


@dataclass(frozen=True)
class Scope:
    function: Function
    # None is a name that the body defines further down. It already hides any outer one.
    names: dict[str, Variable | Function | None] = field(default_factory=dict)
    variables: tuple[Variable, ...] = ()  # the shadowed ones too
    in_cleanup: bool = False
    copies: int = 1

    def bind(self, variables: list[Variable]) -> "Scope":
        names = self.names | {variable.name: variable for variable in variables}
        return replace(self, names=names, variables=(*self.variables, *variables))

    def declare(self, names: Mapping[str, Function | None]) -> "Scope":
        return replace(self, names={**self.names, **names})

    def enter(self, function: Function) -> "Scope":
        """The scope of the body of a function that is defined here."""
        return Scope(function, self.names, self.variables).bind(function.parameters)


class Definition(NamedTuple):
    target: Form
    function: Function | None
    body: list[Form]  # of the function, or the variable's value


def analyse(forms: list[Form]) -> list[Function]:
    """The functions of a program. The first one is its top level."""
    return _Analyser().program(forms)


class _Analyser:
    def __init__(self) -> None:
        self.functions = [Function("top level", 1, is_top_level=True)]
        self.globals: dict[str, Function | int] = {}
        # Each keyword's method, least number of operands, and the shape to show in a complaint.
        self.keywords: dict[str, tuple[Callable[[list[Form], Scope], Node], int, str]] = {
            "quote": (self.quote, 1, "datum"),
            "if": (self.if_, 2, "test then [otherwise]"),
            "when": (self.when, 2, "test body ..."),
            "unless": (self.unless, 2, "test body ..."),
            "cond": (self.cond, 1, "(test body ...) ..."),
            "and": (self.and_, 0, "test ..."),
            "or": (self.or_, 0, "test ..."),
            "begin": (self.sequence, 1, "body ..."),
            "let": (self.let, 2, "[name] ((name value) ...) body ..."),
            "let*": (self.let_star, 2, "((name value) ...) body ..."),
            "set!": (self.assign, 2, "name value"),
            "guard": (self.guard, 2, "(name (test body ...) ...) body ..."),
            "unwind-protect": (self.protect, 2, "body clean-up ..."),
            "unroll": (self.unroll, 2, "count body ..."),
        }

    def program(self, forms: list[Form]) -> list[Function]:
        # Everything is declared before any body is read, so the order of functions is free.
        declared = [(form, *self.declare(form)) for form in _spliced(forms)]
        top_level, steps = self.functions[0], []
        for form, function, body in declared:
            try:
                if function:
                    function.body = self.body(body, Scope(top_level).enter(function))
                else:
                    analyse = self.assign if _starts_with(form, "define") else self.sequence
                    steps.append(analyse(body, Scope(top_level)))
            except RecursionError:
                raise ProgramError(form.line, "this form is nested too deeply") from None
        top_level.body = Begin([*steps, Constant(None)])
        return self.functions

    def declare(self, form: Form) -> tuple[Function | None, list[Form]]:
        """Enters the name that a top-level form defines, and returns what is left to analyse."""
        if not _starts_with(form, "define"):
            return None, [form]
        target, function, body = _definition(form)
        name = _name(target)
        if name in self.globals and (function or isinstance(self.globals[name], Function)):
            raise ProgramError(form.line, f"`{name}` is defined twice")
        if len(self.globals) == MAX_GLOBALS:
            raise ProgramError(form.line, f"a program has at most {MAX_GLOBALS} definitions")
        self.globals.setdefault(name, function or len(self.globals))
        if function:
            self.functions.append(function)
            return function, body
        return None, [target, *body]

    def expression(self, form: Form, scope: Scope) -> Node:
        if isinstance(form.value, Symbol):
            return self.variable(form, scope)
        if not isinstance(form.value, list):
            return _datum(form)
        head, *operands = _items(form, "a function or keyword inside ()", 1)
        if isinstance(head.value, list):
            self.expression(head, scope)  # a `lambda` has a better complaint
        name = _name(head)
        meaning = self.lookup(head, scope)
        if meaning is None and name in self.keywords:
            method, least, shape = self.keywords[name]
            _items(form, f"({name} {shape})", 1 + least)
            return method(operands, scope)
        if isinstance(meaning, Variable | int):
            raise ProgramError(form.line, f"`{name}` is a variable, and cannot be called")
        arguments = [self.expression(operand, scope) for operand in operands]
        if meaning:
            return _call(meaning, arguments, form.line)
        _check_arity(name, len(arguments), *ARITIES[name], form.line)
        if name == "make-vector":
            if scope.in_cleanup:  # a funclet has no frame pointer of its own
                raise ProgramError(form.line, "a clean-up cannot make a vector; call a function")
            scope.function.makes_vectors = True
        return _primitive(name, arguments, form.line)

    def lookup(self, form: Form, scope: Scope) -> Variable | Function | int | None:
        """A local, a function or the index of a global. None stands for what is built in."""
        name = _name(form)
        meaning = scope.names.get(name, self.globals.get(name))
        if meaning is None and name in scope.names:
            raise ProgramError(form.line, f"`{name}` is used before its definition; move that up")
        if meaning is None and name not in self.keywords and name not in ARITIES:
            raise ProgramError(form.line, complaint(name))
        return meaning

    def variable(self, form: Form, scope: Scope) -> Variable | tree.Global:
        meaning = self.lookup(form, scope)
        if isinstance(meaning, int):
            return tree.Global(_name(form), meaning, form.line)
        if not isinstance(meaning, Variable):
            raise ProgramError(form.line, f"`{_name(form)}` can be called, but is not a value")
        return meaning

    def body(self, forms: list[Form], scope: Scope) -> Node:
        """Definitions, and then expressions. Adjacent functions can call each other."""
        leading = takewhile(lambda form: _starts_with(form, "define"), forms)
        definitions = [_definition(form) for form in leading]
        if not definitions:
            return self.sequence(forms, scope)
        if len(definitions) == len(forms):
            raise ProgramError(forms[-1].line, "a body needs an expression after its definitions")
        names = _variables([definition.target for definition in definitions])
        scope = scope.declare({variable.name: None for variable in names})
        bindings = []
        for are_functions, run in groupby(definitions, lambda item: item.function is not None):
            if are_functions:
                scope = self.local_functions({f: body for _, f, body in run if f}, scope)
                continue
            for target, _, values in run:
                variable = Variable(_name(target))
                bindings.append((variable, self.value(variable.name, values, scope)))
                scope = scope.bind([variable])
        return Let(bindings, self.sequence(forms[len(definitions) :], scope))

    def local_functions(self, bodies: dict[Function, list[Form]], scope: Scope) -> Scope:
        """Returns the scope that knows them. Each call passes them the locals around them."""
        scope = scope.declare({function.name: function for function in bodies})
        for function in bodies:
            function.captured = list(scope.variables)
            self.functions.append(function)
        for function, body in bodies.items():
            function.body = self.body(body, scope.enter(function))
        return scope

    def value(self, name: str, forms: list[Form], scope: Scope) -> Node:
        if len(forms) > 1:
            raise ProgramError(forms[1].line, f"`{name}` takes one value")
        return self.expression(forms[0], scope)

    def sequence(self, forms: list[Form], scope: Scope) -> Node:
        return Begin([self.expression(form, scope) for form in forms])

    def quote(self, forms: list[Form], scope: Scope) -> Node:
        if len(forms) > 1:
            raise ProgramError(forms[1].line, "`quote` takes one datum")
        return _datum(forms[0])

    def if_(self, forms: list[Form], scope: Scope) -> Node:
        if len(forms) > 3:
            raise ProgramError(forms[3].line, "`if` has at most two branches")
        test, then, *otherwise = (self.expression(form, scope) for form in forms)
        return If(test, then, otherwise[0] if otherwise else Constant(None))

    def when(self, forms: list[Form], scope: Scope) -> Node:
        return If(self.expression(forms[0], scope), self.sequence(forms[1:], scope), Constant(None))

    def unless(self, forms: list[Form], scope: Scope) -> Node:
        return If(self.expression(forms[0], scope), Constant(None), self.sequence(forms[1:], scope))

    def cond(self, clauses: list[Form], scope: Scope, fallback: Node | None = None) -> Node:
        node = fallback or Constant(None)
        for clause in reversed(clauses):
            test, *body = _items(clause, "(test body ...)", 1)
            if clause is clauses[-1] and _starts_with(clause, "else"):
                node = self.sequence(_items(clause, "(else body ...)", 2)[1:], scope)
            elif body:
                node = If(self.expression(test, scope), self.sequence(body, scope), node)
            else:
                node = _either(self.expression(test, scope), node)
        return node

    def and_(self, forms: list[Form], scope: Scope) -> Node:
        return _all([self.expression(form, scope) for form in forms] or [Constant(True)])

    def or_(self, forms: list[Form], scope: Scope) -> Node:
        tests = [self.expression(form, scope) for form in forms] or [Constant(False)]
        return reduce(lambda rest, test: _either(test, rest), reversed(tests))

    def let(self, forms: list[Form], scope: Scope) -> Node:
        is_named = isinstance(forms[0].value, Symbol) and len(forms) > 2
        header, *body = forms[1:] if is_named else forms
        bindings = _bindings(header)
        variables = _variables([name for name, _ in bindings])
        values = [self.expression(value, scope) for _, value in bindings]
        if not is_named:
            inner = scope.bind(variables)
            return Let(list(zip(variables, values, strict=True)), self.body(body, inner))
        loop = Function(_name(forms[0]), forms[0].line, variables)
        self.local_functions({loop: body}, scope)
        return _call(loop, values, loop.line)

    def let_star(self, forms: list[Form], scope: Scope) -> Node:
        bindings = []
        for name, value in _bindings(forms[0]):
            variable = Variable(_name(name))
            bindings.append((variable, self.expression(value, scope)))
            scope = scope.bind([variable])
        return Let(bindings, self.body(forms[1:], scope))

    def assign(self, forms: list[Form], scope: Scope) -> Node:
        target = self.variable(forms[0], scope)
        if isinstance(target, Variable):
            cause = f"`set!` is supported only on globals; define `{target.name}` at top level"
            raise ProgramError(forms[0].line, cause)
        return tree.Assign(target, self.value(target.name, forms[1:], scope))

    def guard(self, forms: list[Form], scope: Scope) -> Node:
        name, *clauses = _items(forms[0], "(name (test body ...) ...)", 1)
        raised, ticket = Variable(_name(name)), Variable("ticket")
        reraise = Primitive("reraise", [raised, ticket], name.line)
        handler = self.cond(clauses, scope.bind([raised]), reraise)
        return tree.Guard(self.body(forms[1:], scope), raised, ticket, handler)

    def protect(self, forms: list[Form], scope: Scope) -> Node:
        scope.function.has_funclets = True
        body = self.expression(forms[0], scope)
        cleanup = self.body(forms[1:], replace(scope, in_cleanup=True))
        return tree.Protect(body, cleanup, forms[1].line)

    def unroll(self, forms: list[Form], scope: Scope) -> Node:
        count = forms[0].value
        if type(count) is not int or not 0 < count * scope.copies <= MAX_COPIES:
            raise ProgramError(forms[0].line, f"`unroll` makes from 1 to {MAX_COPIES} copies")
        return Begin([self.body(forms[1:], replace(scope, copies=count * scope.copies))] * count)


def _definition(form: Form) -> Definition:
    _, target, *body = _items(form, "(define name value) or (define (name ...) body ...)", 3)
    if isinstance(target.value, list):
        target, *parameters = _items(target, "(name parameter ...)", 1)
    elif len(body) == 1 and _starts_with(body[0], "lambda"):
        _, header, *body = _items(body[0], "(lambda (parameter ...) body ...)", 3)
        parameters = _items(header, "a list of parameters")
    else:
        return Definition(target, None, body)
    return Definition(target, Function(_name(target), form.line, _variables(parameters)), body)


def _datum(form: Form) -> Node:
    value = form.value
    if isinstance(value, list):
        if len(value) > 2 and value[-2].value == DOT:
            return Primitive("cons", [_datum(item) for item in (*value[:-2], value[-1])], form.line)
        return _primitive("list", [_datum(item) for item in value], form.line)
    if value == DOT:
        raise ProgramError(form.line, "a dot must come before the last item of a list")
    if isinstance(value, int) and value not in INTEGERS:
        raise ProgramError(form.line, f"integer overflow: {value} does not fit in 61 bits")
    return Constant(value)


def _call(function: Function, arguments: list[Node], line: int) -> Node:
    count = len(function.parameters)
    _check_arity(function.name, len(arguments), count, count, line)
    if count + len(function.captured) > MAX_ARGUMENTS:
        raise ProgramError(line, f"`{function.name}` needs over {MAX_ARGUMENTS} arguments")
    return tree.Call(function, [*arguments, *function.captured], line)


def _primitive(name: str, arguments: list[Node], line: int) -> Node:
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
        return Let(bindings, _all([Primitive(name, list(pair), line) for pair in pairs]))
    return Primitive(name, arguments, line)


def _all(tests: list[Node]) -> Node:
    return reduce(lambda rest, test: If(test, rest, Constant(False)), reversed(tests))


def _either(first: Node, second: Node) -> Node:
    value = Variable("test")
    return Let([(value, first)], If(value, value, second))


def _check_arity(name: str, count: int, least: int, most: int, line: int) -> None:
    if not least <= count <= most:
        bound = least if count < least else most
        qualifier = "" if least == most else "at least " if count < least else "at most "
        noun = "argument" if bound == 1 else "arguments"
        raise ProgramError(line, f"`{name}` takes {qualifier}{bound} {noun}, but got {count}")


def _spliced(forms: list[Form]) -> Iterator[Form]:
    """The top-level forms. A `begin` among them may hold definitions."""
    pending = forms[::-1]
    while pending:
        form = pending.pop()
        if _starts_with(form, "begin"):
            pending += _items(form, "(begin ...)")[:0:-1]
        else:
            yield form


def _starts_with(form: Form, keyword: str) -> bool:
    items = form.value
    return isinstance(items, list) and bool(items) and items[0].value == Symbol(keyword)


def _items(form: Form, shape: str, least: int = 0, most: int | None = None) -> list[Form]:
    items = form.value
    if not isinstance(items, list) or not least <= len(items) <= (most or len(items)):
        raise ProgramError(form.line, f"expected {shape}")
    return items


def _name(form: Form) -> str:
    if not isinstance(form.value, Symbol):
        raise ProgramError(form.line, "expected a name")
    if form.value == DOT:
        raise ProgramError(form.line, "a dot is supported only in a quoted list")
    return form.value.name


def _bindings(form: Form) -> list[list[Form]]:
    return [_items(pair, "(name value)", 2, 2) for pair in _items(form, "((name value) ...)")]


def _variables(forms: list[Form]) -> list[Variable]:
    variables: dict[str, Variable] = {}
    for form in forms:
        name = _name(form)
        if name in variables:
            raise ProgramError(form.line, f"`{name}` is bound twice")
        variables[name] = Variable(name)
    return list(variables.values())
