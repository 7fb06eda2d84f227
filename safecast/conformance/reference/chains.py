"""Chains of slices, updates, pads, windows and loops, interpreted with NumPy.

Each function follows the StableHLO op of its name. Integers wrap, and floats are exact as long as
the chain keeps them to small whole numbers.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safecast.conformance.reference.formats import Array

Ints = Sequence[int]
Pairs = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Step:
    """A function of the running array. An argument that is a `Chain` is a nested program."""

    name: str
    arguments: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.arguments))})"


Chain = tuple[Step, ...]


def run(steps: Chain, x: Array) -> Array:
    for step in steps:
        x = np.asarray(_STEPS[step.name](x, *step.arguments))
    return x


def weights(shape: Ints, dtype: np.dtype[Any]) -> Array:
    """The constant that dots, convolutions and elementwise steps use."""
    return ((np.arange(int(np.prod(shape))) + 1) % 3).reshape(shape).astype(dtype)


def _clamped(x: Array, starts: Ints, sizes: Ints) -> tuple[slice, ...]:
    firsts = (min(start, n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update(x: Array, source: Chain, starts: Ints, _known: bool) -> Array:
    patch, updated = run(source, x), x.copy()
    updated[_clamped(x, starts, patch.shape)] = patch
    return updated


def _assign(x: Array, source: Chain, starts: Ints, accumulate: bool) -> Array:
    patch, updated = run(source, x), x.copy()
    place = _clamped(x, starts, patch.shape)
    updated[place] = updated[place] + patch if accumulate else patch
    return updated


def _pad(x: Array, value: float, config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (low, high, interior) in enumerate(config):
        spread = (x.shape[axis] - 1) * (interior + 1) + 1
        source, gap = np.divmod(np.arange(-low, spread + high), interior + 1)
        inside = (gap == 0) & (source >= 0) & (source < x.shape[axis])
        inside = inside.reshape([-1 if d == axis else 1 for d in range(x.ndim)])
        x = np.where(inside, np.take(x, source, axis, mode="clip"), np.array(value, x.dtype))
    return x


def _taps(
    x: Array, fill: float, sizes: Ints, strides: Ints, padding: Pairs, spread: Ints, dilation: Ints
) -> list[Array]:
    """For each position within the window, its element of every window."""
    x = _pad(x, fill, [(*edges, n - 1) for edges, n in zip(padding, spread, strict=True)])
    along_axes = []
    for length, size, stride, gap in zip(x.shape, sizes, strides, dilation, strict=True):
        starts = max(0, length - (size - 1) * gap)
        along_axes.append([slice(k * gap, k * gap + starts, stride) for k in range(size)])
    return [x[index] for index in itertools.product(*along_axes)]


def lowest(dtype: np.dtype[Any]) -> float:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def _window(x: Array, how: str, *window: Any) -> Array:
    return _fold(np.stack(_taps(x, 0 if how == "sum" else lowest(x.dtype), *window)), how, 0)


def _convolve(x: Array, features: int, sizes: Ints, *window: Any) -> Array:
    """The last axis holds the features, and the others are spatial."""
    strides, padding, spread, dilation = window
    taps = _taps(x, 0, (*sizes, 1), (*strides, 1), (*padding, (0, 0)), (*spread, 1), (*dilation, 1))
    kernels = weights((len(taps), x.shape[-1], features), x.dtype)
    return _fold(
        np.stack([tap @ kernel for tap, kernel in zip(taps, kernels, strict=True)]), "sum", 0
    )


def _fold(x: Array, how: str, axis: int) -> Array:
    folded: Array = x.sum(axis, dtype=x.dtype) if how == "sum" else getattr(x, how)(axis)
    return folded


def _scatter_add(x: Array, axis: int, indices: Ints, _known: bool) -> Array:
    updated = x.copy()
    np.add.at(np.moveaxis(updated, axis, 0), list(indices), np.moveaxis(x, axis, 0)[: len(indices)])
    return updated


def _loop(
    x: Array, start: int, test: str, bound: int, stride: int, counted: bool, body: Chain
) -> Array:
    while getattr(operator, test)(start, bound):
        x = run(body, x) + np.array(start * counted).astype(x.dtype)
        start += stride
    return x


def _scan(x: Array, reverse: bool, body: Chain) -> Array:
    """Each row of the result is the carry from before that row was added."""
    carry, rows = np.zeros_like(x[0]), np.empty_like(x)
    for i in range(len(x))[:: -1 if reverse else 1]:
        rows[i], carry = carry, np.add(carry, run(body, x[i]))
    return rows


def _iota(x: Array, axis: int) -> Array:
    return np.asarray(np.indices(x.shape)[axis]).astype(x.dtype)


_STEPS: dict[str, Callable[..., Any]] = {
    "slice": lambda x, *bounds: x[tuple(map(slice, *bounds))],
    "dynamic_slice": lambda x, starts, sizes, _known: x[_clamped(x, starts, sizes)],
    "update": _update,
    "assign": _assign,
    "pad": _pad,
    "window": _window,
    "convolve": _convolve,
    "reverse": np.flip,
    "transpose": np.transpose,
    "reshape": np.reshape,
    "broadcast": lambda x, axis, n: np.expand_dims(x, axis).repeat(n, axis),
    "concatenate": lambda x, axis, *parts: np.concatenate([run(p, x) for p in parts], axis),
    "take": lambda x, axis, indices, _known: np.take(x, indices, axis, mode="clip"),
    "scatter_add": _scatter_add,
    "reduce": _fold,
    "cumsum": lambda x, axis: np.cumsum(x, axis, dtype=x.dtype),
    "sort": np.sort,
    "dot": lambda x, n: x @ weights((x.shape[-1], n), x.dtype),
    "convert": lambda x, dtype: x.astype(dtype),
    "combine": lambda x, name, other: getattr(np, name)(x, run(other, x)),
    "where": lambda x, test, left, other: np.where(
        getattr(operator, test)(run(left, x), x), x, run(other, x)
    ),
    "full": np.full_like,
    "weights": lambda x: weights(x.shape, x.dtype),
    "iota": _iota,
    "loop": _loop,
    "scan": _scan,
    "cond": lambda x, limit, above, below: run(above if x.flat[0] > limit else below, x),
}
