"""The reference, against exact fractions, Python's integers and literals."""

import bisect
import functools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from safecast.conformance.reference import aggregates, elementwise
from safecast.conformance.reference.expected import LAST_BIT, RIGHT, WRONG, ZERO_SIGN
from safecast.conformance.reference.formats import FORMATS
from safecast.conformance.sweep import inputs

INSTALLED = [format for format in FORMATS.values() if format.is_installed]
FLOATS = [format for format in INSTALLED if format.is_float]
INTEGERS = [format for format in INSTALLED if format.kind in ("int", "uint")]
each = functools.partial(pytest.mark.parametrize, "format", ids=lambda format: format.name)
NAN, INF = math.nan, math.inf


class Ladder:
    """A format's non-negative finite numbers; the index of each is its bit pattern."""

    def __init__(self, format):
        self.dtype, self.unsigned = format.dtype, f"u{format.dtype.itemsize}"
        self.top = int(np.array(ml_dtypes.finfo(self.dtype).max, self.dtype).view(self.unsigned))

    def __len__(self):
        return self.top + 1

    def __getitem__(self, pattern):
        return float(np.array(pattern, self.unsigned).view(self.dtype))

    def nearest(self, exact):
        """Every number that is nearest to the fraction, the even one first; none out of range."""
        if not self[0] <= abs(exact) <= self[self.top]:
            return []
        above = bisect.bisect_left(self, abs(exact))
        gaps = {p: abs(Fraction(self[p]) - abs(exact)) for p in (max(above - 1, 0), above)}
        best = sorted((p for p in gaps if gaps[p] == min(gaps.values())), key=lambda p: p % 2)
        return [-self[p] if exact < 0 else self[p] for p in best]


def assert_nearest(format, expected, exact_values):
    ladder, compared = Ladder(format), 0
    for want, open, exact in zip(expected.want, expected.open, exact_values, strict=True):
        if exact is not None and not open and (nearest := ladder.nearest(exact)):
            assert want in (nearest if format.mantissa_bits == 0 else nearest[:1]), exact
            compared += 1
    assert compared


def wide(dtype, *values):
    return np.array(values, FORMATS[dtype].wide)


def grade(op, dtype, operands, got):
    columns = [wide(dtype, value) for value in operands]
    if op in FORMATS:
        expected = elementwise.convert(FORMATS[dtype], FORMATS[op], *columns)
    else:
        expected = elementwise.apply(op, FORMATS[dtype], *columns)
    return expected.judge(wide(expected.format.name, got))[0]


@each(FLOATS)
def test_formats_are_those_of_ml_dtypes(format):
    info = ml_dtypes.finfo(format.dtype)
    ours = (format.bits, format.mantissa_bits, format.min_exponent, format.min, format.max)
    assert ours == (info.bits, info.nmant, info.minexp, float(info.min), float(info.max))
    if format.bits <= 16:
        every = format.from_bits(np.arange(2**format.bits, dtype=np.uint64))
        specials = (np.isinf(every), np.isnan(every), (every == 0) & np.signbit(every))
        flags = (format.has_infinity, format.has_nan, format.has_negative_zero)
        assert flags == tuple(mask.any() for mask in specials)
        assert format.widen(format.store(every))[every == every].tobytes() == (
            every[every == every].tobytes()
        )


@each(FLOATS)
@pytest.mark.parametrize("source", ["float64", "float32", "int32", "int64", "uint64"])
def test_a_cast_gives_the_nearest_number(source, format):
    values = inputs.cast_operand(FORMATS[source], format, seed=0)[:300]
    exact = [Fraction(v) if math.isfinite(v) else None for v in values.tolist()]
    assert_nearest(format, elementwise.convert(FORMATS[source], format, values), exact)


@each(FLOATS)
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_arithmetic_rounds_once(op, format):
    a, b = (x[-200:] for x in inputs.operands(format, 2, seed=0))
    function = operator.truediv if op == "div" else getattr(operator, op)
    exact = [
        function(Fraction(x), Fraction(y)) if math.isfinite(x) and math.isfinite(y) and y else None
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    assert_nearest(format, elementwise.apply(op, format, a, b), exact)


@each(FLOATS)
def test_sqrt_rounds_once(format):
    x = np.abs(inputs.operands(format, 1, seed=0)[0][-200:])
    exact = [
        Fraction(math.isqrt(int(Fraction(v) * 4**700)), 2**700) if math.isfinite(v) else None
        for v in x.tolist()
    ]
    assert_nearest(format, elementwise.apply("sqrt", format, x), exact)


@each([format for format in FLOATS if format.bits <= 16])
def test_nextafter_visits_each_number_in_order(format):
    every = format.from_bits(np.arange(2**format.bits, dtype=np.uint64))
    ordered = np.unique(every[every == every])
    for start, goal, want in ((ordered[:-1], -1, ordered[1:]), (ordered[1:], 0, ordered[:-1])):
        toward = np.full_like(start, ordered[goal])
        assert (elementwise.apply("nextafter", format, start, toward).want == want).all()


@each(INTEGERS)
def test_integer_ops_agree_with_python(format):
    size = 2**format.bits

    def signed(v):
        return (v + size // 2) % size - size // 2

    def amount(v):
        return min(v % size, 100)

    oracles = {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "div": lambda a, b: math.trunc(Fraction(a, b or 1)),
        "rem": lambda a, b: a - b * math.trunc(Fraction(a, b or 1)),
        "shift_left": lambda a, b: a << amount(b),
        "shift_right_logical": lambda a, b: a % size >> amount(b),
        "shift_right_arithmetic": lambda a, b: signed(a) >> amount(b),
        "neg": operator.neg,
        "population_count": lambda a: (a % size).bit_count(),
        "clz": lambda a: format.bits - (a % size).bit_length(),
    }
    for name, oracle in oracles.items():
        columns = [x[:800] for x in inputs.operands(format, elementwise.OPS[name].arity, seed=0)]
        expected = elementwise.apply(name, format, *columns)
        exact = map(oracle, *(x.tolist() for x in columns))
        wrapped = wide(format.name, *(signed(v) if format.min else v % size for v in exact))
        assert (expected.want == wrapped)[~expected.open].all(), name
        assert name in ("div", "rem") or not expected.open.any()


@pytest.mark.parametrize(
    ("op", "dtype", "operands", "got"),
    [
        ("int8", "float32", [128.0], -7),
        ("uint8", "float32", [-1.0], 255),
        ("int32", "float32", [NAN], 5),
        ("int64", "float64", [2.0**63], 0),
        ("float8_e4m3fn", "float32", [1000.0], 448.0),
        ("float8_e4m3fn", "float32", [1000.0], NAN),
        ("float4_e2m1fn", "float32", [NAN], 6.0),
        ("float8_e8m0fnu", "float32", [-1.0], 1.0),
        ("float8_e8m0fnu", "float32", [3.0], 2.0),
        ("float8_e8m0fnu", "float32", [3.0], 4.0),
        ("bool", "float32", [1e-40], 0),
        ("float16", "float32", [2.0**-20], 0.0),
        ("div", "int32", [1, 0], 9),
        ("div", "int8", [-128, -1], 127),
        ("mul", "float32", [2.0**-100, 2.0**-30], 0.0),
        ("mul", "float16", [2.0**-20, 1024.0], 0.0),
        ("isclose", "float8_e5m2", [-0.25, 0.3125], 0),
        ("isclose", "float8_e5m2", [-0.25, 0.3125], 1),
    ],
)
def test_what_the_spec_leaves_open_is_no_fault(op, dtype, operands, got):
    assert grade(op, dtype, operands, got) == RIGHT


@pytest.mark.parametrize(
    ("op", "dtype", "operands", "got", "want"),
    [
        ("bfloat16", "float64", [1 + 2**-8 + 2**-40], 1 + 2**-7, RIGHT),
        ("bfloat16", "float64", [1 + 2**-8 + 2**-40], 1.0, LAST_BIT),
        ("bfloat16", "float64", [1 + 2**-8 + 2**-40], 1 + 3 * 2**-7, WRONG),
        ("bfloat16", "float64", [1.0], 1 + 2**-7, WRONG),
        ("bfloat16", "int64", [2**60 + 2**52 + 1], 2.0**60, LAST_BIT),
        ("float16", "float64", [65520 - 2**-30], INF, LAST_BIT),
        ("float16", "float64", [65520.0], INF, RIGHT),
        ("int8", "float32", [127.9], 127, RIGHT),
        ("uint8", "float32", [1.75], 2, WRONG),
        ("uint8", "int8", [-1], 0, WRONG),
        ("nextafter", "float32", [1.0, 2.0], 1.0, WRONG),
        ("add", "float32", [-0.0, 0.0], -0.0, ZERO_SIGN),
        ("max", "float32", [-0.0, 0.0], 0.0, RIGHT),
        ("min", "float32", [0.0, -0.0], -0.0, RIGHT),
        ("max", "float32", [NAN, 1.0], 1.0, WRONG),
        ("round_half_away", "float32", [0.5 - 2**-25], 1.0, WRONG),
        ("round_half_away", "float32", [-2.5], -3.0, RIGHT),
        ("isclose", "float32", [INF, INF], 0, WRONG),
        ("isclose", "float32", [NAN, NAN], 1, WRONG),
        ("isclose", "float32", [1.0, INF], 1, WRONG),
        ("isclose", "float32", [9.5, 8.0], 0, WRONG),
        ("isclose", "int8", [-128, 127], 1, WRONG),
    ],
)
def test_a_last_bit_is_told_from_a_wrong_value(op, dtype, operands, got, want):
    assert grade(op, dtype, operands, got) == want


def test_a_sum_is_judged_only_if_no_order_rounds():
    rows = np.array([[200.0, 50, -1], [200, 101, -100]])
    expected = aggregates.apply("reduce_sum", FORMATS["bfloat16"], rows)
    assert (expected.want[0], expected.open.tolist()) == (249, [False, True])


def test_operands_of_16_bits_are_exhaustive():
    a, b = inputs.operands(FORMATS["int8"], 2, seed=0)
    assert len(set(zip(a.tolist(), b.tolist(), strict=True))) == 2**16
