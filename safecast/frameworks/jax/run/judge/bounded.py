"""A tensor and how far from it a correct result may lie."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from safecast.frameworks.jax.ir.dtypes import bits, is_float, is_integer
from safecast.frameworks.jax.run.literals import Array, numpy_dtype
from safecast.table import TensorType


@dataclass(frozen=True)
class Precision:
    eps: float
    largest: float
    underflow: float
    """What a result near zero may lose. XLA flushes subnormals of float32's range and wider."""
    flushes: bool


@functools.cache
def precision_of(dtype: str) -> Precision:
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    flushes = float(info.tiny) < 1e-30
    least = info.tiny if flushes else info.smallest_subnormal
    return Precision(float(info.eps), float(info.max), float(least), flushes)


@functools.cache
def is_inexact(dtype: str) -> bool:
    return is_float(dtype) or dtype.startswith("complex")


@functools.cache
def is_narrow(dtype: str) -> bool:
    """A float of under 32 bits, whose last place is more than mere rounding to a user."""
    return is_float(dtype) and bits(dtype) < 32 and "e8m0" not in dtype


def _last_place(value: Array, dtype: str) -> Array:
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    return np.asarray(np.ldexp(1.0, np.maximum(np.frexp(value)[1] - 1, info.minexp) - info.nmant))


@functools.cache
def working_dtype(dtype: str) -> np.dtype[Any]:
    if is_inexact(dtype):
        return np.dtype(np.float64 if is_float(dtype) else np.complex128)
    if is_integer(dtype) and bits(dtype) < 8:
        return np.dtype(np.uint8 if dtype.startswith("u") else np.int8)
    return np.dtype(dtype)


def wrapped(numbers: Any, dtype: str) -> Array:
    """Integers or booleans modulo the range of `dtype`."""
    result = np.asarray(numbers).astype(working_dtype(dtype), copy=False)
    spare = result.dtype.type(8 - bits(dtype)) if is_integer(dtype) and bits(dtype) < 8 else 0
    return np.asarray((result << spare) >> spare) if spare else result


@dataclass(frozen=True, eq=False)
class Bounded:
    value: Array
    """Floats are float64 and not rounded to their dtype, since XLA may keep excess precision."""
    radius: Array | None = None
    """None if all is exact. Infinite where anything goes; for integers it is that or zero."""
    shift: float = 0.0
    """The size of the constant last added, which XLA may fold into the next one."""

    @classmethod
    def exactly(cls, array: Array) -> Bounded:
        if array.size > 1 and not any(array.strides):
            one = cls.exactly(np.asarray(array.flat[0]))
            return one.moved(lambda part: np.broadcast_to(part, array.shape))
        dtype = array.dtype.name
        value = array.astype(working_dtype(dtype), copy=False)
        if is_inexact(dtype) and precision_of(dtype).flushes:
            size = np.abs(value)
            if (subnormal := (size < precision_of(dtype).underflow) & (size > 0)).any():
                return cls(value, np.where(subnormal, size, 0))
        return cls(value)

    @classmethod
    def unknown(cls, tensor: TensorType, guess: Array | None = None) -> Bounded:
        value = (
            np.ones((), working_dtype(tensor.dtype)) if guess is None else cls.exactly(guess).value
        )
        return cls(np.broadcast_to(value, tensor.shape), np.broadcast_to(np.inf, tensor.shape))

    @property
    def slack(self) -> Array:
        return np.broadcast_to(0.0, self.value.shape) if self.radius is None else self.radius

    def widened(self) -> Bounded:
        """With the value in its working dtype, which that of a large input is not at first."""
        dtype = self.value.dtype
        if dtype.kind in "biuc" or dtype == np.float64:
            return self
        return Bounded(self.value.astype(np.float64), self.radius)

    def moved(self, move: Callable[[Array], Any]) -> Bounded:
        radius = None if self.radius is None else np.asarray(move(self.radius))
        return Bounded(np.asarray(move(self.value)), radius, self.shift)

    def unknown_where(self, doubt: Any) -> Bounded:
        if not np.any(doubt):
            return self
        return Bounded(self.value, np.where(doubt, np.inf, self.slack))

    def stored(self, dtype: str) -> Array:
        with np.errstate(all="ignore"):
            value = self.value
            if value.dtype == np.float64 and is_narrow(dtype):  # ml_dtypes would round twice
                place = _last_place(value, dtype)
                value = np.asarray(np.rint(value / place) * place)
            return value.astype(numpy_dtype(dtype))

    def rejects(self, got: Array) -> Array:
        """Where `got` cannot be right."""
        with np.errstate(all="ignore"):
            got = got.astype(self.value.dtype)
            fits = (got == self.value) | ((got != got) & (self.value != self.value))
            if self.radius is not None:
                fits |= self.radius == np.inf
                if self.value.dtype.kind in "fc":
                    fits |= np.abs(got - self.value) <= self.radius
        return np.asarray(~fits)


def moved_together(move: Callable[..., Any], parts: Sequence[Bounded]) -> Bounded:
    is_exact = all(part.radius is None for part in parts)
    radius = None if is_exact else np.asarray(move(*(part.slack for part in parts)))
    return Bounded(np.asarray(move(*(part.value for part in parts))), radius)


def doubtful(*parts: Bounded) -> Any:
    """Where any of the parts is not exact."""
    masks: Any = (part.radius > 0 for part in parts if part.radius is not None)
    return functools.reduce(np.logical_or, masks, np.False_)


def either(first: Bounded, second: Bounded) -> Bounded:
    """Covers two results that are both legal."""
    differs = Bounded(first.value).rejects(second.value)
    gap = np.abs(first.value - second.value) if first.value.dtype.kind in "fc" else np.inf
    radius = np.maximum(first.slack, np.where(differs, gap, 0) + second.slack)
    return settled(first.value, radius)


def settled(value: Any, radius: Any) -> Bounded:
    """Takes a radius that is NaN for infinite, and one that is all zero for None."""
    value = np.asarray(value)
    if radius is None or not np.any(radius):
        return Bounded(value)
    return Bounded(value, np.broadcast_to(np.fmin(radius, np.inf), value.shape))


def rounded(value: Any, carried: Any, dtype: str, ulps: Any = 1.0) -> Bounded:
    """Adds an op's own rounding to the error `carried` over from its operands."""
    form, value = precision_of(dtype), np.asarray(value)
    size = np.abs(value)
    reach = size if carried is None else size + carried
    radius = reach * (form.eps * ulps)
    radius += form.underflow * (2 if dtype.startswith("complex") else 1)  # in each part
    if carried is not None:
        radius += carried
    limit = min(form.largest * (1 + form.eps / 4), np.finfo(np.float64).max)
    if reach.size and not reach.max() <= limit:
        # Overflow depends on excess precision. Infinities and NaNs that came in stay certain.
        stays = ~np.isfinite(value) & (carried is None or np.isfinite(carried))
        stays &= is_representable(value, dtype) & (not dtype.startswith("complex"))
        radius = np.where(stays, 0, np.where(reach <= limit, radius, np.inf))
    if "e8m0" in dtype:  # it has no zero and no sign, and its least number is flushed in float32
        radius = np.where(value < 2 * form.underflow, np.inf, radius)
    return Bounded(value, np.asarray(radius))


def rounded_unless_exact(value: Any, dtype: str) -> Bounded:
    """For a correctly rounded op on exact operands."""
    value = np.asarray(value)
    if dtype in ("float64", "complex128"):
        exact = (value == np.round(value)) & (np.abs(value) < 2**53)
    else:
        exact = is_representable(value, dtype)
        if (form := precision_of(dtype)).flushes:
            exact &= ~(np.abs(value) < form.underflow) | (value == 0)
    if exact.all():
        return Bounded(value)
    bounded = rounded(value, None, dtype)
    if "e8m0" in dtype:
        return bounded
    return Bounded(value, np.where(exact, 0, bounded.slack))


def rounded_once(result: Bounded, dtype: str, error: float = 0) -> Bounded:
    """For an op on exact operands that must give the nearest number of a narrow dtype, of a value
    with at most that relative error."""
    if result.radius is None or not is_narrow(dtype):
        return result
    size = np.abs(result.value)
    half = _last_place(result.value, dtype) / 2 + error * size
    is_normal = (size >= precision_of(dtype).underflow) & (result.radius < np.inf)
    return Bounded(
        result.value, np.where(is_normal, np.minimum(result.radius, half), result.radius)
    )


def is_representable(value: Array, dtype: str) -> Array:
    back = value.astype(numpy_dtype(dtype)).astype(value.dtype)
    return np.asarray((back == value) | ((back != back) & (value != value)))
