"""By default, a rewritten last bit is cured where it grows into more, and only there."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import safecast

BRAIN = ml_dtypes.bfloat16
DAYS = np.float32(np.arange(1, 65) * 7)
WEEKS = np.float32(np.arange(1, 65))
ZEROS = np.zeros(8192, np.float32)


def f32(*values):
    return np.float32(values)


def f16(*values):
    return np.float16(values)


def three_turns(x):
    return jnp.ceil(lax.fori_loop(0, 3, lambda _, y: jnp.maximum(x / 7, y), x * 0))


def mapped(x):
    return jnp.ceil(lax.map(lambda row: row / 7, x.reshape(8, 8))).ravel()


CASES = {
    "ceil": (lambda x: jnp.ceil(x / 7), [DAYS], WEEKS),
    "floor": (lambda x: jnp.floor(-x / 7), [DAYS], -WEEKS),
    "cast": (lambda x: (x / 41).astype(int), [WEEKS * 41], WEEKS),
    "remainder": (lambda x: x / 7 % 1, [DAYS], 0 * WEEKS),
    "view": (lambda x: jnp.ceil((x / 7).reshape(8, 8).T[::-1]), [DAYS],
             WEEKS.reshape(8, 8).T[::-1]),
    "clip": (lambda x: jnp.ceil(jnp.clip(x / 7, 0, 99)), [DAYS], WEEKS),
    "where": (lambda x: jnp.ceil(jnp.where(x > 0, x / 7, 0)), [DAYS], WEEKS),
    "gather": (lambda x, i: jnp.ceil((x / 7)[i]), [DAYS, np.arange(64)], WEEKS),
    "sort": (lambda x: jnp.ceil(jnp.sort(x / 7)), [DAYS], WEEKS),
    "maximum": (lambda x: jnp.ceil((x / 7).max()), [DAYS[:3]], 3),
    "running sum": (lambda x: jnp.ceil((x / 7).cumsum()), [f32(21, 21)], [3, 6]),
    "scaled": (lambda x, y: jnp.ceil(x / 7 * y - 1), [DAYS, np.float32(2)], 2 * WEEKS - 1),
    "branch": (lambda x: jnp.ceil(lax.cond(x[0] > 0, lambda: x / 7, lambda: x)), [DAYS], WEEKS),
    "loop": (three_turns, [DAYS], WEEKS),
    "map": (mapped, [DAYS], WEEKS),
    "after a dot": (lambda x: jnp.ceil(x @ jnp.eye(64) / 7), [DAYS], WEEKS),
    "array of divisors": (lambda x: jnp.ceil(x / f32(7, 14)), [f32(21, 42)], [3, 3]),
    "computed divisor": (lambda x: jnp.ceil(x / jnp.sqrt(49.0)), [DAYS], WEEKS),
    "traced divisor": (lambda x, n: jnp.ceil(x / n), [DAYS, np.float32(7)], WEEKS),
    "share": (lambda x: (x > 0).mean() == 1, [np.ones(41)], True),
    "share by row": (lambda x: (x > 0).mean(1) >= 1, [np.ones((3, 41))], [True] * 3),
    "test": (lambda x, y: x / 7 <= y, [DAYS, WEEKS], [True] * 64),
    "test of a difference": (lambda x, y: x / 7 - y > 0, [DAYS, WEEKS], [False] * 64),
    "sign": (lambda x, y: jnp.sign(x / 7 - y), [DAYS, WEEKS], 0 * WEEKS),
    "angle": (lambda x, y: jnp.arctan2(y - x / 7, -1.0) > 0, [DAYS, WEEKS], [True] * 64),
    "own source": (lambda x: x - x / 7 * 7, [DAYS], 0 * DAYS),
    "own source, reduced": (lambda x: abs(x / 7 * 7 - x).max(), [DAYS], 0),
    "two products": (lambda x: jnp.floor(x * 0.1 * 0.7), [f32(100, 1000)], [7, 70]),
    "epsilon": (lambda p: 1 - p + 1e-8, [f32(1)], f32(1e-8)),
    "epsilon first": (lambda p: 1e-8 + (1 - p), [f32(1)], f32(1e-8)),
    "epsilon after a view": (lambda p: (1 - p).reshape(2, 1) + 1e-8, [f32(1, 1)], [f32(1e-8)] * 2),
    "half epsilon": (lambda p: 1 - p + 1e-4, [f16(1)], f16(1e-4)),
    "rounding trick": (lambda x: x + 2.0**23 - 2.0**23, [f32(4.25, 6.75)], [4, 7]),
    "two quotients": (lambda a, b: a / b / b, [f32(2**100), f32(2**70)], [2**-40]),
    "tiny divisors": (lambda a, b: a / b / b, [f32(2**-100), f32(2**-70)], [2**40]),
    "quotient below": (lambda a, b: a / (b / a), [f32(2**70), f32(2**100)], [2**40]),
    "small constants": (lambda x: x * 2.0**-100 * 2.0**-40, [f32(2**60)], [2**-80]),
    "large divisors": (lambda x: x / 2.0**70 / 2.0**70, [f32(2**100)], [2**-40]),
    "constant and scalar": (lambda x, s: x * 2.0**-70 * s, [f32(2**100, 0), f32(2**-70)[0]],
                            [2**-40, 0]),
    "huge scalar": (lambda x, s: x / s, [f32(2**127, 0), f32(2**127)[0]], [1, 0]),
    "huge peak": (lambda x: x / abs(x).max(), [f32(2**127, 0)], [1, 0]),
    "huge exponential": (lambda x: jnp.exp(x + 0.5 - 0.5) / jnp.exp(x) > 0.5, [f32(88)], [True]),
    "half midpoint": (lambda a, b: a * 0.5 + b * 0.5, [f16(49152), f16(32768)], [40960]),
    "midpoint": (lambda a, b: a / 2 + b / 2, [f32(2**127), f32(2**127)], [2.0**127]),
    "half by a scalar": (lambda x, s: x / s, [f16(1e-5, 0), np.float16(1e-5)], [1, 0]),
    "half by an exponential": (lambda a, b: a / jnp.exp(b), [f16(0), f16(-12)], [0]),
    "bfloat16 by a constant": (lambda x: x / 41, [np.array([41, 82], BRAIN)], [1, 2]),
    "log of a negative power": (lambda a, b: jnp.log(a**b), [f32(-3), f32(3)], [np.nan]),
    "log past overflow": (lambda x: jnp.log(jnp.exp(x)), [f32(200)], [np.inf]),
    "size of an infinite complex": (abs, [np.complex64([complex(np.inf, np.nan)])], [np.inf]),
    "integer just over a tie": (lambda n: n.astype(BRAIN), [np.int32([2**25 + 2**17 + 1])],
                                [2**25 + 2**18]),
    "cleared zero": (lambda y: jnp.arctan2(-y + 0.0, -1.0) > 0, [f32(0, 0)], [True] * 2),
    "cleared scalar": (lambda y: jnp.arctan2(-y + 0.0, -1.0) > 0, [np.float32(0)], True),
    "subtracted from zero": (lambda y: jnp.signbit(0.0 - y), [ZEROS], [False] * 8192),
    "pole at a cleared zero": (lambda y: 1 / (-y + 0.0), [f32(0)], [np.inf]),
    "sum of negated zeros": (lambda x: jnp.signbit((-x).sum()), [ZEROS[:4]], False),
    "halves added in a call": (lambda x: jax.jit(lax.add)(x * 0.5, x[::-1] * 0.5),
                               [f16(49152, 32768)], [40960] * 2),
    "factors in a short sum": (lambda x: (x * 2.0**-126 * 0.25).sum(), [f32(2**126, 2**126)], 0.5),
    "summed error of a cast": (lambda x: abs(x - x.astype(BRAIN).astype(x.dtype)).sum(),
                               [ZEROS + 1 + 2**-12], 2),
    "sum from a given zero": (lambda x, s: jnp.signbit(lax.reduce(x, s, lax.add, [0])),
                              [-ZEROS[:1], ZEROS[0]], False),
    "long maximum of zeros": (lambda x: jnp.signbit(x.at[1:].mul(-1).max()), [ZEROS], False),
    "long minimum of zeros": (lambda x: jnp.signbit(x.min()), [np.append(-ZEROS[:1], ZEROS)], True),
    "pole at a sum of one": (lambda y: 1 / lax.reduce(y, 0.0, lambda a, b: a + b, [0]),
                             [f32(-0.0)], np.inf),
    "pole at a window of one": (lambda y: 1 / lax.reduce_window(y, 0.0, lax.add, [1], [1], "VALID"),
                                [f32(-0.0, 1)], [np.inf, 1]),
    "pole at a zero that a branch may give": (
        lambda y: 1 / (lax.cond(y[1] > 0, lambda: y[0], lambda: 0.0) + 0.0),
        [f32(-0.0, 1)], np.inf),
    "angle of a folded maximum": (
        lambda y: jnp.arctan2(jax.jit(lax.max)(f32(0, -0.0), f32(-0.0, 0)), y) > 0,
        [f32(-1, -1)], [True, True]),
    "angle of a folded clamp": (
        lambda y: jnp.arctan2(jax.jit(lax.clamp)(f32(0, -0.0), f32(-0.0, 0), f32(5, 5)), y) > 0,
        [f32(-1, -1)], [True, True]),
    "common factor behind a pad": (
        lambda x, y: lax.pad(x * 0.5, y[0], [(1, 0, 0)])[1:] + y * 0.5,
        [f16(65504), f16(65504)], [65504]),
    "absorbed constant behind a branch": (
        lambda p: jnp.log(1 - lax.cond(p[0] > 0, lambda: p, lambda: jnp.zeros(1)) + 1e-8) < -99,
        [f32(1)], [False]),
    "huge factors behind a branch": (
        lambda x: lax.cond(x[0] > 0, lambda: jnp.zeros(1), lambda: x) * 3e38 * 3e38, [f32(1)], [0]),
    "huge factor from a table": (
        lambda x, i: (x * 3e38 * lax.dynamic_slice(jnp.tile(f32(3e38, 3e38), 2), [i], [2])).sum(),
        [f32(0, 0), 1], 0),
    "tiny factors before a roll": (
        lambda x: jnp.roll(x * np.full(5, 2.0**-70) * np.full(5, 2.0**-70), 3).sum(),
        [np.full(5, 2.0**100, np.float32)], 5 * 2.0**-40),
    "tiny factors before a roll by a given number": (
        lambda x, i: jnp.roll(x * np.full(2, 2.0**-70) * np.full(2, 2.0**-70), i).sum(),
        [f32(2.0**100, 2.0**100), 0], 2.0**-39),
    "tiny factors around an idle product": (
        lambda x: ((x * f32(2.0**-70))[:, None] @ jnp.ones((1, 1)) * f32(2.0**-70)).sum(),
        [f32(2.0**100, 2.0**100)], 2.0**-39),
    "huge divisor behind a convolution": (
        lambda x: x / jnp.convolve(np.full(2, 2.0**127), jnp.ones(1)), [f32(2.0**127, 0)], [1, 0]),
    "count from -0": (lambda x: 1 / (x * f32(-0.0, 1, 2)), [f32(1, 1, 1)], [-np.inf, 1, 0.5]),
}  # fmt: skip


def is_right(name):
    function, arguments, right = CASES[name]
    got = np.float64(jax.jit(lambda *given: function(*given))(*arguments))
    return np.array_equal(got, np.float64(right), equal_nan=True)


def test_each_case_is_right_only_when_guarded():
    assert sum(not is_right(name) for name in CASES) >= 20
    safecast.install()
    assert [name for name in CASES if not is_right(name)] == []


COMPUTED_ZEROS = {
    "slice at a given place": lambda i: lax.dynamic_slice(jnp.tile(jnp.zeros(2), 2), [i], [2]),
    "padding": lambda i: jnp.pad(jnp.zeros(1), (0, 1)),
    "choice": lambda i: jnp.where(i > 0, jnp.zeros(2), jnp.zeros(2)),
    "difference": lambda i: jnp.ones(2) - 1,
    "sine": lambda i: jnp.sin(jnp.zeros(2)),
    "sum": lambda i: jnp.zeros((2, 3)).sum(1),
    "count of one": lambda i: jnp.arange(1.0),
    "whole number": lambda i: (i * 0).astype(float),
}


@pytest.mark.parametrize("name", COMPUTED_ZEROS)
def test_a_computed_zero_clears_the_sign_of_a_zero(name):
    def cleared(y, i):
        return y + COMPUTED_ZEROS[name](i)

    safecast.install()
    assert jax.jit(lambda *given: 1 / cleared(*given))(-ZEROS[:2], 1).tolist() == [np.inf] * 2
    assert jax.jit(lambda *given: jnp.arctan2(cleared(*given), -1))(-ZEROS[:2], 1).min() > 0


def test_calls_outside_jit_are_right():
    safecast.install()
    assert jnp.ceil(jnp.asarray(DAYS) / 7).tolist() == WEEKS.tolist()
    assert (jnp.ones(41) > 0).mean() == 1


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def adam(x):
    steps = x[0, 0].astype(int)
    return x / (1 - 0.9**steps) / (jnp.sqrt(x * x / (1 - 0.999**steps)) + 1e-8)


def attention(x):
    scores = x @ x.T / 48**0.5
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ x


ORDINARY = {
    "scaling": lambda x: x / 255,
    "norm and ReLU": lambda x: jax.nn.relu(layer_norm(x @ x.T)),
    "dropout and ReLU": lambda x: jax.nn.relu(jnp.where(x > 0.1, x / 0.9, 0)),
    "attention": attention,
    "Adam": adam,
    "GELU": lambda x: jax.nn.gelu(x, approximate=False) + jax.nn.gelu(x),
    "positions": lambda x: x * jnp.sin(1 / 10000 ** (jnp.arange(48) / 48)),
    "positions in bfloat16": lambda x: x + jnp.arange(48).astype(BRAIN),
    "distances off the diagonal": lambda x: 1 / (x @ x.T + jnp.eye(6)),
    "computed epsilon": lambda x: 1 / (x + jnp.sqrt(jnp.full(48, 1e-8))),
    "angle of data": lambda x: jnp.arctan2(x * 2, x[::-1] + 1),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_layer_and_its_gradient_are_untouched(name):
    safecast.install(disable="softmax-of-unrounded-product")
    jax.jit(jax.value_and_grad(lambda x: ORDINARY[name](x).mean()))(np.ones((6, 48), np.float32))
    assert [status.id for status in safecast.status() if status.fired] == []


SHAPES = [
    ((65536,), 0),
    ((257, 259), 1),
    ((257, 259), 0),
    ((1, 70001, 1), 1),
    ((9, 80, 99), (0, 2)),
]


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_a_long_extreme_tells_nan_from_infinity(shape, axis):
    safecast.install()
    for reduction, odd in itertools.product((np.max, np.min), (1, np.nan, np.inf, -np.inf)):
        x = np.float32(np.random.default_rng(0).normal(size=shape))
        x.flat[[0, 777, -1]] = odd, odd, np.inf
        got = jax.jit(lambda x, name=reduction.__name__: getattr(x, name)(axis))(x)
        np.testing.assert_array_equal(got, reduction(x, axis))


@pytest.mark.parametrize("odd", [1, np.nan, np.inf, 3e38])
@pytest.mark.parametrize(
    "match",
    [lambda a, b: (a @ b.T).max(-1), lambda a, b: abs(a @ b.T / 4 - a[:, :1]).min(-1)],
    ids=["best", "scaled"],
)
def test_the_best_match_keeps_nan_and_needs_no_more_memory(match, odd):
    a, b = np.float32(np.random.default_rng(0).integers(-1, 2, (2, 2000, 16)))
    a[5, 3] = odd

    def memory():
        compiled = jax.jit(lambda *ab: match(*ab)).lower(a, b).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    before = memory()
    safecast.install()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(match)(a, b), match(a, b), 1e-6)
    assert memory() < before + 10**6


@pytest.mark.parametrize("depth", range(10, 15))
def test_an_epsilon_is_no_zero_however_far_it_lies_before_a_maximum(depth):
    def model(x):
        y = x * lax.rsqrt(x * x + 1e-5)
        for _ in range(depth):
            y = y * x
        return jnp.maximum(y, 0)

    safecast.install()
    jax.jit(model)(np.ones((6, 48), np.float32))
    assert [status.id for status in safecast.status() if status.fired] == []
