"""Operand values, wide: all of them where they total 16 bits or fewer, else edges and a sample.

The edges come first, so a program that has room for only a few values gets those.
"""

from __future__ import annotations

import functools

import numpy as np

from safecast.conformance.reference import elementwise
from safecast.conformance.reference.formats import FLOAT64, Array, Format

EXHAUSTIVE_BITS = 16
_SAMPLE = 6000


@functools.lru_cache(maxsize=64)
def operands(format: Format, arity: int, seed: int) -> tuple[Array, ...]:
    rng = np.random.default_rng(seed)
    first = _shuffled(rng, *(grid.ravel() for grid in np.meshgrid(*[edges(format)] * arity)))
    if format.bits * arity <= EXHAUSTIVE_BITS:
        every = format.from_bits(np.arange(2**format.bits, dtype=np.uint64))
        rest = _shuffled(rng, *(grid.ravel() for grid in np.meshgrid(*[every] * arity)))
    else:
        rest = tuple(sample(format, rng, _SAMPLE) for _ in range(arity))
    return tuple(np.concatenate(parts) for parts in zip(first, rest, strict=True))


def cast_operand(source: Format, target: Format, seed: int) -> Array:
    """Adds the values at which the target rounds the other way, or runs out."""
    rng = np.random.default_rng(seed)
    points = np.concatenate([edges(target), sample(target, rng, 120)]).astype(np.float64)
    points = points[np.isfinite(points)]
    with np.errstate(over="ignore"):
        ties = points + np.copysign(target.spacing(points) if target.is_float else 1, points) / 2
    centres = _held(source, np.concatenate([points, ties]))
    if source.is_float:
        centres = centres[np.isfinite(centres)]
        around = [_held(source, source.step(centres, up)) for up in (False, True)]
    else:
        around = [source.wrap(centres - 1), source.wrap(centres + 1)]
    (near,) = _shuffled(rng, np.concatenate([centres, *around]))
    return np.concatenate([edges(source), near, operands(source, 1, seed)[0]])


@functools.cache
def edges(format: Format) -> Array:
    if not format.is_float:
        low, high, bits = int(format.min), int(format.max), format.bits
        values = {0, 1, 2, 3, 7, -1, -2, -3, bits - 1, bits, bits + 1, 32, 64, 2 ** (bits // 2)}
        values |= {low, low + 1, high // 2, high // 2 + 1, high - 1, high}
        return np.array(sorted(v for v in values if low <= v <= high), format.wide)
    pivots = format.round(
        np.array([0, 2.0**format.min_exponent, 0.5, 1, 2.0**format.mantissa_bits])
    )
    neighbours = [format.step(pivots, up) for up in (False, True)]
    others = np.array([1.5, 2, 2.5, 3, format.max, np.inf])
    magnitudes = np.unique(np.abs(np.concatenate([pivots, *neighbours, others])))
    return _held(format, np.concatenate([magnitudes, -magnitudes, [np.nan]]))


def constants(format: Format) -> Array:
    """The values for which a simplifier has rules."""
    if format.is_float:
        return _held(format, np.array([0, -0.0, 1, -1, 2, 3, format.max, np.inf, np.nan]))
    values = {0, 1, -1, 3, 4, format.bits, int(format.min), int(format.max)}
    return np.array(sorted(v for v in values if format.min <= v <= format.max), format.wide)


def sample(format: Format, rng: np.random.Generator, count: int) -> Array:
    """Half random bits, and half everyday magnitudes, which random bits seldom give."""
    bits = rng.integers(0, 2**64, count, np.uint64)
    anything = format.from_bits(bits)
    if format.is_float:
        everyday = format.round(rng.normal(size=count) * 2.0 ** rng.integers(-4, 12, count))
        everyday = np.where(format.holds(everyday), everyday, anything)
    else:
        everyday = anything >> rng.integers(0, format.bits, count).astype(format.wide)
    return np.where(rng.random(count) < 0.5, anything, everyday)


def _held(format: Format, floats: Array) -> Array:
    """`floats` converted to `format`, without those that fall outside it."""
    if format.is_float:
        rounded = format.round(floats)
        held: Array = rounded[format.holds(rounded)]
        return held
    converted = elementwise.convert(FLOAT64, format, floats)
    return converted.want[~converted.open]


def _shuffled(rng: np.random.Generator, *columns: Array) -> tuple[Array, ...]:
    order = rng.permutation(len(columns[0]))
    return tuple(column[order] for column in columns)
