"""The process's one piece of state: the installed guard."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

from safecast._errors import SafecastError
from safecast._events import Listeners, emit, listen, warn_at
from safecast._status import RuleStatus, Statuses, label
from safecast.adapter import adapters
from safecast.guard import children
from safecast.guard.activation import APPLIED, current_evidence, decide, load_table
from safecast.guard.active_rules import ActiveRules
from safecast.guard.settings import Settings
from safecast.guard.user_line import calling_line
from safecast.table import Table

if TYPE_CHECKING:
    from safecast._job import Tally
    from safecast.self_check.result import CheckResult


@dataclass
class _Installation:
    arguments: Mapping[str, Any]
    settings: Settings
    table: Table | None
    """None when all is switched off: that switch must work even if a rule file is broken."""
    fired: Counter[str]
    exported: children.Exported
    checks: CheckResult | None = None
    """None without the self-check."""
    is_on_demand: bool = False
    detachers: dict[str, Callable[[], None]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_lock = threading.RLock()
_verifying = threading.RLock()
_installed: _Installation | None = None
_program_has_chosen = False
_watched: set[str] = set()


def install(*, on_demand: CheckResult | None = None, **given: Any) -> None:
    global _installed, _program_has_chosen
    given = {name: _reusable(value) for name, value in given.items() if value is not None}
    with _lock:
        previous = _installed
        arguments = {**previous.arguments, **given} if previous else given
        environment = previous.exported.users_environment() if previous else dict(os.environ)
        if arguments.get("disable") is True:
            environment = {**environment, "SAFECAST_DISABLE": "1"}
        switches = {k: v for k, v in arguments.items() if k not in ("on_event", "is_programs_own")}
        settings = Settings.from_environment(environment).with_arguments(**switches)
        _program_has_chosen = True
        if previous and previous.settings == settings and on_demand is None:
            previous.arguments = arguments
        elif previous and on_demand is None and _changes_only_checks(previous, settings):
            previous.exported.restore()
            previous.arguments, previous.settings = arguments, settings
            previous.exported = children.export(settings)
        else:
            table = None if settings.disable_all else load_table(settings)
            uninstall()
            fired = previous.fired if previous else Counter()
            exported = children.export(settings)
            checks = _checks(settings, previous) if on_demand is None else on_demand
            _installed = _Installation(
                arguments, settings, table, fired, exported, checks, on_demand is not None
            )
        if _installed and _installed.checks is not None and on_demand is None:
            from safecast.self_check.budget import BUDGET

            BUDGET.share, BUDGET.is_paused = settings.check_budget, settings.verify is False
            BUDGET.is_thorough = bool(settings.verify)
        _listen()
        if settings.disable_all:
            return
        for name in adapters().keys() - _watched - sys.modules.keys():
            import wrapt

            wrapt.register_post_import_hook(functools.partial(_attach, name), name)
            _watched.add(name)
    # Outside the lock, which a thread that is importing a framework will ask for.
    for name in adapters():
        if sys.modules.get(name):
            _attach(name, importlib.import_module(name))  # waits until that import has ended


def _changes_only_checks(installed: _Installation, settings: Settings) -> bool:
    """Then the hooks stay, and with them all that they have healed."""
    old = installed.settings
    rest = replace(settings, verify=old.verify, check_budget=old.check_budget)
    return installed.checks is not None and rest == old


def _checks(settings: Settings, previous: _Installation | None) -> CheckResult | None:
    if previous and previous.checks is not None:
        return previous.checks
    # Under `safecast verify` and `record`, a heal would hide the fault that is looked for.
    is_recorded = {children.RECORDING_VARIABLE, children.RECORD_VARIABLE} & os.environ.keys()
    if settings.verify is False or settings.disable_all or is_recorded:
        return None
    from safecast.self_check.result import CheckResult

    return CheckResult()


def _listen() -> None:
    installed = _installed
    tally: Tally | None = None
    assert installed is not None
    if os.environ.get(children.JOB_VARIABLE) and installed.table:
        tally = _tally()
        tally.labels = {rule.id: label(rule) for rule in installed.table.rules.values()}
        if not installed.is_on_demand:
            tally.checks = installed.checks
    callback, path = installed.arguments.get("on_event"), installed.settings.events
    listen(Listeners(callback, path, _rank, calling_line, tally.note if tally else None))


@functools.cache
def _tally() -> Tally:
    from safecast._job import Tally

    return Tally(_rank)


def _rank() -> int | None:
    """By the framework's own count, or else by that of the launcher."""
    attached = tuple(_installed.detachers) if _installed else ()
    ranks = [adapter.rank() for name, adapter in adapters().items() if name in attached]
    ranks += [int(x) for x in map(os.environ.get, _RANK_VARIABLES) if x and x.isdecimal()]
    return next((rank for rank in ranks if rank is not None), None)


def verify(call: Callable[[], Any]) -> CheckResult:
    """Under the rules that are in force: none, if the program has not installed the guard."""
    global _installed, _program_has_chosen
    from safecast.self_check.result import CheckResult

    found = CheckResult()
    with _verifying:
        before, has_chosen = _installed, _program_has_chosen
        install(on_demand=found, ignore_table=None if before else True)
        try:
            found.value = call()
        finally:
            uninstall()
            if before:
                _installed = replace(before, exported=children.export(before.settings))
                _installed.detachers, _installed.failures = {}, {}
                install()
            _program_has_chosen = has_chosen
    return found


def install_unless_chosen() -> None:
    """For the start-up hook, which must not overrule the program's own install or uninstall."""
    if not _program_has_chosen:
        install()


def is_programs_own() -> bool:
    """True if the program has itself asked for the guard, which `safecast.install` notes."""
    return bool(_installed and _installed.arguments.get("is_programs_own"))


def is_installed() -> bool:
    return _installed is not None


def firings() -> Counter[str]:
    """How often each rule has fired, at less cost than `status`."""
    installed = _installed
    return Counter(installed.fired if installed else ())


def uninstall() -> None:
    global _installed, _program_has_chosen
    with _lock:
        _program_has_chosen = True
        leaving, _installed = _installed, None
        if leaving:
            listen(Listeners())
            leaving.exported.restore()
            for detach in reversed(leaving.detachers.values()):
                detach()


def status() -> Statuses:
    installed = _installed
    settings = installed.settings if installed else Settings.from_environment(os.environ)
    table = installed.table if installed and installed.table else load_table(settings)
    evidence = [current_evidence(table, device) for device in settings.devices]
    statuses = Statuses()
    statuses.self_check = installed.checks if installed else None
    for rule in table.rules.values():
        decisions = [decide(rule, each.get(rule.framework), settings) for each in evidence]
        state, reason, _ = min(decisions, key=lambda decision: decision.state not in APPLIED)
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
        adapter, settings = adapters()[name], installed.settings
        guard, what = ActiveRules(adapter, installed.table, settings, installed.fired), name
        try:
            installed.detachers[name] = adapter.attach(guard)
            emit("attached", framework=name)
            if installed.checks is not None:
                what = f"{name} with the self-check"
                from safecast.self_check.check import SelfCheck, SelfChecks

                if isinstance(adapter, SelfChecks):
                    check = SelfCheck(
                        name, guard, settings, installed.checks, installed.is_on_demand
                    )
                    installed.detachers[what] = adapter.check_programs(check)
        except (SafecastError, ImportError, AttributeError) as error:
            # Raising here would break the import of a framework that may well be healthy.
            message = installed.failures[what] = f"safecast is NOT guarding {what}: {error}"
            emit("unguarded", calling_line, framework=name, program=what)
            if settings.mode == "raise":
                raise SafecastError(message) from error
            warn_at(calling_line(), message)


def _reusable(value: Any) -> Any:
    return list(value) if hasattr(value, "__next__") else value


def _renew_lock() -> None:
    global _lock, _verifying
    _lock, _verifying = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
