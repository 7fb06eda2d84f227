"""Show this host, and whether each rule is active on it and why."""

from __future__ import annotations

import argparse
import functools
from dataclasses import asdict
from typing import Any

from safecast import host
from safecast.adapter import adapters
from safecast.cli import _shared
from safecast.guard import site_packages
from safecast.guard.activation import APPLIED, current_evidence, decide, state_by_evidence
from safecast.guard.settings import Settings
from safecast.host.named import cpu_name
from safecast.table import Table, why_unaffected
from safecast.table.advice import nearest_without
from safecast.table.gaps import gaps_of
from safecast.table.measurements import is_measured

_BASES = {
    "check": "this host's probes",
    "record": "the table's measurements",
    "bounds": "the rule's bounds alone",
    "switch": "a switch",
}
_NOTABLE_FEATURES = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16", "sve", "sve2")


def configure(parser: argparse.ArgumentParser) -> None:
    """Takes no arguments."""


def run(args: argparse.Namespace) -> int:
    report = examine(*_shared.settings_and_table())
    if args.json:
        _shared.print_json(report)
    else:
        _print(report)
    return 0


def examine(settings: Settings, table: Table) -> dict[str, Any]:

    machine = host.detect()
    evidence = current_evidence(table)
    facts_of = {
        name: functools.cache(functools.partial(adapters()[name].describe, machine))
        for name in evidence
    }
    rules = []
    for rule in table.rules.values():
        own = evidence.get(rule.framework)
        state, reason, basis = decide(rule, own, settings)
        upgrade = None
        if (
            own
            and state_by_evidence(rule, own).state in APPLIED
            and not why_unaffected(rule, own.facts)
        ):
            upgrade = nearest_without([rule], own.facts.version, facts_of[rule.framework])[1]
        rules.append({
            "id": rule.id,
            "framework": rule.framework,
            "state": state,
            "reason": reason,
            "decided_by": basis,
            "evidence": rule.evidence,
            "tier": rule.tier,
            "symptom": rule.symptom,
            "note": rule.note,
            "needless_from": upgrade,
        })  # fmt: skip
    frameworks = {
        name: {
            "package": adapters()[name].distribution,
            "version": own.facts.version,
            "measured": is_measured(name, own.facts.version),
            "rules_checked": len(own.checked),
            "needs_check": not own.is_complete(name, table.of(name)),
            "without_a_rule": gaps_of(name, own.facts.version),
            "target_features": sorted(own.facts.features),
            "details": dict(own.facts.details),
        }
        for name, own in evidence.items()
    }
    return {
        "host": {**asdict(machine), "features": sorted(machine.features), "cpu": cpu_name()},
        "table": table.version,
        "mode": settings.mode,
        "enabled_for_environment": site_packages.is_enabled(),
        "frameworks": frameworks,
        "rules": rules,
    }


def _print(report: dict[str, Any]) -> None:
    machine = report["host"]
    traits = [machine["os"], machine["arch"], f"{machine['cpu']} ({machine['cpu_id']})"]
    traits += ["virtual machine"] * machine["virtual"] + ["under Rosetta"] * machine["translated"]
    summary = [
        ("host", ", ".join(traits)),
        ("features", " ".join(name for name in _NOTABLE_FEATURES if name in machine["features"])),
        ("table", f"{report['table']}, {len(report['rules'])} rules, mode {report['mode']}"),
        (
            "enabled",
            "for this environment" if report["enabled_for_environment"] else "by install() only",
        ),
    ]
    for name in adapters():
        if found := report["frameworks"].get(name):
            parts = [f"{found['package']} {found['version']}"]
            parts += [f"{key}: {value}" for key, value in found["details"].items()]
            if found["needs_check"]:
                parts.append(
                    "UNMEASURED release: it follows the nearest ones; run `safecast check`"
                )
            if found["rules_checked"]:
                parts.append(f"{found['rules_checked']} rules checked on this host")
            summary.append((name, ", ".join(parts)))
        else:
            summary.append((name, "not installed"))
    _shared.print_columns(summary)
    print()
    rows = [("rule", "state", "evidence", "decided by", "reason")]
    for rule in sorted(report["rules"], key=lambda rule: rule["state"]):
        upgrade = f"; needless from {rule['needless_from']}" if rule["needless_from"] else ""
        evidence = _shared.evidence_label(rule["evidence"])
        basis = _BASES[rule["decided_by"]]
        rows.append((rule["id"], rule["state"], evidence, basis, rule["reason"] + upgrade))
    _shared.print_columns(rows)
    _shared.print_gaps([gap for f in report["frameworks"].values() for gap in f["without_a_rule"]])
