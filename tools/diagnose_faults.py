"""Runs `safecast diagnose --ignore-table` on each default-tier JAX fault of the table, buried.

    python -m tools.diagnose_faults                      each fault that a native release has
    python -m tools.diagnose_faults --cpu neoverse-n2 --release 0.5.0 sve-bf16-convert

A fault counts as cured if the script, which holds the probe's own expected values and never acts
on them, was wrong or died in diagnose's first run and right in its last; the rule's probe fails
unguarded and passes guarded; and the reproducer passes guarded, fails where safecast cannot be
imported, and passes there with the workaround that the report names.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from safecast import host, table
from safecast.adapter import adapters, vocabularies
from safecast.frameworks.jax.diagnose.drafts import GENERIC_REMEDIES
from tools import lab
from tools.diagnose_burial import FAULT_LINE, buried

RELEASES = ("0.10.2", "0.12.1", "0.7.0", "0.4.33", "0.5.0", "0.8.2", "0.7.2", "0.4.30")
_WITHOUT_SAFECAST = "import runpy, sys; sys.modules['safecast'] = None; runpy.run_path(sys.argv[1])"


@dataclass(frozen=True)
class Result:
    problem: str = ""
    kind: str = ""
    is_located: bool = False
    ops_before: int = 0
    ops_after: int = 0
    remedy: str = ""
    seconds: float = 0
    lines: int = 0
    """Of the reproducer."""
    workaround: str = ""


def native_release(rule: table.Rule) -> str | None:
    describe = adapters()["jax"].describe
    return next(
        (r for r in RELEASES if not table.why_unaffected(rule, describe(host.detect(), r))), None
    )


def try_fault(
    python: lab.Interpreter, rule: table.Rule, folder: Path, gated: bool, options: list[str]
) -> Result:
    folder.mkdir(parents=True)
    script, log, out = folder / "model.py", folder / "log", folder / "out"
    script.write_text(buried(rule.probes[0], gated))
    started = time.monotonic()
    command = ("-m", "safecast", "diagnose", "--json", "--ignore-table", *options, "--out", out)
    done = python.run(*command, script, log, timeout=4000)
    seconds = time.monotonic() - started
    (folder / "printed").write_text(done.stdout + done.stderr)
    if not done.stdout or not log.exists():
        return Result(f"failed: {done.stderr[-300:]}")
    report = json.loads(done.stdout)
    runs = [run.split() for run in log.read_text().split("ops")[1:]]
    if runs[0][-1] == "right":
        return Result("hidden by the burial")
    if not report["faults"]:
        return Result("not found", "wrong result" if runs[0][-1] == "wrong" else "")
    fault = report["faults"][0]
    is_located = f"{script}:{FAULT_LINE}" in fault["lines"]
    remedy = fault["remedy"]["name"] if fault["remedy"] else ""
    result = Result(
        "", fault["kind"], is_located, int(runs[0][0]), len(fault["ops"]), remedy, seconds
    )
    if report["verdict"] != "cured" or runs[-1][-1] != "right":
        return replace(result, problem=f"{report['verdict']}, and the last run was {runs[-1][-1]}")
    if not (reproducer := out / "reproducer.py").exists():
        return replace(result, problem="no reproducer")
    variables = fault["workaround"]["variables"] if fault["workaround"] else {}
    proof = python.run("-m", "tools.diagnose_proof", out)
    problem = proof.stderr if proof.returncode else proof.stdout.strip()
    if not (fault["reproduces"] and python.run("-c", _WITHOUT_SAFECAST, reproducer).returncode):
        problem = "the reproducer does not show the fault"
    elif variables and python.run("-c", _WITHOUT_SAFECAST, reproducer, env=variables).returncode:
        problem = "the workaround does not cure the reproducer"
    lines, workaround = len(reproducer.read_text().splitlines()), " ".join(variables.values())
    return replace(result, problem=problem, lines=lines, workaround=workaround)


def summarise(results: list[Result]) -> bool:
    cured = [r for r in results if not r.problem]
    generic = sum(r.remedy in GENERIC_REMEDIES for r in cured)
    print(f"cured: {len(cured)} of {len(results)}, {generic} of them by a generic remedy")
    silent = [r for r in results if r.kind == "wrong result"]
    found = [r for r in silent if r.problem != "not found"]
    # On early releases, JAX gives no line to ops that are pasted in as text, as a probe's are.
    located = sum(r.is_located for r in found)
    print(f"silent faults found: {len(found)} of {len(silent)}, {located} with the probe's line")
    if cured:
        before, after = min(r.ops_before for r in cured), max(r.ops_after for r in cured)
        print(f"ops: at least {before} before, at most {after} after")
        short, flagged = sum(r.lines <= 20 for r in cured), sum(bool(r.workaround) for r in cured)
        print(f"reproducers: {short} of at most 20 lines, {flagged} with a workaround")
        seconds = [r.seconds for r in cured]
        print(f"seconds: median {statistics.median(seconds):.0f}, most {max(seconds):.0f}")
    return len(cured) >= 0.9 * len(results) and found == silent


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ids", nargs="*")
    parser.add_argument("--cpu", choices=lab.CPUS, default="native")
    parser.add_argument("--release", help="by default, the first of a list that has the fault")
    parser.add_argument("--keep", type=Path, help="a folder for the scripts and results")
    parser.add_argument("--sample", type=int, help="stop after this many, in a seeded order")
    args = parser.parse_args()
    options = [] if args.cpu == "native" else ["--budget", "3600", "--hang-after", "600"]
    rules = [r for r in table.load(vocabularies()).rules.values() if r.framework == "jax"]
    random.Random(0).shuffle(rules)  # so that a run cut short is a fair sample
    results = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(KeyboardInterrupt):
        for rule in rules:
            if rule.tier != "default" or (args.ids and rule.id not in args.ids):
                continue
            if len(results) == args.sample:
                break
            if not (release := args.release or native_release(rule)):
                print(f"{rule.id:36} left out: no native release has it")
                continue
            python = lab.interpreter(args.cpu, f"jax=={release}")
            for gated in (True, False):
                burial = "within" if gated else "alongside"
                result = try_fault(
                    python, rule, Path(args.keep or scratch) / rule.id / burial, gated, options
                )
                if result.problem != "hidden by the burial":
                    break
            results.append(result)
            print(
                f"{rule.id:36} {release:7} {burial:10} {result.kind:13} {result.ops_before} -> "
                f"{result.ops_after} ops {result.seconds:4.0f} s {result.lines:3} lines  "
                f"{result.remedy} [{result.workaround}] {result.problem}"
                + ("" if result.is_located else " (names another line)"),
                flush=True,
            )
    return 0 if summarise(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
