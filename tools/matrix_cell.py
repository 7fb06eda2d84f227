"""One cell of the matrix: runs JAX rules' probes with this interpreter, and prints JSON."""

from __future__ import annotations

import json
import sys

from safecast import host
from safecast._guard import current_facts, load_table
from safecast._settings import Settings
from safecast.conformance.probes import run_probes
from safecast.conformance.workers import Worker
from safecast.frameworks import all_frameworks
from safecast.table import why_unaffected


def main(ids: list[str]) -> None:
    table, facts = load_table(Settings()), current_facts(all_frameworks()["jax"])
    assert facts is not None
    rules = [table.rules[name] for name in ids]
    with Worker(Settings(disable_all=True).to_environment()) as worker:
        unguarded = {rule.id: run_probes(worker, rule) for rule in rules}
    # Forced, so that a cure is measured even where the rule's bounds turn out to be wrong.
    failing = frozenset(name for name, outcome in unguarded.items() if outcome.kind == "wrong")
    results = {name: outcome.kind for name, outcome in unguarded.items()}
    with Worker(Settings(force=failing, exact=True).to_environment()) as worker:
        for rule in rules:
            if rule.id in failing or why_unaffected(rule, facts) is None:
                guarded = run_probes(worker, rule)
                if guarded.kind == "wrong":
                    results[rule.id] = "uncured"
                    print(f"{rule.id}: {guarded.detail}", file=sys.stderr)
                elif rule.id in failing:
                    results[rule.id] = "cured"
    machine = host.detect()
    print(
        json.dumps({"arch": machine.arch, "features": sorted(machine.features), "results": results})
    )


if __name__ == "__main__":
    main(sys.argv[1:])
