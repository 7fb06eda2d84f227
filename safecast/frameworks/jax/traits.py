"""What a pattern's `attrs` can test: an op's own attributes, and facts derived from its context."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from safecast.frameworks.jax.dtypes import is_complex, is_float
from safecast.frameworks.jax.graph import Graph
from safecast.frameworks.jax.ops import (
    attribute,
    attributes_of,
    body_ops,
    float_elements,
    is_used,
    name_of,
    producer,
    splat_value,
)
from safecast.frameworks.jax.vocabulary import ELEMENTWISE, MOVEMENT, RESHAPING

Trait = Sequence[float | str]

_FUSIBLE = frozenset(ELEMENTWISE + MOVEMENT)
_EFFECTFUL = ("custom_call", "infeed", "outfeed", "recv", "send")


def trait(graph: Graph, op: Any, name: str) -> Trait:
    """Numbers, or words in lower case; empty if the op has no such attribute."""
    if name in _DERIVED:
        derived = _DERIVED[name](graph, op)
        return (str(derived).lower(),) if isinstance(derived, bool) else derived
    found = attribute(op, name)
    if found is None:
        return ()
    text = str(found).partition(" : ")[0].removeprefix("array<i64").removeprefix("array<i1")
    if numbers := re.findall(r"(?<![\w.])-?\d+\b", text):
        return [int(number) for number in numbers]
    return re.findall(r"\w+", text.lower())


def _value(graph: Graph, op: Any) -> Trait:
    value = splat_value(op)
    return () if value is None else (value,)


def _magnitude(graph: Graph, op: Any) -> Trait:
    """Of a float constant: the least and greatest size of its finite, non-zero elements."""
    if name_of(op) != "constant" or not is_float(graph.type_of(op.results[0]).dtype):
        return ()
    sizes = np.abs(float_elements(op))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (float(sizes.min()), float(sizes.max())) if sizes.size else ()


def _reducer(graph: Graph, op: Any) -> Trait:
    if not len(op.regions):
        return ()
    *computing, _ = body_ops(op.regions[len(op.regions) - 1])
    if len(computing) != 1:
        return ["other" if computing else "none"]
    return [name_of(computing[0]) + "_of_one" * _same_operands(graph, computing[0])]


def _counter_step(graph: Graph, op: Any) -> Trait:
    counter = graph.counter(op) if name_of(op) == "while" else None
    return () if counter is None else (counter.step,)


def _divisor(graph: Graph, op: Any) -> Trait:
    value = graph.constant(op.operands[1]) if len(op.operands) == 2 else None
    return ("unknown" if value is None else value,)


def _same_operands(graph: Graph, op: Any) -> bool:
    return len(op.operands) == 2 and _are_equal(graph, *op.operands)


def _are_equal(graph: Graph, left: Any, right: Any, depth: int = 4) -> bool:
    """True for one value, and for two that common subexpression elimination would merge."""
    if left == right:
        return True
    if not depth or left.type != right.type:
        return False
    for one, other in ((left, right), (right, left)):
        if (aliases := graph.aliases(one)) and len(aliases) == 1:
            return _are_equal(graph, aliases[0], other, depth - 1)
    a, b = producer(left), producer(right)
    return (
        a is not None
        and b is not None
        and (a.name, len(a.operands), len(a.results)) == (b.name, len(b.operands), 1)
        and not (name_of(a) == "constant" and is_complex(graph.type_of(left).dtype))  # unreadable
        and attributes_of(a) == attributes_of(b)
        and all(
            _are_equal(graph, x, y, depth - 1) for x, y in zip(a.operands, b.operands, strict=True)
        )
    )


def _keeps_the_elements(graph: Graph, op: Any) -> bool:
    return name_of(op) in (*RESHAPING, "slice") and (
        graph.type_of(op.operands[0]).size == graph.type_of(op.results[0]).size
    )


def _overwrites_its_source(graph: Graph, op: Any) -> bool:
    """For an update in place: it may overwrite an element that it has yet to read."""
    position = {"dynamic_update_slice": 1, "scatter": 2}.get(name_of(op))
    if position is None:
        return False
    target, update = graph.type_of(op.operands[0]), graph.type_of(op.operands[position])
    # Only a scatter at a single index becomes an update in place.
    is_single = position == 1 or graph.type_of(op.operands[1]).size <= len(target.shape)
    if update.size < 2 or not is_single:
        return False

    def sources(starts: Iterable[Any]) -> Iterator[Any]:
        return graph.upstream(starts, lambda inner: name_of(inner) in _FUSIBLE)

    feeding = (producer(value) for value in sources([op.operands[position]]))
    moved = [
        operand
        for inner in feeding
        if inner is not None and name_of(inner) in MOVEMENT and not _stays_aligned(graph, inner)
        for operand in inner.operands
    ]
    views = graph.upstream([op.operands[0]], lambda inner: _keeps_the_elements(graph, inner))
    buffer = list(itertools.islice(views, 8))
    read = (value for value in sources(moved) if graph.type_of(value).size == target.size)
    return any(_are_equal(graph, value, view) for value in read for view in buffer)


def _stays_aligned(graph: Graph, op: Any) -> bool:
    """Drops or adds axes of length 1, or takes a whole row, which no other row half overlaps."""
    before, after = (graph.type_of(value).shape for value in (op.operands[0], op.results[0]))
    if name_of(op) in ("slice", "dynamic_slice"):
        return all(part in (1, whole) for whole, part in zip(before, after, strict=True))
    long_axes = [[length for length in shape if length != 1] for shape in (before, after)]
    return name_of(op) in ("broadcast_in_dim", "reshape") and long_axes[0] == long_axes[1]


def _is_foldable(graph: Graph, op: Any) -> bool:
    """All operands are computed from constants alone."""
    values = graph.upstream(op.operands, lambda op: True)
    return all(producer(value) is not None or graph.aliases(value) for value in values)


def _is_dead(graph: Graph, op: Any) -> bool:
    return not is_used(op) and not any(name_of(inner) in _EFFECTFUL for inner in graph.held(op))


def _is_straight(graph: Graph, op: Any) -> bool:
    """What `op` holds may run where it was not asked for: it ends, and has no effects."""
    return not any(name_of(inner) in (*_EFFECTFUL, "while") for inner in graph.held(op))


def _holds_open_loop(graph: Graph, op: Any) -> bool:
    """It holds a loop that XLA cannot unroll or drop."""
    loops = (inner for inner in graph.held(op) if name_of(inner) == "while")
    return any(is_used(loop) and graph.counter(loop) is None for loop in loops)


def _pads_unit_axis(graph: Graph, op: Any) -> bool:
    if name_of(op) != "pad":
        return False
    shapes = (graph.type_of(value).shape for value in (op.operands[0], op.results[0]))
    return any(before == 1 < after for before, after in zip(*shapes, strict=True))


_DERIVED: dict[str, Callable[[Graph, Any], Trait | bool]] = {
    "counter_step": _counter_step,
    "dead": _is_dead,
    "divisor": _divisor,
    "foldable": _is_foldable,
    "holds_open_loop": _holds_open_loop,
    "inside": lambda graph, op: [name_of(outer) for outer in graph.enclosing(op)],
    "magnitude": _magnitude,
    "operand_count": lambda graph, op: (len(op.operands),),
    "overwrites_its_source": _overwrites_its_source,
    "pads_unit_axis": _pads_unit_axis,
    "reducer": _reducer,
    "same_operands": _same_operands,
    "shape": lambda graph, op: [n for result in op.results for n in graph.type_of(result).shape],
    "straight": _is_straight,
    "value": _value,
}
