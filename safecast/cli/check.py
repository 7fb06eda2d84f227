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
    for verdict in check(rules, settings):
        verdicts.append(verdict)
        _shared.progress(f"[{len(verdicts)}/{len(rules)}] {verdict.id}: {verdict.verdict}")
    counts = Counter(verdict.verdict for verdict in verdicts)
    if args.json:
        _shared.print_json({"rules": [asdict(verdict) for verdict in verdicts]})
        return int(bool(counts["vulnerable"]))
    rows = []
    for v in verdicts:
        detail = v.guarded.detail if v.verdict == "vulnerable" else v.unguarded.detail
        if v.verdict == "mitigated":
            detail = f"unguarded: {detail}; guarded: {v.guarded.kind}"
        elif v.verdict == "vulnerable" and v.tier == "exact" and not settings.exact:
            detail += " (a last-bit fault: SAFECAST_EXACT=1 cures it)"
        rows.append((v.id, v.verdict, _shared.evidence_label(v.evidence), detail))
    _shared.print_columns(rows)
    print(", ".join(f"{counts[name]} {name}" for name in ("unaffected", "mitigated", "vulnerable")))
    return int(bool(counts["vulnerable"]))
