"""How far apart two recorded values are, by all their elements or else by their samples."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from safecast.record.format import GENERATOR, NUMBER, Value, dtype_of, stored_order
from safecast.record.reader import Recording

_SLAB = 2**18
_LAST_PLACES, _COARSEST = 1000, 0.1


class Distance(NamedTuple):
    error: float
    size: float
    """These two are sums of squares."""
    is_broken: bool = False
    """One has NaN or inf where the other has not."""
    is_sampled: bool = False

    @property
    def relative(self) -> float:
        """The norm of the difference over the larger norm, and 1 at most."""
        return 1.0 if self.is_broken else min(math.sqrt(self.error / (self.size or 1)), 1.0)


def joined(parts: Iterable[Distance]) -> Distance:
    errors, sizes, broken, sampled = zip(Distance(0, 0), *parts, strict=True)
    return Distance(sum(errors), sum(sizes), any(broken), any(sampled))


def between(recordings: tuple[Recording, Recording], a: Value, b: Value) -> Distance | None:
    """None if neither values nor samples tell."""
    if a.type != b.type or a.dtype == GENERATOR:
        return Distance(1, 1)
    if a.dtype == NUMBER:
        return of_arrays(*(np.array(_number(x.digest)) for x in (a, b)))
    if recordings[0].has(a) and recordings[1].has(b):
        return of_arrays(recordings[0].array(a), recordings[1].array(b))
    is_alike = _order(a) == _order(b) and len(a.samples) == len(b.samples)
    if not (a.samples and is_alike):
        return None
    with recordings[0].reading("a sample"), recordings[1].reading("a sample"):
        error, size, is_broken, _ = of_arrays(samples := a.sampled(), b.sampled())
    weight = a.size / samples.size
    return Distance(error * weight, size * weight, is_broken, samples.size < a.size)


@np.errstate(all="ignore")
def of_arrays(a: Any, b: Any) -> Distance:
    """Of whole numbers, it counts those that differ."""
    flats, parts = (a.reshape(-1), b.reshape(-1)), []
    for start in range(0, a.size, _SLAB):
        x, y = (flat[start : start + _SLAB] for flat in flats)
        if not is_inexact(x.dtype.name):
            parts.append(Distance(int(np.count_nonzero(x != y)), x.size))
            continue
        x, y = (
            each.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for each in (x, y)
        )
        is_broken = False
        if not (finite := np.isfinite(x) & np.isfinite(y)).all():
            is_broken = not np.array_equal(x[~finite], y[~finite], equal_nan=True)
            x, y = x[finite], y[finite]
        error, *sizes = (min(float(np.vdot(z, z).real), 1e300) for z in (x - y, x, y))
        parts.append(Distance(error, max(sizes), is_broken))
    return parts[0] if len(parts) == 1 else joined(parts)


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def rounding_level(dtypes: Iterable[str]) -> float:
    """A relative difference that a few ops in the coarsest of these types easily make."""
    places = (float(ml_dtypes.finfo(dtype_of(x)).eps) for x in set(dtypes) if is_inexact(x))
    return min(_LAST_PLACES * max(places, default=0), _COARSEST)


def _order(value: Value) -> list[int]:
    order = stored_order(value.strides) or range(len(value.shape))
    return [axis for axis in order if value.shape[axis] > 1]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float(hash(text))
