"""Elementwise ops that compare, choose or change the type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from safecast.frameworks.jax.ir.dtypes import bits
from safecast.frameworks.jax.run.judge.bounded import (
    Bounded,
    doubtful,
    either,
    is_inexact,
    moved_together,
    rounded,
    rounded_once,
    rounded_unless_exact,
    settled,
    wrapped,
)
from safecast.frameworks.jax.run.literals import Array, numpy_dtype
from safecast.frameworks.jax.run.program import Op

Function = Callable[..., Any]

_COMPARISONS: Mapping[str, Function] = {
    name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")
}


def _compare(op: Op, a: Bounded, b: Bounded) -> Bounded:
    x, y, doubt = a.value, b.value, doubtful(a, b)
    if x.dtype.kind in "fc" and np.any(doubt):
        slack = a.slack + b.slack
        is_close = np.abs(x - y) <= slack if a is not b else False
        doubt = doubt & (is_close | (slack == np.inf))
    if op.word("compare_type") == "TOTALORDER":
        x, y = total_order(x), total_order(y)
    return Bounded(np.asarray(_COMPARISONS[op.word("comparison_direction")](x, y))).unknown_where(
        doubt
    )


def total_order(x: Array) -> Array:
    """Integers that order as IEEE 754's totalOrder does."""
    pattern = np.array(x, np.float64).view(np.int64)
    return np.where(pattern < 0, pattern ^ np.iinfo(np.int64).max, pattern)


def _select(op: Op, chooser: Bounded, a: Bounded, b: Bounded) -> Bounded:
    chosen = moved_together(lambda x, y: np.where(chooser.value, x, y), [a, b])
    if chooser.radius is None:
        return chosen
    other = moved_together(lambda x, y: np.where(chooser.value ^ doubtful(chooser), x, y), [a, b])
    return either(chosen, other)


def convert(x: Bounded, source: str, dtype: str) -> Bounded:
    if source == dtype:
        return x
    value = x.value if dtype.startswith("complex") else x.value.real
    if is_inexact(dtype):
        value = value.astype(
            np.complex128 if dtype.startswith("complex") else np.float64, copy=False
        )
        if dtype == "float64" and is_inexact(source):
            return Bounded(value, x.radius)
        if x.radius is None:
            return rounded_once(rounded_unless_exact(value, dtype), dtype)
        return rounded(value, x.radius, dtype)
    if not is_inexact(source):
        return Bounded(wrapped(value, dtype)).unknown_where(doubtful(x))
    if dtype == "bool":
        doubt = doubtful(x) & ~(np.abs(value) > x.slack)
        return Bounded(np.asarray(value != 0)).unknown_where(doubt | (x.value.imag != 0))
    limits = ml_dtypes.iinfo(numpy_dtype(dtype))
    low, high = np.trunc(value - x.slack), np.trunc(value + x.slack)
    is_sure = (low == high) & (low >= float(limits.min)) & (high < float(limits.max + 1))
    guess = np.clip(np.nan_to_num(value), float(limits.min), float(limits.max))
    return Bounded(wrapped(guess, dtype)).unknown_where(~is_sure)


def really_rounded(operands: list[Bounded], position: int, dtype: str) -> list[Bounded]:
    """For a difference of a value and its round trip through `dtype`, which is at `position`.
    The rounding is all that the program is after there, so excess precision is no excuse."""
    trip, source = operands[position], operands[1 - position]
    if trip.radius is None or source.radius is not None:
        return operands
    trip = Bounded.exactly(source.stored(dtype)).unknown_where(trip.radius == np.inf)
    return [source, trip] if position else [trip, source]


def _bitcast(op: Op, x: Bounded) -> Bounded:
    source, target = op.operands[0].type.dtype, op.results[0].type.dtype
    if bits(source) != bits(target) and min(bits(source), bits(target)) < 8:
        raise NotImplementedError
    doubt = np.broadcast_to(doubtful(x) | (x.value != x.value), x.value.shape)
    raw = np.ascontiguousarray(x.stored(source)[..., None]).view(numpy_dtype(target))
    if bits(source) > bits(target):
        return Bounded.exactly(raw).unknown_where(doubt[..., None])
    if bits(source) == bits(target):
        return Bounded.exactly(raw[..., 0]).unknown_where(doubt)
    raise NotImplementedError


def _reduce_precision(op: Op, x: Bounded) -> Bounded:
    (exponent,), (mantissa,) = op.integers("exponent_bits"), op.integers("mantissa_bits")
    size, top = np.abs(x.value) + x.slack, 2.0 ** min(2 ** (exponent - 1) - 1, 1023)
    result = settled(x.value, x.slack + size * 2.0**-mantissa + 2 / top)
    return result.unknown_where(~(size < top))


def _next_after(op: Op, x: Bounded, toward: Bounded) -> Bounded:
    dtype = op.results[0].type.dtype
    start, end = x.stored(dtype), toward.stored(dtype)
    if start.itemsize > 1:
        return Bounded.exactly(np.asarray(np.nextafter(start, end))).unknown_where(
            doubtful(x, toward)
        )
    every = np.arange(2 ** bits(dtype), dtype=np.uint8).view(start.dtype).astype(np.float64)
    drafts = np.unique(every[every == every])
    step = (toward.value > x.value).astype(int) - (toward.value < x.value)
    value = drafts[np.clip(np.searchsorted(drafts, x.value) + step, 0, len(drafts) - 1)]
    value = np.where(np.isnan(x.value) | np.isnan(toward.value), np.nan, value)
    return Bounded(value).unknown_where(doubtful(x, toward))


def _test(function: Function) -> Function:
    return lambda op, x: Bounded(np.asarray(function(x.value))).unknown_where(x.slack == np.inf)


RULES: Mapping[str, Callable[..., Bounded]] = {
    "bitcast_convert": _bitcast,
    "compare": _compare,
    "convert": lambda op, x: convert(x, op.operands[0].type.dtype, op.results[0].type.dtype),
    "is_finite": _test(np.isfinite),
    "is_inf": _test(np.isinf),
    "next_after": _next_after,
    "reduce_precision": _reduce_precision,
    "select": _select,
}
