"""One cell of the matrix: runs rules' probes with this interpreter, and prints JSON.

python -m tools.matrix_cell [--contract] ID ...

What is amiss is under "problems". --contract also lints the rules, and holds their bounds to this
host.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator

from safecast import host
from safecast.adapter import adapters
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.host.named import known_features
from safecast.probing import Probed, Prober
from safecast.table import Range, Rule, parse_version, why_unaffected
from safecast.table.lint import mistakes
from safecast.table.measurements import Measurement, is_measured


def surprises(rule: Rule, probed: Probed, version: str) -> Iterator[str]:
    """Where the fault is present, each probe must fail bare, and pass under the rule alone.

    One may be right if the rule is only reported, or a new release has mended part of its fault.
    """
    is_present = probed.measurement.outcome == "present"
    must_fail = is_present and rule.evidence != "reported" and is_measured(rule.framework, version)
    runs = zip(rule.probes, probed.bare, probed.guarded, strict=True)
    for number, (probe, bare, guarded) in enumerate(runs, start=1):
        is_due = Range.of_versions(probe.get("fails_on", ">=0")).holds(parse_version(version))
        if guarded.kind in ("wrong", "failed"):
            yield f"{rule.id}, probe {number}: {guarded.detail}"
        elif bare.kind == "right" and is_due and must_fail:
            yield f"{rule.id}, probe {number}: right unguarded"


def breaches(prober: Prober, rule: Rule, probed: Probed) -> Iterator[str]:
    vocabulary, facts = adapters()[rule.framework].vocabulary, prober.facts(rule.framework)
    yield from mistakes(rule, vocabulary, known_features())
    is_in_bounds = why_unaffected(rule, facts) is None
    if is_in_bounds or probed.measurement is not Measurement.UNKNOWN:
        yield from prober.mistakes(rule)
    is_missed = probed.measurement.outcome == "present" and not is_in_bounds
    if is_missed and is_measured(rule.framework, facts.version):
        yield "the fault is present outside the rule's bounds"


def main(ids: list[str], holds_contract: bool) -> None:
    settings = Settings.from_environment(os.environ)
    rules, marks, problems = load_table(settings).rules, {}, []
    with Prober(settings) as prober:
        for name in ids:
            probed = prober.probe(rules[name])
            marks[name] = probed.measurement.value
            problems += surprises(rules[name], probed, prober.facts(rules[name].framework).version)
            if holds_contract:
                problems += (f"{name}: {x}" for x in breaches(prober, rules[name], probed))
        is_capped = "avx512f" not in prober.facts(rules[ids[0]].framework).features
    machine = host.detect()
    features = sorted(x for x in machine.features if not (is_capped and x.startswith("avx512")))
    cell = {"arch": machine.arch, "features": features, "marks": marks, "problems": problems}
    print(json.dumps(cell))


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--contract"], "--contract" in sys.argv)
