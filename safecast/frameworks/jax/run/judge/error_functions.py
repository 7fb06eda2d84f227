"""erf and its kin to float32's precision, by tables: SciPy is slow to import."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from safecast.frameworks.jax.run.literals import Array

_POINTS = 2**13


def _tabulated(function: Callable[[float], float], end: float) -> Callable[[Any], Any]:
    """For a smooth function of positive numbers."""

    @functools.cache
    def table() -> tuple[Array, Array]:
        places = np.linspace(1e-4, end, _POINTS)
        return places, np.array(list(map(function, places.tolist())))

    return lambda x: np.interp(x, *table())


def _inverse_over_depth(depth: float) -> float:
    """At the x for which 1 - x * x is exp(-depth * depth)."""
    tail = math.exp(-depth * depth) / (1 + math.sqrt(-math.expm1(-depth * depth)))
    return -statistics.NormalDist().inv_cdf(tail / 2) / math.sqrt(2) / depth


_ERF_OVER_X = _tabulated(lambda x: math.erf(x) / x, 4)
_SCALED_ERFC = _tabulated(
    lambda x: math.erfc(x) * math.exp(x * x) * (1 + 2 * x / math.sqrt(math.pi)), 11
)
_INVERSE_OVER_DEPTH = _tabulated(_inverse_over_depth, 4.5)


def erf(x: Array) -> Any:
    x = np.clip(x, -4, 4)
    return (x * _ERF_OVER_X(np.abs(x))).astype(np.float32)


def erfc(x: Array) -> Any:
    size = np.abs(x, dtype=np.float64)
    tail = _SCALED_ERFC(size) * np.exp(-size * size) / (1 + 2 * size / math.sqrt(math.pi))
    return np.where(x < 0, 2 - tail, tail).astype(np.float32)


def erf_inv(x: Array) -> Any:
    depth = np.sqrt(-np.log1p(-np.square(x, dtype=np.float64)))
    return np.copysign(depth * _INVERSE_OVER_DEPTH(depth), x).astype(np.float32)
