"""The ways to compile a graph that are tried when the usual one is wrong, cheapest first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from safecast.frameworks.torch import private, tap
from safecast.frameworks.torch.ir.fx_view import copy_of, graph_modules
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.graph import is_dynamic
from safecast.frameworks.torch.run.snapshot import address
from safecast.frameworks.torch.run.switches import NO_REWRITES

UNCOMPILED = "uncompiled"
COMPILED = ("no-rewrites", "elementwise-only")
"""The second also leaves each op that is not elementwise to ATen's kernel."""


def compile_hidden(
    module: GraphModule, inputs: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    with tap.hidden():
        return private.compile_graph(module, inputs, **options)


def variant_of(module: GraphModule, options: Mapping[str, Any], name: str) -> Callable[..., Any]:
    """It is compiled at its first call. `options` are the user's."""
    if name not in COMPILED:
        forward: Callable[..., Any] = module.forward
        return forward
    return compiled_later(module, name, {**options, **private.known_options(NO_REWRITES)})


def compiled_later(
    module: GraphModule, name: str, options: Mapping[str, Any]
) -> Callable[..., Any]:
    tag = f"{torch.compiler.config.cache_key_tag}+safecast-{name}"

    def compile_part(part: Any, *arguments: Any, **more: Any) -> Any:
        if name == "elementwise-only":
            _leave_to_aten(part)
        with private.cache_tag(tag):
            return private.compile_aten_graph(part, *arguments, **more)

    def backend(graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        # With donated buffers, the trial's backward pass would rule out retain_graph.
        with private.cache_tag(tag), private.no_donation():
            return compile_hidden(
                graph, inputs, inner_compile=compile_part, config_patches=dict(options)
            )

    target: Callable[..., Any]

    def build(*inputs: Any) -> Any:
        nonlocal target
        storages = [address(x) for x in inputs if torch.is_tensor(x) and x.numel()]
        if is_dynamic(module) or len(set(storages)) < len(storages):
            # The code may assume more of sizes and overlaps than the first compile has guarded.
            target = torch.compile(copy_of(module).forward, backend=backend, dynamic=True)
        else:
            target = backend(copy_of(module), inputs)
        return target(*inputs)

    target = build
    return lambda *inputs: target(*inputs)


def _leave_to_aten(module: GraphModule) -> None:
    for part in graph_modules(module):
        for node in part.graph.nodes:
            if private.is_operator(node.target) and _is_left(node.target):
                node.meta["should_fallback"] = True


@functools.cache
def _is_left(op: Operator) -> bool:
    is_fused = op.is_view or {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded} & {*op.tags}
    is_kernel = op.namespace == "aten" and "sym_" not in op.name()
    return is_kernel and not (is_fused or private.schema(op).is_mutable)
