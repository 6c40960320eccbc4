"""Sphinx's settings, which make one site of the README, the guide and the docstrings.

The pages are plain Markdown. What only Sphinx understands is added to them here, as they are read.
"""

import inspect
import re
import sys
from pathlib import Path

from numpy.typing import ArrayLike
from sphinx.addnodes import pending_xref
from sphinx.util.typing import stringify_annotation

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

# The order of the pages in the site's contents. Any others follow, by name.
ORDER = [
    "concepts",
    "emitting",
    "analyzing",
    "walking",
    "registering",
    "checking",
    "side-tables",
    "command-line",
    "formats",
    "reference",
    "evidence",
    "contributing",
]

project = "jitunwind"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "docs/*.md"]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 6
myst_ref_domains = ["std"]  # a link to a Python name would be broken in the repository
default_role = "code"
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "inherited-members": "tuple, BaseException"}
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"
html_show_copyright = False
html_show_sourcelink = False


def contents():
    pages = sorted(path.stem for path in (ROOT / "docs").glob("*.md"))
    pages.sort(key=lambda page: ORDER.index(page) if page in ORDER else len(ORDER))
    return "\n```{toctree}\n:hidden:\n" + "".join(f"docs/{page}\n" for page in pages) + "```\n"


def reference(page):
    """The page with a section for each module in its table, to which that row then links."""
    row = re.compile(r"^\| \[`([\w.]+)`\]\(.*?\)", re.MULTILINE)
    linked = row.sub(lambda module: f"| [`{module[1]}`](#{module[1].replace('.', '')})", page)
    section = "\n## {0}\n\n```{{eval-rst}}\n.. automodule:: {0}\n```\n"
    return linked + "".join(map(section.format, row.findall(page)))


def extend_page(app, name, source):
    if name == root_doc:
        source[0] += contents()
    elif name == "docs/reference":
        source[0] = reference(source[0])


def unlink_folders(app, tree):
    """The site has no page for a folder. A link to one that does not exist stays, and fails."""
    here = Path(tree["source"]).parent
    for link in list(tree.findall(pending_xref)):
        is_unresolved = link["reftype"] == "myst" and not link["refdomain"]
        if is_unresolved and (here / link["reftarget"]).is_dir():
            link.replace_self(link.children)


def skip_fields(app, what, name, member, skip, options):
    """A class describes its fields under `Attributes:`, but a named tuple's come with a text."""
    return (inspect.getdoc(member) or "").startswith("Alias for field number") or None


def hide_constructors(app, what, name, member, options, signature, result):
    """Users get these objects from the library, and never make one."""
    if name.rpartition(".")[2] in ("Emitter", "FrameLayout", "Registration", "UnwindFragmentInfo"):
        return "", None


def tidy_signature(app, what, name, member, options, signature, returns):
    """Sphinx cannot parse a dataclass's `<factory>`, and spells out all that an array can be."""
    array = stringify_annotation(ArrayLike, "smart")
    return signature and signature.replace("<factory>", "...").replace(array, "ArrayLike"), returns


def setup(app):
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("source-read", extend_page)
    app.connect("doctree-read", unlink_folders)
    app.connect("autodoc-skip-member", skip_fields)
    app.connect("autodoc-process-signature", hide_constructors)
