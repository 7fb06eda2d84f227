"""How many of the table's silent JAX faults the self-check heals with no rule at all.

    python -m tools.self_check_faults [ID ...]

A fault counts as healed if each of its probes that is silently wrong here gives the right value.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from typing import Any

import safecast
from safecast.adapter import adapters
from safecast.sandbox import CallFailed, Sandbox
from tools import matrix

_PROBE = adapters()["jax"].preload
_RARE_DTYPE = r"[x<](f8E|f[46]E|u?i[24]>)"


def run_probe(probe: Mapping[str, Any], verify: bool) -> tuple[str | None, str]:
    with tempfile.TemporaryDirectory() as os.environ["SAFECAST_CACHE"]:
        safecast.uninstall()
        safecast.install(verify=verify)
        problem = sys.modules[_PROBE].run_probe(probe)
        checked = safecast.status().self_check
    return problem, ", ".join(f.healed_by for f in checked.findings) if verify else ""


def main(ids: list[str]) -> None:
    tally = Counter[tuple[str, bool]]()
    with Sandbox({"SAFECAST_IGNORE_TABLE": "1"}, _PROBE) as sandbox:

        def outcome(probe: Mapping[str, Any], verify: bool) -> tuple[str | None, str]:
            try:
                return sandbox.call(f"{__spec__.name}:run_probe", probe, verify, timeout=900)
            except CallFailed as failure:
                return str(failure)[:200], ""

        for rule in matrix.TABLE.of("jax"):
            if rule.tier != "default" or (ids and rule.id not in ids):
                continue
            silent = [p for p in rule.probes if (outcome(p, False)[0] or "").startswith("got ")]
            if outcomes := [outcome(probe, True) for probe in silent]:
                is_rare = all(re.search(_RARE_DTYPE, probe["program"]) for probe in silent)
                is_healed = not any(problem for problem, _ in outcomes)
                tally["sub-byte and float8" if is_rare else "ordinary", is_healed] += 1
                words = dict.fromkeys(f"MISSED: {p}" if p else variant for p, variant in outcomes)
                print(f"{rule.id:36} {'; '.join(words)}", flush=True)
    for kind in sorted({kind for kind, _ in tally}):
        print(
            f"{kind} dtypes: {tally[kind, True]} of {tally[kind, True] + tally[kind, False]} healed"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
