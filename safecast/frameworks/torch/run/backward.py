"""Stands in the backward pass of one compiled call, whose autograd graph stays as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch import private
from safecast.frameworks.torch.run.observing import outputs_of
from safecast.judge import OutputKey

Gradients = dict[OutputKey, Any]
Review = Callable[[Gradients, Callable[[], Gradients]], "Gradients | None"]
"""Gets the cotangents and what runs the compiled pass. Gives other gradients, or None."""


class BackwardPass:
    """Made before the call, since a write in place changes where an input's gradient goes."""

    def __init__(self, arguments: Sequence[Any], keep: Callable[[Any], Any] | None = None) -> None:
        """`keep` gives what the review gets for a cotangent, whose memory the pass may reuse."""
        self._keep = keep or _copy
        self._inputs = {
            private.gradient_edge(x): OutputKey("gradient", n)
            for n, x in enumerate(arguments)
            if torch.is_tensor(x) and x.requires_grad
        }

    def intercept(self, arguments: Sequence[Any], returned: Any, review: Review) -> None:
        """Raises NotImplementedError if the gradients cannot be told apart."""
        earlier = {node for node, _ in self._inputs}
        roots: dict[Any, dict[int, OutputKey]] = {}
        for key, tensor in outputs_of(arguments, returned).items():
            for place, (node, number) in _sources(key, tensor):
                if private.is_compiled_backward(node) and node not in earlier:
                    roots.setdefault(node, {}).setdefault(number, place)
                    break
        if len(roots) > 1:
            raise NotImplementedError("its backward pass is in several parts")
        for node, outputs in roots.items():
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            positions = [n for n, is_needed in enumerate(node.needs_input_grad) if is_needed]
            if len(edges) != len(positions) or not self._inputs.keys() >= set(edges):
                raise NotImplementedError("its gradients are by inputs that overlap")
            inputs = {n: self._inputs[edge] for n, edge in zip(positions, edges, strict=True)}
            count = len(node.needs_input_grad)
            private.wrap_backward(node, _reviewing(outputs, inputs, count, review, self._keep))


def _copy(cotangent: Tensor) -> Any:
    return (cotangent if torch.is_grad_enabled() else cotangent.detach()).clone()


def _sources(key: OutputKey, tensor: Tensor) -> list[tuple[OutputKey, tuple[Any, int]]]:
    """Where it may have left the compiled function: itself, written back, or as a view."""
    if tensor.grad_fn is None:
        return []
    found = [(key, (tensor.grad_fn, tensor.output_nr))]
    if key.kind == "input":
        if tensor.grad_fn.name().endswith("CopyBackwards"):
            found.append((key, tensor.grad_fn.next_functions[1]))
    elif (base := private.base_of(tensor)) is not None:
        found.append((OutputKey("base", key.number), (base.grad_fn, base.output_nr)))
    return found


def _reviewing(
    outputs: dict[int, OutputKey],
    inputs: dict[int, OutputKey],
    count: int,
    review: Review,
    keep: Callable[[Any], Any],
) -> Callable[[Callable[[], Any], Sequence[Any]], Any]:
    def backward(original: Callable[[], Any], given: Sequence[Any]) -> Any:
        with private.unprofiled(), private.without_modes():
            cotangents = {
                outputs.get(n, OutputKey("unknown", n)): keep(x)
                for n, x in enumerate(given)
                if x is not None
            }
        returned: list[Any] = [None] * count

        def run() -> Gradients:
            found = original()
            returned[:] = found if isinstance(found, (tuple, list)) else [found]
            return {key: returned[n] for n, key in inputs.items()}

        if (right := review(cotangents, run)) is not None:
            for n, key in inputs.items():
                if returned[n] is not None or right[key].any():
                    returned[n] = right[key]
        return tuple(returned)

    return backward
