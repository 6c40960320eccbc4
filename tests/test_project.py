"""The promises that the project makes about itself: its names and its layers."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

# A module imports only from its own row or from rows below it.
LAYERS = [
    {"__main__"},
    {"_cli"},
    {"_source", "_binaries"},
    {"__init__", "_public"},
    {"host"},
    {"asm", "arm64", "arm", "debug", "dwarf", "gcinfo"},
    {"_asm", "_walk"},
    {"_table"},
    {"_frames", "_infer"},
    {"_emit", "_dump"},
    {"_verify"},
    {"_analysis"},
    {"_cfi"},
    {"_xdata"},
    {"_rules"},
    {"_isa"},
    {"_cache", "_errors", "_lock"},
]
PUBLIC_MODULES = [
    "jitunwind",
    "jitunwind.arm",
    "jitunwind.arm64",
    "jitunwind.asm",
    "jitunwind.debug",
    "jitunwind.debug.dxil",
    "jitunwind.debug.roslyn",
    "jitunwind.dwarf",
    "jitunwind.gcinfo",
    "jitunwind.host",
]
# A class that has one of these special methods lists it. Others are listed if they are documented.
PROTOCOLS = {"bool", "bytes", "contains", "enter", "exit", "getitem", "iter", "len"}
ONLY_IMPORTER = {"capstone": "_isa", "keystone": "_asm"}


def imported_by(path):
    """The dotted name of each thing that a file imports, as a list."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}".split(".") for alias in node.names)


def imports():
    for path in (ROOT / "jitunwind").rglob("*.py"):
        unit = path.relative_to(ROOT / "jitunwind").parts[0].removesuffix(".py")
        yield from ((unit, name) for name in imported_by(path))


def test_imports_point_down():
    rank = {unit: row for row, units in enumerate(LAYERS) for unit in units}
    for unit, (package, *rest) in imports():
        if package == "jitunwind":
            assert rank[unit] <= rank.get(rest[0], rank["__init__"]), f"{unit} imports {rest[0]}"
        assert ONLY_IMPORTER.get(package, unit) == unit, f"{unit} imports {package}"


def test_no_modules_import_each_other_in_a_circle():
    paths = (ROOT / "jitunwind").rglob("*.py")
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}
    graph = {}
    for name, path in modules.items():
        named = [(".".join(parts), ".".join(parts[:-1])) for parts in imported_by(path)]
        graph[name] = {whole if whole in modules else parent for whole, parent in named}
    assert len(list(TopologicalSorter(graph).static_order())) > len(modules)


def test_no_test_module_is_imported():
    """What tests share belongs in tests/support."""
    modules = {path.stem for path in (ROOT / "tests").rglob("test_*.py")}
    assert "test_project" in modules
    for path in [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]:
        for name in imported_by(path):
            assert modules.isdisjoint(name), f"{path.relative_to(ROOT)} imports {'.'.join(name)}"


def test_the_core_needs_no_keystone():
    program = "import sys; sys.modules['keystone'] = None; import jitunwind; print('fine')"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "fine\n"


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in bare if p.name not in ("self", "cls")]))


def members_of(cls):
    """What our classes define, and the attributes that their methods set."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("jitunwind"):
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                match node:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        members.setdefault(name, None)
            members |= vars(base)
    return members


def public_names(module_name):
    module = importlib.import_module(module_name)
    for name in getattr(module, "__all__", [n for n in vars(module) if not n.startswith("_")]):
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        if not inspect.isclass(value):
            yield f"{module_name}.{name}{signature(value)}"
            continue
        yield f"{module_name}.{name}"
        for member, definition in sorted(members_of(value).items()):
            if member == "__init__" and name not in (
                "Emitter",
                "Registration",
                "UnwindFragmentInfo",
            ):
                yield f"{module_name}.{name}{signature(definition)}"
            elif member.startswith("__") and inspect.isfunction(definition):
                yield f"{module_name}.{name}.{member}"
            elif not member.startswith("_"):
                definition = getattr(definition, "__func__", definition)
                call = signature(definition) if inspect.isfunction(definition) else ""
                yield f"{module_name}.{name}.{member}{call}"


def found_and_pinned():
    found = [line for module in PUBLIC_MODULES for line in public_names(module)]
    return found, (ROOT / "tests" / "public_names.txt").read_text().splitlines()


def test_public_names_are_pinned():
    """A new name, or a new signature of an old one, needs a new line."""
    found, pinned = found_and_pinned()
    special = {line: match[1] for line in found if (match := re.search(r"\.__(\w+)__$", line))}
    required = [line for line in found if line not in special or special[line] in PROTOCOLS]
    assert [line for line in required if line not in pinned] == []


def parameters(line):
    """Those of a listed signature. A default such as <built-in function print> becomes a string."""
    text = re.sub(r"<[^>]*>", lambda match: repr(match[0]), line.partition("(")[2][:-1])
    return list(inspect.signature(eval(f"lambda {text}: None")).parameters.values())


def keeps(new, old):
    """Whether `new` is the line `old`, or adds only optional parameters that displace none."""
    if "(" not in new or "(" not in old or new.partition("(")[0] != old.partition("(")[0]:
        return new == old
    if old.startswith("jitunwind.Emitter."):  # users write these methods, and we call them
        return new == old
    before, after = parameters(old), parameters(new)
    positional = [p for p in before if p.kind != p.KEYWORD_ONLY]
    return (
        after[: len(positional)] == positional
        and all(p in after for p in before)
        and all(p in before or p.default is not p.empty for p in after)
    )


def test_pinned_names_are_kept():
    """Lines are only ever added to the list, and each can still be used as it is written."""
    found, pinned = found_and_pinned()
    assert [old for old in pinned if not any(keeps(new, old) for new in found)] == []


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=0, *, c=2)", True),
        ("f(a, b=1, *, d=<built-in function print>, c=2)", True),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=1)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
        ("f", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, is_kept):
    assert keeps(new, "f(a, b=1, *, c=2)") == is_kept
