"""Shifts an array by one place. jaxlib gets this wrong from 0.4.35 to 0.12.1, on any CPU."""

import jax
import jax.numpy as jnp

import safecast


@jax.jit
def shift(x):
    return x.at[1:].set(x[:-1])[None]


x = jnp.array([1, 2, 3, 4])
print("unguarded:", shift(x))
safecast.install()
print("guarded:  ", shift(x))
