"""Ops with a scalar body: reductions, scatters and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from safecast.frameworks.jax.run.judge.bounded import (
    Bounded,
    doubtful,
    either,
    is_inexact,
    moved_together,
    precision_of,
    rounded,
    settled,
)
from safecast.frameworks.jax.run.judge.conversions import total_order
from safecast.frameworks.jax.run.judge.linear import are_whole, summation_error
from safecast.frameworks.jax.run.judge.movement import indexed_windows, padded
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import SCATTER_FIELDS, Block, Op

Call = Callable[[Block, Sequence[Bounded]], list[Bounded]]
"""Runs a scalar body on whole arrays."""

_MOST_WINDOW_ELEMENTS = 2**26
_ORDER_FREE = ("add", "and", "maximum", "minimum", "multiply", "or", "xor")


def reducer_of(body: Block) -> str:
    is_plain = len(body.ops) == 1 and set(body.ops[0].operands) == set(body.params)
    return body.ops[0].name if is_plain else ""


def _each(parts: Sequence[Bounded], move: Callable[[Array], Any]) -> list[Bounded]:
    return [part.moved(move) for part in parts]


def _summed(add_up: Callable[[Array], Array], x: Bounded, terms: Any, dtype: str) -> Bounded:
    value, size = add_up(x.value), add_up(np.abs(x.value))
    if are_whole(x) and value.dtype.kind == "f" and np.all(size * precision_of(dtype).eps <= 1):
        return Bounded(np.asarray(value))
    error = summation_error(terms, dtype)
    carried = np.where(np.isfinite(value), size * error + terms * precision_of(dtype).underflow, 0)
    if x.radius is not None:
        carried = carried + add_up(x.radius) * (1 + error)
    # A partial sum may overflow, though the whole does not, or in the other direction.
    finite = add_up(np.where(np.isfinite(x.value), np.abs(x.value), 0))
    may_overflow = (finite > precision_of(dtype).largest) & ~np.isnan(value)
    return rounded(value, carried, dtype).unknown_where(may_overflow)


def _fold(
    op: Op, call: Call, xs: list[Bounded], starts: list[Bounded], axes: list[int]
) -> list[Bounded]:
    (body,), (dtype, shape) = op.regions, op.results[0].type
    count, reducer = math.prod(xs[0].value.shape[axis] for axis in axes), reducer_of(body)
    if reducer == "add" and is_inexact(dtype) and starts[0].value == 0 and starts[0].radius is None:
        return [_summed(lambda a: a.sum(tuple(axes)), xs[0], count, dtype)]
    rows = _each(xs, lambda a: np.moveaxis(a, axes, range(len(axes))).reshape(count, *shape))
    first = _each(starts, lambda a: np.broadcast_to(a, (1, *shape)))

    def joined(a: list[Bounded], b: list[Bounded]) -> list[Bounded]:
        return [
            moved_together(lambda *p: np.concatenate(p), pair) for pair in zip(a, b, strict=True)
        ]

    def tree(level: list[Bounded]) -> list[Bounded]:
        while (n := len(level[0].value)) > 1:
            pairs = call(
                body, _each(level, lambda a: a[: n - 1 : 2]) + _each(level, lambda a: a[1::2])
            )
            level = joined(pairs, _each(level, lambda a: a[-1:])) if n % 2 else pairs
        return _each(level, lambda a: a[0])

    results = tree(joined(first, rows))
    # The order is open, and so is how often the initial value goes in.
    others = [call(body, starts + results)]
    if count == 1:  # XLA then leaves it out
        others.append(tree(rows))
    if reducer not in _ORDER_FREE:
        others.append(tree(joined(first, _each(rows, lambda a: a[::-1]))))
    for other in others:
        results = [r.unknown_where(r.rejects(o.value)) for r, o in zip(results, other, strict=True)]
    return results


def _reduce(op: Op, call: Call, args: list[Bounded]) -> list[Bounded]:
    half = len(args) // 2
    return _fold(op, call, args[:half], args[half:], sorted(op.integers("dimensions")))


def _windows(op: Op, x: Array, filler: Any) -> Array:
    """A view with the result's axes, then the window's."""
    sizes = op.integers("window_dimensions")
    strides, gaps, holes = (
        op.integers(name, [1] * x.ndim)
        for name in ("window_strides", "base_dilations", "window_dilations")
    )
    padding = op.integers("padding", [0, 0] * x.ndim)
    x = padded(x, filler, padding[::2], padding[1::2], [gap - 1 for gap in gaps])
    spans = [(size - 1) * hole + 1 for size, hole in zip(sizes, holes, strict=True)]
    if any(span > n for span, n in zip(spans, x.shape, strict=True)):
        raise NotImplementedError
    view = sliding_window_view(x, spans)[tuple(slice(None, None, step) for step in strides + holes)]
    if view.size > _MOST_WINDOW_ELEMENTS:
        raise NotImplementedError
    return np.asarray(view)


def _reduce_window(op: Op, call: Call, args: list[Bounded]) -> list[Bounded]:
    half, rank = len(args) // 2, args[0].value.ndim
    pairs = zip(args[:half], args[half:], strict=True)
    views = [moved_together(lambda x, filler: _windows(op, x, filler), pair) for pair in pairs]
    return _fold(op, call, views, args[half:], list(range(rank, 2 * rank)))


def _combine_at(
    call: Call, body: Block, xs: list[Bounded], targets: Array, updates: list[Bounded]
) -> list[Bounded]:
    """Folds flat `updates` into flat `xs`."""
    dtype, size = body.results[0].type.dtype, xs[0].value.size
    if reducer_of(body) == "add" and xs[0].value.dtype.kind == "f":
        terms = moved_together(lambda *parts: np.concatenate(parts), [xs[0], updates[0]])
        places = np.concatenate([np.arange(size), targets])
        return [_summed(lambda a: np.bincount(places, a, size), terms, np.bincount(places), dtype)]

    def in_order(order: Array) -> list[Bounded]:
        values, radii = [x.value.copy() for x in xs], [x.slack.copy() for x in xs]
        order = order[np.argsort(targets[order], kind="stable")]
        turn = np.arange(order.size) - np.searchsorted(targets[order], targets[order])
        for batch in np.split(
            order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]
        ):
            at = targets[batch]
            old = [
                settled(value[at], radius[at]) for value, radius in zip(values, radii, strict=True)
            ]
            news = call(body, old + _each(updates, lambda a: a[batch]))  # noqa: B023
            for value, radius, new in zip(values, radii, news, strict=True):
                value[at], radius[at] = new.value, new.slack
        return list(map(settled, values, radii))

    results = in_order(np.arange(targets.size))
    if reducer_of(body) in _ORDER_FREE:
        return results
    if reducer_of(body) == "subtract" or np.bincount(targets, minlength=1).max() < 2:
        return list(map(either, results, in_order(np.arange(targets.size)[::-1])))
    return [r.unknown_where(np.bincount(targets, minlength=size) > 1) for r in results]


def _scatter(op: Op, call: Call, args: list[Bounded]) -> list[Bounded]:
    half = len(args) // 2
    xs, indices, updates = args[:half], args[half], args[half + 1 :]
    shape, update_shape = xs[0].value.shape, updates[0].value.shape
    if not (xs[0].value.size and updates[0].value.size):
        return xs
    starts, offsets, doubt = indexed_windows(
        op, "scatter_dimension_numbers", SCATTER_FIELDS, indices, update_shape
    )
    inside, place = np.ones(update_shape, bool), np.zeros(update_shape, np.int64)
    for start, offset, n in zip(starts, offsets, shape, strict=True):
        inside &= (start >= 0) & (start + offset.max() < n)  # XLA drops a window as a whole
        place = place * n + start + offset
    targets = np.asarray(place)[inside]
    # A program that promises unique indices and breaks the promise may get anything.
    if op.word("unique_indices") == "true" and np.unique(targets).size < targets.size:
        doubt = True
    results = _combine_at(
        call, op.regions[0], _each(xs, np.ravel), targets, _each(updates, lambda a: a[inside])
    )
    return [r.unknown_where(np.any(doubt)) for r in _each(results, lambda a: a.reshape(shape))]


def selected(op: Op, call: Call, x: Array) -> Array:
    """The flat place that a `select_and_scatter` chooses in each window, or -1 for padding."""
    if not op.operands[1].type.size:
        return np.zeros(0, int)
    places = _windows(op, np.arange(x.size).reshape(x.shape), -1)
    places = places.reshape(op.operands[1].type.size, -1)
    flat, best = x.ravel(), places[:, 0]
    for rival in places.T[1:]:
        (stays,) = call(op.regions[0], [Bounded(flat[best]), Bounded(flat[rival])])
        best = np.where((rival < 0) | (stays.value & (best >= 0)), best, rival)
    return best


def _select_and_scatter(op: Op, call: Call, args: list[Bounded]) -> list[Bounded]:
    (x, source, start), scatter = args, op.regions[1]
    shape, best = x.value.shape, selected(op, call, x.value)
    blank = start.moved(lambda a: np.full(x.value.size, a))
    (result,) = _combine_at(
        call, scatter, [blank], best[best >= 0], [source.moved(lambda a: a.ravel()[best >= 0])]
    )
    doubt = np.any(doubtful(x)) or np.any(x.value != x.value)
    return [result.moved(lambda a: a.reshape(shape)).unknown_where(doubt)]


def _sorting_network(n: int) -> Iterator[tuple[Array, Array]]:
    """The stages of a bitonic sorter whose comparators all point one way, so any n will do."""
    places = np.arange(n)
    for level in range(1, (n - 1).bit_length() + 1):
        for mask in (2**level - 1, *(2**step for step in reversed(range(level - 1)))):
            partners = places ^ mask
            is_low = (places < partners) & (partners < n)
            yield places[is_low], partners[is_low]


def _sort(op: Op, call: Call, args: list[Bounded]) -> list[Bounded]:
    (body,), (axis,) = op.regions, op.integers("dimension", [-1])
    rows = _each(args, lambda a: np.moveaxis(a, axis, -1))
    shape = rows[0].value.shape
    order = np.broadcast_to(np.arange(shape[-1]), shape).copy()

    def is_less(left: Array, right: Array) -> Array:
        sides = [Bounded(np.take_along_axis(r.value, at, -1)) for r in rows for at in (left, right)]
        return call(body, sides)[0].value

    for low, high in _sorting_network(shape[-1]):
        a, b = order[..., low], order[..., high]
        swap = np.where(a < b, is_less(b, a), ~is_less(a, b))
        order[..., low], order[..., high] = np.where(swap, b, a), np.where(swap, a, b)
    used = {value for inner in body.ops for value in inner.operands}
    keys = [row for row, param in zip(rows, body.params[::2], strict=True) if param in used]
    doubt = np.broadcast_to(doubtful(*keys), shape).any(-1, keepdims=True)
    results = _each(rows, lambda a: np.take_along_axis(a, order, -1))
    if op.word("is_stable") != "true":
        tied = ~is_less(order[..., :-1], order[..., 1:])
        for row in results:
            differs = Bounded(row.value[..., :-1]).rejects(row.value[..., 1:])
            doubt = doubt | (tied & differs).any(-1, keepdims=True)
    return [r.unknown_where(doubt).moved(lambda a: np.moveaxis(a, -1, axis)) for r in results]


def _top_k(op: Op, call: Call, args: list[Bounded]) -> list[Bounded]:
    (x,), (k,) = args, op.integers("k")
    keys = total_order(x.value) if x.value.dtype.kind == "f" else x.value
    order = np.argsort(~keys, -1, kind="stable")[..., :k]
    doubt = x.slack.any(-1, keepdims=True)
    values = x.moved(lambda a: np.take_along_axis(a, order, -1))
    return [values.unknown_where(doubt), Bounded(order.astype(np.int32)).unknown_where(doubt)]


RULES: Mapping[str, Callable[[Op, Call, list[Bounded]], list[Bounded]]] = {
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "scatter": _scatter,
    "select_and_scatter": _select_and_scatter,
    "sort": _sort,
    "top_k": _top_k,
}
