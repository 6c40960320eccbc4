"""ARM64 functions that two real JIT compilers make of seeded random programs.

Each corpus is the bytes of an ELF file whose `.eh_frame` is the compiler's own, and whose section
addresses are those of loaded code. `python -m tests.support.jit_corpora FOLDER` writes them all.
"""

import io
import itertools
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tests.native import linux
from tests.support import judges

TRIPLE = "aarch64-unknown-linux-gnu"


def corpora():
    """Each corpus by its name. The large code model is llvmlite's default."""
    return {
        "llvmlite-O0": llvmlite(0),
        "llvmlite-O1": llvmlite(1, code_model="large"),
        "llvmlite-O2": llvmlite(2),
        "llvmlite-O3": llvmlite(3, code_model="large"),
        "cranelift-none": cranelift("none"),
        "cranelift-speed": cranelift("speed"),
    }


def llvmlite(level, count=100, code_model="small"):
    """Compiled at this optimisation level, and linked by lld so that calls have their targets."""
    from llvmlite import binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(TRIPLE)
    machine = target.create_target_machine(opt=level, reloc="static", codemodel=code_model)
    functions = [_IrFunction(f"f{n}", random.Random(f"{level} {n}")).text for n in range(count)]
    module = llvm.parse_assembly("\n".join([_DECLARATIONS, *functions]))
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    module.verify()
    if level:
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(level))
        passes.getModulePassManager().run(module, passes)
    return _linked(machine.emit_object(module))


def _linked(unlinked):
    symbols = ELFFile(io.BytesIO(unlinked)).get_section_by_name(".symtab").iter_symbols()
    missing = [s.name for s in symbols if s.name and s["st_shndx"] == "SHN_UNDEF"]
    runtime = [f"--defsym={name}={0x10_0000 + 16 * n}" for n, name in enumerate(missing)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jit.o").write_bytes(unlinked)
        command = [judges.tool("ld.lld-22"), "--entry=f0", *runtime, "jit.o", "-o", "jit"]
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "jit").read_bytes()


_WIDE = 14  # arguments, so that six go on the stack
_DECLARATIONS = f"""
declare i64 @integer(i64, i64)
declare double @real(double)
declare void @use(ptr)
declare void @fail(i64) noreturn cold
declare i64 @wide({", ".join(["i64"] * _WIDE)})
declare tailcc i64 @wide_tail({", ".join(["i64"] * _WIDE)})
declare tailcc i64 @narrow_tail(i64, i64)
declare i32 @personality(...)
declare ptr @begin_catch(ptr) nounwind
"""
_SIGNING = '"sign-return-address"="{}" "sign-return-address-key"="{}"'
# A function gets one choice from each row.
_ATTRIBUTES = [
    ['"frame-pointer"="none"', '"frame-pointer"="non-leaf"', '"frame-pointer"="all"'],
    ["", "", _SIGNING.format("non-leaf", "a_key"), _SIGNING.format("all", "b_key")],
    ["", '"target-features"="+v8.5a"'],
    ["", "", '"branch-target-enforcement"'],
    ["", '"probe-stack"="inline-asm"'],
    ["", "", "", "optsize", "sspstrong"],
]


class _IrFunction:
    """LLVM IR whose variables are stack slots, which the optimiser moves into registers."""

    def __init__(self, name, rng):
        self.rng, self.lines, self.numbers = rng, [], itertools.count()
        self.convention = rng.choice(["ccc"] * 5 + ["fastcc", "tailcc"])
        self.integers = [f"%i{n}" for n in range(rng.choice([2, 3, 6, 12]))]
        self.reals = [f"%d{n}" for n in range(rng.choice([1, 2, 9]))]
        arguments = [f"%a{n}" for n in range(rng.choice([2, 2, 4, 11]))]
        self.declare(arguments)
        self.block(depth=2)
        self.leave()
        attributes = " ".join(rng.choice(row) for row in _ATTRIBUTES)
        parameters = ", ".join(f"i64 {argument}" for argument in arguments)
        head = f"define {self.convention} i64 @{name}({parameters}, double %real, ptr %memory)"
        body = "\n".join(self.lines)
        self.text = f"{head} uwtable {attributes} personality ptr @personality {{\n{body}\n}}"

    def declare(self, arguments):
        for variable, argument in zip(self.integers, itertools.cycle(arguments)):
            self.emit(f"{variable} = alloca i64")
            self.assign(f"add i64 {argument}, {self.rng.randrange(99)}", variable)
        for variable in self.reals:
            self.emit(f"{variable} = alloca double")
            self.assign(f"fadd double %real, {self.rng.randrange(99)}.5", variable, "double")
        size = self.rng.choice([8, 40, 200, 600, 5000, 20_000, 70_000, 1_100_000])
        self.emit(f"%array = alloca [{size} x i8], align {self.rng.choice([8, 8, 16, 64, 256])}")

    def emit(self, *lines):
        self.lines += lines

    def value(self, expression):
        self.emit(f"{(name := f'%v{next(self.numbers)}')} = {expression}")
        return name

    def labels(self, count):
        return [f"b{next(self.numbers)}" for _ in range(count)]

    def assign(self, expression, variable=None, kind="i64"):
        variable = variable or self.rng.choice(self.integers if kind == "i64" else self.reals)
        self.emit(f"store {kind} {self.value(expression)}, ptr {variable}")

    def integer(self):
        return self.value(f"load i64, ptr {self.rng.choice(self.integers)}")

    def real(self):
        return self.value(f"load double, ptr {self.rng.choice(self.reals)}")

    def arguments(self, count):
        return ", ".join(f"i64 {self.integer()}" for _ in range(count))

    def branch(self, taken, otherwise):
        condition = self.value(f"icmp ult i64 {self.integer()}, {self.rng.randrange(1, 5000)}")
        self.emit(f"br i1 {condition}, label %{taken}, label %{otherwise}")

    def block(self, depth):
        plain = [self.compute] * 3 + [self.call] * 3 + [self.store, self.pass_array, self.invoke]
        nested = [self.choose, self.loop, self.switch, self.leave_early, self.check, self.alloca]
        for _ in range(self.rng.randint(1, 2 + depth)):
            if depth and self.rng.random() < 0.45:
                self.rng.choice(nested)(depth - 1)
            else:
                self.rng.choice(plain)()

    def compute(self):
        operation = self.rng.choice(["add", "mul", "xor", "sub"])
        self.assign(f"{operation} i64 {self.integer()}, {self.integer()}")
        self.assign(f"fmul double {self.real()}, {self.real()}", kind="double")

    def store(self):
        element = self.value(f"getelementptr i64, ptr %memory, i64 {self.integer()}")
        self.emit(f"store i64 {self.integer()}, ptr {element}")

    def call(self):
        if self.rng.random() < 0.3:
            self.assign(f"call double @real(double {self.real()})", kind="double")
            return
        callees = [("i64 @integer", 2)] * 5 + [("i64 %memory", 3), ("i64 @wide", _WIDE)]
        callee, count = self.rng.choice([*callees, ("tailcc i64 @wide_tail", _WIDE)])
        self.assign(f"call {callee}({self.arguments(count)})")

    def pass_array(self):
        self.emit("call void @use(ptr %array)")

    def invoke(self):
        returned, pad, joined = self.labels(3)
        call = f"invoke i64 @integer({self.arguments(2)}) to label %{returned} unwind label %{pad}"
        result = self.value(call)
        self.emit(f"{returned}:", f"store i64 {result}, ptr %i0", f"br label %{joined}", f"{pad}:")
        if self.rng.random() < 0.5:
            exception = self.value("landingpad {ptr, i32} cleanup")
            self.call()
            self.emit(f"resume {{ptr, i32}} {exception}")
        else:
            exception = self.value("landingpad {ptr, i32} catch ptr null")
            pointer = self.value(f"extractvalue {{ptr, i32}} {exception}, 0")
            self.value(f"call ptr @begin_catch(ptr {pointer})")
            self.emit(f"br label %{joined}")
        self.emit(f"{joined}:")

    def arms(self, labels, joined, depth):
        for label in labels:
            self.emit(f"{label}:")
            self.block(depth)
            self.emit(f"br label %{joined}")
        self.emit(f"{joined}:")

    def choose(self, depth):
        *arms, joined = self.labels(3)
        self.branch(*arms)
        self.arms(arms, joined, depth)

    def switch(self, _):
        *arms, joined = self.labels(self.rng.randint(5, 16))
        cases = " ".join(f"i64 {n}, label %{label}" for n, label in enumerate(arms))
        self.emit(f"switch i64 {self.integer()}, label %{joined} [{cases}]")
        self.arms(arms, joined, 0)

    def loop(self, depth):
        top, done = self.labels(2)
        self.emit(f"br label %{top}", f"{top}:")
        self.block(depth)
        again = self.value("load volatile i1, ptr %memory")
        self.emit(f"br i1 {again}, label %{top}, label %{done}", f"{done}:")

    def leave_early(self, _):
        leaves, stays = self.labels(2)
        self.branch(leaves, stays)
        self.emit(f"{leaves}:")
        self.leave()
        self.emit(f"{stays}:")

    def check(self, _):
        failed, passed = self.labels(2)
        self.branch(failed, passed)
        self.emit(f"{failed}:")
        fail = f"call void @fail(i64 {self.integer()})"
        self.emit(self.rng.choice([fail, fail, "call void @llvm.trap()"]), "unreachable")
        self.emit(f"{passed}:")

    def alloca(self, depth):
        mark = self.value("call ptr @llvm.stacksave.p0()")
        array = self.value(f"alloca i8, i64 {self.integer()}, align {self.rng.choice([16, 64])}")
        self.emit(f"call void @use(ptr {array})")
        self.block(depth)
        if self.rng.random() < 0.5:
            self.emit(f"call void @llvm.stackrestore.p0(ptr {mark})")

    def leave(self):
        result = self.value(f"fptosi double {self.real()} to i64")
        for variable in self.rng.sample(self.integers, self.rng.randint(1, len(self.integers))):
            result = self.value(f"xor i64 {result}, {self.value(f'load i64, ptr {variable}')}")
        if self.rng.random() < 0.35:
            callees = [("i64 @integer", 2), ("i64 %memory", 2)]
            if self.convention == "tailcc":
                callees = [("tailcc i64 @narrow_tail", 2), ("tailcc i64 @wide_tail", _WIDE)]
            callee, count = self.rng.choice(callees)
            result = self.value(f"tail call {callee}(i64 {result}, {self.arguments(count - 1)})")
        self.emit(f"ret i64 {result}")


def cranelift(level, count=150):
    """Compiled by Wasmtime at the level "none" or "speed", with the trampolines that it adds."""
    rng = random.Random(level)
    signatures = [rng.choice(_SIGNATURES) for _ in range(count)]
    functions = [_WasmFunction(n, signatures, rng).text for n in range(count)]
    source = "\n".join(["(module (memory 1) (table 8 funcref)", *functions, ")"])
    if not (linux.NATIVE / "jits").is_dir():
        judges.missing("Wasmtime for ARM64", "run .ci/fetch-native")
    command = linux.python("-c", _RUN_WASMTIME, level)
    done = subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, check=True)
    return _loaded(done.stdout)


# Wasmtime's wheel compiles only for its own processor, so the ARM64 one runs under qemu.
_RUN_WASMTIME = """
import sys, wasmtime
config = wasmtime.Config()
config.cranelift_opt_level, config.parallel_compilation = sys.argv[1], False
sys.stdout.buffer.write(wasmtime.Module(wasmtime.Engine(config), sys.stdin.read()).serialize())
"""


def _loaded(image):
    """Wasmtime maps its file as it is, and leaves each section's address at 0."""
    image = bytearray(image)
    elf = ELFFile(io.BytesIO(image))
    text = elf.get_section_by_name(".text")["sh_offset"]
    number = elf.get_section_index(".eh_frame")
    sh_addr = elf["e_shoff"] + number * elf["e_shentsize"] + 16
    struct.pack_into("<Q", image, sh_addr, elf.get_section(number)["sh_offset"] - text)
    return bytes(image)


_SIGNATURES = [
    ["i64"],
    ["i64", "f64"],
    ["i64"] * 4,
    ["i64"] * 9,
    ["i64"] * 20,
    ["i64"] * 7 + ["f64"] * 11,
]


class _WasmFunction:
    """WebAssembly text. Each function returns an i64, so any can be another's tail call."""

    def __init__(self, number, signatures, rng):
        self.rng, self.signatures = rng, signatures
        parameters = signatures[number]
        own = ["i64"] * rng.choice([1, 1, 3, 3, 12, 12, 40, 80, 600])
        own += ["f64"] * rng.choice([1, 2, 12])
        self.locals = {
            kind: [n for n, each in enumerate(parameters + own) if each == kind]
            for kind in ("i64", "f64")
        }
        # Loaded first and stored last, so that they all need a register or a slot.
        live = list(enumerate(own, len(parameters))) if rng.random() < 0.7 else []
        loads = [f"(local.set {n} ({kind}.load (i32.const {8 * n})))" for n, kind in live]
        stores = [f"({kind}.store (i32.const {8 * n}) (local.get {n}))" for n, kind in live]
        export = f'(export "f{number}")' if rng.random() < 0.1 else ""
        head = f"(func $f{number} {export} {self.type(parameters)} (local {' '.join(own)})"
        self.text = "\n".join([head, *loads, self.block(2), *stores, self.leave(), ")"])

    def type(self, parameters):
        return f"(param {' '.join(parameters)}) (result i64)"

    def get(self, kind="i64"):
        return f"(local.get {self.rng.choice(self.locals[kind])})"

    def set(self, expression, kind="i64"):
        return f"(local.set {self.rng.choice(self.locals[kind])} {expression})"

    def index(self):
        return f"(i32.wrap_i64 {self.get()})"

    def block(self, depth):
        return "\n".join(self.statement(depth) for _ in range(self.rng.randint(1, 2 + depth)))

    def statement(self, depth):
        if depth and self.rng.random() < 0.45:
            return self.rng.choice([self.choose, self.loop, self.switch, self.exit])(depth - 1)
        return self.rng.choice([self.compute, self.access, lambda: self.set(self.call())])()

    def compute(self):
        operation = self.rng.choice(["add", "mul", "div_s", "rotl"])
        real = self.set(f"(f64.mul {self.get('f64')} {self.get('f64')})", "f64")
        return real + self.set(f"(i64.{operation} {self.get()} {self.get()})")

    def access(self):
        return self.rng.choice(
            [
                f"(i64.store {self.index()} {self.get()})",
                self.set(f"(f64.add (f64.load {self.index()}) (f64.const 3.14159))", "f64"),
                self.set(f"(i64.trunc_f64_s {self.get('f64')})"),
                f"(drop (memory.grow {self.index()}))",
            ]
        )

    def call(self, operation="call"):
        callee = self.rng.randrange(len(self.signatures))
        parameters = self.signatures[callee]
        arguments = " ".join(map(self.get, parameters))
        if self.rng.random() < 0.3:
            return f"({operation}_indirect {self.type(parameters)} {arguments} {self.index()})"
        return f"({operation} $f{callee} {arguments})"

    def choose(self, depth):
        return f"(if {self.index()} (then {self.block(depth)}) (else {self.block(depth)}))"

    def loop(self, depth):
        return f"(loop {self.block(depth)} (br_if 0 {self.index()}))"

    def switch(self, _):
        count = self.rng.randint(3, 10)
        text = f"(br_table {' '.join(map(str, range(count + 1)))} {self.index()})"
        for remaining in reversed(range(count)):
            text = f"(block {text}) {self.block(0)} (br {remaining})"
        return f"(block {text})"

    def exit(self, _):
        return f"(if {self.index()} (then {self.rng.choice([self.leave(), '(unreachable)'])}))"

    def leave(self):
        return self.call("return_call") if self.rng.random() < 0.3 else f"(return {self.get()})"


if __name__ == "__main__":
    for name, image in corpora().items():
        Path(sys.argv[1], f"{name}.elf").write_bytes(image)
