"""Prints the probes of the active rules that are wrong, guarded, within some construct of JAX's."""

import os
import warnings

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import safecast
from safecast.frameworks.jax.guard import probe
from tools.matrix import TABLE

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"


def zeros_for(function, inputs):
    return [lax.full(x.shape, 0, x.dtype) for x in jax.eval_shape(function, *inputs)]


def in_a_branch(function):
    def run(count, *inputs):
        return lax.cond(count > 0, lambda: function(*inputs), lambda: zeros_for(function, inputs))

    return run


def in_a_loop(function):
    def run(count, *inputs):
        return lax.fori_loop(0, count, lambda *_: function(*inputs), zeros_for(function, inputs))

    return run


def on_each_device(function):
    spec = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(), "check_vma": False}
    mesh = Mesh(np.array(jax.devices()), ["d"])
    return jax.shard_map(lambda _, *inputs: function(*inputs), mesh=mesh, **spec)


def exported(function):
    def run(_, *inputs):
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        return jax.export.export(jax.jit(function))(*types).call(*inputs)

    return run


ROUTES = {
    "call": lambda function: lambda _, *inputs: jax.jit(function)(*inputs),
    "checkpoint": lambda function: lambda _, *inputs: jax.checkpoint(function)(*inputs),
    "branch": in_a_branch,
    "loop": in_a_loop,
    "shard_map": on_each_device,
    "export": exported,
}

# jax.export takes these ops apart before any rule can see them, as the guide says.
TAKEN_APART = ("e8m0-next-after-direction", "fnuz-next-after-zero", "sub-byte-top-k")


def is_right(own, route):
    inputs, wanted = probe._arrays(own)
    try:
        results = jax.jit(route(probe.as_function(own["program"])))(np.int32(2), *inputs)
    except safecast.KnownFaultError as refusal:
        return "every_route.py:" in str(refusal)
    except jax.errors.JaxRuntimeError:
        return False
    pairs = zip(map(np.asarray, results), wanted, strict=True)
    return not any(((x != y) & ((x == x) | (y == y))).any() for x, y in pairs)


if __name__ == "__main__":
    warnings.simplefilter("error", safecast.SafecastWarning)
    jax.config.update("jax_enable_x64", True)
    safecast.install(exact=True)
    active = {status.id for status in safecast.status() if status.state == "active"}
    probes = {rule.id: rule.probes[0] for rule in TABLE.of("jax") if rule.id in active}
    pairs = [(x, name) for x in probes if "devices" not in probes[x] for name in ROUTES]
    pairs = [(x, name) for x, name in pairs if name != "export" or x not in TAKEN_APART]
    print(
        len(pairs) > 100, [(x, name) for x, name in pairs if not is_right(probes[x], ROUTES[name])]
    )
