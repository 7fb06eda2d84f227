"""Remedies on Dynamo's graph, for what is already wrong when AOTAutograd has traced it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from safecast.frameworks.torch import private
from safecast.frameworks.torch.compilation import Compilation
from safecast.frameworks.torch.fx_view import line_of
from safecast.frameworks.torch.source_graph import argument
from safecast.table import Rule


def leave_uncompiled(compilation: Compilation, node: Any, rule: Rule) -> None:
    """Dynamo's graph runs op by op, as the function would without torch.compile."""
    if private.is_ahead_of_time():
        advice = "AOTInductor must compile the whole graph, so rewrite this line."
        compilation.guard.refuse(rule, advice, lambda: line_of(node.meta.get("stack_trace")))
    compilation.leaves_uncompiled = True


def keep_whole(compilation: Compilation, node: Any, rule: Rule, ops: Sequence[str]) -> None:
    """Throughout the graph, ATen's kernels compute these ops, as they do without torch.compile."""
    for op in {op for name in ops for op in private.overloads(name)} - compilation.kept_whole:
        if not private.schema(op).is_mutable:
            compilation.settings.append(functools.partial(private.undecomposed, op))
            if not private.has_kernel(op, "CompositeImplicitAutograd"):
                compilation.kept_whole.add(op)


def remove_dropout(compilation: Compilation, node: Any, rule: Rule) -> None:
    """A dropout that is switched off returns its operand itself."""
    node.replace_all_uses_with(argument(node, 0, "input"))
    node.graph.erase_node(node)


def trace_anew(compilation: Compilation, node: Any, rule: Rule) -> None:
    """Keeps this graph out of AOTAutograd's cache. Inductor's still serves it."""
    compilation.settings.append(private.no_autograd_cache)


def check_overlap(compilation: Compilation, node: Any, rule: Rule) -> None:
    """The code holds only for inputs that overlap as these do. Other calls run op by op."""
    trace_anew(compilation, node, rule)
    inputs = compilation.module.graph.find_nodes(op="placeholder")
    if node in inputs:  # else it is within a branch or a checkpoint
        compilation.overlapping.append(inputs.index(node))


def while_overlap_holds(compilation: Compilation, compiled: Any, examples: Sequence[Any]) -> Any:
    def placement(inputs: Sequence[Any]) -> list[tuple[int, Any]]:
        tensors = [inputs[n] for n in compilation.overlapping]
        storages = [id(x.untyped_storage()) for x in tensors]
        pairs = zip(storages, tensors, strict=True)
        return [(storages.index(storage), x.storage_offset()) for storage, x in pairs]

    traced, plain = placement(examples), compilation.module.forward
    return lambda *inputs: (compiled if placement(inputs) == traced else plain)(*inputs)


def set_options(
    compilation: Compilation, node: Any, rule: Rule, options: Mapping[str, Any]
) -> None:
    """As if they had been given to torch.compile, for this graph."""
    compilation.options.update(options)
