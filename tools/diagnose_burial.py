"""Buries a rule's probe in the middle of a program of over 200 ops, as a user's script."""

from __future__ import annotations

from collections.abc import Mapping
from string import Template
from typing import Any

_SCRIPT = Template("""\
import os
import sys
from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np

from safecast.frameworks.jax.guard.probe import as_function, signature

PROBE = $probe
if "devices" in PROBE:
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={PROBE['devices']}"
parameters, results = signature(PROBE["program"])
wide = ("int64", "uint64", "float64", "complex128")
jax.config.update("jax_enable_x64", any(t.dtype in wide for t in parameters + results))


def filled(lists, types):
    return [np.resize(np.array(x, jnp.dtype(t.dtype)), t.shape) for x, t in zip(lists, types)]


def split(tensors, axes):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["rows"])
    specs = (jax.sharding.PartitionSpec(*[None] * a, *["rows"] * (a >= 0)) for a in axes)
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(tensors, specs)]


def layers(weights, x):
    for w in weights:
        centred = x - x.mean(-1, keepdims=True)
        normal = centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        x = x + jax.nn.gelu(normal @ w)
    return x


def model(weights, x, wanted, decoys):
    hidden = layers(weights[:3], x)
    gate = jnp.tanh(hidden).mean() < 2
    operands = [jax.lax.select(gate, a, b) for a, b in zip(wanted, decoys)] if $gated else wanted
    outputs = as_function(PROBE["program"])(*operands)  # the fault
    first = sum(o.ravel()[0].real.astype(np.float32) for o in outputs) if $gated else 0
    return layers(weights[3:], hidden + jnp.tanh(jnp.nan_to_num(first))), outputs


random = np.random.default_rng(0)
weights = list(random.normal(0, 0.2, (6, 16, 16)).astype(np.float32))
wanted = filled(PROBE.get("inputs", []), parameters)
decoys = [np.flip(x).copy() for x in wanted]
if "devices" in PROBE:
    wanted, decoys = split(wanted, PROBE["split"]), split(decoys, PROBE["split"])
arguments = weights, weights[0][:8], wanted, decoys
lowered = jax.jit(model).lower(*arguments)
with open(sys.argv[1], "a") as log:
    print("ops", lowered.as_text().count("= stablehlo."), file=log, flush=True)
    _, outputs = lowered.compile()(*arguments)
    pairs = zip(map(np.asarray, outputs), filled(PROBE["expect"], results))
    is_right = all(((a == b) | ((a != a) & (b != b))).all() for a, b in pairs)
    print("right" if is_right else "wrong", file=log)
""")

FAULT_LINE = next(
    n for n, line in enumerate(_SCRIPT.template.splitlines(), 1) if "# the fault" in line
)


def buried(probe: Mapping[str, Any], gated: bool = True) -> str:
    """A script that exits with 0 whatever it computes, and logs the truth to the file it is given.

    If `gated`, the probe's operands depend on the first half of a network, and its results feed
    the second. That changes what XLA fuses, which hides some faults; else it runs alongside.
    """
    return _SCRIPT.substitute(probe=repr(dict(probe)), gated=gated)
