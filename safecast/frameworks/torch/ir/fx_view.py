"""An FX graph as the matcher sees it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from safecast.frameworks.torch import private
from safecast.frameworks.torch.devices import CPU, device_of
from safecast.frameworks.torch.ir.calls import Call, flattened, named_arguments, op_name, type_of
from safecast.guard.user_line import user_line
from safecast.table.graph import Attribute
from safecast.table.model import TensorType


def example(value: Any) -> Any:
    """What a node held while it was traced; anything else stands for itself."""
    if isinstance(value, torch.fx.Node):
        return value.meta.get("val", value.meta.get("example_value"))
    return [example(item) for item in value] if isinstance(value, (list, tuple)) else value


def node_name(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    if private.is_operator(node.target):
        return op_name(node.target)
    return str(getattr(node.target, "__name__", node.target))


def origin_of(node: Node) -> str:
    """The op whose decomposition made this one, without leading underscores."""
    origin = node.meta.get("original_aten")
    return (op_name(origin) if private.is_operator(origin) else node_name(node)).lstrip("_")


def _tensors(values: Any) -> list[Any]:
    return [x for x in flattened(example(list(values))) if torch.is_tensor(x)]


def device_type_of(node: Node) -> str:
    """By its result, or if that is no tensor, by its operands."""
    if node_name(node) == "_enter_autocast":
        return str(node.args[0])
    return str(device_of(_tensors([node]) or _tensors(node.all_input_nodes)).type)


def devices_of(module: GraphModule, inputs: Sequence[Any] = ()) -> list[torch.device]:
    """Where its ops run, with the CPU last. Beside another device, scalars do not count."""
    tensors = _tensors([*inputs, *module.graph.nodes])
    found = dict.fromkeys(x.device for x in tensors if x.dim() or not x.is_cpu)
    return sorted(found, key=CPU.__eq__) or [CPU]


def graph_modules(module: GraphModule) -> Iterator[Any]:
    """The graph, and those of its branches, loops and checkpoints."""
    return (part for part in module.modules() if isinstance(part, torch.fx.GraphModule))


def line_of(trace: str | None) -> str | None:
    frames = re.findall(r'File "(.+?)", line (\d+)', trace or "")
    return user_line((file, int(line)) for file, line in reversed(frames))


class FxView:
    """A node is both an op and its result. The operands are the tensors among its arguments."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.ops = [node for node in graph.nodes if node.op in ("call_function", "call_method")]
        self._threads = torch.get_num_threads()

    def name(self, op: Any) -> str:
        return node_name(op)

    def operands(self, op: Any) -> Sequence[Any]:
        nodes: list[Any] = []
        torch.fx.node.map_arg((op.args, op.kwargs), nodes.append)
        return [node for node in nodes if isinstance(example(node), (torch.Tensor, list))] or [
            node for node in nodes if isinstance(example(node), tuple)
        ]

    def results(self, op: Any) -> Sequence[Any]:
        return (op,)

    def producer(self, value: Any) -> Any:
        return value if node_name(value) else None

    def aliases(self, value: Any) -> Sequence[Any] | None:
        return None

    def type_of(self, value: Any) -> TensorType:
        return type_of(example(value))

    def call(self, op: Any) -> Call:
        arguments, options = example(op.args), {k: example(v) for k, v in op.kwargs.items()}
        if private.is_operator(op.target):
            return Call(node_name(op), named_arguments(op.target, arguments, options))
        return Call(node_name(op), {**{f"#{n}": x for n, x in enumerate(arguments)}, **options})

    def attribute(self, op: Any, name: str) -> Attribute:
        return [self._threads] if name == "threads" else self.call(op).attribute(op, name)

    def line(self, op: Any) -> str | None:
        return line_of(op.meta.get("stack_trace"))


def copy_of(module: torch.fx.GraphModule) -> Any:
    """Inductor changes the graph that it is given."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    kept = "example_value", "stack_trace"  # the rest may hold the user's tensors
    parts = {}
    for node in graph.nodes:
        node.type = None
        node.meta = {key: node.meta[key] for key in kept if key in node.meta}
        if node.op in ("get_attr", "call_module"):
            part = module
            for name in node.target.split("."):
                part = getattr(part, name)
            parts[node.target] = copy_of(part) if isinstance(part, torch.fx.GraphModule) else part
    return torch.fx.GraphModule(parts, graph)
