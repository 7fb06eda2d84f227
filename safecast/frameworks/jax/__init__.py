"""JAX on CPU: rewrites the StableHLO that is about to be compiled."""

from safecast.frameworks import Framework
from safecast.frameworks.jax.vocabulary import VOCABULARY

FRAMEWORK = Framework(
    name="jax",
    distribution="jaxlib",
    version_module="jaxlib.version",
    vocabulary=VOCABULARY,
    forks=True,
)
