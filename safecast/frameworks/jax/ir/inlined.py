"""A module as XLA has it after inlining and merging equal expressions.

What holds for one call of a shared function need not hold for another, which `Graph` cannot tell.
Building this takes time linear in the inlined program, as does XLA's own inliner.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.dtypes import is_complex, is_float
from safecast.frameworks.jax.ir.ops import attributes_of, splat_value
from safecast.frameworks.jax.vocabulary import ELEMENTWISE, MOVEMENT
from safecast.table import TensorType

if TYPE_CHECKING:
    from safecast.frameworks.jax.ir.graph import Graph

EITHER = "either"
"""The name of a node that may be any one of its operands."""
_WITHOUT_ATTRIBUTES = frozenset(ELEMENTWISE) - {"compare", "reduce_precision"} | {"reshape"}


@dataclass(eq=False, slots=True)
class Node:
    name: str
    """The op's; "" for an input."""
    op: ir.Operation
    operands: Sequence[Node]
    type: TensorType
    is_foldable: bool
    """It may be computed from constants alone."""

    may_fold: bool = False
    """Some of its elements may be known once LLVM has unrolled loops and worked out bits."""

    is_constant: bool = False
    """It is computed from constants alone, whichever branch is taken."""

    def may_be(self, other: Node) -> bool:
        return not self._forms().isdisjoint(other._forms())

    def _forms(self) -> set[Node]:
        forms, pending = set(), [self]
        while pending:
            if (node := pending.pop()) not in forms:
                forms.add(node)
                pending += node.operands if node.name == EITHER else ()
        return forms


def _may_fold(name: str, tensor: TensorType, operands: Sequence[Node]) -> bool:
    if name in ELEMENTWISE and not (is_float(tensor.dtype) or is_complex(tensor.dtype)):
        return True
    if name in MOVEMENT or name == "select":
        return any(x.may_fold for x in operands if x.type.dtype == tensor.dtype)
    return all(x.may_fold for x in operands)


def _is_uniform(node: Node) -> bool:
    """All its elements are one constant, so it does not matter where it is read."""
    found = [node] if node.is_foldable else []
    for each in found:
        if each.name in MOVEMENT:
            found += [x for x in dict.fromkeys(each.operands) if x not in found]
    match [x for x in found if x.name not in MOVEMENT]:
        case [x]:
            return x.type.size == 1 or (x.name == "constant" and splat_value(x.op) is not None)
    return False


class Inlined:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes: list[Node] = []
        """Each after its operands."""
        self.uses: dict[Any, list[Sequence[Node]]] = {}
        """For each op, its operands at each place where it is inlined."""
        self.made: dict[Any, list[Node]] = {}
        """For each op, its results at those places."""
        self.carried: dict[Node, list[Node]] = {}
        """For a value that a loop changes: what it starts as, and what a turn makes of it."""
        self.inputs: list[Node] = []
        self.results: list[Node] = []
        self._merged: dict[Any, Node] = {}
        for function in graph.entry_points():
            inputs = list(map(self._input, function.regions[0].blocks[0].arguments))
            self.inputs += inputs
            self.results += self._region(function.regions[0], inputs, {})

    def _region(
        self, region: ir.Region, given: Sequence[Node] | None, scope: dict[Any, Node]
    ) -> Any:
        """Gives the nodes that it returns."""
        block, graph = region.blocks[0], self._graph
        arguments = list(block.arguments)
        scope.update(zip(arguments, given or map(self._input, arguments), strict=True))
        for view in block.operations:
            op = view.operation
            name, operands = graph.name(op), [scope[value] for value in op.operands]
            if name == "return":
                return operands
            self.uses.setdefault(op, []).append(operands)
            results = self._op(op, name, operands, scope)
            self.made.setdefault(op, []).extend(results)
            scope.update(zip(op.results, results, strict=False))
        return []

    def _op(self, op: ir.Operation, name: str, operands: list[Node], scope: dict[Any, Node]) -> Any:
        graph = self._graph
        if name in ("call", "composite"):
            return self._region(graph.callee(op).regions[0], operands, {})
        if name in ("case", "if"):
            outcomes = [self._region(region, None, scope) for region in op.regions]
            return [self._either(nodes) for nodes in zip(*outcomes, strict=True)]
        if name in ("manual_computation", "named_computation"):
            return self._region(op.regions[0], operands, scope)
        if name == "while":
            return self._loop(op, operands, scope)
        if graph.is_annotation(op):
            return operands
        for region in op.regions:
            self._region(region, None, scope)
        if kept := graph.remainder(op):
            others = [scope[value] for value in kept if value in scope]
            return [self._either([self._node(op, name, operands, op.results[0], 0), *others])]
        return [self._node(op, name, operands, value, n) for n, value in enumerate(op.results)]

    def _loop(self, loop: ir.Operation, starts: list[Node], scope: dict[Any, Node]) -> Any:
        state = [
            start if self._graph.is_invariant(loop, position) else self._input(value)
            for position, (start, value) in enumerate(zip(starts, loop.results, strict=True))
        ]
        _, stepped = (self._region(region, state, scope) for region in loop.regions)
        for value, start, following in zip(state, starts, stepped, strict=True):
            if value is not start:
                self.carried[value] = [start, following]
        if not self._graph.may_run_once(loop):
            return state
        unrolled = self._region(loop.regions[1], starts, scope)
        return [self._either(pair) for pair in zip(state, unrolled, strict=True)]

    def _node(
        self, op: ir.Operation, name: str, operands: list[Node], value: ir.Value, position: int
    ) -> Node:
        tensor = self._graph.type_of(value)
        if name in _WITHOUT_ATTRIBUTES:
            attributes: Any = ()
        elif name == "constant" and is_complex(tensor.dtype):  # old bindings cannot read it
            attributes = op
        else:
            attributes = tuple(attributes_of(op).values())
        key = (name, tensor, position, attributes, *operands)
        if (node := self._merged.get(key)) is None:
            is_foldable = all(operand.is_foldable for operand in operands) or (
                name in ("dynamic_slice", "gather") and _is_uniform(operands[0])
            )
            may_fold = is_foldable or _may_fold(name, tensor, operands)
            node = self._add(Node(name, op, operands, tensor, is_foldable, may_fold))
            self._merged[key] = node
        return node

    def _either(self, nodes: Sequence[Node]) -> Node:
        if len(set(nodes)) == 1:
            return nodes[0]
        if (node := self._merged.get(key := (EITHER, *nodes))) is None:
            is_foldable = any(node.is_foldable for node in nodes)
            may_fold = any(node.may_fold for node in nodes)
            node = self._add(Node(EITHER, None, nodes, nodes[0].type, is_foldable, may_fold))
            self._merged[key] = node
        return node

    def _input(self, value: ir.Value) -> Node:
        return self._add(Node("", None, (), self._graph.type_of(value), is_foldable=False))

    def _add(self, node: Node) -> Node:
        node.is_constant = node.is_foldable and all(x.is_constant for x in node.operands)
        self.nodes.append(node)
        return node
