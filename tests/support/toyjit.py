"""The toy JIT's samples, and a fixture that runs a program."""

from pathlib import Path

import pytest

from examples.toyjit import cli

PROGRAMS = Path(cli.__file__).parent / "programs"
SAMPLES = sorted(path.stem for path in PROGRAMS.glob("*.scm"))
STRESS = ["--gc-stress", "--max-fragment", "48"]


def sample(name, suffix=".scm"):
    return (PROGRAMS / name).with_suffix(suffix).read_text(encoding="utf-8")


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs a program as `p.scm`, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(source, *options):
        Path("p.scm").write_bytes(source if isinstance(source, bytes) else source.encode())
        return cli.main(["p.scm", *options]), *capsys.readouterr()

    return run
