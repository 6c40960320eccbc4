"""The primitives that are compiled inline. Their slow paths and errors go to the cold section.

The result of `+`, `-` or `*` on a float literal, or on another such result, stays unboxed in
d8-d15. A float that is passed, returned or stored is boxed on the heap.

A vector lives on the stack until the function that made it returns. Returning it from there,
raising it, or storing it in a pair or in something older is an error. A tail call that passes it
keeps the frame. The top level's vectors last for ever, so they may be stored anywhere. A clean-up
can make one only by calling a function.
"""

from .builder import Builder, Home
from .values import (
    ARGUMENT_REGISTERS,
    ARGUMENTS,
    EMPTY,
    FALSE,
    HEAP_NEXT,
    SIZES,
    TAG_BITS,
    TAG_MASK,
    UNSPECIFIED,
    Tag,
)

FLOAT_ARITHMETIC = {"+": "fadd", "-": "fsub", "*": "fmul"}
DIVISIONS = ("quotient", "remainder", "modulo")
INTEGER_CONDITIONS = {"<": "lt", ">": "gt", "=": "eq", "<=": "le", ">=": "ge"}
FLOAT_CONDITIONS = INTEGER_CONDITIONS | {"<": "mi", "<=": "ls"}  # false for a NaN

# From a vector's tagged word. Its owner is the x29 of the frame that holds it, so a vector with a
# higher owner lives longer.
LENGTH, OWNER, ITEMS = (offset - Tag.VECTOR for offset in (0, 8, 16))
FOREVER = "#-1"  # the owner of global variables, pairs, and the top level's vectors

CAR, CDR = (offset - Tag.PAIR for offset in (0, 8))
PAIR_FIELDS = {"car": CAR, "cdr": CDR, "set-car!": CAR, "set-cdr!": CDR}


def box(code: Builder, line: int) -> None:
    """Puts d0 on the heap, and its word in x0."""
    _allocate(code, SIZES[Tag.FLOAT], line)
    code.emit("str d0, [x9]", f"add x0, x9, #{Tag.FLOAT:d}")


def pass_arguments(code: Builder, homes: list[Home], line: int) -> None:
    with code.scope():
        # Boxing may collect, so it is all done before the first word leaves its home.
        for index, home in enumerate([_boxed(code, home, line) for home in homes]):
            if index < ARGUMENT_REGISTERS:
                code.fetch(f"x{index}", home)
            else:
                code.fetch("x11", home)
                code.access("str", "x11", "x28", ARGUMENTS + 8 * index)


def primitive(code: Builder, name: str, homes: list[Home], line: int) -> str:
    """Applies a primitive, and returns the register of its result."""
    floats = [home.is_float for home in homes]
    if name in FLOAT_ARITHMETIC and any(floats):
        _fetch_floats(code, name, homes, line)
        code.emit(f"{FLOAT_ARITHMETIC[name]} d0, d0, d1")
        return "d0"
    if name in FLOAT_CONDITIONS and all(floats):  # converting an integer could round it
        _fetch_floats(code, name, homes, line)
        code.emit("fcmp d0, d1")
        _boolean(code, FLOAT_CONDITIONS[name])
        return "x0"
    if name == "cons":
        _cons(code, homes, line)
        return "x0"
    pass_arguments(code, homes, line)
    if name in (*FLOAT_ARITHMETIC, *DIVISIONS, *INTEGER_CONDITIONS):
        _integer_operation(code, name, line)
    elif name in ("vector-length", "vector-ref", "vector-set!"):
        _vector_operation(code, name, line)
    elif name in PAIR_FIELDS:
        _pair_operation(code, name, line)
    elif name == "pair?":
        code.emit(f"and x9, x0, #{TAG_MASK}", f"cmp x9, #{Tag.PAIR:d}")
        _boolean(code, "eq")
    elif name == "null?":
        code.emit(f"cmp x0, #{EMPTY}")
        _boolean(code, "eq")
    else:
        code.request(name, len(homes), line)
    return "x0"


def make_vector(code: Builder, owner: str, line: int) -> None:
    """Allocates x0 items on the stack, and fills them with x1. An integer's word is 8 times it."""
    bad_length = code.failure("make-vector: expected a length, got", line, "x0")
    code.emit(f"tst x0, #{1 << 63 | TAG_MASK}", f"b.ne {bad_length}")
    code.emit("sub x9, sp, x0", "sub x9, x9, #16", "and x9, x9, #-16")
    code.check_stack("x9", line)
    code.emit("mov sp, x9")  # needs no unwind code, because the frame is found through x29
    code.emit(f"mov x10, {owner}", "stp x0, x10, [x9]", "add x10, x9, #16")
    fill, done = code.label(), code.label()
    code.emit(f"{fill}:", f"cbz x0, {done}", "sub x0, x0, #8", "str x1, [x10, x0]", f"b {fill}")
    code.emit(f"{done}:", f"add x0, x9, #{Tag.VECTOR:d}")


def branch_if_shorter_lived(code: Builder, register: str, target: str) -> None:
    """Branches if the register holds a vector that dies before the owner in x11."""
    safe = code.label()
    _branch_unless(code, register, Tag.VECTOR, safe)
    code.emit(f"ldur x9, [{register}, #{OWNER}]", "cmp x9, x11", f"b.lo {target}", f"{safe}:")


def forbid_escape(code: Builder, register: str, line: int) -> None:
    escapes = code.failure("a vector cannot outlive the call that made it", line)
    branch_if_shorter_lived(code, register, escapes)


def _allocate(code: Builder, size: int, line: int) -> None:
    """Leaves the address of new heap memory in x9. A collection leaves d0 alone."""
    retry, full = code.label(), code.label()
    code.emit(f"{retry}:", f"ldp x9, x10, [x28, #{HEAP_NEXT}]")
    code.constant("x0", size)
    code.emit("add x11, x9, x0", "cmp x11, x10", f"b.hi {full}", f"str x11, [x28, #{HEAP_NEXT}]")
    with code.cold(full):
        code.request("make-room", 1, line)
        code.emit(f"b {retry}")


def _boxed(code: Builder, home: Home, line: int) -> Home:
    if not home.is_float:
        return home
    code.fetch("d0", home)
    box(code, line)
    return code.keep("x0")


def _cons(code: Builder, homes: list[Home], line: int) -> None:
    """Makes a chain of pairs in one allocation. The last value is the last cdr."""
    code.emit(f"mov x11, {FOREVER}")
    for home in homes:
        if not home.is_float:
            code.fetch("x0", home)
            forbid_escape(code, "x0", line)
    *cars, cdr = (_boxed(code, home, line) for home in homes)
    _allocate(code, SIZES[Tag.PAIR] * len(cars), line)
    code.emit(f"add x0, x9, #{Tag.PAIR:d}")
    for car in cars:
        code.fetch("x10", car)
        code.emit(f"add x11, x9, #{16 + Tag.PAIR}", "stp x10, x11, [x9], #16")
    code.fetch("x11", cdr)
    code.emit("stur x11, [x9, #-8]")


def _pair_operation(code: Builder, name: str, line: int) -> None:
    not_a_pair = code.failure(f"{name}: expected a pair, got", line, "x0")
    _branch_unless(code, "x0", Tag.PAIR, not_a_pair)
    if name in ("car", "cdr"):
        code.emit(f"ldur x0, [x0, #{PAIR_FIELDS[name]}]")
    else:
        code.emit(f"mov x11, {FOREVER}")
        forbid_escape(code, "x1", line)
        code.emit(f"stur x1, [x0, #{PAIR_FIELDS[name]}]", f"mov x0, #{UNSPECIFIED}")


def _branch_unless(code: Builder, register: str, tag: Tag, target: str) -> None:
    code.emit(f"and x9, {register}, #{TAG_MASK}", f"cmp x9, #{tag:d}", f"b.ne {target}")


def _boolean(code: Builder, condition: str) -> None:
    code.emit(f"cset x9, {condition}", f"mov x0, #{FALSE}", f"orr x0, x0, x9, lsl #{TAG_BITS}")


def _fetch_floats(code: Builder, name: str, homes: list[Home], line: int) -> None:
    for register, home in zip(("d0", "d1"), homes, strict=True):
        if home.is_float:
            code.fetch(register, home)
            continue
        convert, done = code.label(), code.label()
        code.fetch("x0", home)
        _branch_unless(code, "x0", Tag.FLOAT, convert)
        code.emit(f"ldur {register}, [x0, #{-Tag.FLOAT}]", f"{done}:")
        with code.cold(convert):
            not_a_number = code.failure(f"{name}: expected a number, got", line, "x0")
            code.emit(f"cbnz x9, {not_a_number}", f"scvtf {register}, x0, #{TAG_BITS}", f"b {done}")


def _integer_operation(code: Builder, name: str, line: int) -> None:
    slow, done = code.label(), code.label()
    code.emit("orr x9, x0, x1", f"tst x9, #{TAG_MASK}", f"b.ne {slow}")
    if name in INTEGER_CONDITIONS:
        code.emit("cmp x0, x1")
        _boolean(code, INTEGER_CONDITIONS[name])
    elif name in DIVISIONS:  # negative operands and a zero divisor take the slow path
        code.emit("cmp x0, #0", "ccmp x1, #0, #4, ge", f"b.le {slow}", "sdiv x9, x0, x1")
        code.emit(f"lsl x0, x9, #{TAG_BITS}" if name == "quotient" else "msub x0, x9, x1, x0")
    elif name == "*":
        code.emit(f"asr x10, x1, #{TAG_BITS}", "mul x9, x0, x10", "smulh x10, x0, x10")
        code.emit("cmp x10, x9, asr #63", f"b.ne {slow}", "mov x0, x9")
    else:
        code.emit(f"{'adds' if name == '+' else 'subs'} x9, x0, x1", f"b.vs {slow}", "mov x0, x9")
    code.emit(f"{done}:")
    with code.cold(slow):  # such as boxed floats, overflow, or a wrong type
        code.request(name, 2, line)
        code.emit(f"b {done}")


def _vector_operation(code: Builder, name: str, line: int) -> None:
    not_a_vector = code.failure(f"{name}: expected a vector, got", line, "x0")
    _branch_unless(code, "x0", Tag.VECTOR, not_a_vector)
    if name == "vector-length":
        code.emit(f"ldur x0, [x0, #{LENGTH}]")
        return
    bad_index = code.failure(f"{name}: the vector has no index", line, "x1")
    _branch_unless(code, "x1", Tag.INTEGER, bad_index)
    code.emit(f"ldur x9, [x0, #{LENGTH}]", "cmp x1, x9", f"b.hs {bad_index}", "add x10, x0, x1")
    if name == "vector-ref":
        code.emit(f"ldur x0, [x10, #{ITEMS}]")
    else:
        code.emit(f"ldur x11, [x0, #{OWNER}]")
        forbid_escape(code, "x2", line)
        code.emit(f"stur x2, [x10, #{ITEMS}]", f"mov x0, #{UNSPECIFIED}")
