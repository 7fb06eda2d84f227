"""NaN is not at least 0, yet every jaxlib since 0.4.34 says that it is, on any CPU."""

import jax
import jax.numpy as jnp

import safecast


@jax.jit
def is_valid(x):
    return abs(x) >= 0


x = jnp.array([jnp.nan, 1.0])
print("unguarded:", is_valid(x))
safecast.install()
print("guarded:  ", is_valid(x))
