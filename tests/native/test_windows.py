"""Whole Wine 10 for ARM64 unwinds through a table that `host.register` has registered.

The library runs here, against the stand-in. Its calls, and the memory as it was at each, are
replayed under Wine by windows.c.
"""

import os
import re
import shutil
import struct
import subprocess
import time
from pathlib import Path

import pytest

import jitunwind as ju
from jitunwind import host
from jitunwind.asm import Assembler
from tests.support import judges
from tests.support.ntdll import Windows

pytestmark = pytest.mark.native

WINE = judges.CACHE.parent / "wine"
IMPORTS = {
    "kernel32": "GetStdHandle ReadFile WriteFile VirtualAlloc FlushInstructionCache "
    "RaiseException TerminateProcess",
    "ntdll": "RtlAddGrowableFunctionTable RtlGrowFunctionTable RtlDeleteGrowableFunctionTable "
    "RtlCaptureStackBackTrace RtlUnwindEx",
}
END, WRITE_ARENA, WRITE_ENTRIES, ADD, GROW, DELETE, RUN = range(7)
TIMEOUT = 120

# The arena: windows.c's slot, a jump through it, room for other functions, the chain, the .xdata.
HANDLER, FILLERS, CHAIN, SIZE, ROOM = 8, 0x100, 0x4000, 0x8000, 0x8000
SAVED = [f"x{n}" for n in range(19, 29)] + [f"d{n}" for n in range(8, 16)]
VALUES = range(0x100, 0x100 + len(SAVED))
CATCHER_TAG, UNPACKED_TAG, COLD_TAG = 0xCA7C, 0xBEEF, 0xC01D


def assign(registers, values):
    return "".join(
        f"mov x9, #{value}; {'fmov' if register[0] == 'd' else 'mov'} {register}, x9\n"
        for register, value in zip(registers, values, strict=True)
    )


def each_pair(operation, registers, base, offset):
    return [
        f"{operation} {registers[n]}, {registers[n + 1]}, [{base}, #{offset + 8 * n}]"
        for n in range(0, len(registers), 2)
    ]


class Chain:
    """catcher -> packed -> unpacked -> the cold part of split -> x0.

    The last three each overwrite their own share of the callee-saved registers, so the catcher
    gets all of them back only if each frame is unwound rightly. It stores them at x1.
    """

    def __init__(self):
        self._asm = asm = Assembler("arm64")
        catcher = self._catcher()
        packed = self._link("packed", SAVED[:4] + SAVED[10:12], "bl unpacked")
        unpacked = self._link("unpacked", SAVED[4:8] + SAVED[12:16], "bl split")
        split = self._link("split", SAVED[8:10] + SAVED[16:], "b cold; cold: blr x0")
        self.code = asm.finish()
        catcher.set_handler(HANDLER, struct.pack("<2I", CATCHER_TAG, self.rva("landing")))
        unpacked.set_handler(HANDLER, struct.pack("<2I", UNPACKED_TAG, 0))
        split.set_handler(HANDLER, struct.pack("<2I", COLD_TAG, 0))
        cold = split.hot_cold_split_codes(asm.label("cold"))
        parts = {"catcher": catcher, "packed": packed, "unpacked": unpacked, "split": split}
        self.blocks = {name: info.allocate() for name, info in (parts | {"cold": cold}).items()}

    def rva(self, label):
        return CHAIN + self._asm.offset(self._asm.label(label))

    def add_to(self, table, *names):
        for name in names:
            table.add(table.base + self.rva(name), self.blocks[name])

    def _catcher(self):
        store = "\n".join(each_pair("stp", SAVED, "x1", 0))
        return self._function(
            "catcher",
            SAVED,
            f"""str x1, [x29, #16]
            {assign(SAVED, VALUES)}
            bl packed
            catcher_resumes: brk #0
            landing: ldr x1, [x29, #16]
            {store}""",
        )

    def _link(self, name, saved, call):
        overwrite = assign(saved, [0xBAD] * len(saved))
        return self._function(name, saved, f"{overwrite}{call}; {name}_resumes: nop")

    def _function(self, name, saved, body):
        asm, size, first = self._asm, 8 * len(saved), ", ".join(saved[:2])
        info = ju.UnwindInfo("arm64", asm)
        asm.emit(f"{name}: stp {first}, [sp, #-{size}]!")
        asm.emit("\n".join(each_pair("stp", saved[2:], "sp", 16)))
        asm.emit("stp x29, x30, [sp, #-32]!; mov x29, sp")
        info.infer_codes()
        asm.emit(body)
        info.add_epilog()
        asm.emit("ldp x29, x30, [sp], #32")
        asm.emit("\n".join(reversed(each_pair("ldp", saved[2:], "sp", 16))))
        asm.emit(f"ldp {first}, [sp], #{size}; ret")
        info.infer_codes()
        info.close()
        return info


class Script:
    """Commands for windows.c, among them one for each call that the stand-in receives."""

    def __init__(self, windows, chain):
        self.commands = bytearray()
        self._windows, self._chain, self._handles = windows, chain, []
        jump = Assembler("arm64")
        jump.emit(f"ldr x16, #-{HANDLER}; br x16")
        self._write(WRITE_ARENA, HANDLER, jump.finish())
        self._write(WRITE_ARENA, CHAIN, chain.code)
        windows.after_call = self._record

    def throw(self):
        self._put(RUN, self._chain.rva("catcher"))

    def _record(self, call, handle, table):
        if call == "add":
            self._handles.append(handle)
        number, base = self._handles.index(handle), self._windows.base
        self._write(WRITE_ARENA, SIZE, self._windows.memory[SIZE:])
        self._write(WRITE_ENTRIES, number, table.rows.tobytes())
        if call == "add":
            span = table.begin - base, table.end - base
            self._put(ADD, number, len(table.rows), table.capacity, *span)
        elif call == "grow":
            self._put(GROW, number, len(table.rows))
        else:
            self._put(DELETE, number)

    def _write(self, command, where, data):
        self._put(command, where, len(data))
        self.commands += data

    def _put(self, *words):
        self.commands += struct.pack(f"<{len(words)}I", *words)


def build(folder):
    def run(tool, *arguments):
        subprocess.run([judges.tool(tool), *arguments], cwd=folder, check=True, timeout=TIMEOUT)

    for name, functions in IMPORTS.items():
        (folder / f"{name}.def").write_text("\n".join(["EXPORTS", *functions.split()]))
        files = "-d", f"{name}.def", "-D", f"{name}.dll", "-l", f"{name}.lib"
        run("llvm-dlltool-22", "-m", "arm64", *files)
    options = "--target=aarch64-windows-msvc -ffreestanding -funwind-tables -Wall -Werror -c"
    run("clang-22", *options.split(), Path(__file__).with_name("windows.c"), "-o", "windows.obj")
    libraries = [f"{name}.lib" for name in IMPORTS]
    run("lld-link-22", "/entry:start", "/subsystem:console", "windows.obj", *libraries)
    return folder / "windows.exe"


def make_prefix(prefix):
    """The least that Wine needs. Its own setup would take minutes under qemu."""
    (prefix / "drive_c/windows").mkdir(parents=True)
    (prefix / "dosdevices").mkdir()
    (prefix / "dosdevices/c:").symlink_to("../drive_c")
    system32 = WINE / "usr/lib/aarch64-linux-gnu/wine/aarch64-windows"
    (prefix / "drive_c/windows/system32").symlink_to(system32)


def wait_for_a_line(process, output):
    deadline = time.monotonic() + TIMEOUT
    while process.poll() is None and "\n" not in output.read_text():
        if time.monotonic() > deadline:
            pytest.fail(f"Wine has printed nothing in {TIMEOUT} s")
        time.sleep(0.02)


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """A function that replays a script, and returns the lines printed and how it ended."""
    if not WINE.is_dir():
        judges.missing("Wine", "run .ci/fetch-wine")
    judges.tool("qemu-aarch64")
    prefix = tmp_path_factory.mktemp("wine")
    make_prefix(prefix)
    drive, programs = prefix / "drive_c", WINE / "usr/lib/wine"
    program = build(drive)
    environment = {
        "PATH": os.environ["PATH"],
        "QEMU_CPU": "cortex-a72",  # Wine hangs on the default
        "WINEPREFIX": str(prefix),
        "WINESERVER": str(programs / "wineserver"),
        "WINELOADERNOEXEC": "1",
        "WINEDLLOVERRIDES": "wineboot.exe=d",
    }

    def replay(script, *, patience=TIMEOUT):
        """`patience` is the seconds that the program may run on after its first line."""
        # Files and not pipes, which Wine's server would hold open after the program has ended.
        commands, output = drive / "commands", drive / "output"
        commands.write_bytes(script.commands + struct.pack("<I", END))
        command = [programs / "wine64", f"C:\\{program.name}"]
        with commands.open() as stdin, output.open("w") as stdout:
            process = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, env=environment, cwd=drive
            )
        try:
            wait_for_a_line(process, output)
            ending = f"exit {process.wait(patience)}"
        except subprocess.TimeoutExpired:
            ending = "stuck"
        finally:
            process.kill()
            process.wait()
        return [*output.read_text().splitlines(), ending]

    yield replay
    # This ends the server of our prefix only.
    subprocess.run([programs / "wineserver", "-k"], env=environment, timeout=TIMEOUT)
    # Debian's Wine notes here which folder it has made for that server's socket.
    note = prefix / "wineserver"
    if note.is_file() and re.fullmatch(r"wine-\w+", note.read_text()):
        shutil.rmtree(Path("/tmp", note.read_text()), ignore_errors=True)


@pytest.fixture(scope="module")
def chain():
    return Chain()


@pytest.fixture
def windows(monkeypatch):
    return Windows(monkeypatch, SIZE + ROOM)


@pytest.fixture
def script(windows, chain):
    return Script(windows, chain)


@pytest.fixture
def table(windows):
    return ju.FunctionTable("arm64", windows.base, SIZE)


def a_catch(chain):
    """What windows.c prints for one throw, if all goes well."""
    callers = [chain.rva(f"{name}_resumes") for name in ("split", "unpacked", "packed", "catcher")]
    tags = COLD_TAG, UNPACKED_TAG, CATCHER_TAG
    return [
        " ".join(["backtrace", *(f"{rva:x}" for rva in callers), "program"]),
        *(f"{phase} {tag:x}" for phase in ("search", "unwind") for tag in tags),
        " ".join(["caught", *(f"{value:x}" for value in VALUES)]),
    ]


def add_fillers(table, count):
    """Adds functions that never run, each with .xdata of its own. Returns their addresses."""
    addresses = [table.base + FILLERS + 4 * n for n in range(count)]
    for number, address in enumerate(addresses):
        code = ju.CodeBuffer()
        info = ju.UnwindInfo("arm64", code)
        code.write(bytes.fromhex("000020d4"))  # brk #0
        info.set_handler(HANDLER, struct.pack("<2I", number, 0))
        info.close()
        table.add(address, info.allocate())
    return addresses


def test_an_exception_crosses_packed_unpacked_and_cold_frames(wine, windows, script, table, chain):
    assert [name for name, (block,) in chain.blocks.items() if block.packed] == ["packed"]
    chain.add_to(table, "catcher", "packed")
    registered = host.register(table, xdata_room=ROOM)
    chain.add_to(table, "unpacked", "split", "cold")
    registered.update()
    script.throw()
    registered.close()
    assert windows.calls == ["add", "grow", "delete"]
    assert wine(script) == [*a_catch(chain), "exit 0"]


def test_an_exception_is_caught_at_each_step_of_a_replacement(wine, windows, script, table, chain):
    fillers = add_fillers(table, 100)
    chain.add_to(table, *chain.blocks)
    registered = host.register(table, xdata_room=ROOM)
    record = windows.after_call
    windows.after_call = lambda *call: (record(*call), script.throw())

    catcher_xdata = table.pdata[len(fillers), 1]
    for address in fillers:
        table.remove(address)
    assert table.pdata[0, 1] != catcher_xdata
    registered.update()
    add_fillers(table, 10)
    registered.update()
    assert windows.calls == ["add", "add", "delete", "add", "delete"]
    assert wine(script) == [*4 * a_catch(chain), "exit 0"]


@pytest.mark.parametrize("state", ["never registered", "not updated", "closed"])
def test_nothing_crosses_frames_that_are_not_registered(wine, script, table, chain, state):
    chain.add_to(table, "catcher", "packed")
    registered = None if state == "never registered" else host.register(table, xdata_room=ROOM)
    chain.add_to(table, "unpacked", "split", "cold")
    if state == "closed":
        registered.update()
        registered.close()
    script.throw()
    # Wine takes a frame without an entry for a leaf, and goes round in it for ever.
    backtrace, *rest = wine(script, patience=1)
    assert set(backtrace.split()) <= {"backtrace", f"{chain.rva('split_resumes'):x}"}
    assert rest == ["stuck"]
