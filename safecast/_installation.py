"""The process's one piece of state: the installed guard."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from safecast import _inheritance
from safecast._errors import SafecastError, SafecastWarning
from safecast._guard import FrameworkGuard, RuleStatus, current_facts, decide, load_table, logger
from safecast._settings import Settings
from safecast.frameworks import all_frameworks
from safecast.table import Table


@dataclass
class _Installation:
    arguments: Mapping[str, Any]
    settings: Settings
    table: Table | None
    """None when all is switched off: that switch must work even if a rule file is broken."""
    fired: Counter[str]
    exported: _inheritance.Exported
    detachers: dict[str, Callable[[], None]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


_lock = threading.RLock()
_installed: _Installation | None = None
_program_has_chosen = False
_watched: set[str] = set()


def install(**given: Any) -> None:
    global _installed, _program_has_chosen
    given = {name: _reusable(value) for name, value in given.items() if value is not None}
    with _lock:
        previous = _installed
        arguments = {**previous.arguments, **given} if previous else given
        environment = previous.exported.users_environment() if previous else os.environ
        settings = Settings.from_environment(environment).with_arguments(**arguments)
        _program_has_chosen = True
        if previous and previous.settings == settings:
            previous.arguments = arguments
        else:
            table = None if settings.disable_all else load_table(settings)
            uninstall()
            fired = previous.fired if previous else Counter()
            exported = _inheritance.export(settings)
            _installed = _Installation(arguments, settings, table, fired, exported)
        if settings.disable_all:
            return
        for name in all_frameworks().keys() - _watched - sys.modules.keys():
            import wrapt

            wrapt.register_post_import_hook(functools.partial(_attach, name), name)
            _watched.add(name)
    # Outside the lock, which a thread that is importing a framework will ask for.
    for name in all_frameworks():
        if sys.modules.get(name):
            _attach(name, importlib.import_module(name))  # waits until that import has ended


def autostart() -> None:
    """For the start-up hook, which must not overrule the program's own install or uninstall."""
    if not _program_has_chosen:
        install()


def uninstall() -> None:
    global _installed, _program_has_chosen
    with _lock:
        _program_has_chosen = True
        leaving, _installed = _installed, None
        if leaving:
            leaving.exported.restore()
            for detach in leaving.detachers.values():
                detach()


def status() -> list[RuleStatus]:
    installed = _installed
    settings = installed.settings if installed else Settings.from_environment(os.environ)
    table = installed.table if installed and installed.table else load_table(settings)
    facts = {name: current_facts(framework) for name, framework in all_frameworks().items()}
    statuses = []
    for rule in table.rules.values():
        state, reason = decide(rule, facts[rule.framework], settings)
        failure = installed.failures.get(rule.framework) if installed else "install() has not run"
        if state == "active" and failure:
            state, reason = "unguarded", failure
        fired = installed.fired[rule.id] if installed else 0
        statuses.append(RuleStatus(rule.id, state, reason, rule.evidence, fired))
    return statuses


def _attach(name: str, module: ModuleType) -> None:
    with _lock:
        installed = _installed
        if not (installed and installed.table):
            return
        if name in installed.detachers or name in installed.failures:
            return
        framework = all_frameworks()[name]
        guard = FrameworkGuard(framework, installed.table, installed.settings, installed.fired)
        try:
            installed.detachers[name] = framework.part("hook").attach(guard)
        except (SafecastError, ImportError, AttributeError) as error:
            # Raising here would break the import of a framework that may well be healthy.
            message = installed.failures[name] = f"safecast is NOT guarding {name}: {error}"
            logger.error(message)
            if installed.settings.mode == "raise":
                raise SafecastError(message) from error
            warnings.warn(message, SafecastWarning, stacklevel=1)


def _reusable(value: Any) -> Any:
    return list(value) if hasattr(value, "__next__") else value


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
