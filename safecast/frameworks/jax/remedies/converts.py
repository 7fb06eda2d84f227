"""Converts that take another road to the same, once-rounded value."""

from __future__ import annotations

from safecast.frameworks.jax.builder import Site, Tensor
from safecast.frameworks.jax.dtypes import bits, is_float, is_integer

# For an integer of at least 2**magnitude, the low bits to fold. From 14 to 24 bits remain:
# few enough for float32, and at least two more than any narrower float has.
_FOLDED_BITS = {24: 8, 32: 19, 43: 30, 54: 41}


def convert_through_float32(site: Site) -> None:
    """Exact: float32 holds every narrower float, and what it cannot hold is rounded to odd."""
    (source,), target = site.operands, site.result_type.dtype
    if is_float(target) and bits(target) < 32:
        site.replace(float32_rounded_to_odd(source).convert(target))
    elif is_float(source.dtype) and bits(source.dtype) < 32:
        site.replace(source.convert("float32").convert(target))


def float32_rounded_to_odd(x: Tensor) -> Tensor:
    """A float32 that rounds to any narrower float as `x` itself would."""
    if x.dtype == "float64":
        pattern = x.as_bits()
        x = _fold_into_sticky_bit(pattern, pattern.like(2**39 - 1)).bitcast("float64")
    elif is_integer(x.dtype) and bits(x.dtype) >= 32:
        magnitude = x.as_bits() if x.dtype.startswith("u") else x.apply("abs").as_bits()
        mask = magnitude.like(0)
        for least, folded in _FOLDED_BITS.items():
            if least < bits(x.dtype):
                mask = mask.unless(magnitude.compare("GE", 2**least), 2**folded - 1)
        x = _fold_into_sticky_bit(x.as_bits(), mask).bitcast(x.dtype)
    return x.convert("float32")


def _fold_into_sticky_bit(pattern: Tensor, mask: Tensor) -> Tensor:
    """Clears the masked low bits, and sets the next one if any of them was set."""
    return (pattern | ((pattern & mask) + mask)) & ~mask
