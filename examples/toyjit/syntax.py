"""Turns a program's forms into a `tree`, with every name resolved in its scope.

A definition in a body can use those above it, and adjacent functions can call each other. Any
other use of a name that the body defines further down is refused. So are forms that are nested too
deeply for Python's recursion limit, which `__main__` raises to allow about 1,200 nested calls.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import groupby, takewhile
from typing import NamedTuple

from . import tree
from .expansions import ARITIES, all_of, constant_of, either, expand
from .forms import bindings_of, items_of, name_of, spliced, starts_with, variables_of
from .reader import Form, ProgramError, Symbol
from .tree import Begin, Constant, Function, If, Let, Node, Primitive, Variable
from .unsupported import complaint
from .values import MAX_ARGUMENTS, MAX_GLOBALS

MAX_COPIES = 100_000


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
        declared = [(form, *self.declare(form)) for form in spliced(forms)]
        top_level, steps = self.functions[0], []
        for form, function, body in declared:
            try:
                if function:
                    function.body = self.body(body, Scope(top_level).enter(function))
                else:
                    analyse = self.assign if starts_with(form, "define") else self.sequence
                    steps.append(analyse(body, Scope(top_level)))
            except RecursionError:
                raise ProgramError(form.line, "this form is nested too deeply") from None
        top_level.body = Begin([*steps, Constant(None)])
        return self.functions

    def declare(self, form: Form) -> tuple[Function | None, list[Form]]:
        """Enters the name that a top-level form defines, and returns what is left to analyse."""
        if not starts_with(form, "define"):
            return None, [form]
        target, function, body = _definition(form)
        name = name_of(target)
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
            return constant_of(form)
        head, *operands = items_of(form, "a function or keyword inside ()", 1)
        if isinstance(head.value, list):
            self.expression(head, scope)  # a `lambda` has a better complaint
        name = name_of(head)
        meaning = self.lookup(head, scope)
        if meaning is None and name in self.keywords:
            method, least, shape = self.keywords[name]
            items_of(form, f"({name} {shape})", 1 + least)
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
        return expand(name, arguments, form.line)

    def lookup(self, form: Form, scope: Scope) -> Variable | Function | int | None:
        """A local, a function or the index of a global. None stands for what is built in."""
        name = name_of(form)
        meaning = scope.names.get(name, self.globals.get(name))
        if meaning is None and name in scope.names:
            raise ProgramError(form.line, f"`{name}` is used before its definition; move that up")
        if meaning is None and name not in self.keywords and name not in ARITIES:
            raise ProgramError(form.line, complaint(name))
        return meaning

    def variable(self, form: Form, scope: Scope) -> Variable | tree.Global:
        meaning = self.lookup(form, scope)
        if isinstance(meaning, int):
            return tree.Global(name_of(form), meaning, form.line)
        if not isinstance(meaning, Variable):
            raise ProgramError(form.line, f"`{name_of(form)}` can be called, but is not a value")
        return meaning

    def body(self, forms: list[Form], scope: Scope) -> Node:
        """Definitions, and then expressions. Adjacent functions can call each other."""
        leading = takewhile(lambda form: starts_with(form, "define"), forms)
        definitions = [_definition(form) for form in leading]
        if not definitions:
            return self.sequence(forms, scope)
        if len(definitions) == len(forms):
            raise ProgramError(forms[-1].line, "a body needs an expression after its definitions")
        names = variables_of([definition.target for definition in definitions])
        scope = scope.declare({variable.name: None for variable in names})
        bindings = []
        for are_functions, run in groupby(definitions, lambda item: item.function is not None):
            if are_functions:
                scope = self.local_functions({f: body for _, f, body in run if f}, scope)
                continue
            for target, _, values in run:
                variable = Variable(name_of(target))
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
        return constant_of(forms[0])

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
            test, *body = items_of(clause, "(test body ...)", 1)
            if clause is clauses[-1] and starts_with(clause, "else"):
                node = self.sequence(items_of(clause, "(else body ...)", 2)[1:], scope)
            elif body:
                node = If(self.expression(test, scope), self.sequence(body, scope), node)
            else:
                node = either(self.expression(test, scope), node)
        return node

    def and_(self, forms: list[Form], scope: Scope) -> Node:
        return all_of([self.expression(form, scope) for form in forms] or [Constant(True)])

    def or_(self, forms: list[Form], scope: Scope) -> Node:
        tests = [self.expression(form, scope) for form in forms] or [Constant(False)]
        return reduce(lambda rest, test: either(test, rest), reversed(tests))

    def let(self, forms: list[Form], scope: Scope) -> Node:
        is_named = isinstance(forms[0].value, Symbol) and len(forms) > 2
        header, *body = forms[1:] if is_named else forms
        bindings = bindings_of(header)
        variables = variables_of([name for name, _ in bindings])
        values = [self.expression(value, scope) for _, value in bindings]
        if not is_named:
            inner = scope.bind(variables)
            return Let(list(zip(variables, values, strict=True)), self.body(body, inner))
        loop = Function(name_of(forms[0]), forms[0].line, variables)
        self.local_functions({loop: body}, scope)
        return _call(loop, values, loop.line)

    def let_star(self, forms: list[Form], scope: Scope) -> Node:
        bindings = []
        for name, value in bindings_of(forms[0]):
            variable = Variable(name_of(name))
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
        name, *clauses = items_of(forms[0], "(name (test body ...) ...)", 1)
        raised, ticket = Variable(name_of(name)), Variable("ticket")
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
    _, target, *body = items_of(form, "(define name value) or (define (name ...) body ...)", 3)
    if isinstance(target.value, list):
        target, *parameters = items_of(target, "(name parameter ...)", 1)
    elif len(body) == 1 and starts_with(body[0], "lambda"):
        _, header, *body = items_of(body[0], "(lambda (parameter ...) body ...)", 3)
        parameters = items_of(header, "a list of parameters")
    else:
        return Definition(target, None, body)
    return Definition(target, Function(name_of(target), form.line, variables_of(parameters)), body)


def _call(function: Function, arguments: list[Node], line: int) -> Node:
    count = len(function.parameters)
    _check_arity(function.name, len(arguments), count, count, line)
    if count + len(function.captured) > MAX_ARGUMENTS:
        raise ProgramError(line, f"`{function.name}` needs over {MAX_ARGUMENTS} arguments")
    return tree.Call(function, [*arguments, *function.captured], line)


def _check_arity(name: str, count: int, least: int, most: int, line: int) -> None:
    if not least <= count <= most:
        bound = least if count < least else most
        qualifier = "" if least == most else "at least " if count < least else "at most "
        noun = "argument" if bound == 1 else "arguments"
        raise ProgramError(line, f"`{name}` takes {qualifier}{bound} {noun}, but got {count}")
