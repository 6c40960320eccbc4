"""Debuggers see registered functions, in an ARM64 Python under qemu."""

import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.native import linux
from tests.support import judges

pytestmark = pytest.mark.native

HERE = Path(__file__).parent
EXAMPLE = linux.ROOT / "examples" / "native.py"
GUEST = HERE / "debugger_guest.py"

GDB_PREAMBLE = """
set sysroot /
set solib-search-path {libraries}
set breakpoint pending on
target remote {socket}
"""
DEBUGGERS = {
    "gdb": (["gdb-multiarch", "-nx", "-batch", "-x"], GDB_PREAMBLE),
    "lldb": (["lldb-22", "-x", "-b", "-s"], "process connect unix-connect://{socket}\n"),
}

EACH_INSTRUCTION = """
break outer
continue
delete
info symbol &__jit_debug_descriptor
set $inner = (long) &inner
stepi
while $pc >= $inner
  echo == stop\\n
  backtrace
  nexti
end
echo == end\\n
break _exit
continue
info symbol $inner
continue
"""


def debug(debugger, commands, folder, *arguments, **options):
    """The debugger's output and the program's."""
    socket, script = folder / "socket", folder / "script"
    libraries = ":".join(map(str, linux.LIBRARIES))
    command, preamble = DEBUGGERS[debugger]
    script.write_text(preamble.format(libraries=libraries, socket=socket) + commands, "utf-8")
    for file in "main.toy", "géo métrie.toy":
        (folder / file).write_text("".join(f"text {n} of {file}\n" for n in range(1, 10)), "utf-8")
    program = linux.python(*arguments, gdb_socket=socket, **options)
    with subprocess.Popen(program, stdout=subprocess.PIPE, text=True) as qemu:
        try:
            while not socket.exists() and qemu.poll() is None:
                time.sleep(0.05)
            done = subprocess.run(
                [judges.tool(command[0]), *command[1:], script, linux.PYTHON],
                cwd=folder,
                capture_output=True,
                encoding="utf-8",
                timeout=300,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout + done.stderr, qemu.communicate(timeout=60)[0]
        finally:
            qemu.kill()


@pytest.mark.parametrize("has_interface", [False, True], ids=["our interface", "the process's"])
def test_gdb_names_the_examples_functions_and_their_callers(tmp_path, has_interface):
    other = linux.build_library(HERE / "other_jit.c", tmp_path / "other_jit.so")
    preload = other if has_interface else None
    session, printed = debug("gdb", EACH_INSTRUCTION, tmp_path, EXAMPLE, "--gdb", preload=preload)

    home = re.search(r"__jit_debug_descriptor in section \S+ of (\S+)", session)[1]
    assert home == str(other) if has_interface else home.startswith("/proc/")
    stops = session.partition("== end")[0].split("== stop")[1:]
    backtraces = [re.findall(r"^#\d+ +0x\w+ in (\S+)", stop, re.MULTILINE) for stop in stops]
    assert len(backtraces) == 10  # each instruction of inner
    for names in backtraces:
        assert names[:2] == ["inner", "outer"]
        assert "Py_BytesMain" in names
    assert "No symbol matches $inner" in session  # once the registration is closed

    assert re.match(r"#0 +inner\+0x14 \(JIT\)\n#1 +outer\+0x10 \(JIT\)\n#2 +libffi", printed)
    assert "Py_BytesMain" in printed


def test_gdb_breaks_at_lines_and_lists_them(tmp_path):
    commands = ["break outer", "break inner", "break 'géo métrie.toy':3", "break main.toy:8"]
    commands += ["continue", "info symbol $pc", "list outer", "continue", "continue", "list"]
    commands += ["backtrace", "stepi", "frame", "continue", "next", "continue"]
    session, printed = debug("gdb", "\n".join(commands), tmp_path, GUEST)

    assert session.count(") pending.") == 4
    assert re.findall(r"^Breakpoint \d, (?:0x\w+ in )?(.*)", session, re.MULTILINE) == [
        "outer () at main.toy:1",
        "inner ()",
        "inner () at géo métrie.toy:3",
        "inner () at main.toy:8",
    ]
    assert "\nouter in section .text" in session  # and not behind the call in its first line
    assert "9\ttext 9 of main.toy\n" in session
    assert "9\ttext 9 of géo métrie.toy\n" in session
    assert re.search(r"^#1 +0x\w+ in outer \(\) at main.toy:1$", session, re.MULTILINE)
    assert re.search(r"^#0 +0x\w+ in inner \(\)$", session, re.MULTILINE)  # has no source
    assert "outer () at main.toy:2\n" in session
    assert "Py_BytesMain" in session
    assert printed == "returned\n"


def lldb_backtraces(session):
    """For each `bt`, what stands behind each frame's module."""
    outputs = [each.partition("(lldb)")[0] for each in session.split("(lldb) bt\n")[1:]]
    return [re.findall(r"frame #\d+: [^`\n]*`(.*)", each) for each in outputs]


def test_lldb_breaks_at_names_and_lines_and_finds_the_callers(tmp_path):
    commands = ["settings set target.move-to-nearest-code false", "b main.toy:4"]  # has no code
    commands += ["b outer", "b inner", "breakpoint set -f 'géo métrie.toy' -l 3", "c", "bt", "c"]
    commands += ["bt", "c", *["bt", "stepi"] * 6, "c"]
    session, printed = debug("lldb", "\n".join(commands), tmp_path, GUEST)

    assert "added to breakpoint 1" not in session
    in_outer, *in_inner = lldb_backtraces(session)
    assert in_outer[0] == "outer at main.toy:1"
    assert [frames[0] for frames in in_inner] == [
        "inner",
        "inner at géo métrie.toy:3:5",
        "inner + 24",
        *["inner at main.toy:8"] * 4,  # to the end of the epilog
    ]
    for frames in in_inner:
        assert frames[1:] == in_outer
    assert any(frame.startswith("Py_BytesMain") for frame in in_outer)
    assert "text 3 of géo métrie.toy" in session
    assert printed == "returned\n"


def test_lldb_sees_us_in_the_list_of_a_jit_that_was_loaded_globally(tmp_path):
    other = linux.build_library(HERE / "other_jit.c", tmp_path / "other_jit.so")
    session, _ = debug("lldb", "b main.toy:8\nc\nbt\nc\n", tmp_path, GUEST, f"{other}:global")
    assert lldb_backtraces(session)[0][:2] == ["inner at main.toy:8", "outer at main.toy:1"]


def test_gdb_sees_us_beside_a_jit_that_was_loaded_locally(tmp_path):
    other = linux.build_library(HERE / "other_jit.c", tmp_path / "other_jit.so")
    session, _ = debug("gdb", "break main.toy:8\nc\nc\n", tmp_path, GUEST, f"{other}:local")
    assert "Breakpoint 1, inner () at main.toy:8" in session
