"""Puts back the NaN that a max or min reduction dropped."""

from __future__ import annotations

from jaxlib.mlir import ir

from safecast.frameworks.jax.builder import Site, Tensor
from safecast.frameworks.jax.dtypes import TensorType
from safecast.frameworks.jax.ops import attributes_of, body_ops, name_of


def keep_nan(site: Site) -> None:
    """Exact: the result is NaN just where an element that went into it is."""
    if [name_of(op) for op in body_ops(site.op.regions[0])[:-1]] in (["maximum"], ["minimum"]):
        has_nan = _sum_of_magnitudes(site).is_nan()
        site.map_results(lambda _, result: result.unless(has_nan, float("nan")))


def _sum_of_magnitudes(site: Site) -> Tensor:
    """NaN only if an element is: no two infinities cancel. It stays on the fast kernels."""
    dtype = "float64" if site.result_type.dtype == "float64" else "float32"
    magnitudes = [operand.convert(dtype).apply("abs") for operand in site.operands]
    result = TensorType(dtype, site.result_type.shape)
    total = site.create(site.name, result, *magnitudes, regions=1, **attributes_of(site.op))
    scalar = magnitudes[1].value.type
    block = ir.Block.create_at_start(total.value.owner.regions[0], [scalar, scalar])
    with site.building_in(block):
        left, right = (Tensor(site, argument) for argument in block.arguments)
        site.create_op("return", [], [(left + right).value])
    return total
