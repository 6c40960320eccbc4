"""The reference is made of docstrings, so every public name needs one that names its parameters."""

import ast
import inspect
import pkgutil
import re
from functools import cache, cached_property
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PINNED = (ROOT / "tests" / "public_names.txt").read_text().splitlines()


def module_of(line):
    """Classes are capitalised, so a module is what precedes the first of them, or the last name."""
    return re.match(r"([a-z0-9.]+)\.\w", line)[1]


MODULES = sorted({module_of(line) for line in PINNED})


@cache
def docstring(value):
    """The one in the source. Python makes one up for a dataclass or a named tuple."""
    if inspect.isclass(value):
        return ast.get_docstring(ast.parse(inspect.getsource(value)).body[0]) or ""
    return inspect.cleandoc(value.__doc__ or "")


def entries(text, section):
    """The names that a section such as `Args:` describes."""
    body = "".join(re.findall(rf"^{section}:\n((?: .*\n?|\n)*)", text, re.MULTILINE))
    return re.findall(r"\w+", " ".join(re.findall(r"^ {4}([\w*, ]+):", body, re.MULTILINE)))


def unnamed_parameters(value):
    text = docstring(value)
    quoted = re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", text)))
    named = {"self", *quoted, *entries(text, "Args"), *entries(text, "Attributes")}
    return [p for p in inspect.signature(value).parameters if p not in named and p[0] != "_"]


def gaps(line):
    """What the reference fails to say about one line of the list of public names."""
    path, is_called, _ = line.partition("(")
    owner, name = pkgutil.resolve_name(path.rpartition(".")[0]), path.rpartition(".")[2]
    is_attribute = inspect.isclass(owner) and name in entries(docstring(owner), "Attributes")
    if is_attribute or name.startswith("__"):
        return []
    value = getattr(owner, name, None)
    is_field = not (callable(value) or isinstance(value, property | cached_property))
    if is_field or not docstring(value):
        return [f"{path} is not described"]
    return [f"{path} does not name {p}" for p in unnamed_parameters(value)] if is_called else []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_described(module):
    assert docstring(pkgutil.resolve_name(module))
    assert [gap for line in PINNED if module_of(line) == module for gap in gaps(line)] == []


def test_the_reference_lists_every_public_module():
    """Its table is also where Sphinx finds the modules."""
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| \[`([\w.]+)`\]", page, re.MULTILINE)) == MODULES
