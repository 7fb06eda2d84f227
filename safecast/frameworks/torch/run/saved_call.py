"""The call of an op, read back from what its node in autograd's graph has saved."""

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
from safecast.frameworks.torch.run.kernels import kind_of
from safecast.frameworks.torch.run.snapshot import is_ordinary

# Too common to watch at each call, which reading a graph does not need.
_MORE_OPS = ("gelu", "native_batch_norm", "silu")
_RESTORED = {("momentum", "nativebatchnorm"), ("eps", "nativelayernorm")}
"""Arguments that a node does not save, and that `saved_call` makes up for."""


@dataclass
class SavedCall:
    op: Operator
    arguments: dict[str, Any]
    edges: dict[str, int]
    """For each differentiated argument, its place among the node's gradients."""

    @property
    def name(self) -> str:
        return f"a higher gradient of {op_name(self.op)}"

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
        keywords = {x.name for x in private.schema(self.op).arguments if x.kwarg_only}
        positional = [given[name] for name in self.arguments if name not in keywords]
        return flattened([function(*positional, **{x: given[x] for x in keywords & given.keys()})])


def saved_calls(outputs: Sequence[Any]) -> Iterator[tuple[Node, SavedCall]]:
    """Of the watched ops that these were computed by."""
    pending = [x.grad_fn if torch.is_tensor(x) else x.node for x in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [edge for edge, _ in node.next_functions]
            if _op_of(node.__class__) and (call := saved_call(node)):
                yield node, call


def saved_call(node: Any) -> SavedCall | None:
    """None if the node has not kept its operands as plain real tensors on the CPU."""
    if not (op := _op_of(node.__class__)) or private_autograd.is_overridden(op):
        return None
    parameters = private.parameter_types(op)
    arguments = private_autograd.saved_arguments(node, [name for name, _ in parameters])
    tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    if not all(is_ordinary(x) and x.is_cpu and not x.is_complex() for x in tensors.values()):
        return None
    candidates = [
        name
        for name, kind in parameters
        if "Tensor" in kind and (name not in tensors or tensors[name].is_floating_point())
    ]
    edges = {}
    for n, (name, (edge, _)) in enumerate(zip(candidates, node.next_functions, strict=False)):
        if edge and (x := tensors.get(name)) is not None:
            if edge is not x.grad_fn and getattr(edge, "variable", None) is not x:
                return None
            edges[name] = n
    if edges and "momentum" in arguments:
        arguments["momentum"] = 0.0
    if edges and "normalized_shape" in arguments:
        saved = private_autograd.saved_arguments(node, ["result2"])
        arguments["eps"] = _epsilon(arguments["input"], saved["result2"])
    return SavedCall(op, arguments, edges) if edges else None


def _epsilon(x: Any, inverse_deviations: Any) -> float:
    """A layer norm's, which its node does not save. The flattest row shows it best."""
    if not x.numel():
        return 0
    rows = x.detach().reshape(inverse_deviations.numel(), -1)
    most, row = inverse_deviations.detach().flatten().double().max(0)
    return max(float(most**-2 - rows[row].double().var(correction=0)), 1e-30)


@functools.lru_cache(maxsize=1024)
def _op_of(node_type: Any) -> Operator | None:
    """The longest overload whose arguments such a node saves."""

    def fits(parameter: Any) -> bool:
        name, kind = parameter.name, str(parameter.type)
        if not private_autograd.saves(node_type, name):
            is_spare = name in ("bias", "dtype") and kind.startswith("Optional")
            return is_spare or (name, letters) in _RESTORED
        return private_autograd.saves(node_type, name, as_tensor=True) == ("Tensor" in kind)

    overloads = _ops_by_letters().get(letters := private_autograd.op_letters(node_type), ())
    found = [op for op in overloads if all(map(fits, private.schema(op).arguments))]
    return max(found, key=lambda op: len(private.schema(op).arguments), default=None)


@functools.cache
def _ops_by_letters() -> dict[str, list[Operator]]:
    found: dict[str, list[Operator]] = {}
    for op in derivative_ops.watched_ops(*_MORE_OPS):
        found.setdefault(op_name(op).replace("_", ""), []).append(op)
    return found
