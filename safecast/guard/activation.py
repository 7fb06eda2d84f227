"""Which rules are active, and on what evidence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from safecast import host, table
from safecast._errors import SafecastError, unknown
from safecast.adapter import Adapter, adapters, vocabularies
from safecast.guard.settings import Settings
from safecast.table import Facts, Rule, Table
from safecast.table.measurements import Cache, Measurement, is_measured, shipped_record
from safecast.table.select import is_shipped

APPLIED = ("active", "unguarded")
"""The states in which the hook is given a rule. One that does not cure can still warn or raise."""


class Decision(NamedTuple):
    state: str
    reason: str
    basis: str = "switch"
    """Or "check": this host's own probes; "record": those of this release on other hosts;
    "bounds": the rule's `when` alone."""


@dataclass(frozen=True)
class Evidence:
    """What is known of one framework here."""

    facts: Facts
    checked: Mapping[str, Measurement] = field(default_factory=dict)
    """What `safecast check` has stored, by rule."""

    @classmethod
    def gather(cls, framework: str, facts: Facts, loaded: Table) -> Evidence:
        return cls(facts, cache_of(framework, facts).read(loaded.of(framework)))

    def is_complete(self, framework: str, rules: list[Rule]) -> bool:
        """False if some rule's state rests on nothing but trust in its bounds."""
        facts = self.facts
        return is_measured(framework, facts.version, facts.device) or all(
            rule.id in self.checked for rule in rules if rule.can_be_probed_on(facts.device)
        )


def load_table(settings: Settings) -> Table:
    loaded = table.load(vocabularies(), settings.rules, shipped=not settings.ignore_table)
    # Without the table, switches that name its rules have nothing to act on, and do no harm.
    for switch, ids in (("DISABLE", settings.disable), ("FORCE", settings.force)):
        if ids and not settings.ignore_table and (strays := ids - loaded.rules.keys()):
            problem = unknown("rule", min(strays), loaded.rules)
            raise SafecastError(f"SAFECAST_{switch} or {switch.lower()}=: {problem}")
    return loaded


def cache_of(framework: str, facts: Facts) -> Cache:
    return Cache(framework, facts, host.detect().cpu_id)


def facts_on(device: str, framework: Adapter, machine: host.Host, version: str) -> Facts:
    facts = framework.describe(machine, version)
    if device == "cpu":
        return facts
    from safecast.host import nvidia

    on_gpu = replace(facts, features=frozenset(), details={}, flags=framework.gpu_flags())
    return replace(on_gpu, device=device, gpu=nvidia.installed_versions())


def current_facts(framework: Adapter, device: str | None = None) -> Facts | None:
    """On the target device, unless one is named."""
    device = device or host.target_device()
    if device not in framework.devices or (version := framework.installed_version()) is None:
        return None
    return facts_on(device, framework, host.detect(), version)


def current_evidence(loaded: Table, device: str | None = None) -> dict[str, Evidence]:
    """For each framework that is installed."""
    facts = {name: current_facts(framework, device) for name, framework in adapters().items()}
    return {name: Evidence.gather(name, own, loaded) for name, own in facts.items() if own}


def decide(rule: Rule, evidence: Evidence | None, settings: Settings) -> Decision:
    """`evidence` is None if the framework is not installed."""
    if settings.disable_all or rule.id in settings.disable:
        return Decision("disabled", "switched off by SAFECAST_DISABLE or disable=")
    if evidence is None:
        missing = adapters()[rule.framework].distribution
        return Decision("inactive", f"{missing} is not installed", "bounds")
    if rule.id in settings.force:
        return Decision("active", "switched on by SAFECAST_FORCE or force=")
    decision = state_by_evidence(rule, evidence)
    if decision.state in APPLIED and rule.tier == "exact" and not settings.exact:
        reason = f"{decision.reason}; it is of the last bit, and SAFECAST_EXACT=1 cures it"
        return Decision("inactive", reason, decision.basis)
    return decision


def state_by_evidence(rule: Rule, evidence: Evidence) -> Decision:
    """By the evidence alone, whatever the switches and the tier."""
    facts, checked = evidence.facts, evidence.checked.get(rule.id)
    if checked is Measurement.CURED:
        return Decision("active", "`safecast check` saw the fault here, and its cure", "check")
    if checked is Measurement.UNCURED:
        return Decision("unguarded", "`safecast check` saw the fault here, and no cure", "check")
    if checked is Measurement.ABSENT:
        return Decision("inactive", "`safecast check` did not see the fault here", "check")
    record = shipped_record(rule.framework, facts.device)
    recorded = record.measurements(rule.id, facts)
    if reason := table.why_unaffected(rule, facts):
        return Decision(
            "inactive", reason, "record" if Measurement.ABSENT in recorded else "bounds"
        )
    if Measurement.CURED in recorded:
        return Decision("active", f"measured on release {facts.version} on {facts.arch}", "record")
    nearest = record.nearest(rule.id, facts) if is_shipped(rule) else []
    if nearest and nearest != [facts.version.partition("+")[0]]:
        reason = f"not measured on release {facts.version}; it follows {' and '.join(nearest)}"
        return Decision("active", reason, "bounds")
    return Decision("active", f"release {facts.version} is within the rule's bounds", "bounds")
