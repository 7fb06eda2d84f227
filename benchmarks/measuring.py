"""What the JAX benchmarks share: models, and timing that holds up on a noisy machine."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import safecast
from safecast.frameworks.jax.guard import hook


def interleaved(calls: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, list[float]]:
    """Seconds per call, round by round, in rotating order so that drift hits all alike."""
    names = list(calls)
    for call in calls.values():
        jax.block_until_ready(call())
    once = max(_time(call, 1) for call in calls.values())
    repeats = max(1, int(0.002 / once))
    samples: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples[names[0]]) < 5:
        names.append(names.pop(0))
        for name in names:
            samples[name].append(_time(calls[name], repeats))
    return samples


def ratio(these: list[float], those: list[float]) -> float:
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(these, those, strict=True))


def _time(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


@contextlib.contextmanager
def guarded(**settings: Any) -> Iterator[None]:
    safecast.install(verify=False, **settings)
    try:
        yield
    finally:
        safecast.uninstall()


def compiled(function: Callable[..., Any], arguments: Any, options: Any = None) -> Any:
    """A fresh compile, whatever JAX has cached."""
    return jax.jit(lambda *a: function(*a)).lower(*arguments).compile(options)


def guard_share(function: Any, arguments: Any, runs: int) -> tuple[float, float]:
    """The CPU seconds of the guard within a compile, and of that whole compile."""
    original, in_guard, totals = hook.RuleRewriter._cure, [], []

    def timed(*args: Any) -> Any:
        start = time.process_time()
        result = original(*args)
        in_guard.append(time.process_time() - start)
        return result

    hook.RuleRewriter._cure = timed
    for _ in range(runs):
        lowered = jax.jit(lambda *a: function(*a)).lower(*arguments)
        start = time.process_time()
        lowered.compile()
        totals.append(time.process_time() - start)
    hook.RuleRewriter._cure = original
    return statistics.median(in_guard), statistics.median(totals)


def fired() -> list[str]:
    return [status.id for status in safecast.status() if status.fired]


def _weights(dtype: Any, *shapes: tuple[int, ...]) -> list[Any]:
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.normal(0, 0.05, shape), dtype) for shape in shapes]


def _training_step(loss: Callable[..., Any]) -> Callable[..., Any]:
    def step(weights: Any, *batch: Any) -> Any:
        gradients = jax.grad(loss)(weights, *batch)
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients)

    return step


def _cross_entropy(logits: Any, labels: Any) -> Any:
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, labels[..., None], -1).mean()


def transformer(dtype: Any, layers: int, width: int = 128) -> tuple[Callable[..., Any], Any]:
    """A training step and its arguments."""
    batch, length, heads, words = 8, 64, 4, 512

    def norm(x: Any) -> Any:
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    def loss(weights: Any, tokens: Any) -> Any:
        embedding, blocks = weights
        x = embedding[tokens]
        for qkv, out, up, down in blocks:
            q, k, v = jnp.split((norm(x) @ qkv).reshape(batch, length, heads, -1), 3, -1)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / (width / heads) ** 0.5
            attention = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e4))
            x += jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ out
            x += jax.nn.gelu(norm(x) @ up) @ down
        return _cross_entropy(norm(x) @ embedding.T, jnp.roll(tokens, -1, 1))

    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    weights = _weights(dtype, (words, width))[0], [_weights(dtype, *shapes) for _ in range(layers)]
    tokens = jnp.asarray(np.random.default_rng(1).integers(0, words, (batch, length)))
    return _training_step(loss), (weights, tokens)


def cnn(dtype: Any) -> tuple[Callable[..., Any], Any]:
    def loss(weights: Any, x: Any, labels: Any) -> Any:
        *kernels, dense = weights
        for kernel in kernels:
            order = ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=order)
            x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
        return _cross_entropy(x.reshape(len(x), -1) @ dense, labels)

    shapes = (3, 3, 3, 32), (3, 3, 32, 64), (3, 3, 64, 64), (1024, 10)
    (images,) = _weights(dtype, (16, 32, 32, 3))
    return _training_step(loss), (_weights(dtype, *shapes), images, jnp.arange(16) % 10)
