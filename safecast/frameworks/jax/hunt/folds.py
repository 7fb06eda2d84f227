"""Moves that combine many elements: reductions, windows, products and sorts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safecast.frameworks.jax.hunt.draw import Draw
from safecast.frameworks.jax.hunt.tracing import Tracer
from safecast.frameworks.jax.ir.dtypes import bits, integer_range, is_float, is_integer
from safecast.frameworks.jax.run.literals import Array, numpy_dtype

Combine = Callable[[Tracer, Tracer], Tracer]
_MOST_PRODUCTS = 2**22


def _monoid(draw: Draw, x: Tracer) -> tuple[Array, Combine]:
    """With its true identity and in any order, or XLA could give what it likes."""
    dtype = x.dtype.name
    options: list[tuple[float, Combine]] = [] if dtype == "bool" else [(0, lax.add)] * 4
    if is_float(dtype) and np.isinf(np.array(np.inf).astype(x.dtype)):
        options += [(-np.inf, lax.max), (-np.inf, lax.max), (np.inf, lax.min)]
    elif is_integer(dtype):
        least, most = integer_range(dtype)
        by_hand: tuple[Combine, ...] = (
            lambda a, b: lax.select(a > b, a, b),
            lambda a, b: lax.cond(a > b, lambda: a, lambda: b),
            lambda a, b: lax.switch(np.int32(2) * (a > b), [lambda: b, lambda: b, lambda: a]),
            lambda a, b: lax.while_loop(lambda c: c < b, lambda c: b, a),
        )
        options += [(least, lax.max), (least, lax.max), (most, lax.min), (1, lax.mul)]
        options += [(0, lax.bitwise_xor), (least, draw.choice(by_hand))]
    elif dtype == "bool":
        options += [(0, lax.bitwise_or), (1, lax.bitwise_and), (0, lax.bitwise_xor)]
    start, combine = draw.choice(options)
    return np.array(start, x.dtype), combine


def reduce(draw: Draw, x: Tracer) -> Tracer:
    axes = draw.axes(x)
    if draw.chance(0.12):
        return draw.choice((lax.argmax, lax.argmin))(x, axes[0], np.int32)
    folded = lax.reduce(x, *_monoid(draw, x), axes)
    if draw.chance(0.2):  # as in a softmax or a norm
        spread = lax.broadcast_in_dim(folded, x.shape, [n for n in range(x.ndim) if n not in axes])
        return draw.choice((lax.sub, lax.sub, lax.div, lax.eq))(x, spread)
    return folded


def running(draw: Draw, x: Tracer) -> Tracer:
    if x.shape[axis := draw.axis(x)] > 300:  # the judge takes the square of that
        raise ValueError(axis)
    return draw.choice((lax.cumsum, lax.cumsum, lax.cummax))(x, axis, draw.chance(0.3))


def _geometry(draw: Draw, rank: int) -> tuple[Any, ...]:
    ends = [(0, 0), (0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (-1, 1), (0, -1)]
    return (
        tuple(draw.choice((1, 1, 2, 2, 3) if rank < 5 else (1, 1, 1, 2)) for _ in range(rank)),
        draw.seldom(rank, 1, 2, 2, 3),
        tuple(draw.choices(ends, k=rank)) if draw.chance(0.7) else ((0, 0),) * rank,
        draw.seldom(rank, 1, 1, 2),
        draw.seldom(rank, 1, 1, 2),
    )


def window(draw: Draw, x: Tracer) -> Tracer:
    sizes, strides, *rest = _geometry(draw, x.ndim)
    if draw.chance(0.3):  # windows that tile the array
        strides, rest[0] = sizes, ((0, 0),) * x.ndim
    return lax.reduce_window(x, *_monoid(draw, x), sizes, strides, *rest)


def unpool(draw: Draw, x: Tracer) -> Tracer:
    """The gradient of a max-pool."""
    sizes, strides, *_ = _geometry(draw, x.ndim)
    padding, start = draw.choice(("SAME", "VALID")), np.array(-np.inf, x.dtype)
    y, pull = jax.vjp(lambda x: lax.reduce_window(x, start, lax.max, sizes, strides, padding), x)
    return pull(draw.operand(y))[0]


def _accumulator(draw: Draw, x: Tracer) -> Any:
    dtype = x.dtype.name
    if bits(dtype) >= 32 or dtype == "bool" or draw.chance():
        return None
    return numpy_dtype("float32" if is_float(dtype) else "int32")


def convolve(draw: Draw, x: Tracer) -> Tracer:
    x = x if x.ndim > 2 and draw.chance() else x[None]
    if not 3 <= x.ndim <= 5:
        raise ValueError(x.shape)
    sizes, *geometry = _geometry(draw, x.ndim - 2)
    spatial = "DHW"[-len(sizes) :]
    layout = draw.choice((f"N{spatial}C", f"N{spatial}C", f"NC{spatial}"))
    features = x.shape[layout.index("C")]
    groups = draw.choice((1, 1, 1, 2, features))
    kernel_shape = (*sizes, features // groups, groups * draw.choice((1, 1, 3, 8)))
    if x.size * np.prod(kernel_shape) > _MOST_PRODUCTS * features or groups > 16:
        raise ValueError(kernel_shape)
    return lax.conv_general_dilated(
        x,
        draw.fresh(x.dtype.name, kernel_shape),
        *geometry,
        (layout, f"{spatial}IO", layout),
        groups,
        precision="highest",
        preferred_element_type=_accumulator(draw, x),
    )


def dot(draw: Draw, x: Tracer) -> Tracer:
    order = draw.sample(range(x.ndim), x.ndim) if draw.chance() else [*range(x.ndim)][::-1]
    count = draw.choice((1, 1, 1, 1, 2, 0))
    summed, batch = order[:count], sorted(order[count:][: draw.choice((0, 0, 1, x.ndim))])
    if draw.chance(0.2):
        other, theirs = draw.operand(x), (summed, batch)
    else:
        free = draw.choice(([], [1], [2], [3], [8], [67], [x.shape[order[0]]]))
        lengths = [*(x.shape[n] for n in (*batch, *summed)), *free]
        places = [*range(len(lengths))]
        places = places if draw.chance() else draw.sample(places, len(places))
        other = draw.fresh(x.dtype.name, [n for _, n in sorted(zip(places, lengths, strict=True))])
        theirs = places[len(batch) :][: len(summed)], places[: len(batch)]
    shared = np.prod([x.shape[n] for n in (*summed, *batch)])
    if x.size * other.size > _MOST_PRODUCTS * shared:
        raise ValueError(other.shape)
    sides = draw.sample([(x, summed, batch), (other, *theirs)], 2)
    operands, *numbers = zip(*sides, strict=True)
    return lax.dot_general(
        *operands, tuple(numbers), precision="highest", preferred_element_type=_accumulator(draw, x)
    )


def sort(draw: Draw, x: Tracer) -> Tracer:
    axis = draw.axis(x)
    if x.size > 10_000:
        raise ValueError(x.shape)
    ways = (
        lambda: lax.sort(x, axis),
        lambda: lax.sort((x, lax.broadcasted_iota(np.int32, x.shape, axis)), axis)[1],
        lambda: lax.top_k(x, draw.randint(1, min(x.shape[-1], 4)))[draw.randint(0, 1)],
    )
    return draw.choice(ways)()


def fourier(draw: Draw, x: Tracer) -> Tracer:
    if x.dtype.name not in ("float32", "float64", "complex64", "complex128"):
        raise TypeError(x.dtype)
    return draw.choice((jnp.fft.fft, jnp.fft.ifft, jnp.fft.rfft))(x, axis=draw.axis(x))
