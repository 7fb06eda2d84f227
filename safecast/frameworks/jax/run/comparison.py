"""Whether two runs of a program differ by more than rounding. It never says which is right."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from safecast.frameworks.jax.run.judge.bounded import is_inexact, precision_of
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.roundings import FORMATS, Rounding
from safecast.judge import Mismatch, OutputKey
from safecast.judge.tolerance import TOLERANCES

Arrays = Sequence[Any]

_SLAB, _NUDGED_BYTES = 2**18, 2**24
_SMALL_SHARE = 0.01
"""The most that an element may be off by for the sake of larger ones, where nothing cancels."""
_TOLERANCE = TOLERANCES["cpu"]["nudged inputs"]
_NUDGES = {"bfloat16": (1, 2), "float16": (2, 4), "float32": (8, 32), "float64": (256, 1024)}
"""In last places."""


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


def _beyond(got: Array, want: Array, rounding: Rounding, noise: float = 0, *others: Any) -> int:
    """How many elements differ by more than their last places, the noise, and the others do."""
    dtype = rounding.dtype
    share = _TOLERANCE.share(precision_of(dtype).eps, dtype) if dtype else 0
    floor, count = None, 0
    for ours, theirs, *nudged in _slabs(got, want, *others):
        if np.array_equal(ours, theirs):
            continue
        allowed: Any = 0
        if is_inexact(want.dtype.name):
            if floor is None:
                floor = share * _typical(want) + _TOLERANCE.margin * noise
            if rounding.may_cancel and np.abs(ours - theirs).max() <= floor:
                continue
            sizes = np.abs(theirs)
            sizes[~(sizes < np.inf)] = 0
            beside = floor if rounding.may_cancel else np.minimum(floor, _SMALL_SHARE * sizes)
            allowed = share * sizes + beside + precision_of(want.dtype.name).underflow
            if not nudged and (np.abs(ours - theirs) <= allowed).all():
                continue
        for other in nudged:
            allowed = allowed + _TOLERANCE.margin * _gap(other, theirs)
        count += int(np.count_nonzero(_gap(ours, theirs) > allowed))
    return count


@np.errstate(all="ignore")
def differing(got: Arrays, want: Arrays, roundings: Sequence[Rounding]) -> list[int]:
    """The positions of the results that differ by more than their last places."""
    rows = enumerate(zip(map(np.asarray, got), want, roundings, strict=True))
    return [n for n, row in rows if _beyond(*row)]


def agree(got: Arrays, want: Arrays, roundings: Sequence[Rounding]) -> bool:
    return not differing(got, want, roundings)


@np.errstate(all="ignore")
def is_gross(got: Array, want: Array) -> bool:
    """Beyond what even the coarsest format's rounding usually does."""
    return _beyond(got, want, Rounding(len(FORMATS) - 1, True)) > got.size // 100


def loses_numbers(got: Arrays, other: Arrays) -> bool:
    """True if `other` has NaN or inf where `got` has a number."""
    pairs = (slabs for pair in zip(got, other, strict=True) for slabs in _slabs(*pair))
    return any((np.isfinite(ours) & ~np.isfinite(theirs)).any() for ours, theirs in pairs)


@np.errstate(all="ignore")
def lost_number(key: OutputKey, got: Array, references: Arrays) -> Mismatch | None:
    """Of the elements that are not finite, though they are in all references."""
    for ours, right, *others in _slabs(got, *references):
        if (lost := ~np.isfinite(ours) & np.isfinite([right, *others]).all(0)).any():
            return Mismatch(
                key, "value", int(lost.sum()), complex(ours[lost][0]), complex(right[lost][0])
            )
    return None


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


def stepped(x: Array) -> Any:
    """Each number of 32 bits or more but zero, a last place nearer to zero."""
    return np.nextafter(x, x.dtype.type(0)) if x.dtype.kind == "f" and x.itemsize > 2 else x


def all_nudged(inputs: Arrays, size: float, is_whole: bool) -> list[Any]:
    """Or only the smallest, which mostly stirs a model enough, and copies few of its weights."""
    sizes = sorted(x.nbytes for x in inputs)
    fitting = itertools.compress(sizes, (n <= _NUDGED_BYTES for n in itertools.accumulate(sizes)))
    largest = math.inf if is_whole else max(fitting, default=0)
    return [nudged(x, size) if x.nbytes <= largest else x for x in inputs]


@np.errstate(all="ignore")
def noise_outcome(got: Array, want: Array, nudged_runs: Arrays, rounding: Rounding) -> str | None:
    """Holds the difference in one result against what nudged inputs do to `want`.

    "right" if that explains it, "undecided" if it does but is large, and else None.
    """
    squares, flips = 0.0, 0
    for slab, *rest in _slabs(want, *nudged_runs):
        for gaps in (_gap(other, slab) for other in rest):
            squares += float(np.square(gaps[gaps < np.inf], dtype=np.float64).sum())
            flips += int(np.count_nonzero(gaps == np.inf))
    noise = (squares / want.size / len(nudged_runs)) ** 0.5
    # Where nudging flips some decisions, rounding may flip others.
    if _beyond(got, want, rounding, noise, *nudged_runs) > _TOLERANCE.margin * flips:
        return None
    return "undecided" if flips or noise > _TOLERANCE.blurred * _typical(want) else "right"
