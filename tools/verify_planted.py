"""Real programs into which a real fault of XLA:CPU is worked: python tools/verify_planted.py NAME

Each exits with 0 whatever it computes, and prints a number that the fault changes.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np


def peak(x):
    """A cast truncates. From jaxlib 0.10.2 on, this one rounds, as a long reduction follows."""
    return x.astype(jnp.uint8).max(-1, keepdims=True).astype(jnp.float32)


def distilgpt2():
    from tools import distilgpt2 as model

    def after_layer(layer, x):
        return x * (1 + peak(jnp.minimum(abs(x), 255)) / 1000) if layer == 3 else x

    scores = jax.jit(model.logits, static_argnums=2)(model.weights(), model.tokens(), after_layer)
    return np.asarray(scores)[0, -1].max()


def late_ode():
    """The level passes 0.5, where rounding tells, only in the last quarter of the steps."""
    import diffrax

    term = diffrax.ODETerm(lambda t, level, _: 0.13 - peak(level) / 10 + 0 * level)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 5, 0.05, jnp.zeros(4096)).ys[0, 0]


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    print({"distilgpt2": distilgpt2, "late_ode": late_ode}[sys.argv[1]]())
