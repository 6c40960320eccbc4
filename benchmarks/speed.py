"""What a JIT pays for unwind info when it meets each function once, beside LLVM's encoder.

Each figure is the CPU time of one pass over a real binary's functions in a fresh process, and the
least of several. The peer's cost is its time with unwind info minus its time for the code alone.
It needs Debian's llvm-22-dev.
"""

import argparse
import gc
import multiprocessing
import os
import struct
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import jitunwind as ju
from jitunwind import dwarf
from jitunwind._isa import ARM64
from jitunwind._xdata.codes import decode_code
from tests.support import binaries, judges

BEGIN, END_PROLOG, BEGIN_EPILOG, END_EPILOG, CLOSE = range(-1, -6, -1)
LLVM_OPCODES = {"alloc_l": 1, "alloc_s": 2, "nop": 26, "save_next": 28, "pac_sign_lr": 33} | {
    name: 11 + index
    for index, name in enumerate(
        """alloc_m save_r19r20_x save_fplr_x save_fplr save_reg save_reg_x save_regp save_regp_x
        save_lrpair save_freg save_freg_x save_fregp save_fregp_x set_fp add_fp""".split()  # noqa: SIM905
    )
}


def script_of(function):
    """What a JIT does: it writes some bytes, and then adds a code or reaches a boundary."""
    steps, at = [(b"", BEGIN)], 0
    for index, (start, codes) in enumerate([(0, function.unwind.prolog), *function.unwind.epilogs]):
        steps += [(function.code[at:start], BEGIN_EPILOG)] if index else []
        for number, raw in enumerate(codes):
            steps.append((function.code[start + 4 * number :][:4], decode_code(ARM64, raw)))
        steps.append((b"", END_EPILOG if index else END_PROLOG))
        at = start + 4 * len(codes)
    return [*steps, (function.code[at:], CLOSE)]


def operands_of(code):
    """The number of its first register and its amount, each as a list that is empty without one."""
    takes_register = "reg" in code.name or code.name == "save_lrpair"
    takes_amount = code.step.kind == "save" or code.name == "add_fp"
    return (
        [int(name[1:]) for name in code.step.registers[:takes_register]],
        [code.step.size or code.step.offset] * takes_amount,
    )


def for_the_peer(script):
    for written, what in script:
        if isinstance(what, int):
            yield struct.pack("<4i", len(written), what, -1, 0) + written
        else:
            register, amount = operands_of(what)
            fields = LLVM_OPCODES[what.name], *(register or [-1]), *(amount or [0])
            yield struct.pack("<4i", len(written), *fields) + written


def for_jitunwind(script):
    """The calls before each epilog, each with the bytes up to that epilog or to the end."""
    parts, calls = [], []
    for written, what in script:
        if what in (BEGIN_EPILOG, CLOSE):
            parts.append((calls, written, what == BEGIN_EPILOG))
            calls = []
        elif not isinstance(what, int):
            register, amount = operands_of(what)
            calls.append((written, getattr(ju.arm64, what.name), (*register, *amount)))
    return parts


def emit(parts, check=True):
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code, check=check)
    for calls, body, has_epilog in parts:
        for instruction, constructor, operands in calls:
            code.write(instruction)
            info.add_code(constructor(*operands))
        code.write(body)
        if has_epilog:
            info.add_epilog()
    info.close()
    info.reserve()
    return info.allocate()


def checked(functions):
    for _, _, parts in functions:
        emit(parts)


def unchecked(functions):
    for _, _, parts in functions:
        emit(parts, check=False)


def with_table(functions):
    table = ju.FunctionTable("arm64", 0, 1 << 31)
    for address, _, parts in functions:
        table.add(address, emit(parts))


def with_eh_frame(functions):
    for address, _, parts in functions:
        dwarf.eh_frame(emit(parts), address=address)


def from_bytes(reader, functions):
    read = getattr(ju, reader)
    for _, code, _ in functions:
        with suppress(ju.UnwindError):
            read("arm64", code)


PASSES = {
    "check on": checked,
    "check off": unchecked,
    "check on, table.add": with_table,
    "check on, eh_frame": with_eh_frame,
    "analyze": partial(from_bytes, "analyze"),
    "infer": partial(from_bytes, "infer"),
}


def timed(work, functions):
    ju.CodeBuffer()  # the package loads on first use, and the peer's loading is not counted
    gc.freeze()  # or the collector would go through the benchmark's input again and again
    started = time.process_time()
    work(functions)
    return time.process_time() - started


def in_fresh_process(work, functions):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(timed, (work, functions))


def build_peer(folder):
    program, source = folder / "llvm_peer", Path(__file__).with_name("llvm_peer.cpp")
    flags = ["-O2", "-DNDEBUG", "-I/usr/include/llvm-22", "-I/usr/include/llvm-c-22", "-lLLVM-22"]
    subprocess.run([judges.tool("clang++-22"), source, *flags, "-o", program], check=True)
    return program


def peer_seconds(*command):
    return float(subprocess.check_output(command))


def load(producer):
    """The steps for the peer, and each function's address, code and calls."""
    functions = [each for each in binaries.functions(producer) if each.unwind.is_whole]
    scripts = list(map(script_of, functions))
    steps = b"".join(step for script in scripts for step in for_the_peer(script))
    calls = map(for_jitunwind, scripts)
    return steps, [(f.rva, f.code, parts) for f, parts in zip(functions, calls, strict=True)]


def compare(producer, steps, functions, peer, rounds):
    (path := peer.with_name(producer)).write_bytes(steps)
    jobs = {mode: partial(peer_seconds, peer, path, mode) for mode in "01"}
    jobs |= {name: partial(in_fresh_process, work, functions) for name, work in PASSES.items()}
    runs = [{name: job() for name, job in jobs.items()} for _ in range(rounds)]
    micros = {name: 1e6 * min(run[name] for run in runs) / len(functions) for name in jobs}
    llvm = micros["1"] - micros["0"]
    print(f"{producer}: {len(functions)} functions; LLVM takes {llvm:.1f} us for each")
    for name in PASSES:
        print(f"  {name:22} {micros[name]:7.1f} us {micros[name] / llvm:6.1f} x LLVM")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("producers", nargs="*", default=["ryujit", "clang"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would count as CPU time
    inputs = {producer: load(producer) for producer in options.producers}
    with tempfile.TemporaryDirectory() as folder:
        peer = build_peer(Path(folder))
        for producer, (steps, functions) in inputs.items():
            compare(producer, steps, functions, peer, options.rounds)


if __name__ == "__main__":
    main()
