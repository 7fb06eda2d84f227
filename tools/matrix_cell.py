"""One cell of the matrix: runs rules' probes with this interpreter, and prints JSON.

python -m tools.matrix_cell ID ...
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator

from safecast import host
from safecast.guard.decide import load_table
from safecast.guard.settings import Settings
from safecast.probing import Probed, Prober
from safecast.table import Range, Rule, parse_version


def surprises(rule: Rule, probed: Probed, version: str) -> Iterator[str]:
    """Where the fault is present, each probe must fail bare, and pass under the rule alone."""
    runs = zip(rule.probes, probed.bare, probed.guarded, strict=True)
    for number, (probe, bare, guarded) in enumerate(runs, start=1):
        is_due = Range.of_versions(probe.get("fails_on", ">=0")).holds(parse_version(version))
        if guarded.kind in ("wrong", "failed"):
            yield f"{rule.id}, probe {number}: {guarded.detail}"
        elif bare.kind == "right" and is_due and probed.measurement.outcome == "present":
            yield f"{rule.id}, probe {number}: right unguarded"


def main(ids: list[str]) -> None:
    rules, marks = load_table(Settings()).rules, {}
    with Prober(Settings()) as prober:
        for name in ids:
            probed = prober.probe(rules[name])
            marks[name] = probed.measurement.value
            version = prober.facts(rules[name].framework).version
            for problem in surprises(rules[name], probed, version):
                print(problem, file=sys.stderr)
    machine = host.detect()
    print(json.dumps({"arch": machine.arch, "features": sorted(machine.features), "marks": marks}))


if __name__ == "__main__":
    main(sys.argv[1:])
