import os
import signal
import subprocess
import sys
import textwrap

import pytest

import safecast
from tools import lab as lab_module


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_guard_left_behind(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SAFECAST_")]:
        if name != "SAFECAST_LAB":
            monkeypatch.delenv(name)
    yield
    safecast.uninstall()


@pytest.fixture(scope="session")
def lab():
    """`lab(cpu, *packages)` gives an interpreter; mark the test with `pytest.mark.lab`."""
    if missing := lab_module.missing_tools():
        pytest.skip(f"other releases and CPUs need {' and '.join(missing)} on PATH")
    if (sys.platform, os.uname().machine) != ("linux", "x86_64"):
        pytest.skip("the lab runs on Linux on x86_64 only")
    return lab_module.interpreter


@pytest.fixture
def python(tmp_path):
    """`python(*arguments, **variables)` runs this interpreter in a scratch folder."""

    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": str(lab_module.CHECKOUT), **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


@pytest.fixture
def write(tmp_path):
    """`write(name, text)` puts dedented text into the scratch folder, and gives the path."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write_file
