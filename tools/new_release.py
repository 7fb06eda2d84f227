"""Takes a release from unmeasured to measured: probes, bounds, the table's files, and a hunt.

    python -m tools.new_release --framework jax --python PYTHON --out DIR [--budget SECONDS]

PYTHON has the release, and safecast's dependencies. The release must be the newest in the table's
records. Exits with 1 if a bound is left to be set by hand, or the hunt finds something.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import tomlkit
from packaging.specifiers import SpecifierSet

from safecast.table.load import SHIPPED
from safecast.table.measurements import Measurement, Record
from tools import lab, matrix


def moved(versions: str, release: str, is_present: bool) -> str:
    """The bounds once the newest release is known to have the fault, or to lack it."""
    bounds = [str(bound) for bound in SpecifierSet(versions)]
    if not is_present:
        return ",".join([*sorted(bounds, reverse=True), f"<{release}"])
    # This takes in the releases between, which the matrix then reports if they lack the fault.
    return ",".join(sorted(bound for bound in bounds if not bound.startswith("<")))


def move_bounds(framework: str, release: str) -> None:
    """Of each rule on which all CPUs that were measured agree against its bounds."""
    record = Record.read(framework)
    for mismatch in matrix.mismatches(framework, record):
        marks = {cpu.rules.get(mismatch.rule, " ")[-1] for cpu in record.cpus.values()}
        is_unanimous = marks - {" ", Measurement.UNKNOWN.value} == {mismatch.measurement.value}
        if mismatch.release != release or not is_unanimous:
            continue
        path = Path(matrix.TABLE.rules[mismatch.rule].source)
        document = tomlkit.parse(path.read_text())
        when = next(rule for rule in document["rule"] if rule["id"] == mismatch.rule)["when"]
        is_present = mismatch.measurement is not Measurement.ABSENT
        for condition in when if isinstance(when, list) else [when]:
            versions = condition.get("versions", "")
            if (release in SpecifierSet(versions)) != is_present:
                condition["versions"] = moved(versions, release, is_present)
                print(f"{mismatch.rule}: {versions} becomes {condition['versions']}")
        path.write_text(tomlkit.dumps(document))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--framework", choices=("jax", "torch"), required=True)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--budget", default="1800")
    args = parser.parse_args()

    def run(python: str, *arguments: object) -> int:
        variables = {**os.environ, "PYTHONPATH": str(lab.CHECKOUT)}
        return subprocess.run([python, "-m", *map(str, arguments)], env=variables).returncode

    framework = ("--framework", args.framework)
    release = matrix.release_in(lab.Interpreter([args.python], {}), args.framework)
    run(sys.executable, "tools.matrix", *framework, "--python", args.python)
    if Record.read(args.framework).releases[-1] != release:
        parser.error(f"{release} is not the newest release that has been measured")
    move_bounds(args.framework, release)
    table = json.loads((SHIPPED / "table.json").read_text())
    table["version"] = f"{datetime.date.today():%Y.%m.%d}"
    (SHIPPED / "table.json").write_text(json.dumps(table) + "\n")
    run(sys.executable, "tools.faults_page")
    disagrees = run(sys.executable, "tools.matrix", *framework, "--recorded")
    hunt = ("safecast", "hunt", *framework, "--budget", args.budget, "--out", args.out)
    return int(bool(run(args.python, *hunt) or disagrees))


if __name__ == "__main__":
    sys.exit(main())
