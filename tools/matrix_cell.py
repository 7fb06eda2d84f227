"""One cell of the matrix: runs rules' probes with this interpreter, and prints JSON.

python -m tools.matrix_cell ID ...
"""

from __future__ import annotations

import json
import sys

from safecast import host
from safecast.guard.decide import load_table
from safecast.guard.settings import Settings
from safecast.probing import Prober


def main(ids: list[str]) -> None:
    rules, marks = load_table(Settings()).rules, {}
    with Prober(Settings()) as prober:
        for name in ids:
            probed = prober.probe(rules[name])
            marks[name] = probed.measurement.value
            runs = list(enumerate(zip(probed.bare, probed.guarded, strict=True), start=1))
            for number, (bare, guarded) in runs:
                if guarded.kind in ("wrong", "failed"):
                    print(f"{name}, probe {number}: {guarded.detail}", file=sys.stderr)
                elif bare.kind == "right" and probed.measurement.outcome == "present":
                    print(f"{name}, probe {number}: right unguarded", file=sys.stderr)
    machine = host.detect()
    print(json.dumps({"arch": machine.arch, "features": sorted(machine.features), "marks": marks}))


if __name__ == "__main__":
    main(sys.argv[1:])
