import sys

import pytest

import jitunwind as ju
from jitunwind import host
from jitunwind.host import _process
from tests.host.arena import BASE, SIZE


@pytest.fixture
def table(monkeypatch):
    """An empty table, in a process that takes itself for ARM64."""
    if sys.platform != "linux" or sys.maxsize < 1 << 32:
        pytest.skip("these tests ask the libgcc of a 64-bit Linux")
    monkeypatch.setattr(_process, "_own_architecture", lambda: "arm64")
    yield ju.FunctionTable("arm64", BASE, SIZE)
    for registration in list(host._open):
        registration.close()
