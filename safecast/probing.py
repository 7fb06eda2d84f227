"""Runs rules' probes on the real compiler: bare, and under each rule alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import safecast
from safecast._errors import KnownFaultError, SafecastError, first_line
from safecast.adapter import adapters
from safecast.guard.activation import current_facts, load_table
from safecast.guard.settings import Settings
from safecast.host import target_device
from safecast.sandbox import CallFailed, Raised, Sandbox
from safecast.table import Facts, Range, Rule, parse_version
from safecast.table.measurements import Measurement
from safecast.table.select import is_shipped

DEFAULT_TIMEOUT = 120.0
_START_TIMEOUT = 900.0  # importing a framework takes minutes under emulation
_WORST_FIRST = ("wrong", "failed", "inexpressible", "refused", "right")


@dataclass(frozen=True)
class Run:
    kind: str
    """"right", "wrong", "refused" by safecast, "inexpressible" in this release, or "failed" for
    a reason other than the compiler."""
    detail: str = ""

    @property
    def is_unknown(self) -> bool:
        return self.kind in ("failed", "inexpressible")


@dataclass(frozen=True)
class Probed:
    """One rule's probes, in order."""

    bare: list[Run]
    guarded: list[Run]
    """Under the rule alone. A probe that showed no fault is not run again, and repeats here."""

    @property
    def measurement(self) -> Measurement:
        cures = [g for b, g in zip(self.bare, self.guarded, strict=True) if b.kind == "wrong"]
        if cures:
            is_cured = all(run.kind in ("right", "refused") for run in cures)
            return Measurement.CURED if is_cured else Measurement.UNCURED
        return Measurement.UNKNOWN if worst(self.bare).is_unknown else Measurement.ABSENT


def worst(runs: list[Run]) -> Run:
    return min(runs, key=lambda run: _WORST_FIRST.index(run.kind))


class Prober(contextlib.ExitStack):
    """For the rules that `settings` load. Holds two sandboxes for each framework that it meets."""

    def __init__(self, settings: Settings, timeout: float = DEFAULT_TIMEOUT) -> None:
        super().__init__()
        self._settings, self._timeout = settings, timeout
        self._ids = frozenset(load_table(settings).rules)
        self._sandboxes: dict[tuple[str, bool], Sandbox] = {}

    def facts(self, framework: str) -> Facts:
        """As a process that has imported the framework sees them. Raises CallFailed."""
        facts: Facts = self._sandbox(framework).call(_start, framework, timeout=_START_TIMEOUT)
        return facts

    def probe(self, rule: Rule) -> Probed:
        bare = [self._run(rule, probe, None) for probe in rule.probes]
        alone = self._settings.for_rule_alone(rule.id, self._ids)
        pairs = zip(rule.probes, bare, strict=True)
        guarded = [self._run(rule, p, alone) if run.kind == "wrong" else run for p, run in pairs]
        return Probed(bare, guarded)

    def mistakes(self, rule: Rule) -> Iterator[str]:
        """Malformed probes, and patterns and probes that do not meet.

        Raises NotImplementedError if the installed release cannot show the probes' graphs.
        """
        exercised: set[int] = set()
        for number, probe in enumerate(rule.probes, start=1):
            if probe.get("device", target_device()) != target_device():
                raise NotImplementedError(f"a probe needs the device {probe['device']}")
            try:
                self.facts(rule.framework)
                sandbox = self._sandbox(rule.framework)
                matched = sandbox.call(_matched_patterns, rule, probe, timeout=self._timeout)
            except CallFailed as failure:
                if not (isinstance(failure, Raised) and failure.is_refusal):
                    raise NotImplementedError(str(failure)) from None
                yield f"probe {number}: {first_line(failure.message)}"
                continue
            release = parse_version(self.facts(rule.framework).version)
            if not matched and not Range.of_versions(probe.get("fails_on", ">=0")).holds(release):
                matched = range(len(rule.match))  # a mended compiler may never make the op
            if not matched:
                yield f"probe {number}: the rule does not match it, so it cannot show the cure"
            exercised.update(matched)
        for position in sorted(set(range(len(rule.match))) - exercised):
            yield f"pattern {position + 1}: no probe exercises it"

    def _sandbox(self, name: str, guarded: bool = False) -> Sandbox:
        """The bare one is apart, since a fault may have corrupted its memory."""
        if (name, guarded) not in self._sandboxes:
            sandbox = Sandbox(Settings(disable_all=True).to_environment(), adapters()[name].preload)
            self._sandboxes[name, guarded] = self.enter_context(sandbox)
        return self._sandboxes[name, guarded]

    def _run(self, rule: Rule, probe: Mapping[str, Any], settings: Settings | None) -> Run:
        if probe.get("device", target_device()) != target_device():
            return Run("inexpressible", f"it needs --device {probe['device']}")
        sandbox = self._sandbox(rule.framework, guarded=settings is not None)
        try:
            facts = sandbox.call(_start, rule.framework, timeout=_START_TIMEOUT)
        except CallFailed as failure:
            return Run("failed", f"cannot start {rule.framework}: {failure}")
        masked = probe.get("masked_on")
        if masked and Range.of_versions(masked).holds(parse_version(facts.version)):
            return Run("inexpressible", "on this release, another fault hides what the probe shows")
        try:
            run: Run = sandbox.call(_run, rule.framework, probe, settings, timeout=self._timeout)
        except Raised as error:
            # A shipped probe is well formed, so it is the release that has changed.
            if error.is_refusal and not is_shipped(rule):
                raise SafecastError(f"{rule.source}: rule {rule.id!r}: {error.message}") from None
            return Run("failed", str(error))
        except CallFailed as failure:
            return Run("wrong", str(failure))
        if settings is None and probe.get("corrupts_memory"):
            sandbox.close()  # else a later probe might die of it
        return run


def guard_with(settings: Settings) -> None:
    """In a sandbox, replaces the guard with one of just these settings."""
    safecast.uninstall()
    os.environ.update(settings.to_environment(), SAFECAST_EVENTS="")
    safecast.install(verify=False)


def _start(framework: str) -> Facts | None:
    adapters()[framework].probes()
    return current_facts(adapters()[framework])


def _run(framework: str, probe: Mapping[str, Any], settings: Settings | None) -> Run:
    if settings:
        guard_with(settings)
    try:
        problem = adapters()[framework].probes().run_probe(probe)
    except NotImplementedError as error:
        return Run("inexpressible", str(error))
    except KnownFaultError as error:
        return Run("refused", str(error))
    return Run("wrong", first_line(problem)) if problem else Run("right")


def _matched_patterns(rule: Rule, probe: Mapping[str, Any]) -> list[int]:
    from safecast.table.match import Matcher

    matchers = [Matcher([replace(rule, match=(pattern,))]) for pattern in rule.match]
    graphs = adapters()[rule.framework].probes().probe_graphs(probe)
    return [n for graph in graphs for n, matcher in enumerate(matchers) if matcher.find(graph)]
