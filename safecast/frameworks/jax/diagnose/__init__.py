"""JAX's backend for `verify` and `diagnose`.

Only `record` (in the user's process) and `compiler` and `reader` (in a sandbox) import jax.
"""

from safecast.frameworks.jax.diagnose.backend import JaxBackend as BACKEND

__all__ = ["BACKEND"]
