"""What a pattern's `attrs` can test: an op's own attributes, and a few derived from the op."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from safecast.frameworks.jax.dtypes import type_of
from safecast.frameworks.jax.graph import Graph, attribute, body_ops, name_of

Trait = Sequence[float | str]


def trait(graph: Graph, op: Any, name: str) -> Trait:
    """Numbers, or words in lower case; empty if the op has no such attribute."""
    if name in _DERIVED:
        return _DERIVED[name](graph, op)
    found = attribute(op, name)
    if found is None:
        return ()
    text = str(found).partition(" : ")[0].removeprefix("array<i64").removeprefix("array<i1")
    if numbers := re.findall(r"(?<![\w.])-?\d+\b", text):
        return [int(number) for number in numbers]
    return re.findall(r"\w+", text.lower())


def integers(op: Any, name: str, default: Sequence[int] = ()) -> list[int]:
    """An attribute that holds integers, flattened."""
    found = attribute(op, name)
    if found is None:
        return list(default)
    if str(found).startswith("array"):
        return list(ir.DenseI64ArrayAttr(found))
    return [int(n) for n in np.array(ir.DenseIntElementsAttr(found)).ravel()]


def splat_value(op: Any) -> float | None:
    """The one value of a real constant whose elements are all the same."""
    if name_of(op) != "constant" or type_of(op.result).dtype.startswith("complex"):
        return None
    elements = ir.DenseElementsAttr(op.attributes["value"])
    return elements.get_splat_value().value if elements.is_splat else None


def _value(graph: Graph, op: Any) -> Trait:
    value = splat_value(op)
    return () if value is None else (value,)


def _reducer(graph: Graph, op: Any) -> Trait:
    if not len(op.regions):
        return ()
    *computing, _ = body_ops(op.regions[len(op.regions) - 1])
    return [name_of(computing[0])] if len(computing) == 1 else ["other" if computing else "none"]


_DERIVED: dict[str, Callable[[Graph, Any], Trait]] = {
    "operand_count": lambda graph, op: (len(op.operands),),
    "reducer": _reducer,
    "shape": lambda graph, op: [n for result in op.results for n in graph.type_of(result).shape],
    "value": _value,
}
