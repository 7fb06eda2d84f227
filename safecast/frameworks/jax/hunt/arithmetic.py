"""Moves that work on each element."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from safecast.frameworks.jax.hunt.draw import Draw
from safecast.frameworks.jax.hunt.tracing import Tracer
from safecast.frameworks.jax.ir.dtypes import is_complex, is_float, is_integer
from safecast.frameworks.jax.run.literals import numpy_dtype

_UNARY = {
    "bool": "bitwise_not",
    "integer": "neg neg abs abs sign bitwise_not bitwise_not population_count clz",
    "float": "neg neg abs abs abs sign floor ceil round is_finite exp exp log sqrt sqrt rsqrt tanh "
    "logistic log1p expm1 sin cos cbrt erf",
    "complex": "neg abs abs real imag conj exp sqrt log",
}
_BINARY = {
    "bool": "bitwise_and bitwise_or bitwise_xor max min",
    "integer": "add add add sub sub mul mul mul max min div rem bitwise_and bitwise_or bitwise_xor "
    "shift_left shift_right_logical shift_right_arithmetic",
    "float": "add add add sub sub mul mul mul div div div max max min min rem pow atan2 nextafter",
    "complex": "add sub mul mul div",
}
TESTS = (lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne)


def _kind(x: Tracer) -> str:
    kinds = {"integer": is_integer, "float": is_float, "complex": is_complex}
    return next((kind for kind, holds in kinds.items() if holds(x.dtype.name)), "bool")


def unary(draw: Draw, x: Tracer) -> Tracer:
    if draw.chance(0.15):
        return lax.integer_pow(x, draw.choice((2, 2, 2, 3, -1, -2)))
    return getattr(lax, draw.choice(_UNARY[_kind(x)].split()))(x)


def binary(draw: Draw, x: Tracer) -> Tracer:
    """The same op often comes twice, which is what simplifiers regroup."""
    names = _BINARY[_kind(x)].split()
    name = draw.choice(names)
    for _ in range(draw.choice((1, 1, 2))):
        other = draw.operand(x)
        x = getattr(lax, name)(*((x, other) if draw.chance(0.75) else (other, x)))
        name = name if draw.chance(0.7) else draw.choice(names)
    return x


def compare(draw: Draw, x: Tracer) -> Tracer:
    other = lax.full_like(x, 0) if draw.chance(0.35) else draw.operand(x)
    holds = draw.choice(TESTS)(*draw.sample([x, other], 2))
    if draw.chance(0.35):
        return holds
    return lax.select(holds, *draw.sample([draw.choice((x, other)), draw.operand(x)], 2))


def clamp(draw: Draw, x: Tracer) -> Tracer:
    low, high = draw.operand(x), draw.operand(x)
    x = lax.clamp(low, x, high) if draw.chance(0.7) else lax.min(lax.max(low, x), high)
    if draw.chance():
        x = draw.choice((lax.max, lax.min))(*draw.sample([x, draw.choice((low, high))], 2))
    return x


def convert(draw: Draw, x: Tracer) -> Tracer:
    dtype = draw.choice([*draw.dtypes, draw.any_dtype()])
    if dtype == x.dtype.name:
        raise ValueError(dtype)
    if is_complex(x.dtype.name) and not is_complex(dtype):
        x = lax.real(x)
    if draw.chance(0.12):
        return lax.bitcast_convert_type(x, numpy_dtype(dtype))
    y = lax.convert_element_type(x, numpy_dtype(dtype))
    is_round_trip = draw.chance(0.2) and not is_complex(dtype)
    return lax.convert_element_type(y, x.dtype) if is_round_trip else y


def disguise(draw: Draw, x: Tracer) -> Tracer:
    """What changes nothing, and what XLA removes before it looks for its patterns."""
    zero, one = lax.full_like(x, 0), lax.full_like(x, 1)
    ways = (
        lambda: lax.add(x, zero),
        lambda: lax.sub(x, zero),
        lambda: lax.mul(one, x),
        lambda: lax.div(x, one),
        lambda: lax.neg(lax.neg(x)),
        lambda: lax.max(x, x),
        lambda: lax.bitwise_or(x, zero),
        lambda: lax.select(lax.full(x.shape, True), x, zero),
        lambda: x.T.T,
        lambda: x.reshape(-1, 1).reshape(x.shape),
        lambda: jnp.flip(jnp.flip(x)),
        lambda: lax.concatenate([x, zero], 0)[: len(x)],
        lambda: lax.pad(x, np.zeros((), x.dtype), [(1, 0, 0)] * x.ndim)[(np.s_[1:],) * x.ndim],
        lambda: lax.dynamic_slice(x, [0] * x.ndim, x.shape),
        lambda: lax.dynamic_update_slice(zero, x, [0] * x.ndim),
        lambda: lax.broadcast(x, (2,))[0],
        lambda: x[None].max(0),
        lambda: lax.cond(True, lambda: x, lambda: zero),
        lambda: lax.fori_loop(0, 1, lambda _, __: x, zero),
    )
    return draw.choice(ways)()


def idle_fold(draw: Draw, x: Tracer) -> Tracer:
    """A product, convolution or sort over one element, which XLA turns into an elementwise op."""
    unit = lax.full((1, 1), draw.choice((1, 2)), x.dtype)
    ways = (
        lambda: (x[..., None] @ unit)[..., 0],
        lambda: lax.conv(x.reshape(1, 1, -1), unit[None], (1,), "VALID").reshape(x.shape),
        lambda: lax.sort(x[None], 0)[0],
    )
    return draw.choice(ways)()


def late_constant(draw: Draw, x: Tracer) -> Tracer:
    """Zeros or ones that XLA takes for data, and only LLVM works out."""
    test, limit = draw.choice(TESTS), lax.full_like(x, 0)
    join = draw.choice((lax.bitwise_xor, lax.bitwise_xor, lax.ne, lax.eq))
    return lax.convert_element_type(join(test(x, limit), test(x, limit)), x.dtype)
