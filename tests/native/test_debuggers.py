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

GDB_SCRIPT = """
set sysroot /
set solib-search-path {libraries}
set breakpoint pending on
target remote {socket}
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


def debug(folder, **options):
    """gdb's output and the example's, when it runs under gdb."""
    socket, script = folder / "socket", folder / "script.gdb"
    libraries = ":".join(map(str, linux.LIBRARIES))
    script.write_text(GDB_SCRIPT.format(libraries=libraries, socket=socket))
    command = linux.python(EXAMPLE, "--gdb", gdb_socket=socket, **options)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as qemu:
        try:
            while not socket.exists() and qemu.poll() is None:
                time.sleep(0.05)
            gdb = [judges.tool("gdb-multiarch"), "-nx", "-batch", "-x", script, linux.PYTHON]
            done = subprocess.run(gdb, capture_output=True, text=True, timeout=300)
            return done.stdout + done.stderr, qemu.communicate(timeout=60)[0]
        finally:
            qemu.kill()


@pytest.mark.parametrize("has_interface", [False, True], ids=["our interface", "the process's"])
def test_gdb_names_the_examples_functions_and_their_callers(tmp_path, has_interface):
    other = linux.build_library(HERE / "other_jit.c", tmp_path / "other_jit.so")
    session, printed = debug(tmp_path, preload=other if has_interface else None)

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
