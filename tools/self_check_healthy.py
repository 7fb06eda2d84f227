"""Runs healthy JAX programs with and without the self-check: no alarm may sound, no bit change.

    python -m tools.self_check_healthy [NAME ...]

Needs numpyro, and what tools/verify_healthy.py needs. No rule is on in either run.
"""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

import safecast
from safecast.frameworks.jax import private
from safecast.sandbox import Sandbox
from tools.verify_programs import PROGRAMS, normal, program


def regression(x, y):
    import numpyro
    from numpyro import distributions

    slopes = numpyro.sample("slopes", distributions.Normal(jnp.zeros(x.shape[1]), 1))
    noise = numpyro.sample("noise", distributions.HalfCauchy(1))
    numpyro.sample("y", distributions.Normal(x @ slopes, noise), obs=y)


@program
def numpyro_nuts():
    from numpyro import infer

    chain = infer.MCMC(infer.NUTS(regression), num_warmup=100, num_samples=100, progress_bar=False)
    chain.run(jax.random.key(0), normal(50, 3), normal(50))


@program
def numpyro_svi():
    from numpyro import infer, optim

    guide = infer.autoguide.AutoNormal(regression)
    fit = infer.SVI(regression, guide, optim.Adam(0.01), infer.Trace_ELBO())
    fit.run(jax.random.key(0), 300, normal(50, 3), normal(50), progress_bar=False)


@program
def chaotic_map():
    def orbit(x):
        return jax.lax.fori_loop(0, 500, lambda _, x: 3.9 * x - 3.9 * x * x, x)

    jax.jit(orbit)(jnp.linspace(0.1, 0.9, 64))


@program
def flax_dropout_and_batch_norm():
    import optax
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=False)(linen.Conv(16, (3, 3))(x))
            return linen.Dense(1)(linen.Dropout(0.3, deterministic=False)(linen.relu(x)))

    def loss(params, statistics, x, key):
        variables = {"params": params, **statistics}
        y, statistics = Net().apply(variables, x, rngs={"dropout": key}, mutable="batch_stats")
        return jnp.square(y - 1).mean(), statistics

    @jax.jit
    def step(params, statistics, moments, x, key):
        gradients, statistics = jax.grad(loss, has_aux=True)(params, statistics, x, key)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(params, updates), statistics, moments

    statistics = jax.jit(Net().init)(jax.random.key(0), normal(8, 16, 16, 3))
    params, optimiser = statistics.pop("params"), optax.adam(1e-2)
    state = params, statistics, optimiser.init(params)
    for turn in range(10):
        state = step(*state, normal(8, 16, 16, 3), jax.random.key(turn))


def run(name: str, verify: bool) -> tuple[list[bytes], float, int, str]:
    """The hashes of all results of compiled calls, the CPU time, and what the check found."""
    digests: list[bytes] = []
    in_call = threading.Lock()

    def note(call: private.Invocation) -> list[object]:
        if in_call.locked():  # the check's own call, to slice or shard an input
            return call.run()
        with in_call:
            results = call.run()
            arrays = call.arrays(results) or ()
            digests.extend(hashlib.sha256(np.asarray(x).tobytes()).digest() for x in arrays)
        return results

    safecast.install(verify=verify)
    private.tap_calls(note, lambda _: None, lambda _: None)
    started = time.process_time()
    PROGRAMS[name]()
    seconds = time.process_time() - started + sum(os.times()[2:4])
    checked = safecast.status().self_check
    return digests, seconds, len(checked.findings) if verify else 0, repr(checked)


def main(names: list[str]) -> int:
    unharmed = 0
    for name in names:
        runs = []
        for verify in (False, True):
            with tempfile.TemporaryDirectory() as cache:
                variables = {"SAFECAST_IGNORE_TABLE": "1", "SAFECAST_CACHE": cache}
                variables["PYTHONHASHSEED"] = "0"  # numpyro sums in the order of a set
                with Sandbox(variables) as sandbox:
                    runs.append(sandbox.call(f"{__spec__.name}:run", name, verify, timeout=3600))
        (bits, seconds, _, _), (checked_bits, checked_seconds, alarms, summary) = runs
        unharmed += bits == checked_bits and not alarms
        sameness = "same bits" if bits == checked_bits else "CHANGED BITS"
        print(
            f"{name}: {sameness}, {seconds:.1f} -> {checked_seconds:.1f} s; {summary}", flush=True
        )
    print(f"{unharmed} of {len(names)} with the same bits and no alarm")
    return int(unharmed < len(names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PROGRAMS)))
