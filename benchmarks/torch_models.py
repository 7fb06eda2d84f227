"""Ten architectures, guarded against unguarded: the bits that they give, and what they cost.

python -m benchmarks.torch_models [NAME ...] [--rounds 5]

Three processes take turns: one unguarded, one guarded, and an unguarded control, whose ratio shows
the noise. Two processes may differ by 4% throughout, so each round takes new ones.
Times are CPU time on one thread. Compiles run side by side on one core, so that all meet the same
load. A "cold" compile misses the caches of AOTAutograd and Inductor but finds its C++ built, which
leaves out a cost that both sides share.
The models run in miniature, where a fixed cost for each call weighs most. Name resnet-50, bert-base
or whisper-tiny for one at its published size.
Needs the package transformers. Exits 1 if the guard changed a result.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import transformers

import safecast
from benchmarks.torch_architectures import ARCHITECTURES, FULL_SIZE

SIDES = ("unguarded", "guarded", "control")
STEPS = ("train", "infer", "eager train", "eager infer")
COLUMNS = (*STEPS, "cold", "warm")
LEAST_ROUNDS, STEP_SECONDS = 18, 4
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def serve(pipe: Any, model: Any, batch: Any, guarded: bool, tag: str) -> None:
    """Runs each step that it is sent, and answers with the time and, if asked, the results."""
    torch.set_num_threads(1)  # else autograd's threads race to replace the pool that the fork broke
    torch.compiler.config.cache_key_tag = tag
    warnings.simplefilter("error", safecast.SafecastWarning)
    if guarded:
        safecast.install(verify=False)
    compiled = torch.compile(model)
    while request := pipe.recv():
        step, wants_results = request
        is_training = step.endswith("train")
        model.train(is_training).zero_grad()
        torch.manual_seed(0)
        start, building = time.process_time(), os.times().children_user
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
            pipe.send(seconds + os.times().children_user - building)


@contextlib.contextmanager
def workers(built: Any, sides: Sequence[str], tag: str) -> Iterator[dict[str, Any]]:
    """A pipe to a new process for each side."""
    with contextlib.ExitStack() as stack:
        pipes = {}
        for side in sides:
            pipes[side], theirs = multiprocessing.Pipe()
            arguments = (theirs, *built, side == "guarded", f"{tag}-{side}")
            process = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield pipes


def ask(pipes: Collection[Any], step: str, results: bool = False) -> list[Any]:
    for pipe in pipes:
        pipe.send((step, results))
    return [pipe.recv() for pipe in pipes]


def compare(pipes: dict[str, Any]) -> tuple[bool, str]:
    answers = [[ask([pipes[side]], step, True)[0] for step in STEPS] for side in SIDES[:2]]
    bare, guarded = ([x for results, _ in side for x in results] for side in answers)
    fired = ", ".join(answers[1][-1][1])
    pairs = list(zip(bare, guarded, strict=True))
    if all(a.tobytes() == b.tobytes() for a, b in pairs):
        return True, f"same bits; fired: {fired or 'none'}"
    is_close = all(abs(a - b).max() <= 1e-5 + 1e-4 * abs(a).max() for a, b in pairs)
    return bool(fired) and is_close, f"{'close' if is_close else 'DIFFERENT'}; fired: {fired}"


def measure(name: str, rounds: int) -> tuple[dict[str, dict[str, list[float]]], bool, str]:
    torch.manual_seed(0)
    built, run = (ARCHITECTURES | FULL_SIZE)[name](), os.urandom(4).hex()
    times: Any = {what: {side: [] for side in SIDES} for what in COLUMNS}
    gc.freeze()  # else each child's first collection copies the parent's memory

    def time_compiles(kind: str, pipes: dict[str, Any]) -> None:
        each = (ask(pipes.values(), step) for step in STEPS[:2])
        for side, *seconds in zip(SIDES, *each, strict=True):
            times[kind][side].append(sum(seconds))

    def time_steps(step: str, pipes: dict[str, Any]) -> None:
        end, turn = time.monotonic() + STEP_SECONDS / rounds, 0
        while turn * rounds < LEAST_ROUNDS or time.monotonic() < end:
            for side in (SIDES * 2)[turn % len(SIDES) :][: len(SIDES)]:
                ask([pipes[side]], step)  # as in a real loop, a step follows its like
                times[step][side] += ask([pipes[side]], step)
            turn += 1

    for side in SIDES[1::-1]:  # builds the C++, which differs only if a rule fires
        with workers(built, [side], "build") as pipes:
            results = [ask(pipes.values(), step, True)[0] for step in STEPS[:2]]
        if not results[-1][1]:
            break
    with workers(built, SIDES, run) as pipes:
        time_compiles("cold", pipes)
    comparisons = []
    for _ in range(rounds):
        with workers(built, SIDES, run) as pipes:
            time_compiles("warm", pipes)
            comparisons.append(compare(pipes))
            for step in STEPS:
                time_steps(step, pipes)
    return times, *min(comparisons)  # a difference in any round counts


def ratios(times: dict[str, list[float]]) -> list[float]:
    pairs = (zip(times[side], times["unguarded"], strict=True) for side in SIDES[1:])
    return [statistics.median(a / b for a, b in each) for each in pairs]


def prepare_for_timing(keeps_heap: bool = True) -> None:
    warnings.simplefilter("ignore")
    # Whether glibc hands freed tensors back differs by process, and moves a step by up to 20%.
    if keeps_heap:
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    parser.add_argument("--rounds", type=int, default=5, help="sets of processes")
    options = parser.parse_args()
    prepare_for_timing()
    torch.compile(lambda x: x.softmax(0) + 1)(torch.ones(9))  # children inherit the start-up work
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"torch {torch.__version__}: guarded (control) over unguarded")
    print(f"{'':12}", *(f"{column:>13}" for column in COLUMNS))
    rows, is_harmless = [], True
    for name in options.names:
        times, is_same, verdict = measure(name, options.rounds)
        rows.append([ratios(times[column]) for column in COLUMNS])
        is_harmless &= is_same
        print(f"{name:12}", *(f"{g:.3f} ({c:.3f})" for g, c in rows[-1]), verdict, flush=True)
    means = [map(statistics.geometric_mean, zip(*c, strict=True)) for c in zip(*rows, strict=True)]
    print(f"{'mean':12}", *(f"{g:.3f} ({c:.3f})" for g, c in means))
    return int(not is_harmless)


if __name__ == "__main__":
    raise SystemExit(main())
