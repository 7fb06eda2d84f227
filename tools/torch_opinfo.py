"""Compiles a seeded choice of PyTorch's own OpInfo samples, unguarded and guarded, and compares.

python -m tools.torch_opinfo FOLDER [--samples 1000] [--seed 0] [--batch 20]

Starting the C++ compiler is most of the cost, so samples share a graph. One that fails, or whose
bits the guard changes, is run again alone. FOLDER keeps the outcomes, so that a run can go on where
it stopped; delete guarded.jsonl after changing safecast. Needs the package expecttest.
Exits 1 if the guard made a sample worse, or changed a bit of one on which no rule fired.
"""

from __future__ import annotations

import argparse
import gc
import hashlib
import importlib
import json
import os
import random
import resource
import signal
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import safecast

DTYPES = (
    *[torch.float32] * 4,
    *(torch.float64, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.uint8, torch.bool),
)
SECONDS, BYTES = 300, 5 << 30
Outcome = dict[str, Any]


class Sample(NamedTuple):
    name: str
    backward: bool
    call: tuple[Any, tuple[Any, ...], dict[str, Any]]


def choose(count: int, seed: int) -> Iterator[Sample]:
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
            chosen = samples[index]
            yield Sample(name, backward, (op.op, (chosen.input, *chosen.args), chosen.kwargs))


def call_all(calls: list[Any]) -> list[Any]:
    return [function(*arguments, **options) for function, arguments, options in calls]


def call_one(calls: list[Any]) -> list[Any]:
    """Without a loop, in which a graph break would leave the whole function uncompiled."""
    function, arguments, options = calls[0]
    return [function(*arguments, **options)]


def results(function: Callable[..., Any], batch: list[Sample]) -> list[list[Any]]:
    """For each sample, its values and then its gradients."""

    def tracked(tree: Any) -> list[Any]:
        return [x for x in tree_leaves(tree) if getattr(x, "requires_grad", False)]

    torch.manual_seed(0)
    values = [tree_leaves(value) for value in function([sample.call for sample in batch])]
    if outputs := tracked(values):
        sum(x.to_dense().sum().real for x in outputs).backward()
    for sample, own in zip(batch, values, strict=True):
        for leaf in tracked(sample.call):
            own.append(leaf.grad)
            leaf.grad = None
    return [[x.detach().to_dense().clone() if torch.is_tensor(x) else x for x in v] for v in values]


def bits(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for x in values:
        if torch.is_tensor(x):
            flat = torch.empty(x.numel(), dtype=x.dtype).copy_(x.flatten())
            x = (x.dtype, x.shape, flat.view(torch.uint8).numpy().tobytes())
        digest.update(repr(x).encode())
    return digest.hexdigest()[:16]


def screen(batch: list[Sample]) -> Outcome:
    """The samples that Dynamo can put into one graph."""
    whole = []
    for sample in batch:
        torch.compiler.reset()
        try:
            results(torch.compile(call_all, backend="eager", fullgraph=True), [sample])
        except Exception:
            continue
        whole.append(sample.name)
    return {"whole": whole}


def judge(batch: list[Sample]) -> Outcome:
    if len(batch) > 1:
        return {"bits": list(map(bits, results(torch.compile(call_all, fullgraph=True), batch)))}
    got = results(torch.compile(call_one), batch)
    outcome = {"bits": [bits(got[0])]}
    try:
        want = results(call_one, batch)
        torch.testing.assert_close(got, want, rtol=0.02, atol=0.01, equal_nan=True)
    except Exception:
        return outcome
    return {**outcome, "like_eager": True}


def in_child(work: Callable[[], Outcome], guarded: bool) -> Outcome:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(SECONDS)
            resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            warnings.simplefilter("error", safecast.SafecastWarning)
            if guarded:
                safecast.install(verify=False)
            try:
                outcome = work()
            except Exception as error:
                outcome = {"error": type(error).__name__}
            fired = [status.id for status in safecast.status() if status.fired] if guarded else []
            os.write(writer, json.dumps({**outcome, "fired": fired}).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else {"error": "died", "fired": []}


class Side:
    """Runs work guarded or not, each piece once."""

    def __init__(self, folder: Path, guarded: bool) -> None:
        self._path = folder / ("guarded.jsonl" if guarded else "unguarded.jsonl")
        self._path.touch()
        self._guarded = guarded
        self._known = dict(map(json.loads, self._path.read_text().splitlines()))

    def run(self, work: Callable[[list[Sample]], Outcome], batch: list[Sample]) -> Outcome:
        key = f"{work.__name__} {', '.join(sample.name for sample in batch)}"
        if key not in self._known:
            self._known[key] = in_child(lambda: work(batch), self._guarded)
            with self._path.open("a") as journal:
                print(json.dumps([key, self._known[key]]), file=journal)
        return self._known[key]


def compare(batch: list[Sample], sides: list[Side]) -> Iterator[str]:
    """A verdict for each sample."""
    before = sides[0].run(judge, batch)
    after = before if len(batch) > 1 and "error" in before else sides[1].run(judge, batch)
    if len(batch) == 1:
        if not (verdict := compare_alone(before, after)).startswith("same"):
            print(f"{batch[0].name}: {verdict}: {after}", flush=True)
        yield verdict
    elif "error" in after:
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            yield from compare(half, sides)
    else:
        for sample, old, new in zip(batch, before["bits"], after["bits"], strict=True):
            yield from ["same bits"] if old == new else compare([sample], sides)


def compare_alone(before: Outcome, after: Outcome) -> str:
    if all(before.get(key) == after.get(key) for key in ("bits", "error")):
        return "same error" if "error" in before else "same bits"
    if after["fired"] and "like_eager" in after:
        return "a rule changed bits; like eager both ways" if "like_eager" in before else "cured"
    if after["fired"] and "like_eager" not in before and "error" not in after:
        return "a rule changed bits; unlike eager both ways"
    return "HARMED"


def batches(samples: list[Sample], size: int, unguarded: Side) -> Iterator[list[Sample]]:
    for backward in (False, True):  # they take different roads through AOTAutograd
        alike = [sample for sample in samples if sample.backward == backward]
        for batch in (alike[n : n + size] for n in range(0, len(alike), size)):
            whole = unguarded.run(screen, batch).get("whole", ())
            yield from ([sample] for sample in batch if sample.name not in whole)
            if whole:
                yield [sample for sample in batch if sample.name in whole]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=20)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    importlib.import_module("torch._inductor.config").compile_threads = 1  # nor do Inductor's
    samples = list(choose(options.samples, options.seed))
    torch.compile(lambda x: x.softmax(0) + 1)(torch.ones(9))  # children inherit the start-up work
    gc.freeze()  # else each child's first collection copies the parent's memory
    sides = [Side(options.folder, guarded) for guarded in (False, True)]
    verdicts: Counter[str] = Counter()
    for batch in batches(samples, options.batch, sides[0]):
        verdicts.update(compare(batch, sides))
    for verdict, count in sorted(verdicts.items()):
        print(f"{count:5} {verdict}")
    return int("HARMED" in verdicts)


if __name__ == "__main__":
    raise SystemExit(main())
