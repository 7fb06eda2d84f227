"""The numbers in a program's inputs and constants."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from safecast.frameworks.jax.ir.dtypes import bits, integer_range, is_complex, is_integer
from safecast.frameworks.jax.run.literals import Array, numpy_dtype, repeated_to

STYLES = ("small", "small", "wide", "special", "special")
"""Small whole numbers keep floats exact, so that the judge's bounds are tight."""
# A prime, so that rows differ. An array that repeats makes a short reproducer.
_PERIOD = 251


def filled(dtype: str, shape: Sequence[int], style: str, seed: int) -> Array:
    with np.errstate(all="ignore"):
        numbers = _numbers(dtype, style, np.random.default_rng(seed))
        return repeated_to(numbers.astype(numpy_dtype(dtype)), shape)


def edges(dtype: str) -> list[float]:
    """The values at which arithmetic stops being that of the reals."""
    if dtype == "bool":
        return [False, True]
    if is_integer(dtype):
        least, most = integer_range(dtype)
        return [least, most, least + 1, most - 1, most // 2 + 1]
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    huge, tiny = float(limits.max), float(limits.tiny)
    return [np.nan, np.nan, np.inf, -np.inf, -0.0, huge, -huge, huge / 2, tiny]


def _numbers(dtype: str, style: str, chance: np.random.Generator) -> Array:
    if dtype == "bool":
        return chance.random(_PERIOD) < chance.choice([0.5, 0.5, 0.03, 0.97])
    if is_complex(dtype):
        parts = [_numbers(f"float{bits(dtype) // 2}", style, chance) for _ in range(2)]
        return np.stack(parts, -1).view(np.complex128)[:, 0]
    numbers: Array
    if is_integer(dtype):
        least, most = integer_range(dtype)
        if style != "wide":
            least, most = max(least, -4), min(most, 9)
        wide = np.uint64 if dtype.startswith("u") else np.int64
        numbers = chance.integers(least, most, _PERIOD, wide, endpoint=True)
    elif style == "wide":
        reach = min(np.log10(edges(dtype)[5]) - 1, 12) * chance.choice([0, 0.5, 1])
        numbers = chance.normal(size=_PERIOD) * 10**reach
    else:
        numbers = chance.integers(-4, 10, _PERIOD) / chance.choice([1, 1, 4])
    if style == "special":
        kinds = chance.choice(np.array(edges(dtype), numbers.dtype), chance.integers(1, 4))
        # One comes early, as a small array holds only the first few.
        places = [chance.integers(4), *chance.integers(_PERIOD, size=chance.choice([1, 8, 60]))]
        numbers[places] = np.resize(kinds, len(places))
    return numbers
