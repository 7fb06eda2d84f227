"""Stands in the steps of `compile_fx` where ATen's ops are matched, and where code is cached."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from safecast._signals import handlers_errors_pass
from safecast.frameworks.torch import private
from safecast.frameworks.torch.devices import device_of
from safecast.frameworks.torch.guard.compilation import CURRENT, Compilation
from safecast.frameworks.torch.guard.remedies.graph import (
    conceal_again,
    fallback,
    random_values,
    reveal,
)
from safecast.frameworks.torch.guard.stages import Stages, stage_of
from safecast.frameworks.torch.guard.without_dispatcher import (
    cure_kernel_calls,
    inline_pointwise_bodies,
)
from safecast.frameworks.torch.ir.aten_graph import AtenGraph
from safecast.frameworks.torch.ir.calls import Call, named_arguments, op_name
from safecast.frameworks.torch.ir.fx_view import graph_modules
from safecast.frameworks.torch.private import Function, Operator

_RECORD = "safecast_record"
_MATCHED = "safecast_matched"


def wrappers(stages: Stages) -> Mapping[str, Function]:
    return {
        private.DECOMPOSE: functools.partial(_decompose, stages.ops("whole")),
        private.JOINT_PASSES: _joint_passes,
        private.POST_GRAD_PASSES: _passes_then_reveal,
        private.CHOOSE_SAVED: _choose_saved,
        private.GENERATE_CODE: _generate_code,
        private.FINISH_CODE: _finish_code,
        **dict.fromkeys(private.SAVE_CODE, functools.partial(_save, stages)),
    }


def _decompose(
    named: frozenset[str], original: Function, mode: Any, op: Operator, arguments: Any, options: Any
) -> Any:
    """An op that is about to be decomposed is matched alone, since no graph will hold it."""
    compilation = CURRENT.get()
    if compilation and compilation.is_tracing and private.is_operator(op):
        is_named = op_name(op) in named
        if op in compilation.kept_whole or (
            is_named and _is_to_stay_whole(compilation, mode, op, arguments, options)
        ):
            opaque = compilation.opaque(op, arguments, options, to_kernel=True)
            with mode:
                return opaque(*arguments, **options)
    return original(mode, op, arguments, options)


def _is_to_stay_whole(
    compilation: Compilation, mode: Any, op: Operator, arguments: Any, options: Any
) -> bool:
    with compilation.fail_open():
        call = Call(op_name(op), named_arguments(op, arguments, options))
        if private.decomposes(mode, op):
            trace = torch.fx.traceback.get_current_meta().get("stack_trace")
            return bool(
                compilation.find("whole", call, lambda _: trace, device_of(call.tensors).type)
            )
    return False


def _joint_passes(original: Function, module: GraphModule, *arguments: Any, **options: Any) -> Any:
    """These are the first of Inductor's passes over ATen ops, for inference as well."""
    if (compilation := CURRENT.get()) is None:
        return original(module, *arguments, **options)
    with compilation.running(is_tracing=False):
        # All bodies at once: in the lite mode, the passes do not descend into them.
        parts = [part for part in graph_modules(module) if _MATCHED not in vars(part.graph)]
        for part in parts:
            vars(part.graph)[_MATCHED] = True
            _cure_graph(compilation, part)
        for part in parts if compilation.opaque_ops else ():
            inline_pointwise_bodies(compilation, part)
        return _passes_then_reveal(original, module, *arguments, **options)


def _cure_graph(compilation: Compilation, module: GraphModule) -> None:
    matches = compilation.find_in("graph", functools.partial(AtenGraph, module.graph))
    for node, rule in matches:
        if private.is_erased(node):  # another rule's cure stands in its place
            continue
        if stage_of(rule) == "kernels":  # the eager stage then gets the call
            fallback(compilation, node)
        else:
            compilation.cure(rule, node)
    if compilation.kernels:
        cure_kernel_calls(compilation, module)
    if compilation.matches:
        module.recompile()


def _passes_then_reveal(
    original: Function, module: GraphModule, *arguments: Any, **options: Any
) -> Any:
    result = original(module, *arguments, **options)
    if (compilation := CURRENT.get()) and compilation.opaque_ops:
        for part in graph_modules(module if result is None else result):
            reveal(part)
    return result


def _choose_saved(original: Function, graph: Any, nodes: Any, *rest: Any, **options: Any) -> Any:
    saved = original(graph, nodes, *rest, **options)
    if (compilation := CURRENT.get()) and compilation.saves_random:
        return list(dict.fromkeys([*saved, *random_values(graph, nodes.is_required_fw)]))
    return saved


@handlers_errors_pass()
def compile_part(
    compilation: Compilation, inner: Function, module: GraphModule, *arguments: Any, **options: Any
) -> Any:
    """Compiles the forward or the backward graph."""
    with compilation.fail_open():
        for part in graph_modules(module) if compilation.opaque_ops else ():
            conceal_again(compilation, part)
    # The matches are stored with the code, so graphs that differ only in them must not share it.
    tag = f"{compilation.tag}-{sorted(map(tuple, compilation.matches))}"
    with private.cache_tag(tag), compilation.running(is_tracing=False):
        compiled = inner(module, *arguments, **options)
    if compilation.has_returned:
        compilation.report()
    return compiled


def _generate_code(original: Function, *arguments: Any, **options: Any) -> Any:
    code = original(*arguments, **options)
    if (compilation := CURRENT.get()) and compilation.matches:
        with compilation.fail_open():
            setattr(code, _RECORD, compilation.record())
    return code


def _finish_code(original: Function, code: Any, *arguments: Any, **options: Any) -> Any:
    """This runs for code from either cache too."""
    if (compilation := CURRENT.get()) and (record := getattr(code, _RECORD, None)):
        with compilation.fail_open():
            compilation.replay(record)
    return original(code, *arguments, **options)


def _save(stages: Stages, original: Function, *arguments: Any, **options: Any) -> Any:
    """A later process would take code that the guard failed on for cured. Which code that is cannot
    be told here, since a backward graph is saved long after it was traced."""
    return None if stages.has_failed else original(*arguments, **options)
