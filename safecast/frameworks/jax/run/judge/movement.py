"""Ops that only move elements. Each moves the bounds along with the values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from safecast.frameworks.jax.run.judge.bounded import Bounded, doubtful, moved_together
from safecast.frameworks.jax.run.judge.conversions import convert
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import GATHER_FIELDS, Op


def _along(numbers: Array, axis: int, rank: int) -> Array:
    return numbers.reshape([-1 if other == axis else 1 for other in range(rank)])


def _iota(op: Op) -> Bounded:
    (dtype, shape), (axis,) = op.results[0].type, op.integers("iota_dimension")
    count = convert(Bounded(np.arange(shape[axis])), "int64", dtype)
    return count.moved(lambda x: np.broadcast_to(_along(x, axis, len(shape)), shape))


def _broadcast(op: Op, x: Bounded) -> Bounded:
    shape, places = op.results[0].type.shape, op.integers("broadcast_dimensions")
    new = tuple(axis for axis in range(len(shape)) if axis not in places)
    order = sorted(range(len(places)), key=places.__getitem__)
    return x.moved(lambda a: np.broadcast_to(np.expand_dims(a.transpose(order), new), shape))


def _slice(op: Op, x: Bounded) -> Bounded:
    limits = map(op.integers, ("start_indices", "limit_indices", "strides"))
    window = tuple(map(slice, *limits))
    return x.moved(lambda a: a[window])


def padded(
    x: Array, filler: Any, low: Sequence[int], high: Sequence[int], gaps: Sequence[int]
) -> Array:
    if not (any(low) or any(high) or any(gaps)):
        return x
    edges = list(zip(x.shape, low, high, gaps, strict=True))
    spans = [n + max(n - 1, 0) * gap for n, _, _, gap in edges]
    grown = [span + max(a, 0) + max(b, 0) for span, (_, a, b, _) in zip(spans, edges, strict=True)]
    result = np.full(grown, filler, x.dtype)
    places = zip(spans, edges, strict=True)
    result[
        tuple(slice(max(a, 0), max(a, 0) + span, gap + 1) for span, (_, a, _, gap) in places)
    ] = x
    crops = zip(grown, edges, strict=True)
    return result[tuple(slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (_, a, b, _) in crops)]


def _pad(op: Op, x: Bounded, filler: Bounded) -> Bounded:
    edges = [op.integers(n) for n in ("edge_padding_low", "edge_padding_high", "interior_padding")]
    return moved_together(lambda a, b: padded(a, b, *edges), [x, filler])


def _clamped(
    starts: Sequence[Bounded], sizes: Sequence[int], shape: Sequence[int]
) -> tuple[slice, ...]:
    places = zip(starts, sizes, shape, strict=True)
    firsts = [min(max(int(start.value), 0), n - size) for start, size, n in places]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_slice(op: Op, x: Bounded, *starts: Bounded) -> Bounded:
    window = _clamped(starts, op.results[0].type.shape, x.value.shape)
    return x.moved(lambda a: a[window]).unknown_where(doubtful(*starts))


def _dynamic_update_slice(op: Op, x: Bounded, update: Bounded, *starts: Bounded) -> Bounded:
    window = _clamped(starts, update.value.shape, x.value.shape)

    def write(whole: Array, part: Array) -> Array:
        result = whole.copy()
        result[window] = part
        return result

    return moved_together(write, [x, update]).unknown_where(doubtful(*starts))


def indexed_windows(
    op: Op, numbers: str, fields: Sequence[str], indices: Bounded, shape: Sequence[int]
) -> tuple[list[Any], list[Any], Any]:
    """For each element of a gather's result or a scatter's update, of the given `shape`: the
    start of its window and its offset in it, per dimension of the operand, and if that is in doubt.
    """
    window_axes, collapsed, start_map, batching, index_batching = (
        op.integers(f"{numbers}.{name}") for name in fields
    )
    (vector_axis,) = op.integers(f"{numbers}.index_vector_dim", [0])
    rank, operand_rank = len(shape), len(op.operands[0].type.shape)

    def spread(x: Array) -> Array:
        x = x[None] if vector_axis == x.ndim else np.moveaxis(x, vector_axis, 0)
        return np.expand_dims(x, tuple(axis + 1 for axis in window_axes))

    def counting(axis: int) -> Array:
        return _along(np.arange(shape[axis]), axis, rank)

    vectors = indices.moved(spread)
    starts: list[Any] = [np.int64(0)] * operand_rank
    for vector, axis in zip(vectors.value, start_map, strict=True):
        starts[axis] = np.clip(vector.astype(np.float64), -(2.0**40), 2.0**40).astype(np.int64)
    batch_axes = [axis for axis in range(rank) if axis not in window_axes]
    for axis, index_axis in zip(batching, index_batching, strict=True):
        starts[axis] = counting(batch_axes[index_axis - (index_axis > vector_axis)])
    offsets: list[Any] = [np.int64(0)] * operand_rank
    kept = [axis for axis in range(operand_rank) if axis not in collapsed + batching]
    for axis, window_axis in zip(kept, window_axes, strict=True):
        offsets[axis] = counting(window_axis)
    return starts, offsets, vectors.slack.any(axis=0)


def _gather(op: Op, x: Bounded, indices: Bounded) -> Bounded:
    shape = op.results[0].type.shape
    starts, offsets, doubt = indexed_windows(op, "dimension_numbers", GATHER_FIELDS, indices, shape)
    parts = zip(starts, offsets, x.value.shape, op.integers("slice_sizes"), strict=True)
    index = tuple(np.clip(start, 0, n - size) + offset for start, offset, n, size in parts)
    return x.moved(lambda a: np.broadcast_to(a[index], shape)).unknown_where(doubt)


def _concatenate(op: Op, *parts: Bounded) -> Bounded:
    return moved_together(lambda *xs: np.concatenate(xs, op.integers("dimension")[0]), parts)


RULES: Mapping[str, Callable[..., Bounded]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "constant": lambda op: Bounded.exactly(op.literal),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": lambda op, x: x.moved(lambda a: a.reshape(op.results[0].type.shape)),
    "reverse": lambda op, x: x.moved(lambda a: np.flip(a, op.integers("dimensions"))),
    "sharding_constraint": lambda op, x: x,
    "slice": _slice,
    "transpose": lambda op, x: x.moved(lambda a: a.transpose(op.integers("permutation"))),
}
