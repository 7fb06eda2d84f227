"""Loops of steps under a plain install(), against unguarded.

python -m benchmarks.torch_loops [NAME ...] [--seconds 60] [--compiled]

Two processes take turns on one core, from their first step on, or from the second if compiled. The
checked one has half of the time, so it gets half of the default budget. Ratios are of total times,
which hold the checks.
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import os
import time
from typing import Any

import torch

import safecast
from benchmarks.torch_architectures import ARCHITECTURES, FULL_SIZE, Built
from benchmarks.torch_models import prepare_for_timing
from safecast.guard.settings import Settings

STEPS_A_TURN = 3


def serve(pipe: Any, built: Built, is_training: bool, is_compiled: bool, is_checked: bool) -> None:
    def step() -> None:
        with torch.set_grad_enabled(is_training):
            loss = run(**batch).loss
        if is_training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        digest.update(repr(loss.item()).encode())

    torch.set_num_threads(1)
    if is_checked:
        safecast.install(check_budget=Settings().check_budget / 2)
    torch.manual_seed(0)
    model, batch = built
    run = model.train(is_training)
    optimizer, seconds, digest = torch.optim.SGD(model.parameters(), 1e-4), 0.0, hashlib.sha256()
    if is_compiled:
        run = torch.compile(model, options={"compile_threads": 1})
        step()
    pipe.send(None)
    while pipe.recv():
        start = time.process_time()
        for _ in range(STEPS_A_TURN):
            step()
        seconds += time.process_time() - start
        pipe.send(None)
    counts = safecast.status().self_check.to_json() if is_checked else {}
    pipe.send((seconds, digest.hexdigest(), counts))


def measure(name: str, is_training: bool, is_compiled: bool, seconds: float) -> str:
    torch.manual_seed(0)
    built, pipes = (ARCHITECTURES | FULL_SIZE)[name](), []
    for is_checked in (False, True):
        ours, theirs = multiprocessing.Pipe()
        arguments = theirs, built, is_training, is_compiled, is_checked
        multiprocessing.get_context("fork").Process(target=serve, args=arguments).start()
        ours.recv()
        pipes.append(ours)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for pipe in pipes:
            pipe.send(True)
            pipe.recv()
    (bare, bits, _), (checked, own_bits, counts) = (x.send(False) or x.recv() for x in pipes)
    layers = "kernel_", "derivative_"
    kinds = ", ".join(f"{n} {x}" for x, n in counts.items() if x.startswith(layers) and n)
    sameness = "same bits" if bits == own_bits else "CHANGED"
    calls = f"{counts['checked_calls']} of {counts['calls']} compiled calls checked"
    return f"{checked / bare:.3f}x, {sameness}; {calls}; kinds: {kinds}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    parser.add_argument("--seconds", type=float, default=60, help="of each side")
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    prepare_for_timing()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for name in options.names:
        for is_training in (True, False):
            found = measure(name, is_training, options.compiled, 2 * options.seconds)
            print(f"{name}, {'training' if is_training else 'inference'}: {found}", flush=True)


if __name__ == "__main__":
    main()
