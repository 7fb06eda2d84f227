"""Runs JAX's own tests unguarded and with every rewrite forced on, and compares the outcomes.

    python -m tools.jax_suite PATH [--sample N] [--seed S]

PATH is the tests folder of a JAX checkout at the installed release. Needs pytest and absl-py.
This module is also the pytest plugin that draws the sample and records the outcomes.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import safecast
from safecast.frameworks.jax.remedies import REWRITES
from tools import lab, matrix

FILES = ("lax_test", "lax_numpy_operators_test", "lax_numpy_reducers_test", "dtypes_test")
_outcomes: dict[str, str] = {}


def pytest_addoption(parser: Any) -> None:
    for name in ("--sample", "--seed", "--record"):
        parser.addoption(name)


def pytest_configure() -> None:
    safecast.install()


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    count = min(int(config.getoption("sample")), len(items))
    chosen = random.Random(config.getoption("seed")).sample(range(len(items)), count)
    print(f"{count} of {len(items)} tests")
    items[:] = [items[index] for index in sorted(chosen)]


def pytest_runtest_logreport(report: Any) -> None:
    if _outcomes.get(report.nodeid, "passed") == "passed":
        _outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish(session: Any) -> None:
    fired = {status.id: status.fired for status in safecast.status() if status.fired}
    Path(session.config.getoption("record")).write_text(json.dumps([_outcomes, fired]))


def run(args: argparse.Namespace, **switches: str) -> tuple[dict[str, str], dict[str, int]]:
    with tempfile.NamedTemporaryFile() as record:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tools.jax_suite"]
        command += [f"--sample={args.sample}", f"--seed={args.seed}", f"--record={record.name}"]
        command += ["-W", "error::safecast.SafecastWarning", *(f"{name}.py" for name in FILES)]
        path = os.pathsep.join([str(lab.CHECKOUT), os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "0", **switches}
        subprocess.run(command, cwd=args.path, env=env, check=False)
        outcomes, fired = json.load(record)
    return outcomes, fired


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--sample", type=int, default=sys.maxsize)
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()
    rewriting = [name for name, rule in matrix.RULES.items() if rule.remedy.name in REWRITES]
    plain, _ = run(args, SAFECAST_DISABLE="1")
    guarded, fired = run(args, SAFECAST_FORCE=",".join(rewriting))
    changed = [name for name in plain if plain[name] != guarded.get(name)]
    print(f"unguarded: {dict(Counter(plain.values()))}")
    print(f"guarded:   {dict(Counter(guarded.values()))}")
    print(f"{len(fired)} of {len(rewriting)} rules fired, {sum(fired.values())} times: {fired}")
    for name in changed:
        print(f"{name}: {plain[name]} unguarded, {guarded.get(name)} guarded")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
