"""Cheap tests that rule out a NaN among what a maximum or minimum reduces, on most calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.ops import attributes_of, name_of, producer
from safecast.table import TensorType

_LEAST_ELEMENTS = 2**16
_LEAST_EXPANSION = 8
_KEEPING_THE_BOUND = ("abs", "negate")
_POLYNOMIAL = (*_KEEPING_THE_BOUND, "add", "divide", "multiply", "subtract")
_MOST_OPS = 16


def suspect(site: Site) -> tuple[Tensor, Callable[[], Tensor]] | None:
    """A scalar that is true if the operand may hold NaN, and what builds that operand anew.

    Leaves the site building after its op. None if no test is cheaper than a second reduction.
    """
    x = site.operands[0]
    if site.name != "reduce" or site.graph.is_partitioned or x.type.size < _LEAST_ELEMENTS:
        return None
    if x.dtype != "float16" and (ops := _polynomial_of_dots(site, x.value)):
        site.build_after(site.op)
        bound = _bound(site, x.value, ops)
        is_bounded = site.create("is_finite", TensorType("bool", ()), bound + bound)
        return ~is_bounded, lambda: _copy(site, x.value, ops)
    is_argument = producer(x.value) is None and site.op.parent in site.graph.entry_points()
    if is_argument and x.dtype in ("float32", "float64"):
        site.build_after(site.op)
        # Without the barrier XLA takes the branch for cheap, and always runs it.
        return x.reduce("add", 0).is_nan(), x.barrier
    return None


def _polynomial_of_dots(site: Site, value: ir.Value) -> list[Any]:
    """The ops of a value that need never be in memory, since it serves the reduction alone and
    comes from dots of far smaller arrays. Empty for any other."""
    graph, ops, pending = site.graph, list[Any](), [value]
    while pending and len(ops) < _MOST_OPS:
        op = producer(value := pending.pop())
        if op is None or sum(1 for _ in value.uses) != 1:
            continue
        if name_of(op) == "dot_general":
            types = [graph.type_of(x) for x in op.operands]
            result = graph.type_of(value)
            is_expanding = sum(t.size for t in types) * _LEAST_EXPANSION <= result.size
            ops += [op] if is_expanding and {t.dtype for t in types} == {result.dtype} else []
        elif name_of(op) in _POLYNOMIAL:
            ops.append(op)
            pending += list(op.operands)[: 1 if name_of(op) == "divide" else 2]
    return ops if any(name_of(op) == "dot_general" for op in ops) else []


def _bound(site: Site, value: ir.Value, ops: list[Any], *, of_reciprocal: bool = False) -> Tensor:
    """No element is larger in size. It is not finite if an element may not be."""
    if (op := producer(value)) is not None and name_of(op) == "broadcast_in_dim":
        return _bound(site, op.operands[0], [], of_reciprocal=of_reciprocal)
    if op is None or op not in ops:
        x = Tensor(site, value)
        x = x.convert("float64" if x.dtype == "float64" else "float32").apply("abs")
        # Never under 1, or a product could hide that a factor has overflowed.
        return (x.like(1).apply("divide", x) + x if of_reciprocal else x).reduce("add", 0) + 1
    first = _bound(site, op.operands[0], ops)
    if name_of(op) in _KEEPING_THE_BOUND:
        return first
    second = _bound(site, op.operands[1], ops, of_reciprocal=name_of(op) == "divide")
    return first + second if name_of(op) in ("add", "subtract") else first * second


def _copy(site: Site, value: ir.Value, ops: list[Any]) -> Tensor:
    op = producer(value)
    if op is None or not (op in ops or name_of(op) == "broadcast_in_dim"):
        return Tensor(site, value)
    operands = (_copy(site, x, ops) for x in op.operands)
    return site.create(name_of(op), site.graph.type_of(value), *operands, **attributes_of(op))


def only_if(site: Site, condition: Tensor, flags: Callable[[], Tensor]) -> Tensor:
    """`flags()` for each of the site's results if the condition holds, and else false."""
    tensor = TensorType("bool", site.result_type.shape)
    never = site.full(tensor, 0)
    branch = site.create_op("if", [never.value.type], [condition.value], regions=2)
    builders: list[Callable[[], Tensor]] = [flags, lambda: never]
    for region, build in zip(branch.regions, builders, strict=True):
        with site.building_in(ir.Block.create_at_start(region, [])):
            site.create_op("return", [], [build().value])
    return Tensor(site, branch.results[0])
