"""The call of an op, read back from what its node in autograd's graph has saved.

The op may be the fused backward kernel of another. Such a call is made as the gradient of the
forward op, so that what this has saved, such as a mean, moves with the operands.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import Node

from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.ir.calls import flattened, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run import derivative_ops
from safecast.frameworks.torch.run.derivative_routes import gradient_of
from safecast.frameworks.torch.run.kernels import kind_of
from safecast.frameworks.torch.run.snapshot import is_ordinary

# Too common to watch at each call, which reading a graph does not need.
_MORE_OPS = ("gelu", "native_batch_norm", "silu")
_COTANGENT, _DEVIATIONS = "grad_output", "result2"
_ALSO_SAVED_AS = {"training": "train", _COTANGENT: "grad_out", _DEVIATIONS: "rstd"}
_RESTORED = {("native_batch_norm", "momentum"), ("native_layer_norm", "eps")}
"""Arguments that no node saves, and that `saved_call` makes up for."""


@dataclass
class SavedCall:
    op: Operator
    arguments: dict[str, Any]
    edges: dict[str, int]
    """For each differentiated argument, its place among the node's gradients."""

    @property
    def is_backward(self) -> bool:
        return _COTANGENT in self.arguments

    @property
    def derivative(self) -> str:
        """What the gradient of this call's gradient is to the op."""
        return "third gradient" if self.is_backward else "second gradient"

    @property
    def name(self) -> str:
        return f"the {self.derivative} of {op_name(self.op)}"

    @property
    def kind(self) -> Hashable:
        return self.op, *self.edges, *map(kind_of, flattened(self.arguments.values()))

    @property
    def operands(self) -> list[Any]:
        return [self.arguments[name] for name in self.edges]

    def results(self, *operands: Any, in_parts: bool = False) -> list[Any]:
        """In the dtype of these operands."""
        if not (function := private.reference_decomposition(self.op) if in_parts else self.op):
            raise NotImplementedError("it has no parts")
        given = dict(zip(self.edges, operands, strict=True))
        for name, x in self.arguments.items():
            if name not in given:  # a copy, since a batch norm writes to its statistics
                is_float = torch.is_tensor(x) and x.is_floating_point()
                given[name] = x.detach().to(operands[0].dtype, copy=True) if is_float else x

        def call(given: dict[str, Any]) -> list[Any]:
            parameters = private.schema(self.op).arguments
            keywords = {x.name: given[x.name] for x in parameters if x.kwarg_only}
            positional = [given[x.name] for x in parameters if not x.kwarg_only]
            return flattened([function(*positional, **keywords)])

        if not self.is_backward:
            return call(given)
        names = ["input", "weight", "bias"] if "input" in given else ["self"]
        free = [name for name in names if given[name] is not None]
        gradient = gradient_of(
            lambda *x: call(given | dict(zip(free, x, strict=True)))[:1], len(free)
        )
        found = gradient(*(given[name] for name in free), given[_COTANGENT])
        return [found[free.index(x)] if x in free else found[0].new_zeros(1) for x in names]


def saved_calls(outputs: Sequence[Any]) -> Iterator[tuple[Node, SavedCall]]:
    """Of the watched ops that these were computed by."""
    pending = [x.grad_fn if torch.is_tensor(x) else x.node for x in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [edge for edge, _ in node.next_functions]
            if call := saved_call(node):
                yield node, call


def saved_call(node: Any) -> SavedCall | None:
    """None if the node has not kept its operands as plain real tensors on the CPU."""
    op, names = _layout(node.__class__)
    if op is None or private_autograd.is_overridden(op):
        return None
    saved = private_autograd.saved_arguments(node, list(names.values()))
    arguments: dict[str, Any] = {name: saved.get(place) for name, place in names.items()}
    deviations = arguments.pop(_DEVIATIONS, None)
    tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    if not all(is_ordinary(x) and x.is_cpu and not x.is_complex() for x in tensors.values()):
        return None
    edges: dict[str, int] = {}
    for n, edge in enumerate(node.next_functions):
        fitting = (name for name, x in tensors.items() if name not in edges and _leads_to(edge, x))
        if name := next(fitting, ""):
            edges[name] = n
    if not (edges and all(tensors[name].numel() for name in edges)):
        return None
    if "momentum" in arguments:
        arguments["momentum"] = 0.0
    if deviations is not None:
        arguments["eps"] = _epsilon(arguments["input"], deviations)
    if "bias" in arguments and "bias" not in tensors and "weight" in tensors:
        arguments["bias"] = torch.zeros_like(tensors["weight"])  # no gradient turns on its value
    return SavedCall(op, arguments, edges)


def _leads_to(edge: tuple[Any, int], x: Any) -> bool:
    if x.grad_fn is None:
        return getattr(edge[0], "variable", None) is x
    return edge == (x.grad_fn, x.output_nr)


def _epsilon(x: Any, inverse_deviations: Any) -> float:
    """A layer norm's. The flattest row shows it best."""
    rows = x.detach().reshape(inverse_deviations.numel(), -1)
    most, row = inverse_deviations.detach().flatten().double().max(0)
    return max(float(most**-2 - rows[row].double().var(correction=0)), 1e-30)


@functools.lru_cache(maxsize=1024)
def _layout(node_type: Any) -> tuple[Operator | None, dict[str, str]]:
    """The longest overload whose arguments such a node saves, and the names it saves them by."""

    def saved_as(name: str) -> str:
        return name if private_autograd.saves(node_type, name) else _ALSO_SAVED_AS.get(name, name)

    def fits(op: Operator, name: str, kind: str) -> bool:
        if not private_autograd.saves(node_type, saved_as(name)):
            is_spare = name in ("bias", "dtype") and kind.startswith("Optional")
            return is_spare or (op_name(op), name) in _RESTORED
        return private_autograd.saves(node_type, saved_as(name), True) == ("Tensor" in kind)

    letters = private_autograd.op_letters(node_type)
    overloads = _ops_by_letters().get(letters.removesuffix("backward"), ())
    found = [op for op in overloads if all(fits(op, *x) for x in private.parameter_types(op))]
    is_backward = letters.endswith("backward")
    if not found or (is_backward and not private_autograd.saves(node_type, saved_as(_COTANGENT))):
        return None, {}
    op = max(found, key=lambda op: len(private.parameter_types(op)))
    names = [name for name, _ in private.parameter_types(op)]
    names += [_COTANGENT] * is_backward + [_DEVIATIONS] * ((op_name(op), "eps") in _RESTORED)
    return op, {name: saved_as(name) for name in names}


@functools.cache
def _ops_by_letters() -> dict[str, list[Operator]]:
    found: dict[str, list[Operator]] = {}
    for op in derivative_ops.watched_ops(*_MORE_OPS):
        found.setdefault(op_name(op).replace("_", ""), []).append(op)
    return found
