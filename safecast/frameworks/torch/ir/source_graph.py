"""Dynamo's graph: the calls as the user wrote them, before writes in place are made functional."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from safecast.frameworks.torch import private
from safecast.frameworks.torch.devices import autocasts
from safecast.frameworks.torch.ir.calls import flattened, may_overlap_itself, truth
from safecast.frameworks.torch.ir.fx_view import FxView, device_type_of, example, node_name
from safecast.table.graph import UNKNOWN, Attribute

_IN_PLACE_OPERATORS = frozenset({
    "iadd", "iand", "ifloordiv", "ilshift", "imod", "imul", "ior", "ipow", "irshift", "isub",
    "itruediv", "ixor", "setitem",
})  # fmt: skip


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def written_by(node: Node) -> list[Any]:
    name = node_name(node)
    is_in_place = name.endswith("_") and name not in ("and_", "or_", "requires_grad_")
    if is_in_place or name in _IN_PLACE_OPERATORS or node.kwargs.get("inplace"):
        return flattened(node.args[:1])
    return flattened([node.kwargs.get("out", ())])


def storage_of(node: Node) -> Any:
    value = example(node)
    value = private.layers_of(value[0] if isinstance(value, (list, tuple)) and value else value)[-1]
    has_one = private.has_fake([value]) and value.layout == torch.strided
    return value.untyped_storage() if has_one else None


class SourceGraph(FxView):
    def __init__(self, graph: Any) -> None:
        super().__init__(graph)
        self._autocasts = autocasts()
        inputs = graph.find_nodes(op="placeholder")
        sharers = Counter(map(storage_of, inputs))
        written = {storage_of(target) for _, target in self._writes} - {None}
        self.ops += [x for x in inputs if sharers[storage_of(x)] > 1 and storage_of(x) in written]

    def name(self, op: Any) -> str:
        return "overlapping_input" if op.op == "placeholder" else node_name(op)

    def attribute(self, op: Any, name: str) -> Attribute:
        if name == "written_through":
            return truth(self.writes_through(op))
        if name == "returns_input":
            return truth(self._returns_input(op))
        if name == "returns_overlap":
            return truth(self._returns_overlap(op))
        if name == "leaves_autocast":
            dtype = self._autocasts.get(device_type_of(op))
            return truth(dtype and _leaves_autocast(op, dtype))
        if name == "shares_writes":
            return truth(self._shares_writes(op))
        if name == "needs_gradient":
            return truth(_needs_gradient(example(op)))
        if name == "writes_tracked_view":
            return truth(self._writes_tracked_view(op))
        if name == "covers_operand":
            return _covers_operand(op)
        if name == "training":
            is_on = argument(
                op, 2, "training", op.kwargs.get("train", "alpha" not in node_name(op))
            )
            return truth(is_on and argument(op, 1, "p") != 0)
        if name == "rounds_scale":
            return truth(_rounds_scale(op))
        return super().attribute(op, name)

    @functools.cached_property
    def _writes(self) -> list[tuple[Any, Any]]:
        """Each op that writes in place, and the node that it writes to."""
        pairs = ((op, target) for op in self.ops for target in written_by(op))
        return [(op, target) for op, target in pairs if isinstance(target, torch.fx.Node)]

    def writes_through(self, op: Any) -> list[tuple[Any, Any]]:
        """The writes to the result, or to a view that is made from it."""
        storage = storage_of(op)
        if storage is None or all(storage_of(target) is not storage for _, target in self._writes):
            return []
        views = _views_of(op)
        return [(writer, target) for writer, target in self._writes if target in views]

    def _writes_tracked_view(self, op: Any) -> bool:
        """An optimiser's parameters are not tracked: it writes to them with autograd off. The body
        of a checkpoint is traced that way too, so any view of a computed tensor counts."""
        inputs = list(map(storage_of, self.graph.find_nodes(op="placeholder")))
        return any(
            private.base_of(x) is not None and (x.grad_fn or storage_of(target) not in inputs)
            for target in written_by(op)
            for x in filter(torch.is_tensor, private.layers_of(example(target)))
        )

    def _returns_input(self, op: Any) -> bool:
        """True if the result shares an input's memory, and it or a view of it leaves the graph."""
        inputs = map(storage_of, self.graph.find_nodes(op="placeholder"))
        is_returned = any(user.op == "output" for view in _views_of(op) for user in view.users)
        return is_returned and any(storage is storage_of(op) for storage in inputs)

    def _returns_overlap(self, op: Any) -> bool:
        """A view of an input is made again after the call, so its cotangent never gets here."""
        returned = (x for x in _views_of(op) if any(user.op == "output" for user in x.users))
        values = flattened(example(list(returned)))
        return not self._returns_input(op) and any(
            _needs_gradient(x) and may_overlap_itself(x) for x in values
        )

    def _shares_writes(self, op: Any) -> bool:
        """True if it would show, were the result a copy of the operand and not the operand."""
        operand = argument(op, 0, "input")
        if not isinstance(operand, torch.fx.Node) or (storage := storage_of(operand)) is None:
            return False
        later = [storage_of(target) for writer, target in self._writes if writer > op]
        if any(written is storage for written in later):
            return True
        if not any(written is storage_of(op) for written in later):
            return False
        holders = [node for node in self.graph.nodes if storage_of(node) is storage]
        return any(n.op == "placeholder" or any(user > op for user in n.users) for n in holders)


def _needs_gradient(value: Any) -> bool:
    return any(getattr(x, "requires_grad", False) for x in private.layers_of(value))


def _views_of(op: Any) -> list[Any]:
    storage, views = storage_of(op), [op]
    for view in views:
        views += [user for user in view.users if storage_of(user) is storage and user not in views]
    return views


def _leaves_autocast(op: Any, dtype: torch.dtype) -> bool:
    """True if the op, or one in the region that it begins, is differentiated in another dtype."""
    nodes = [op]
    if node_name(op) == "_enter_autocast":
        end = max(op.users, default=None)
        nodes = [node for node in op.graph.nodes if op < node and (end is None or node < end)]
    values = filter(torch.is_tensor, flattened(example(nodes)))
    return any(_needs_gradient(x) and x.dtype != dtype for x in values)


def _covers_operand(op: Any) -> Attribute:
    if len(op.args) + len(op.kwargs) != 4 or not example(op.args[0]).dim():
        return ()
    names = enumerate(("dimension", "size", "step"), 1)
    axis, size, step = (example(argument(op, position, name)) for position, name in names)
    length = example(op.args[0]).shape[axis]
    if any(type(number) is not int for number in (length, size, step)):
        return [UNKNOWN]
    return truth(size == length or (step <= size and (length - size) % step == 0))


def _rounds_scale(op: Any) -> bool:
    """True if a scale that is no whole number leaves an axis at once or twice its length.

    With a dynamic length, the answer becomes one of Dynamo's guards.
    """
    is_function = node_name(op) == "interpolate"
    scales = example(argument(op, 2, "scale_factor") if is_function else op.args[-1])
    if scales is None or argument(op, 5, "recompute_scale_factor"):
        return False
    is_nearest = "nearest" in (argument(op, 3, "mode", "nearest") if is_function else node_name(op))
    lengths = example(argument(op, 0, "input")).shape[2:]
    scales = scales if isinstance(scales, list) else [scales] * len(lengths)
    return any(
        whole < scale < whole + 1 and bool(length < math.ceil(1 / (float(scale) - whole) - 1e-9))
        for length, scale in zip(lengths, scales, strict=False)
        for whole in ((1, 2) if is_nearest else (1,))
    )
