"""Remedies on Dynamo's graph for writes that AOTAutograd makes functional in a wrong way."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.compilation import Compilation
from safecast.frameworks.torch.guard.remedies.source import leave_uncompiled
from safecast.frameworks.torch.ir.calls import flattened
from safecast.frameworks.torch.ir.fx_view import example, node_name
from safecast.frameworks.torch.ir.source_graph import SourceGraph, argument, storage_of, written_by
from safecast.frameworks.torch.private import Function
from safecast.table import Rule

_OTHER_NAMES = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}
_SPREADING = ("broadcast_to", "expand", "expand_as", "unfold")


def unroll_foreach(compilation: Compilation, node: Node, rule: Rule) -> None:
    """Each tensor of the list gets the op of its own."""
    name = node_name(node).removeprefix("_foreach_")
    has_factors = name in ("addcdiv_", "addcmul_") and len(node.args) > 3
    lists = node.args[:3] if has_factors else node.args
    is_unpacked = all(node_name(user) == "getitem" for user in node.users)
    if not (is_unpacked and node.args) or (has_factors and torch.is_tensor(example(node.args[3]))):
        return leave_uncompiled(compilation, node, rule)
    for user in list(node.users):
        user.replace_all_uses_with(node.args[0][user.args[1]])
        node.graph.erase_node(user)

    def item(value: Any, n: int) -> Any:
        return value[n] if isinstance(value, (list, tuple)) else value

    with node.graph.inserting_before(node):
        for n in range(len(node.args[0])):
            options = {key: item(value, n) for key, value in node.kwargs.items()}
            options |= {"value": item(node.args[3], n)} if has_factors else {}
            arguments = tuple(item(value, n) for value in lists)
            call = node.graph.call_method(_OTHER_NAMES.get(name, name), arguments, options)
            call.meta["stack_trace"] = node.meta.get("stack_trace")
    node.graph.erase_node(node)
    return None


def write_by_index(compilation: Compilation, node: Node, rule: Rule) -> None:
    """Each write through the view goes to a copy, which is then put into the operand by index.

    The same views of a tensor of positions say where each element belongs.
    """
    operand = argument(node, 0, "input")
    writes = SourceGraph(node.graph).writes_through(node)
    plans = [(writer, _views_between(node, target)) for writer, target in writes]
    is_nested = any(node_name(view) in _SPREADING for view in _views_behind(operand))
    if is_nested or not all(views and _can_redirect(writer, views) for writer, views in plans):
        return leave_uncompiled(compilation, node, rule)
    for writer, views in plans:
        _redirect(writer, operand, views)
    return None


def attach_after_call(compilation: Compilation, node: Node, rule: Rule) -> None:
    """The graph returns a copy, which keeps its gradient. See `with_results_attached`."""
    graph, operand = node.graph, argument(node, 0, "input")
    (output,) = graph.find_nodes(op="output")
    results = flattened(output.args)
    sharers = [n for n, x in enumerate(results) if storage_of(x) is storage_of(node)]
    is_whole = len(sharers) == 1 and all(
        view is node or written_by(view) for view in _views_behind(results[sharers[0]])
    )
    is_outermost = graph is compilation.module.graph and private.is_called_by_dynamo()
    if not (is_whole and is_outermost and operand.op == "placeholder"):
        return leave_uncompiled(compilation, node, rule)
    returned = results[sharers[0]]
    with graph.inserting_before(output):
        output.replace_input_with(returned, graph.call_method("clone", (returned,)))
    compilation.attached[sharers[0]] = graph.find_nodes(op="placeholder").index(operand)
    return None


def with_results_attached(compilation: Compilation, compiled: Function) -> Function:
    """Each such copy is written over its input, so that the result is that input's memory again.
    `data` has a version of its own, and so the backward pass takes this for no change."""

    def call(*inputs: Any) -> Any:
        results = list(compiled(*inputs))
        for result, source in compilation.attached.items():
            results[result] = inputs[source].data.copy_(results[result])
        return results

    return call


def _views_behind(node: Node) -> list[Any]:
    """The node and those before it, as long as each is made from the next and shares its memory."""
    views, storage = [], storage_of(node)
    while node.args and isinstance(node.args[0], torch.fx.Node):
        if storage_of(node.args[0]) is not storage:
            break
        views.append(node)
        node = node.args[0]
    return views


def _views_between(first: Any, last: Any) -> list[Any]:
    behind = _views_behind(last)
    return behind[behind.index(first) :: -1] if first in behind else []


def _index_of(writer: Any, target: Any) -> tuple[Any, Any]:
    """What narrows an assignment's target to a view, and an example of that view."""
    value = example(target)
    index = writer.args[1] if node_name(writer) == "setitem" else Ellipsis
    parts = index if isinstance(index, tuple) else (index,)
    bounds = (n for x in parts for n in ((x.start, x.stop, x.step) if type(x) is slice else [x]))
    if index is Ellipsis or not all(n in (None, Ellipsis) or type(n) is int for n in bounds):
        return None, value
    with value.fake_mode:
        return parts, value.detach()[parts]


def _can_redirect(writer: Any, views: list[Any]) -> bool:
    target = views[-1]
    if not hasattr(example(target), "fake_mode") or written_by(writer) != [target]:
        return False
    if writer.args[0] is not target or any(node_name(view) in _SPREADING for view in views[1:]):
        return False
    if any(written_by(x) or node_name(x) in ("as_strided", "detach") for x in views):
        return False
    view = _index_of(writer, target)[1]
    if any(x.dtype != view.dtype for x in _tensors_of(views)):
        return False
    if not all(type(n) is int for n in (*view.shape, *view.stride())):
        return False
    reach = 0
    for stride, length in sorted(zip(view.stride(), view.shape, strict=True)):
        if length > 1 and stride <= reach:  # it holds one element twice
            return False
        reach += stride * (length - 1)
    return True


def _tensors_of(views: list[Any]) -> list[Any]:
    return [example(view) for view in views if torch.is_tensor(example(view))]


def _redirect(writer: Any, operand: Any, views: list[Any]) -> None:
    graph, target = writer.graph, views[-1]
    index = _index_of(writer, target)[0]

    def method(name: str, *arguments: Any) -> Any:
        return graph.call_method(name, arguments)

    with graph.inserting_before(writer):
        places = graph.call_function(torch.arange, (method("numel", operand),))
        places = method("view", places, method("size", operand))
        for view in views:
            places = graph.create_node(view.op, view.target, (places, *view.args[1:]), view.kwargs)
        part = target
        if index is not None:
            part, places = (
                graph.call_function(operator.getitem, (x, index)) for x in (part, places)
            )
            writer.update_arg(1, Ellipsis)
        copy = method("clone", part)
    writer.replace_all_uses_with(target)
    writer.update_arg(0, copy)
    with graph.inserting_before(writer.next):
        whole = method("index_put", method("reshape", operand, -1), (places,), copy)
        method("copy_", operand, method("view_as", whole, operand))
