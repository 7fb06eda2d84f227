"""Flax, Equinox and Optax models, and distilgpt2: the bits that they give guarded, and their cost.

python -m benchmarks.jax_models [seconds per row]

distilgpt2 has its real weights, whose first use downloads 350 MB.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

from benchmarks.measuring import compiled, fired, guarded, interleaved, ratio
from tools import distilgpt2, verify_programs

TRAINED = ("flax", "equinox", "optax")
Step = tuple[Callable[..., Any], tuple[Any, ...]]


def training_step(loss: Any, params: Any, optimiser: Any, batch: Any, steps: int = 1) -> Step:
    def step(params: Any, state: Any, *data: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, *data)
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step, jax.device_put((params, optimiser.init(params), *batch()))


def step_of(program: Callable[[], Any]) -> Step:
    with mock.patch.object(verify_programs, "train") as train:
        program()
    return training_step(*train.call_args.args, **train.call_args.kwargs)


def distilgpt2_step(dtype: str) -> Step:
    def loss(params: Any, ids: Any) -> Any:
        logits = distilgpt2.logits(params, ids[:, :-1]).astype(np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    weights = distilgpt2.weights(dtype)
    return training_step(loss, weights, optax.sgd(1e-3), lambda: [distilgpt2.tokens()])


def bits(results: Any) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(results)]


def report(name: str, step: Callable[..., Any], arguments: Any, seconds: float) -> None:
    steps = {side: compiled(step, arguments) for side in ("plain", "control")}
    with guarded():
        steps["guarded"] = compiled(step, arguments)
        rules = fired()
    calls = {side: functools.partial(each, *arguments) for side, each in steps.items()}
    unguarded, changing = bits(calls["plain"]()), []
    is_same = bits(calls["guarded"]()) == unguarded
    for rule in () if is_same else rules:
        with guarded(disable=set(rules) - {rule}):
            if bits(compiled(step, arguments)(*arguments)) != unguarded:
                changing.append(rule)
    effect = "same bits" if is_same else f"bits changed by {', '.join(changing) or 'several rules'}"
    times = interleaved(calls, seconds)
    print(
        f"{name:26} guarded {ratio(times['guarded'], times['plain']):.3f}x"
        f"  control {ratio(times['control'], times['plain']):.3f}x"
        f"  of {np.median(times['plain']) * 1e3:7.2f} ms"
        f"  {effect}; fired: {', '.join(rules) or 'none'}",
        flush=True,
    )


def main(seconds: float) -> None:
    print(f"jax {jax.__version__}; the control is a second unguarded compile")
    for name, program in verify_programs.PROGRAMS.items():
        if name.startswith(TRAINED):
            report(name, *step_of(program), seconds)
    for dtype in ("float32", "bfloat16"):
        report(f"distilgpt2 {dtype}", *distilgpt2_step(dtype), 15 * seconds)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 3)
