"""Makes bfloat16 values with integer arithmetic, for targets where no convert to it compiles."""

from __future__ import annotations

from safecast.frameworks.jax.guard.remedies.converts import float32_rounded_to_odd
from safecast.frameworks.jax.guard.remedies.widening import retype
from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.vocabulary import MOVEMENT


def bfloat16_by_bits(site: Site) -> None:
    """Exact: bfloat16 is the upper half of float32, and ops that only move it see its bits."""
    if site.name == "convert":
        (source,), target = site.operands, site.result_type.dtype
        single = _cast(source, "float32") if source.dtype == "bfloat16" else source
        if target == "bfloat16":
            single = float32_rounded_to_odd(single)
        site.replace(_cast(single, target))
    elif site.name in (*MOVEMENT, "select"):
        retype(site, lambda dtype: "uint16" if dtype == "bfloat16" else dtype, Tensor.bitcast)
    elif site.name != "next_after":  # works on bits already, and float32 has other neighbours
        retype(site, lambda dtype: "float32" if dtype == "bfloat16" else dtype, _cast)


def _cast(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == "bfloat16":
        return (x.as_bits().convert("uint32") << 16).bitcast("float32")
    if dtype != "bfloat16":
        return x.convert(dtype)
    pattern = x.as_bits()
    upper = pattern >> 16
    nearest_even = (pattern + 0x7FFF + (upper & 1)) >> 16
    return nearest_even.unless(x.is_nan(), upper | 0x40).convert("uint16").bitcast("bfloat16")
