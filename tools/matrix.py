"""Runs a framework's probes on every release and CPU, and holds the rules' bounds to the results.

    python -m tools.matrix                                       all of JAX: hours, mostly emulation
    python -m tools.matrix --cpu native --release 0.10.2 0.12.2  a part; a new release is added
    python -m tools.matrix --framework torch --python PYTHON     the release that PYTHON has
    python -m tools.matrix --recorded                            runs nothing

Results are merged into rules/measured/. Exits with 1 if a rule is active without a fault,
inactive with one, or does not cure alone.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from safecast.adapter import adapters
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.host import Host
from safecast.table import Rule, parse_version, why_unaffected
from safecast.table.measurements import NOT_RUN, CpuRecord, Measurement, Record
from tools import lab

TABLE = load_table(Settings())
_PACKAGES = {"jax": "jax=={}", "torch": "torch=={}", "tvm": "apache-tvm=={}.*"}
_PROBLEMS = {
    (Measurement.UNCURED, True): "is not cured",
    (Measurement.UNCURED, False): "is not cured",
    (Measurement.CURED, False): "is present, but the rule is inactive",
    (Measurement.ABSENT, True): "is absent, but the rule is active",
}


def rules_for(framework: str, device: str = "cpu") -> list[Rule]:
    return [rule for rule in TABLE.of(framework) if rule.can_be_probed_on(device)]


def measure(python: lab.Interpreter, title: str, ids: list[str]) -> dict[str, Any]:
    done = python.run("-m", "tools.matrix_cell", *ids, timeout=7200)
    print(f"{title}: measured\n{done.stderr}".strip(), file=sys.stderr, flush=True)
    done.check_returncode()
    cell = json.loads(done.stdout)
    for problem in cell["problems"]:
        print(problem, file=sys.stderr, flush=True)
    return cell


def merge(record: Record, cpu: str, release: str, cell: dict[str, Any]) -> None:
    cpu += "-avx512" if "avx512f" in cell["features"] else ""  # other kernels, so other faults
    before = list(record.releases)
    record.releases = sorted({*before, release}, key=parse_version)
    own = record.cpus.setdefault(cpu, CpuRecord("", ""))
    own.arch, own.features = cell["arch"], " ".join(cell["features"])
    for each in record.cpus.values():
        news = cell["marks"] if each is own else {}
        for name in [*each.rules, *(name for name in news if name not in each.rules)]:
            marks = dict(zip(before, each.rules.get(name, ""), strict=False))
            marks.update({release: news[name]} if name in news else {})
            each.rules[name] = "".join(marks.get(r, NOT_RUN) for r in record.releases)


def write(record: Record, path: Path) -> None:
    path.write_text(json.dumps(dataclasses.asdict(record), indent=1) + "\n")


class Mismatch(NamedTuple):
    cpu: str
    release: str
    rule: str
    measurement: Measurement
    problem: str


def mismatches(framework: str, record: Record) -> Iterator[Mismatch]:
    for cpu, entry in record.cpus.items():
        machine = Host(entry.arch, "linux", frozenset(entry.features.split()))
        for column, release in enumerate(record.releases):
            facts = adapters()[framework].describe(machine, release)
            for name, marks in entry.rules.items():
                if not (mark := marks[column : column + 1].strip()):
                    continue
                rule, measurement = TABLE.rules[name], Measurement(mark)
                if rule.evidence == "reported" and measurement is Measurement.ABSENT:
                    continue  # it was seen on some other machine
                if problem := _PROBLEMS.get((measurement, why_unaffected(rule, facts) is None)):
                    yield Mismatch(cpu, release, name, measurement, problem)


def disagreements(framework: str, record: Record) -> list[str]:
    found = mismatches(framework, record)
    return [f"{m.cpu} {m.release}: the fault of {m.rule} {m.problem}" for m in found]


def release_in(python: lab.Interpreter, framework: str) -> str:
    code = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]).split('+')[0])"
    done = python.run("-c", code, adapters()[framework].distribution)
    done.check_returncode()
    return done.stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--framework", choices=_PACKAGES, default="jax")
    parser.add_argument("--cpu", nargs="+", choices=lab.CPUS, default=lab.CPUS)
    parser.add_argument("--release", nargs="+", metavar="X")
    parser.add_argument("--python", nargs="+", help="native interpreters, instead of the lab's")
    parser.add_argument("--rule", nargs="+", choices=TABLE.rules, metavar="ID")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--recorded", action="store_true", help="judge the recorded results only")
    args = parser.parse_args()
    framework = args.framework
    ids = args.rule or [rule.id for rule in rules_for(framework)]
    variables = {"PYTHONPATH": str(lab.CHECKOUT)}
    pythons = [lab.Interpreter([path], variables) for path in args.python or ()]
    given = {("native", release_in(python, framework)): python for python in pythons}
    cells = given or itertools.product(args.cpu, args.release or Record.read(framework).releases)

    def run(cpu: str, release: str) -> dict[str, Any]:
        package = _PACKAGES[framework].format(release)
        python = given.get((cpu, release)) or lab.interpreter(cpu, package)
        return measure(python, f"{cpu} {release}", ids)

    with ThreadPoolExecutor(args.jobs) as pool:
        futures = {pool.submit(run, *cell): cell for cell in cells if not args.recorded}
        for future in as_completed(futures):
            record = Record.read(framework)  # another run may be adding to it
            merge(record, *futures[future], future.result())
            write(record, Record.path(framework))
    problems = disagreements(framework, Record.read(framework))
    print("\n".join(problems) or "The bounds agree with every recorded result.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
