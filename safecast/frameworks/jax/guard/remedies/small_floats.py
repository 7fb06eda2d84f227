"""Ops on float formats that XLA mistakes for IEEE ones."""

from __future__ import annotations

import ml_dtypes

from safecast.frameworks.jax.guard.remedies.converts import float32_rounded_to_odd
from safecast.frameworks.jax.guard.remedies.widening import retype
from safecast.frameworks.jax.ir.builder import Site, Tensor

_NAN_BITS = {
    "float8_e4m3b11fnuz": 0x80,
    "float8_e4m3fnuz": 0x80,
    "float8_e5m2fnuz": 0x80,
    "float8_e8m0fnu": 0xFF,
}


def next_after_by_bits(site: Site) -> None:
    """Exact: these formats have one zero at most and one NaN, so their values can be counted."""
    dtype = site.result_type.dtype
    if dtype not in _NAN_BITS:
        return
    nan = _NAN_BITS[dtype]

    def swap_bits_and_rank(n: Tensor, negative: Tensor) -> Tensor:
        return n if nan == 0xFF else n.unless(negative, n.like(0x80) - n)

    start, goal = (operand.as_bits().convert("int32") for operand in site.operands)
    here, there = (swap_bits_and_rank(n, n.compare("GT", 0x80)) for n in (start, goal))
    rank = here + (there - here).apply("sign")
    pattern = swap_bits_and_rank(rank, rank.compare("LT", 0))
    is_nan = start.compare("EQ", nan) | goal.compare("EQ", nan)
    site.replace(pattern.unless(is_nan, nan).convert("uint8").bitcast(dtype))


def unsigned_underflow(site: Site) -> None:
    """Exact: in a format without -0, all that is at most half the least number rounds to +0."""
    dtype = site.result_type.dtype
    if not dtype.endswith("fnuz"):
        return
    half = float(ml_dtypes.finfo(dtype).smallest_subnormal) / 2

    def cast(x: Tensor, target: str) -> Tensor:
        if target == dtype:
            x = float32_rounded_to_odd(x)
            x = x.unless(x.apply("abs").compare("LE", half), 0)
        return x.convert(target)

    if site.name == "convert":
        site.replace(cast(site.operands[0], dtype))
    else:
        retype(site, lambda name: "float32" if name == dtype else name, cast)
