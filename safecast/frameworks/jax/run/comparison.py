"""Whether two runs of a program differ by more than rounding. It never says which is right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from safecast.frameworks.jax.run.judge.bounded import is_inexact, precision_of
from safecast.frameworks.jax.run.literals import Array
from safecast.judge import RIGHT, Verdict
from safecast.judge.tolerance import TOLERANCES

Arrays = Sequence[Any]

_SLAB = 2**18
_TOLERANCE = TOLERANCES["cpu"]["nudged inputs"]
_NUDGES = {"bfloat16": (1, 2), "float16": (2, 4), "float32": (8, 32), "float64": (256, 1024)}
"""In last places."""


def is_constant(x: Array) -> bool:
    """True if it holds one value throughout, or is a lone zero."""
    flat = x.reshape(-1)
    if flat.size < 2:
        return flat.size == 1 and bool(flat[0] == 0)
    return all(bool((part == flat[0]).all()) for part in (flat[-64:], flat))


def _slabs(*arrays: Any) -> Iterator[list[Any]]:
    """In a dtype that NumPy is quick in, and small enough to cost no memory."""
    dtype = arrays[0].dtype
    working = (
        dtype
        if dtype.itemsize >= 4
        else np.float32
        if is_inexact(arrays[0].dtype.name)
        else np.int32
    )
    flats = [x.reshape(-1) for x in arrays]
    for start in range(0, arrays[0].size, _SLAB):
        yield [flat[start : start + _SLAB].astype(working, copy=False) for flat in flats]


def _gap(a: Array, b: Array) -> Any:
    """Infinite where one is NaN or infinite and the other is not, or where integers differ."""
    is_same = (a == b) | ((a != a) & (b != b))
    gap = np.fmin(np.abs(a - b), np.inf) if a.dtype.kind in "fc" else np.inf
    return np.where(is_same, 0, gap)


def _typical(x: Array) -> float:
    sample = np.abs(x.reshape(-1)[:: x.size // 1009 + 1].astype(np.complex128))
    sizes = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


def _beyond(got: Array, want: Array, rounding: str, noise: float = 0, *others: Any) -> int:
    """How many elements differ by more than their last places, the noise, and the others do."""
    share = _TOLERANCE.share(precision_of(rounding).eps, rounding)
    typical, count = None, 0
    for ours, theirs, *nudged in _slabs(got, want, *others):
        if np.array_equal(ours, theirs):
            continue
        allowed: Any = 0
        if is_inexact(want.dtype.name):
            typical = _typical(want) if typical is None else typical
            allowed = (
                share * (np.nan_to_num(np.abs(theirs), posinf=0) + typical)
                + _TOLERANCE.margin * noise
            )
        for other in nudged:
            allowed = allowed + _TOLERANCE.margin * _gap(other, theirs)
        count += int(np.count_nonzero(_gap(ours, theirs) > allowed))
    return count


@np.errstate(all="ignore")
def agree(got: Arrays, want: Arrays, rounding: str) -> bool:
    """`rounding` is the coarsest float format that the program computes in."""
    pairs = zip(map(np.asarray, got), want, strict=True)
    return not any(_beyond(ours, theirs, rounding) for ours, theirs in pairs)


def loses_numbers(got: Arrays, other: Arrays) -> bool:
    """True if `other` has NaN or inf where `got` has a number."""
    pairs = (slabs for pair in zip(got, other, strict=True) for slabs in _slabs(*pair))
    return any((np.isfinite(ours) & ~np.isfinite(theirs)).any() for ours, theirs in pairs)


@np.errstate(all="ignore")
def has_nan(arrays: Arrays) -> bool:
    return any(np.isnan(slab).any() for x in arrays for (slab,) in _slabs(x))


@np.errstate(all="ignore")
def unsigned(special: float, arrays: Arrays) -> list[Any]:
    """With no sign on `special`, which is 0 or inf. An array without it stays the same."""

    def without_sign(x: Any) -> Any:
        if not is_inexact(x.dtype.name) or x.dtype.kind == "c":
            return x
        is_signed = (x == -special) & np.signbit(x)
        return np.where(is_signed, -x, x) if is_signed.any() else x

    return list(map(without_sign, arrays))


def nudges(rounding: str) -> list[float]:
    """Relative sizes, a little above what rounding does to a number."""
    return [places * precision_of(rounding).eps for places in _NUDGES[rounding]]


def nudged(x: Array, size: float) -> Any:
    """With a low bit of each element flipped. Round numbers stay, as nothing rounded them."""
    if not is_inexact(x.dtype.name) or x.dtype.itemsize < 2:
        return x
    info = ml_dtypes.finfo(x.dtype)
    bit = max(int(size / float(info.eps)), 1)
    words = np.ascontiguousarray(x).reshape(-1).view(f"uint{info.bits}")
    low = words.dtype.type(max(4 * bit, 2 ** (info.nmant // 3)) - 1)
    result = np.empty_like(words)
    for start in range(0, words.size, _SLAB):
        part = words[start : start + _SLAB]
        flips = np.minimum(part & low, 1) * words.dtype.type(bit)
        np.bitwise_xor(part, flips, out=result[start : start + _SLAB])
    return result.view(x.dtype).reshape(x.shape)


@np.errstate(all="ignore")
def noise_verdict(
    got: Arrays, want: Arrays, nudged_runs: Sequence[Arrays], rounding: str
) -> Verdict | None:
    """Holds the difference against what nudged inputs do to `want`.

    "right" if that explains it, "undecided" if it does but is large, and else None.
    """
    verdict = RIGHT
    for ours, theirs, *others in zip(got, want, *nudged_runs, strict=True):
        if not _beyond(ours, theirs, rounding):
            continue
        squares, flips = 0.0, 0
        for slab, *rest in _slabs(theirs, *others):
            for gaps in (_gap(other, slab) for other in rest):
                squares += float(np.square(gaps[gaps < np.inf], dtype=np.float64).sum())
                flips += int(np.count_nonzero(gaps == np.inf))
        noise = (squares / theirs.size / len(others)) ** 0.5
        # Where nudging flips some decisions, rounding may flip others.
        if _beyond(ours, theirs, rounding, noise, *others) > _TOLERANCE.margin * flips:
            return None
        if flips or noise > _TOLERANCE.blurred * _typical(theirs):
            verdict = Verdict("undecided", "rounding moves its results too far")
    return verdict
