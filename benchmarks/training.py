"""A training step with the whole default table on, as a ratio to the unguarded step.

python -m benchmarks.training [seconds per row]
"""

from __future__ import annotations

import functools
import sys

import jax
import jax.numpy as jnp

from benchmarks.measuring import cnn, compiled, fired, guarded, interleaved, ratio, transformer


def main(seconds: float) -> None:
    print(f"jax {jax.__version__}; the control is a second unguarded compile")
    for name, model in (("transformer", functools.partial(transformer, layers=2)), ("CNN", cnn)):
        for dtype in (jnp.float32, jnp.bfloat16):
            step, arguments = model(dtype)
            steps = {"plain": compiled(step, arguments), "control": compiled(step, arguments)}
            with guarded():
                steps["guarded"] = compiled(step, arguments)
                rules = fired()
            times = interleaved(
                {k: functools.partial(s, *arguments) for k, s in steps.items()}, seconds
            )
            print(
                f"{name:12} {dtype.__name__:9}"
                f" guarded {ratio(times['guarded'], times['plain']):.3f}x"
                f"  control {ratio(times['control'], times['plain']):.3f}x"
                f"  fired: {', '.join(rules) or 'none'}"
            )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 15)
