"""The guard as one framework's adapter sees it: its rules, and what a match leads to."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from safecast._errors import KnownFaultError, SafecastError, printable
from safecast._events import emit, warn_at
from safecast.adapter import Adapter, Where
from safecast.guard.activation import APPLIED, Evidence, current_facts, decide
from safecast.guard.children import EXPLAIN_VARIABLE
from safecast.guard.settings import Settings
from safecast.guard.user_line import as_shown, best_line, is_allowed
from safecast.table import Facts, Rule, Table

if TYPE_CHECKING:
    from safecast.table.match import Matcher

_announced: set[tuple[str, str]] = set()


class ActiveRules:
    """The `frameworks.Guard` of one framework under fixed settings."""

    def __init__(
        self, framework: Adapter, loaded: Table, settings: Settings, fired: Counter[str]
    ) -> None:
        self._framework, self._table, self._settings = framework, loaded, settings
        self._fired = fired
        self._counting = threading.Lock()
        self.cures = settings.mode != "warn"
        self.devices = tuple(x for x in settings.devices if x in framework.devices)

    def facts(self, device: str = "cpu") -> Facts:
        facts = current_facts(self._framework, device)
        if facts is None:
            raise SafecastError(f"the version of {self._framework.distribution} is unknown")
        return facts

    def active_rules(self, facts: Facts) -> tuple[Rule, ...]:
        name = self._framework.name
        rules, evidence = self._table.of(name), Evidence.gather(name, facts, self._table)
        switched = self._settings.force | self._settings.disable
        undecided = [rule for rule in rules if rule.id not in switched]
        device = facts.device
        # An adapter may ask "what if".
        is_real = (name, device) not in _announced and facts == self.facts(device)
        if is_real and not evidence.is_complete(name, undecided):
            _announced.add((name, device))
            place, option = (
                ("", "") if device == "cpu" else (f" on {device}", f" --device {device}")
            )
            message = (
                f"safecast has not measured {self._framework.distribution} {facts.version}{place}, "
                f"so it may leave a known fault uncured. Run `safecast check{option}` once on this "
                "host."
            )
            warn_at(best_line(None), message)
        return tuple(r for r in rules if decide(r, evidence, self._settings).state in APPLIED)

    def matcher(self, rules: Iterable[Rule]) -> Matcher:
        from safecast.table.match import Matcher

        if request := os.environ.get(EXPLAIN_VARIABLE):
            from safecast.guard.explaining import ExplainingMatcher

            return ExplainingMatcher(rules, request)
        return Matcher(rules)

    def fire(self, rule: Rule, *sites: Where | None, device: str = "cpu") -> bool:
        with self._counting:
            self._fired[rule.id] += 1
        where = next(iter(sites), None)
        emit(
            "fired",
            lambda: best_line(where and where()),
            framework=rule.framework,
            rule=rule.id,
            device=device,
        )
        if (mode := self._settings.mode) == "fix":
            return True
        for line in dict.fromkeys(_lines(sites)):
            if is_allowed(line, rule.id):
                continue
            if mode == "raise":
                advice = f"To accept the cure, end that line with `# safecast: allow {rule.id}`."
                raise KnownFaultError(f"{_describe(rule, line)} {advice}")
            warn_at(line, f"{_describe(rule, line)} SAFECAST_MODE=warn leaves it uncured.")
        return self.cures

    def refuse(self, rule: Rule, advice: str, where: Where | None) -> None:
        raise KnownFaultError(f"{_describe(rule, next(_lines([where])))} {printable(advice)}")


def _lines(sites: Iterable[Where | None]) -> Iterator[str]:
    for line in dict.fromkeys(where and where() for where in sites) or [None]:
        yield best_line(line) or "unknown line"


def _describe(rule: Rule, line: str) -> str:
    label = " (known only from a report)" if rule.evidence == "reported" else ""
    return f"{as_shown(line)}: known compiler fault {rule.id}{label}: {printable(rule.symptom)}"
