"""Writes a reduction or scatter out as a loop, for a body that XLA cannot compile within one.

Exact: each folds one element after another, in an order that the op allows.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast.frameworks.jax.guard.remedies.indexing import padded_operands
from safecast.frameworks.jax.ir.builder import Site, Tensor, integer_array
from safecast.frameworks.jax.ir.ops import body_ops, integers
from safecast.table import TensorType

Index = Sequence[Tensor]
Step = Callable[[Index], tuple[Index, Index, "Tensor | None"]]
"""From a turn's digits: where to write, where to read, and whether to skip the turn."""

_INDEX = TensorType("int64", ())


def fold_by_loop(site: Site) -> None:
    (_scatter if site.name == "scatter" else _reduce)(site)


def _reduce(site: Site) -> None:
    count, shape = len(site.op.results), site.operands[0].shape
    arrays, starts, rank = site.operands[:count], site.operands[count:], len(shape)
    if site.name == "reduce":
        axes = integers(site.op, "dimensions")
        window = [n if axis in axes else 1 for axis, n in enumerate(shape)]
        grid = [1 if axis in axes else n for axis, n in enumerate(shape)]
        strides = gaps = [1] * rank
    else:
        window, grid = integers(site.op, "window_dimensions"), list(site.result_type.shape)
        strides, gaps = (
            integers(site.op, name, [1] * rank) for name in ("window_strides", "window_dilations")
        )
    is_trivial = math.prod(window) == 1 if site.name == "reduce" else not rank
    if is_trivial or not math.prod(window + grid):
        return  # XLA needs no reducer for these

    def step(digits: Index) -> tuple[Index, Index, None]:
        place = [digits[a] * strides[a] + digits[rank + a] * gaps[a] for a in range(rank)]
        return digits[:rank], place, None

    sources = arrays if site.name == "reduce" else padded_operands(site)
    totals = [start.broadcast(tuple(grid), ()) for start in starts]
    results = _loop(site, totals, sources, grid + window, step)
    site.replace(*(result.reshape(site.result_type.shape) for result in results))


def _scatter(site: Site) -> None:
    count = len(site.op.results)
    arrays, indices, updates = site.operands[:count], site.operands[count], site.operands[-count:]
    layout = stablehlo.ScatterDimensionNumbers(site.op.attributes["scatter_dimension_numbers"])
    shape, turns, vector_axis = arrays[0].shape, updates[0].shape, layout.index_vector_dim
    batching = dict(
        zip(
            getattr(layout, "input_batching_dims", ()),
            getattr(layout, "scatter_indices_batching_dims", ()),
            strict=True,
        )
    )
    kept = [a for a in range(len(shape)) if a not in (*layout.inserted_window_dims, *batching)]
    window_axis = dict(zip(kept, layout.update_window_dims, strict=True))
    if not math.prod(shape + turns):
        return

    def step(digits: Index) -> tuple[Index, Index, Tensor]:
        batch = [digit for n, digit in enumerate(digits) if n not in window_axis.values()]
        zero = site.full(_INDEX, 0)
        starts = {a: batch[n - (n > vector_axis)] for a, n in batching.items()}
        for component, axis in enumerate(layout.scattered_dims_to_operand_dims):
            at = [*batch[:vector_axis], zero + component, *batch[vector_axis:]]
            starts[axis] = _element(indices, at[: len(indices.shape)]).convert("int64")
        outside = [zero.compare("NE", 0)]  # a window that does not fit is dropped whole
        for axis, start in starts.items():
            room = shape[axis] - (turns[window_axis[axis]] if axis in window_axis else 1)
            outside += [start.compare("LT", 0), start.compare("GT", room)]
        offsets = {axis: digits[n] for axis, n in window_axis.items()}
        place = [starts.get(axis, zero) + offsets.get(axis, zero) for axis in range(len(shape))]
        return place, digits, functools.reduce(operator.or_, outside)

    site.replace(*_loop(site, arrays, updates, turns, step))


def _loop(
    site: Site, totals: Index, sources: Index, bases: Sequence[int], step: Step
) -> list[Tensor]:
    state = [part.value for part in (site.full(_INDEX, 0), *totals)]
    types = [value.type for value in state]
    loop = site.create_op("while", types, state, regions=2)
    condition, body = (ir.Block.create_at_start(region, types) for region in loop.regions)
    with site.building_in(condition):
        goes_on = Tensor(site, condition.arguments[0]).compare("LT", math.prod(bases))
        site.create_op("return", [], [goes_on.value])
    with site.building_in(body):
        turn, *so_far = (Tensor(site, argument) for argument in body.arguments)
        target, place, is_skipped = step([
            turn.apply("divide", math.prod(bases[position + 1 :])).apply("remainder", base)
            for position, base in enumerate(bases)
        ])  # fmt: skip
        olds = [_element(total, target) for total in so_far]
        news = _run_body(site, body, [*olds, *(_element(source, place) for source in sources)])
        written = []
        for total, old, new in zip(so_far, olds, news, strict=True):
            chosen = new if is_skipped is None else new.unless(is_skipped, old)
            one = chosen.reshape((1,) * len(target))
            written.append(site.create("dynamic_update_slice", total.type, total, one, *target))
        site.create_op("return", [], [part.value for part in (turn + 1, *written)])
    return [Tensor(site, result) for result in list(loop.results)[1:]]


def _run_body(site: Site, block: Any, given: Index) -> list[Tensor]:
    """Moves the ops of the site's body to the end of `block`."""
    region = site.op.regions[0]
    for argument, value in zip(region.blocks[0].arguments, given, strict=True):
        argument.replace_all_uses_with(value.value)
    *computing, returning = body_ops(region)
    for op in computing:
        block.append(op)
    return [Tensor(site, value) for value in returning.operands]


def _element(array: Tensor, index: Index) -> Tensor:
    ones = (1,) * len(index)
    one, sizes = TensorType(array.dtype, ones), integer_array(ones)
    return array.site.create("dynamic_slice", one, array, *index, slice_sizes=sizes).reshape(())
