"""Show this host, and whether each rule is active on it and why."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any

from safecast import _advice, _environment_switch, host
from safecast._guard import current_facts, decide
from safecast._settings import Settings
from safecast.cli import _shared
from safecast.frameworks import all_frameworks
from safecast.table import Table, why_unaffected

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
    from safecast.host.named import cpu_name

    machine = host.detect()
    facts = {name: current_facts(framework) for name, framework in all_frameworks().items()}
    rules = []
    for rule in table.rules.values():
        own = facts[rule.framework]
        state, reason = decide(rule, own, settings)
        upgrade = None
        if own and why_unaffected(rule, own) is None:
            upgrade = _advice.nearest_without(table, [rule], machine, own.version)[1]
        rules.append({
            "id": rule.id,
            "framework": rule.framework,
            "state": state,
            "reason": reason,
            "evidence": rule.evidence,
            "tier": rule.tier,
            "symptom": rule.symptom,
            "note": rule.note,
            "needless_from": upgrade,
        })  # fmt: skip
    frameworks = {
        name: {
            "package": all_frameworks()[name].distribution,
            "version": own.version,
            "measured": _advice.is_measured(table, name, own.version),
            "target_features": sorted(own.features),
            "details": dict(own.details),
        }
        for name, own in facts.items()
        if own
    }
    return {
        "host": {**asdict(machine), "features": sorted(machine.features), "cpu": cpu_name()},
        "table": table.version,
        "mode": settings.mode,
        "enabled_for_environment": _environment_switch.is_enabled(),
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
    for name in all_frameworks():
        if found := report["frameworks"].get(name):
            parts = [f"{found['package']} {found['version']}"]
            parts += [f"{key}: {value}" for key, value in found["details"].items()]
            if not found["measured"]:
                parts.append("UNMEASURED release: open rules stay on; run `safecast check`")
            summary.append((name, ", ".join(parts)))
        else:
            summary.append((name, "not installed"))
    _shared.print_columns(summary)
    print()
    rows = []
    for rule in sorted(report["rules"], key=lambda rule: rule["state"]):
        upgrade = f"; needless from {rule['needless_from']}" if rule["needless_from"] else ""
        evidence = _shared.evidence_label(rule["evidence"])
        rows.append((rule["id"], rule["state"], evidence, rule["reason"] + upgrade))
    _shared.print_columns(rows)
