"""The NumPy evaluator: it accepts what XLA computes right, and rejects what is off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from safecast.frameworks.jax.run.judge import LONG_LOOP, Evaluator, narrowed, rejected
from safecast.frameworks.jax.run.pieces import cuts, pieces
from safecast.frameworks.jax.run.reader import read
from safecast.judge import Case

random = np.random.default_rng(0)
X = random.normal(size=(6, 8)).astype(np.float32)
Z = X[:3] + 1j * X[3:]
IMAGE = random.normal(size=(2, 4, 7, 6)).astype(np.float32)
BYTES = random.integers(-128, 128, (6, 8), np.int8)
AT = np.array([5, 0, 5, 2, 9, -1], np.int32)


def case_of(function, *inputs):
    lowered = jax.jit(function, keep_unused=True).lower(*inputs)
    return Case(read(lowered.as_text(), None), tuple(map(np.asarray, inputs)))


def evaluator(loop_seconds=60):
    return Evaluator(lambda op, inputs: None, 60, loop_seconds)


def judge(function, *inputs):
    return evaluator().run(case_of(function, *inputs))


def loose_count(bound):
    useful = np.abs(bound.value).mean() / 4 if bound.value.dtype.kind == "f" else 0
    return np.count_nonzero(
        bound.slack > np.maximum(useful, np.abs(bound.value) / 4 * bool(useful))
    )


def convolve(x, **options):
    kernel = x[:, : 4 // options.get("feature_group_count", 1), :3, :2]
    return lax.conv_general_dilated(x, kernel, (2, 1), [(1, 2), (0, 1)], **options)


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (2, 3), (2, 2), "SAME")


FORMS = {
    "arithmetic": (lambda x: (x * x + 2) / (jnp.abs(x) + 1) - jnp.clip(x, -1, 0.5), X),
    "functions": (lambda x: (jnp.exp(x), jnp.tanh(x), jnp.log(x), jnp.sin(x), 2.0**x), X),
    "steps": (lambda x: (jnp.floor(x), jnp.round(x), lax.round(x), jnp.sign(x), x.astype(int)), X),
    "wrapping": (lambda n: (n * n + n, -n, abs(n), lax.div(n, n | 2), lax.rem(n, n | 2)), BYTES),
    "bits": (lambda n: (n << (n & 15), n >> (n & 15), lax.clz(n), lax.population_count(n)), BYTES),
    "bitcasts": (lambda x: (x.view(np.int32), lax.bitcast_convert_type(x, np.uint8)), X),
    "movement": (lambda x: jnp.concatenate([x.T[::-2, 1:], x[:2, :5]]).reshape(5, 6), X),
    "pad": (lambda x: lax.pad(x, 7.0, [(-1, 2, 1), (3, -2, 0)]), X),
    "clamped slices": (
        lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(2 * x, i[:2], (2, 3)), i[3:5]),
        X,
        AT,
    ),
    "gather": (lambda x, i: (x[i], x[:, i], jax.vmap(lambda row, j: row[j])(x, i)), X, AT),
    "scatter": (lambda x, i: (x.at[i].add(x), x.at[i].max(x), x.at[i[1:4]].set(x[:3] + 1)), X, AT),
    "reductions": (lambda x: (x.sum(0), x.prod(1), x.max(), x.argmin(1), (x > 0).any(0)), X),
    "windows": (lambda x: (x.cumsum(1), max_pool(x)), X),
    "dilated window": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 2), "VALID", (2, 1), (1, 2)),
        X,
    ),
    "pool gradient": (jax.grad(lambda x: jnp.square(max_pool(x)).sum()), X),
    "sorts": (lambda n: (jnp.argsort(n // 64), jnp.sort(n, 0), lax.top_k(n // 64, 3)), BYTES),
    "dots": (lambda x: (jnp.einsum("bchw,bdhw->dbc", x, x), x.ravel() @ x.ravel()), IMAGE),
    "integer dot": (lambda n: lax.dot(n, n.T, preferred_element_type=np.int32), BYTES),
    "dilated convolution": (lambda x: convolve(x, lhs_dilation=(2, 1), rhs_dilation=(1, 2)), IMAGE),
    "grouped convolution": (jax.grad(lambda x: convolve(x, feature_group_count=2).sum()), IMAGE),
    "complex roots": (lambda z: (jnp.sqrt(z), lax.rsqrt(z), jnp.log(z), jnp.log1p(z)), Z),
    "complex waves": (lambda z: (jnp.expm1(z), jnp.sin(z), jnp.tan(z), jnp.tanh(z)), Z),
    "fft": (lambda x: jnp.abs(jnp.fft.rfft(x)), X),
    "loop": (lambda x: lax.scan(lambda c, row: (c / 2 + row, c), x[0], x), X),
    "branch": (lambda x, i: lax.switch(i[1], [jnp.cos, jnp.negative], x), X, AT),
    "random bits": (lambda i: jax.random.uniform(jax.random.key(i[0]), (9,)), AT),
}


@pytest.mark.parametrize("form", FORMS)
def test_xlas_result_is_accepted_and_a_nearby_one_is_not(form):
    function, *inputs = FORMS[form]
    outputs = map(np.asarray, jax.tree.leaves(jax.jit(function)(*inputs)))
    for bound, got in zip(judge(function, *inputs), outputs, strict=True):
        assert not bound.rejects(got).any()
        is_float = got.dtype.kind in "fc"
        nearby = np.nan_to_num(got) * 1.01 + np.copysign(0.01, got.real) if is_float else ~got
        assert bound.rejects(nearby).all()


def test_every_order_of_summation_is_accepted():
    (bound,) = judge(jnp.sum, np.float32([1e8, 1, -1e8]))
    assert bound.rejects(np.float32([0, 1, 100])).tolist() == [False, False, True]


def test_sums_of_small_whole_numbers_must_be_exact():
    (bound,) = judge(jnp.sum, np.ones(100_000, np.float32))
    assert bound.rejects(np.float32([100_000, 99_999])).tolist() == [False, True]


def test_either_side_of_a_branch_cut_is_accepted():
    (bound,) = judge(jnp.sqrt, np.complex64([-4, -4, -3 + 4j]))
    assert bound.rejects(np.complex64([2j, -2j, 1 - 2j])).tolist() == [False, False, True]


def test_excess_precision_is_accepted():
    (bound,) = judge(lambda x: x.astype(jnp.bfloat16).astype(np.float32), np.float32(257))
    assert bound.rejects(np.float32([256, 257, 260])).tolist() == [False, False, True]


def test_folding_two_constants_is_accepted():
    (bound,) = judge(lambda x: (x - 1.0) + 1e-8, np.float32([1, 1]))
    assert not bound.rejects(np.float32([0, 1e-8])).any()


def test_a_comparison_is_open_only_where_rounding_can_turn_it():
    (bound,) = judge(lambda x: x / 3 * 3 >= 1, np.float32([1, 2]))
    assert bound.rejects(np.array([False, False])).tolist() == [False, True]


def test_nan_must_survive_a_maximum():
    (bound,) = judge(lambda x: (x / 3).max(), np.float32([1, np.nan, 2]))
    assert bound.rejects(np.float32([np.nan, 2 / 3])).tolist() == [False, True]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 1e3).astype(np.int8),
        lambda x: lax.div(x.astype(int), 0),
        lambda x: lax.reduce(x, 0.0, lax.sub, [0]),
        lambda x: lax.reduce(x[:, None], 9.0, lax.max, [1]),
        lambda x: jnp.zeros(1).at[jnp.zeros(3, int)].set(x),
        lambda x: jnp.ceil(jnp.maximum(x, 15.5).astype("float8_e3m4")),
    ],
    ids=[
        "convert out of range",
        "division by zero",
        "order-dependent reduction",
        "no identity",
        "racing writes",
        "ceiling past the range",
    ],
)
def test_what_the_specification_leaves_open_is_not_judged(function):
    (bound,) = judge(function, np.float32([1, 2, 4]))
    assert (bound.slack == np.inf).all()


@pytest.mark.parametrize(
    ("function", "numbers", "legal"),
    [
        (lambda x: jnp.fft.rfft(x)[1].real, [3e38] * 4, np.nan),
        (lambda x: 1 / (x[:1] @ x[1:]), [0, -1], -np.inf),
        (lambda x: x[:2] @ x[2:], [np.inf, 3e38, 1, -9], np.nan),
        (lambda x: (-2.0) ** (x[0] / 3), [1e9], np.inf),
    ],
    ids=[
        "overflow within an FFT",
        "sum of one zero",
        "term that overflows",
        "exponent that rounds",
    ],
)
def test_another_legal_result_is_accepted(function, numbers, legal):
    (bound,) = judge(function, np.float32(numbers))
    assert not bound.rejects(np.float32(legal)).any()


def test_a_custom_call_and_an_endless_loop_are_named():
    def function(x):
        echoed = jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct((), np.int32), x)
        return echoed, lax.while_loop(lambda n: n % 2 == 0, lambda n: n + 2, x)

    judging = evaluator(loop_seconds=0.01)
    assert [bound.slack for bound in judging.run(case_of(function, np.int32(0)))] == [np.inf] * 2
    callback, loop = judging.unjudged.values()
    assert "callback" in callback and loop == LONG_LOOP


def test_pieces_have_useful_bounds_where_the_whole_has_none():
    def network(w, x):
        for _ in range(12):
            x = jnp.tanh(x @ w)
        return x

    weights = (random.normal(size=(32, 32)) / 4).astype(jnp.bfloat16)
    case, judging = case_of(network, weights, weights), evaluator()
    (whole,) = judging.run(case, cuts(case.program))
    assert loose_count(whole) == 32 * 32
    (piece,) = pieces(case, case.program.results, judging.kept)
    assert piece.program.op_count() == 24
    assert list(map(loose_count, evaluator().run(piece))) == [0] * 12


def test_large_tensors_are_judged_slab_by_slab_as_small_ones_are():
    def layer(table, x):
        return jnp.tanh(table[jnp.arange(3)] + x) @ table.T, abs(table) * 3 > 1

    table = random.normal(size=(3000, 50)).astype(np.float32)
    for bound, got in zip(
        judge(layer, table, X[0, 0]), jax.jit(layer)(table, X[0, 0]), strict=True
    ):
        wrong = np.array(got)
        wrong[-1, -1] = not wrong[-1, -1]
        assert rejected(bound, wrong).tolist() == [wrong.size - 1]


def rejects_after_narrowing(function, x, got):
    case = case_of(function, x)

    def evaluate(rounding):
        return Evaluator(lambda op, inputs: None, 60, 60, rounding).run(case)

    (bound,) = narrowed(judge(function, x), [got], evaluate)
    return bound.rejects(got).any()


def test_a_well_conditioned_result_is_held_to_more_than_its_worst_case():
    def softmax(x):
        return jax.nn.softmax(x * 0.3)

    x, broken = np.float32([1e10, 3e10, 2e10]), np.float32([0, np.nan, 0])
    assert not judge(softmax, x)[0].rejects(broken).any()
    assert rejects_after_narrowing(softmax, x, broken)
    assert not rejects_after_narrowing(softmax, x, np.float32([0, 1, 0]))


def test_narrowing_allows_for_underflow():
    assert not rejects_after_narrowing(jnp.exp, np.float32([-300, -200]), np.float32([0, 0]))


def test_tied_maxima_stay_tied():
    def shares(x):
        return jnp.exp((y := x * 0.3) - y.max())

    x = np.float32([1.7e10, 1, 1.7e10])
    assert rejects_after_narrowing(shares, x, np.float32([np.inf, 0, np.inf]))
    assert not rejects_after_narrowing(shares, x, np.float32([1, 0, 1]))


def test_tied_sums_may_come_apart():
    def shares(x):
        return jax.nn.softmax((x / 3).sum(1))

    x = np.float32([[1.7e10, 1.1e10, 1.3e10], [1.3e10, 1.7e10, 1.1e10]])
    assert not rejects_after_narrowing(shares, x, np.float32([1, 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.fori_loop(0, 100, lambda _, p: 3.9 * p * (1 - p), x),
        lambda x: jnp.sqrt((x * x) / x - x),
        lambda x: jnp.where(x + 1e-10 == x, 1.0, 5.0),
        lambda x: jnp.floor(x / 7 * 7 * 10),
    ],
    ids=["chaos", "cancellation", "absorption", "a step at its edge"],
)
def test_what_rounding_decides_is_not_narrowed(function):
    x = np.float32([0.3, 0.7, 0.9])
    assert not rejects_after_narrowing(function, x, judge(function, x)[0].stored("float32") - 1)
