"""The right answer of ops that fold each row of a matrix into one value."""

from __future__ import annotations

import numpy as np

from safecast.conformance.reference import elementwise
from safecast.conformance.reference.expected import Expected
from safecast.conformance.reference.formats import BOOL, FLOAT32, INT32, Array, Format

ARITY = {
    "reduce_max": 1,
    "reduce_min": 1,
    "reduce_sum": 1,
    "argmax": 1,
    "allclose": 2,
    "dot": 2,
    "widening_dot": 2,
}
SUMS = ("reduce_sum", "dot", "widening_dot")


def takes(name: str, format: Format) -> bool:
    if name not in SUMS:
        return True
    return format is not BOOL and format.has_zero and (name != "widening_dot" or format.bits < 32)


def accumulator(format: Format) -> Format:
    """The 32-bit format in which narrower values are summed."""
    return format if format.bits >= 32 else FLOAT32 if format.is_float else INT32


def apply(name: str, format: Format, *operands: Array) -> Expected:
    """The dots multiply the first operand by the transpose of the second."""
    x = operands[0]
    if name == "allclose":
        close = elementwise.apply("isclose", format, *operands)
        return Expected.exactly(BOOL, close.want.all(axis=1), ~close.has_one_answer.all(axis=1))
    if name in SUMS:
        y = np.ones_like(x[0]) if name == "reduce_sum" else operands[1].T
        return _products(accumulator(format) if name == "widening_dot" else format, x, y)
    flushable = format.is_subnormal(x).any(axis=1) if format.is_float else False
    if name == "argmax":
        return Expected.exactly(INT32, x.argmax(axis=1), flushable)
    extreme = x.max(axis=1) if name == "reduce_max" else x.min(axis=1)
    return Expected.exactly(format, extreme, flushable).with_either_zero()


def _products(format: Format, x: Array, y: Array) -> Expected:
    """Floats are judged only where no order of summation could round."""
    if not format.is_float:
        return Expected.exactly(format, format.wrap(x @ y))
    assert (x == np.trunc(x)).all() and (y == np.trunc(y)).all()
    may_round = np.abs(x) @ np.abs(y) > min(2 ** (format.mantissa_bits + 1), format.max)
    return Expected.exactly(format, x @ y, may_round).with_either_zero()
