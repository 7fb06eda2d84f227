"""Ops written in terms of others that Inductor computes right, for where no kernel is to be called.

Each is traced into the graph, and is fused like any other.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from safecast.frameworks.torch.ir.calls import op_name
from safecast.frameworks.torch.private import Function, Operator


def formula_for(op: Operator, result: Any) -> Function | None:
    """For floats, if the op works on each element, or counts them."""
    name = op_name(op)
    is_known = name in _FORMULAS or name == "histc" or torch.Tag.pointwise in op.tags
    if not (is_known and torch.is_tensor(result) and result.is_floating_point()):
        return None

    def formula(*arguments: Any, **options: Any) -> Any:
        is_floor = name == "floor_divide" or options.get("rounding_mode") == "floor"
        if name in _FORMULAS and (name != "div" or is_floor):
            operands = (_as_tensor(x, result.dtype) for x in arguments)
            return _FORMULAS[name](*operands).to(result.dtype)
        wide = (x.double() if torch.is_tensor(x) else x for x in arguments)
        return op(*wide, **options).to(result.dtype)

    return formula


def _as_tensor(x: Any, dtype: torch.dtype) -> Any:
    """Halves are computed in float32, as by ATen."""
    wide = torch.promote_types(dtype, torch.float32)
    return (
        x.to(dtype).to(wide) if torch.is_tensor(x) else torch.full((), x, dtype=wide, device="cpu")
    )


def _fmod(a: Any, b: Any) -> Any:
    """Exact. In steps whose quotients stay finite; a step by infinity changes nothing."""
    steps = (700, 700) if a.dtype == torch.float64 else ()
    divisors = [b.double()]
    for bits in steps:
        divisors.append(divisors[-1] * 2.0**bits)
    return functools.reduce(torch.fmod, reversed(divisors), a.double())


def _is_past_zero(rest: Any, divisor: Any) -> Any:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _remainder(a: Any, b: Any) -> Any:
    rest = _fmod(a, b)
    return torch.where(_is_past_zero(rest, b), rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Any:
    if a.dtype == torch.float64:
        rest = _fmod(a, b)
        nearest = torch.where(b == 0, a / b, torch.round((a - rest) / b).copysign(a / b))
        return torch.where(_is_past_zero(rest, b), nearest - 1, nearest)
    # In float64 the quotient of two float32 never rounds up to a whole number below 2**29.
    # As in Python, inf // b is NaN, and -1 // inf is -1.
    dividend = torch.where((a.abs() == math.inf) & (b != 0), math.nan, a)
    return torch.floor(dividend.double() / b.double().clamp(-1e200, 1e200))


def _hyperbolic(name: str, x: Any) -> Any:
    wide = x.double()
    if x.dtype != torch.float64:
        return getattr(torch, name)(wide)
    root = torch.exp(x.abs() / 2)
    large = root / 2 * (root.copysign(x) if name == "sinh" else root)
    return torch.where(x.abs() > 700, large, getattr(torch, name)(x))


_FORMULAS: dict[str, Function] = {
    "cosh": functools.partial(_hyperbolic, "cosh"),
    "div": _floor_divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "sinh": functools.partial(_hyperbolic, "sinh"),
}


def rounded(x: Any) -> Any:
    """A half that Inductor holds in float32 with all its bits, rounded as a store would round it.

    Multiplying by 2**s + 1 and subtracting twice drops s bits, with ties to even (Veltkamp).
    """
    limits, wide = torch.finfo(x.dtype), x.float()
    size = wide.abs()
    is_large = size > 2.0**64  # else that product might overflow
    scaled = torch.where(is_large, wide * 2.0**-32, wide)
    product = scaled * (limits.eps * 2.0**23 + 1)
    kept = product - (product - scaled)
    kept = torch.where(is_large, kept * 2.0**32, kept)
    shift = 1.5 * limits.smallest_normal * limits.eps * 2.0**23  # its last place is the least half
    subnormal = ((wide + shift) - shift).copysign(wide)
    kept = torch.where(size < limits.smallest_normal, subnormal, kept)
    return torch.where((size == math.inf) | (kept.abs() > limits.max), wide * math.inf, kept).to(
        x.dtype
    )
