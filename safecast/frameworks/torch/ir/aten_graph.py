"""AOTAutograd's graph of ATen ops, forward and backward, before any of Inductor's passes.

It is functional but for a `copy_` into each input that the program changes. The attributes here
say what would share memory once the passes had removed copies and made scatters work in place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import as_attribute, flattened, hint_of, truth
from safecast.frameworks.torch.ir.consequence import AtenConsequences, rounds
from safecast.frameworks.torch.ir.fx_view import FxView, example, node_name, origin_of
from safecast.frameworks.torch.vocabulary import ELEMENTWISE, MOVING, SCATTERS, VIEWS
from safecast.table.graph import UNKNOWN, Attribute

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_ADDING_A_PRODUCT = ("addbmm", "addmm", "addmv", "addr", "baddbmm")
_KEEP_ORDER = ("alias", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze", "view_as_real")


def _is_node(value: Any) -> bool:
    return isinstance(value, torch.fx.Node)


def _viewed(node: Node) -> Any:
    """The node that this is a view of, or None."""
    name = node_name(node)
    is_view = name in VIEWS and (name != "getitem" or node_name(node.args[0]) in VIEWS)
    return node.args[0] if is_view else None


def base(node: Node) -> Any:
    while (viewed := _viewed(node)) is not None:
        node = viewed
    return node


def _reached(starts: Iterable[Any], step: Callable[[Any], Iterable[Any]]) -> dict[Any, None]:
    found: dict[Any, None] = {}
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in found and node is not None:
            found[node] = None
            pending.extend(step(node))
    return found


def _same_shape(one: Any, other: Any) -> bool:
    return str(getattr(example(one), "shape", None)) == str(getattr(example(other), "shape", ()))


def _before_casts(node: Node) -> Any:
    """The value of the node's own dtype from which casts alone lead to it, or None."""
    dtype = example(node).dtype
    while node_name(node) == "convert_element_type":
        if getattr(example(node := node.args[0]), "dtype", None) == dtype:
            return node
    return None


class AtenGraph(FxView):
    def __init__(self, graph: Any) -> None:
        super().__init__(graph)
        self._constants: dict[Any, Any] = {}
        self._memory_budget = private.memory_budget(graph.nodes)

    def attribute(self, op: Any, name: str) -> Attribute:
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](self, op)
        if name in ("layout", "layouts") and node_name(op) == "convolution_backward":
            return [UNKNOWN]  # Inductor has yet to choose them
        return super().attribute(op, name)

    @functools.cached_property
    def _consequences(self) -> AtenConsequences:
        return AtenConsequences(self.ops)

    @functools.cached_property
    def _write_backs(self) -> dict[Any, Any]:
        """Each changed input, and the `copy_` that changes it."""
        return {base(op.args[0]): op for op in self.ops if node_name(op) == "copy_"}

    @functools.cached_property
    def _outputs(self) -> list[Any]:
        """What the caller gets. Gradients do not count: autograd copies those that it must."""
        (output,) = self.graph.find_nodes(op="output")
        results = output.all_input_nodes
        late = _reached((n for n in self.graph.nodes if n.name.startswith("tangents_")), _users)
        # A changed input that is returned, or a view of one, is meant to share its memory.
        inputs = {base(copy.args[1]) for copy in self._write_backs.values()}
        bases = (base(node) for node in results if node not in late)
        return [node for node in dict.fromkeys(bases) if node not in inputs]

    @functools.cached_property
    def _output_sources(self) -> list[list[Any]]:
        return [list(self._sources(output)) for output in self._outputs]

    def _constant(self, value: Any) -> Any:
        """The one value of a tensor that holds no other: UNKNOWN if it is computed, else None."""
        if not _is_node(value):
            return value if type(value) in (int, float, bool) else None
        if not self._constants:
            for node in self.graph.nodes:
                self._constants[node] = self._folded(node)
        return self._constants.get(value)

    def _folded(self, node: Node) -> Any:
        name = node_name(node)
        if name in ("full", "scalar_tensor"):
            value = node.args[name == "full"]
            return UNKNOWN if _is_node(value) else value
        if name == "lift_fresh_copy":
            return UNKNOWN if example(node).numel() == 1 else None
        if name in VIEWS or name in ("clone", "convert_element_type"):
            return self._constants.get(node.args[0])
        if name == "mul" and any(type(x) is int and x == 0 for x in node.args):
            return 0
        inputs = node.all_input_nodes
        is_constant = all(self._constants.get(x) is not None for x in inputs)
        return UNKNOWN if name in ELEMENTWISE and inputs and is_constant else None

    def _copied(self, node: Node) -> Any:
        """The operand that the result is a mere copy of, so that a pass may put it in its place."""
        name, arguments = node_name(node), node.args
        if name in ("clone", "lift_fresh_copy"):
            return arguments[0]
        if name == "copy" or (name == "slice_scatter" and _same_shape(node, arguments[1])):
            return arguments[1]
        if name in ("constant_pad_nd", "repeat") and _same_shape(node, arguments[0]):
            return arguments[0]
        if name == "convert_element_type":
            return _before_casts(node)
        if name in _NEUTRAL and len(arguments) == 2:
            orders = [arguments, arguments[::-1]] if name in ("add", "mul") else [arguments]
            for kept, other in orders:
                is_neutral = self._constant(other) in (_NEUTRAL[name], UNKNOWN)
                if is_neutral and _is_node(kept) and _same_shape(node, kept):
                    return kept if self._constant(kept) is None else None
        if name == "cat":
            first, *others = arguments[0]
            if not others:
                return first
            if all(node_name(x) == "getitem" and x.args[0] is first.args[0] for x in arguments[0]):
                whole = _viewed(first.args[0])
                return whole if whole is not None and _same_shape(node, whole) else None
        return None

    def _sources(self, node: Node) -> Iterator[Any]:
        """The node's base, then what that is a copy of, and so on."""
        while _is_node(node):
            yield (node := base(node))
            node = self._copied(node)

    def _source(self, node: Node) -> Any:
        return [*self._sources(node)][-1]

    def _root(self, node: Node) -> Any:
        """The memory that a scatter would write to, were it and those before it done in place."""
        while node_name(node := self._source(node)) in SCATTERS:
            node = node.args[0]
        return node

    def _copy_of(self, op: Any) -> Attribute:
        if not (sources := list(self._sources(op))[1:]):
            return ()
        if node_name(op) == "clone" and _layout_text(op) != _layout_text(op.args[0]):
            return ()
        words = ["changed_input"] if sources[-1] in self._write_backs else []
        chains = [chain for chain in self._output_sources if op in chain]
        if chains and sources[-1].op == "placeholder":
            words.append("returned_input")
        others = [chain for chain in self._output_sources if sources[-1] in chain]
        if chains and len(others) > 1 and sources[-1].op != "placeholder":
            words.append("other_output")
            if all(len(chain) > 1 for chain in others):
                words.append("copied_twice")
        is_through_view = len(sources) > 1 and self._copied(op) is not sources[0]
        if is_through_view and {"returned_input", "other_output"} & set(words):
            words.append("viewed_copy")
        return words

    def _escapes(self, op: Any) -> Attribute:
        return truth(any(op in chain for chain in self._output_sources))

    def _joins_output(self, op: Any) -> Attribute:
        def parts(node: Node) -> Iterable[Any]:
            return map(self._source, node.args[0]) if node_name(node) == "cat" else ()

        computed = {part for part in _reached(parts(op), parts) if part.op != "placeholder"}
        others = (chain for chain in self._output_sources if op not in chain)
        return truth(any(not computed.isdisjoint(chain) for chain in others))

    def _stores(self, op: Any) -> Attribute:
        if node_name(op) != "copy_" or not _is_node(op.args[1]):
            return ()
        source = self._source(op.args[1])
        is_other = source is not base(op.args[0])
        return ["changed_input" if is_other and source in self._write_backs else "other"]

    def _destination(self, op: Any) -> Attribute:
        if node_name(op) not in SCATTERS:
            return ()
        if (root := self._root(op)) not in self._write_backs:
            return ["unchanged_input" if root.op == "placeholder" else "temporary"]
        return ["written_back" if op in self._written_back else "overwritten"]

    @functools.cached_property
    def _written_back(self) -> dict[Any, None]:
        """The nodes whose elements end up in a changed input, each where it came from."""

        def step(node: Node) -> Iterable[Any]:
            if node_name(node) in SCATTERS:
                return [x for x in node.args[:2] if _is_node(x)]
            copied = self._copied(node)
            if copied is not None and _layout_text(copied) == _layout_text(node):
                return [copied]
            return [_viewed(node)]

        return _reached((copy.args[1] for copy in self._write_backs.values()), step)

    def _rereads(self, op: Any) -> Attribute:
        """How what is written comes from other elements of the tensor that it is written to."""
        if isinstance(op.args[0], (list, tuple)):
            written = {base(x) for x in op.args[0] if _is_node(x)} & self._write_backs.keys()
            return ["moved"] if written and written & _moved(op.all_input_nodes).keys() else ()
        is_scatter = node_name(op) in SCATTERS
        root = self._root(op.args[0])
        updates = [x for x in op.args[1:] if _is_node(x) and torch.is_tensor(example(x))]
        if is_scatter and any(self._source(x) is root is not base(x) for x in updates):
            return ["copy"]
        if root not in self._write_backs:
            return ()
        # Only a scatter that is done in place hides from Inductor that this is the same memory.
        scatters = [node for node in _moved(updates) if node_name(node) in SCATTERS]
        earlier = [node for node in scatters if self._root(node) is root]
        return ["moved"] if any(is_scatter or s not in self._written_back for s in earlier) else ()

    def _on_changed_input(self, op: Any) -> Attribute:
        operands = self.operands(op)
        return truth(operands and base(operands[0]) in self._write_backs)


def _users(node: Node) -> Iterable[Any]:
    return [user for user in node.users if user.op != "output"]


def _layout_text(node: Node) -> str:
    value = example(node)
    return f"{value.shape} {value.stride()}"


def _fused(node: Node) -> Iterable[Any]:
    """The operands that Inductor may read only when it computes the node's own consumer."""
    name = node_name(node)
    is_lazy = name in ELEMENTWISE or name in MOVING or _viewed(node) is not None
    if name == "copy":  # takes only a shape from its first operand
        return [x for x in node.args[1:2] if _is_node(x)]
    return node.all_input_nodes if is_lazy else ()


def _moved(values: Iterable[Any]) -> dict[Any, None]:
    """The nodes of which the values hold elements in other places."""
    return _reached(filter(_moves, _reached(values, _fused)), _fused)


def _moves(node: Node) -> bool:
    name = node_name(node)
    return name in MOVING or (_viewed(node) is not None and name not in _KEEP_ORDER)


def _constant_operands(view: AtenGraph, op: Any) -> Attribute:
    values = [view._constant(x) for x in op.args[:2] if _is_node(x)]
    return [
        x if x == UNKNOWN else abs(x) if isinstance(x, complex) else float(x)
        for x in values
        if x is not None
    ]


def _is_by_constant(view: AtenGraph, op: Any) -> Attribute:
    """A power of two does not count, since its reciprocal is exact."""
    number = view._constant(op.args[1]) if len(op.args) == 2 else None
    return truth(number == UNKNOWN or (number and abs(math.frexp(number)[0]) != 0.5))


def _is_offset(view: AtenGraph, op: Any) -> Attribute:
    def adds_a_number(user: Any) -> bool:
        return node_name(user) in ("add", "sub") and any(view._constant(x) for x in user.args)

    return truth(all(map(adds_a_number, op.users)))


def _follows_permutation(view: AtenGraph, op: Any) -> Attribute:
    """Inductor may lay out a buffer, or order a loop, as anything before it is laid out."""

    def is_permuted(node: Node) -> bool:
        tensors = filter(torch.is_tensor, flattened([example(node)]))
        return node_name(node) == "convolution" or any(map(_is_permuted, tensors))

    def sources(node: Node) -> Iterable[Any]:
        return () if node_name(node) in ("addmm", "bmm", "mm") else node.all_input_nodes

    return truth(any(map(is_permuted, _reached(op.all_input_nodes, sources))))


def _is_permuted(x: Any) -> bool:
    axes = zip(map(hint_of, x.shape), map(hint_of, x.stride()), strict=True)
    steps = [step for length, step in axes if length != 1 and step != 0]
    return None in steps or steps != sorted(steps, key=lambda step: -(step or 0))


def _swaps(view: AtenGraph, op: Any) -> Attribute:
    if node_name(op) != "permute":
        return ()
    rank = len(op.args[1])
    order = [axis % rank for axis in op.args[1]]
    if order == [*range(rank - 2), rank - 1, rank - 2]:
        return ["last"]
    return ["middle" if order == [0, 2, 1, 3] else "other"]


def _last_axis(view: AtenGraph, op: Any) -> Attribute:
    call = view.call(op)
    axes, rank = as_attribute(call.arguments.get("dim")), call.tensors[0].dim()
    return truth(axes in ([-1], [rank - 1]))


def _of_temporary_view(view: AtenGraph, op: Any) -> Attribute:
    bases = [(operand, base(operand)) for operand in view.operands(op)[:1]]
    return truth(any(root is not operand and root.op != "placeholder" for operand, root in bases))


def _broadcasts_dynamic(view: AtenGraph, op: Any) -> Attribute:
    if not torch.is_tensor(result := example(op)):
        return ()
    operands = filter(torch.is_tensor, example(view.operands(op)))
    pairs = (
        pair for x in operands for pair in zip(x.shape[::-1], result.shape[::-1], strict=False)
    )
    return truth(any(type(n) is not int and hint_of(n) == 1 != hint_of(m) for n, m in pairs))


def _has_divided_size(view: AtenGraph, op: Any) -> Attribute:
    return truth(any("//" in _layout_text(x) for x in view.operands(op)[:1]))


def _has_gaps(view: AtenGraph, op: Any) -> Attribute:
    for x in filter(torch.is_tensor, example(view.operands(op)[:1])):
        axes = [
            (hint_of(n) or 1, hint_of(s) or 0) for n, s in zip(x.shape, x.stride(), strict=True)
        ]
        return truth(sum((n - 1) * step for n, step in axes) >= math.prod(n for n, _ in axes))
    return ()


def _one_column(view: AtenGraph, op: Any) -> Attribute:
    if node_name(op) not in SCATTERS:
        return ()
    shape, place = example(op.args[0]).shape, op.args[1]
    if isinstance(place, (list, tuple)):
        index = place[-1] if len(place) == len(shape) else None
    else:
        index = op.args[2] if shape and place in (-1, len(shape) - 1) else None
    return truth(_is_node(index) and (hint_of(shape[-1]) == 1 or view._constant(index) is not None))


_ATTRIBUTES: Mapping[str, Callable[[AtenGraph, Any], Attribute]] = {
    "broadcasts_dynamic": _broadcasts_dynamic,
    "by_constant": _is_by_constant,
    "consequence": lambda view, op: view._consequences.of(op),
    "constant": _constant_operands,
    "copy_of": AtenGraph._copy_of,
    "destination": AtenGraph._destination,
    "divided_size": _has_divided_size,
    "escapes": AtenGraph._escapes,
    "follows_permutation": _follows_permutation,
    "has_gaps": _has_gaps,
    "joins_output": AtenGraph._joins_output,
    "last_axis": _last_axis,
    "memory_budget": lambda view, op: [view._memory_budget],
    "of_product": lambda view, op: truth(origin_of(op) in _ADDING_A_PRODUCT),
    "of_temporary_view": _of_temporary_view,
    "on_changed_input": AtenGraph._on_changed_input,
    "one_column": _one_column,
    "offset": _is_offset,
    "origin": lambda view, op: [origin_of(op)],
    "rereads": AtenGraph._rereads,
    "rounds": lambda view, op: truth(rounds(op)),
    "stores": AtenGraph._stores,
    "swaps": _swaps,
}
