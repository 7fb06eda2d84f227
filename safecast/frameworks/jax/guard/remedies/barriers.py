"""Hides ops from each other. Each of these is the identity, so all are exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.dtypes import is_float
from safecast.table import TensorType


def operand_barrier(site: Site, operands: Sequence[int] | None = None) -> None:
    _wrap_operands(site, operands, Tensor.barrier)


def result_barrier(site: Site) -> None:
    site.map_results(lambda _, result: result.barrier())


def operand_fence(site: Site, operands: Sequence[int] | None = None) -> None:
    _wrap_operands(site, operands, fence)


def update_from_memory(site: Site) -> None:
    """The update is computed whole before any of it is written."""
    operand_fence(site, [2 if site.name == "scatter" else 1])


def disguise_operands(site: Site, operands: Sequence[int] | None = None) -> None:
    _wrap_operands(site, operands, _disguise)


def isolate(site: Site) -> None:
    disguise_operands(site)
    site.map_results(lambda _, result: _disguise(result))


def round_result(site: Site) -> None:
    """LLVM cannot merge a product into a later addition across a select, so it is rounded."""
    site.map_results(lambda _, x: x.unless(x.is_nan(), math.nan) if is_float(x.dtype) else x)


def _wrap_operands(
    site: Site, positions: Sequence[int] | None, wrap: Callable[[Tensor], Tensor]
) -> None:
    for position, operand in enumerate(site.operands):
        if operand.dtype and (positions is None or position in positions):
            site.set_operand(position, wrap(operand))


def fence(x: Tensor) -> Tensor:
    """Forces `x` into memory, by carrying it through a loop that never runs.

    Up to 0.10.2 at least, XLA drops barriers just before it fuses. It never fuses across a loop,
    and by then it no longer removes loops.
    """
    site = x.site
    never = site.full(TensorType("bool", ()), 0).barrier()
    types = [never.value.type, x.value.type]
    loop = site.create_op("while", types, [never.value, x.value], regions=2)
    condition, body = (ir.Block.create_at_start(region, types) for region in loop.regions)
    with site.building_in(condition):
        site.create_op("return", [], [condition.arguments[0]])
    with site.building_in(body):
        carried = [Tensor(site, argument).barrier().value for argument in body.arguments]
        site.create_op("return", [], carried)
    return Tensor(site, loop.results[1])


def _disguise(x: Tensor) -> Tensor:
    """Selects `x` on a condition that the simplifier cannot see through.

    XLA's own loops still fuse across it, and YNNPACK's do not. The condition varies along an axis,
    or a broadcast `x` would still be known as a broadcast.
    """
    if x.type.size < 2:
        return x.barrier()
    site = x.site

    def hidden(dtype: str) -> Tensor:
        return site.full(TensorType(dtype, ()), 1).barrier().broadcast(x.shape, ())

    axis = next(axis for axis, length in enumerate(x.shape) if length > 1)
    position = site.iota(TensorType("int32", x.shape), axis)
    return x.unless(position.compare("EQ", hidden("int32").apply("negate")), hidden(x.dtype))
