"""Remedies for one call of a compiled graph, or of its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import Node

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.guard.compilation import Compilation
from safecast.frameworks.torch.guard.compiled_calls import ForwardCall
from safecast.frameworks.torch.ir.calls import may_draw
from safecast.table import Rule

_ADVICE = (
    "This backward pass cannot be made differentiable, since {}. Make the call under "
    '`torch.compiler.set_stance("force_eager")`.'
)


def call_uncompiled(compilation: Compilation, inputs: Sequence[Any]) -> Any:
    """Dynamo's graph runs op by op, for this call."""
    return compilation.run_uncompiled(*inputs)


def reject_backward(
    compilation: Compilation, rule: Rule, call: ForwardCall, node: Node, cotangents: Sequence[Any]
) -> None:
    """As eager autograd does, since the values that the gradient needs are gone."""
    raise RuntimeError(
        f"{compilation.last_line() or 'unknown line'}: an input that the gradient of this compiled "
        f"graph needs has been modified by an inplace operation (safecast, {rule.id})"
    )


def replay_backward(
    compilation: Compilation, rule: Rule, call: ForwardCall, node: Node, cotangents: Sequence[Any]
) -> tuple[Any, ...] | None:
    """Runs Dynamo's graph again op by op, and differentiates that. None if there is no need."""
    try:
        return _replayed(compilation, call, node, cotangents)
    except _CannotReplay as reason:
        if call.has_hooks or node.saved_tensors:  # else the gradient is a constant
            compilation.guard.refuse(rule, _ADVICE.format(reason), compilation.last_line)
        return None


class _CannotReplay(Exception):
    pass


class _WithoutDraws(private.DispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if may_draw(op, args, kwargs or {}):
            raise _CannotReplay("the graph draws random numbers")
        return op(*args, **(kwargs or {}))


def _replayed(
    compilation: Compilation, call: ForwardCall, node: Node, cotangents: Sequence[Any]
) -> tuple[Any, ...]:
    inputs = call.inputs()
    if call.changed() or any(x is None for x in inputs):
        raise _CannotReplay("one of the graph's inputs is gone or has changed")
    copies = [x.clone() if torch.is_tensor(x) else x for x in inputs]
    floats = [x for x in copies if torch.is_tensor(x) and x.is_floating_point()]
    versions = list(map(private.version_of, floats))
    with devices.casting(call.watcher.autocasts), _WithoutDraws():
        outputs = compilation.run_uncompiled(*copies)
    if list(map(private.version_of, floats)) != versions:
        raise _CannotReplay("the graph changes its inputs")
    roots, seeds = [], []
    for number, cotangent in enumerate(cotangents):
        if number in call.watcher.outputs and cotangent is not None:
            position, is_base = call.watcher.outputs[number]
            roots.append(private.base_of(outputs[position]) if is_base else outputs[position])
            seeds.append(cotangent)
        elif cotangent is not None and cotangent.any():
            raise _CannotReplay("a gradient arrives for what the graph does not return")
    pairs = zip(inputs, copies, strict=True)
    by_edge = {private.gradient_edge(x): y for x, y in pairs if getattr(x, "requires_grad", False)}
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if not by_edge.keys() >= set(edges):
        raise _CannotReplay("the graph's inputs overlap")
    leaves = [by_edge[edge] for edge in edges]
    found = iter(torch.autograd.grad(roots, leaves, seeds, create_graph=True, allow_unused=True))
    return tuple(next(found) if is_needed else None for is_needed in node.needs_input_grad)
