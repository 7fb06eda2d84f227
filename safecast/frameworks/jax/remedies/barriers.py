"""Hides ops from each other. Each of these is the identity, so all are exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.dtypes import is_complex, is_float
from safecast.frameworks.jax.ir.ops import body_ops, name_of
from safecast.table import TensorType

_PLAIN_REDUCERS = ("add", "and", "maximum", "minimum", "multiply", "or")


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


def disguise_reducer(site: Site) -> None:
    """Keeps a reduction in XLA's own loop, as a library takes only a reducer of one op."""
    *computing, _ = body_ops(site.op.regions[0])
    if len(computing) != 1 or name_of(computing[0]) not in _PLAIN_REDUCERS:
        return
    (op,) = computing
    left, right = (Tensor(site, operand) for operand in op.operands)
    site.build_before(op)
    if is_float(left.dtype):
        # Rounds to float64, which changes nothing and takes no instruction.
        widths = {"exponent_bits": 11, "mantissa_bits": 52}
        attrs = {name: ir.Attribute.parse(f"{n} : i32") for name, n in widths.items()}
        op.operands[0] = site.create("reduce_precision", left.type, left, **attrs).value
    elif not is_complex(left.dtype):
        op.operands[0] = left.unless(left.compare("EQ", right), right).value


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
