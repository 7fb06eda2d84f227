"""Healthy programs for `safecast verify`: python tools/verify_programs.py NAME..."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PROGRAMS = {}
random = np.random.default_rng(0)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def in_both_precisions(function):
    for name, dtype in (("f32", jnp.float32), ("bf16", jnp.bfloat16)):
        PROGRAMS[f"{function.__name__}_{name}"] = functools.partial(function, dtype)
    return function


def normal(*shape, dtype=np.float32):
    return random.normal(size=shape).astype(dtype)


def train(loss, params, optimiser, batch, steps=8):
    import optax

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, *data):
        value, gradients = jax.value_and_grad(loss)(params, *data)
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    state = jax.jit(optimiser.init)(params)
    for _ in range(steps):
        params, state, value = step(params, state, *batch())
    assert np.isfinite(float(value))


def train_classifier(model, optimiser, inputs, classes, steps=8):
    import optax

    def loss(params, x, labels):
        logits = model.apply(params, x).astype(np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def batch():
        return inputs(), random.integers(classes, size=shape, dtype=np.int32)

    params = jax.jit(model.init)(jax.random.key(0), inputs())
    shape = jax.eval_shape(model.apply, params, inputs()).shape[:-1]
    train(loss, params, optimiser, batch, steps)


@in_both_precisions
def flax_mlp(dtype):
    import flax.linen as nn
    import optax

    dense = functools.partial(nn.Dense, dtype=dtype, param_dtype=dtype)
    model = nn.Sequential([dense(64), nn.relu, dense(64), nn.gelu, dense(10)])
    train_classifier(model, optax.adam(1e-2), lambda: normal(32, 20), 10)


@in_both_precisions
def flax_cnn(dtype, steps=8, batch=4):
    import flax.linen as nn
    import optax

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.Conv(8, (3, 3), dtype=dtype)(x)), (2, 2), (2, 2))
            x = nn.Conv(16, (3, 3), strides=2, feature_group_count=2, dtype=dtype)(x)
            x = nn.avg_pool(nn.silu(nn.GroupNorm(4, dtype=dtype)(x)), (2, 2), (2, 2))
            return nn.Dense(10, dtype=dtype)(x.reshape(len(x), -1))

    train_classifier(Network(), optax.sgd(0.01, 0.9), lambda: normal(batch, 16, 16, 3), 10, steps)


@in_both_precisions
def flax_transformer(dtype, steps=8, layers=1, width=32, tokens=(4, 16)):
    import flax.linen as nn
    import optax

    class Network(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x, mask = nn.Embed(50, width, dtype=dtype)(ids), nn.make_causal_mask(ids)
            for _ in range(layers):
                attention = nn.MultiHeadDotProductAttention(4, dtype=dtype)
                x += attention(nn.LayerNorm(dtype=dtype)(x), mask=mask)
                hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
                x += nn.Dense(width, dtype=dtype)(hidden)
            return nn.Dense(50, dtype=dtype)(x)

    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-3, 300))
    )
    ids = functools.partial(random.integers, 50, size=tokens, dtype=np.int32)
    train_classifier(Network(), optimiser, ids, 50, steps)


@in_both_precisions
def equinox_gru(dtype):
    import equinox as eqx
    import optax

    def loss(cell, xs):
        def run(sequence):
            return lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(16, dtype), sequence)[1]

        return optax.huber_loss(jax.vmap(run)(xs)[..., :4], xs).mean()

    cell = jax.jit(lambda key: eqx.nn.GRUCell(4, 16, dtype=dtype, key=key))(jax.random.key(1))
    train(loss, cell, optax.rmsprop(1e-2), lambda: [normal(8, 12, 4, dtype=dtype)])


@in_both_precisions
def equinox_autoencoder(dtype):
    import equinox as eqx
    import optax

    def build(key):
        return eqx.nn.MLP(12, 12, 24, 2, jnp.tanh, dtype=dtype, key=key)

    params, static = eqx.partition(eqx.filter_jit(build)(jax.random.key(2)), eqx.is_array)

    def loss(params, x, seed):
        noisy = eqx.nn.Dropout(0.2)(x, key=jax.random.key(seed))
        return jnp.square(jax.vmap(eqx.combine(params, static))(noisy) - x).mean()

    train(
        loss, params, optax.lion(1e-3), lambda: [normal(16, 12, dtype=dtype), random.integers(99)]
    )


@program
def optax_logistic_regression():
    import optax

    def loss(w, x):
        return optax.sigmoid_binary_cross_entropy(x @ w, x[:, 0] > 0).mean() + jnp.abs(w).sum() / 99

    train(loss, jnp.asarray(normal(30)), optax.lamb(0.1), lambda: [normal(5000, 30)])


@program
def random_numbers():
    @jax.jit
    def draw(key):
        a, b, c, d, e = jax.random.split(key, 5)
        return (
            jax.random.normal(a, (300,)),
            jax.random.randint(b, (300,), -5, 1000),
            jax.random.permutation(c, 100),
            jax.random.categorical(d, jnp.arange(5.0), shape=(50,)),
            jax.random.uniform(e, (300,), jnp.bfloat16),
        )

    draw(jax.random.key(3))
    jax.random.bits(jax.random.key(3, impl="rbg"), (64,))


@program
def rejection_sampling():
    jax.random.gamma(jax.random.key(4), 2.5, (8,))


@program
def scans():
    @jax.jit
    def run(x):
        smoothed = lax.scan(lambda mean, row: (0.9 * mean + 0.1 * row,) * 2, x[0], x)[1]
        chaos = lax.fori_loop(0, 200, lambda _, p: 3.9 * p * (1 - p), jax.nn.sigmoid(x[0]))
        return (
            smoothed,
            chaos,
            x.cumsum(0),
            lax.associative_scan(jnp.maximum, x),
            lax.cumlogsumexp(x),
        )

    run(normal(100, 7))


@program
def loops_and_branches():
    def collatz(n):
        def turn(state):
            return lax.cond(state[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, state[0]), state[
                1
            ] + 1

        return lax.while_loop(lambda state: state[0] > 1, turn, (n, 0))[1]

    def newton(y):
        return lax.while_loop(lambda x: abs(x * x - y) > 1e-5, lambda x: (x + y / x) / 2, y)

    assert jax.jit(collatz)(27) == 111
    jax.jit(newton)(2.0)


@program
def sorts():
    @jax.jit
    def run(x, n):
        ranked = (
            jnp.sort(x),
            jnp.argsort(x * 0.1, descending=True),
            lax.top_k(x, 5),
            jnp.median(x, 1),
        )
        return ranked, jnp.unique(n, size=20), jnp.searchsorted(jnp.sort(n), n), x.argmin(0)

    x = normal(6, 333)
    x[0, :4] = np.nan, -0.0, 0.0, np.inf
    run(x, random.integers(15, size=100))


@program
def linear_algebra():
    @jax.jit
    def run(a, b):
        gram = a @ a.T + jnp.eye(12)
        solved = jnp.linalg.solve(gram, b), jnp.linalg.cholesky(gram), jnp.linalg.slogdet(gram)
        return solved, jnp.linalg.eigh(gram), jnp.linalg.qr(a), jnp.linalg.svd(a)

    run(normal(12, 12), normal(12))


@program
def conjugate_gradients():
    a = normal(40, 40)
    jax.jit(lambda a, b: jax.scipy.sparse.linalg.cg(a @ a.T + 9 * jnp.eye(40), b)[0])(a, a[0])


@program
def signals():
    @jax.jit
    def run(x):
        spectrum = jnp.fft.rfft(x * jnp.hanning(256))
        filtered = jnp.convolve(x[0], x[1, :9]), jax.image.resize(x, (8, 100), "cubic")
        return jnp.abs(spectrum), jnp.fft.irfft(spectrum * spectrum.conj()), filtered

    run(normal(4, 256))


@program
def indexing():
    @jax.jit
    def run(x, at):
        summed = jax.ops.segment_sum(x, at, 10), jnp.bincount(at, length=12), jnp.histogram(x, 8)
        written = x.at[at].set(x[::-1]), x.at[at].max(1.0), x.at[at].mul(x), jnp.roll(x, at[0], 0)
        return summed, written, jax.vmap(lambda row, i: row[i % 5])(x, at), jnp.pad(x, 2, "reflect")

    run(normal(64, 5), random.integers(12, size=64))


@program
def special_functions():
    @jax.jit
    def run(x):
        special, positive = jax.scipy.special, jnp.abs(x) + 1e-3
        plain = jnp.sin(30 * x), jnp.tan(x), jnp.arctan2(x, x[::-1]), positive**x, jnp.log1p(x)
        return (
            plain,
            special.gammaln(positive),
            special.digamma(positive),
            special.ndtr(x),
            special.erf(x),
        )

    run(3 * normal(5000))


@program
def quantised_inference():
    @jax.jit
    def run(x, w):
        scale = jnp.abs(x).max() / 127
        codes = jnp.round(x / scale).astype(np.int8)
        product = lax.dot(codes, w, preferred_element_type=np.int32)
        return (
            product * scale,
            (product >> 3) % 7,
            x.astype(jnp.float8_e4m3fn),
            x.astype(np.float16).var(0),
        )

    run(normal(16, 32), random.integers(-127, 127, (32, 8), np.int8))


@program
def double_precision():
    jax.config.update("jax_enable_x64", True)

    def energy(positions):
        gaps = positions[:, None] - positions
        return (1 / jnp.sqrt((gaps**2).sum(-1) + 0.01)).sum()

    jax.jit(jax.hessian(energy))(normal(6, 3, dtype=np.float64))
    jax.config.update("jax_enable_x64", False)


@program
def reorderable_arithmetic():
    jax.jit(lambda x: (x - 1.0) + 1e-8)(np.ones(4, np.float32))
    jax.jit(lambda x: (x.sum(), x @ x, (x / 3 * 3 == x).sum()))(
        np.tile(np.float32([1e8, 1, -1e8]), 9999)
    )
    jax.jit(lambda x: x.astype(jnp.bfloat16).astype(np.float32) - x)(normal(100))
    jax.jit(lambda x: (x.sum(), x @ x))(np.full(100_000, 0.1, np.float32))


@in_both_precisions
def distilgpt2(dtype):
    from tools import distilgpt2

    distilgpt2.main(dtype)


@program
def adaptive_ode():
    import diffrax

    def lorenz(t, y, _):
        return jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - y[2] * 8 / 3]
        )

    steps = diffrax.PIDController(rtol=1e-4, atol=1e-6)
    term, start = diffrax.ODETerm(lorenz), jnp.ones(3)
    diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 5, 0.01, start, stepsize_controller=steps)


@program
def sharded_training():
    """The first to run, as it sets the number of devices."""
    import optax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", 4)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("batch", "model"))

    def on(*axes):
        return NamedSharding(mesh, PartitionSpec(*axes))

    def loss(params, x):
        hidden = lax.with_sharding_constraint(jax.nn.gelu(x @ params[0]), on("batch", "model"))
        return jnp.square(hidden @ params[1] - x).mean()

    params = jax.device_put([normal(8, 32), normal(32, 8)], [on(None, "model"), on("model")])
    train(loss, params, optax.adam(1e-2), lambda: [jax.device_put(normal(16, 8), on("batch"))])


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    for name in sys.argv[1:]:
        PROGRAMS[name]()
