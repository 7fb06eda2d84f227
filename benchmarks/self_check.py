"""What the self-check costs a JAX program, against no guard: python -m benchmarks.self_check [NAME]

Each start is a process of its own. Its times are CPU times, with those of its children, and
leave out `import jax`. distilgpt2 needs what tools/distilgpt2.py needs.
"""

from __future__ import annotations

import os
import resource
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import safecast
from benchmarks.measuring import cnn, compiled, interleaved, ratio, transformer
from safecast.sandbox import Sandbox
from safecast.self_check.schedule import SAMPLED_CALLS
from tools import distilgpt2
from tools.verify_planted import peak

ROUNDS = 3
Workload = tuple[Callable[..., Any], Any]
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "transformer_f32": lambda: transformer(jnp.float32, 4),
    "transformer_bf16": lambda: transformer(jnp.bfloat16, 2),
    "cnn_f32": lambda: cnn(jnp.float32),
    "distilgpt2": lambda: (distilgpt2.logits, (distilgpt2.weights(), distilgpt2.tokens())),
}


def start(name: str, verify: bool) -> tuple[float, float]:
    """The seconds to compile and make the first call, and the peak of memory."""
    function, arguments = WORKLOADS[name]()
    jax.block_until_ready(arguments)
    before = sum(os.times()[:4])
    if verify:
        safecast.install(verify=True)
    jax.block_until_ready(jax.jit(function)(*arguments))
    seconds = sum(os.times()[:4]) - before
    if verify and safecast.status().self_check.coverage < 1:
        print(f"  {safecast.status().self_check}")
    everyone = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return seconds, sum(resource.getrusage(who).ru_maxrss for who in everyone)


def steady(name: str, is_faulty: bool) -> tuple[float, str]:
    """A call after the sample against an unguarded one, and the variant that healed it."""
    healthy, arguments = WORKLOADS[name]()

    def faulty(*arguments: Any) -> Any:
        largest = max(jax.tree.leaves(results := healthy(*arguments)), key=jnp.size).ravel()
        return results, peak(0.6 + jnp.tanh(jnp.abs(largest.astype(jnp.float32))) / 4)

    function = faulty if is_faulty else healthy
    bare = compiled(function, arguments)
    bare(*arguments)
    warnings.simplefilter("ignore", safecast.SafecastWarning)
    safecast.install(verify=True)
    checked = compiled(function, arguments)
    for _ in range(max(SAMPLED_CALLS) + 1):
        checked(*arguments)
    times = interleaved({"bare": lambda: bare(*arguments), "on": lambda: checked(*arguments)}, 8)
    findings = safecast.status().self_check.findings
    return ratio(times["on"], times["bare"]), ", ".join(found.healed_by for found in findings)


def in_child(cache: str, function: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    with Sandbox({"SAFECAST_CACHE": cache, **variables}) as sandbox:
        return sandbox.call(f"{__spec__.name}:{function.__name__}", *arguments, timeout=1800)


def main(names: list[str]) -> None:
    print("program | first call | its memory | second process | steady | healed")
    for name in names:
        rounds = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as cache:
                bare, cold, warm = (in_child(cache, start, name, on) for on in (False, True, True))
            rounds.append((cold[0] / bare[0], cold[1] / bare[1], warm[0] / bare[0]))
        ratios = list(map(statistics.median, zip(*rounds, strict=True)))
        with tempfile.TemporaryDirectory() as cache:
            ratios.append(in_child(cache, steady, name, False)[0])
            healed, variant = in_child(cache, steady, name, True, SAFECAST_IGNORE_TABLE="1")
        last = f"{healed:.2f}x ({variant})" if variant else "this release lacks the fault"
        print(" | ".join([name, *(f"{x:.2f}x" for x in ratios), last]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
