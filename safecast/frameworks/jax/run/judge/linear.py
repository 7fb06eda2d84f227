"""Sums of products. Their bound holds for every order of summation."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from safecast.frameworks.jax.ir.dtypes import may_use_tf32
from safecast.frameworks.jax.run.judge import slabs
from safecast.frameworks.jax.run.judge.bounded import (
    Bounded,
    is_inexact,
    precision_of,
    rounded,
    settled,
    wrapped,
)
from safecast.frameworks.jax.run.judge.movement import padded
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import Op

Bilinear = Callable[[Array, Array], Array]

_BLOCK = 2**19
"""About as many elements of a product's operand are widened at a time."""


def are_whole(*parts: Bounded) -> bool:
    """True for exact whole numbers, whose sums do not round while they are small."""
    if any(part.radius is not None for part in parts):
        return False
    floats = [part.value for part in parts if part.value.dtype.kind == "f"]
    return all((x == np.round(x)).all() for x in [*(x.flat[:8] for x in floats), *floats])


def summation_error(terms: Any, dtype: str) -> Any:
    """Relative to the sum of the terms' sizes. Each addition loses half a last place at most."""
    return np.expm1(np.minimum(terms * precision_of(dtype).eps / 2, 50)) * (
        2 if "64" in dtype else 1
    )


def _products(
    op: Op, combine: Bilinear, a: Bounded, b: Bounded, terms: int, is_matrix: bool
) -> Bounded:
    dtype = op.results[0].type.dtype
    if not is_inexact(dtype):
        if is_inexact(op.operands[0].type.dtype):
            raise NotImplementedError
        result = Bounded(
            wrapped(combine(a.value.astype(np.int64), b.value.astype(np.int64)), dtype)
        )
        if a.radius is None and b.radius is None:
            return result
        doubt = combine(a.slack, np.ones(b.value.shape)) + combine(np.ones(a.value.shape), b.slack)
        return result.unknown_where(doubt != 0)
    if "algorithm" in op.attrs:
        raise NotImplementedError
    x, y = (
        part.value.astype(np.result_type(part.value, np.float64), copy=False) for part in (a, b)
    )
    value, size_a, size_b = combine(x, y), np.abs(x), np.abs(y)
    eps = precision_of(dtype).eps
    if are_whole(a, b) and value.dtype.kind == "f" and np.all(combine(size_a, size_b) * eps <= 1):
        # A sum of one product may be that product, and so -0.
        return settled(value, (value == 0) * precision_of(dtype).underflow if terms == 1 else None)
    # XLA:CPU sums a matrix product of bfloat16 or narrower in float32; a vector's, maybe not.
    sums_wide = is_matrix and eps > precision_of("float16").eps
    error = summation_error(terms, "float32" if sums_wide else dtype) + eps * (
        4 if value.dtype.kind == "c" else 1
    )
    carried = combine(size_a * error + a.slack * (1 + error), size_b)
    if b.radius is not None:
        carried = carried + combine((size_a + a.slack) * (1 + error), b.radius)
    result = rounded(value, carried + terms * precision_of(dtype).underflow, dtype)
    if not np.isfinite(value).all():  # a term that overflows against an infinity, unless fused
        reach = combine(*(np.nan_to_num(size, posinf=0) for size in (size_a, size_b)))
        result = result.unknown_where(~np.isfinite(value) & (reach > precision_of(dtype).largest))
    # A term or a partial sum may overflow, though the whole does not.
    return result.unknown_where(
        np.isfinite(value) & (carried > precision_of(dtype).largest * error)
    )


def as_multiplied(op: Op, operands: list[Bounded], device: str) -> list[Bounded]:
    """With the digits in doubt that TF32 may drop."""

    def shortened(x: Bounded) -> Bounded:
        value = x.widened().value
        is_short = np.frexp(value.real)[0] * 2**11 % 1 + np.frexp(value.imag)[0] * 2**11 % 1 == 0
        lost = np.where(is_short | ~np.isfinite(value), 0, 2.0**-10 * np.abs(value))
        return Bounded(value, x.slack + lost) if lost.any() else x

    dtypes = [value.type.dtype for value in op.operands]
    is_tf32 = may_use_tf32(device, op.name, dtypes, lambda: op.attrs.get("precision_config", ""))
    return list(map(shortened, operands)) if is_tf32 else operands


def stacked(op: Op, side: str, x: Array) -> Array:
    """An operand of a product with three axes: the batch, its own, and the one that is summed."""
    batch = op.integers(f"dot_dimension_numbers.{side}_batching_dimensions")
    summed = op.integers(f"dot_dimension_numbers.{side}_contracting_dimensions")
    groups = batch, [axis for axis in range(x.ndim) if axis not in batch + summed], summed
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _dot(op: Op, a: Bounded, b: Bounded) -> Bounded:
    def combine(x: Array, y: Array) -> Array:
        return np.asarray(x @ y.transpose(0, 2, 1))

    a, b = a.moved(lambda x: stacked(op, "lhs", x)), b.moved(lambda x: stacked(op, "rhs", x))
    (batch, rows, terms), columns = a.value.shape, b.value.shape[1]

    def block(window: slabs.Window) -> Bounded:
        batches, own_rows, own_columns = window
        x, y = slabs.part(a, (batches, own_rows)), slabs.part(b, (batches, own_columns))
        return _products(op, combine, x, y, terms, min(rows, columns) > 1)

    side = min(max(_BLOCK // max(terms * batch, 1), 256), 1024)
    places = (
        (slice(None), slice(row, row + side), slice(column, column + side))
        for row in range(0, max(rows, 1), side)
        for column in range(0, max(columns, 1), side)
    )
    result = slabs.assembled((batch, rows, columns), places, block)
    return result.moved(lambda x: x.reshape(op.results[0].type.shape))


def convolver(op: Op) -> Bilinear:
    layouts = [text.split(", ") for text in re.findall(r"\[(.*?)\]", op.attrs["dimension_numbers"])]
    rank = len(op.operands[0].type.shape) - 2
    spatial = [str(axis) for axis in range(rank)]
    orders = [["b", *spatial, "f"], [*spatial, "i", "o"], ["b", *spatial, "f"]]
    image_axes, kernel_axes, result_axes = (
        [layout.index(name) for name in order]
        for layout, order in zip(layouts, orders, strict=True)
    )
    strides, image_gaps, kernel_gaps = (
        op.integers(name, [1] * rank) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = op.integers("padding", [0, 0] * rank)
    flipped = [axis for axis, flag in enumerate(op.integers("window_reversal")) if flag]
    (feature_groups,), (batch_groups,) = map(
        op.integers, ("feature_group_count", "batch_group_count")
    )
    groups = feature_groups * batch_groups
    shape = [op.results[0].type.shape[axis] for axis in result_axes]

    def combine(image: Array, kernel: Array) -> Array:
        edges = padding[::2], padding[1::2], [gap - 1 for gap in image_gaps]
        image = padded(image.transpose(image_axes), 0, *([0, *edge, 0] for edge in edges))
        kernel = np.flip(kernel.transpose(kernel_axes), tuple(flipped))
        features = kernel.shape[-2]
        total = np.zeros(
            (groups, math.prod(shape[:-1]), shape[-1] // groups), np.result_type(image, kernel)
        )
        for place in np.ndindex(*kernel.shape[:rank]) if total.size and features else ():
            steps = zip(place, kernel_gaps, strides, shape[1:-1], strict=True)
            window = [
                slice(p * gap, p * gap + (n - 1) * step + 1, step) for p, gap, step, n in steps
            ]
            patch = image[(slice(None), *window)]
            if batch_groups > 1:
                patch = patch.reshape(groups, -1, features)
            else:
                patch = patch.reshape(-1, groups, features).transpose(1, 0, 2)
            total += patch @ kernel[place].reshape(features, groups, -1).transpose(1, 0, 2)
        return total.transpose(1, 0, 2).reshape(shape).transpose(np.argsort(result_axes))

    return combine


def _convolution(op: Op, a: Bounded, b: Bounded) -> Bounded:
    kernel_layout = re.findall(r"\[(.*?)\]", op.attrs["dimension_numbers"])[1].split(", ")
    terms = b.value.size // max(b.value.shape[kernel_layout.index("o")], 1)
    result = _products(op, convolver(op), a, b, terms, is_matrix=True)
    return result.unknown_where(~np.isfinite(result.value))  # padding may or may not be multiplied


def _fft(op: Op, x: Bounded) -> Bounded:
    lengths, (dtype, _) = op.integers("fft_length"), op.results[0].type
    axes = tuple(range(-len(lengths), 0))
    kind, count = op.word("fft_type"), math.prod(lengths)
    value = getattr(np.fft, f"{kind.lower()}n")(x.value, lengths, axes)
    error = 8 * precision_of(dtype).eps * math.log2(count + 1)
    carried = (np.abs(x.value) * error + x.slack).sum(axes, keepdims=True)
    result = rounded(value, carried * (2 / count if kind.startswith("I") else 1), dtype)
    # A partial sum may overflow, though the whole does not.
    return result.unknown_where(count * carried > precision_of(dtype).largest * error)


RULES: Mapping[str, Callable[..., Bounded]] = {
    "convolution": _convolution,
    "dot_general": _dot,
    "fft": _fft,
}
