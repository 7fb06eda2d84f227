"""Arithmetic on each element. It ignores declared shapes, so a scalar body runs on arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from safecast.frameworks.jax.ir.dtypes import bits
from safecast.frameworks.jax.run.judge import conversions
from safecast.frameworks.jax.run.judge.bounded import (
    Bounded,
    doubtful,
    is_inexact,
    is_representable,
    precision_of,
    rounded,
    rounded_once,
    rounded_unless_exact,
    settled,
    wrapped,
)
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import Op

Function = Callable[..., Any]

# Library functions are approximations: in units of float32's (or float64's) last place.
_APPROXIMATION_ULPS = 32
_SPECIAL_ULPS = 1024

SMOOTH: Mapping[str, Function] = {
    "acos": np.arccos, "acosh": np.arccosh, "asin": np.arcsin, "asinh": np.arcsinh,
    "atan": np.arctan, "atan2": np.arctan2, "atanh": np.arctanh, "cbrt": np.cbrt, "cosh": np.cosh,
    "cosine": np.cos, "exponential": np.exp, "exponential_minus_one": np.expm1, "log": np.log,
    "log_plus_one": np.log1p, "logistic": lambda x: 1 / (1 + np.exp(-x)), "power": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x), "sine": np.sin, "sinh": np.sinh, "sqrt": np.sqrt,
    "tan": np.tan, "tanh": np.tanh, "exp2": np.exp2, "log2": np.log2,
}  # fmt: skip
SPECIAL: Mapping[str, str] = {
    "bessel_i1e": "i1e", "digamma": "digamma", "erf": "erf", "erf_inv": "erfinv", "erfc": "erfc",
    "lgamma": "gammaln", "polygamma": "polygamma", "zeta": "zeta",
}  # fmt: skip
"""With their names in scipy.special."""
_NOT_MONOTONIC = ("atan2", "bessel_i1e", "cosh", "digamma", "lgamma", "polygamma", "tan", "zeta")
_GROWS_WITH_ARGUMENT = (
    "cosh",
    "erfc",
    "exp2",
    "exponential",
    "exponential_minus_one",
    "logistic",
    "power",
    "sinh",
)
_CANCELS_NEAR_ZEROS = ("acos", "acosh", "cosine", "digamma", "lgamma", "sine", "tan")
# Those judged on complex numbers, each with the size beyond which an inner step may overflow.
_ANALYTIC = {
    **dict.fromkeys(("log", "log_plus_one", "rsqrt", "sqrt"), 1e15),
    **dict.fromkeys(("cosine", "exponential_minus_one", "logistic", "sine", "tan", "tanh"), 20),
}

STEPS: Mapping[str, Function] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_nearest_afz": lambda x: np.copysign(np.trunc(x) + np.trunc(2 * np.modf(x)[0]), x),
    "round_nearest_even": np.rint,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
}
_NEVER_ROUNDS: Mapping[str, Function] = {
    "abs": np.abs, "complex": lambda real, imag: _complex(real, imag), "imag": np.imag,
    "maximum": lambda a, b: _chosen(a, b, 1), "minimum": lambda a, b: _chosen(a, b, -1),
    "negate": np.negative, "real": np.real,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}  # fmt: skip
_BITWISE: Mapping[str, Function] = {
    **_NEVER_ROUNDS, "add": np.add, "and": np.bitwise_and, "multiply": np.multiply,
    "not": np.invert, "or": np.bitwise_or, "sign": np.sign, "square": np.square,
    "subtract": np.subtract, "xor": np.bitwise_xor,
}  # fmt: skip


def evaluate(op: Op, args: list[Bounded]) -> Bounded:
    """Raises NotImplementedError for a combination of op and dtype that is not covered."""
    name, dtype = op.name, op.results[0].type.dtype
    if name in conversions.RULES:
        return conversions.RULES[name](op, *args)
    if not is_inexact(op.operands[0].type.dtype):
        return _integer(name, dtype, args)
    is_complex = args[0].value.dtype.kind == "c"
    if name == "abs" and is_complex:
        return rounded(np.abs(args[0].value), args[0].radius, dtype, 8)
    if name == "negate" and "e8m0" in dtype:  # it has no sign
        return rounded(-args[0].value, args[0].radius, dtype)
    if name in _NEVER_ROUNDS and not (is_complex and len(args) > 1):
        radii = [arg.radius for arg in args if arg.radius is not None]
        return settled(
            _NEVER_ROUNDS[name](*(arg.value for arg in args)),
            sum(radii) if name == "complex" else _largest(radii),
        )
    if name in ("add", "subtract"):
        return _sum(np.add if name == "add" else np.subtract, dtype, *args)
    if name in ("multiply", "square"):
        return _product(dtype, args[0], args[-1])
    if name == "fma":
        return _sum(np.add, dtype, _product(dtype, args[0], args[1]), args[2])
    if name == "divide":
        return _quotient(dtype, *args)
    if is_complex:
        if name == "exponential":
            value = np.exp(args[0].value)
            return rounded(
                value, np.abs(value) * np.expm1(args[0].slack), dtype, _APPROXIMATION_ULPS
            )
        if name in _ANALYTIC:
            return _analytic(name, dtype, *args)
        raise NotImplementedError
    if name in STEPS:
        value = STEPS[name](args[0].value)
        # As with any overflow, excess precision decides: float8_e3m4 ends at 15.5.
        overflows = np.isfinite(value) & (np.abs(value) > precision_of(dtype).largest)
        return settled(value, _spread(STEPS[name], value, args)).unknown_where(overflows)
    if name == "remainder":
        rest = np.asarray(np.fmod(args[0].value, args[1].value))
        is_lacking = ~is_representable(rest, op.results[0].type.dtype)  # a zero or a NaN may be
        return Bounded(rest).unknown_where(doubtful(*args) | (is_lacking & ~(abs(rest) > 0)))
    if name in SMOOTH:
        return smooth(op, SMOOTH[name], args)
    if name in SPECIAL:
        return _special(op, args)
    raise NotImplementedError


def _special(op: Op, args: list[Bounded]) -> Bounded:
    import scipy.special  # slow to import

    result = smooth(op, getattr(scipy.special, SPECIAL[op.name]), args)
    if op.name in ("digamma", "polygamma", "zeta"):
        # Libraries differ on what these give at their poles, and lose all digits near them.
        is_defined = (args[-1].value > 0) & np.isfinite(result.value)
        if op.name == "polygamma":
            is_defined &= args[0].value % 1 == 0
        return _between_poles(op, args, result.unknown_where(~is_defined))
    return result


def _between_poles(op: Op, args: list[Bounded], result: Bounded) -> Bounded:
    """Away from the poles of negative numbers, the first two digits must be right all the same."""
    order, x = args[0].value if op.name == "polygamma" else 0, args[-1]
    is_away = (x.value < 0) & (x.value > -1e3) & (np.abs(x.value - np.rint(x.value)) > 0.1)
    is_away &= (x.slack < 1e-4) & np.isin(order, range(5))
    if op.name == "zeta" or bits(op.results[0].type.dtype) < 32 or not is_away.any():
        return result
    radius = 0.01 * (np.abs(result.value) + 4.0**order)  # the terms of two poles may cancel
    return Bounded(result.value, np.where(is_away, radius, result.slack))


def _largest(radii: list[Array]) -> Any:
    return functools.reduce(np.maximum, radii) if radii else None


def _chosen(a: Array, b: Array, side: int) -> Array:
    """The greater for side 1, and else the lesser. -0 is the lesser zero; NumPy gives either."""
    chosen: Array = (np.maximum if side == 1 else np.minimum)(a, b)
    if chosen.dtype.kind != "f":
        return chosen
    return np.where((a == 0) & (b == 0), side * (side * a + side * b), chosen)


def _complex(real: Array, imag: Array) -> Array:
    return np.stack(np.broadcast_arrays(real, imag), -1).view(np.complex128)[..., 0]


def _sum(combine: Function, dtype: str, a: Bounded, b: Bounded) -> Bounded:
    value = combine(a.value, b.value)
    uniform = [x for x in (a, b) if x.value.size and not any(x.value.strides)]
    shift = max((float(abs(x.value.flat[0])) for x in uniform), default=0.0)
    shift = shift if np.isfinite(shift) else 0.0
    earlier = max(a.shift, b.shift) if shift else 0.0
    radii = [x.radius for x in (a, b) if x.radius is not None]
    eps = precision_of(dtype).eps
    if earlier and (earlier % 1 or shift % 1 or (earlier + shift) * eps > 1):
        radii.append(np.asarray(eps * (earlier + shift)))
    result = (
        rounded(value, sum(radii[1:], radii[0]), dtype)
        if radii
        else rounded_unless_exact(value, dtype)
    )
    return replace(result, shift=shift + earlier)


def _product(dtype: str, a: Bounded, b: Bounded) -> Bounded:
    value, is_complex = a.value * b.value, dtype.startswith("complex")
    if a.radius is None and b.radius is None and not is_complex:
        return rounded_unless_exact(value, dtype)
    carried: Any = 0.0 if a.radius is None else a.radius * np.abs(b.value)
    if b.radius is not None:
        carried = carried + b.radius * (np.abs(a.value) + a.slack)
    return rounded(value, _unless_nan(carried, a, b), dtype, 4 if is_complex else 1)


def _quotient(dtype: str, a: Bounded, b: Bounded) -> Bounded:
    value, carried = a.value / b.value, None
    if b.radius is not None:
        least = np.maximum(np.abs(b.value) - b.radius, 0)
        carried = _unless_nan((a.slack + np.abs(value) * b.radius) / least, a, b)
    elif a.radius is not None:
        carried = _unless_nan(a.radius / np.abs(b.value), a, b)
    # Two roundings, as XLA may multiply by the reciprocal.
    return rounded(value, carried, dtype, 8 if dtype.startswith("complex") else 2)


def _unless_nan(carried: Any, *args: Bounded) -> Any:
    """A NaN operand gives NaN, however vague the other is."""
    if np.isnan(np.max(carried, initial=0)):
        for arg in args:
            carried = np.where(np.isnan(arg.value) & (arg.slack < np.inf), 0, carried)
    return carried


def _spread(function: Function, value: Array, args: list[Bounded]) -> Array | None:
    """How far a monotonic function moves between the corners of its operands' ranges."""
    if all(arg.radius is None for arg in args):
        return None
    ends = [
        [a.value] if a.radius is None else [a.value - a.radius, a.value + a.radius] for a in args
    ]
    spread: Any = 0.0
    for corner in itertools.product(*ends):
        there = function(*corner)
        gap = np.abs(there - value)
        if np.isnan(np.max(gap, initial=0)):
            gap = np.where((there == value) | (np.isnan(there) & np.isnan(value)), 0, gap)
        spread = np.maximum(spread, gap)
    for arg in args:  # it may be NaN, or anything
        if arg.radius is not None and np.max(arg.radius, initial=0) == np.inf:
            spread = np.where(arg.radius == np.inf, np.inf, spread)
    return np.asarray(spread)


def smooth(op: Op, function: Function, args: list[Bounded]) -> Bounded:
    name, dtype, x = op.name, op.results[0].type.dtype, args[0]
    value = function(*(arg.value for arg in args))
    carried = x.radius if name in ("sine", "cosine") else _spread(function, value, args)
    working_eps = min(precision_of(dtype).eps, precision_of("float32").eps)
    error: Any = (_SPECIAL_ULPS if name in SPECIAL else _APPROXIMATION_ULPS) * working_eps
    if name in _CANCELS_NEAR_ZEROS:
        carried = error + (0 if carried is None else carried)
    if name in _GROWS_WITH_ARGUMENT:  # as a product of powers may become one power of a sum
        error = error + 2 * working_eps * np.abs(
            np.nan_to_num(np.log(np.abs(value)), posinf=0, neginf=0)
        )
    result = rounded(
        value, carried, dtype, (3 if name == "logistic" else 1) + error / precision_of(dtype).eps
    )
    if name == "sqrt" and x.radius is None:
        result = rounded_once(result, dtype, error)
    if name in _NOT_MONOTONIC or name == "power":  # the corners say nothing of a pole between them
        share = 1 if name == "power" else 0.01
        result = result.unknown_where(x.slack > share * np.abs(x.value))
    if name == "power":  # rounding may make the exponent whole
        result = result.unknown_where((x.value < 0) & (args[1].slack > 0))
    return result


def _analytic(name: str, dtype: str, z: Bounded) -> Bounded:
    """Such a function moves furthest on the rim of a disc. A branch cut shows there as a jump."""
    function, size, eps = SMOOTH[name], np.abs(z.value), precision_of(dtype).eps
    value, reach = function(z.value), z.slack + 4 * eps * size
    rim = (z.value + reach * np.exp(2j * np.pi * step / 8) for step in range(8))
    spread = functools.reduce(np.maximum, (np.abs(function(point) - value) for point in rim))
    cancels = 0 if name in ("rsqrt", "sqrt") else _SPECIAL_ULPS * eps
    is_tame = (size > 1e-15) & (size < _ANALYTIC[name]) & (reach < 0.01 * np.minimum(size, 1e3))
    is_tame &= 2 * spread < 0.1 * (np.abs(value) + cancels)  # else a pole or a cut is near
    return rounded(value, 2 * spread + cancels, dtype, _SPECIAL_ULPS).unknown_where(~is_tame)


def _integer(name: str, dtype: str, args: list[Bounded]) -> Bounded:
    values, width, doubt = [arg.value for arg in args], bits(dtype), doubtful(*args)
    x, y = values[0], values[-1]
    if name in _BITWISE:
        result = _BITWISE[name](*values)
    elif name in ("divide", "remainder"):
        is_open = (y == 0) | (
            (y == -1) & (x == -(2 ** (width - 1))) if x.dtype.kind == "i" else False
        )
        y = np.where(is_open, np.ones_like(y), y)
        rest, doubt = np.fmod(x, y), doubt | is_open
        result = rest if name == "remainder" else (x - rest) // y
    elif name == "power":
        result, doubt = np.power(x, np.maximum(y, np.zeros_like(y))), doubt | (y < 0)
    else:
        result = _on_bits(name, dtype, x, y)
    return Bounded(wrapped(result, dtype)).unknown_where(doubt)


def _on_bits(name: str, dtype: str, x: Array, y: Array) -> Any:
    width, unsigned = bits(dtype), f"uint{bits(dtype)}"
    x, y = wrapped(x, unsigned), wrapped(y, unsigned)
    amount = np.minimum(y, y.dtype.type(width - 1))
    if name == "shift_right_arithmetic":
        signed = wrapped(x, f"int{width}")
        return signed >> amount.astype(signed.dtype)
    if name in ("shift_left", "shift_right_logical"):
        return (x << amount if name == "shift_left" else x >> amount) * (y < width)
    shifted = (x >> x.dtype.type(place) for place in range(width))
    if name == "popcnt":
        return sum(part & x.dtype.type(1) for part in shifted)
    if name == "count_leading_zeros":
        return sum((part == 0).astype(np.uint8) for part in shifted)
    raise NotImplementedError


NAMES = frozenset({
    *conversions.RULES, *_BITWISE, *SMOOTH, *SPECIAL, *STEPS, "count_leading_zeros", "divide",
    "fma", "popcnt", "remainder", "shift_left", "shift_right_arithmetic", "shift_right_logical",
})  # fmt: skip
