"""Prints the programs that, split over four devices and guarded, differ from one device's run."""

import itertools
import os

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


def transposed(function):
    return lambda y: jax.linear_transpose(function, LINE)(y)[0]


def neighbours(x):
    return jnp.roll(x, 1) + jnp.roll(x, -1)


def late_update(x):
    return lax.dynamic_update_slice(x, x[:1] * 0, [x[0].astype(int) * 9])


def spread(x):
    """The padded operand is replicated, and the result is sharded as x is."""
    return x + lax.pad(x.sum() * np.float32([3, 5]), 0.0, [(0, 1, 1)])


PROGRAMS = {
    "regression": (lambda x: ((x.reshape(-1, 2) @ np.float32([1, -1])) ** 2).sum(), GRID),
    "clamped update": (late_update, LINE),
    "clamped row": (lambda x: lax.dynamic_update_slice(x, -x[:1], [999, 0]), GRID),
    "xor of rows": (lambda x: lax.reduce(x.astype(int), 0, lax.bitwise_xor, [0]), GRID),
    "least by select": (
        lambda x: lax.reduce(x, 99.0, lambda a, b: lax.select(a < b, a, b), [0]),
        GRID,
    ),
    "interior padding": (spread, LINE),
    "twice transposed roll": (transposed(transposed(neighbours)), LINE),
}
for axis, (name, reduction) in itertools.product(
    (0, 1, None),
    {
        "max": lambda x, axis: x.max(axis),
        "largest gap": lambda x, axis: abs(x - 5).max(axis),
        "bfloat16 min": lambda x, axis: x.astype(jnp.bfloat16).min(axis),
        "ReLU": lambda x, axis: jnp.maximum(x - 5, 0).sum(axis),
        "pairwise maximum": lambda x, axis: jnp.maximum(x, x[:1]).sum(axis),
        "uint8": lambda x, axis: ((x * 20).astype(np.uint8) + np.uint8(99)).max(axis),
    }.items(),
):
    # That a maximum across devices drops NaN is among the faults without a rule.
    data = GRID if axis != 1 and name in ("max", "largest gap", "bfloat16 min") else HOLED
    PROGRAMS[f"{name} along {axis}"] = (lambda x, f=reduction, axis=axis: f(x, axis), data)


def agrees(function, x):
    rows = NamedSharding(Mesh(np.array(jax.devices()), ["d"]), PartitionSpec("d"))
    split = jax.jit(function)(jax.device_put(x, rows))
    return np.array_equal(np.float32(split), np.float32(jax.jit(function)(x)), equal_nan=True)


if __name__ == "__main__":
    safecast.install()
    print([name for name, program in PROGRAMS.items() if not agrees(*program)])
