"""Runs a probe: a StableHLO program, its inputs and the right outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from safecast._errors import SafecastError
from safecast.frameworks.jax.dtypes import MLIR_NAMES, TensorType, parse_type
from safecast.frameworks.jax.ops import body_ops
from safecast.table import parse_version

_ENTRY = "probe_main"


def run(probe: Mapping[str, Any]) -> str | None:
    if parse_version(jax.__version__) < parse_version(probe.get("since", "0")):
        raise NotImplementedError(f"the probe needs jax {probe['since']}")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    program = probe["program"]
    parameters, results = signature(program)
    inputs = _fill_all("inputs", probe.get("inputs", []), parameters)
    wanted = _fill_all("expect", probe["expect"], results)
    with jax.default_device(jax.devices("cpu")[0]):
        outputs = jax.jit(as_function(program))(*inputs)
    for got, want in zip(map(np.asarray, outputs), wanted, strict=True):
        wrong = np.flatnonzero((got != want) & ((got == got) | (want == want)))
        if wrong.size:
            return f"got {got.flat[wrong[0]]} where {want.flat[wrong[0]]} is right"
    return None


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
    return [
        np.resize(np.array(numbers, jnp.dtype(tensor.dtype)), tensor.shape)
        for numbers, tensor in zip(lists, types, strict=True)
    ]
