"""Cures for the code that cannot call a guarded kernel.

A C++ wrapper, and so an AOTInductor package, calls ATen's kernels past the dispatcher. The body of
a `flex_attention` can call no kernel at all. In both, the cure is written into the graph.
"""

from __future__ import annotations

import functools
from typing import Any

from safecast.frameworks.torch.guard.compilation import Compilation
from safecast.frameworks.torch.guard.convolutions import Padding
from safecast.frameworks.torch.guard.eager import call_by_name, cured_kernel
from safecast.frameworks.torch.guard.opaque_ops import KERNELS
from safecast.frameworks.torch.guard.remedies.formulas import formula_for
from safecast.frameworks.torch.guard.remedies.graph import replace_by_trace
from safecast.frameworks.torch.guard.stages import is_matched_in
from safecast.frameworks.torch.ir.aten_graph import AtenGraph
from safecast.frameworks.torch.ir.calls import named_arguments, op_name
from safecast.frameworks.torch.ir.fx_view import device_type_of, example, node_name
from safecast.table import Rule
from safecast.table.graph import SingleOp

_WITH_POINTWISE_BODY = ("associative_scan", "flex_attention", "flex_attention_backward")


def inline_pointwise_bodies(compilation: Compilation, module: Any) -> None:
    holders = [node for node in module.graph.nodes if node_name(node) in _WITH_POINTWISE_BODY]
    names = [x.target for node in holders for x in node.all_input_nodes if x.op == "get_attr"]
    for body in filter(lambda x: hasattr(x, "graph"), (getattr(module, name) for name in names)):
        for node in [node for node in body.graph.nodes if node.target in KERNELS]:
            _replace_by_formula(node)
        body.recompile()


def cure_kernel_calls(compilation: Compilation, module: Any) -> None:
    assert compilation.kernels is not None
    named = functools.cache(functools.partial(compilation.kernels.ops, "kernels"))
    for node in list(module.graph.nodes):
        name = op_name(KERNELS[node.target]) if node.target in KERNELS else ""
        if name.startswith("_foreach_"):
            raise NotImplementedError(f"a C++ wrapper crashes when it calls {name}")
        if name and name in named(device_type_of(node)):
            _replace_by_formula(node)
    rules: dict[Any, list[Rule]] = {}
    for node, rule in compilation.find_in("kernels", functools.partial(AtenGraph, module.graph)):
        if not is_matched_in(rule, "graph"):  # else it is part of a formula by now
            rules.setdefault(node, []).append(rule)
    for node, own in rules.items():
        replace_by_trace(node, functools.partial(_call_cured, node.target, own))
    for node in list(module.graph.nodes) if compilation.kernels.of("convolution") else ():
        padding = Padding(functools.partial(_is_due, compilation, node))
        if cured := padding.around(node.target, *example(node.args)):
            replace_by_trace(node, cured)


def _is_due(compilation: Compilation, node: Any, view: SingleOp) -> bool:
    trace = node.meta.get("stack_trace")
    return bool(compilation.find("convolution", view, lambda _: trace, device_type_of(node)))


def _call_cured(op: Any, rules: list[Rule], *arguments: Any, **options: Any) -> Any:
    kernel = cured_kernel(functools.partial(call_by_name, op, op), rules)
    return kernel(named_arguments(op, arguments, options))


def _replace_by_formula(node: Any) -> None:
    if (formula := formula_for(KERNELS[node.target], node.meta["val"])) is None:
        raise NotImplementedError(f"{KERNELS[node.target]} has no cure that calls no kernel")
    replace_by_trace(node, formula)
