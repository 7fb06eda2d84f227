"""`pytest --safecast`, or `safecast = true` in the ini file. Does nothing until asked."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

import safecast

_OUTPUT_KEY = "safecast_fired"
_TOTALS_KEY = "safecast_totals"
_TESTS_SHOWN = 5


def pytest_addoption(parser: pytest.Parser) -> None:
    description = "guard the tests against known compiler faults"
    parser.addoption("--safecast", action="store_true", help=description)
    parser.addini("safecast", description, type="bool", default=False)
    description = "guard them, and make the self-check thorough"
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
        report = _Report(config)
        try:
            safecast.install(verify=options.safecast_verify or None)
        except safecast.SafecastError as error:
            raise pytest.UsageError(f"safecast: {error}") from None
        if not was_installed:
            config.add_cleanup(safecast.uninstall)
        config.pluginmanager.register(report, _OUTPUT_KEY)


class _Report:
    def __init__(self, config: pytest.Config) -> None:
        from safecast import _job, _state
        from safecast.guard.children import JOB_VARIABLE

        self._firings = _state.firings
        self._seen = self._firings()
        self._fired: dict[str, Counter[str]] = {}
        """For each rule, how often it fired in each test; "" stands for outside any."""
        self._totals: list[dict[str, Any]] = []
        """Of the processes whose firings are in `_fired`: this one and pytest-xdist's."""
        undo = pytest.MonkeyPatch()
        undo.setenv(JOB_VARIABLE, os.environ.get(JOB_VARIABLE, ""))
        self._folder = _job.new_folder()
        config.add_cleanup(lambda: shutil.rmtree(self._folder, ignore_errors=True))
        config.add_cleanup(undo.undo)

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
        from safecast._job import Totals

        self._credit("")
        self._totals.append(Totals(os.getpid(), checks=safecast.status().self_check).to_json())
        if (to_controller := getattr(session.config, "workeroutput", None)) is not None:
            to_controller[_OUTPUT_KEY] = {rule: dict(tests) for rule, tests in self._fired.items()}
            to_controller[_TOTALS_KEY] = json.dumps(self._totals)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """A pytest-xdist worker has ended."""
        output = getattr(node, "workeroutput", {})
        for rule, tests in output.get(_OUTPUT_KEY, {}).items():
            self._fired.setdefault(rule, Counter()).update(tests)
        self._totals += json.loads(output.get(_TOTALS_KEY, "[]"))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from safecast._job import Totals, check_lines, collect
        from safecast._status import label

        own = list(map(Totals.from_json, self._totals))
        counted = {each.process for each in own}
        children = [each for each in collect(self._folder) if each.process not in counted]
        labels = {status.id: label(status) for status in safecast.status()}
        by_label = {labels.get(rule, rule): tests for rule, tests in self._fired.items()}
        for child in children:
            for rule, count in child.fired.items():
                by_label.setdefault(rule, Counter())[child.test] += count
        fired = sorted(by_label.items(), key=lambda item: -item[1].total())
        counts = ", ".join(f"{rule} x{tests.total()}" for rule, tests in fired)
        terminalreporter.write_line(f"safecast: fired: {counts or 'none'}")
        for rule, tests in fired:
            names = [name or "outside any test" for name in tests]
            if len(names) > _TESTS_SHOWN and terminalreporter.verbosity < 1:
                names[_TESTS_SHOWN:] = [f"{len(names) - _TESTS_SHOWN} more (-v shows them)"]
            terminalreporter.write_line(f"  {rule}: {', '.join(names)}")
        for line in check_lines(own + children):
            terminalreporter.write_line(line)

    def _credit(self, test: str) -> None:
        seen, self._seen = self._seen, self._firings()
        for rule, count in (self._seen - seen).items():
            self._fired.setdefault(rule, Counter())[test] += count
