"""The right answer of casts and of the other elementwise ops.

Float ops are computed in float64 and rounded. For add, sub, mul, div and sqrt that equals one
rounding, since 53 bits are more than twice the 24 of the next widest format, plus two. For
float64 itself the host's IEEE arithmetic is the answer.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from safecast.conformance.reference.expected import Expected
from safecast.conformance.reference.formats import BOOL, FLOAT32, FLOAT64, Array, Format

# isclose's tolerances. They are wide, so that 8-bit formats have close pairs that are not equal.
RTOL, ATOL = 0.125, 0.5

Rule = Callable[..., Expected]


@dataclass(frozen=True)
class Arithmetic:
    """`on_integers` and `on_floats` take the format, then the wide operands."""

    arity: int
    on_integers: Rule | None
    on_floats: Rule | None
    takes_bool: bool = False
    takes_unsigned: bool = True

    def takes(self, format: Format) -> bool:
        if format.is_float:
            return self.on_floats is not None
        allowed = {"bool": self.takes_bool, "uint": self.takes_unsigned}.get(format.kind, True)
        return allowed and self.on_integers is not None


def apply(name: str, format: Format, *operands: Array) -> Expected:
    op = OPS[name]
    rule = op.on_floats if format.is_float else op.on_integers
    assert rule is not None
    return _allowing_flushes(lambda *values: rule(format, *values), format, operands)


def convert(source: Format, target: Format, values: Array) -> Expected:
    return _allowing_flushes(lambda x: _convert(source, target, x), source, (values,))


def _convert(source: Format, target: Format, x: Array) -> Expected:
    if target is BOOL:
        return Expected.exactly(BOOL, x != 0)
    if target.is_float:
        if not source.is_float:
            x = x.astype(np.float64) if target is FLOAT64 else _to_odd_float64(x)
        expected = _rounded(target, x)
        inexact = (expected.want != x) | (target is FLOAT64 and source.bits == 64)
        return replace(expected, rounded=inexact)
    if not source.is_float:
        return Expected.exactly(target, target.wrap(x))
    whole = np.trunc(x)
    fits = (whole >= float(target.min)) & (whole < float(target.max + 1))
    return Expected.exactly(target, np.where(fits, whole, 0), open=~fits)


def _to_odd_float64(integers: Array) -> Array:
    """Folds the bits that float64 may lack into a sticky bit, so only the later rounding counts."""
    magnitude = np.abs(integers).astype(np.uint64)
    low = magnitude & np.uint64(0x7FF)
    sticky = (magnitude - low) | np.where(low != 0, np.uint64(0x800), np.uint64(0))
    folded = np.where(magnitude >= np.uint64(2**53), sticky, magnitude).astype(np.float64)
    return np.where(integers < 0, -folded, folded)


def _rounded(format: Format, exact: Array) -> Expected:
    want = format.round(exact)
    tiny = format.is_subnormal(exact)
    if format is FLOAT64:  # `exact` is rounded already, perhaps up from a subnormal
        tiny |= np.abs(exact) == 2.0**format.min_exponent
    open = ~format.holds(want) | (tiny & _hardware_flushes(format))
    also = [np.where(tiny, 0.0, want)]
    if format.mantissa_bits == 0:
        also.append(np.where(exact == want * 0.75, want / 2, want))
    return Expected(format, want, open, tuple(also), tiny, np.ones(want.shape, bool))


def _hardware_flushes(format: Format) -> bool:
    """With flush-to-zero set, a subnormal is zero to some instructions and not to others."""
    return format.min_exponent <= FLOAT32.min_exponent


def _allowing_flushes(rule: Rule, format: Format, operands: tuple[Array, ...]) -> Expected:
    with np.errstate(all="ignore"):
        strict = rule(*operands)
        if not format.is_float:
            return strict
        masks = [format.is_subnormal(x) for x in operands]
        tiny = np.any(masks, axis=0)
        if _hardware_flushes(format):
            return replace(strict, open=strict.open | tiny)
        flushed = rule(*(np.where(m, x * 0, x) for m, x in zip(masks, operands, strict=True)))
    return replace(strict, also=(*strict.also, flushed.want))


def _wrapping(function: Callable[..., Array]) -> Rule:
    return lambda format, *x: Expected.exactly(format, format.wrap(function(*x)))


def _rounding(function: Callable[..., Array]) -> Rule:
    return lambda format, *x: _rounded(format, function(*x))


def _exact(function: Callable[..., Array]) -> Rule:
    def rule(format: Format, *x: Array) -> Expected:
        expected = _rounded(format, function(*x))
        return replace(expected, rounded=~expected.rounded)

    return rule


def _predicate(function: Callable[..., Array]) -> Rule:
    return lambda format, *x: Expected.exactly(BOOL, function(*x))


def _division(remainder: bool) -> Rule:
    def rule(format: Format, a: Array, b: Array) -> Expected:
        undefined = b == 0
        if format.kind == "int":
            undefined |= (a == format.min) & (b == -1)
        b = np.where(undefined, np.ones_like(b), b)
        rest = np.fmod(a, b)
        return Expected.exactly(format, rest if remainder else (a - rest) // b, undefined)

    return rule


def _shift(function: Callable[[Array, Array], Array], arithmetic: bool = False) -> Rule:
    """An amount is unsigned, and one past the width shifts every bit out."""

    def rule(format: Format, a: Array, b: Array) -> Expected:
        bits, amount = format.to_bits(a), format.to_bits(b)
        negative = (bits >> np.uint64(format.bits - 1) == 1) & arithmetic
        fill = format.to_bits(np.where(negative, -1, 0))
        shifted = function(bits ^ fill, amount & np.uint64(63)) * (amount < format.bits)
        return Expected.exactly(format, format.wrap(shifted ^ fill))

    return rule


def _population_count(format: Format, x: Array) -> Expected:
    bits = format.to_bits(x)
    ones = [(bits >> np.uint64(place)) & np.uint64(1) for place in range(format.bits)]
    return Expected.exactly(format, format.wrap(np.sum(ones, axis=0)))


def _leading_zeros(format: Format, x: Array) -> Expected:
    bits = format.to_bits(x)
    empty = [bits >> np.uint64(place) == 0 for place in range(format.bits)]
    return Expected.exactly(format, format.wrap(np.sum(empty, axis=0)))


def _maximum(a: Array, b: Array) -> Array:
    """IEEE 754's maximum: NaN wins, and +0 is above -0."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _next_after(format: Format, a: Array, b: Array) -> Expected:
    moved = np.where(np.isinf(a), np.copysign(format.max, a), format.step(a, b > a))
    unordered = np.isnan(a) | np.isnan(b)
    return _exact(np.select)(format, [unordered, a == b], [np.nan, b], moved)


def _is_close(format: Format, a: Array, b: Array) -> Expected:
    """|a - b| <= ATOL + RTOL * |b|; open where rounding or flushing any step changes the answer."""
    if not format.is_float:
        single, double = (
            _is_close(via, *(_convert(format, via, x).want for x in (a, b)))
            for via in (FLOAT32, FLOAT64)
        )
        return replace(double, open=single.open | double.open | (single.want != double.want))
    answers, undefined = [], _rounded(format, RTOL * np.abs(b)).open & (not format.has_zero)
    roundings: tuple[Callable[[Array], Array], ...] = (np.asarray, format.round)
    for gap, product, total in itertools.product(roundings, repeat=3):
        distance = gap(a - b)
        bound = total(ATOL + product(product(np.array(RTOL)) * np.abs(b)))
        undefined |= ~format.holds(format.round(distance)) | ~format.holds(format.round(bound))
        answers.append((a == b) | (np.isfinite(b) & (np.abs(distance) <= bound)))
    disputed = np.any(answers, axis=0) != np.all(answers, axis=0)
    return Expected.exactly(BOOL, answers[0], (disputed | undefined) & (a != b))


def _comparison(function: Callable[..., Array]) -> Arithmetic:
    return Arithmetic(2, _predicate(function), _predicate(function), takes_bool=True)


OPS = {
    "add": Arithmetic(2, _wrapping(np.add), _rounding(np.add)),
    "sub": Arithmetic(2, _wrapping(np.subtract), _rounding(np.subtract)),
    "mul": Arithmetic(2, _wrapping(np.multiply), _rounding(np.multiply)),
    "div": Arithmetic(2, _division(remainder=False), _rounding(np.divide)),
    "rem": Arithmetic(2, _division(remainder=True), _exact(np.fmod)),
    "max": Arithmetic(2, _wrapping(np.maximum), _exact(_maximum), takes_bool=True),
    "min": Arithmetic(
        2, _wrapping(np.minimum), _exact(lambda a, b: -_maximum(-a, -b)), takes_bool=True
    ),
    "neg": Arithmetic(1, _wrapping(np.negative), _exact(np.negative)),
    "abs": Arithmetic(1, _wrapping(np.abs), _exact(np.abs), takes_unsigned=False),
    "sign": Arithmetic(1, _wrapping(np.sign), _exact(lambda x: np.copysign(np.sign(x), x))),
    "square": Arithmetic(1, _wrapping(np.square), _rounding(np.square)),
    "sqrt": Arithmetic(1, None, _rounding(np.sqrt)),
    "floor": Arithmetic(1, None, _exact(np.floor)),
    "ceil": Arithmetic(1, None, _exact(np.ceil)),
    "round_half_away": Arithmetic(1, None, _exact(_round_half_away)),
    "round_half_even": Arithmetic(1, None, _exact(np.rint)),
    "nextafter": Arithmetic(2, None, _next_after),
    "is_finite": Arithmetic(1, None, _predicate(np.isfinite)),
    "bitwise_and": Arithmetic(2, _wrapping(operator.and_), None, takes_bool=True),
    "bitwise_or": Arithmetic(2, _wrapping(operator.or_), None, takes_bool=True),
    "bitwise_xor": Arithmetic(2, _wrapping(operator.xor), None, takes_bool=True),
    "bitwise_not": Arithmetic(1, _wrapping(operator.invert), None, takes_bool=True),
    "population_count": Arithmetic(1, _population_count, None),
    "clz": Arithmetic(1, _leading_zeros, None),
    "shift_left": Arithmetic(2, _shift(operator.lshift), None),
    "shift_right_logical": Arithmetic(2, _shift(operator.rshift), None),
    "shift_right_arithmetic": Arithmetic(2, _shift(operator.rshift, arithmetic=True), None),
    **{name: _comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isclose": Arithmetic(2, _is_close, _is_close, takes_bool=True),
}
