"""JAX's backend for `verify` and `diagnose`. Importing `backend` does not import jax."""
