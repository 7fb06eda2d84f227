"""Ops on float formats that XLA mistakes for IEEE ones."""

from __future__ import annotations

from safecast.frameworks.jax.builder import Site, Tensor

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
