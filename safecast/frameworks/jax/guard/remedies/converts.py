"""Converts that take another road to the same, once-rounded value."""

from __future__ import annotations

from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.dtypes import bits, is_float, is_integer

# For an integer of at least 2**magnitude, the low bits to fold. From 14 to 24 bits remain:
# few enough for float32, and at least two more than any narrower float has.
_FOLDED_BITS = {24: 8, 32: 19, 43: 30, 54: 41}


def convert_through_float32(site: Site) -> None:
    """Exact: float32 holds every narrower float, and what it cannot hold is rounded to odd."""
    target = site.result_type.dtype
    if site.name == "convert":
        site.replace(_converted(site.operands[0], target))
    elif is_float(target):  # XLA would insert these converts itself, out of our reach
        for position, operand in enumerate(site.operands):
            if not is_float(operand.dtype):
                site.set_operand(position, _converted(operand, target))


def _converted(x: Tensor, target: str) -> Tensor:
    if is_float(target) and bits(target) < 32:
        x = float32_rounded_to_odd(x)
        if bits(target) <= 8:  # XLA may go on through float16, so leave it 7 bits to hold
            pattern = x.as_bits()
            x = _fold_into_sticky_bit(pattern, pattern.like(2**17 - 1)).bitcast("float32")
    elif is_float(x.dtype) and bits(x.dtype) < 32:
        x = x.convert("float32")
    return x.convert(target)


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
