"""Holds the self-check and the hunt's judge to their stored verdicts on the installed releases.

    python -m tools.verdicts [--store] [--thorough] FRAMEWORK [CORPUS ...]

No rule is on. The corpora:

    faulty      the table's probes that are silently wrong here, under the default self-check
    healthy     programs without a fault, under the default self-check
    generated   the first programs of the hunt's seed 0, bare and guarded

Exits with 1 if a verdict differs from tests/data/verdicts/. `--store` replaces them instead.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safecast
from safecast.adapter import adapters
from safecast.sandbox import CallFailed, Sandbox
from safecast.self_check.budget import BUDGET
from tools import matrix

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "verdicts"
GENERATED_PROGRAMS = {"jax": 400, "torch": 24}

Verdicts = Iterator[tuple[str, str]]


def under_self_check(run: Callable[[], str | None]) -> str:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as os.environ["SAFECAST_CACHE"]:
        os.environ["SAFECAST_VERIFY"] = os.environ.get("THOROUGH", "")  # the sandbox sets it to 0
        safecast.install()
        BUDGET._start_anew()
        try:
            problem = run()
            result = safecast.status().self_check
        finally:
            safecast.uninstall()
    if tally := os.environ.get("OUTPUTS_FILE"):
        with open(tally, "a") as file:
            print(*map(result.to_json().get, ("decided_outputs", "outputs")), file=file)
    variants = [f"healed by {found.healed_by}" for found in result.findings]
    return "; ".join([result.headline(), *variants, *(["still wrong"] if problem else [])])


def check_probe(framework: str, probe: Mapping[str, Any], only_if_wrong: bool) -> str | None:
    run = adapters()[framework].probes().run_probe
    if only_if_wrong and " is right" not in (run(probe) or ""):
        return None
    return under_self_check(lambda: run(probe))


def check_program(name: str) -> str:
    from tools.verify_programs import PROGRAMS

    def run() -> None:
        PROGRAMS[name]()

    return under_self_check(run)


def call(sandbox: Sandbox, function: Callable[..., Any], *arguments: Any) -> str | None:
    try:
        return sandbox.call(f"tools.verdicts:{function.__name__}", *arguments, timeout=900)
    except CallFailed as failure:
        return type(failure).__name__


def faulty(framework: str, sandbox: Sandbox) -> Verdicts:
    rules = [rule for rule in matrix.rules_for(framework) if rule.tier == "default"]
    if framework == "torch":
        rules = [rule for rule in rules if "program" in rule.probes[0]]
    for rule in rules:
        probe = rule.probes[0]
        if not probe.get("corrupts_memory") and (
            verdict := call(sandbox, check_probe, framework, dict(probe), True)
        ):
            yield rule.id, verdict


def healthy(framework: str, sandbox: Sandbox) -> Verdicts:
    if framework == "jax":
        from tools.verify_programs import PROGRAMS

        names = (name for name in PROGRAMS if not name.startswith(("distilgpt2", "sharded")))
        yield from ((name, call(sandbox, check_program, name)) for name in names)
    else:
        from tests.torch.test_kinds import HEALTHY, probe_of

        for name, parts in HEALTHY.items():
            yield name, call(sandbox, check_probe, framework, probe_of(*parts), False)


def generated(framework: str, sandbox: Sandbox) -> Verdicts:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "safecast", "hunt", "--framework", framework, "--out", folder]
        command += ["--jobs", "1", "--programs", str(GENERATED_PROGRAMS[framework])]
        subprocess.run([sys.executable, *command], capture_output=True, check=False)
        lines = map(json.loads, Path(folder, "hunt.jsonl").read_text().splitlines())
    for program in (line["program"] for line in lines if "program" in line):
        yield str(program["number"]), " ".join([program["verdict"], *program["rules"]])


CORPORA = {corpus.__name__: corpus for corpus in (faulty, healthy, generated)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--thorough", action="store_true", help="with verify=True")
    parser.add_argument("framework", choices=GENERATED_PROGRAMS)
    parser.add_argument("corpora", nargs="*", metavar="CORPUS", default=list(CORPORA))
    options = parser.parse_args()
    release = adapters()[options.framework].installed_version().partition("+")[0]
    changes = 0
    for corpus in options.corpora:
        path = FOLDER / f"{options.framework}-{release}-{corpus}.json"
        if not (options.store or path.exists()):
            parser.error(f"{path} does not exist; --store makes it")
        variables = {"SAFECAST_IGNORE_TABLE": "1", "THOROUGH": "1" * options.thorough}
        with tempfile.NamedTemporaryFile("r") as tally:
            with Sandbox({**variables, "OUTPUTS_FILE": tally.name}) as sandbox:
                found = dict(CORPORA[corpus](options.framework, sandbox))
            counts = list(map(int, tally.read().split()))
        ran = [
            verdict for verdict in found.values() if "coverage" in verdict or "program" in verdict
        ]
        right = sum("still wrong" not in verdict for verdict in ran)
        decided = f"{sum(counts[::2])} of {sum(counts[1::2])} outputs decided"
        print(f"{right} of {len(ran)} end right; {decided}")
        if options.store:
            FOLDER.mkdir(exist_ok=True)
            path.write_text(json.dumps(found, indent=0) + "\n")
        stored = json.loads(path.read_text())
        changed = [name for name in {**stored, **found} if stored.get(name) != found.get(name)]
        for name in changed:
            print(f"{name}: was {stored.get(name)!r}, is {found.get(name)!r}")
        print(f"{path.stem}: {len(found)} verdicts, {len(changed)} changed", flush=True)
        changes += len(changed)
    return int(changes > 0)


if __name__ == "__main__":
    raise SystemExit(main())
