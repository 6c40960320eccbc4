"""Runs the examples of the README and the manual, and those that the release had."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import judges
from tests.support.inputs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def pages_with(language):
    pages = [page for page in PAGES if f"```{language}\n" in page.read_text(encoding="utf-8")]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page, capsys):
    """What each example of a page prints, and the `text` block directly after it, if any."""
    namespace = {}
    pattern = r"```python\n(.*?)```(?:\n+```text\n(.*?)```)?"
    for example, output in re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, namespace)
        yield capsys.readouterr().out, output


@pages_with("python")
def test_python_prints_what_the_page_shows(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    for printed, output in run_examples(page, capsys):
        assert printed == output


@pytest.mark.judge
@pytest.mark.skipif(sys.platform == "win32", reason="the commands are for a POSIX shell")
@pages_with("console")
def test_commands_print_what_the_page_shows(page, tmp_path):
    """A line of three dots stands for any lines. The page's C is in `jit.c`."""
    for folder in ("examples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "jit.c").write_text("".join(blocks(page, "c")))
    clang, python = judges.tool("clang-22"), sys.executable
    programs = {"clang": clang, "cc": clang, "python": python, "jitunwind": "python -m jitunwind"}
    prelude = "".join(f'{name}() {{ {program} "$@"; }}\n' for name, program in programs.items())
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    sessions = "".join(blocks(page, "console"))
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions, re.MULTILINE):
        done = subprocess.run(["sh", "-c", prelude + command], capture_output=True, **options)
        pattern = "(?:.*\n)*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown)))
        assert done.stderr == "", command
        assert re.fullmatch(pattern, done.stdout), done.stdout
        assert done.returncode == ("wrong at" in shown), command


@pytest.mark.parametrize(
    "page", sorted((ROOT / "tests" / "released").glob("*.md")), ids=lambda page: page.name
)
def test_the_released_examples_print_what_they_did(page, capsys, monkeypatch):
    """Programs written against a release keep working.

    These are the examples of the docs at the release, commit 3c2279f, with what they printed. They
    are frozen: one may be changed only where a wrong result is corrected.
    """
    monkeypatch.chdir(ROOT)
    printed, expected = zip(*run_examples(page, capsys), strict=True)
    assert printed == expected
