import fcntl
import functools
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios
import textwrap
import warnings
from pathlib import Path

import pytest

import safecast
from safecast.adapter import adapters
from safecast.guard.activation import current_evidence, decide, load_table
from safecast.guard.settings import Settings
from safecast.self_check.budget import BUDGET
from safecast.table.measurements import is_measured
from tools import lab as lab_module


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def unmeasured_frameworks():
    versions = {name: each.installed_version() for name, each in adapters().items()}
    return [name for name, known in versions.items() if known and not is_measured(name, known)]


@pytest.fixture(scope="session")
def checked_cache(tmp_path_factory):
    """Empty, but on a release that nobody has measured, it holds what `safecast check` found."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    folder, table = shared / "checked", load_table(Settings())
    folder.mkdir(exist_ok=True)
    for name in unmeasured_frameworks():
        command = [sys.executable, "-m", "safecast", "check", *(r.id for r in table.of(name))]
        with open(shared / f"{name}.checked", "a+") as stamp:  # one worker checks for all
            fcntl.flock(stamp, fcntl.LOCK_EX)
            if not stamp.seek(0, os.SEEK_END):
                subprocess.run(command, env={**os.environ, "SAFECAST_CACHE": str(folder)})
                stamp.write("done")
    return folder


@pytest.fixture(autouse=True)
def no_guard_left_behind(monkeypatch, checked_cache, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("SAFECAST_")]:
        if name != "SAFECAST_LAB":
            monkeypatch.delenv(name)
    cache = shutil.copytree(checked_cache, tmp_path_factory.mktemp("cache"), dirs_exist_ok=True)
    monkeypatch.setenv("SAFECAST_CACHE", str(cache))
    monkeypatch.setenv("SAFECAST_VERIFY", "0")  # else it would heal what a rule fails to cure
    yield
    safecast.uninstall()


@pytest.fixture
def by_default(no_guard_left_behind, monkeypatch):
    """The self-check is as a plain `install()` has it, with the budget of a new process."""
    monkeypatch.delenv("SAFECAST_VERIFY")
    BUDGET._start_anew()


@pytest.fixture
def timeout_signal():
    """Called, it sends a signal whose handler raises TimeoutError."""

    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.fixture
def needs_fault(monkeypatch, python):
    """`needs_fault(id)` gives the table's rule. If the installed release lacks its fault, that is
    planted in child processes, or else the test is skipped."""

    def rule_named(identifier):
        table = load_table(Settings())
        rule = table.rules[identifier]
        state, reason, _ = decide(rule, current_evidence(table).get(rule.framework), Settings())
        if state != "active" and identifier == "update-overwrites-its-source":
            monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("planting")))
            assert "1 mitigated" in python("-m", "safecast", "check", identifier).stdout
        elif state != "active":
            pytest.skip(f"this release does not have {identifier}: {reason}")
        return rule

    return rule_named


@pytest.fixture
def toy(write):
    """The variables under which a child Python has the toy framework."""
    metadata = write("site/toyc-1.0.dist-info/METADATA", "Name: toyc\nVersion: 1.0\n")
    folders = (lab_module.CHECKOUT, Path(__file__).with_name("toy"), metadata.parents[1])
    path = os.pathsep.join(map(str, folders))
    return {"PYTHONPATH": path, "SAFECAST_ADAPTERS": "toyc:toy_adapter"}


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
        path = os.pathsep.join(filter(None, [str(lab_module.CHECKOUT), os.getenv("PYTHONPATH")]))
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": path, **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=1500,
        )

    return run


@pytest.fixture
def write(tmp_path):
    """`write(name, text)` puts dedented text into the scratch folder, and gives the path."""
    if unmeasured_frameworks():  # `check` has never seen a rule that a test writes
        warnings.filterwarnings("ignore", "safecast has not measured", safecast.SafecastWarning)

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write_file


@pytest.fixture
def terminal():
    """A descriptor for a child's stderr, and `read_until(text)`, which gives what it showed."""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 120))

    def read_until(text):
        shown = b""
        while text.encode() not in shown:
            assert select.select([reader], [], [], 600)[0], shown
            shown += os.read(reader, 4096)
        return shown.decode(errors="replace")

    yield writer, read_until
    os.close(reader)
    os.close(writer)
