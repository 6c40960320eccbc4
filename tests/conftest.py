import gc

from hypothesis import HealthCheck, settings

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=5000, derandomize=False
)
settings.load_profile("quick")

# The cached binaries are millions of objects, and searching them for cycles takes seconds.
gc.set_threshold(*gc.get_threshold()[:2], 1000)


def pytest_unconfigure():
    gc.freeze()  # or Python searches them once more as it exits


def pytest_configure(config):
    config.addinivalue_line("markers", "judge: needs LLVM or the files of .ci/fetch-judges")
    config.addinivalue_line("markers", "native: runs under qemu; see `tox -e native`")


def pytest_collection_modifyitems(config, items):
    """The native tests run only when `-m` names them."""
    if "native" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("native")])
        items[:] = [item for item in items if not item.get_closest_marker("native")]
