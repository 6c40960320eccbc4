"""The code of two real JITs, which run under qemu."""

import re

import pytest

from tests.native import linux
from tests.support import jit_corpora
from tests.support import linux as cfi

pytestmark = pytest.mark.native


def test_the_examples_backtrace_crosses_llvmlites_frames():
    printed = linux.output(linux.python("-m", "examples.llvm_backtrace"))
    assert re.search(r"#0 +hop\+(0x\w+) \(JIT\)\n#1 +hop\+\1 \(JIT\)\n#2 +libffi", printed)
    assert "Py_BytesMain" in printed


def test_llvms_own_section_is_verified_and_registered():
    printed = linux.output(linux.python("-m", "tests.native.llvm_section_guest"))
    assert re.match(r"proved\nhop\nhop\nlibffi.*Py_BytesMain", printed, re.DOTALL)


def test_cranelifts_functions_get_its_frames():
    functions = cfi.functions(jit_corpora.cranelift("speed", count=40))
    assert set(map(cfi.outcome, functions)) == {cfi.SAME, cfi.MOVED}
