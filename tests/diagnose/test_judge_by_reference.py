"""The judge against the exact reference, with which it shares no code. Nothing is compiled."""

import jax
import numpy as np
import pytest
from jax import lax

from safecast.conformance.reference import elementwise
from safecast.conformance.reference.formats import FORMATS
from safecast.conformance.sweep import inputs
from safecast.frameworks.jax.run.judge import Evaluator
from safecast.frameworks.jax.run.reader import read
from safecast.judge import Case

DTYPES = (
    "bool", "int8", "uint8", "int32", "uint32", "float8_e4m3fn", "float8_e5m2", "bfloat16",
    "float16", "float32",
)  # fmt: skip
RENAMED = {
    "round_half_away": lax.round,
    "round_half_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "square": lambda x: lax.mul(x, x),
}
# One is several ops, and the judge leaves the other to XLA.
OPS = sorted(elementwise.OPS.keys() - {"isclose", "nextafter"})


def check(function, source, operands, expected):
    """All that is right is accepted, and most of what is off by much is not."""
    stored = tuple(map(source.store, operands))
    case = Case(read(jax.jit(function).lower(*stored).as_text(), None), stored)
    (bound,) = Evaluator(lambda op, arrays: None, 60, 60).run(case)
    target, is_settled = expected.format, ~expected.open
    assert not (bound.rejects(target.store(expected.want)) & is_settled).any()
    if target.is_float:
        is_settled &= (np.abs(expected.want) > 2.0**-4) & (np.abs(expected.want) < 64)
        wrong = target.round(expected.want * -1)
    else:
        wrong = target.wrap(expected.want ^ 1)
    missed = ~bound.rejects(target.store(wrong)) & is_settled
    assert missed.sum() <= 0.02 * is_settled.sum()


@pytest.mark.parametrize("name", OPS)
def test_an_op_agrees_with_the_reference(name):
    op = elementwise.OPS[name]
    for format in filter(op.takes, map(FORMATS.get, DTYPES)):
        operands = inputs.operands(format, op.arity, 0)
        expected = elementwise.apply(name, format, *operands)
        check(RENAMED.get(name) or getattr(lax, name), format, operands, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cast_agrees_with_the_reference(dtype):
    source = FORMATS[dtype]
    for target in (FORMATS[name] for name in (*DTYPES, "int4") if name != dtype):
        values = inputs.cast_operand(source, target, 0)
        expected = elementwise.convert(source, target, values)
        check(
            lambda x, to=target.dtype: lax.convert_element_type(x, to), source, [values], expected
        )
