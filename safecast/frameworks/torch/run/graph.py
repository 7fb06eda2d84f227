"""Dynamo's graph as the self-check keeps it: a copy, its identity, and whether it may run twice."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.ir.calls import SYMBOLS
from safecast.frameworks.torch.ir.fx_view import example, graph_modules, line_of, node_name

_PURE_PACKAGES = {"_operator", "builtins", "einops", "math", "operator", "torch"}
PURE_NAMESPACES = {
    "aten", "mkl", "mkldnn", "onednn", "prims", "quantized", "quantized_decomposed", "torchvision",
}  # fmt: skip
_PURE_HIGHER_ORDER = {
    "associative_scan", "autograd_function_apply", "cond", "flex_attention", "hints_wrapper",
    "invoke_subgraph", "map_impl", "out_dtype", "scan", "tag_activation_checkpoint", "while_loop",
    "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled",
}  # fmt: skip
_EFFECTS = {"_print", "backward", "manual_seed", "print", "register_hook", "set_rng_state"}


def operations(module: GraphModule) -> Iterator[Any]:
    nodes = (node for part in graph_modules(module) for node in part.graph.nodes)
    return (node for node in nodes if node.op.startswith("call_"))


def last_line(module: GraphModule) -> str | None:
    lines = (line_of(node.meta.get("stack_trace")) for node in reversed(module.graph.nodes))
    return next(filter(None, lines), None)


def why_unchecked(module: GraphModule) -> str | None:
    """Why running the graph once more might be noticed."""
    if any(True for _ in module.parameters()) or any(True for _ in module.buffers()):
        return "its graph holds tensors of its own"
    for node in operations(module):
        if node.op == "call_module":
            return "its graph calls modules"
        if not _is_pure(node):
            name = node_name(node)
            if "c10d" in str(node.target) or "distributed" in _package(node.target):
                return f"it takes part in a collective ({name})"
            return f"it calls {name}, which may have effects"
    return None


def _is_pure(node: Node) -> bool:
    if node_name(node) in _EFFECTS:
        return False
    if node.op == "call_method":
        return True
    if namespace := private.namespace_of(node.target):
        is_higher_order = namespace == "higher_order"
        return (
            node_name(node) in _PURE_HIGHER_ORDER
            if is_higher_order
            else (namespace in PURE_NAMESPACES)
        )
    package = _package(node.target)
    return package[0] in _PURE_PACKAGES and "distributed" not in package


def _package(function: Any) -> list[str]:
    home = getattr(function, "__objclass__", function)
    return (getattr(home, "__module__", None) or "").split(".")


def is_dynamic(module: GraphModule) -> bool:
    """True if sizes or numbers may differ from call to call."""
    values = [example(node) for node in module.graph.nodes]
    sizes = (size for x in values if torch.is_tensor(x) for size in (*x.shape, *x.stride()))
    return any(isinstance(x, SYMBOLS) for x in (*values, *sizes))


def fingerprint(module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> str:
    """The same in every process that would compile the same code."""
    facts = [
        *(str(part.graph) for part in graph_modules(module)),
        *map(_kind, module.graph.find_nodes(op="placeholder"), inputs),
        private.compiler_settings(options),
        torch.is_grad_enabled(),
        devices.autocasts(),
        devices.uses_tf32("matmul"),
        *map(devices.onednn_precision, ("matmul", "conv")),
        torch.backends.mkldnn.enabled,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        # Else a rank would skip its check, on the word of one that is ahead and has other data.
        private.rank(),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _kind(node: Node, given: Any) -> object:
    traced = example(node)
    if not torch.is_tensor(traced) or traced.layout != torch.strided or traced.is_nested:
        return type(given).__name__
    # A Python float arrives as a tensor, and the compiler may build its value into the code.
    is_float = type(given) is torch.Tensor and any(node_name(u) == "item" for u in node.users)
    value = given.item() if is_float and given.dtype == torch.float64 else None
    return (
        traced.dtype,
        traced.shape,
        traced.stride(),
        traced.requires_grad,
        traced.device.type,
        value,
    )
