"""Prints the programs that, split over four devices and guarded, differ from one device's run."""

import itertools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import safecast

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
GRID = np.float32(np.arange(128 * 256).reshape(128, 256) % 11)
HOLED = np.where(np.arange(GRID.size).reshape(GRID.shape) == 777, np.float32("nan"), GRID)
LINE = np.float32([1, 2, 4, 8])
FLOATS = ("float32", "bfloat16", "float16")
ROWS = np.arange(128) % 2


def on(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()), ["d"]), PartitionSpec(*axes))


def whole(x):
    return lax.with_sharding_constraint(x, on())


def transposed(function):
    return lambda y: jax.linear_transpose(function, LINE)(y)[0]


def neighbours(x):
    return jnp.roll(x, 1) + jnp.roll(x, -1)


def late_update(x):
    return lax.dynamic_update_slice(x, x[:1] * 0, [x[0].astype(int) * 9])


def spread(x):
    """The padded operand is replicated, and the result is sharded as x is."""
    return x + lax.pad(x.sum() * np.float32([3, 5]), 0.0, [(0, 1, 1)])


def upsampled(x):
    image, kernel = whole(x[None, None, 1:] * 2), np.float32([[[1, 3]]])
    return x + lax.conv_general_dilated(image, kernel, [1], [(-1, 1)], lhs_dilation=[2])[0, 0]


def pooled(size, stride, front):
    return lambda x: whole(lax.reduce_window(x, 0.0, lax.add, [size], [stride], [(front, 0)]))


def peaks(x):
    window = [3] + [1] * (x.ndim - 1)
    return (lax.reduce_window(x, -np.inf, lax.max, window, [1] * x.ndim, "SAME") ** 2).sum()


def shifted_rows(x):
    x = whole(x)
    i, j, k, column = x[0, :4].astype(np.uint32) % 2
    rows = lax.pad(lax.dynamic_slice(x, [i, j], [124, 1]), x[1, 1], [(1, -1, 0), (1, 0, 0)])
    part = lax.dynamic_slice(rows, [k, column], [124, 1])[88:92]
    return lax.with_sharding_constraint(part, on("d"))


def cropped_windows(x):
    sums = lax.reduce_window(whole(x[0, :70]), 0.0, lax.add, [2], [1], [(-1, 1)], [1], [2])
    return whole(lax.with_sharding_constraint(sums, on("d")))


def pooled_padding(x):
    return lax.reduce_window(x, 0.0, lax.add, [1], [1], [(-5, 2)])


def shifted(shift):
    return lambda x: whole(lax.with_sharding_constraint(shift(whole(x)), on("d")))


PROGRAMS = {
    "a pad that shifts": (shifted(lambda x: lax.pad(x, 0.0, [(1, -1, 0)])), LINE),
    "an element of the padding": (lambda x: jnp.pad(x, (0, 3))[5], LINE),
    "the padding after a dilation": (lambda x: lax.pad(x, 0.0, [(0, 3, 1)])[8:9], LINE),
    "the padding, reshaped": (lambda x: jnp.pad(x, (0, 4)).reshape(8, 1).reshape(8)[5], LINE),
    "a window in the padding": (pooled_padding, LINE),
    "shifted labels": (shifted(lambda x: jnp.pad(x, (1, 0))[:-1]), LINE),
    "rows of a shifted slice": (shifted_rows, GRID),
    "windows that crop": (cropped_windows, GRID),
    "gradient of overlapping pools": (jax.grad(peaks), GRID[:8, :3]),
    "one padded window": (pooled(3, 3, 1), LINE),
    "one window longer than its array": (pooled(6, 4, 2), LINE),
    "regression": (lambda x: ((x.reshape(-1, 2) @ np.float32([1, -1])) ** 2).sum(), GRID),
    "clamped update": (late_update, LINE),
    "clamped row": (lambda x: lax.dynamic_update_slice(x, -x[:1], [999, 0]), GRID),
    "clamped slice": (lambda x: x[:2] + lax.dynamic_slice(x, [x[3].astype(int)], [2]), LINE),
    "clamped rows": (
        lambda x: x[:64] + lax.dynamic_slice(x, [x[0, 9].astype(int) * 11, 0], [64, 256]),
        GRID,
    ),
    "xor of rows": (lambda x: lax.reduce(x.astype(int), 0, lax.bitwise_xor, [0]), GRID),
    "least by select": (
        lambda x: lax.reduce(x, 99.0, lambda a, b: lax.select(a < b, a, b), [0]),
        GRID,
    ),
    "greatest by row": (lambda x: whole(jnp.zeros((2, 256)).at[ROWS].max(x - 5)), HOLED),
    "least by row": (lambda x: whole(jnp.zeros((2, 256)).at[ROWS].min(x - 5)), HOLED),
    "cropped transposed convolution": (upsampled, LINE),
    "greatest by a call": (lambda x: lax.reduce(x, -9.0, jax.jit(lax.max), [0]), HOLED),
    "xor by a call": (lambda x: lax.reduce(x.astype(int), 0, jax.jit(lax.bitwise_xor), [0]), GRID),
    "last by a long stride": (lambda x: lax.slice(x, [3], [4], [5]), LINE),
    "last row by a stride": (lambda x: lax.slice(x, [3, 1], [4, 9], [3, 2]), GRID[:4]),
    "two updates": (lambda x: x.at[1:3].set(-x[:2]).at[1:2].set(9), LINE),
    "update of a whole": (lambda x: x + whole(x * 2).at[1].set(9), LINE),
    "interior padding": (spread, LINE),
    "twice transposed roll": (transposed(transposed(neighbours)), LINE),
}
for axis, (name, reduction) in itertools.product(
    (0, 1, None),
    {
        "max": lambda x, axis: x.max(axis),
        "largest gap": lambda x, axis: abs(x - 5).max(axis),
        "bfloat16 min": lambda x, axis: x.astype(jnp.bfloat16).min(axis),
        "softmax": lambda x, axis: jax.nn.softmax(x * 0, axis),
        "logsumexp": lambda x, axis: jax.nn.logsumexp(x * 0, axis),
        "centred": lambda x, axis: x - x.max(axis, keepdims=True),
        "ReLU": lambda x, axis: jnp.maximum(x - 5, 0).sum(axis),
        "pairwise maximum": lambda x, axis: jnp.maximum(x, x[:1]).sum(axis),
        "uint8": lambda x, axis: ((x * 20).astype(np.uint8) + np.uint8(99)).max(axis),
    }.items(),
):
    PROGRAMS[f"{name} along {axis}"] = (lambda x, f=reduction, axis=axis: f(x, axis), HOLED)
for dtype, scatter in itertools.product(("i1", "u2", "u4"), (lax.scatter, lax.scatter_add)):
    at = np.array([[2], [np.iinfo(dtype).max], [0]], dtype)
    layout = lax.ScatterDimensionNumbers((), (0,), (0,))
    PROGRAMS[f"{scatter.__name__} at {dtype}"] = (
        lambda x, f=scatter, at=at, layout=layout: f(x, at, x[:3], layout, mode="drop"),
        LINE,
    )
for dtype in ("int2", "uint2"):
    for name, function in {
        "gather": lambda x: whole(x),
        "exchange": lambda x: lax.with_sharding_constraint(x, on(None, "d")),
        "uneven": lambda x: x[1:-2] + x[2:-1],
        "sum": lambda x: lax.reduce(x * x - x, np.zeros((), x.dtype), lax.add, [0]),
        "quantise": lambda x: whole((x.astype(np.float32) * 1.5 - 1).astype(x.dtype)),
        "shift": lambda x: whole(lax.shift_right_logical(x, jnp.flip(x, 0))),
        "loop": lambda x: lax.fori_loop(0, 3, lambda _, y: jax.jit(whole)(y + x), x),
    }.items():
        PROGRAMS[f"{dtype} {name}"] = (function, np.int8(GRID[:12, :12] % 4).astype(dtype))


def agrees(function, x):
    split = jax.jit(function)(jax.device_put(x, on("d")))
    with mock.patch.object(lax, "with_sharding_constraint", lambda x, _: x):
        alone = jax.jit(lambda x: function(x))(x)
    return np.array_equal(np.float32(split), np.float32(alone), equal_nan=True)


def collective_keeps_nan(collective, reference, dtype):
    def own(x):
        return collective(x, "d")

    x = np.where(np.eye(4, 6), np.nan, GRID[:4, :6] - 5).astype(dtype)
    spec = {"in_specs": PartitionSpec("d"), "out_specs": PartitionSpec()}
    got = jax.jit(jax.shard_map(own, mesh=on().mesh, **spec))(x)
    return np.array_equal(np.float32(got[0]), reference(np.float32(x), 0), equal_nan=True)


def squares_of_shifted_rows():
    def squares(x, i, j, column):
        rows = lax.pad(lax.dynamic_slice(x, [i, j], [8, 1]), 9, [(1, 0, 0), (1, 0, 0)])[:8]
        return jnp.square(lax.dynamic_slice(rows, [np.uint32(0), column], [8, 1]))[5:7]

    halves = NamedSharding(Mesh(np.array(jax.devices()[:2]), ["d"]), PartitionSpec("d"))
    split = jax.jit(squares, out_shardings=halves)
    return split(np.arange(30).reshape(10, 3) % 7, *np.uint32([1, 1, 1])).tolist()


if __name__ == "__main__":
    safecast.install()
    wrong = [name for name, program in PROGRAMS.items() if not agrees(*program)]
    for pair, dtype in itertools.product(((lax.pmax, np.max), (lax.pmin, np.min)), FLOATS):
        wrong += [] if collective_keeps_nan(*pair, dtype) else [f"{pair[0].__name__} of {dtype}"]
    wrong += [] if squares_of_shifted_rows() == [[4], [25]] else ["squares of shifted rows"]
    print(wrong)
