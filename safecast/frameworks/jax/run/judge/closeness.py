"""How near a compiler's result is to the judge's, where the worst-case bound may say little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from safecast.frameworks.jax.run.judge.bounded import Bounded, is_inexact, precision_of
from safecast.frameworks.jax.run.judge.slabs import part, windows
from safecast.frameworks.jax.run.literals import Array
from safecast.judge.tolerance import TOLERANCES

TOLERANCE = TOLERANCES["cpu"]["interpreted roundings"]
_AGREEING_DIGITS = 0.7


def scale_of(bound: Bounded) -> Callable[[Array], Any]:
    """For some of its values, what their errors are measured against."""
    sample = np.abs(bound.value.flat[:: bound.value.size // 10_007 + 1])
    sizes = sample[np.isfinite(sample) & (sample > 0)]
    typical = float(np.median(sizes)) if sizes.size else 0.0
    return lambda values: np.fmax(np.where(np.isinf(values), 0, np.abs(values)), typical)


def unconfirmed_count(bound: Bounded, got: Array, or_bounded: bool = False) -> int:
    """How many elements of `got` lack most of the judge's digits; of integers, any.

    With `or_bounded`, those are left out whose bound would have shown a plainly wrong value.
    """
    if bound.radius is None:
        return 0
    is_float = is_inexact(got.dtype.name)
    scale = scale_of(bound) if is_float else np.zeros_like
    tolerance = precision_of(got.dtype.name).eps ** _AGREEING_DIGITS if is_float else 0
    count = 0
    with np.errstate(all="ignore"):
        for window in windows(got.shape):
            slab = part(bound, window)
            size = scale(slab.value)
            differs = Bounded(slab.value, np.asarray(tolerance * size)).rejects(got[window])
            if or_bounded:
                differs = differs & (slab.slack > np.maximum(TOLERANCE.blurred * size, 1e-30))
            count += int(np.count_nonzero(differs))
    return count


def rejected(bound: Bounded, got: Array) -> Array:
    """The flat positions at which `got` cannot be right."""
    mask = np.empty(got.shape, bool)
    for window in windows(got.shape):
        mask[window] = part(bound, window).rejects(np.asarray(got[window]))
    return np.flatnonzero(mask)
