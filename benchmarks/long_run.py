"""The self-check over a long loop: python -m benchmarks.long_run FRAMEWORK [SECONDS [WORD]]

A checked function and an unguarded one take turns. The checked one has half of the time, so it
gets half of the default budget. Ratios are of mean times from the second call on, which
hold the checks. A WORD picks the calls whose name has it.
"""

from __future__ import annotations

import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import safecast
from safecast.guard.settings import Settings
from safecast.self_check.budget import BUDGET

Call = Callable[[], object]
Pairs = Iterator[tuple[str, Call, Call]]
TURN_SECONDS = 0.05


def install() -> None:
    safecast.install(check_budget=Settings().check_budget / 2)


def jax_pairs(word: str) -> Pairs:
    import jax

    from benchmarks.measuring import compiled, transformer
    from tools import distilgpt2

    def call(function: Callable[..., object], arguments: tuple[object, ...]) -> Call:
        executable = compiled(function, arguments)
        return lambda: jax.block_until_ready(executable(*arguments))

    works = {
        "transformer step": lambda: transformer("float32", 1),
        "distilgpt2": lambda: (distilgpt2.logits, (distilgpt2.weights(), distilgpt2.tokens())),
        "tiny call": lambda: (jax.numpy.tanh, (jax.numpy.arange(16.0),)),
    }
    for name in filter(lambda name: word in name, works):
        work = jax.block_until_ready(works[name]())
        safecast.uninstall()
        bare = call(*work)
        install()
        yield name, bare, call(*work)


def torch_pairs(word: str) -> Pairs:
    import torch

    from safecast.frameworks.torch.run.variants import compile_hidden

    torch.set_num_threads(1)
    layer, x = torch.nn.TransformerEncoderLayer(128, 4, 512), torch.randn(32, 4, 128)
    install()
    bare = torch.compile(lambda x: layer(x).square().mean(), backend=compile_hidden)
    checked = torch.compile(lambda x: layer(x).square().mean())
    if word in (name := "transformer step"):
        yield name, lambda: bare(x).backward(), lambda: checked(x).backward()
    few = torch.arange(16.0)
    tiny = torch.compile(lambda x: x.tanh(), backend=compile_hidden)
    tiny_checked = torch.compile(lambda x: x.tanh())
    if word in (name := "tiny call"):
        yield name, lambda: tiny(few), lambda: tiny_checked(few)


def loop(calls: tuple[Call, Call], seconds: float) -> list[float]:
    """The mean seconds of each."""
    times, counts, end = [0.0, 0.0], [0, 0], time.monotonic() + seconds
    while time.monotonic() < end:
        for side, call in enumerate(calls):
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                call()
                counts[side] += 1
            times[side] += elapsed
    return [total / count for total, count in zip(times, counts, strict=True)]


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main(framework: str, seconds: str = "120", word: str = "") -> None:
    for name, *calls in {"jax": jax_pairs, "torch": torch_pairs}[framework](word):
        for call in calls:
            call()
        spent = BUDGET._spent
        before, checks = peak_megabytes(), safecast.status().self_check.to_json()["checked_calls"]
        thirds, peaks = [], []
        for _ in range(3):
            thirds.append(loop((calls[0], calls[1]), float(seconds) / 3))
            peaks.append(peak_megabytes() - before)
        bare, checked = map(statistics.mean, zip(*thirds, strict=True))
        result = safecast.status().self_check
        print(
            f"{name} of {bare * 1e6:.0f} us: {checked / bare:.3f}x, "
            f"{result.to_json()['checked_calls'] - checks} checks, "
            f"{(BUDGET._spent - spent) / (float(seconds) / 2):.2%} of its time charged, "
            f"{peaks} MB more at the peak after each third; {result.headline()}",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["SAFECAST_CACHE"]:
        main(*sys.argv[1:])
