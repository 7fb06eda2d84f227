"""Runs JAX's own tests on four host devices, unguarded and guarded, and compares the outcomes.

    python -m tools.jax_suite PATH [--sample N] [--seed S] [--also WORD] [--force] [--files ...]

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
from safecast.frameworks.jax.guard.remedies.rewrite import REWRITES
from tools import lab, matrix

FILES = ["pjit_test", "shard_map_test", "lax_test"]
_outcomes: dict[str, str] = {}


def pytest_addoption(parser: Any) -> None:
    for name in ("--sample", "--seed", "--also", "--record"):
        parser.addoption(name)


def pytest_configure() -> None:
    safecast.install()


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    count = min(int(config.getoption("sample")), len(items))
    chosen = set(random.Random(config.getoption("seed")).sample(range(len(items)), count))
    if word := config.getoption("also"):
        chosen.update(index for index, item in enumerate(items) if word in item.name)
    print(f"{len(chosen)} of {len(items)} tests")
    items[:] = [items[index] for index in sorted(chosen)]


def pytest_runtest_logreport(report: Any) -> None:
    if _outcomes.get(report.nodeid, "passed") == "passed":
        _outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish(session: Any) -> None:
    fired = {status.id: status.fired for status in safecast.status() if status.fired}
    if (checks := safecast.status().self_check) is not None:
        print(f"\n{checks!r}")
    Path(session.config.getoption("record")).write_text(json.dumps([_outcomes, fired]))


def run(args: argparse.Namespace, **switches: str) -> tuple[dict[str, str], dict[str, int]]:
    with tempfile.NamedTemporaryFile() as record:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tools.jax_suite"]
        command += [f"--sample={args.sample}", f"--seed={args.seed}", f"--record={record.name}"]
        command += [f"--also={args.also}", "-W", "error::safecast.SafecastWarning"]
        command += [f"{name}.py" for name in args.files]
        path = os.pathsep.join([str(lab.CHECKOUT), os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "0", **switches}
        env["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
        subprocess.run(command, cwd=args.path, env=env, check=False)
        outcomes, fired = json.load(record)
    return outcomes, fired


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--sample", type=int, default=sys.maxsize)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--also", default="", help="add the tests whose names hold this word")
    parser.add_argument("--force", action="store_true", help="turn every rewriting rule on")
    parser.add_argument("--files", nargs="+", default=FILES)
    args = parser.parse_args()
    forced = [r.id for r in matrix.TABLE.of("jax") if args.force and r.remedy.name in REWRITES]
    plain, _ = run(args, SAFECAST_DISABLE="1")
    guarded, fired = run(args, SAFECAST_FORCE=",".join(forced))
    changed = [name for name in plain if plain[name] != guarded.get(name)]
    print(f"unguarded: {dict(Counter(plain.values()))}")
    print(f"guarded:   {dict(Counter(guarded.values()))}")
    print(f"{len(fired)} rules fired, {sum(fired.values())} times: {fired}")
    for name in changed:
        print(f"{name}: {plain[name]} unguarded, {guarded.get(name)} guarded")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
