"""The values that an integer expression can take.

TVM's own analyzer assumes that arithmetic never wraps. Narrow types do wrap, and a wrong proof
would leave a shift unguarded, so here a range that leaves its type becomes the whole type.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable

from safecast.frameworks.tvm import nodes
from safecast.frameworks.tvm.nodes import Node

Range = tuple[int, int]  # both ends included

_UNKNOWN: Range = (-(2**64), 2**64)
# Each of these takes its extremes where its operands take theirs.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Min": min,
    "Max": max,
}
_BINARY = {*_MONOTONIC, *nodes.SHIFTS, "FloorDiv", "Div", "FloorMod", "Mod", "bitwise_and"}


class Ranges:
    """Ranges within one PrimFunc, from its constants, loops, block axes and bindings."""

    def __init__(self, function: Node) -> None:
        # A variable may be bound in several places. Each is a start and a count, or one value.
        self._bindings: dict[Node, list[tuple[Node, Node | None]]] = defaultdict(list)
        self._known: dict[Node, Range] = {}
        nodes.visit(function.body, self._note_binding)

    def _note_binding(self, node: Node) -> None:
        match nodes.kind(node):
            case "For":
                self._bindings[node.loop_var].append((node.min, node.extent))
            case "SBlock":
                for axis in node.iter_vars:
                    self._bindings[axis.var].append((axis.dom.min, axis.dom.extent))
            case "Bind" | "Let":
                self._bindings[node.var].append((node.value, None))

    def of(self, node: Node) -> Range:
        if node not in self._known:
            least, most = self._known[node] = _range_of_type(nodes.element_type(node))
            if (least, most) != _UNKNOWN:
                low, high = self._without_wrapping(node)
                if least <= low <= high <= most:
                    self._known[node] = low, high
        return self._known[node]

    def _without_wrapping(self, node: Node) -> Range:
        match nodes.kind(node):
            case "IntImm":
                return int(node.value), int(node.value)
            case "Var" if node in self._bindings:
                return _union(*(self._of_binding(*binding) for binding in self._bindings[node]))
            case "Cast" | "Broadcast":
                return self.of(node.value)
            case "Let":
                return self.of(node.body)
            case "Select":
                return _union(self.of(node.true_value), self.of(node.false_value))
            case "if_then_else":
                return _union(self.of(node.args[1]), self.of(node.args[2]))
            case "Ramp":
                steps = _corners(
                    operator.mul, self.of(node.stride), (0, self.of(node.lanes)[1] - 1)
                )
                return _corners(operator.add, self.of(node.base), steps)
            case name if name in _BINARY:
                left, right = nodes.operands(node)
                return _of_binary(name, self.of(left), self.of(right))
        return _UNKNOWN

    def _of_binding(self, start: Node, count: Node | None) -> Range:
        low, high = self.of(start)
        return (low, high) if count is None else (low, high + self.of(count)[1] - 1)


def _of_binary(name: str, left: Range, right: Range) -> Range:
    if name in _MONOTONIC:
        return _corners(_MONOTONIC[name], left, right)
    if name == "bitwise_and" and (masks := [high for low, high in (left, right) if low >= 0]):
        return 0, min(masks)
    if name in nodes.SHIFTS and right[0] >= 0 and right[1] < 64:
        return _corners(operator.lshift if name == "shift_left" else operator.rshift, left, right)
    # Div and Mod truncate, which is the same as flooring unless the dividend is negative.
    if right[0] > 0 and (name.startswith("Floor") or left[0] >= 0):
        if name.endswith("Div"):
            return _corners(operator.floordiv, left, right)
        if name.endswith("Mod"):
            return 0, right[1] - 1
    return _UNKNOWN


def _range_of_type(name: str) -> Range:
    if name == "bool":
        return 0, 1
    sign, integer, bits = name.partition("int")
    if not integer or not bits.isdigit():
        return _UNKNOWN
    count = 1 << int(bits)
    return (0, count - 1) if sign == "u" else (-count // 2, count // 2 - 1)


def _corners(combine: Callable[[int, int], int], left: Range, right: Range) -> Range:
    values = list(itertools.starmap(combine, itertools.product(left, right)))
    return min(values), max(values)


def _union(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
