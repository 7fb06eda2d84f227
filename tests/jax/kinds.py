"""Programs of each fault's kind, with NumPy's answers. As a script, prints the guarded failures."""

import functools
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

import safecast

KINDS = {}


def kind(name, function, *arguments, right=None):
    """`right` defaults to the same function on NumPy's arrays."""
    with np.errstate(all="ignore"):
        KINDS[name] = function, arguments, function(*arguments) if right is None else right


def pairwise_max(x):
    return x.reshape(-1, 2).max(1)


def add_8_bit_kinds(dtype):
    generator, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = generator.integers(limits.min, limits.max, (2, 64, 128), dtype, endpoint=True)
    other = np.uint8 if limits.min else np.int8
    fractions = generator.integers(0, 400, (64, 128)) / 4
    name = np.dtype(dtype).name
    kind(f"{name} add", lambda a, b: pairwise_max(a + b), a, b)
    kind(f"{name} chain", lambda a, b: pairwise_max(abs(-(a * b) - a)), a, b)
    kind(f"{name} sign change", lambda a: pairwise_max(a.astype(other)), a)
    kind(f"{name} float sum", lambda a, b: (a - b).astype(np.float32).sum(1), a, b)
    kind(f"{name} after the reduction", lambda a, b: pairwise_max(a) * b.ravel()[:4096], a, b)
    kind(
        f"{name} beside the reduction", lambda a, b: pairwise_max(a) + (b + b), a, b.ravel()[:4096]
    )
    quotient = np.trunc(a / 7).astype(dtype)
    kind(f"{name} divide", lambda a, b: pairwise_max(lax.div(a, b)), a, np.full_like(a, 7),
         right=pairwise_max(quotient))  # fmt: skip
    for source in (np.float32, ml_dtypes.bfloat16):
        x = fractions.astype(source)
        kind(f"{name} from {x.dtype}", lambda x: pairwise_max(x.astype(dtype)), x)
    kind(f"{name} from a dot", lambda x: (x @ x.T / 8192).astype(dtype), np.float32(fractions // 1))
    kind(f"{name} still saturates", lambda x: pairwise_max(x.astype(dtype)),
         np.resize(np.float32([1e9, 1e9, -1e9, -1e9, np.nan, np.nan]), 6 * 1024),
         right=np.resize([limits.max, limits.min, 0], 3 * 1024))  # fmt: skip


def add_update_kinds():
    x = np.arange(48, dtype=np.int32).reshape(8, 6)
    shifted = np.concatenate([x[:1], x[:-1]])
    kind("shift rows", lambda x: x.at[1:].set(x[:-1])[None], x, right=shifted[None])
    kind("shift columns", lambda x: x.at[:, 1:].set(x[:, :-1])[..., None], x.T,
         right=shifted.T[..., None])  # fmt: skip
    kind("shift and add", lambda x: x.at[1:].add(x[:-1])[None], x,
         right=np.concatenate([x[:1], x[1:] + x[:-1]])[None])  # fmt: skip
    kind("shift after ravel", lambda x: lax.dynamic_update_slice(x.ravel(), x[:-1].ravel(), [6]), x,
         right=shifted.ravel())  # fmt: skip
    kind("shift of a repeated expression", lambda x: (x + 1).at[1:].set((x + 1)[:-1])[None], x,
         right=shifted[None] + 1)  # fmt: skip
    kind("shift by a traced start",
         lambda x, i: x.at[1:].set(lax.dynamic_slice(x, (i, 0), (7, 6)))[None],
         x, 0, right=shifted[None])  # fmt: skip
    kind("reversed row", lambda x: x.at[0].set(x[0, ::-1])[None], x,
         right=np.concatenate([x[:1, ::-1], x[1:]])[None])  # fmt: skip


def add_nan_kinds():
    x = np.float32([np.nan, 2])
    kind("square at least zero", lambda x: x * x >= 0, x)
    kind("exponential at least zero", lambda x: jnp.exp(x) >= 0, x, right=[False, True])
    kind("zero at most a maximum", lambda x: lax.le(0.0, jnp.maximum(x, 0)), x, right=[False, True])
    kind("at least a slice of computed zeros",
         lambda x, i: abs(x) >= lax.dynamic_slice(jnp.tile(jnp.log(jnp.ones(2)), 2), (i,), (2,)),
         x, 1, right=[False, True])  # fmt: skip
    kind("at least a mask that cancels", lambda x: abs(x) >= ((x > 1) ^ (x > 1)).astype(x.dtype), x)
    kind("scalar at least zero", lambda x: abs(x) >= 0, x[0])
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        grid = np.ones((64, 128), dtype)
        grid[3, 5], grid[4, 6], grid[4, 7] = np.nan, np.inf, -np.inf
        wide = grid.astype(np.float32)
        kind(f"{grid.dtype} max keeps NaN", lambda x: x.max(1), grid, right=wide.max(1))
        kind(f"{grid.dtype} min keeps NaN", lambda x: x.min(0), grid, right=wide.min(0))
        short = grid.reshape(-1, 4)
        kind(f"{grid.dtype} short max keeps NaN", lambda x: x.max(1), short,
             right=wide.reshape(-1, 4).max(1))  # fmt: skip
        kind(f"{grid.dtype} capped dot keeps NaN", lambda x: jnp.minimum(x[:, 5:6] @ x[:1], 7),
             grid, right=np.minimum(wide[:, 5:6] @ wide[:1], 7))  # fmt: skip
    kind("pooling keeps NaN",
         lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 2), "VALID"),
         wide, right=wide.reshape(32, 2, 64, 2).max((1, 3)))  # fmt: skip
    kind(
        "relu keeps NaN", lambda x: jnp.maximum(x, 0).sum(1), wide, right=np.maximum(wide, 0).sum(1)
    )


def add_indexing_kinds():
    x, window = np.arange(400, dtype=np.int32), lax.dynamic_slice

    def nested(x, i, j):
        return window(window(x, [i], [150]), [j], [2])

    kind("outer start past the end", nested, x, 0, 300, right=[148, 149])
    kind("inner start past the end", nested, x, 390, 0, right=[250, 251])
    kind("narrow starts", nested, x, np.uint8(200), np.uint8(100), right=[300, 301])
    kind("nested gathers", jax.vmap(nested, (None, 0, 0)), x, np.array([0]), np.array([300]),
         right=[[148, 149]])  # fmt: skip
    kind("slice of a roll", lambda x, i, j: window(jnp.roll(x, i), [j], [2]), x, 4, 999,
         right=[394, 395])  # fmt: skip
    kind("constant unsigned index", lambda x: x[jnp.uint8(200)], x, right=200)
    kind("two gather components", lambda x, i: window(x, i, (3, 2)).at[i[0], i[1]].get(mode="clip"),
         x.reshape(20, 20), np.array([30, 4]), right=19 * 20 + 5)  # fmt: skip


def add_scaled_slice_kinds():
    x, window = (
        np.arange(1, 7, dtype=np.int32),
        functools.partial(lax.dynamic_slice_in_dim, slice_size=4),
    )
    for name, scaled, right in (
        ("slice", lambda x, i, z: window(x, i) * z, 9),
        ("slice and a literal", lambda x, i, z: 2 * window(x, i) * z + 0, 18),
        ("slice, as a dot", lambda x, i, z: (window(x, i)[:, None] @ z.reshape(1, 1))[:, 0], 9),
        ("roll", lambda x, i, z: jnp.roll(x, i) * z, 3),
    ):
        kind(f"element of a scaled {name}", lambda x, i, z, f=scaled: f(x, i, z)[i], x, 1, 3,
             right=right)  # fmt: skip


def add_hunted_kinds():
    def taken_back(x):
        return lax.slice(lax.broadcast(x, [2]), [0, 0], [1, len(x)])

    nans, zeros = np.float32([np.nan] * 2), np.zeros(2, np.float16)
    kind("sliced broadcast of abs", lambda x: taken_back(abs(x)) >= 0, nans, right=[[0, 0]])
    kind("computed zero", lambda x: abs(x) >= lax.log1p(np.zeros(2, x.dtype)), nans, right=[0, 0])
    kind("zero from a product", lambda x: jnp.log(jnp.ones((1, 1))) @ jnp.ones(1) <= abs(x),
         nans[:1], right=[0])  # fmt: skip
    kind("sliced tiny divisor", lambda x: x / jnp.full(4, 1e-6, x.dtype)[:2], zeros, right=zeros)

    for name, zero in {
        "a test against itself": lambda x: ((x > 0) ^ (x > 0)).astype(x.dtype),
        "masked bits": lambda x: (x.astype(int) << 1 & 1).astype(x.dtype),
        "padding": lambda x: jnp.pad(x[:1] * 0, (1, 0)),
    }.items():
        kind(f"angle of {name}", lambda x, f=zero: jnp.arctan2(f(x), f(x)), np.float32([1, 1]),
             right=[0, 0])  # fmt: skip

    def shifted(is_set, x):
        return lax.shift_right_logical(jnp.where(is_set, np.array(-1, x.dtype), x), x)

    if hasattr(jnp, "int2") and jax.__version_info__ >= (0, 7, 1):

        def greatest(x, y):
            rows = jnp.concatenate([y, jnp.broadcast_to(x, (2, 2, 2))])
            return lax.reduce(rows, np.array(-2, "int2"), lambda a, b: lax.select(a > b, a, b), [0])

        rows = np.resize(np.array([0, 1, -2, -1, 0, 1, -2, 0, 1, -2, -1, 1], "int2"), (3, 2, 2))
        kind("int2 maximum by hand", greatest, np.array([1, -2], "int2"), rows, right=[[1, 1]] * 2)
        kind("shift of an int2 constant", shifted, np.ones(1, bool), np.ones(1, "int2"), right=[1])
        least, one = np.full(2, -2, "int2"), np.ones(4, "int2")
        kind("int2 constant as an update",
             lambda x, i: lax.dynamic_update_slice(x, least, [i]).astype(float), one, np.int32(1),
             right=[1, -2, -2, 1])  # fmt: skip
        kind("int2 constant as a choice",
             lambda p: jnp.where(p, np.zeros((), "int2"), least[0]) != least[0], np.arange(4) < 2,
             right=[1, 1, 0, 0])  # fmt: skip


def add_loop_kinds():
    def trips(start, goes_on, step):
        def count(n):
            return lax.while_loop(
                lambda s: goes_on(s[0]), lambda s: (step(s[0]), s[1] + 1), (start, n)
            )[1]

        return count

    kind("step past the bound", trips(0, lambda i: i < 1, lambda i: i + 1 + 1), 0, right=1)
    twice = jax.jit(lambda n: n + n)
    for name, goes_on, step in (
        ("idle step", lambda i: i >= 252, lambda i: (i | np.uint8(0)) + np.uint8(255)),
        ("idle test", lambda i: jnp.negative(-i) >= 252, lambda i: i + np.uint8(255)),
        ("overwritten step", lambda i: i >= 252,
         lambda i: lax.dynamic_update_slice(np.uint8(0), i, ()) + np.uint8(255)),
        ("chosen factor", lambda i: i >= 252,
         lambda i: lax.select(True, np.uint8(1), np.uint8(0)) * i + np.uint8(255)),
        ("step through an array", lambda i: i >= 252,
         lambda i: jnp.negative(-lax.broadcast(i, [2]))[:1].reshape(()) + np.uint8(255)),
        ("computed bound", lambda i: i >= lax.neg(np.uint8(4)), lambda i: i + np.uint8(255)),
        ("bound from calls", lambda i: i >= twice(twice(twice(np.uint8(31))) + np.uint8(2)),
         lambda i: i + np.uint8(255)),
        ("bound from a table", lambda i: i >= lax.rev(np.uint8([252, 1]), [0])[1],
         lambda i: i + np.uint8(255)),
    ):  # fmt: skip
        kind(f"countdown with {name}", trips(np.uint8(255), goes_on, step), 0, right=4)
    for name, test in (
        ("a call", jax.jit(lambda i, last: i > last)),
        ("an idle and", lambda i, last: (i > last) & True),
        ("a choice of bools", lambda i, last: jnp.where(i > last, True, False)),
        ("a test for true", lambda i, last: jnp.equal(i > last, True)),
        ("a test for false", lambda i, last: jnp.not_equal(False, i > last)),
    ):
        goes_on = functools.partial(lambda test, i: test(i, np.uint8(251)), test)
        countdown = trips(np.uint8(255), goes_on, lambda i: i + np.uint8(255))
        kind(f"countdown that ends by {name}", countdown, 0, right=4)
        goes_on = functools.partial(lambda test, i: test(np.int8(120), i), test)
        wrapping = trips(np.int8(100), goes_on, lambda i: i + 100)
        kind(f"wrapping count that ends by {name}", wrapping, 0, right=13)
    kind("empty inclusive loop", trips(4, lambda i: i <= 3, lambda i: i + 2), 0, right=0)
    kind(
        "int8 counter wraps", trips(np.int8(100), lambda i: i < 120, lambda i: i + 100), 0, right=13
    )


def add_convolution_kinds():
    x, kernel = np.arange(64, dtype=np.float32).reshape(1, 2, 4, 8), np.eye(8, dtype=np.float32)

    def convolve(padding, dilation=1):
        order = ("NHWC", "HWIO", "NHWC")
        return lambda x: lax.conv_general_dilated(
            x, kernel[None, None], (1, 1), [(0, 0), padding], (1, dilation), None, order
        )

    zero = np.zeros((1, 2, 1, 8))
    kind("crop low, pad high", convolve((-1, 1)), x, right=np.concatenate([x[:, :, 1:], zero], 2))
    kind("crop past the input", convolve((-5, 3)), x, right=np.zeros((1, 2, 2, 8)))
    kind("crop of a dilated input", convolve((-5, 1), 2), x,
         right=np.concatenate([zero, x[:, :, 3:], zero], 2))  # fmt: skip
    for dtype, gap in (("float32", 3), ("int8", 2)):
        kind(f"{dtype} dilation that looks like groups",
             lambda x, k, gap=gap: lax.conv_general_dilated(
                 x, k, (1, gap - 1), [(2, 0), (0, 0)], (1, gap)),
             np.ones((1, 1, 1, 4), dtype), np.ones((1, 1, 3, gap), dtype),
             right=np.ones((1, 1, 1, 4 if gap == 3 else 6)))  # fmt: skip


def add_tiny_dot_kinds(dtype):
    m, x = np.eye(3, dtype=dtype), np.resize(np.array([1, 2, 3, 4], dtype), (32769, 3))
    kind(f"{x.dtype} sum after a tiny dot", lambda m, x: ((m @ x.T) ** 2).sum(0), m, x)
    kind(f"{x.dtype} max after a tiny dot", lambda m, x: abs(m @ x.T).max(0), m, x)


def add_sub_byte_kinds(dtype):
    x = (np.arange(24).reshape(4, 6) % 7).astype(dtype)
    kind(f"{x.dtype} reshape", lambda x: x.reshape(-1), x)
    kind(f"{x.dtype} transpose", lambda x: x.T, x)
    kind(f"{x.dtype} element", lambda x: x[1, 2], x)
    kind(f"{x.dtype} from a transpose", lambda x: (x.T + 1).astype(dtype), x.astype(np.int32) - 1)
    kind(f"{x.dtype} row update", lambda x: x.at[1].set(x[0]), x, right=x[[0, 0, 2, 3]])


def add_4_bit_wrap_kinds(dtype, wide):
    limits = ml_dtypes.iinfo(dtype)
    values = np.arange(limits.min, limits.max + 1, dtype=wide)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))

    def wrapping(name, function, right):
        kind(f"{limits.dtype} {name} wraps", lambda x, y: function(x, y).astype(wide),
             x.astype(dtype), y.astype(dtype), right=right.astype(dtype))  # fmt: skip

    wrapping("add", lax.add, x + y)
    wrapping("subtract", lax.sub, x - y)
    wrapping("multiply", lax.mul, x * y)
    wrapping("not", lambda x, _: lax.bitwise_not(x), ~x)
    wrapping("shift", lambda x, _: lax.shift_left(x, np.array(2, dtype)), x << 2)
    wrapping("add in a branch", lambda x, y: lax.cond(True, lax.add, lax.sub, x, y), x + y)
    wrapping("add, transposed twice", lambda x, y: lax.add(x, y)[None].T.T[0], x + y)
    weights = np.ones((256, 3), dtype)
    kind(f"{limits.dtype} add wraps before a dot",
         lambda x, y, w: lax.dot(lax.add(x, y)[None], w, preferred_element_type=np.int32),
         x.astype(dtype), y.astype(dtype), weights,
         right=(x + y).astype(dtype).astype(int)[None] @ weights.astype(int))  # fmt: skip


def add_packed_kinds(dtype):
    limits = ml_dtypes.iinfo(dtype)
    wide = np.random.default_rng(0).integers(limits.min, limits.max + 1, (67, 2), np.int8)
    least, zero = np.array(limits.min, dtype), np.array(0, dtype)

    def packed(name, function, right):
        kind(f"{limits.dtype} {name}", function, wide.astype(dtype), right=right.astype(dtype))

    packed("maximum", lambda x: lax.reduce(x, least, lax.max, (1,)), wide.max(1))
    packed("sum", lambda x: lax.reduce(x, zero, lax.add, (0,)), wide.sum(0))
    packed("unit axis", lambda x: lax.reduce(x[:, :1], least, lax.max, (1,)), wide[:, 0])
    packed("window", lambda x: lax.reduce_window(x, least, lax.max, (1, 2), (1, 1), "VALID"),
           wide.max(1, keepdims=True))  # fmt: skip
    packed("pad", lambda x: lax.pad(x, zero, [(1, 1, 0)] * 2), np.pad(wide, 1))
    packed("concatenate", lambda x: lax.concatenate([x, x], 1), np.hstack([wide, wide]))
    packed("scatter", lambda x: x.at[np.array([2, 0])].set(x[5:7]), wide[[6, 1, 5, *range(3, 67)]])


def add_hidden_chain_kinds():
    """Chains that form only once XLA has inlined calls, or removed what does nothing."""
    x, nan = np.arange(1, 9, dtype=np.int32), np.float32([np.nan, 1])
    shifted = np.concatenate([x[:1], x[:-1]])[None]

    def shift(name, change, target=lambda x: x):
        kind(
            f"shift {name}", lambda x: target(x).at[1:].set(change(x[:-1]))[None], x, right=shifted
        )

    def among_many_calls(u):
        return [jnp.where(u + n > 0, u, 0) for n in range(300)][150]

    shift("after 300 ops", lambda u: functools.reduce(jnp.maximum, range(-300, 0), u))
    shift("among 300 calls", among_many_calls)
    shift("of a unit sum", lambda u: u[:, None].sum(1))
    shift("of a pair's maximum", lambda u: jnp.stack([u, -u], 1).max(1))
    shift("through exp2", lambda u: jnp.round(jnp.log2(jnp.exp2(u * 1.0))).astype(int))
    shift("through a unit dot", lambda u: (u[:, None] @ jnp.full((1, 1), 2))[:, 0] // 2)
    shift("through a batch of unit dots", lambda u: jax.vmap(jnp.dot)(u[:, None], u[:, None] ** 0))
    shift("through an outer product", lambda u: jnp.tensordot(u, jnp.ones(1, int), 0)[:, 0])
    shift("through a unit convolution", lambda u: jnp.convolve(u, jnp.ones(1)).astype(int))
    shift("through an idle sort", lambda u: jnp.sort(u[:, None], 1)[:, 0])
    shift("through a short dot", lambda u: jnp.stack([u, u], 1) @ jnp.array([2, -1]))
    shift("into x + 0", lambda u: u, lambda x: x + 0)
    shift("into a row of its broadcast", lambda u: u, lambda x: lax.broadcast(x, [2])[0])
    shift("into a part of a join", lambda u: u, lambda x: jnp.concatenate([x, -x])[:8])
    shift("in a branch", lambda u: lax.cond(True, lambda: u, lambda: -u))
    square = np.arange(16, dtype=np.int32).reshape(4, 4)
    kind("column into a row", lambda x: x.at[1].set(x[:, 0])[None], square,
         right=np.stack([square[0], square[:, 0], *square[2:]])[None])  # fmt: skip
    kind("first element taken from all", lambda x: x.at[:-1].set(x[:-1] - x[0])[None], x,
         right=[[0, 1, 2, 3, 4, 5, 6, 8]])  # fmt: skip
    for name, nothing in {
        "plus zero": lambda y: y + 0.0,
        "times one": lambda y: 1.0 * y / 1.0,
        "negated twice": lambda y: -jnp.negative(y),
        "summed over a unit axis": lambda y: y[None].sum(0),
        "joined and cut": lambda y: jnp.concatenate([y, nan])[:2],
        "sliced whole": lambda y: lax.dynamic_slice(y, [0], [2]),
        "chosen for certain": lambda y: jnp.where(True, y, -1),
    }.items():
        kind(f"abs {name}", lambda x, f=nothing: f(abs(x)) >= 0, nan, right=[False, True])
    halves = np.full(8, 512, np.float16)
    kind("reshaped quotient", lambda a, b: (a / b).reshape(2, 4) / b.reshape(2, 4), halves, halves)
    octets = np.full((2, 64, 128), 150, np.uint8)
    kind("uint8 running sum", lambda x: x[0].cumsum(0, np.uint8).max(1), octets)
    kind("uint8 outer product", lambda x: (x[0, :1].T @ x[1, :1]).max(1), octets)
    kind(
        "uint8 added in place", lambda x: x.at[:].add(x).max(1), octets, right=np.full((2, 128), 44)
    )


def add_fused_reduction_kinds():
    a = np.float32(np.arange(512) % 7)
    b = np.where(np.arange(512) == 300, np.float32("nan"), a)
    grid, octets = a[:, None] + b, np.resize(np.uint8([200, 100, 57]), (48, 48))

    def numpy_of(x):
        return np if isinstance(x, np.ndarray) else jnp

    for axis in (0, 1, None):
        kind(f"nearest along {axis}", lambda a, b, n=axis: abs(a[:, None] - b).min(n), a, b)
        kind(f"largest gap along {axis}", lambda x, n=axis: abs(x - x[::-1]).max(n), grid)
        kind(f"pairwise maximum along {axis}",
             lambda a, b, n=axis: numpy_of(a).maximum(a[:, None], b).sum(n), b, a)  # fmt: skip
        kind(f"hinge along {axis}",
             lambda a, b, n=axis: numpy_of(a).maximum(a[:, None] - b, 0).sum(n), a, b)  # fmt: skip
        kind(f"uint8 min-plus along {axis}", lambda d, n=axis: (d[:, :, None] + d).min(n), octets)

    def clipped_sums(x):
        return numpy_of(x).minimum(numpy_of(x).maximum(0, x), 1).astype(np.float32).sum(1)

    for dtype, length in itertools.product((np.float32, ml_dtypes.bfloat16), (1, 3, 67)):
        x = np.resize(np.array([np.nan, 1, -1, 2, 1], dtype), (4099, length))
        kind(f"{x.dtype} clipped rows of {length}", clipped_sums, x)


def add_softmax_kinds():
    x = np.float32(np.random.default_rng(0).normal(size=(8, 100)) * 1e10)
    for name, logits in {
        "product": lambda x: x * 0.3,
        "quotient": lambda x: x / 0.3,
        "negated square": lambda x: -(x * x),
        "slice": lambda x: (x * 0.3)[:, 1:],
        "transpose": lambda x: (x * 0.3).T,
    }.items():
        one_hot = logits(x) == logits(x).max(1, keepdims=True)
        kind(f"softmax of a {name}", lambda x, f=logits: jax.nn.softmax(f(x)), x, right=one_hot)
    mask, short = np.tri(8, dtype=bool), x[:, :8]
    masked = np.where(mask, short * 0.3, -np.inf)
    kind("causal softmax", lambda x: jax.nn.softmax(jax.numpy.where(mask, x * 0.3, -np.inf)), short,
         right=masked == masked.max(1, keepdims=True))  # fmt: skip

    def shifted(x, margin):
        return jnp.exp(x * 0.3 - ((x * 0.3).max(1, keepdims=True) + margin))

    kind("shift by a maximum and a margin", shifted, x, np.float32(1),
         right=x == x.max(1, keepdims=True))  # fmt: skip
    kind("log-softmax of a product", lambda x: jax.nn.log_softmax(x * 0.3).max(1), x, right=[0] * 8)


def add_reducer_kinds():
    x, zero = np.arange(6, 54, 6, dtype=np.int32), np.int32(0)

    def larger(a, b):
        return lax.fori_loop(0, 100, lambda _, most: jnp.maximum(most, b), a)

    def at_rows(x, row):
        return x.at[row, 1:].apply(lambda n: jnp.gcd(n, 8))

    kind("counted loop in a reducer", lambda x: lax.reduce(x, zero, larger, [0]), x, right=48)
    kind("gcd of columns", lambda x: lax.reduce(x, zero, jnp.gcd, [0]), x.reshape(2, 4),
         right=[6, 12, 6, 24])  # fmt: skip
    kind("gcd of one", lambda x: lax.reduce(x[:, None], zero, jnp.gcd, [1]), x, right=x)
    kind("gcd of windows",
         lambda x: lax.reduce_window(x, zero, jnp.gcd, [2], [2], [(1, 1)], None, [2]), x,
         right=[12] * 4)  # fmt: skip
    kind("gcd in a scatter", jax.vmap(at_rows), x.reshape(2, 2, 2), np.int32([1, 5]),
         right=[[[6, 12], [18, 8]], [[30, 36], [42, 48]]])  # fmt: skip
    kind("gradient of a scalar pool",
         jax.grad(lambda x: 3 * lax.reduce_window(x, -np.inf, lax.max, (), (), ())), np.float32(2),
         right=3)  # fmt: skip

    @jax.grad
    def no_window(x):
        return lax.reduce_window(x, -np.inf, lax.max, (3, 2), (1, 1), "VALID").sum()

    kind("gradient of no window", lambda x: no_window(jnp.ones_like(x)), np.ones((2, 5000), "f4"),
         right=np.zeros((2, 5000)))  # fmt: skip


add_reducer_kinds()
add_hidden_chain_kinds()
add_fused_reduction_kinds()
add_softmax_kinds()
add_4_bit_wrap_kinds(ml_dtypes.int4, np.int8)
add_4_bit_wrap_kinds(ml_dtypes.uint4, np.uint8)
add_packed_kinds(ml_dtypes.int2)
add_packed_kinds(ml_dtypes.uint2)
add_packed_kinds(ml_dtypes.int4)
add_tiny_dot_kinds(np.float32)
add_tiny_dot_kinds(np.int32)
add_sub_byte_kinds(ml_dtypes.int4)
add_sub_byte_kinds(ml_dtypes.uint4)
add_8_bit_kinds(np.int8)
add_8_bit_kinds(np.uint8)
add_update_kinds()
add_nan_kinds()
add_indexing_kinds()
add_scaled_slice_kinds()
add_hunted_kinds()
add_loop_kinds()
add_convolution_kinds()
kind("huge divisor that is itself a quotient",
     lambda x: x / (jnp.full(2, 1e38) / jnp.arange(1.0, 3)[:1]),
     np.float32([1e38, -2e38]), right=np.float32([1, -2]))  # fmt: skip
kind("huge divisor that is a sum", lambda x: x / (jnp.full(2, 5e37) + jnp.full(2, 5e37)),
     np.float32([1e38, -2e38]), right=np.float32([1, -2]))  # fmt: skip
kind("one element of a slice that a convolution scales",
     lambda x, i, k: lax.conv(lax.dynamic_slice(x, [i], [2])[None, None], k, [1], "SAME")[0, 0][i],
     np.int32([1, 2, 3]), 1, np.int32([[[5]]]), right=15)  # fmt: skip
for update, right in {"add": [10, 17], "multiply": [10, 30], "max": [10, 15]}.items():
    kind(f"{update} at one element of a multiple of a slice",
         lambda x, i, by, f=update: getattr((lax.dynamic_slice(x, [i], [2]) * by).at[i], f)(2),
         np.int32([1, 2, 3]), 1, np.int32(5), right=right)  # fmt: skip
kind("float16 sum of a long broadcast",
     lambda x: lax.reduce(lax.broadcast(x, [2**17]), np.float16(0), lax.add, [0]),
     np.float16([0, 2**-8]), right=[0, 512])  # fmt: skip
for name, divisor in {
    "number": np.complex64(1e38j),
    "table": np.complex64([1e38j, 1e38, 5e37 + 5e37j]),
    "long table": np.resize(np.complex64([1e38j, 1e38, 5e37 + 5e37j]), 120),
}.items():
    kind(f"huge complex {name} as a divisor", lambda x, by=divisor: (x / by).real,
         np.atleast_1d(divisor), right=np.ones(divisor.size))  # fmt: skip
kind("tiny divisor that is negated", lambda x: x / -jnp.full(2, 2.0**-20, "float16"),
     np.float16([2.0**-10, 0]), right=[-1024, 0])  # fmt: skip
kind(
    "size of an infinite complex constant",
    lambda: jnp.abs(np.array([complex(np.inf, np.nan), 3 + 4j], np.complex64)),
    right=[np.inf, 5],
)


def is_right(name):
    function, arguments, right = KINDS[name]
    got = np.asarray(jax.jit(function)(*arguments)).astype(np.float64)
    return np.array_equal(got, np.asarray(right).astype(np.float64), equal_nan=True)


if __name__ == "__main__":
    safecast.install()
    print([name for name in KINDS if not is_right(name)])
