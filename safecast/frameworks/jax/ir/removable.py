"""Ops that XLA's simplifier removes or moves away, so that a chain forms across them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.dtypes import bits, integer_range, is_integer
from safecast.frameworks.jax.ir.ops import producer
from safecast.frameworks.jax.vocabulary import MOVEMENT

if TYPE_CHECKING:
    from safecast.frameworks.jax.ir.graph import Graph

_COMMUTING = ("add", "and", "maximum", "minimum", "multiply", "or", "xor")
_NEUTRAL: Mapping[str, float] = {
    **dict.fromkeys(("add", "or", "subtract", "xor"), 0),
    **dict.fromkeys(("shift_left", "shift_right_arithmetic", "shift_right_logical"), 0),
    **dict.fromkeys(("divide", "multiply", "power"), 1),
    "and": -1,
    "maximum": -math.inf,
    "minimum": math.inf,
}
_UNDONE_BY = {
    **{name: name for name in ("bitcast_convert", "convert", "negate", "not")},
    "imag": "complex",
    "real": "complex",
}
_GROWING = ("broadcast_in_dim", "concatenate", "pad")
_PRODUCTS = ("convolution", "dot_general")
_REARRANGING = frozenset((*MOVEMENT, *_PRODUCTS, "reduce", "reduce_window", "sort"))


def remainder_of(graph: Graph, op: ir.Operation, name: str) -> list[Any]:
    """The values that may stand for the op's result, element for element, once it is gone."""
    if name in _NEUTRAL:
        left, right = op.operands
        neutral = _neutral(name, graph.type_of(left).dtype)
        pairs = [(left, right), (right, left)] if name in _COMMUTING else [(left, right)]
        is_idle = left == right and name in ("and", "maximum", "minimum", "or")
        return [kept for kept, other in pairs if is_idle or graph.may_be(other, neutral)]
    if name == "select":
        chooser, first, second = op.operands
        choices = ((first, 1), (second, 0))
        kept = [value for value, when in choices if first == second or graph.may_be(chooser, when)]
        repeats = chooser.type == first.type and all(graph.may_be(*choice) for choice in choices)
        return [*kept, chooser] if repeats else kept
    if name == "compare" and graph.type_of(op.operands[0]).dtype == "bool":
        (left, right), directions = op.operands, graph.attribute(op, "comparison_direction")
        neutrals = [number for word, number in (("eq", 1), ("ne", 0)) if word in directions]
        pairs = [(left, right), (right, left)]
        return [kept for kept, other in pairs if any(graph.may_be(other, n) for n in neutrals)]
    if name in _UNDONE_BY:
        (source,), wanted = op.operands, op.results[0].type
        if source.type == wanted and name.endswith("convert"):
            return [source]
        inners = (producer(value) for value in graph.copies(source) or [source])
        undone = (inner for inner in inners if inner and graph.name(inner) == _UNDONE_BY[name])
        return [value for inner in undone for value in inner.operands if value.type == wanted]
    return []


def rearranged_by(graph: Graph, op: ir.Operation, name: str) -> list[Any]:
    """The values whose very elements the op's result may hold: all of them, in some order."""
    if name not in _REARRANGING or len(op.results) != 1:
        return []
    result, sources = graph.type_of(op.results[0]), list(op.operands)
    if name == "slice" and (inner := producer(sources[0])):  # it may take back what was added
        sources += inner.operands if graph.name(inner) in _GROWING else ()
    elif name in _PRODUCTS:  # with a lone 1
        ones = (x for x in sources if graph.type_of(x).size == 1 and graph.may_be(x, 1))
        sources = [sources[sources[0] == one] for one in ones]
    elif name != "concatenate":
        del sources[2 if name == "dynamic_update_slice" else 1 :]
    types = map(graph.type_of, sources)
    pairs = zip(sources, types, strict=True)
    return [v for v, tensor in pairs if (tensor.dtype, tensor.size) == (result.dtype, result.size)]


def _neutral(name: str, dtype: str) -> float:
    if dtype == "bool":
        return float(name in ("and", "minimum", "multiply"))
    if is_integer(dtype) and name in ("maximum", "minimum"):
        return integer_range(dtype)[name == "minimum"]
    return 2 ** bits(dtype) - 1 if name == "and" and dtype.startswith("u") else _NEUTRAL[name]
