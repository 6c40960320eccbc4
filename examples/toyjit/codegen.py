"""Compiles the tree to instructions. Frames come later, once their size is known."""

import struct

from . import operations, tree
from .builder import Builder, Home
from .frame import Exit, Routine
from .inlining import can_inline
from .reader import Atom, ProgramError
from .tree import Function, Node, Variable
from .values import FALSE, GLOBALS, SPECIALS, TAG_BITS, UNDEFINED, Objects


def generate(functions: list[Function], objects: Objects, file: str) -> list[Routine]:
    labels = {function: f"f{index}" for index, function in enumerate(functions)}
    routines = []
    for function in functions:
        try:
            code = Builder(function, labels[function], objects, file)
            routines += _Generator(function, labels, code).routines()
        except RecursionError:
            raise ProgramError(function.line, f"{function.name} is nested too deeply") from None
    return routines


class _Generator:
    def __init__(self, function: Function, labels: dict[Function, str], code: Builder) -> None:
        self.function = function
        self.labels = labels
        self.code = code
        self.homes: dict[Variable, Home] = {}

    def routines(self) -> list[Routine]:
        function = self.function
        self.code.check_stack("sp", function.line)
        for index, variable in enumerate(function.parameters + function.captured):
            self.homes[variable] = self.code.parameter(index)
        self.evaluate(function.body, tail=True)
        return self.code.routines

    def evaluate(self, node: Node, tail: bool = False) -> str:
        """Returns where the value is: d0 if it is sure to be a float, and otherwise x0.

        In tail position the code leaves the function instead, each branch by its own epilog.
        """
        match node:
            case tree.Begin(steps):
                for step in steps[:-1]:
                    self.evaluate(step)
                return self.evaluate(steps[-1], tail)
            case tree.Let(bindings, body):
                with self.code.scope():
                    for variable, value in bindings:
                        self.homes[variable] = self.hold(value)
                    return self.evaluate(body, tail)
            case tree.If():
                self.branch(node, tail)
            case tree.Guard():
                self.guard(node, tail)
            case tree.Call(function) if not can_inline(function):
                self.call(node, tail)
            case _:
                register = self.compute(node)
                if not tail:
                    return register
                self.as_word(register)
                self.leave()
        return "x0"

    def compute(self, node: Node) -> str:
        """Evaluates a node that has no tail position inside it."""
        code = self.code
        match node:
            case Variable():
                return self.fetch(self.homes[node])
            case tree.Constant(value):
                return self.constant(value)
            case tree.Global(name, index, line):
                undefined = code.failure(f"`{name}` is used before its definition", line)
                code.access("ldr", "x0", "x28", GLOBALS + 8 * index)
                code.emit(f"cmp x0, #{UNDEFINED}", f"b.eq {undefined}")
            case tree.Assign(target, assigned):
                self.as_word(self.evaluate(assigned))
                code.emit(f"mov x11, {operations.FOREVER}")
                operations.forbid_escape(code, "x0", target.line)
                code.access("str", "x0", "x28", GLOBALS + 8 * target.index)
                code.objects.globals.add(GLOBALS + 8 * target.index)
                self.constant(None)
            case tree.Primitive(name, arguments, line):
                with code.scope():
                    homes = [self.hold(argument) for argument in arguments]
                    if name != "make-vector":
                        return operations.primitive(code, name, homes, line)
                    operations.pass_arguments(code, homes, line)
                    owner = operations.FOREVER if self.function.is_top_level else "x29"
                    operations.make_vector(code, owner, line)
            case tree.Call():
                return self.inline(node)
            case tree.Protect():
                return self.protect(node)
        return "x0"

    def constant(self, value: Atom | tuple[()] | None) -> str:
        if isinstance(value, float):
            self.code.constant("x9", int.from_bytes(struct.pack("<d", value), "little"))
            self.code.emit("fmov d0, x9")
            return "d0"
        if value is None or isinstance(value, bool | tuple):
            self.code.constant("x0", SPECIALS[value])
        elif isinstance(value, int):
            self.code.constant("x0", value << TAG_BITS)
        else:
            self.code.constant("x0", self.code.objects.word(value))
        return "x0"

    def hold(self, node: Node) -> Home:
        """Evaluates a node into a place that survives calls."""
        if isinstance(node, Variable):
            return self.homes[node]
        return self.code.keep(self.evaluate(node))

    def fetch(self, home: Home) -> str:
        register = "d0" if home.is_float else "x0"
        self.code.fetch(register, home)
        return register

    def as_word(self, register: str) -> None:
        if register == "d0":
            operations.box(self.code, self.function.line)

    def leave(self) -> None:
        if self.function.makes_vectors:
            self.code.emit("add x11, x29, #1")  # an owner that just outlives this frame
            operations.forbid_escape(self.code, "x0", self.function.line)
        self.code.emit(Exit("ret"))

    def arm(self, node: Node, tail: bool, join: str) -> None:
        """One of several paths that meet at `join`, unless they leave the function."""
        register = self.evaluate(node, tail)
        if not tail:
            self.as_word(register)
            self.code.emit(f"b {join}")

    def branch(self, node: tree.If, tail: bool) -> None:
        code = self.code
        otherwise, join = code.label(), code.label()
        self.as_word(self.evaluate(node.test))
        code.emit(f"cmp x0, #{FALSE}", f"b.eq {otherwise}")
        self.arm(node.then, tail, join)
        code.emit(f"{otherwise}:")
        self.as_word(self.evaluate(node.otherwise, tail))
        code.emit(f"{join}:")

    def call(self, node: tree.Call, tail: bool) -> None:
        code, target = self.code, self.labels[node.function]
        with code.scope():
            homes = [self.hold(argument) for argument in node.arguments]
            if not tail:
                operations.pass_arguments(code, homes, node.line)
                code.call(target, node.line)
                return
            if self.function.makes_vectors:
                self.call_if_frame_is_needed(homes, target, node.line)
            operations.pass_arguments(code, homes, node.line)
            code.emit(Exit(f"b {target}"))

    def inline(self, node: tree.Call) -> str:
        caller, callee = self.function, node.function
        with self.code.scope():
            homes = [self.hold(argument) for argument in node.arguments]
            self.homes.update(zip(callee.parameters + callee.captured, homes, strict=True))
            with self.code.inlined(callee.name, node.line):
                self.function = callee
                register = self.evaluate(callee.body)
                self.function = caller
        return register

    def call_if_frame_is_needed(self, homes: list[Home], target: str, line: int) -> None:
        """A tail call must not free the frame if an argument is one of its vectors."""
        code, words = self.code, [home for home in homes if not home.is_float]
        if not words:
            return
        keep_frame = code.label()
        code.emit("add x11, x29, #1")
        for home in words:
            operations.branch_if_shorter_lived(code, self.fetch(home), keep_frame)
        with code.cold(keep_frame):
            operations.pass_arguments(code, homes, line)
            code.call(target, line)
            self.leave()

    def guard(self, node: tree.Guard, tail: bool) -> None:
        """Entering a guard costs no instruction: the tables hold all that a raise needs."""
        code = self.code
        landing_pad, join = code.label(), code.label()
        with code.protected(landing_pad):
            self.as_word(self.evaluate(node.body))
        if tail:
            self.leave()
        code.emit(f"{join}:")
        with code.cold(landing_pad), code.scope():
            self.homes[node.raised], self.homes[node.ticket] = code.keep("x0"), code.keep("x1")
            self.arm(node.handler, tail, join)

    def protect(self, node: tree.Protect) -> str:
        """The clean-up is compiled once, as a funclet that both ways out of the body call."""
        code = self.code
        landing_pad, funclet = code.label(), code.label()
        with code.protected(landing_pad):
            self.as_word(self.evaluate(node.body))
        # Both ways fill the same two homes, so a raised value moves like any other.
        with code.cold(landing_pad), code.scope():
            raised_and_ticket = [code.keep("x0"), code.keep("x1")]
            code.call(funclet, node.line)
            operations.primitive(code, "reraise", raised_and_ticket, node.line)
            code.emit("brk #1")
        with code.scope():
            result, _ = code.keep("x0"), code.keep("xzr")
            with code.funclet(funclet):
                code.check_stack("sp", node.line)
                self.evaluate(node.cleanup)
                code.emit(Exit("ret"))
            code.call(funclet, node.line)
            return self.fetch(result)
