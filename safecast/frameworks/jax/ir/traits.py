"""What a pattern's `attrs` can test: an op's own attributes, and facts derived from its context."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast.frameworks.jax.ir.dtypes import is_complex, is_float
from safecast.frameworks.jax.ir.inlined import EITHER, Node
from safecast.frameworks.jax.ir.ops import (
    attribute,
    body_ops,
    float_elements,
    integers,
    is_used,
    name_of,
    producer,
    splat_value,
)
from safecast.frameworks.jax.vocabulary import MOVEMENT, RESHAPING, tagged
from safecast.table.graph import UNKNOWN, Attribute

if TYPE_CHECKING:
    from safecast.frameworks.jax.ir.bounds import Bounds
    from safecast.frameworks.jax.ir.graph import Graph

# A precondition must be proven, so here an op that we cannot classify counts as one of these.
_EFFECTFUL = (*tagged("effects"), UNKNOWN)
_SLICES = ("dynamic_slice", "slice")
_SPANNING = ("all_reduce", "reduce_scatter")  # over the replicas of a pmap too
# What JAX's softmax and logsumexp do to their maximum before they subtract it.
_SPREADING = (*RESHAPING, *tagged("annotation"), "convert", "is_finite", "maximum", "select")


def trait(graph: Graph, op: ir.Operation, name: str) -> Attribute:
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
    words = re.findall(r"\w+", text.lower())
    return words[-1:] if text.startswith("#") else words  # an enum comes after its type


def _value(graph: Graph, op: ir.Operation) -> Attribute:
    value = splat_value(op)
    return () if value is None else (value,)


def _magnitude(graph: Graph, op: ir.Operation) -> Attribute:
    """Of a float or complex constant: the least and greatest size of its finite, non-zero parts."""
    dtype = graph.type_of(op.results[0]).dtype if name_of(op) == "constant" else None
    if not (dtype and (is_float(dtype) or is_complex(dtype))):
        return ()
    if (value := splat_value(op)) is not None:  # most constants, and quicker without NumPy
        return (abs(value),) * 2 if 0 < abs(value) < math.inf else ()
    sizes = np.abs(float_elements(op))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (float(sizes.min()), float(sizes.max())) if sizes.size else ()


def _reducer(graph: Graph, op: ir.Operation) -> Attribute:
    if not len(op.regions):
        return ()
    *computing, _ = body_ops(op.regions[len(op.regions) - 1])
    if len(computing) != 1:
        return ["other" if computing else "none"]
    if name_of(computing[0]) == "call":
        return ["call", *_reducer(graph, graph.callee(computing[0]))]
    return [name_of(computing[0]) + "_of_one" * _same_operands(graph, computing[0])]


def _counter_step(graph: Graph, op: ir.Operation) -> Attribute:
    if name_of(op) != "while":
        return ()
    if (counter := graph.counter(op)) is None:
        return (UNKNOWN,) if graph.may_count(op) else ()
    return (UNKNOWN if math.isnan(counter.step) else counter.step,)


def _divisor(graph: Graph, op: ir.Operation) -> Attribute:
    places = graph.inlined.uses.get(op, ())
    if places and all(len(own) == 2 and _avoids_zero(graph, own[1]) for own in places):
        return ()
    value = graph.constant(op.operands[1]) if len(op.operands) == 2 else None
    return ("unknown" if value is None or math.isnan(value) else value,)


def _avoids_zero(graph: Graph, node: Node) -> bool:
    """`where(n == 0, 1, n)`, which jnp.remainder divides integers by."""
    while node.name == "broadcast_in_dim" or node.name == EITHER:
        node = node.operands[0]
    if node.name != "select" or is_float(node.type.dtype):
        return False
    test, instead, n = node.operands
    if test.name != "compare" or "eq" not in graph.attribute(test.op, "comparison_direction"):
        return False
    zero, one = (
        splat_value(x.op) if x.name == "constant" else None for x in (test.operands[1], instead)
    )
    return n.may_be(test.operands[0]) and zero == 0 and one == 1


def _is_by_power_of_two(graph: Graph, op: ir.Operation) -> bool:
    """Such a product or quotient does not round."""
    factors = {"divide": slice(1, 2), "multiply": slice(2)}.get(name_of(op), slice(0))
    numbers = (graph.constant(value) for value in list(op.operands)[factors])
    return any(number and abs(math.frexp(number)[0]) == 0.5 for number in numbers)


def _same_operands(graph: Graph, op: ir.Operation) -> bool:
    """True for one value, and for two that XLA may merge."""
    operands = list(op.operands)
    if len(operands) != 2 or operands[0] == operands[1]:
        return len(operands) == 2
    if not _may_be_equal(graph, *operands):
        return False
    return any(left.may_be(right) for left, right in graph.inlined.uses.get(op, ()))


def _may_be_equal(graph: Graph, left: Any, right: Any) -> bool:
    """A first look, which spares most programs the inlining."""
    if graph.aliases(left) or graph.aliases(right):
        return True
    a, b = producer(left), producer(right)
    return a is not None and b is not None and a.name == b.name


def _is_foldable(graph: Graph, op: ir.Operation) -> bool:
    """Somewhere that it is used, all operands are computed from constants alone."""
    places = graph.inlined.uses.get(op, ())
    return any(all(node.is_foldable for node in operands) for operands in places)


def _may_fold(graph: Graph, op: ir.Operation) -> bool:
    places = graph.inlined.uses.get(op, ())
    return any(all(node.may_fold for node in operands) for operands in places)


def _with_zeros(graph: Graph, op: ir.Operation) -> bool:
    """An operand that the compiler can work out may be 0 throughout."""

    def varies(node: Node) -> bool:
        is_table = node.name == "constant" and splat_value(node.op) is None
        return node.type.size > 1 and (is_table or node.name == "iota")

    def may_be_zeros(node: Node) -> bool:
        bounds = graph.estimator.bounds(node)
        is_open = node.is_foldable and bounds.low <= 0 <= bounds.high
        return not bounds.greatest or (is_open and not any(map(varies, _ancestry(node))))

    operands = (x for own in graph.inlined.uses.get(op, ()) for x in own)
    return any(x.may_fold and may_be_zeros(x) for x in operands)


def _ancestry(node: Node) -> Iterator[Node]:
    """The node, and all that it is computed from."""
    seen, pending = {node}, [node]
    while pending:
        yield (node := pending.pop())
        pending += set(node.operands) - seen
        seen.update(node.operands)


def _consequence(graph: Graph, op: ir.Operation) -> Attribute:
    nodes = graph.inlined.made.get(op, ())
    return list({word for node in nodes for word in graph.consequences.of(node)})


def _first_operands(graph: Graph, op: ir.Operation) -> list[Bounds]:
    firsts = (operands[0] for operands in graph.inlined.uses.get(op, ()) if operands)
    return list(map(graph.estimator.bounds, firsts))


def _with_constant(graph: Graph, op: ir.Operation) -> Attribute:
    """The least and greatest size of the one operand that is computed from constants alone."""
    sizes = (
        graph.estimator.bounds(x)
        for own in graph.inlined.uses.get(op, ())
        for x in own
        if x.is_foldable and not all(y.is_constant for y in own)
        if not any(y.is_constant for y in own if y is not x)
    )
    return [end for x in sizes if x.greatest for end in (x.least, x.greatest)]


def _scales(graph: Graph, op: ir.Operation) -> bool:
    """A product with a constant or a scalar, or a quotient by one. XLA regroups chains of these."""

    def is_factor(node: Node) -> bool:
        return node.is_foldable or (
            node.name == "broadcast_in_dim" and not node.operands[0].type.shape
        )

    first = 1 if name_of(op) == "divide" else 0
    places = graph.inlined.uses.get(op, ())
    return any(
        any(map(is_factor, own[first:])) and not all(x.is_constant for x in own) for own in places
    )


def _common_factor(graph: Graph, op: ir.Operation) -> Attribute:
    """The size of a power of two by which both operands were scaled, in a product or quotient."""
    from safecast.frameworks.jax.ir.consequence import upstream

    def factors(node: Node) -> set[float]:
        moved = upstream(node, lambda x: x.name == EITHER or x.name in MOVEMENT)
        return set().union(*map(own_factors, moved))

    def own_factors(node: Node) -> set[float]:
        if node.name not in ("divide", "multiply"):
            return set()
        scales = (x for x in node.operands[node.name == "divide" :] if x.is_foldable)
        sizes = (x.least for x in map(graph.estimator.bounds, scales) if x.least == x.greatest)
        powers = {size for size in sizes if math.frexp(size)[0] == 0.5}
        return {1 / size if node.name == "divide" else size for size in powers}

    places = (own for own in graph.inlined.uses.get(op, ()) if len(own) == 2)
    return sorted({size for left, right in places for size in factors(left) & factors(right)})


def _counts_from_negative_zero(graph: Graph, op: ir.Operation) -> bool:
    tensor = graph.type_of(op.results[0]) if name_of(op) == "constant" else None
    if not (tensor and is_float(tensor.dtype) and len(tensor.shape) == 1 < tensor.size):
        return False
    elements = float_elements(op)
    return bool(np.array_equal(elements, np.arange(tensor.size)) and np.signbit(elements[0]))


def _overwrites_its_source(graph: Graph, op: ir.Operation) -> bool:
    from safecast.frameworks.jax.ir.overlap import is_done_in_place

    return (
        (name := name_of(op)) in ("dynamic_update_slice", "scatter")
        and is_done_in_place(name, [graph.type_of(value) for value in op.operands])
        and op in graph.overwriting_updates
    )


def _is_dead(graph: Graph, op: ir.Operation) -> bool:
    return not is_used(op) and not any(graph.name(inner) in _EFFECTFUL for inner in graph.held(op))


def _is_straight(graph: Graph, op: ir.Operation) -> bool:
    """What `op` holds may run where it was not asked for: it ends, and has no effects."""
    return not any(graph.name(inner) in (*_EFFECTFUL, "while") for inner in graph.held(op))


def _holds_open_loop(graph: Graph, op: ir.Operation) -> bool:
    """It holds a loop that XLA cannot unroll or drop."""
    loops = (inner for inner in graph.held(op) if name_of(inner) == "while")
    return any(is_used(loop) and graph.counter(loop) is None for loop in loops)


def _padding_looks_idle(graph: Graph, op: ir.Operation) -> bool:
    """Along an axis that is padded in front, there is one window, or all span its very length."""
    if name_of(op) != "reduce_window":
        return False
    lengths, counts = (graph.type_of(x).shape for x in (op.operands[0], op.results[0]))
    ones = [1] * len(lengths)
    names = ("window_dimensions", "window_strides", "window_dilations")
    fronts = integers(op, "padding", [0, 0] * len(lengths))[::2]
    axes = zip(lengths, counts, fronts, *(integers(op, name, ones) for name in names), strict=True)
    return any(
        front > 0 and (count == 1 or (count - 1) * stride + (size - 1) * dilation + 1 == length)
        for length, count, front, size, stride, dilation in axes
    )


def _windows_overlap(graph: Graph, op: ir.Operation) -> bool:
    sizes = integers(op, "window_dimensions", ())
    strides = integers(op, "window_strides", [1] * len(sizes))
    return any(size > stride for size, stride in zip(sizes, strides, strict=False))


def _dilates_like_groups(graph: Graph, op: ir.Operation) -> bool:
    """XLA writes a group as an axis whose dilation is the kernel's length, and stride one less. It
    takes any such axis for one, and swaps input and kernel if the kernel is otherwise larger."""
    layout = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    image, kernel = (graph.type_of(value).shape for value in op.operands)
    lengths = [image[axis] for axis in layout.input_spatial_dimensions]
    widths = [kernel[axis] for axis in layout.kernel_spatial_dimensions]
    ones = [1] * len(widths)
    dilations, strides = (integers(op, name, ones) for name in ("lhs_dilation", "window_strides"))
    axes = list(zip(lengths, widths, dilations, strides, strict=True))
    is_alike = any(width == gap == step + 1 for _, width, gap, step in axes)
    return is_alike and any(length < width for length, width in zip(lengths, widths, strict=True))


def _pads_unit_axis(graph: Graph, op: ir.Operation) -> bool:
    if name_of(op) != "pad":
        return False
    shapes = (graph.type_of(value).shape for value in (op.operands[0], op.results[0]))
    return any(before == 1 < after for before, after in zip(*shapes, strict=True))


def _has_idle_stride(graph: Graph, op: ir.Operation) -> bool:
    if name_of(op) != "slice":
        return False
    axes = zip(integers(op, "strides"), graph.type_of(op.results[0]).shape, strict=True)
    return any(length == 1 < stride for stride, length in axes)


def _starts_in_padding(graph: Graph, op: ir.Operation) -> bool:
    """Along an axis, a slice takes only what a pad has added at the end."""
    pending, seen = [(op, 0.0)], {op}
    for outer, offsets in pending:
        whole, starts = outer.operands[0], offsets + _starts(graph, outer)
        for value in graph.stood_for(whole):
            if value.type != whole.type or (inner := producer(value)) is None:
                continue
            if name_of(inner) == "pad":
                ends = np.subtract(graph.type_of(value).shape, integers(inner, "edge_padding_high"))
                if (starts >= ends).any():
                    return True
            elif name_of(inner) in _SLICES and inner not in seen:
                seen.add(inner)
                pending.append((inner, starts))
    return False


def _starts(graph: Graph, op: ir.Operation) -> Any:
    """Of a slice. NaN where one is not a known number."""
    given = [graph.constant(start) for start in list(op.operands)[1:]]
    return np.array(integers(op, "start_indices") or given, float)


def _reduced_length(graph: Graph, op: ir.Operation) -> Attribute:
    if name_of(op) == "reduce_window":
        return (math.prod(integers(op, "window_dimensions", ())),)
    if name_of(op) != "reduce":
        return ()
    before, after = (graph.type_of(value).size for value in (op.operands[0], op.results[0]))
    return (before // max(after, 1),)


def _shifts_softmax(graph: Graph, op: ir.Operation) -> bool:
    """The result only shifts numbers whose exponentials are summed, so their NaN spreads anyway."""
    ends = _users(op, _SPREADING)
    shifts = [end for end in ends if name_of(end) == "subtract"]
    powers = (user for end in shifts for user in _users(end) if name_of(user) == "exponential")
    is_summed = any(name_of(user) == "reduce" for power in powers for user in _users(power))
    return is_summed and all(name_of(end) in ("add", "subtract") for end in ends)


def _users(op: ir.Operation, through: Collection[str] = ("convert",)) -> set[Any]:
    found, pending = set[Any](), [op]
    while pending:
        users = {use.owner.operation for result in pending.pop().results for use in result.uses}
        pending += (user for user in users - found if name_of(user) in through)
        found |= users
    return {user for user in found if name_of(user) not in through}


_DERIVED: dict[str, Callable[[Graph, Any], Attribute | bool]] = {
    "by_power_of_two": _is_by_power_of_two,
    "common_factor": _common_factor,
    "consequence": _consequence,
    "counter_step": _counter_step,
    "counts_from_negative_zero": _counts_from_negative_zero,
    "dead": _is_dead,
    "divisor": _divisor,
    "foldable": _is_foldable,
    "holds_loop": lambda graph, op: any(name_of(inner) == "while" for inner in graph.held(op)),
    "holds_open_loop": _holds_open_loop,
    "idle_stride": _has_idle_stride,
    "inside": lambda graph, op: list(graph.enclosing(op)),
    "magnitude": _magnitude,
    "may_fold": _may_fold,
    "operand_count": lambda graph, op: (len(op.operands),),
    "operand_least": lambda graph, op: [x.low for x in _first_operands(graph, op)],
    "operand_magnitude": lambda graph, op: [x.greatest for x in _first_operands(graph, op)],
    "overwrites_its_source": _overwrites_its_source,
    "padding_looks_idle": _padding_looks_idle,
    "pads_unit_axis": _pads_unit_axis,
    "partitioned": lambda graph, op: graph.is_partitioned or name_of(op) in _SPANNING,
    "reduced_length": _reduced_length,
    "reducer": _reducer,
    "same_operands": _same_operands,
    "scales": _scales,
    "shape": lambda graph, op: [n for result in op.results for n in graph.type_of(result).shape],
    "shifts_softmax": _shifts_softmax,
    "starts_in_padding": lambda graph, op: name_of(op) in _SLICES and _starts_in_padding(graph, op),
    "straight": _is_straight,
    "value": _value,
    "windows_overlap": _windows_overlap,
    "dilates_like_groups": _dilates_like_groups,
    "with_constant": _with_constant,
    "with_zeros": _with_zeros,
}
