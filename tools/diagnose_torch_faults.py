"""Runs `safecast diagnose --ignore-table` on each PyTorch fault that this host has, buried.

The probe runs in the middle of a compiled model of over 100 ops, and its results feed the second
half. A probe of an eager kernel runs in that model uncompiled. A fault counts as cured if the
verdict is "cured", the rule's own probe passes `safecast check`, and the reproducer fails.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safecast.guard.activation import current_evidence, decide, load_table
from safecast.guard.settings import Settings

_SCRIPT = """
import torch
import torch._functorch.config
from safecast.frameworks.torch.guard import probe_language as program
from safecast.frameworks.torch.guard.usages import USAGES
from safecast.frameworks.torch.ir.calls import flattened

probe = {probe!r}
torch.set_num_threads(probe.get("threads", 1))
torch._functorch.config.activation_memory_budget = float(probe.get("memory_budget", 1))
names, calls = {{}}, []
for text in probe.get("inputs") or [""]:
    program.run(text, names)
    calls.append(dict(names))
fault = program.trace(probe["program"], list(names)).forward
weights = [torch.rand(16, 16) / 8 for _ in range(12)]


def layers(h, weights):
    for w in weights:
        y = torch.tanh(h @ w + 0.1)
        h = (h + y * torch.sigmoid(y) - h.mean(-1, keepdim=True)) * 0.9
    return h


def model(h, *inputs):
    h = layers(h, weights[:6])
    results = flattened([fault(*inputs)])
    if not results[0].is_complex():
        h = h + results[0].detach().float().nan_to_num().clamp(-1, 1).mean()
    return layers(h, weights[6:]), results


step = torch.compile(model, dynamic=probe.get("dynamic")) if probe.get("compiled", True) else model
for call in calls:
    inputs = list(call.values())
    if usage := probe.get("usage"):
        USAGES[usage](lambda *x: step(torch.rand(4, 16), *x)[1][0], *inputs)
        continue
    for x in inputs if probe.get("gradient") else ():
        x.requires_grad_(x.is_floating_point())
    with torch.autocast("cpu", getattr(torch, probe.get("autocast", "half")), "autocast" in probe):
        h, results = step(torch.rand(4, 16), *inputs)
    if probe.get("gradient"):
        results[0].backward(torch.rand_like(results[0]))
"""


def try_fault(probe: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def safecast(*arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
        command = ["env", *(f"{k}={v}" for k, v in variables.items()), sys.executable, "-m"]
        command += ["safecast", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    folder.mkdir(parents=True)
    (script := folder / "model.py").write_text(_SCRIPT.format(probe=dict(probe)))
    started = time.monotonic()
    done = safecast("diagnose", "--json", "--ignore-table", "--out", folder / "out", script)
    result: dict[str, Any] = {"seconds": round(time.monotonic() - started)}
    (folder / "printed").write_text(done.stdout + done.stderr)
    report = json.loads(done.stdout or "{}")
    if not report.get("faults"):
        return {**result, "problem": f"not found ({report.get('verdict')})"}
    fault, reproducer = report["faults"][0], folder / "out" / "reproducer.py"
    result |= {
        "ops": len(fault["ops"]),
        "lines": len(reproducer.read_text().splitlines()) if reproducer.exists() else 0,
        "remedy": fault["remedy"] and fault["remedy"]["name"],
        "component": fault["component"],
        "workaround": bool(fault["workaround"]),
    }
    if report["verdict"] != "cured":
        return {**result, "problem": report["verdict"]}
    own = {"SAFECAST_RULES": str(folder / "out"), "SAFECAST_CACHE": str(folder / "cache")}
    if "1 mitigated" not in safecast("check", fault["rule"], **own).stdout:
        return {**result, "problem": "the rule's probe does not show its cure"}
    return result if fault["reproduces"] else {**result, "problem": "it does not reproduce"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*")
    parser.add_argument("--keep", type=Path, help="a folder for the scripts and results")
    parser.add_argument("--sample", type=int, help="stop after this many, in a seeded order")
    args = parser.parse_args()
    table = load_table(Settings())
    evidence, rules = current_evidence(table)["torch"], list(table.of("torch"))
    random.Random(0).shuffle(rules)
    rules = [r for r in rules if decide(r, evidence, Settings()).state == "active"]
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for rule in [r for r in rules if r.id in args.ids or not args.ids][: args.sample]:
            results.append(try_fault(rule.probes[0], Path(args.keep or scratch) / rule.id))
            print(rule.id, results[-1], flush=True)
    cured = [result for result in results if "problem" not in result]
    print(f"cured: {len(cured)} of {len(results)}")
    if cured:
        print(f"ops: at most {max(r['ops'] for r in cured)}")
        print(f"reproducers of at most 20 lines: {sum(r['lines'] <= 20 for r in cured)}")
        print(f"median seconds: {statistics.median(r['seconds'] for r in cured)}")
    return int(len(cured) < 0.85 * len(results))


if __name__ == "__main__":
    raise SystemExit(main())
