"""Moves that cut, join, rearrange and update."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from safecast.frameworks.jax.hunt.draw import Draw
from safecast.frameworks.jax.hunt.tracing import Tracer


def _sizes(draw: Draw, x: Tracer) -> list[int]:
    return [max(1, n - draw.choice((0, 0, 1, 1, 2, n // 2, n - 1))) for n in x.shape]


def _inside(draw: Draw, x: Tracer, sizes: Sequence[int]) -> list[int]:
    return [draw.randint(0, n - size) for n, size in zip(x.shape, sizes, strict=True)]


def _starts(draw: Draw, x: Tracer, sizes: Sequence[int]) -> list[Tracer]:
    """Some are out of range, and must be clamped."""
    dtype, beyond = draw.index_dtype(), draw.seldom(x.ndim, 0, 1, 2, 200, -1)
    starts = zip(_inside(draw, x, sizes), beyond, strict=True)
    return [draw.indices(start + more, dtype) for start, more in starts]


def part(draw: Draw, x: Tracer) -> Tracer:
    sizes = _sizes(draw, x)
    if draw.chance(0.6):
        return lax.dynamic_slice(x, _starts(draw, x, sizes), sizes)
    starts = _inside(draw, x, sizes)
    return lax.slice(x, starts, np.add(starts, sizes), draw.seldom(x.ndim, 1, 1, 2, 3))


def update(draw: Draw, x: Tracer) -> Tracer:
    """Often from the array itself, and at times to the place that it was read from."""
    sizes = _sizes(draw, x)
    starts = _starts(draw, x, sizes)
    if draw.chance(0.3):
        patch = draw.step(lax.dynamic_slice(x, starts, sizes), [update], keep_type=True)
        return lax.dynamic_update_slice(x, patch, starts)
    patch = draw.choice((part(draw, x), part(draw, draw.operand(x))))
    if draw.chance(0.4):
        patch = draw.steps(patch, keep_type=True)
    if draw.chance():
        return lax.dynamic_update_slice(x, patch, _starts(draw, x, patch.shape))
    starts = _inside(draw, x, patch.shape)
    place = x.at[tuple(slice(s, s + n) for s, n in zip(starts, patch.shape, strict=True))]
    return draw.choice((place.set, place.set, place.add, place.max))(patch)


def pad(draw: Draw, x: Tracer) -> Tracer:
    ends = ((0, 0), (0, 0), (1, 0), (0, 2), (1, 1), (-1, 0), (0, -1), (-1, 2), (1, -1), (-2, 3))
    config = [(*draw.choice(ends), gap) for gap in draw.seldom(x.ndim, 0, 0, 1, 2)]
    fill = np.zeros((), x.dtype) if draw.chance(0.6) else draw.fresh(x.dtype.name, (), 0.7)
    return lax.pad(x, fill, config)


def reshape(draw: Draw, x: Tracer) -> Tracer:
    cut = draw.randint(0, x.ndim)
    before, after = x.shape[:cut], x.shape[cut:]
    factor = draw.choice((2, 3, 4))
    shapes = (
        (*before, 1, *after),
        (*before, 1, *after),
        (math.prod(after), math.prod(before)),
        (math.prod(before), *after),
        (*before, factor, -1),
        (-1, factor),
        (x.size,),
        [n for n in x.shape if n != 1],
    )
    if tuple(shape := draw.choice(shapes)) == x.shape:
        raise ValueError(shape)
    return x.reshape(shape)


def rearrange(draw: Draw, x: Tracer) -> Tracer:
    axis = draw.axis(x)
    ways = (
        lambda: lax.transpose(x, draw.sample(range(x.ndim), x.ndim)),
        lambda: jnp.swapaxes(x, -1, -2),
        lambda: lax.rev(x, draw.axes(x)),
        lambda: jnp.roll(x, draw.indices(draw.randint(-2, 3), "int32"), axis),
        lambda: jnp.roll(x, draw.randint(-2, 3), axis),
    )
    return draw.choice(ways)()


def broadcast(draw: Draw, x: Tracer) -> Tracer:
    cut, length = draw.randint(0, x.ndim), draw.choice((2, 3, 4, 67, 2**16 // x.size + 1))
    kept = [n + (n >= cut) for n in range(x.ndim)]
    return lax.broadcast_in_dim(x, (*x.shape[:cut], length, *x.shape[cut:]), kept)


def join(draw: Draw, x: Tracer) -> Tracer:
    axis, parts = draw.axis(x), [x]
    for _ in range(draw.randint(1, 2)):
        start = draw.choice((0, draw.randrange(x.shape[axis])))
        parts.append(lax.slice_in_dim(draw.operand(x), start, None, axis=axis))
    return lax.concatenate(draw.sample(parts, len(parts)), axis)


def _places(draw: Draw, x: Tracer) -> tuple[tuple[object, ...], str]:
    """An index of distinct places, along one axis or two, and what is done out of range."""
    axis, dtype = draw.axis(x), draw.index_dtype()
    count = draw.randint(1, min(x.shape[axis], 5))
    picks = [draw.sample(range(x.shape[axis] + draw.choice((0, 0, 2))), count)]
    if axis + 1 < x.ndim and draw.chance(0.3):
        picks.append(draw.choices(range(x.shape[axis + 1]), k=count))
    indices = (draw.indices(own if draw.chance(0.85) else own[0], dtype) for own in picks)
    return (*[slice(None)] * axis, *indices), draw.choice(("clip", "fill"))


def gather(draw: Draw, x: Tracer) -> Tracer:
    if draw.chance(0.25):
        axis = draw.axis(x)
        picks = draw.array("uint8", x.shape, "small") % min(x.shape[axis], 255)
        return jnp.take_along_axis(x, draw.indices(picks, "int32"), axis, mode="clip")
    places, mode = _places(draw, x)
    return x.at[places].get(mode=mode, **({"fill_value": 0} if mode == "fill" else {}))


def scatter(draw: Draw, x: Tracer) -> Tracer:
    if draw.chance(0.2):  # without JAX's own widening and wrapping of the indices
        rows = np.array(draw.sample(range(len(x) + 1), min(len(x), 3)))
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
        combine = draw.choice((lax.scatter, lax.scatter_add, lax.scatter_max))
        where = draw.indices(rows[:, None], draw.index_dtype())
        return combine(x, where, draw.operand(x[: len(rows)]), numbers, mode="drop")
    places, mode = _places(draw, x) if draw.chance(0.85) else ((slice(None),), "fill")
    place = draw.choice((x, x, lax.full_like(x, 0))).at[places]
    if draw.chance(0.15):
        function = draw.choice((lax.neg, lambda v: lax.add(v, v), lambda v: lax.mul(v, v)))
        result = place.apply(function, mode="drop")
    else:
        how = draw.choice((place.set, place.set, place.add, place.add, place.multiply, place.min))
        patch = draw.operand(x.at[places].get(mode="clip"))
        result = how(draw.choice((patch, patch, draw.number(x.dtype.name))), mode=mode)
    return lax.add(result, x) if draw.chance(0.3) else result
