"""Keeps the judge's temporaries small, by working on one slab of a large tensor at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from safecast.frameworks.jax.ir.dtypes import is_float
from safecast.frameworks.jax.run.judge.bounded import Bounded, precision_of
from safecast.frameworks.jax.run.literals import Array

SLAB = 2**16
"""In elements. A dozen arrays of this size stay in the processor's cache."""

Window = tuple[slice, ...]


def windows(shape: Sequence[int], size: int = SLAB) -> Iterator[Window]:
    """Between them they cover a tensor of this shape."""
    if math.prod(shape) <= size:
        yield ()
        return
    step = max(size // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        for rest in windows(shape[1:], size):
            yield (slice(start, start + step), *rest)


def part(x: Bounded, window: Window) -> Bounded:
    """Widened. A scalar stands for itself everywhere."""
    return (x.moved(lambda a: a[window]) if x.value.ndim else x).widened()


def assembled(
    shape: Sequence[int], places: Iterator[Window], compute: Callable[[Window], Bounded]
) -> Bounded:
    value = radius = None
    shift = 0.0
    for window in places:
        slab = compute(window)
        value = np.empty(shape, slab.value.dtype) if value is None else value
        value[window], shift = slab.value, max(shift, slab.shift)
        if slab.radius is not None:
            radius = np.zeros(shape) if radius is None else radius
            radius[window] = slab.radius
    assert value is not None
    return Bounded(value, radius, shift)


def as_given(array: Array) -> Bounded:
    """Large weights stay in their own dtype, to be widened slab by slab when they are used."""
    if array.size > SLAB and is_float(array.dtype.name) and any(array.strides):
        least = precision_of(array.dtype.name).underflow
        sizes = (np.abs(array[window].astype(np.float64)) for window in windows(array.shape))
        if not any(((size < least) & (size > 0)).any() for size in sizes):
            return Bounded(array)
    return Bounded.exactly(array)
