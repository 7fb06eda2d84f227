"""Reads single MLIR ops, in ways that work on every jaxlib."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.dtypes import bits, is_complex, type_of
from safecast.guard.user_line import user_line

CURED_BY = "safecast.cured_by"
"""On an op that remedies made or handled: their rules' ids. Those rules leave it alone."""


def cured_by(op: ir.Operation) -> list[str]:
    mark = attribute(op, CURED_BY)
    return [] if mark is None else ir.StringAttr(mark).value.split()


def name_of(op: ir.Operation) -> str:
    return str(op.operation.name).partition(".")[2]


def attribute(op: ir.Operation, name: str) -> Any:
    attributes = op.attributes
    return attributes[name] if name in attributes else None  # noqa: SIM401 (no .get in old MLIR)


def attributes_of(op: ir.Operation) -> dict[str, Any]:
    attributes = op.attributes
    return {named.name: named.attr for named in map(attributes.__getitem__, range(len(attributes)))}


def integers(op: ir.Operation, name: str, default: Sequence[int] = ()) -> list[int]:
    """An attribute that holds integers, flattened."""
    found = attribute(op, name)
    if found is None:
        return list(default)
    if str(found).startswith("array"):
        return list(ir.DenseI64ArrayAttr(found))
    return [int(n) for n in np.array(ir.DenseIntElementsAttr(found)).ravel()]


def splat_value(op: ir.Operation) -> float | None:
    """The one value of a real constant whose elements are all the same."""
    if name_of(op) != "constant" or is_complex(type_of(op.results[0]).dtype):
        return None
    elements = ir.DenseElementsAttr(op.attributes["value"])
    if not elements.is_splat:
        return None
    value: float = elements.get_splat_value().value
    dtype = type_of(op.results[0]).dtype
    return value % 2 ** bits(dtype) if dtype.startswith("u") else value


def float_elements(op: ir.Operation) -> Any:
    """A float constant's elements as a flat array; one element if they are all the same.

    A complex element counts as its two parts.
    """
    if (value := splat_value(op)) is not None:
        return np.array([value])
    if (dtype := type_of(op.results[0]).dtype) in ("float32", "float64"):
        return np.asarray(ir.DenseElementsAttr(op.attributes["value"])).ravel()
    # MLIR gives no buffer for the others. It prints long ones as hex, and NaN and inf likewise.
    # Its bindings raise on the attribute of a complex constant, so there the op is printed.
    printed = str(op if is_complex(dtype) else op.attributes["value"])
    text = printed.partition("dense<")[2].partition(">")[0]
    if text.startswith('"0x'):
        flat = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
        return flat.view(flat.real.dtype) if is_complex(dtype) else flat.astype(np.float32)
    return np.array(re.findall(r"-?\d+\.\d+(?:[eE][-+]?\d+)?", text), float)


def body_ops(region: ir.Region) -> list[Any]:
    return [op.operation for op in region.blocks[0].operations]


def is_used(op: ir.Operation) -> bool:
    return any(True for result in op.results for _ in result.uses)


def producer(value: ir.Value) -> Any:
    """The op that makes `value`, or None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def all_ops(root: Any) -> list[Any]:
    """Each op comes before those in its regions."""
    ops = []

    def collect(op: ir.Operation) -> Any:
        ops.append(op)
        return advance

    advance = ir.WalkResult.ADVANCE
    root.operation.walk(collect, ir.WalkOrder.PRE_ORDER)
    return ops


def frames_of(op: ir.Operation) -> list[tuple[str, int]]:
    """(file, line), innermost first. MLIR prints a byte outside ASCII as a backslash and hex."""

    def unescaped(text: str) -> str:
        quoted = re.sub(r"\\([0-9A-F]{2}|\\)", r"%\1", text.replace("%", "%25"))
        return os.fsdecode(urllib.parse.unquote_to_bytes(quoted.replace("%\\", "\\")))

    frames = re.findall(r'"([^"]+)":(\d+):\d+', str(op.location))
    return [(unescaped(file), int(line)) for file, line in frames]


def source_line(op: ir.Operation) -> str | None:
    return user_line(frames_of(op))


def clone(module: ir.Module) -> Any:
    # Operation.clone gives an op, and JAX's compiler takes only a Module.
    copy = ir.Module.create(module.operation.location)
    for name, value in attributes_of(module.operation).items():
        copy.operation.attributes[name] = value
    for op in module.body.operations:
        op.operation.clone(ir.InsertionPoint(copy.body))
    return copy
