"""Remedies on the graph of ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.compilation import Compilation
from safecast.frameworks.torch.guard.opaque_ops import CONCEALED
from safecast.frameworks.torch.guard.remedies.formulas import formula_for, rounded
from safecast.frameworks.torch.ir.aten_graph import base
from safecast.frameworks.torch.ir.fx_view import FxView, example, node_name

_CONCEALED = "safecast_concealed"
_INHERITED = (
    "ac_graph_id", "custom", "nn_module_stack", "partitioner_tag", "recompute", "seq_nr",
    "stack_trace",
)  # fmt: skip


def _is_opaque(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "safecast"


def _opaque(compilation: Compilation, node: Node, *, to_kernel: bool) -> Any:
    options = {name: example(value) for name, value in node.kwargs.items()}
    return compilation.opaque(node.target, example(node.args), options, to_kernel=to_kernel)


def fallback(compilation: Compilation, node: Node) -> None:
    """ATen's kernel computes the op, as it does without torch.compile."""
    if node.target in CONCEALED:  # by another rule, and a kernel is hidden from the passes too
        private.retarget(node, CONCEALED[node.target])
    if not _is_opaque(node):
        if node_name(node) in ("index_put", "_unsafe_index_put"):
            _cast_operand(node, 2)
        private.retarget(node, _opaque(compilation, node, to_kernel=True))


def _cast_operand(node: Node, position: int) -> None:
    """To the result's dtype. Inductor's lowering does so, and a decomposition may lean on that."""
    operand, dtype = node.args[position], example(node).dtype
    if (value := example(operand)).dtype != dtype:
        cast = private.trace_to_aten(
            lambda x: torch.ops.prims.convert_element_type(x, dtype), [value]
        )
        node.update_arg(position, _inserted(node, cast, [operand], node))


def inline(compilation: Compilation, node: Node) -> None:
    """A formula of float32 ops that are right stands in, and is fused. Other dtypes fall back."""
    formula = None if _is_opaque(node) else formula_for(node.target, example(node))
    if formula and example(node).dtype == torch.float32:
        replace_by_trace(node, formula)
    else:
        fallback(compilation, node)


def round_result(compilation: Compilation, node: Node) -> None:
    """Inductor keeps a half in float32 until it is stored. This rounds it where it is made."""
    value, users = example(node), list(node.users)
    if torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16):
        result = _inserted(node, private.trace_to_aten(rounded, [value]), [node], node.next)
        for user in users:
            user.replace_input_with(node, result)


def replace_by_trace(node: Node, function: private.Function) -> None:
    """Puts the ops of `function`, which takes the node's arguments, in the node's place."""
    inputs = node.all_input_nodes

    def of_inputs(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        arguments, options = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        return function(*arguments, **options)

    result = _inserted(node, private.trace_to_aten(of_inputs, example(inputs)), inputs, node)
    if isinstance(result, (list, tuple)):
        for item in list(node.users):
            for user in list(item.users):  # a gradient that was not asked for is None
                user.replace_input_with(item, result[item.args[1]])
            node.graph.erase_node(item)
    else:
        node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _inserted(model: Any, traced: Any, inputs: Sequence[Any], before: Any) -> Any:
    """Copies a graph into the model's, with its notes, and gives what that returns."""
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with model.graph.inserting_before(before):
        result = model.graph.graph_copy(traced, copies)
    for copy in set(copies.values()) - set(inputs):
        copy.meta.update({key: model.meta[key] for key in _INHERITED if key in model.meta})
    return result


def conceal(compilation: Compilation, node: Node) -> None:
    """No pass can match the op, and yet it is lowered and fused as ever.

    The partitioner gets to see it, since it would else save the result for the backward pass.
    """
    if _is_opaque(node):
        return
    private.retarget(node, _opaque(compilation, node, to_kernel=False))


def reveal(module: GraphModule) -> None:
    nodes = [node for node in module.graph.nodes if node.target in CONCEALED]
    for node in nodes:
        private.retarget(node, CONCEALED[node.target])
        node.meta[_CONCEALED] = node.target
    if nodes:
        module.recompile()


def conceal_again(compilation: Compilation, module: GraphModule) -> None:
    nodes = [node for node in module.graph.nodes if node.meta.get(_CONCEALED, "") == node.target]
    for node in nodes:
        private.retarget(node, _opaque(compilation, node, to_kernel=False))
    if nodes:
        module.recompile()


def copy_operands(
    compilation: Compilation, node: Node, operands: Sequence[int] = (), contiguous: bool = False
) -> None:
    """The op reads copies that no pass can remove or put off, made as soon as there is a value."""
    tensors = FxView(node.graph).operands(node)
    inputs = node.graph.find_nodes(op="placeholder")
    options = {"memory_format": torch.contiguous_format} if contiguous else {}
    for operand in dict.fromkeys(
        [tensors[n] for n in operands if -len(tensors) <= n < len(tensors)] or tensors
    ):
        value = example(operand)
        clone = compilation.opaque(torch.ops.aten.clone.default, [value], options, to_kernel=True)
        with node.graph.inserting_after(inputs[-1] if operand in inputs else operand):
            copy = node.graph.call_function(clone, (operand,), options)
        copy.meta.update({key: node.meta[key] for key in _INHERITED if key in node.meta})
        with value.fake_mode:
            copy.meta["val"] = value.clone(**options)
        node.replace_input_with(operand, copy)


def restride_base(compilation: Compilation, node: Node) -> None:
    """`as_strided` counts from the start of the storage, so any view of that will do as well."""
    operand = node.args[0]
    if example(operand).dtype == example(base(operand)).dtype:
        node.update_arg(0, base(operand))


def save_random(compilation: Compilation, node: Node) -> None:
    """The backward pass gets what the forward pass drew, which for dropout is only a seed."""
    compilation.saves_random = True


def random_values(graph: Any, is_forward: Callable[[Any], bool]) -> list[Any]:
    """Those of a checkpoint are left out: it draws them again from the same state."""
    seeded = torch.Tag.nondeterministic_seeded
    draws = [node for node in graph.nodes if seeded in getattr(node.target, "tags", ())]
    return [
        value
        for draw in draws
        if is_forward(draw) and "RECOMPUTE" not in str(draw.meta.get("recompute"))
        for value in ([draw] if torch.is_tensor(example(draw)) else draw.users)
        if torch.is_tensor(example(value))
    ]
