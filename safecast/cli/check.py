"""Run each rule's probe on the real compiler, unguarded and guarded."""

from __future__ import annotations

import argparse
from collections import Counter
from dataclasses import asdict

from safecast._errors import SafecastError
from safecast.cli import _shared
from safecast.frameworks import all_frameworks


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="the rules to check (default: all)")


def run(args: argparse.Namespace) -> int:
    from safecast.conformance.probes import check

    settings, table = _shared.settings_and_table()
    chosen = _shared.rules_named(args.ids or table.rules, table)
    installed = {name for name, f in all_frameworks().items() if f.installed_version()}
    rules = [rule for rule in chosen if rule.framework in installed]
    if not rules:
        wanted = " or ".join(sorted({rule.framework for rule in chosen})) or "a rule"
        raise SafecastError(f"nothing to check without {wanted}")
    verdicts = []
    for v in check(rules, settings):
        verdicts.append(v)
        _shared.progress(f"[{len(verdicts)}/{len(rules)}] {v.id}: {v.verdict}")
    # The user has not asked for last bits, so those faults are shown but fail nothing.
    tolerated = [
        v
        for v in verdicts
        if v.verdict == "vulnerable" and v.tier == "exact" and not settings.exact
    ]
    counts = Counter(verdict.verdict for verdict in verdicts)
    exit_code = int(counts["vulnerable"] > len(tolerated))
    if args.json:
        _shared.print_json({"rules": [asdict(verdict) for verdict in verdicts]})
        return exit_code
    rows = []
    for v in verdicts:
        verdict, detail = v.verdict, v.guarded.detail
        if v.verdict == "mitigated":
            detail = f"guarded: {v.guarded.kind}; unguarded: {v.unguarded.detail[:80]}"
        elif v in tolerated:
            verdict += " (last bit)"
        rows.append((v.id, verdict, _shared.evidence_label(v.evidence), detail))
    _shared.print_columns(rows)
    print(", ".join(f"{counts[name]} {name}" for name in ("unaffected", "mitigated", "vulnerable")))
    if tolerated:
        print(
            f"{len(tolerated)} of the vulnerable are of the last bit; SAFECAST_EXACT=1 cures those."
        )
    return exit_code
