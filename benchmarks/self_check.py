"""What the default self-check costs JAX, against no guard: python -m benchmarks.self_check [NAME]

Each start is a process of its own. Its time is wall time without `import jax`, and its memory holds
that of its children. The scripts need flax and numpyro; for distilgpt2, see tools/distilgpt2.py.
"""

from __future__ import annotations

import functools
import importlib
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import safecast
from benchmarks.measuring import cnn, transformer
from safecast.sandbox import Sandbox
from tools import distilgpt2
from tools.self_check_healthy import numpyro_nuts

ROUNDS = int(os.environ.get("ROUNDS", 3))
Workload = tuple[Callable[..., Any], Any]
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "transformer_f32": lambda: transformer(jnp.float32, 4),
    "transformer_bf16": lambda: transformer(jnp.bfloat16, 2),
    "cnn_f32": lambda: cnn(jnp.float32),
    "distilgpt2": lambda: (distilgpt2.logits, (distilgpt2.weights(), distilgpt2.tokens())),
}


def flax_init() -> None:
    from flax import linen

    def block(x: Any) -> Any:
        x = x + linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x))
        return x + linen.Dense(64)(linen.gelu(linen.Dense(128)(linen.LayerNorm()(x))))

    class Net(linen.Module):
        @linen.compact
        def __call__(self, images: Any) -> Any:
            x = linen.BatchNorm(use_running_average=False)(linen.Conv(64, (4, 4), 4)(images))
            return linen.Dense(10)(block(block(x.reshape(len(x), -1, 64))).mean(1))

    Net().init(jax.random.key(0), jnp.ones((2, 32, 32, 3)))


def lorenz() -> None:
    def step(v: Any, _: None) -> Any:
        x, y, z = v
        return v + 0.01 * jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]), None

    jax.jit(lambda v: jax.lax.scan(step, v, length=20000)[0])(jnp.ones(3)).block_until_ready()


def long_loop() -> None:
    def total(x: Any) -> Any:
        return jax.lax.fori_loop(0, 10**8, lambda _, x: x * 1664525 + 1013904223, x)

    jax.jit(total)(1).block_until_ready()


SCRIPTS = {"flax_init": flax_init, "lorenz": lorenz, "long_loop": long_loop, "nuts": numpyro_nuts}


def install() -> None:
    os.environ["SAFECAST_VERIFY"] = ""  # the sandbox has switched it off
    safecast.install()


def start(name: str, is_checked: bool) -> tuple[float, float, str]:
    """The seconds to compile and make the first call, the peak of memory, and the verdicts."""
    if name in SCRIPTS:
        list(map(importlib.import_module, ("flax.linen", "numpyro")))
        run = SCRIPTS[name]
    else:
        function, arguments = WORKLOADS[name]()
        run = functools.partial(jax.jit(function), *jax.block_until_ready(arguments))
    before = time.monotonic()
    if is_checked:
        install()
    jax.block_until_ready(run())
    seconds = time.monotonic() - before
    verdicts = safecast.status().self_check.headline() if is_checked else ""
    everyone = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return seconds, sum(resource.getrusage(who).ru_maxrss for who in everyone) / 1024, verdicts


def in_child(cache: str, function: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    with Sandbox({"SAFECAST_CACHE": cache, **variables}) as sandbox:
        return sandbox.call(f"{__spec__.name}:{function.__name__}", *arguments, timeout=1800)


def main(names: list[str]) -> None:
    for name in names:
        rounds = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as cache:
                bare, cold, warm = (in_child(cache, start, name, on) for on in (False, True, True))
            ratios = cold[0] / bare[0], warm[0] / bare[0], cold[1] / bare[1]
            rounds.append((*ratios, cold[0] - bare[0], cold[1] - bare[1]))
        first, second, memory, seconds, megabytes = map(
            statistics.median, zip(*rounds, strict=True)
        )
        print(
            f"{name}: {first:.2f}x ({seconds:+.1f} s), second process {second:.2f}x, "
            f"memory {memory:.2f}x ({megabytes:+.0f} MB); {cold[2]}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or [*WORKLOADS, *SCRIPTS])
