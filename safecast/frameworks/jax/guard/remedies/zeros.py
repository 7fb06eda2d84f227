"""Puts back the sign that a zero lost."""

from __future__ import annotations

import math

from safecast.frameworks.jax.guard.remedies.barriers import disguise_operands
from safecast.frameworks.jax.guard.remedies.nans import choose_as_integers
from safecast.frameworks.jax.guard.remedies.reductions import plain_reducer
from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.dtypes import is_float
from safecast.frameworks.jax.ir.ops import name_of
from safecast.table import TensorType


def keep_zero_sign(site: Site) -> None:
    """Exact: -0 is the lesser zero, a sum that holds +0 is never -0, and a constant's zeros are as
    they were written."""
    op = plain_reducer(site.op) if site.op.regions else site.op
    if op is None or not is_float(site.result_type.dtype):
        return
    if name_of(op) in ("maximum", "minimum"):
        choose_as_integers(site, name_of(op))
    elif "true" in site.graph.attribute(op, "counts_from_negative_zero"):
        site.map_results(lambda _, x: x.unless(x.compare("EQ", 0), _hidden_negative_zero(x)))
    elif name_of(op) in ("add", "subtract") and _adds_positive_zero(site):
        site.map_results(lambda _, x: x.unless(x.compare("EQ", 0), x.apply("abs")))
    elif name_of(op) in ("add", "clamp", "subtract") and not site.op.regions:
        disguise_operands(site)
    elif name_of(op) == "add":  # XLA may drop the first value, which it takes for neutral
        first = site.operands[1]
        zero = first.unless(first.compare("NE", 0), 0).barrier()
        site.map_results(lambda _, x: x + zero.broadcast(x.shape, ()))


def _hidden_negative_zero(x: Tensor) -> Tensor:
    return x.site.full(TensorType(x.dtype, ()), -0.0).barrier().broadcast(x.shape, ())


def _adds_positive_zero(site: Site) -> bool:
    signs = (1, -1) if site.name == "subtract" else (1, 1)
    terms = zip(map(site.graph.constant, site.op.operands), signs, strict=False)
    return any(term == 0 and math.copysign(1, term) == sign for term, sign in terms)
