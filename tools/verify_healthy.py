"""Runs `safecast verify` on healthy programs, where any finding is false.

    python -m tools.verify_healthy [NAME...]

Needs flax, optax, equinox, diffrax and what tools/distilgpt2.py needs.
The shipped rules are left out, so that XLA's own work is judged.
"""

from __future__ import annotations

import json
import subprocess
import sys

from safecast.diagnose.verify import percent
from tools import verify_programs


def main(names: list[str]) -> int:
    failures = 0
    for name in names:
        command = ["-m", "safecast", "verify", "--json", "--ignore-table", verify_programs.__file__]
        done = subprocess.run([sys.executable, *command, name], capture_output=True, text=True)
        failures += done.returncode != 0
        report = json.loads(done.stdout) if done.stdout else {}
        print(
            f"{name}: exit {done.returncode}, {report.get('calls_judged')} calls examined, "
            f"{percent(report.get('coverage', 0))} judged",
            flush=True,
        )
        for gap in report.get("not_judged", ()):
            print(f"    not judged: {gap['reason']}")
        if done.returncode:
            print(report.get("findings") or done.stderr[-2000:])
    print(f"{len(names) - failures} of {len(names)} programs without a finding")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:] or list(verify_programs.PROGRAMS)))
