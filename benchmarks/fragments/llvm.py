"""Has llvm-mc make the unwind info of the same function."""

import os
import resource
import shutil
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

import jitunwind as ju
from benchmarks.fragments.check import WrongBlocksError, check
from benchmarks.fragments.measure import PDATA_ENTRY
from benchmarks.fragments.workload import generate

PROGRAM = "llvm-mc-22"
TRIPLES = {"arm64": "aarch64-windows", "arm": "thumbv7-windows"}
MOST_SECONDS = 10  # its time grows with the square of the number of epilogs


def is_installed():
    return shutil.which(PROGRAM) is not None


def measure(case, runs):
    """Its figures, which are for the whole process, or under "cannot" why there are none."""
    if case.limit:
        return {"cannot": "it takes no fragment limit"}
    if case.cold_share:
        return {"cannot": "it does not derive a cold part's block from its function"}
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "function.s"), Path(folder, "function.obj")
        with source.open("w") as file:
            file.writelines(f"{line}\n" for line in _source(case))
        command = [PROGRAM, "-triple", TRIPLES[case.arch], "-filetype=obj", source, "-o", output]
        usages = []
        for _ in range(runs):
            usage, complaint = _run(command)
            if complaint:
                return {"cannot": complaint}
            usages.append(usage)
            if usage.ru_utime > 1:  # long enough for one run to tell
                break
        sections = _sections(output.read_bytes())
    pdata, xdata = sections[".pdata"], sections.get(".xdata", b"")
    if len(pdata) == PDATA_ENTRY and xdata and (fault := _fault(case, xdata)):
        return {"cannot": f"it writes one block, in which {fault}"}
    return {
        "fragments": len(pdata) // PDATA_ENTRY,
        "unwind_bytes": len(pdata) + len(xdata),
        "seconds": min(usage.ru_utime + usage.ru_stime for usage in usages),
        "peak_bytes": min(usage.ru_maxrss for usage in usages) * 1024,
    }


def _run(command):
    environment = os.environ | {"LLVM_DISABLE_SYMBOLIZATION": "1"}  # or a crash takes seconds
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=environment, preexec_fn=_set_limits
    ) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if not status:
        return usage, None
    if os.waitstatus_to_exitcode(status) == -signal.SIGKILL:
        return usage, f"it was killed after {usage.ru_utime + usage.ru_stime:.0f} s of CPU time"
    first_line = errors.partition("\n")[0].rpartition("error: ")[2]
    return usage, f"it stops with {first_line or status!r}"


def _set_limits():
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _source(case):
    function, thumb = generate(case), case.arch == "arm"
    if thumb:
        yield ".syntax unified\n.thumb"
    yield ".text\n.seh_proc f\nf:"
    yield from _described(function.prolog, thumb)
    yield ".seh_endprologue"
    for body, epilog in function.stretches:
        # It never looks at the body, and parsing that would be most of its time.
        yield f".space {len(body)}\n.seh_startepilogue"
        yield from _described([i for i in epilog if i.code], thumb)
        yield ".seh_endepilogue"
        yield from _described([i for i in epilog if not i.code], thumb)
    yield ".seh_endproc"


def _described(instructions, thumb):
    for data, _, directive in instructions:
        yield f"{'.inst.n' if thumb else '.inst'} {int.from_bytes(data, 'little'):#x}\n{directive}"


def _sections(coff):
    (count,) = struct.unpack_from("<H", coff, 2)
    headers = struct.iter_unpack("<8s8xII16x", coff[20 : 20 + 40 * count])
    return {name.rstrip(b"\0").decode(): coff[at : at + size] for name, size, at in headers}


def _fault(case, xdata):
    """Where a Thumb epilog's index overflows, it wraps the index instead of splitting."""
    try:
        check(case, generate(case), [ju.Block(case.arch, 0, case.size, xdata=xdata)])
    except WrongBlocksError as error:
        return error.fault
    return None
