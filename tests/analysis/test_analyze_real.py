"""`analyze` against the CFI of gcc, clang, rustc and llvmlite."""

from collections import Counter

import pytest

from tests.support import jit_corpora, judges, linux
from tests.support.effort import THOROUGH

pytestmark = pytest.mark.judge


def outcomes(data):
    return Counter(map(linux.outcome, linux.functions(data)))


def test_the_libraries_get_their_compilers_frames():
    # The two large ones take seconds even to read.
    names = linux.LIBRARIES if THOROUGH else ("libcxxabi", "libgcc")
    found = Counter()
    for name in names:
        found += outcomes(judges.cached(f"linux-{name}.so").read_bytes())
    assert found[linux.SAME] >= 0.99 * found.total() > 0
    assert {each for each in found if each.startswith("different")} <= {linux.RELOADED}


@pytest.mark.parametrize("level", [0, 2])
def test_llvmlites_functions_get_its_frames_unless_they_cannot_run(level):
    found = outcomes(jit_corpora.llvmlite(level, count=100 if THOROUGH else 20))
    assert found.keys() - {linux.MISCOMPILED} == {linux.SAME}
