"""Fragments of real models, as libraries write them, in drawn sizes and dtypes."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safecast.frameworks.jax.hunt import graphs
from safecast.frameworks.jax.hunt.draw import Draw
from safecast.frameworks.jax.hunt.tracing import Tracer


def _weight(draw: Draw, x: Tracer, *shape: int) -> Tracer:
    scale = np.array(2.0 ** -round(np.log2(4 * np.sqrt(shape[0]))), x.dtype)
    return draw.feed(draw.array(x.dtype.name, shape, "small") * scale)


def _labels(draw: Draw, length: int, classes: int) -> Tracer:
    return draw.indices(draw.choices(range(classes), k=length), draw.index_dtype())


def attention(draw: Draw, x: Tracer) -> Tracer:
    length, width = x.shape
    heads = draw.choice([n for n in (1, 2, 4) if width % n == 0])
    q, k, v = ((x @ _weight(draw, x, width, width)).reshape(length, heads, -1) for _ in range(3))
    scores = jnp.einsum("qhd,khd->hqk", q, k) * width**-0.5
    masked = draw.choice((-np.inf, jnp.finfo(x.dtype).min))
    scores = jnp.where(jnp.tri(length, dtype=bool), scores, masked)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape)


def norm(draw: Draw, x: Tracer) -> Tracer:
    axis = draw.axis(x)
    centred = x - x.mean(axis, keepdims=True) if draw.chance() else x
    scale = lax.rsqrt(jnp.square(centred).mean(axis, keepdims=True) + 1e-3)
    return centred * scale * _weight(draw, x, x.shape[1])


def perceptron(draw: Draw, x: Tracer) -> Tracer:
    act = draw.choice((jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.relu6, jax.nn.leaky_relu))
    width = draw.choice((2, 3, 16, 65))
    return act(x @ _weight(draw, x, x.shape[1], width) + _weight(draw, x, width)).mean(draw.axis(x))


def cross_entropy(draw: Draw, x: Tracer) -> Tracer:
    logs = jax.nn.log_softmax(x / draw.choice((1, 0.7, 0.07)))
    return -jnp.take_along_axis(logs, _labels(draw, *x.shape)[:, None], 1)


def convolution_block(draw: Draw, x: Tracer) -> Tracer:
    image = x[None, :, :, None] * _weight(draw, x, 3)
    kernel, strides = _weight(draw, x, 3, 3, 3, 4), (draw.randint(1, 2),) * 2
    convolve = draw.choice((lax.conv_general_dilated, lax.conv_transpose))
    y = convolve(image, kernel, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    pool = (1, 2, 2, 1)
    return lax.reduce_window(jax.nn.relu(y), -np.inf, lax.max, pool, pool, "SAME")


def recurrence(draw: Draw, x: Tracer) -> Tracer:
    weight = _weight(draw, x, x.shape[1], x.shape[1])

    def turn(state: Tracer, row: Tracer) -> tuple[Tracer, Tracer]:
        gate = jax.nn.sigmoid(state @ weight + row)
        return gate * state + (1 - gate) * jnp.tanh(row), state

    return lax.scan(turn, jnp.zeros_like(x[0]), x[:5], reverse=draw.chance())[1]


def quantised_layer(draw: Draw, x: Tracer) -> Tracer:
    dtype = draw.choice((jnp.int8, jnp.uint8, jnp.int4))
    limits = jnp.iinfo(dtype)
    codes = jnp.clip(jnp.round(x * 4), int(limits.min), int(limits.max)).astype(dtype)
    weight = draw.feed(draw.array(codes.dtype.name, (x.shape[1], 8), "wide"))
    codes = codes - np.array(3, dtype) if draw.chance() else codes
    return lax.dot(codes, weight, preferred_element_type=np.int32).astype(x.dtype) / 64


def cache_update(draw: Draw, x: Tracer) -> Tracer:
    new = _weight(draw, x, 1, x.shape[1])
    if draw.chance():
        return x.at[:-1].set(x[1:]).at[-1:].set(new)[None]
    return lax.dynamic_update_slice_in_dim(x, new, _labels(draw, 1, len(x) + 2)[0], 0) @ new.T


def rotary(draw: Draw, x: Tracer) -> Tracer:
    half = x.shape[1] // 2
    angles = jnp.outer(jnp.arange(len(x)), 100.0 ** -(jnp.arange(half) / half)).astype(x.dtype)
    a, b = x[:, : 2 * half : 2], x[:, 1::2]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], draw.randint(1, 2))


def routing(draw: Draw, x: Tracer) -> Tracer:
    gates, experts = lax.top_k(x, 2)
    return jax.ops.segment_sum(gates.ravel(), experts.ravel(), x.shape[1])


def embedding(draw: Draw, x: Tracer) -> Tracer:
    return x[_labels(draw, 12, len(x)).reshape(3, 4)].mean(1)


def nearest(draw: Draw, x: Tracer) -> Tracer:
    gaps = x[:, None, :3] - _weight(draw, x, draw.choice((5, 130)), x.shape[1])[:, :3]
    return draw.choice((jnp.min, jnp.max))(draw.choice((jnp.abs, jnp.square))(gaps).sum(2), 1)


def optimiser_step(draw: Draw, x: Tracer) -> Tracer:
    clipped = x / jnp.maximum(jnp.sqrt(jnp.sum(x * x)), 1)
    mean, square = 0.9 * _weight(draw, x, *x.shape) + 0.1 * clipped, 0.01 * clipped**2
    return mean / 0.19 / (jnp.sqrt(square / 0.02) + 1e-3)


FRAGMENTS: tuple[Callable[[Draw, Tracer], Tracer], ...] = (
    attention, norm, perceptron, cross_entropy, convolution_block, recurrence, quantised_layer,
    cache_update, rotary, routing, embedding, nearest, optimiser_step,
)  # fmt: skip


def model(draw: Draw, fragment: Callable[[Draw, Tracer], Tracer]) -> list[Tracer]:
    dtype = draw.choice(("float32", "float32", "float32", "bfloat16", "float16", "float64"))
    shape = draw.choice((2, 5, 16, 64, 67)), draw.choice((2, 4, 8, 33, 64, 128))
    x = draw.fresh(dtype, shape, known=0)
    if draw.chance(0.3):
        y, pull = jax.vjp(lambda y: fragment(draw, y), x)
        return [y, pull(draw.feed(draw.array(y.dtype.name, y.shape, "small")))[0]]
    return graphs.grown(draw, fragment(draw, x), draw.choice((0, 0, 1)))
