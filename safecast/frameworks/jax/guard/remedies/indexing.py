"""Spells out the clamping and padding that an op implies, so that no pass can lose it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast.frameworks.jax.guard.remedies.barriers import fence
from safecast.frameworks.jax.ir.builder import Site, Tensor, integer_array
from safecast.frameworks.jax.ir.dtypes import bits, integer_range
from safecast.frameworks.jax.ir.ops import body_ops, integers
from safecast.table import TensorType


def clamp_starts(site: Site) -> None:
    """Exact: the op itself clamps its start indices to just these bounds."""
    array, *rest = site.operands
    first = 2 if site.name == "dynamic_update_slice" else 1
    sizes = rest[0].shape if first == 2 else integers(site.op, "slice_sizes")
    room = [whole - part for whole, part in zip(array.shape, sizes, strict=True)]

    def clamp(start: Tensor, limit: int) -> Tensor:
        start = _at_least_32_bits(start)
        return start.clamp(0, min(limit, integer_range(start.dtype)[1]))

    if site.name != "gather":
        for position, limit in enumerate(room, start=first):
            site.set_operand(position, clamp(site.operands[position], limit))
        return
    layout = stablehlo.GatherDimensionNumbers(site.op.attributes["dimension_numbers"])
    starts = clamped = rest[0]
    for component, dimension in enumerate(layout.start_index_map):
        own = clamp(starts, room[dimension])
        if component:
            place = site.iota(TensorType("int32", starts.shape), layout.index_vector_dim)
            own = clamped.unless(place.compare("EQ", component), own)
        clamped = own
    site.set_operand(1, clamped)


def widen_indices(site: Site) -> None:
    position = len(site.operands) // 2  # between the inputs and their updates
    site.set_operand(position, _at_least_32_bits(site.operands[position]))


def int32_indices(site: Site) -> None:
    """Exact for an array of under 2**30 elements: an index that is cut stays out of range."""
    position = len(site.operands) // 2
    index = _at_least_32_bits(site.operands[position])
    least = max(integer_range(index.dtype)[0], -(2**30))
    site.set_operand(position, index.clamp(least, 2**30).convert("int32"))


def _at_least_32_bits(index: Tensor) -> Tensor:
    """XLA computes bounds and sums in the index's own type."""
    return index.convert("int32") if bits(index.dtype) < 32 else index


def crop_before_convolving(site: Site) -> None:
    """Exact: negative padding is by definition a crop of the dilated input."""
    _pad_before_convolving(site, is_every_axis=False)


def dilate_before_convolving(site: Site) -> None:
    _pad_before_convolving(site, is_every_axis=True)


def _pad_before_convolving(site: Site, is_every_axis: bool) -> None:
    image = site.operands[0]
    layout = stablehlo.ConvDimensionNumbers(site.op.attributes["dimension_numbers"])
    spatial = list(layout.input_spatial_dimensions)
    padding = np.reshape(integers(site.op, "padding", [0, 0] * len(spatial)), (-1, 2))
    crop = np.zeros((len(image.shape), 3), int)
    dilation = integers(site.op, "lhs_dilation", [1] * len(spatial))
    for axis, dimension in enumerate(spatial):
        if is_every_axis or padding[axis].min() < 0:
            # Both edges at once: a crop may reach past the input, into the other edge's padding.
            crop[dimension] = (*padding[axis], dilation[axis] - 1)
            padding[axis], dilation[axis] = 0, 1
    zero = site.full(TensorType(image.dtype, ()), 0)
    site.set_operand(0, fence(_pad(image, zero, crop.tolist())))
    site.op.attributes["padding"] = ir.DenseElementsAttr.get(padding.astype(np.int64))
    site.op.attributes["lhs_dilation"] = integer_array(dilation)


def pad_before_window(site: Site) -> None:
    """Exact: padding and base dilation are by definition a pad with the initial value."""
    rank = len(site.operands[0].shape)
    for position, array in enumerate(padded_operands(site)):
        site.set_operand(position, fence(array))
    site.op.attributes["padding"] = ir.DenseElementsAttr.get(np.zeros((rank, 2), np.int64))
    site.op.attributes["base_dilations"] = integer_array([1] * rank)


def padded_operands(site: Site) -> list[Tensor]:
    """The arrays of a `reduce_window`, as its windows see them."""
    operands = site.operands
    count, rank = len(operands) // 2, len(operands[0].shape)
    edges = np.reshape(integers(site.op, "padding", [0, 0] * rank), (-1, 2))
    gaps = np.array(integers(site.op, "base_dilations", [1] * rank)) - 1
    config = np.column_stack([edges, gaps]).tolist()
    return [_pad(x, operands[count + n], config) for n, x in enumerate(operands[:count])]


def crop_by_slice(site: Site) -> None:
    """Exact: a pad's negative edges are by definition a slice of what its other edges give."""
    x, filler = site.operands
    if site.result_type.size:
        site.replace(_pad_and_slice(x, filler, _padding(site), site.result_type.shape))


def drop_idle_strides(site: Site) -> None:
    """Exact: a slice takes no step along an axis of which it keeps one element."""
    is_single = np.equal(site.result_type.shape, 1)
    after_start = np.add(integers(site.op, "start_indices"), 1)
    for name, new in (("limit_indices", after_start), ("strides", 1)):
        numbers = np.where(is_single, new, integers(site.op, name))
        site.op.attributes[name] = integer_array(numbers.tolist())


def dilate_by_reshape(site: Site) -> None:
    x, filler = site.operands
    site.replace(_pad_by_reshape(x, filler, _padding(site)))


def _pad_by_reshape(x: Tensor, filler: Tensor, config: Sequence[Sequence[int]]) -> Tensor:
    """Exact: each element gets an axis of its own, which is padded at its edge and merged."""
    gaps = [(n, gap if n > 1 else 0) for n, (*_, gap) in zip(x.shape, config, strict=True)]
    apart = x.reshape(tuple(size for n in x.shape for size in (n, 1)))
    spaced = _pad(apart, filler, [edge for _, gap in gaps for edge in ((0, 0, 0), (0, gap, 0))])
    merged = spaced.reshape(tuple(n * (gap + 1) for n, gap in gaps))
    dilated = _slice(merged, [0] * len(gaps), [n + (n - 1) * gap for n, gap in gaps])
    return _pad(dilated, filler, [(low, high, 0) for low, high, _ in config])


def _padding(site: Site) -> list[tuple[int, ...]]:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    return list(zip(*(integers(site.op, name) for name in names), strict=True))


def _slice(x: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
    bounds = {
        "start_indices": starts,
        "limit_indices": np.add(starts, shape).tolist(),
        "strides": [1] * len(starts),
    }
    attrs = {name: integer_array(numbers) for name, numbers in bounds.items()}
    return x.site.create("slice", TensorType(x.dtype, tuple(shape)), x, **attrs)


def scatter_at_once(site: Site) -> None:
    """Exact: a scalar has one window, which selects it, so the scatter function runs once.
    Where no window fits, it never runs."""
    _, source, start = site.operands
    if 0 in source.shape:
        site.replace(start.broadcast(site.result_type.shape, ()))
        return
    if site.result_type.shape:
        return
    region = site.op.regions[1]
    for argument, given in zip(region.blocks[0].arguments, (start, source), strict=True):
        argument.replace_all_uses_with(given.value)
    *computing, returning = body_ops(region)
    for op in computing:
        op.move_before(site.op)
    site.replace(Tensor(site, returning.operands[0]))


def _pad_and_slice(
    x: Tensor, filler: Tensor, config: Sequence[Sequence[int]], shape: Sequence[int]
) -> Tensor:
    grown = [(max(low, 0), max(high, 0), gap) for low, high, gap in config]
    starts = [max(-low, 0) for low, _, _ in config]
    kept = [n - low - high for n, (low, high, _) in zip(shape, grown, strict=True)]
    if not np.any(grown):
        return _slice(x, starts, shape)
    if any(gap for *_, gap in config) or min(kept) <= 0:
        return _slice(_pad(x, filler, grown), starts, shape)
    return _pad(_slice(x, starts, kept), filler, grown)  # older releases get a pad's slice wrong


def _pad(x: Tensor, filler: Tensor, config: Sequence[Sequence[int]]) -> Tensor:
    if x.site.graph.is_partitioned and any(gap for *_, gap in config):
        return _pad_by_reshape(x, filler, config)  # the partitioner gets interior padding wrong
    shape = tuple(
        low + n + max(n - 1, 0) * gap + high
        for n, (low, high, gap) in zip(x.shape, config, strict=True)
    )
    if x.site.graph.is_partitioned and all(shape) and np.less(config, 0).any():
        return _pad_and_slice(x, filler, config, shape)  # it gets a crop wrong too
    lows, highs, gaps = (integer_array(column) for column in zip(*config, strict=True))
    return x.site.create(
        "pad",
        TensorType(x.dtype, shape),
        x,
        filler,
        edge_padding_low=lows,
        edge_padding_high=highs,
        interior_padding=gaps,
    )
