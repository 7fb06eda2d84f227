"""Mends functions at the arguments where XLA's own formula fails."""

from __future__ import annotations

import math

from safecast.frameworks.jax.guard.remedies.barriers import operand_barrier
from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.dtypes import is_complex, is_float
from safecast.table import TensorType


def log1p_by_log(site: Site) -> None:
    """Below -1/3, rounding 1 + x costs the logarithm about one last place."""
    (x,) = site.operands
    if is_float(x.dtype):
        is_far, by_log = x.compare("LT", -1 / 3), (x + 1).apply("log")
        site.map_results(lambda _, result: result.unless(is_far, by_log))


def keep_infinity(site: Site, barrier: bool = False) -> None:
    """Exact: a complex number with an infinite part is infinitely large, whatever the other is."""
    if barrier:
        operand_barrier(site)
    (z,), real = site.operands, site.result_type
    if is_complex(z.dtype):

        def is_infinite(part: str) -> Tensor:
            size = site.create(part, TensorType(real.dtype, z.shape), z).apply("abs")
            return size.compare("EQ", math.inf)

        infinite = is_infinite("real") | is_infinite("imag")
        site.map_results(lambda _, result: result.unless(infinite, math.inf))
