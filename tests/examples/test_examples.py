"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FIB = "examples/toyjit/programs/fib.scm"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_the_thumb_example_finds_each_callers_argument():
    done = python("-m", "examples.thumb")
    assert (done.returncode, done.stderr) == (0, "")
    assert "verdict: proved" in done.stdout
    assert re.findall(r"r4 = (\d+)", done.stdout) == ["1", "2", "3", "4", "99"]
    assert done.stdout.endswith("4! = 24\n")


def test_the_toy_jit_runs_as_a_module():
    done = python("-m", "examples.toyjit", FIB)
    assert (done.returncode, done.stdout, done.stderr) == (0, "55\n", "")


def test_the_llvm_example_prints_its_rules_on_any_processor():
    done = python("-m", "examples.llvm_backtrace")
    assert "caller's sp = x29+" in done.stdout
    assert "(JIT)" in done.stdout or done.stderr.startswith("This example cannot run the code here")


@pytest.mark.parametrize("module", ["examples.thumb", "examples.toyjit"])
def test_without_unicorn_an_example_says_what_to_install(module):
    program = (
        "import runpy, sys; sys.modules['unicorn'] = None; "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    done = python("-c", program, FIB)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith("needs Unicorn: pip install unicorn\n")


def test_the_examples_use_only_public_names():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "examples").rglob("*.py")]
    assert sources
    assert not re.findall(r"\b(?:jitunwind|ju|asm|info|table|frame)\._\w+", "".join(sources))
