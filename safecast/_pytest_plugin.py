"""`pytest --safecast`, or `safecast = true` in the ini file. Does nothing until asked."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pytest

import safecast

_OUTPUT_KEY = "safecast_fired"


def pytest_addoption(parser: pytest.Parser) -> None:
    description = "guard the tests against known compiler faults"
    parser.addoption("--safecast", action="store_true", help=description)
    parser.addini("safecast", description, type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Early, since a conftest.py may compile."""
    _start(early_config, early_config.known_args_namespace.safecast)


def pytest_configure(config: pytest.Config) -> None:
    """For a plugin that is named in a conftest.py, and so misses the early hook."""
    _start(config, config.getoption("safecast"))


def _start(config: pytest.Config, flag: bool) -> None:
    if (flag or config.getini("safecast")) and not config.pluginmanager.has_plugin(_OUTPUT_KEY):
        try:
            safecast.install()
        except safecast.SafecastError as error:
            raise pytest.UsageError(f"safecast: {error}") from None
        config.add_cleanup(safecast.uninstall)
        config.pluginmanager.register(_Report(), _OUTPUT_KEY)


def _label(status: Any) -> str:
    return str(status.id) + (" (reported only)" if status.evidence == "reported" else "")


class _Report:
    def __init__(self) -> None:
        self._fired: Counter[str] = Counter()

    def pytest_report_header(self) -> str:
        active = [_label(status) for status in safecast.status() if status.state == "active"]
        return f"safecast: {len(active)} active rules: {', '.join(active)}".rstrip(": ")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._fired.update({_label(s): s.fired for s in safecast.status() if s.fired})
        if (to_controller := getattr(session.config, "workeroutput", None)) is not None:
            to_controller[_OUTPUT_KEY] = dict(self._fired)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """A pytest-xdist worker has ended."""
        self._fired.update(getattr(node, "workeroutput", {}).get(_OUTPUT_KEY, {}))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = ", ".join(f"{name} x{count}" for name, count in self._fired.most_common())
        terminalreporter.write_line(f"safecast: fired: {counts or 'none'}")
