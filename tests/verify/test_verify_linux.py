"""The CFI of gcc, clang and rustc in libraries. What is called wrong must fail when it runs."""

import random
from collections import Counter

import pytest

from jitunwind._binaries.detect import read_binary
from jitunwind._cli.verdicts import reports_on
from tests.support import judges, linux
from tests.support.effort import THOROUGH
from tests.support.forced_run import lost_registers

pytestmark = pytest.mark.judge


def reports(name, count, *, calls_only):
    """By the address of the function. `count` is the size of a quick sample."""
    binary = read_binary(judges.cached(f"linux-{name}.so").read_bytes())
    entries = binary.entries
    if not THOROUGH and len(entries) > count:
        entries = random.Random(name).sample(entries, count)
    found = reports_on(binary, entries, calls_only=calls_only)
    return dict(zip((entry.start for entry in entries), found, strict=True))


@pytest.mark.parametrize("name", linux.LIBRARIES)
def test_nearly_all_calls_are_proved_and_none_is_wrong(name):
    verdicts = Counter(each.verdict for each in reports(name, 220, calls_only=True).values())
    assert verdicts["proved"] >= 0.97 * verdicts.total() > 0
    assert not verdicts["wrong"]


# pyelftools takes seconds to read the large ones.
@pytest.mark.parametrize("name", ["libcxxabi", "pydantic"] if THOROUGH else ["libcxxabi"])
def test_each_wrong_instruction_fails_when_it_runs(name):
    data = judges.cached(f"linux-{name}.so").read_bytes()
    functions = {each.address: each for each in linux.functions(data)}
    found = reports(name, 40, calls_only=False)
    wrong = [(at, f) for at in found for f in found[at].findings if f.verdict == "wrong"]
    assert not any(finding.affects_call for _, finding in wrong)
    lost = [lost_registers(functions[address], finding.offset) for address, finding in wrong]
    assert set() not in lost
    assert lost.count(None) < 0.1 * len(lost)  # no direct branches lead there
    for address in [at for at in found if found[at]][:200]:  # the judge does not blame just any
        assert not lost_registers(functions[address], len(functions[address].code) // 8 * 4)
