"""Ten architectures, guarded against unguarded: the bits that they give, and what they cost.

python -m benchmarks.torch_models [NAME ...] [--rounds 3]

Three processes take turns: one unguarded, one guarded, and an unguarded control, whose ratio shows
the noise. Times are CPU time on one thread. A "cold" compile misses the caches of AOTAutograd and
Inductor but finds its C++ built, which leaves out a cost that both sides share.
Needs the package transformers. Exits 1 if the guard changed a result.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import safecast
from benchmarks.torch_architectures import ARCHITECTURES

SIDES = ("unguarded", "guarded", "control")
STEPS = ("train", "infer", "eager train", "eager infer")
STEP_ROUNDS = 24


def serve(pipe: Any, model: Any, batch: Any, guarded: bool, tag: str) -> None:
    """Runs each step that it is sent, and answers with the time and, if asked, the results."""
    torch.compiler.config.cache_key_tag = tag
    warnings.simplefilter("error", safecast.SafecastWarning)
    if guarded:
        safecast.install()
    compiled = torch.compile(model)
    while request := pipe.recv():
        step, wants_results = request
        is_training = step.endswith("train")
        model.train(is_training).zero_grad()
        torch.manual_seed(0)
        start = time.process_time()
        with torch.set_grad_enabled(is_training):
            output = (model if step.startswith("eager") else compiled)(**batch)
            if is_training:
                output.loss.backward()
        seconds = time.process_time() - start
        if wants_results:
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            results = [x.detach().numpy() for x in (output.loss, output.logits, *gradients)]
            pipe.send((results, [s.id for s in safecast.status() if s.fired] if guarded else []))
        else:
            pipe.send(seconds)


@contextlib.contextmanager
def worker(built: Any, side: str, tag: str) -> Iterator[Any]:
    ours, theirs = multiprocessing.Pipe()
    arguments = (theirs, *built, side == "guarded", f"{tag}-{side}")
    process = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
    process.start()
    theirs.close()

    def ask(step: str, results: bool = False) -> Any:
        ours.send((step, results))
        return ours.recv()

    try:
        yield ask
    finally:
        process.kill()
        process.join()


def in_turn(round: int) -> list[str]:
    return [SIDES[(round + n) % len(SIDES)] for n in range(len(SIDES))]


def compare(asks: dict[str, Any]) -> tuple[bool, str]:
    answers = [[asks[side](step, True) for step in STEPS] for side in SIDES[:2]]
    bare, guarded = ([x for results, _ in side for x in results] for side in answers)
    fired = ", ".join(answers[1][-1][1])
    pairs = list(zip(bare, guarded, strict=True))
    if all(a.tobytes() == b.tobytes() for a, b in pairs):
        return True, f"same bits; fired: {fired or 'none'}"
    is_close = all(abs(a - b).max() <= 1e-5 + 1e-4 * abs(a).max() for a, b in pairs)
    return bool(fired) and is_close, f"{'close' if is_close else 'DIFFERENT'}; fired: {fired}"


def measure(name: str, rounds: int) -> tuple[dict[str, dict[str, list[float]]], bool, str]:
    torch.manual_seed(0)
    built, run = ARCHITECTURES[name](), os.urandom(4).hex()
    times: Any = {what: {side: [] for side in SIDES} for what in (*STEPS, "cold", "warm")}
    gc.freeze()  # else each child's first collection copies the parent's memory
    with contextlib.ExitStack() as stack:
        asks = {side: stack.enter_context(worker(built, side, "steps")) for side in SIDES}
        is_same, verdict = compare(asks)
        for step in STEPS:
            asks["control"](step)
            for round in range(STEP_ROUNDS):
                for side in in_turn(round):
                    times[step][side].append(asks[side](step))
    for round in range(rounds):
        for kind in ("cold", "warm"):
            for side in in_turn(round):
                with worker(built, side, f"{run}-{round}") as ask:
                    times[kind][side].append(ask("train") + ask("infer"))
    return times, is_same, verdict


def ratios(times: dict[str, list[float]]) -> list[float]:
    pairs = (zip(times[side], times["unguarded"], strict=True) for side in SIDES[1:])
    return [statistics.median(a / b for a, b in each) for each in pairs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    parser.add_argument("--rounds", type=int, default=3, help="of compiles; 0 leaves them out")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.compile(lambda x: x.softmax(0) + 1)(torch.ones(9))  # children inherit the start-up work
    columns = (*STEPS, "cold", "warm") if options.rounds else STEPS
    print(f"torch {torch.__version__}: guarded (control) over unguarded")
    print(f"{'':9}", *(f"{column:>13}" for column in columns))
    rows, is_harmless = [], True
    for name in options.names:
        times, is_same, verdict = measure(name, options.rounds)
        rows.append([ratios(times[column]) for column in columns])
        is_harmless &= is_same
        print(f"{name:9}", *(f"{g:.3f} ({c:.3f})" for g, c in rows[-1]), verdict, flush=True)
    means = [map(statistics.geometric_mean, zip(*c, strict=True)) for c in zip(*rows, strict=True)]
    print(f"{'mean':9}", *(f"{g:.3f} ({c:.3f})" for g, c in means))
    return int(not is_harmless)


if __name__ == "__main__":
    raise SystemExit(main())
