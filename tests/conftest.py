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


def pytest_configure(config):
    config.addinivalue_line("markers", "judge: needs LLVM or the files of .ci/fetch-judges")
