"""Installing the command, and its first moments."""

import platform
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest

import jitunwind as ju
from tests.support import cli
from tests.support.inputs import ROOT

# Python 3.10 and 3.11 wrap what `__set_name__` raises in a RuntimeError.
INTERRUPTED = """
import runpy, sys

class Interrupt:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            {action}

    def __set_name__(self, *names):
        raise KeyboardInterrupt

sys.meta_path.insert(0, Interrupt())
sys.argv[1:] = ["encode", "examples/fib.s", "--arch", "arm64"]
runpy.run_module("jitunwind", run_name="__main__")
"""


def test_the_version():
    assert cli.jitunwind("--version") == (0, f"jitunwind {ju.__version__}\n", "")


@pytest.mark.parametrize(
    ("module", "action"),
    [
        ("jitunwind._errors", "raise KeyboardInterrupt"),
        ("capstone", "raise KeyboardInterrupt"),
        ("capstone", "type('Any', (), {'member': self})"),
    ],
)
def test_ctrl_c_during_an_import_is_silent(module, action):
    program = INTERRUPTED.format(module=module, action=action)
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")


@pytest.mark.parametrize(
    ("system", "libc", "has_wheel"),
    [("linux", "glibc", True), ("linux", "musl", False), ("linux", "", False), ("win32", "", True)],
)
def test_keystone_is_required_only_where_it_has_a_wheel(monkeypatch, system, libc, has_wheel):
    given = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setitem(sys.modules, "setuptools", SimpleNamespace(setup=given.update))
    monkeypatch.setattr(platform, "libc_ver", lambda: (libc, ""))
    monkeypatch.setattr(sys, "platform", system)
    runpy.run_path("setup.py")
    requirements = " ".join(given["install_requires"])
    assert ("keystone" in requirements, "capstone" in requirements) == (has_wheel, True)
