"""Show which known faults this host has, which of them are cured, and what to do next."""

from __future__ import annotations

import argparse
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from safecast import host
from safecast._errors import printable
from safecast.adapter import adapters
from safecast.cli import _shared
from safecast.guard import site_packages
from safecast.guard.activation import APPLIED, current_evidence, decide, state_by_evidence
from safecast.guard.settings import Settings
from safecast.host import nvidia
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
_MOST_LINES, _WIDTH = 30, 100
_NOTABLE_FEATURES = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16", "sve", "sve2")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="list every rule, and why it is on or off"
    )


def run(args: argparse.Namespace) -> int:
    report = examine(*_shared.settings_and_table())
    if args.json:
        _shared.print_json(report)
    elif args.all:
        _print_all(report)
    else:
        print(*(_fitted(line) for line in _brief(report)), sep="\n")
    return 0


def examine(settings: Settings, table: Table) -> dict[str, Any]:

    machine = host.detect()
    evidence, gpus = current_evidence(table), nvidia.gpus()
    on_gpu = current_evidence(table, "cuda") if gpus else {}
    facts_of = {
        name: functools.cache(functools.partial(adapters()[name].describe, machine))
        for name in evidence
    }
    rules = []
    for rule in table.rules.values():
        own, gpu = evidence.get(rule.framework), on_gpu.get(rule.framework)
        state, reason, basis = decide(rule, own, settings)
        is_present = own is not None and state_by_evidence(rule, own).state in APPLIED
        upgrade = None
        if own and is_present and not why_unaffected(rule, own.facts):
            upgrade = nearest_without([rule], own.facts.version, facts_of[rule.framework])[1]
        rules.append({
            "id": rule.id,
            "framework": rule.framework,
            "present": is_present,
            "state": state,
            "reason": reason,
            "decided_by": basis,
            "evidence": rule.evidence,
            "tier": rule.tier,
            "symptom": rule.symptom,
            "note": rule.note,
            "needless_from": upgrade,
            "on_cuda": decide(rule, gpu, settings).state if gpu else None,
        })  # fmt: skip
    frameworks = {
        name: {
            "package": adapters()[name].distribution,
            "version": own.facts.version,
            "measured": is_measured(name, own.facts.version),
            "rules_checked": len(own.checked),
            "needs_check": not own.is_complete(name, table.of(name)),
            "without_a_rule": gaps_of(name, own.facts.version),
            "out_of_reach": adapters()[name].out_of_reach,
            "target_features": sorted(own.facts.features),
            "details": dict(own.facts.details),
        }
        for name, own in evidence.items()
    }
    return {
        "host": {**asdict(machine), "features": sorted(machine.features), "cpu": cpu_name()},
        "devices": {"cpu": 1, "nvidia": len(gpus)},
        "cuda": {
            "guarded": settings.cuda,
            "gpus": list(map(asdict, gpus)),
            "versions": nvidia.installed_versions() if gpus else {},
        },
        "table": table.version,
        "disabled": settings.disable_all,
        "mode": settings.mode,
        "enabled_for_environment": site_packages.is_enabled(),
        "frameworks": frameworks,
        "rules": rules,
    }


def _about_host(report: dict[str, Any]) -> list[tuple[str, str]]:
    machine = report["host"]
    traits = [machine["os"], machine["arch"], f"{machine['cpu']} ({machine['cpu_id']})"]
    kinds = {"virtual": "virtual machine", "translated": "under Rosetta"}
    traits += [words for key, words in kinds.items() if machine[key]]
    features = " ".join(name for name in _NOTABLE_FEATURES if name in machine["features"])
    return [
        ("host", ", ".join(traits)),
        ("devices", f"the CPU{features and f' ({features})'}"),
        *(("", words) for words in _about_gpus(report)),
        ("table", f"{report['table']}, {len(report['rules'])} rules, mode {report['mode']}"),
    ]


def _about_gpus(report: dict[str, Any]) -> Iterator[str]:
    cuda = report["cuda"]
    if not cuda["gpus"]:
        return
    cards = Counter(gpu["name"] for gpu in cuda["gpus"])
    rules = _shared.count(sum(rule["on_cuda"] == "active" for rule in report["rules"]), "rule")
    state = f"guarded, with {rules}" if cuda["guarded"] else "NOT guarded without SAFECAST_CUDA=1"
    yield f"{', '.join(f'{count} x {name}' for name, count in cards.items())}: {state}"
    yield ", ".join(f"{key} {'/'.join(found)}" for key, found in cuda["versions"].items())


def _brief(report: dict[str, Any]) -> Iterator[str]:
    about, frameworks = _about_host(report), report["frameworks"]
    yield from (f"{name:10}{words}" for name, words in about)
    for name in frameworks:
        yield from _about_framework(report, name, (_MOST_LINES - len(about) - 2) // len(frameworks))
    yield from ("", f"Next: {_next_step(report)}")


def _about_framework(report: dict[str, Any], name: str, most_lines: int) -> Iterator[str]:
    found = report["frameworks"][name]
    present = [rule for rule in report["rules"] if rule["framework"] == name and rule["present"]]
    active = [rule for rule in present if rule["state"] == "active"]
    cured = [] if report["mode"] == "warn" else active
    last_bit = [rule for rule in present if rule["state"] == "inactive"]
    left = [rule for rule in present if rule not in cured and rule not in last_bit]
    uncured = [
        ("(reported only) " if each.get("evidence") == "reported" else "") + each["symptom"]
        for each in (*left, *found["without_a_rule"])
    ]
    state = "guarded in every Python of this environment"
    if report["disabled"]:
        state = "NOT guarded, as SAFECAST_DISABLE is set"
    elif not report["enabled_for_environment"]:
        state = "guarded only under safecast.install() or `safecast run`"
    yield ""
    release = found["version"] + (" (UNMEASURED)" if found["needs_check"] else "")
    yield f"{found['package']} {release}: {state}"
    reported = sum(rule["evidence"] == "reported" for rule in cured)
    counts = f"{len(cured)} cured{f' ({reported} reported only)' if reported else ''}"
    counts += f", {len(uncured)} not cured"
    if last_bit:
        counts += f", {len(last_bit)} of the last bit (SAFECAST_EXACT=1)"
    yield f"  {len(present) + len(found['without_a_rule'])} known faults here: {counts}"
    room = max(most_lines - 4, 1)
    shown = uncured if len(uncured) <= room else uncured[: room - 1]
    yield from (f"  not cured: {symptom}" for symptom in shown)
    if len(shown) < len(uncured):
        yield f"  not cured: {len(uncured) - len(shown)} more, which `safecast doctor --all` lists"
    yield f"  out of reach: {found['out_of_reach']}"


def _next_step(report: dict[str, Any]) -> str:
    if not report["frameworks"]:
        return f"install one of {', '.join(adapters())} beside safecast."
    if report["disabled"] or any(
        r["present"] and r["state"] == "disabled" for r in report["rules"]
    ):
        return "unset SAFECAST_DISABLE, which switches cures off."
    if report["mode"] == "warn":
        return "unset SAFECAST_MODE, since `warn` cures nothing."
    if any(found["needs_check"] for found in report["frameworks"].values()):
        return "run `safecast check` once, since nobody has measured this release."
    if not report["enabled_for_environment"]:
        return "call safecast.install() in your program, or run `safecast enable`."
    return "try `safecast run --verify` on your program, for faults that no rule knows."


def _fitted(line: str) -> str:
    line = printable(line)
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."


def _print_all(report: dict[str, Any]) -> None:
    enabled = "for this environment" if report["enabled_for_environment"] else "by install() only"
    summary = [*_about_host(report), ("enabled", enabled)]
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
