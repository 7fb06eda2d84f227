"""The ways to compile a graph that are tried when the usual one is wrong, cheapest first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.fx_view import graph_modules
from safecast.frameworks.torch.self_check.graph import copy_of, is_dynamic
from safecast.frameworks.torch.self_check.moment import address

UNCOMPILED = "uncompiled"
_NO_REWRITES = {
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "layout_optimization": False,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "cpp.enable_tiling_heuristics": False,
}
OPTIONS: Mapping[str, Mapping[str, Any]] = {
    "no-rewrites": _NO_REWRITES,
    "elementwise-only": _NO_REWRITES,
}
"""The second leaves each op that is not elementwise to ATen's kernel."""

IS_COMPILING: ContextVar[bool] = ContextVar("safecast.torch.self_check", default=False)
"""True within a compile that needs no watch of its own."""


def compile_unwatched(module: Any, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    token = IS_COMPILING.set(True)
    try:
        return private.compile_graph(module, inputs, **options)
    finally:
        IS_COMPILING.reset(token)


def variant_of(module: Any, name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """It is compiled at its first call. `options` are the user's."""
    if name not in OPTIONS:
        forward: Callable[..., Any] = module.forward
        return forward
    return compiled_later(module, name, {**options, **private.known_options(OPTIONS[name])})


def compiled_later(module: Any, name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    tag = f"{torch.compiler.config.cache_key_tag}+safecast-{name}"

    def compile_part(part: Any, *arguments: Any, **more: Any) -> Any:
        if name == "elementwise-only":
            _leave_to_aten(part)
        with private.cache_tag(tag):
            return private.compile_aten_graph(part, *arguments, **more)

    def backend(graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        # With donated buffers, the trial's backward pass would rule out retain_graph.
        with private.cache_tag(tag), private.no_donation():
            return compile_unwatched(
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


def _leave_to_aten(module: Any) -> None:
    for part in graph_modules(module):
        for node in part.graph.nodes:
            if private.is_operator(node.target) and _is_left(node.target):
                node.meta["should_fallback"] = True


@functools.cache
def _is_left(op: Any) -> bool:
    is_fused = op.is_view or {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded} & {*op.tags}
    is_kernel = op.namespace == "aten" and "sym_" not in op.name()
    return is_kernel and not (is_fused or private.schema(op).is_mutable)
