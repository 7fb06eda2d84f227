"""Healthy everyday programs, to tell what else a drafted rule fires on. Runs in the sandbox."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safecast.frameworks.jax.run.compiler import matching_in
from safecast.table import Rule

_DEVICES = 4


def _norm(x: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def _mlp(w: Any, x: Any) -> Any:
    return -jax.nn.log_softmax(jax.nn.relu(x @ w) @ w)[:, 0].mean()


def _transformer(w: Any, x: Any) -> Any:
    x = w[x.argmax(1)] + x
    scores = _norm(x) @ w @ x.T / 11.3
    x = x + jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -1e4)) @ x
    return jax.nn.logsumexp(x + jax.nn.gelu(_norm(x) @ w), -1).mean()


def _cnn(w: Any, x: Any) -> Any:
    image = lax.conv(x.reshape(8, 4, 16, 16), w[:8, :36].reshape(8, 4, 3, 3), (1, 1), "SAME")
    window = (1, 1, 2, 2)
    return lax.reduce_window(jax.nn.silu(image), -np.inf, lax.max, window, window, "VALID").mean()


def _rnn(w: Any, x: Any) -> Any:
    def cell(h: Any, row: Any) -> Any:
        gate = jax.nn.sigmoid(row @ w)
        return (gate * h + (1 - gate) * jnp.tanh(h @ w),) * 2

    return jnp.square(lax.scan(cell, x[0], x)[1] - x).mean()


def _training(loss: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def step(w: Any, x: Any) -> Any:
        gradient = jax.grad(loss)(w, x)
        gradient /= jnp.maximum(jnp.linalg.norm(gradient), 1)
        return w - 1e-3 * gradient / (jnp.sqrt(0.9 * w * w + 0.1 * gradient**2) + 1e-8)

    return step


def _decoding(w: Any, x: Any) -> Any:
    def step(n: Any, cache: Any) -> Any:
        best, tokens = lax.top_k(cache[n] @ w / 0.7, 8)
        token = tokens[jax.random.categorical(jax.random.fold_in(jax.random.key(0), n), best)]
        return lax.dynamic_update_slice(cache, w[token][None], (n + 1, 0))

    return lax.fori_loop(0, 32, step, x)


def _quantised(w: Any, x: Any) -> Any:
    scale = abs(x).max() / 127
    codes = jnp.clip(jnp.round(x / scale), -127, 127).astype(np.int8)
    return lax.dot(codes, w.astype(np.int8), preferred_element_type=np.int32) * scale


def _solver(w: Any, x: Any) -> Any:
    def step(u: Any) -> Any:
        return u + 0.1 * (jnp.roll(u, 1, 0) + jnp.pad(u, 1)[1:-1, 2:] - 2 * u + jnp.sin(u))

    return lax.while_loop(lambda u: abs(u).max() > 1e-3, step, x)


def _statistics(w: Any, x: Any) -> Any:
    groups = jax.ops.segment_sum(x, jnp.argsort(x[:, 0]) % 8, 8)
    return groups, jnp.sort(x).cumsum(1), jnp.fft.rfft(x.astype(np.float32)), jnp.log1p(abs(x))


_PROGRAMS: dict[str, Callable[[Any, Any], Any]] = {
    "MLP training": _training(_mlp),
    "CNN training": _training(_cnn),
    "RNN training": _training(_rnn),
    "transformer training": _training(_transformer),
    "decoding": _decoding,
    "int8 inference": _quantised,
    "PDE solver": _solver,
    "statistics": _statistics,
}


def _lowered() -> Iterator[tuple[str, Any, int]]:
    for dtype in ("float32", "bfloat16"):
        w, x = (jax.ShapeDtypeStruct((rows, 128), jnp.dtype(dtype)) for rows in (128, 64))
        for name, function in _PROGRAMS.items():
            module = jax.jit(function).lower(w, x).compiler_ir()
            yield f"{name} in {dtype}", module, 1
            if dtype == "float32":  # the partitioner runs later, so its ops are the same
                yield f"{name} on {_DEVICES} devices", module, _DEVICES


@functools.cache
def programs() -> list[tuple[str, Any, int]]:
    """Name, module and number of devices. Lowered as for most users, without 64-bit types."""
    jax.config.update("jax_enable_x64", False)
    try:
        return list(_lowered())
    finally:
        jax.config.update("jax_enable_x64", True)


def fires_on_healthy(rule: Rule) -> dict[str, bool]:
    fires = {}
    for name, module, devices in programs():
        with module.context:
            fires[name] = bool(matching_in(module, devices, [rule]))
    return fires
