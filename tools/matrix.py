"""Runs the JAX rules' probes on every jaxlib and CPU, and holds the rules' bounds to the results.

    python -m tools.matrix                                       all: hours, mostly emulation
    python -m tools.matrix --cpu native --release 0.10.2 0.12.1  a part
    python -m tools.matrix --recorded                            runs nothing

Results are merged into tools/matrix.json, from which docs/faults.md is written. Exits with 1 if a
rule is active without a fault, inactive with one, or does not cure.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from safecast._guard import load_table
from safecast._settings import Settings
from safecast.frameworks import all_frameworks
from safecast.host import Host
from safecast.table import why_unaffected
from tools import lab

RECORD = lab.CHECKOUT / "tools" / "matrix.json"
PAGE = lab.CHECKOUT / "docs" / "faults.md"
TABLE = load_table(Settings())
RELEASES = TABLE.measured["jax"]
RULES = {name: rule for name, rule in TABLE.rules.items() if rule.framework == "jax"}
_MARKS = {"cured": "C", "uncured": "U", "right": ".", "inexpressible": "-"}
_UNMEASURED = " "
_GENERATED = "<!-- Below this line, tools/matrix.py writes the page. -->"

Record = dict[str, Any]
"""For each CPU: its "arch" and "features", and "rules", a string each with a mark per release."""


def measure(cpu: str, release: str, ids: list[str]) -> dict[str, Any]:
    done = lab.interpreter(cpu, f"jax=={release}").run(
        "-m", "tools.matrix_cell", *ids, timeout=7200
    )
    print(f"{cpu} {release}: measured\n{done.stderr}".strip(), file=sys.stderr, flush=True)
    done.check_returncode()
    return json.loads(done.stdout)


def merge(record: Record, cpu: str, release: str, cell: dict[str, Any]) -> None:
    entry = record.setdefault(cpu, {"rules": {}})
    entry.update(arch=cell["arch"], features=" ".join(cell["features"]))
    for name, result in cell["results"].items():
        marks = list(entry["rules"].get(name, "").ljust(len(RELEASES), _UNMEASURED))
        marks[RELEASES.index(release)] = _MARKS[result]
        entry["rules"][name] = "".join(marks)


def disagreements(record: Record) -> list[str]:
    found = []
    for cpu, entry in record.items():
        machine = Host(entry["arch"], "linux", frozenset(entry["features"].split()))
        for name, marks in entry["rules"].items():
            for release, mark in zip(RELEASES, marks, strict=False):
                facts = all_frameworks()["jax"].describe(machine, release)
                is_active = why_unaffected(RULES[name], facts) is None
                problem = {
                    ("U", True): "is not cured",
                    ("U", False): "is not cured",
                    ("C", False): "is present, but the rule is inactive",
                    (".", True): "is absent, but the rule is active",
                }.get((mark, is_active))
                if problem:
                    found.append(f"{cpu} {release}: the fault of {name} {problem}")
    return found


def page(record: Record) -> str:
    lines = [PAGE.read_text().partition(_GENERATED)[0] + _GENERATED, "", "## Faults", ""]
    lines += ["| rule | symptom | tier | evidence | active on jaxlib |", "|---|---|---|---|---|"]
    for name, rule in RULES.items():
        links = "".join(f" [[{n}]]({link})" for n, link in enumerate(rule.links, start=1))
        places = (
            " ".join([f"`{c.versions.text}`", *sorted(c.os), *sorted(c.arch), *sorted(c.features)])
            for c in rule.when
        )
        text = f"{rule.symptom} {rule.note}".strip() + links
        lines.append(f"| `{name}` | {text} | {rule.tier} | {rule.evidence} | {'; '.join(places)} |")
    for cpu, entry in record.items():
        rows = {name: entry["rules"][name] for name in RULES if name in entry["rules"]}
        lines += ["", f"## Measured on {cpu} ({entry['arch']})", ""]
        lines += ["| rule | fails, and is cured | right |", "|---|---|---|"]
        lines += [
            f"| `{n}` | {_spans(marks, 'C')} | {_spans(marks, '.')} |" for n, marks in rows.items()
        ]
    return "\n".join(lines) + "\n"


def _spans(marks: str, wanted: str) -> str:
    spans = []
    for mark, group in itertools.groupby(zip(marks, RELEASES, strict=False), lambda pair: pair[0]):
        releases = [release for _, release in group]
        if mark == wanted:
            spans.append(" to ".join(dict.fromkeys([releases[0], releases[-1]])))
    return ", ".join(spans)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cpu", nargs="+", choices=lab.CPUS, default=lab.CPUS)
    parser.add_argument("--release", nargs="+", choices=RELEASES, default=RELEASES, metavar="X")
    parser.add_argument("--rule", nargs="+", choices=RULES, default=list(RULES), metavar="ID")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--recorded", action="store_true", help="judge the recorded results only")
    args = parser.parse_args()
    cells = [] if args.recorded else list(itertools.product(args.cpu, args.release))
    with ThreadPoolExecutor(args.jobs) as pool:
        futures = {pool.submit(measure, *cell, args.rule): cell for cell in cells}
        for future in as_completed(futures):
            record = json.loads(RECORD.read_text())  # another run may be adding to it
            merge(record, *futures[future], future.result())
            RECORD.write_text(json.dumps(record, indent=1) + "\n")
    record = json.loads(RECORD.read_text())
    PAGE.write_text(page(record))
    problems = disagreements(record)
    print("\n".join(problems) or "The bounds agree with every recorded result.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
