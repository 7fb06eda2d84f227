"""Runs each rule's probes in child processes, unguarded and guarded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import safecast
from safecast._errors import SafecastError
from safecast._settings import Settings
from safecast.conformance.workers import CallFailed, Raised, Worker
from safecast.frameworks import all_frameworks
from safecast.table import Rule

DEFAULT_TIMEOUT = 120.0


@dataclass(frozen=True)
class Outcome:
    kind: str
    """"right", "wrong", "refused" by safecast, or "inexpressible" in this release."""
    detail: str = ""


@dataclass(frozen=True)
class Verdict:
    id: str
    verdict: str
    """"unaffected", "mitigated" or "vulnerable"."""
    evidence: str
    tier: str
    unguarded: Outcome
    guarded: Outcome


def check(
    rules: Iterable[Rule], settings: Settings, timeout: float = DEFAULT_TIMEOUT
) -> Iterator[Verdict]:
    # "warn" and "raise" say how to tell the user; the question here is whether the cure works.
    curing = replace(settings, mode="fix")
    with (
        Worker(replace(curing, disable_all=True).to_environment()) as plain,
        Worker(curing.to_environment()) as shielded,
    ):
        for rule in rules:
            unguarded = run_probes(plain, rule, timeout)
            guarded = run_probes(shielded, rule, timeout)
            if guarded.kind == "wrong":
                verdict = "vulnerable"
            else:
                verdict = "mitigated" if unguarded.kind == "wrong" else "unaffected"
            yield Verdict(rule.id, verdict, rule.evidence, rule.tier, unguarded, guarded)


def run_probes(worker: Worker, rule: Rule, timeout: float = DEFAULT_TIMEOUT) -> Outcome:
    """The worst outcome of the rule's probes."""
    outcomes = []
    for probe in rule.probes:
        try:
            outcome = worker.call(_run_here, rule.framework, probe, timeout=timeout)
        except CallFailed as failure:
            if isinstance(failure, Raised) and failure.type_name == SafecastError.__name__:
                raise SafecastError(f"{rule.source}: rule {rule.id!r}: {failure}") from None
            outcome = Outcome("wrong", str(failure).splitlines()[0][:200])
        if outcome.kind == "wrong":
            return outcome
        outcomes.append(outcome)
    return min(outcomes, key=lambda o: ("refused", "right", "inexpressible").index(o.kind))


def _run_here(framework: str, probe: Mapping[str, Any]) -> Outcome:
    safecast.install()
    runner = all_frameworks()[framework].part("probe")
    try:
        problem = runner.run(probe)
    except NotImplementedError as error:
        return Outcome("inexpressible", str(error))
    except safecast.KnownFaultError as error:
        return Outcome("refused", str(error))
    return Outcome("wrong", problem) if problem else Outcome("right")
