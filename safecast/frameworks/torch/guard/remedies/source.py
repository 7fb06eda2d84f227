"""Remedies on Dynamo's graph, for what is already wrong when AOTAutograd has traced it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Node

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.guard.compilation import CURRENT, Compilation
from safecast.frameworks.torch.ir.calls import reduced_lengths
from safecast.frameworks.torch.ir.fx_view import FxView, example, line_of
from safecast.frameworks.torch.ir.source_graph import argument
from safecast.table import Rule


def leave_uncompiled(compilation: Compilation, node: Node, rule: Rule) -> None:
    """Dynamo's graph runs op by op, as the function would without torch.compile."""
    if private.is_ahead_of_time():
        advice = "AOTInductor must compile the whole graph, so rewrite this line."
        compilation.guard.refuse(rule, advice, lambda: line_of(node.meta.get("stack_trace")))
    compilation.leaves_uncompiled = True


def keep_whole(compilation: Compilation, node: Node, rule: Rule, ops: Sequence[str]) -> None:
    """Throughout the graph, ATen's kernels compute these ops, as they do without torch.compile."""
    for op in {op for name in ops for op in private.overloads(name)} - compilation.kept_whole:
        if not private.schema(op).is_mutable:
            compilation.settings.append(functools.partial(private.undecomposed, op))
            if not private.has_kernel(op, "CompositeImplicitAutograd"):
                compilation.kept_whole.add(op)


def remove_dropout(compilation: Compilation, node: Node, rule: Rule) -> None:
    """A dropout that is switched off returns its operand itself."""
    node.replace_all_uses_with(argument(node, 0, "input"))
    node.graph.erase_node(node)


def copy_result(compilation: Compilation, node: Node, rule: Rule) -> None:
    """The result is a tensor of its own, in the memory format that ATen's kernel would pick."""
    options = {"memory_format": private.usual_memory_format(example(argument(node, 0, "input")))}
    users = list(node.users)
    with node.graph.inserting_after(node):
        copy = node.graph.call_method("clone", (node,), options)
    for user in users:
        user.replace_input_with(node, copy)


def fix_sizes(compilation: Compilation, node: Node, rule: Rule) -> None:
    """The graph is compiled for these lengths of the reduced axes. Others compile it again."""
    call = FxView(node.graph).call(node)
    for length in reduced_lengths(call):
        int(length)  # this makes it one of Dynamo's guards


def differentiate_without_autocast(compilation: Compilation, node: Node, rule: Rule) -> None:
    """The backward pass is traced as it runs uncompiled: in the dtypes of the forward pass."""

    def differentiate(original: private.Function, *arguments: Any, **options: Any) -> Any:
        if CURRENT.get() is not compilation:
            return original(*arguments, **options)
        with devices.casting({}):
            return original(*arguments, **options)

    @contextlib.contextmanager
    def setting() -> Iterator[None]:
        undo = private.wrap(private.DIFFERENTIATE, differentiate)
        try:
            yield
        finally:
            undo()

    # The lite mode traces both passes once more, under the caller's autocast.
    if private.inductor_option("selective_decompose", compilation.users_options):
        leave_uncompiled(compilation, node, rule)
    compilation.settings.append(setting)


def dense_cotangents(compilation: Compilation, node: Node, rule: Rule) -> None:
    """AOTAutograd would copy each cotangent into the strides of its result, overlap and all."""
    compilation.settings.append(
        lambda: private.autograd_settings(guess_tangent_strides_as_outputs=False)
    )


def trace_anew(compilation: Compilation, node: Node, rule: Rule) -> None:
    """Keeps this graph out of AOTAutograd's cache. Inductor's still serves it."""
    compilation.settings.append(private.no_autograd_cache)


def check_overlap(compilation: Compilation, node: Node, rule: Rule) -> None:
    """The code holds only for inputs that overlap as these do. Other calls run op by op."""
    trace_anew(compilation, node, rule)
    inputs = compilation.module.graph.find_nodes(op="placeholder")
    if node in inputs:
        compilation.overlapping.append(inputs.index(node))
    else:  # within a branch or a checkpoint, where no call can be tested
        leave_uncompiled(compilation, node, rule)


def while_overlap_holds(compilation: Compilation, compiled: Any, examples: Sequence[Any]) -> Any:
    def placement(inputs: Sequence[Any]) -> list[tuple[int, Any]]:
        tensors = [inputs[n] for n in compilation.overlapping]
        storages = [id(x.untyped_storage()) for x in tensors]
        pairs = zip(storages, tensors, strict=True)
        return [(storages.index(storage), x.storage_offset()) for storage, x in pairs]

    traced, plain = placement(examples), compilation.run_uncompiled

    def call(*inputs: Any) -> Any:
        return (compiled if placement(inputs) == traced else plain)(*inputs)

    return call


def set_options(
    compilation: Compilation, node: Node, rule: Rule, options: Mapping[str, Any]
) -> None:
    """As if they had been given to torch.compile, for this graph."""
    compilation.options.update(options)
