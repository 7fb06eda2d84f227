"""All that touches the real compiler. Runs in a sandbox, since any of it may abort or hang."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast._errors import SafecastError
from safecast.frameworks.jax.diagnose.bench import Build
from safecast.frameworks.jax.diagnose.literals import Array, format_dense, parse_dense
from safecast.frameworks.jax.diagnose.reader import read
from safecast.frameworks.jax.diagnose.sharding import AXIS_NAMES
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import body_ops
from safecast.frameworks.jax.probe import as_function, signature
from safecast.probing import guard_with
from safecast.table import Rule
from safecast.table.match import Matcher

__all__ = [
    "accepts",
    "build",
    "execute",
    "interpret",
    "matching",
    "passes_that_act",
    "pretty",
    "read",
]

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_platforms", "cpu")


_guard_with = functools.lru_cache(maxsize=1)(guard_with)


@functools.lru_cache(maxsize=64)
def _compiled(build: Build) -> Any:
    _guard_with(build.settings)
    types = signature(build.text)[0]
    shapes = [jax.ShapeDtypeStruct(t.shape, jax.numpy.dtype(t.dtype)) for t in types]
    if "lapack_" in build.text:  # JAX loads LAPACK when it lowers a call of its own
        jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2))
    placing: dict[str, Any] = {}
    if build.mesh:
        devices = np.reshape(jax.devices()[: math.prod(build.mesh)], build.mesh)
        mesh = Mesh(devices, tuple(AXIS_NAMES[: len(build.mesh)]))
        placing["in_shardings"] = tuple(
            NamedSharding(mesh, PartitionSpec(*(split.fitted(tensor.shape).names if split else ())))
            for split, tensor in zip(build.splits, types, strict=True)
        )
        if not any(build.splits):  # else JAX would not know of the devices
            placing["out_shardings"] = NamedSharding(mesh, PartitionSpec())
    lowered = jax.jit(as_function(build.text), **placing).lower(*shapes)
    return lowered.compile(dict(build.options) or None)


def build(build: Build) -> None:
    """Raises SafecastError if the text is no valid program."""
    _compiled(build)


def execute(build: Build, inputs: Sequence[Array]) -> list[Array]:
    return [np.asarray(result) for result in _compiled(build)(*inputs)]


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


def matching(build: Build, rules: Sequence[Rule]) -> list[str]:
    with mlir.make_ir_context():
        module = ir.Module.parse(build.text)
        count = ir.Attribute.parse(f"{math.prod(build.mesh)} : i32")
        module.operation.attributes["mhlo.num_partitions"] = count
        return list(dict.fromkeys(rule.id for _, rule in Matcher(rules).find(Graph(module))))


def passes_that_act(build: Build, folder: str) -> None:
    """Leaves a file in `folder` for each pass that changes the program, even if one then aborts."""
    dump = (("xla_dump_to", folder), ("xla_dump_hlo_pass_re", ".+"))
    _compiled(replace(build, options=(*build.options, *dump)))
