"""`pytest --safecast`, or `safecast = true` in the ini file. Does nothing until asked."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

import safecast

_OUTPUT_KEY = "safecast_fired"
_CHECKS_KEY = "safecast_checks"
_TESTS_SHOWN = 5


def pytest_addoption(parser: pytest.Parser) -> None:
    description = "guard the tests against known compiler faults"
    parser.addoption("--safecast", action="store_true", help=description)
    parser.addini("safecast", description, type="bool", default=False)
    description = "also check compiled programs against an independent run, and heal them"
    parser.addoption("--safecast-verify", action="store_true", help=description)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Early, since a conftest.py may compile."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """For a plugin that is named in a conftest.py, and so misses the early hook."""
    _start(config, config.option)


def _start(config: pytest.Config, options: Any) -> None:
    is_asked = options.safecast or options.safecast_verify or config.getini("safecast")
    if is_asked and not config.pluginmanager.has_plugin(_OUTPUT_KEY):
        from safecast import _state

        was_installed = _state.is_installed()
        try:
            safecast.install(verify=options.safecast_verify or None)
        except safecast.SafecastError as error:
            raise pytest.UsageError(f"safecast: {error}") from None
        if not was_installed:
            config.add_cleanup(safecast.uninstall)
        config.pluginmanager.register(_Report(), _OUTPUT_KEY)


class _Report:
    def __init__(self) -> None:
        from safecast import _state

        self._firings = _state.firings
        self._seen = self._firings()
        self._fired: dict[str, Counter[str]] = {}
        """For each rule, how often it fired in each test; "" stands for outside any."""

    def pytest_report_header(self) -> str:
        from safecast._status import label

        active = [label(status) for status in safecast.status() if status.state == "active"]
        return f"safecast: {len(active)} active rules: {', '.join(active)}".rstrip(": ")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, None, None]:
        self._credit("")
        yield
        self._credit(item.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._credit("")
        if (to_controller := getattr(session.config, "workeroutput", None)) is not None:
            to_controller[_OUTPUT_KEY] = {rule: dict(tests) for rule, tests in self._fired.items()}
            to_controller[_CHECKS_KEY] = pickle.dumps(safecast.status().self_check)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """A pytest-xdist worker has ended."""
        for rule, tests in getattr(node, "workeroutput", {}).get(_OUTPUT_KEY, {}).items():
            self._fired.setdefault(rule, Counter()).update(tests)
        ours, theirs = (
            safecast.status().self_check,
            getattr(node, "workeroutput", {}).get(_CHECKS_KEY),
        )
        if ours is not None and theirs and (found := pickle.loads(theirs)) is not None:
            ours._add(found)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from safecast._status import label

        labels = {status.id: label(status) for status in safecast.status()}
        fired = sorted(self._fired.items(), key=lambda item: -item[1].total())
        counts = ", ".join(f"{labels.get(rule, rule)} x{tests.total()}" for rule, tests in fired)
        terminalreporter.write_line(f"safecast: fired: {counts or 'none'}")
        for rule, tests in fired:
            names = [name or "outside any test" for name in tests]
            if len(names) > _TESTS_SHOWN and terminalreporter.verbosity < 1:
                names[_TESTS_SHOWN:] = [f"{len(names) - _TESTS_SHOWN} more (-v shows them)"]
            terminalreporter.write_line(f"  {rule}: {', '.join(names)}")
        if (checked := safecast.status().self_check) is not None:
            terminalreporter.write_line(f"safecast: self-check: {checked!r}")

    def _credit(self, test: str) -> None:
        seen, self._seen = self._seen, self._firings()
        for rule, count in (self._seen - seen).items():
            self._fired.setdefault(rule, Counter())[test] += count
