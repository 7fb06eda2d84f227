"""The guard's decisions: which rules are active, and what a match leads to."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from safecast import host, table
from safecast._errors import KnownFaultError, SafecastError, SafecastWarning, unknown
from safecast._settings import Settings
from safecast._source import calling_line
from safecast.frameworks import Framework, all_frameworks, vocabularies
from safecast.table import Facts, Rule, Table

logger = logging.getLogger("safecast")


@dataclass(frozen=True)
class RuleStatus:
    id: str
    state: str
    """"active", "inactive", "disabled", or "unguarded": the rule applies, but nothing is hooked."""
    reason: str
    evidence: str
    fired: int


def load_table(settings: Settings) -> Table:
    loaded = table.load(vocabularies(), settings.rules, shipped=not settings.ignore_table)
    # Without the table, switches that name its rules have nothing to act on, and do no harm.
    for switch, ids in (("DISABLE", settings.disable), ("FORCE", settings.force)):
        if (strays := ids - loaded.rules.keys()) and not settings.ignore_table:
            problem = unknown("rule", min(strays), loaded.rules)
            raise SafecastError(f"SAFECAST_{switch} or {switch.lower()}=: {problem}")
    return loaded


def decide(rule: Rule, facts: Facts | None, settings: Settings) -> tuple[str, str]:
    """The rule's state and the reason. `facts` is None if the framework is not installed."""
    if settings.disable_all or rule.id in settings.disable:
        return "disabled", "switched off by SAFECAST_DISABLE or disable="
    if facts is None:
        return "inactive", f"{all_frameworks()[rule.framework].distribution} is not installed"
    if rule.id in settings.force:
        return "active", "switched on by SAFECAST_FORCE or force="
    if reason := table.why_unaffected(rule, facts):
        return "inactive", reason
    if rule.tier == "exact" and not settings.exact:
        return "inactive", "a last-bit fault is present; SAFECAST_EXACT=1 or exact=True cures it"
    return "active", f"release {facts.version} has this fault on this host"


def current_facts(framework: Framework) -> Facts | None:
    version = framework.installed_version()
    return None if version is None else framework.describe(host.detect(), version)


class FrameworkGuard:
    """The `frameworks.Guard` of one framework under fixed settings."""

    def __init__(
        self, framework: Framework, loaded: Table, settings: Settings, fired: Counter[str]
    ) -> None:
        self._framework = framework
        self._rules = [rule for rule in loaded.rules.values() if rule.framework == framework.name]
        self._settings = settings
        self._fired = fired
        self._counting = threading.Lock()

    def facts(self) -> Facts:
        facts = current_facts(self._framework)
        if facts is None:
            raise SafecastError(f"the version of {self._framework.distribution} is unknown")
        return facts

    def active_rules(self, facts: Facts) -> tuple[Rule, ...]:
        return tuple(r for r in self._rules if decide(r, facts, self._settings)[0] == "active")

    def fire(self, rule: Rule, where: Callable[[], str | None] | None = None) -> bool:
        with self._counting:
            self._fired[rule.id] += 1
        if self._settings.mode == "raise":
            self.refuse(rule, "SAFECAST_MODE=fix lets safecast handle it.", where)
        if self._settings.mode == "warn":
            warnings.warn(_describe(rule, where), SafecastWarning, stacklevel=1)
            return False
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s Remedy: %s.", _describe(rule, where), rule.remedy.name)
        return True

    def refuse(self, rule: Rule, advice: str, where: Callable[[], str | None] | None) -> None:
        raise KnownFaultError(f"{_describe(rule, where)} {advice}")


def _describe(rule: Rule, where: Callable[[], str | None] | None) -> str:
    line = (where and where()) or calling_line() or "unknown line"
    label = " (known only from a report)" if rule.evidence == "reported" else ""
    return f"{line}: known compiler fault {rule.id}{label}: {rule.symptom}"
