"""Healthy programs that default rules fire on, or once did: time and temporary memory.

python -m benchmarks.harm [reductions|updates|training|sharded|attention|compiles ...]

Each time is a ratio to the unguarded program; the control is a second unguarded compile.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.measuring import cnn, fired, guard_share, guarded, interleaved, ratio, transformer

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
SECONDS = 4
Row = tuple[str, Callable[..., Any], tuple[Any, ...]]
generator = np.random.default_rng(0)
FLOORS = {"largest per row": lambda x: (x.max(1), x.sum())}
"""The least that a right program must do. The fast maximum drops NaN, so a second read finds it."""


def normal(*shape: int) -> Any:
    return jnp.asarray(generator.normal(size=shape), jnp.float32)


def reductions() -> Iterator[Row]:
    a, b, grid, points = normal(4000), normal(4000), normal(256, 256), normal(1000, 64)
    x, y = normal(2, 2000, 2000)
    octets = jnp.asarray(generator.integers(0, 100, (300, 300), np.uint8))
    yield "nearest neighbour", lambda a, b: abs(a[:, None] - b).min(1), (a, b)
    yield "the same by columns", lambda a, b: abs(a[:, None] - b).min(0), (a, b)
    yield "Chebyshev distances", lambda p: abs(p[:, None] - p).max(-1), (points,)
    yield "largest difference", lambda x, y: abs(x - y).max(), (x, y)
    yield "pairwise hinge", lambda a, b: jnp.maximum(a[:, None] - b + 1, 0).sum(), (a, b)
    yield "pairwise ReLU", lambda a, b: jax.nn.relu(a[:, None] - b).sum(1), (a, b)
    yield "pairwise maximum", lambda a, b: jnp.maximum(a[:, None], b).sum(1), (a, b)
    yield "min-plus product", lambda d: (d[:, :, None] + d).min(1), (grid,)
    yield "uint8 min-plus", lambda d: (d[:, None] + d).min(-1), (octets,)
    yield "uint8 min-plus product", lambda d: (d[:, :, None] + d).min(1), (octets,)
    yield "uint8 differences", lambda d: (d[:, None] - d).astype(np.float32).sum(-1), (octets,)
    yield "largest per column", lambda x, y: abs(x - y).max(0), (x, y)
    yield "largest per row", lambda x: x.max(1), (x,)
    yield "best match", lambda a, b: (a @ b.T).max(-1), tuple(normal(2, 6000, 16))
    yield "shares of a sum", lambda x: x / x.sum(1, keepdims=True), (x,)


def updates() -> Iterator[Row]:
    line, grid = normal(10**7), normal(3000, 3000)

    def at_traced_start(x: Any, i: Any) -> Any:
        return lax.dynamic_update_slice(x, lax.dynamic_slice(x, [i], [5 * 10**6]) * 0.5, [i])

    yield "scale the interior", lambda x: x.at[1:-1].set(x[1:-1] * 0.5), (line,)
    yield "scale a block", lambda x: x.at[1:-1, 2:].set(jnp.tanh(x[1:-1, 2:])), (grid,)
    yield "copy one half to the other", lambda x: x.at[:1500].set(x[1500:][::-1]), (grid,)
    yield "scale at a traced start", at_traced_start, (line, jnp.int32(7))


def training() -> Iterator[Row]:
    mesh = Mesh(np.array(jax.devices()), ["d"])

    def data_parallel(weights: Any, *batch: Any) -> tuple[Any, ...]:
        whole, rows = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("d",)))
        return jax.device_put(weights, whole), *jax.device_put(batch, rows)

    def regression(w: Any, x: Any) -> Any:
        return w - 0.01 * jax.grad(lambda w: ((x @ w - 6) ** 2).mean())(w)

    def scored(w: Any, x: Any) -> Any:
        return regression(w, x), ((x @ w - 6) ** 2).mean()

    def pooled(w: Any, x: Any) -> Any:
        def loss(w: Any) -> Any:
            y = lax.reduce_window(jnp.tanh(x @ w), 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
            return (y[:, ::2, ::2] ** 2).mean()

        return w - 0.01 * jax.grad(loss)(w)

    for name, (step, arguments) in {
        "strided pools": (pooled, (normal(8, 32), normal(16, 64, 64, 8))),
        "transformer": transformer(jnp.float32, layers=2),
        "CNN": cnn(jnp.float32),
        "regression": (scored, (normal(8), normal(2**18, 8))),
    }.items():
        yield f"{name} on 4 devices", step, data_parallel(*arguments)


def sharded() -> Iterator[Row]:
    rows = NamedSharding(Mesh(np.array(jax.devices()), ["d"]), PartitionSpec("d"))
    grid, heads = jax.device_put((normal(2048, 2048), normal(8, 256, 4, 64)), rows)
    weights = jax.jit(lambda x: x.astype("int2"))(grid)
    places = jnp.asarray(generator.integers(0, 64, 2048))
    yield "maximum of each row", lambda x: x.max(1), (grid,)
    yield "clipping by the largest", lambda x: x / jnp.maximum(abs(x).max(), 1), (grid,)
    yield "maximum by segment", lambda x: jax.ops.segment_max(x, places, 64), (grid,)
    yield "attention", lambda x: jax.nn.dot_product_attention(x, x, x), (heads,)
    yield "update of a row", lambda x: x.at[5].set(1), (grid,)
    yield "int2 weights", lambda w, x: w.astype(x.dtype) @ x, (weights, normal(2048, 64))


def attention() -> Iterator[Row]:
    attend = jax.nn.dot_product_attention
    gradient = jax.grad(lambda *qkv: attend(*qkv).sum(), (0, 1, 2))
    for length, width in ((16, 48), (256, 48), (256, 64)):
        qkv = tuple(normal(3, 2, length, 4, width))
        yield f"{length} tokens, heads of {width}", attend, qkv
        yield "  with its gradient", gradient, qkv


def compare(name: str, function: Callable[..., Any], arguments: Any, donates: bool) -> None:
    def build(function: Callable[..., Any] = function) -> Any:
        jitted = jax.jit(lambda *a: function(*a), donate_argnums=(0,) if donates else ())
        return jitted.lower(*arguments).compile()

    programs = {"plain": build(), "control": build()}
    if name in FLOORS:
        programs["floor"] = build(FLOORS[name])
    with guarded():
        programs["guarded"], rules = build(), fired()
    state = [jnp.copy(arguments[0])] if donates else []

    def call(program: Any) -> Any:
        if not donates:
            return program(*arguments)
        state[0] = program(state[0], *arguments[1:])
        return state[0]

    times = interleaved({k: functools.partial(call, p) for k, p in programs.items()}, SECONDS)
    before, after = (programs[k].memory_analysis().temp_size_in_bytes for k in ("plain", "guarded"))
    others = (k for k in ("control", "floor") if k in times)
    beside = ", ".join(f"{k} {ratio(times[k], times['plain']):.2f}x" for k in others)
    print(
        f"{name:28} {ratio(times['guarded'], times['plain']):5.2f}x ({beside})"
        f"  {before / 1e6:6.2f} -> {after / 1e6:6.2f} MB  {', '.join(rules) or 'no rule'}",
        flush=True,
    )


def compiles() -> None:
    def unrolled(weights: Any, xs: Any) -> Any:
        states = jnp.zeros((len(xs) + 1, *xs.shape[1:]))
        for t, x in enumerate(xs):
            new = jnp.tanh(states[t] @ weights + x)
            states = states.at[t + 1].set(jnp.where(x > -1, new, states[t]))
        return states

    for steps in (100, 1000):
        with guarded():
            own, total = guard_share(unrolled, (normal(32, 32), normal(steps, 8, 32)), runs=1)
        print(
            f"unrolled RNN, {steps:4} steps: {total / (total - own):.3f}x"
            f" ({own:.3f} of {total:.1f} s of CPU)"
        )


if __name__ == "__main__":
    print(f"jax {jax.__version__}")
    every = (reductions, updates, training, sharded, attention, compiles)
    parts = {part.__name__: part for part in every}
    for chosen in sys.argv[1:] or parts:
        for row in parts[chosen]() or ():
            compare(*row, donates=chosen == "updates")
