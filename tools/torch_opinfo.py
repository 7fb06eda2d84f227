"""Compiles a seeded choice of PyTorch's own OpInfo samples, unguarded and guarded, and compares.

python -m tools.torch_opinfo FOLDER [--samples 1000] [--seed 0] [--only unguarded|guarded]

Each sample runs in a process of its own. FOLDER keeps the outcomes, so that a run can go on where
it stopped; delete guarded.jsonl after changing safecast. Needs the package expecttest.
Exits 1 if the guard made a sample worse, or changed a bit of one on which no rule fired.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import random
import resource
import signal
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import safecast

DTYPES = (
    *[torch.float32] * 4,
    *(torch.float64, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.uint8, torch.bool),
)
SECONDS, BYTES = 120, 8 << 30
Outcome = dict[str, Any]


def choose(count: int, seed: int) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    from torch.testing._internal.common_methods_invocations import op_db

    # The results of the "empty" ops are uninitialised memory, and jiterator needs a GPU.
    ops = [op for op in op_db if not any(word in op.name for word in ("empty", "jiterator"))]
    chance = random.Random(seed)
    names: set[str] = set()
    while len(names) < count:
        op, dtype = chance.choice(ops), chance.choice(DTYPES)
        position, backward = chance.random(), chance.random() < 0.25
        if dtype not in op.supported_dtypes("cpu"):
            continue
        backward &= op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        backward &= dtype.is_floating_point
        torch.manual_seed(seed)
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=backward))
        index = int(position * len(samples))
        name = f"{op.full_name} {dtype} #{index}{' backward' * backward}"
        if samples and name not in names:
            names.add(name)
            yield name, lambda op=op, sample=samples[index]: judge(op, sample)


def results(function: Callable[..., Any], sample: Any) -> list[Any]:
    torch.manual_seed(0)
    arguments = (sample.input, *sample.args)
    values = tree_leaves(function(*arguments, **sample.kwargs))
    leaves = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    outputs = [x for x in values if getattr(x, "requires_grad", False)]
    if leaves and outputs:
        total = sum(x.to_dense().sum().real for x in outputs)
        values += torch.autograd.grad(total, leaves, allow_unused=True)
    return [x.detach().to_dense().clone() if torch.is_tensor(x) else x for x in values]


def judge(op: Any, sample: Any) -> Outcome:
    def call(*arguments: Any, **options: Any) -> Any:
        return op.op(*arguments, **options)

    try:
        got = results(torch.compile(call), sample)
    except Exception as error:
        return {"verdict": "error", "bits": type(error).__name__}
    digest = hashlib.sha256()
    for x in got:
        if torch.is_tensor(x):
            flat = torch.empty(x.numel(), dtype=x.dtype).copy_(x.flatten())
            x = (x.dtype, x.shape, flat.view(torch.uint8).numpy().tobytes())
        digest.update(repr(x).encode())
    try:
        torch.testing.assert_close(got, results(call, sample), rtol=0.02, atol=0.01, equal_nan=True)
    except Exception:
        return {"verdict": "unlike eager", "bits": digest.hexdigest()}
    return {"verdict": "like eager", "bits": digest.hexdigest()}


def in_child(work: Callable[[], Outcome], guarded: bool) -> Outcome:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(SECONDS)
            resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            warnings.simplefilter("error", safecast.SafecastWarning)
            if guarded:
                safecast.install()
            outcome = work()
            fired = [status.id for status in safecast.status() if status.fired] if guarded else []
            os.write(writer, json.dumps({**outcome, "fired": fired}).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else {"verdict": "died", "bits": "", "fired": []}


def measure(path: Path, samples: dict[str, Any], guarded: bool) -> dict[str, Outcome]:
    with path.open("a+") as journal:
        journal.seek(0)
        outcomes = dict(map(json.loads, journal))
        for name in [name for name in samples if name not in outcomes]:
            outcomes[name] = in_child(samples[name], guarded)
            print(json.dumps([name, outcomes[name]]), file=journal, flush=True)
    return outcomes


def compare(before: Outcome, after: Outcome) -> str:
    if before["verdict"] != after["verdict"]:
        return "cured" if after["verdict"] == "like eager" and after["fired"] else "HARMED"
    if after["fired"]:
        return f"a rule fired, {after['verdict']} as before"
    return f"same bits, {after['verdict']}" if before["bits"] == after["bits"] else "HARMED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("unguarded", "guarded"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    samples = dict(choose(options.samples, options.seed))
    torch.compile(lambda x: x.softmax(0) + 1)(torch.ones(9))  # children inherit the start-up work
    sides = [options.only] if options.only else ["unguarded", "guarded"]
    found = [measure(options.folder / f"{s}.jsonl", samples, s == "guarded") for s in sides]
    if options.only:
        return 0
    verdicts = {name: compare(found[0][name], found[1][name]) for name in samples}
    for name, verdict in verdicts.items():
        if verdict in ("HARMED", "cured"):
            print(verdict, name, found[0][name]["verdict"], found[1][name])
    for verdict, count in sorted(Counter(verdicts.values()).items()):
        print(f"{count:5} {verdict}")
    return int("HARMED" in verdicts.values())


if __name__ == "__main__":
    raise SystemExit(main())
