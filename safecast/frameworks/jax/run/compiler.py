"""All that touches the real compiler. Runs in a sandbox, since any of it may abort or hang."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast._errors import SafecastError
from safecast.frameworks.jax.guard.probe import (
    MOST_DEVICES,
    as_function,
    run_probe,
    signature,
    use_target_device,
)
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import body_ops
from safecast.frameworks.jax.run.literals import Array, format_dense, parse_dense
from safecast.frameworks.jax.run.program import Block
from safecast.frameworks.jax.run.reader import read
from safecast.frameworks.jax.run.sharding import AXIS_NAMES
from safecast.frameworks.jax.run.worker import Build
from safecast.guard.settings import Settings
from safecast.probing import guard_with
from safecast.table import Rule, TensorType
from safecast.table.match import Matcher

__all__ = ["read"]

_TIMING_SECONDS, _LEAST_TIMINGS = 0.2, 5

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_enable_compilation_cache", False)
use_target_device()


_guard_with = functools.lru_cache(maxsize=1)(guard_with)


def _placing(build: Build, types: Sequence[TensorType]) -> dict[str, Any]:
    if not build.mesh:
        return {}
    devices = np.reshape(jax.devices()[: math.prod(build.mesh)], build.mesh)
    mesh = Mesh(devices, tuple(AXIS_NAMES[: len(build.mesh)]))
    placing: dict[str, Any] = {
        "in_shardings": tuple(
            NamedSharding(mesh, PartitionSpec(*(split.fitted(tensor.shape).names if split else ())))
            for split, tensor in zip(build.splits, types, strict=True)
        )
    }
    if not any(build.splits):  # else JAX would not know of the devices
        placing["out_shardings"] = NamedSharding(mesh, PartitionSpec())
    return placing


def _shapes(types: Sequence[TensorType]) -> list[Any]:
    return [jax.ShapeDtypeStruct(t.shape, jax.numpy.dtype(t.dtype)) for t in types]


@functools.lru_cache(maxsize=64)
def _compiled(build: Build) -> Any:
    _guard_with(build.settings)
    types = signature(build.text)[0]
    if "lapack_" in build.text:  # JAX loads LAPACK when it lowers a call of its own
        jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2))
    lowered = jax.jit(as_function(build.text), **_placing(build, types)).lower(*_shapes(types))
    return lowered.compile(dict(build.options) or None)


def build(build: Build) -> None:
    """Raises SafecastError if the text is no valid program."""
    _compiled(build)


def execute(build: Build, inputs: Sequence[Array]) -> list[Array]:
    return [np.asarray(result) for result in _compiled(build)(*inputs)]


def memory(build: Build) -> int:
    """The bytes that a call needs on each device."""
    sizes = _compiled(build).memory_analysis()
    return int(sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes)


def accepts(option: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda x: -x).lower(1.0).compile(dict([option]))
    except Exception:
        return False
    return True


def interpret(text: str, inputs: Sequence[Array]) -> list[Array]:
    """By the StableHLO reference interpreter."""
    with mlir.make_ir_context():
        arguments = [ir.Attribute.parse(format_dense(array)) for array in inputs]
        results = stablehlo.eval_module(ir.Module.parse(text), arguments)
        return [parse_dense(str(result)) for result in results]


def pretty(text: str) -> str:
    """Raises SafecastError if the text is no valid program."""
    with mlir.make_ir_context():
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            raise SafecastError(str(error)) from None
        return "\n".join(str(op).strip() for op in body_ops(module.operation.regions[0]))


def read_source(source: str, types: Sequence[TensorType]) -> Block:
    """What the function `f` of a reproducer lowers to."""
    exec(source, scope := dict[str, Any]())
    return read(jax.jit(scope["f"], keep_unused=True).lower(*_shapes(types)).as_text(), None)


def matching_in(module: ir.Module, devices: int, rules: Sequence[Rule]) -> list[str]:
    module.operation.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{devices} : i32")
    return list(dict.fromkeys(rule.id for _, rule in Matcher(rules).find(Graph(module))))


def matching(build: Build, rules: Sequence[Rule]) -> list[str]:
    with mlir.make_ir_context():
        return matching_in(ir.Module.parse(build.text), math.prod(build.mesh), rules)


def seconds(build: Build, inputs: Sequence[Array]) -> float:
    """The least of several calls, on inputs that are in place."""
    compiled, types = _compiled(build), signature(build.text)[0]
    placed = jax.device_put(tuple(inputs), _placing(build, types).get("in_shardings"))
    times: list[float] = []
    while len(times) < _LEAST_TIMINGS or sum(times) < _TIMING_SECONDS:
        started = time.perf_counter()
        jax.block_until_ready(compiled(*placed))
        times.append(time.perf_counter() - started)
    return min(times)


def split_results(build: Build) -> list[int]:
    """For each result, the first axis that the compiler chose to split, or -1."""
    axes = []
    pairs = zip(_compiled(build).output_shardings, signature(build.text)[1], strict=True)
    for sharding, (_, shape) in pairs:
        is_split = np.not_equal(sharding.shard_shape(shape), shape)
        axes.append(int(is_split.argmax()) if is_split.any() else -1)
    return axes


def most_probe_devices() -> int:
    return MOST_DEVICES


def shows_fault(probe: Mapping[str, Any]) -> bool:
    _guard_with(Settings(disable_all=True))
    return run_probe(probe) is not None


def passes_that_act(build: Build, folder: str) -> None:
    """Leaves a file in `folder` for each pass that changes the program, even if one then aborts."""
    dump = (("xla_dump_to", folder), ("xla_dump_hlo_pass_re", ".+"))
    _compiled(replace(build, options=(*build.options, *dump)))
