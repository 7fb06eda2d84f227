"""Runs a probe: a StableHLO program, its inputs and the right outputs."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir import ir

from safecast._errors import SafecastError
from safecast.frameworks.jax.facts import xla_flags
from safecast.frameworks.jax.ir.dtypes import MLIR_NAMES, parse_type
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import body_ops
from safecast.frameworks.jax.private import backend_has_started
from safecast.host import target_device
from safecast.table import TensorType, parse_version
from safecast.table.graph import GraphView

MOST_DEVICES = 4
_ENTRY = "probe_main"
_COMPILER_ERRORS = ("JaxRuntimeError", "XlaRuntimeError")


def run_probe(probe: Mapping[str, Any]) -> str | None:
    if parse_version(jax.__version__) < parse_version(probe.get("since", "0")):
        raise NotImplementedError(f"the probe needs jax {probe['since']}")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    inputs, wanted = _arrays(probe)
    with jax.default_device(_devices()[0]):
        lowered = jax.jit(as_function(probe["program"]), **_shardings(probe)).lower(*inputs)
        try:
            outputs = list(map(np.asarray, lowered.compile()(*inputs)))
        except RuntimeError as error:
            if type(error).__name__ not in _COMPILER_ERRORS:
                raise
            return f"{type(error).__name__}: {error}"
    for got, want in zip(outputs, wanted, strict=True):
        wrong = np.flatnonzero((got != want) & ((got == got) | (want == want)))
        if wrong.size:
            return f"got {got.flat[wrong[0]]} where {want.flat[wrong[0]]} is right"
    return None


def probe_graphs(probe: Mapping[str, Any]) -> Iterator[GraphView]:
    with contextlib.suppress(NotImplementedError):  # the text can be read all the same
        _arrays(probe)
    with mlir.make_ir_context():
        try:
            module = ir.Module.parse(probe["program"])
        except ir.MLIRError as error:
            raise NotImplementedError(str(error)) from None
        count = ir.Attribute.parse(f"{probe.get('devices', 1)} : i32")
        module.operation.attributes["mhlo.num_partitions"] = count
        yield Graph(module)


def _arrays(probe: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    parameters, results = signature(probe["program"])
    inputs = _fill_all("inputs", probe.get("inputs", []), parameters)
    return inputs, _fill_all("expect", probe["expect"], results)


def use_target_device() -> None:
    """Before the backend starts. A missing GPU is then an error, and no reason to use the CPU."""
    jax.config.update("jax_platforms", target_device())
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other processes share the card


def _devices() -> list[Any]:
    if not backend_has_started():
        if not os.environ.get("JAX_PLATFORMS"):
            use_target_device()
        # Every release knows this flag.
        count = f"--xla_force_host_platform_device_count={MOST_DEVICES}"
        os.environ["XLA_FLAGS"] = " ".join([*xla_flags(), count])
    return list(jax.devices(target_device()))


def _shardings(probe: Mapping[str, Any]) -> dict[str, Any]:
    """`split` names an axis for each parameter and then each result, or -1 for none."""
    if (count := probe.get("devices", 1)) == 1:
        return {}
    parameters, results = signature(probe["program"])
    axes = probe.get("split", [])
    if not 1 < count <= MOST_DEVICES or len(axes) != len(parameters) + len(results):
        raise SafecastError(
            f"devices is at most {MOST_DEVICES}, and split needs an axis for each input and result"
        )
    if len(_devices()) < count:
        raise NotImplementedError(f"the probe needs {count} devices")
    mesh = Mesh(np.array(_devices()[:count]), ["d"])
    specs = (PartitionSpec(*[None] * axis, "d") if axis >= 0 else PartitionSpec() for axis in axes)
    split = tuple(NamedSharding(mesh, spec) for spec in specs)
    return {"in_shardings": split[: len(parameters)], "out_shardings": [*split[len(parameters) :]]}


def signature(program: str) -> tuple[list[TensorType], list[TensorType]]:
    """The types of @main. Raises NotImplementedError if this jax lacks a dtype of the program."""
    for dtype, spelling in MLIR_NAMES.items():
        if re.search(rf"[x<]{spelling}>", program) and not hasattr(
            jnp, dtype.replace("bool", "bool_")
        ):
            raise NotImplementedError(f"this jax has no {dtype}")
    with mlir.make_ir_context():
        try:
            module = ir.Module.parse(program)
            main = ir.SymbolTable(module.operation)["main"].type
        except (ir.MLIRError, KeyError) as error:
            raise SafecastError(
                f"the probe is not a StableHLO program with @main: {error}"
            ) from None
        return [parse_type(str(t)) for t in main.inputs], [parse_type(str(t)) for t in main.results]


def as_function(program: str) -> Any:
    """The program as a JAX function, which reaches the compiler by the road of any user's."""
    avals = [jax.core.ShapedArray(t.shape, jnp.dtype(t.dtype)) for t in signature(program)[1]]

    def lower(context: Any, *operands: Any) -> Any:
        module = ir.Module.parse(re.sub(r"@main\b", f"@{_ENTRY}", program))
        destination = context.module_context.module
        for op in module.body.operations:
            copy = op.operation.clone(ir.InsertionPoint(destination.body))
            copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
        # Inlined, since old releases cannot pass every dtype to a call.
        entry = ir.SymbolTable(destination.operation)[_ENTRY].operation
        for argument, operand in zip(entry.regions[0].blocks[0].arguments, operands, strict=True):
            argument.replace_all_uses_with(operand)
        *computing, returning = body_ops(entry.regions[0])
        for op in computing:
            ir.InsertionPoint.current.insert(op.detach_from_parent())
        results = list(returning.operands)
        entry.erase()
        return results

    primitive = jax.extend.core.Primitive("safecast_probe")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: avals)
    mlir.register_lowering(primitive, lower)
    return lambda *inputs: primitive.bind(*inputs)


def _fill_all(key: str, lists: Sequence[list[Any]], types: Sequence[TensorType]) -> list[Any]:
    """Each list is repeated until it fills its tensor."""
    if len(lists) != len(types):
        raise SafecastError(f"{key} has {len(lists)} lists, and @main needs {len(types)}")
    try:
        return [
            np.resize(np.array(numbers, jnp.dtype(tensor.dtype)), tensor.shape)
            for numbers, tensor in zip(lists, types, strict=True)
        ]
    except (OverflowError, TypeError, ValueError) as error:
        raise SafecastError(f"{key} does not fit @main: {error}") from None
