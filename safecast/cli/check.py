"""Run each rule's probes on the real compiler, and store which faults this host has."""

from __future__ import annotations

import argparse
import contextlib
from collections import Counter
from dataclasses import asdict
from typing import Any

from safecast._errors import SafecastError
from safecast.adapter import adapters
from safecast.cli import _shared
from safecast.cli._progress import Progress
from safecast.guard.activation import APPLIED, Evidence, cache_of, current_facts, decide
from safecast.guard.settings import Settings
from safecast.probing import Prober, worst
from safecast.sandbox import CallFailed
from safecast.table import Facts, Rule

_VERDICTS = ("unaffected", "mitigated", "vulnerable")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="the rules to check (default: all)")
    _shared.add_device(parser)


def run(args: argparse.Namespace) -> int:
    _shared.use_device(args.device)
    settings, table = _shared.settings_and_table()
    usual = [name for name, rule in table.rules.items() if rule.can_be_probed_on(args.device)]
    chosen = _shared.rules_named(args.ids or usual, table)
    installed = {name: current_facts(framework) for name, framework in adapters().items()}
    rules = [(rule, facts) for rule in chosen if (facts := installed[rule.framework])]
    if not rules:
        wanted = " or ".join(sorted({rule.framework for rule in chosen})) or "a rule"
        raise SafecastError(f"nothing to check without {wanted}")
    entries = []
    with Prober(settings) as prober, Progress("rules") as progress:
        for rule, facts in rules:
            entries.append(entry := _check(prober, rule, facts, settings))
            progress.count(len(entries), len(rules), f"{rule.id}: {entry['verdict']}")
    # The user has not asked for last bits, so those faults are shown but fail nothing.
    vulnerable = [entry for entry in entries if entry["verdict"] == "vulnerable"]
    tolerated = [entry for entry in vulnerable if entry["tier"] == "exact" and not settings.exact]
    if args.json:
        _shared.print_json({"device": args.device, "rules": entries})
    else:
        _print(entries, tolerated)
    has_failed = any(entry["unguarded"]["kind"] == "failed" for entry in entries)
    return int(has_failed or len(vulnerable) > len(tolerated))


def _check(prober: Prober, rule: Rule, facts: Facts, settings: Settings) -> dict[str, Any]:

    probed = prober.probe(rule)
    measurement = probed.measurement
    # A package's metadata, which `doctor` reads, may name its release otherwise than its code.
    with contextlib.suppress(CallFailed):
        for label in (facts, prober.facts(rule.framework)):
            cache_of(rule.framework, label).write(rule, measurement)
    state = decide(rule, Evidence(facts, {rule.id: measurement}), settings).state
    is_mitigated = state in APPLIED and measurement is measurement.CURED
    verdicts = {"absent": "unaffected", "present": "mitigated" if is_mitigated else "vulnerable"}
    pairs = zip(probed.bare, probed.guarded, strict=True)
    cures = [guarded for bare, guarded in pairs if bare.kind == "wrong" and state in APPLIED]
    return {
        "id": rule.id,
        "verdict": verdicts.get(measurement.outcome, "unknown"),
        "outcome": measurement.outcome,
        "evidence": rule.evidence,
        "tier": rule.tier,
        "unguarded": asdict(worst(probed.bare)),
        "guarded": asdict(worst(cures or probed.bare)),
    }


def _print(entries: list[dict[str, Any]], tolerated: list[dict[str, Any]]) -> None:
    rows = []
    for entry in entries:
        verdict, guarded = entry["verdict"], entry["guarded"]
        detail = guarded["detail"]
        if verdict == "mitigated":
            detail = f"guarded: {guarded['kind']}; unguarded: {entry['unguarded']['detail'][:80]}"
        elif entry in tolerated:
            verdict += " (last bit)"
        rows.append((entry["id"], verdict, _shared.evidence_label(entry["evidence"]), detail))
    _shared.print_columns(rows)
    counts = Counter(entry["verdict"] for entry in entries)
    print(", ".join(f"{counts[name]} {name}" for name in dict.fromkeys([*_VERDICTS, *counts])))
    if tolerated:
        print(
            f"{len(tolerated)} of the vulnerable are of the last bit; SAFECAST_EXACT=1 cures those."
        )
