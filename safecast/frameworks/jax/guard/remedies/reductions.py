"""Keeps a reduction in one loop with the ops before it, outside YNNPACK.

A reduction that YNNPACK declines is split into a tree of windows, and that needs its operand in
memory. XLA leaves a reduction of two arrays whole, and fuses the ops before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.guard.remedies.barriers import fence
from safecast.frameworks.jax.ir.builder import Site, Tensor, integer_array, mlir_type
from safecast.frameworks.jax.ir.dtypes import bits, is_complex, is_float
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import body_ops, integers, name_of, producer
from safecast.frameworks.jax.vocabulary import ELEMENTWISE
from safecast.table import TensorType

FEW_ELEMENTS = 16
_PLAIN_REDUCERS = ("add", "and", "maximum", "minimum", "multiply", "or")
_LONGEST_UNSPLIT_AXIS = 32
_LEAST_EXPANSION = 8


def plain_reducer(op: ir.Operation) -> Any:
    """The one op of the body, if a library could take it; else None."""
    *computing, _ = body_ops(op.regions[0])
    is_plain = len(computing) == 1 and name_of(computing[0]) in _PLAIN_REDUCERS
    arguments = set(op.regions[0].blocks[0].arguments)
    return computing[0] if is_plain and set(computing[0].operands) == arguments else None


def inline_reducers(sites: Iterable[Site]) -> list[Site]:
    """Where a body only calls a function that is such an op, as XLA does. Gives the calls."""
    calls = []
    for site in sites:
        first = body_ops(site.op.regions[0])[0] if site.op.regions else site.op
        if name_of(first) == "call" and (op := plain_reducer(site.graph.callee(first))):
            call = site.at(first)
            call.replace(call.create(name_of(op), call.result_type, *call.operands))
            calls.append(call)
    return calls


def disguise_reducer(site: Site) -> None:
    """Keeps a reduction in XLA's own loop, as a library takes only a reducer of one op."""
    if (op := plain_reducer(site.op)) is None or is_complex(site.result_type.dtype):
        return
    if site.name == "reduce" and site.graph.is_partitioned:
        reduce_in_one_loop(site)  # across devices, XLA too takes only a reducer of one op
        return
    left, right = (Tensor(site, operand) for operand in op.operands)
    site.build_before(op)
    if is_float(left.dtype):
        # Rounds to float64, which changes nothing and takes no instruction.
        widths = {"exponent_bits": 11, "mantissa_bits": 52}
        attrs = {name: ir.Attribute.parse(f"{n} : i32") for name, n in widths.items()}
        op.operands[0] = site.create("reduce_precision", left.type, left, **attrs).value
    else:
        op.operands[0] = left.unless(left.compare("EQ", right), right).value


def pair_reduction(site: Site) -> None:
    """Exact. Across devices, XLA gathers the parts of a reduction of two arrays, whatever its
    reducer. So an idle second one goes along."""
    if len(site.operands) != 2:
        return
    x, start = (operand.value for operand in site.operands)
    types, axes = [site.op.results[0].type] * 2, site.op.attributes["dimensions"]
    paired = site.create_op("reduce", types, [x, x, start, start], regions=1, dimensions=axes)
    block = ir.Block.create_at_start(paired.regions[0], [start.type] * 4)
    left, idle, right, _ = block.arguments
    for old, new in zip(site.op.regions[0].blocks[0].arguments, (left, right), strict=True):
        old.replace_all_uses_with(new)
    *computing, returning = body_ops(site.op.regions[0])
    with site.building_in(block):
        end = site.create_op("return", [], [returning.operands[0], idle])
    for op in computing:
        op.move_before(end)
    both = site.create_op("optimization_barrier", types, list(paired.results))  # keeps it alive
    site.replace(Tensor(site, both.results[0]))


def reduce_in_one_loop(site: Site) -> None:
    """Replaces the op. A float sum runs in float64, since it has no tree to keep it accurate."""
    _lay_along_the_loop(site)
    x, is_rounding = site.operands[0], _is_rounding(site)
    wide = x.convert("float64") if is_rounding else x
    site.replace(_fused(site, wide, integers(site.op, "dimensions")).convert(x.dtype))


def keep_fused(site: Site) -> bool:
    """True if it replaced the op. Else that is left with little to do, or with all as before."""
    if not is_worth_fusing(site.graph, site.op):
        return False
    x, axis = site.operands[0], max(integers(site.op, "dimensions"))
    is_strided = runs_across_rows(site.op, x.shape) and not all(
        _is_expanded(site.graph, leaf) for leaf in cone(site.graph, x.value)[1]
    )
    # Short runs are unrolled, so that the loop goes along the rows. They also round little.
    runs = range(FEW_ELEMENTS, 3, -1) if is_strided else range(1024, 127, -1)
    run = next((n for n in runs if x.shape[axis] % n == 0), None)
    if run and (is_strided or _is_rounding(site)):
        _lay_along_the_loop(site)
        shape = (*x.shape[:axis], x.shape[axis] // run, run, *x.shape[axis + 1 :])
        site.set_operand(0, _fused(site, x.reshape(shape), [axis + 1]))
    elif not is_strided:
        reduce_in_one_loop(site)
        return True
    return False


def _is_rounding(site: Site) -> bool:
    reducer = name_of(plain_reducer(site.op))
    return is_float(site.result_type.dtype) and reducer in ("add", "multiply")


def _fused(site: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The site's reduction of `x`, with an array of false reduced alongside."""
    reducer = name_of(plain_reducer(site.op))
    inner = "float32" if is_float(x.dtype) and bits(x.dtype) < 32 else x.dtype
    flags, no = (site.full(TensorType("bool", shape), 0) for shape in (x.shape, ()))
    operands = [t.value for t in (x.convert(inner), flags, site.operands[1].convert(inner), no)]
    shape = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
    results = [mlir_type(TensorType(dtype, shape)) for dtype in (inner, "bool")]
    op = site.create_op("reduce", results, operands, regions=1, dimensions=integer_array(axes))
    block = ir.Block.create_at_start(op.regions[0], [value.type for value in operands[2:]] * 2)
    with site.building_in(block):
        a, a_flag, b, b_flag = (Tensor(site, argument) for argument in block.arguments)
        site.create_op("return", [], [a.apply(reducer, b).value, (a_flag | b_flag).value])
    total, never = (Tensor(site, result) for result in op.results)
    return total.unless(never, 0).convert(x.dtype)  # XLA drops a result that nothing uses


def runs_across_rows(op: ir.Operation, shape: tuple[int, ...]) -> bool:
    """Its neighbouring elements go to different results, so one loop for each is slow."""
    return math.prod(shape[max(integers(op, "dimensions"), default=-1) + 1 :]) > FEW_ELEMENTS


def is_worth_fusing(graph: Graph, op: ir.Operation) -> bool:
    """True for a plain reduction that XLA would split, of a value that need never be in memory."""
    if name_of(op) != "reduce" or len(op.results) > 1 or not plain_reducer(op):
        return False
    x = op.operands[0]
    dtype, shape = graph.type_of(x)
    return (
        not is_complex(dtype)
        and any(shape[axis] > _LONGEST_UNSPLIT_AXIS for axis in integers(op, "dimensions"))
        and sum(1 for _ in x.uses) == 1
        and bool(cone(graph, x)[0])
    )


def cone(graph: Graph, value: ir.Value) -> tuple[list[Any], list[Any]]:
    """The elementwise ops that compute a value, as far as they serve little else, and the values
    that they start from."""
    ops, leaves, pending, seen = [], [], [value], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        op = producer(value)
        if copies := graph.copies(value):
            pending += copies
        elif op is not None and name_of(op) in ELEMENTWISE and not _is_reduced_too(value, seen):
            ops.append(op)
            pending += op.operands
        else:
            leaves.append(value)
    return ops, leaves


def _is_reduced_too(value: ir.Value, seen: set[Any]) -> bool:
    """Stopping where another reduction's cone begins keeps all cones together linear."""
    return len(seen) > 1 and any(name_of(use.owner) == "reduce" for use in value.uses)


def _is_expanded(graph: Graph, value: ir.Value) -> bool:
    op, size = producer(value), graph.type_of(value).size
    if op is None or name_of(op) != "broadcast_in_dim":
        return size == 1 or (op is not None and name_of(op) in ("constant", "iota"))
    return graph.type_of(op.operands[0]).size * _LEAST_EXPANSION <= size


def _lay_along_the_loop(site: Site) -> None:
    """Stores the small arrays that were broadcast with the reduced axis last."""
    graph, x = site.graph, site.operands[0]
    if not runs_across_rows(site.op, x.shape):
        return
    axis = max(integers(site.op, "dimensions"))
    for leaf in cone(graph, x.value)[1]:
        op = producer(leaf)
        if op is None or name_of(op) != "broadcast_in_dim" or not _is_expanded(graph, leaf):
            continue
        source, places = Tensor(site, op.operands[0]), integers(op, "broadcast_dimensions")
        if axis not in places or graph.type_of(leaf).shape != x.shape:
            continue
        own = places.index(axis)
        if source.shape[own] > 1 and math.prod(source.shape[own + 1 :]) > 1:
            order = [*(n for n in range(len(places)) if n != own), own]
            site.build_before(op)
            op.operands[0] = fence(source.transpose(order)).value
            op.attributes["broadcast_dimensions"] = integer_array(places[n] for n in order)
    site.build_before(site.op)
