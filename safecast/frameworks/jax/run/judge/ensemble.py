"""Narrows a useless bound by experiment: to what the program gives however its ops round.

The worst-case bound lets each use of a value round in its own way, so it cannot tell that
`y - max(y)` is never positive. Here each value is rounded once, as the program says, and in
further runs moved by several times its op's own error. If all runs agree, the program is well
conditioned, and a result far from them is wrong.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from safecast.frameworks.jax.run.judge.bounded import (
    Bounded,
    is_inexact,
    is_representable,
    precision_of,
    settled,
)
from safecast.frameworks.jax.run.judge.closeness import TOLERANCE, rejected, scale_of
from safecast.frameworks.jax.run.judge.evaluator import Rounding
from safecast.frameworks.jax.run.literals import Array, numpy_dtype
from safecast.frameworks.jax.run.program import Op
from safecast.frameworks.jax.vocabulary import ACCUMULATING

_GAIN = 8
_NEGLIGIBLE = 1e-30
"""A difference that underflow may make."""
# Seed and direction. Of two opposite runs, one moves toward any edge that a decision is near.
_RUNS = ((0, 0), (1, 1), (1, -1), (2, 1), (2, -1))


def _noise(labels: Array, random: np.random.Generator) -> Array:
    """Between -1 and 1, and the same wherever the labels are."""
    mixed = np.array(labels, np.float64).view(np.uint64)
    for offset, factor in random.integers(2**64, size=(2, 2), dtype=np.uint64):
        mixed += offset
        mixed ^= mixed >> np.uint64(32)
        mixed *= factor | np.uint64(1)
    return np.asarray(mixed.view(np.int64) / 2.0**63)


def _rounding(seed: int, direction: int) -> Rounding:
    numbers = itertools.count()

    def round_once(op: Op, result: Bounded, dtype: str) -> Bounded:
        number = next(numbers)
        if result.radius is None or not is_inexact(dtype):
            return result
        value, is_open = result.widened().value, result.radius == np.inf
        if direction:
            random = np.random.default_rng([seed, number])
            # Equal sums may have been added up in different orders. Other ties stay ties.
            is_sum = op.name in ACCUMULATING
            labels = np.arange(value.size).reshape(value.shape) if is_sum else value
            noise = _noise(labels.real, random)
            if value.dtype.kind == "c":
                noise = noise + 1j * _noise(labels if is_sum else labels.imag, random)
            # A sum's bound is far above its real error as it is.
            gain = direction * (1 if is_sum else _GAIN)
            value = value + gain * noise * np.where(is_open, 0, result.radius)
        stored = Bounded.exactly(np.asarray(value).astype(numpy_dtype(dtype)))
        return Bounded(stored.value, stored.radius, result.shift).unknown_where(is_open)

    return round_once


def _within(bound: Bounded, dtype: str, share: float, is_open: Array | bool) -> Bounded:
    radius = share * scale_of(bound)(bound.value)
    radius = np.where(radius > 0, radius, np.finfo(np.float64).max)  # of all zeros: any number
    radius = np.maximum(radius, max(_NEGLIGIBLE, TOLERANCE.margin * precision_of(dtype).underflow))
    return Bounded(bound.value, np.where(is_open, bound.slack, np.minimum(bound.slack, radius)))


def narrowed(
    expected: Sequence[Bounded],
    outputs: Sequence[Array],
    evaluate: Callable[[Rounding], list[Bounded]],
) -> list[Bounded]:
    """Narrows the bounds that then reject `outputs`. Evaluates only while there may be any."""
    shares = {
        position: TOLERANCE.share(precision_of(got.dtype.name).eps)
        for position, got in enumerate(outputs)
        if is_inexact(got.dtype.name) and expected[position].radius is not None
    }
    is_open: dict[int, Array | bool] = dict.fromkeys(shares, False)

    def suspects() -> dict[int, Bounded]:
        useful = (n for n, share in shares.items() if share <= TOLERANCE.blurred)
        bounds = (
            (n, _within(expected[n], outputs[n].dtype.name, shares[n], is_open[n])) for n in useful
        )
        return {n: bound for n, bound in bounds if rejected(bound, outputs[n]).size}

    with np.errstate(all="ignore"):
        for run in _RUNS:
            if not (shares := {position: shares[position] for position in suspects()}):
                return list(expected)
            results = evaluate(_rounding(*run))
            for position in shares:
                centre, result = expected[position], results[position]
                is_open[position] = is_open[position] | (result.slack == np.inf)
                moved = Bounded(centre.value).rejects(result.value) & ~is_open[position]
                moved &= ~(np.abs(result.value - centre.value) < _NEGLIGIBLE)
                gaps = np.abs(result.value - centre.value) / scale_of(centre)(centre.value)
                spread = np.nan_to_num(np.asarray(gaps)[moved], nan=np.inf).max(initial=0)
                shares[position] = max(shares[position], TOLERANCE.margin * float(spread))
        return list({**dict(enumerate(expected)), **suspects()}.values())


def exact_quotients(op: Op, result: Bounded, dtype: str) -> Bounded:
    """XLA may divide by way of a reciprocal, but `ceil(21 / 7)` must be 3."""
    if op.name != "divide" or result.radius is None or result.value.dtype.kind != "f":
        return result
    # Any more than the op's own two last places was carried over from its operands.
    is_own = result.radius <= 2.001 * precision_of(dtype).eps * np.abs(result.value)
    is_exact = (
        is_own
        & is_representable(result.value, dtype)
        & (dtype != "float64" or result.value % 1 == 0)
    )
    return settled(result.value, np.where(is_exact, 0, result.radius))


def without_flips(bound: Bounded, strict: Bounded, got: Array) -> Bounded:
    """The bound of an evaluation with `exact_quotients`, wherever `got` is grossly outside it."""
    share = TOLERANCE.least_share if is_inexact(got.dtype.name) else 0
    radius = strict.slack + (share * scale_of(strict)(strict.value) if share else 0)
    is_flipped = Bounded(strict.value, np.asarray(radius)).rejects(got)
    if not is_flipped.any():
        return bound
    value = np.where(is_flipped, strict.value, bound.value)
    return Bounded(value, np.where(is_flipped, strict.slack, bound.slack))
