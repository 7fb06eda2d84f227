"""What `record` and `compare` cost on distilgpt2's training, and what they find.

    python -m benchmarks.recording OTHER_PYTHON FRAMEWORK [--steps 200] [--compiled] [--changed]

It trains here unrecorded, then here and under the other Python recorded, and compares those two.
With --changed, the other run has another batch at step 150. It needs psutil, and what
tools/distilgpt2.py does.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from resource import RUSAGE_SELF, getrusage
from typing import Any

import numpy as np
import psutil

CHANGED_STEP, WARM_STEPS, TOKENS = 150, 3, 32


def jax_step() -> Callable[[Any], float]:
    import jax

    from tools import distilgpt2

    def loss(weights: Any, ids: Any) -> Any:
        scores = jax.nn.log_softmax(distilgpt2.logits(weights, ids[:, :-1]))
        return -jax.numpy.take_along_axis(scores, ids[:, 1:, None], -1).mean()

    @jax.jit
    def update(weights: Any, ids: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(weights, ids)
        return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, gradients), value

    state = [distilgpt2.weights()]

    def step(ids: Any) -> float:
        state[0], value = update(state[0], ids.astype(np.int32))
        return float(value)

    return step


def torch_step(is_compiled: bool) -> Callable[[Any], float]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", use_cache=False
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    run = torch.compile(model) if is_compiled else model

    def step(ids: Any) -> float:
        optimizer.zero_grad()
        loss = run(torch.from_numpy(ids), labels=torch.from_numpy(ids)).loss
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def train(framework: str, steps: int, is_compiled: bool, is_changed: bool) -> None:
    step = jax_step() if framework == "jax" else torch_step(is_compiled)
    batches, times = np.random.default_rng(0).integers(1000, size=(steps, 1, TOKENS)), []
    for number, batch in enumerate(batches, 1):
        start = time.perf_counter()
        loss = step(batch + (is_changed and number == CHANGED_STEP))
        times.append(time.perf_counter() - start)
    seconds, peak = float(np.mean(times[WARM_STEPS:])), getrusage(RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": seconds, "loss": loss, "megabytes": peak // 1024}))


def run(python: str, *arguments: str) -> Any:
    return json.loads(
        subprocess.run([python, *arguments], stdout=subprocess.PIPE, check=False).stdout
    )


def compare(a: str, b: str) -> None:
    start, peak, seconds = time.monotonic(), 0, dict[int, float]()
    command = psutil.Popen([sys.executable, "-m", "safecast", "compare", a, b])
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            everyone = [command, *command.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in everyone))
            seconds.update((each.pid, sum(each.cpu_times()[:2])) for each in everyone)
        time.sleep(0.1)
    print(
        f"compared in {time.monotonic() - start:.0f} s, with {sum(seconds.values()):.0f} s of CPU "
        f"time and {peak >> 20} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other")
    parser.add_argument("framework", choices=("jax", "torch"))
    parser.add_argument("--steps", type=int, default=200)
    for flag in ("--compiled", "--changed", "--train"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    if options.train:
        return train(options.framework, options.steps, options.compiled, options.changed)
    program = ["-m", __spec__.name, "-", options.framework, "--train"]
    program += ["--compiled"] * options.compiled
    bare = run(sys.executable, *program, f"--steps={min(options.steps, 30)}")
    with tempfile.TemporaryDirectory() as scratch:
        a, b = (os.path.join(scratch, side) for side in "ab")
        record = "-m", "safecast", "record", "--out"
        program.append(f"--steps={options.steps}")
        recorded = run(sys.executable, *record, a, *program)
        print(
            f"a step of {bare['seconds']:.2f} s: {recorded['seconds'] / bare['seconds']:.2f}x "
            f"recorded, in {recorded['megabytes']} MB for {bare['megabytes']}",
            flush=True,
        )
        run(options.other, *record, b, *program, *["--changed"] * options.changed)
        compare(a, b)
    return None


if __name__ == "__main__":
    main()
