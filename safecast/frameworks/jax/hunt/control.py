"""Moves with a body of further moves: loops, branches, gradients and batching."""

from __future__ import annotations

import operator
from typing import Any

import jax
import numpy as np
from jax import lax

from safecast.frameworks.jax.hunt.draw import Draw
from safecast.frameworks.jax.hunt.tracing import Tracer
from safecast.frameworks.jax.ir.dtypes import is_complex, is_float

_MOST_TURNS = 20


def _counter(draw: Draw) -> tuple[Any, Any, Any, Any]:
    """Start, test, bound and stride of a loop that soon ends, perhaps after it has wrapped."""
    dtype = draw.choice(("int32", "int32", "int64", "int8", "uint8"))
    scale = draw.choice((1, 1, 50)) if "8" in dtype else 1
    stride = scale * draw.choice((1, 1, 2, 3, -1, -2))
    start = scale * draw.randint(-1, 3)
    bound = start + scale * draw.randint(-1, 4) * (1 if stride > 0 else -1)
    test = getattr(operator, draw.choice(("lt", "lt", "le", "ne") if stride > 0 else ("gt", "ge")))
    first, last, step = np.array([[start], [bound], [stride]]).astype(dtype)
    at = first
    for _ in range(_MOST_TURNS):
        if not test(at, last):
            return first[0], test, last[0], step[0]
        at = at + step
    raise ValueError("endless")


def loop(draw: Draw, x: Tracer) -> Tracer:
    start, test, bound, stride = _counter(draw)
    bound = draw.given(np.array(bound), 0.8)

    def turn(state: tuple[Tracer, ...]) -> tuple[Tracer, ...]:
        at, y, before = state
        new = draw.steps(y, keep_type=True)
        if draw.chance(0.4):
            new = lax.add(new, lax.broadcast(at.astype(y.dtype), y.shape))
        elif y.ndim and draw.chance(0.4):
            row = lax.dynamic_index_in_dim(new, at - draw.randint(0, 1))
            new = lax.dynamic_update_index_in_dim(y, row, at, 0)
        return (at + stride, *((new, y) if draw.chance(0.8) else (before, new)))

    state = lax.while_loop(lambda s: test(s[0], bound), turn, (start, x, draw.operand(x)))
    return state[draw.choice((1, 1, 1, 2))]


def scan(draw: Draw, x: Tracer) -> Tracer:
    if len(x) > _MOST_TURNS:
        raise ValueError(x.shape)

    def turn(carry: Tracer, row: Tracer) -> tuple[Tracer, Tracer]:
        combine = draw.choice((lax.add, lax.add, lax.max, lax.sub))
        new = combine(carry, draw.steps(row, keep_type=True))
        return new, draw.choice((carry, new))

    reverse, unroll = draw.chance(0.3), draw.choice((1, 1, 1, 2))
    both = lax.scan(turn, draw.operand(x[0]), x, reverse=reverse, unroll=unroll)
    return both[draw.choice((0, 1, 1))]


def branch(draw: Draw, x: Tracer) -> Tracer:
    branches = [lambda y: draw.steps(y, keep_type=True), lambda y: y, lambda y: draw.operand(y)]
    count = draw.randint(2, 3)
    which = draw.indices(draw.randint(-1, count), "int32")
    return lax.switch(which, draw.sample(branches[:count], count), x)


def gradient(draw: Draw, x: Tracer) -> Tracer:
    if not (is_float(x.dtype.name) or is_complex(x.dtype.name)):
        raise TypeError(x.dtype)
    if draw.chance(0.2):
        return _inexact(jax.jvp(draw.steps, (x,), (draw.operand(x),))[1])
    y, pull = jax.vjp(lambda y: draw.steps(y), x)
    return pull(draw.fresh(_inexact(y).dtype.name, y.shape))[0]


def _inexact(y: Tracer) -> Tracer:
    if not (is_float(y.dtype.name) or is_complex(y.dtype.name)):
        raise TypeError(y.dtype)
    return y


def batch(draw: Draw, x: Tracer) -> Tracer:
    """Turns slices into gathers, updates into scatters, and gives products a batch."""
    axis = draw.axis(x)
    starts = draw.indices(draw.array("uint8", [x.shape[axis]], "small"), "int32")

    def one(row: Tracer, start: Tracer) -> Tracer:
        if row.ndim and draw.chance():
            piece = lax.dynamic_slice_in_dim(row, start, max(len(row) - 2, 1))
            is_update = draw.chance(0.4)
            row = lax.dynamic_update_slice_in_dim(row, piece, start - 1, 0) if is_update else piece
        return draw.steps(row)

    return jax.vmap(one, (axis, 0))(x, starts)
