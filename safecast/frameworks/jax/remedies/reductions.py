"""Keeps a reduction in one loop with the ops before it, outside YNNPACK.

A reduction that YNNPACK declines is split into a tree of windows, and that needs its operand in
memory. XLA leaves a reduction of two arrays whole, and fuses the ops before it.
"""

from __future__ import annotations

import math
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.builder import Site, Tensor, integer_array, mlir_type
from safecast.frameworks.jax.ir.dtypes import bits, is_complex, is_float
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import body_ops, integers, name_of, producer
from safecast.frameworks.jax.remedies.barriers import fence
from safecast.frameworks.jax.vocabulary import ELEMENTWISE
from safecast.table import TensorType

FEW_ELEMENTS = 16
_PLAIN_REDUCERS = ("add", "and", "maximum", "minimum", "multiply", "or")
_LONGEST_UNSPLIT_AXIS = 32
_LEAST_EXPANSION = 8


def plain_reducer(op: Any) -> Any:
    """The one op of the body, if a library could take it; else None."""
    *computing, _ = body_ops(op.regions[0])
    is_plain = len(computing) == 1 and name_of(computing[0]) in _PLAIN_REDUCERS
    arguments = set(op.regions[0].blocks[0].arguments)
    return computing[0] if is_plain and set(computing[0].operands) == arguments else None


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


def reduce_in_one_loop(site: Site) -> None:
    """Reduces an array of false alongside. A float sum runs in float64, since it has no tree."""
    reducer, (x, start) = name_of(plain_reducer(site.op)), site.operands
    dtype, shape = site.result_type
    inner = dtype
    if is_float(dtype):
        inner = "float64" if reducer in ("add", "multiply") or bits(dtype) == 64 else "float32"
    _lay_along_the_loop(site)
    flags, no = (site.full(TensorType("bool", s), 0) for s in (x.shape, ()))
    operands = [t.value for t in (x.convert(inner), flags, start.convert(inner), no)]
    results = [mlir_type(TensorType(each, shape)) for each in (inner, "bool")]
    axes = site.op.attributes["dimensions"]
    op = site.create_op("reduce", results, operands, regions=1, dimensions=axes)
    block = ir.Block.create_at_start(op.regions[0], [value.type for value in operands[2:]] * 2)
    with site.building_in(block):
        a, a_flag, b, b_flag = (Tensor(site, argument) for argument in block.arguments)
        site.create_op("return", [], [a.apply(reducer, b).value, (a_flag | b_flag).value])
    total, never = (Tensor(site, result) for result in op.results)
    site.replace(total.unless(never, 0).convert(dtype))  # XLA drops a result that nothing uses


def is_split(op: Any, shape: tuple[int, ...]) -> bool:
    return any(shape[axis] > _LONGEST_UNSPLIT_AXIS for axis in integers(op, "dimensions"))


def runs_across_rows(op: Any, shape: tuple[int, ...]) -> bool:
    """Its neighbouring elements go to different results, so one loop for each is slow."""
    return math.prod(shape[max(integers(op, "dimensions"), default=-1) + 1 :]) > FEW_ELEMENTS


def is_worth_one_loop(graph: Graph, op: Any) -> bool:
    """True if its operand need never be in memory, and one loop reads its inputs at speed."""
    (x, _), shape = op.operands, graph.type_of(op.operands[0]).shape
    ops, leaves = cone(graph, x)
    if not ops or not is_split(op, shape) or sum(1 for _ in x.uses) > 1:
        return False
    return not runs_across_rows(op, shape) or all(_is_expanded(graph, leaf) for leaf in leaves)


def cone(graph: Graph, value: Any) -> tuple[list[Any], list[Any]]:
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


def _is_reduced_too(value: Any, seen: set[Any]) -> bool:
    """Stopping where another reduction's cone begins keeps all cones together linear."""
    return len(seen) > 1 and any(name_of(use.owner) == "reduce" for use in value.uses)


def _is_expanded(graph: Graph, value: Any) -> bool:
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
