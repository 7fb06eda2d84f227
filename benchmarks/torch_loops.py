"""Loops of steps under a plain install(), against unguarded.

python -m benchmarks.torch_loops [NAME ...] [--seconds 60] [--rounds 1] [--only MODE] [--compiled]
    [--default-malloc]

Two processes take turns on one core, from their first step on, or from the second if compiled. The
checked one has half of the time, so it gets half of the default budget. Ratios are of total times,
which hold the checks.

Where its buffers lie moves one convolution by 40% for the life of a process, and a step by some
percent. So each process gets a heap with holes of its own, and rounds of new processes are summed.
glibc's caches of small blocks pin the slivers beside aligned buffers, which then are reused cold.
GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0 turns them off on both sides.
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import os
import random
import time
from typing import Any

import torch

import safecast
from benchmarks.torch_architectures import ARCHITECTURES, FULL_SIZE, Built
from benchmarks.torch_models import prepare_for_timing
from safecast.guard.settings import Settings

STEPS_A_TURN = 3
MODES = ("training", "inference")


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
    _between_holes = [bytearray(random.randrange(2**20)) for _ in range(60)][::2]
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


def one_round(name: str, is_training: bool, is_compiled: bool, seconds: float) -> list[Any]:
    """The seconds, the digest of the losses and the counts: unguarded, then checked."""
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
    return [x.send(False) or x.recv() for x in pipes]


def summary(rounds: list[list[Any]]) -> str:
    ratio = sum(checked[0] for _, checked in rounds) / sum(bare[0] for bare, _ in rounds)
    each = " ".join(f"{checked[0] / bare[0]:.3f}" for bare, checked in rounds)
    counts = rounds[-1][1][2]
    layers = "kernel_", "derivative_"
    kinds = ", ".join(f"{n} {x}" for x, n in counts.items() if x.startswith(layers) and n)
    sameness = "same bits" if all(bare[1] == checked[1] for bare, checked in rounds) else "CHANGED"
    calls = f"{counts['checked_calls']} of {counts['calls']} compiled calls checked"
    return f"{ratio:.3f}x ({each}), {sameness}; {calls}; kinds: {kinds}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    parser.add_argument("--seconds", type=float, default=60, help="of each side")
    parser.add_argument("--rounds", type=int, default=1, help="pairs of processes")
    parser.add_argument("--only", choices=MODES)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--default-malloc", action="store_true", help="it hands memory back")
    options = parser.parse_args()
    prepare_for_timing(keeps_heap=not options.default_malloc)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for name in options.names:
        for mode in [options.only] if options.only else MODES:
            loop = name, mode == "training", options.compiled, 2 * options.seconds
            rounds = [one_round(*loop) for _ in range(options.rounds)]
            print(f"{name}, {mode}: {summary(rounds)}", flush=True)


if __name__ == "__main__":
    main()
