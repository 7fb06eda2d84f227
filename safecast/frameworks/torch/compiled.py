"""Stands around Inductor's `compile_fx`, and in the steps of it where rules are matched.

The hooks that Inductor offers would not do: they are lost in other threads and in its lite mode,
and a user's own pass would replace ours.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from safecast._errors import KnownFaultError, SafecastWarning
from safecast.frameworks import Guard
from safecast.frameworks.torch import loops, private
from safecast.frameworks.torch.aten_graph import AtenGraph
from safecast.frameworks.torch.calls import Call, named_arguments, op_name
from safecast.frameworks.torch.compilation import CURRENT, Compilation
from safecast.frameworks.torch.fx_view import graph_modules
from safecast.frameworks.torch.mishaps import surviving, warn_unguarded
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.remedies.graph import conceal_again, fallback, random_values, reveal
from safecast.frameworks.torch.remedies.source import while_overlap_holds
from safecast.frameworks.torch.source_graph import SourceGraph
from safecast.frameworks.torch.stages import Stages, stage_of

_GRAPH = "this graph of torch.compile"
_RECORD = "safecast_record"


def wrappers(guard: Guard, stages: Stages) -> Mapping[str, Function]:
    return {
        private.COMPILE: functools.partial(_compile, guard, stages),
        private.DECOMPOSE: functools.partial(_decompose, stages.ops("whole")),
        private.JOINT_PASSES: _joint_passes,
        private.POST_GRAD_PASSES: _passes_then_reveal,
        private.CHOOSE_SAVED: _choose_saved,
        private.GENERATE_CODE: _generate_code,
        private.FINISH_CODE: _finish_code,
        **(loops.WRAPPERS if stages.of("loops") else {}),
    }


def _compile(guard: Guard, stages: Stages, original: Function, *given: Any, **options: Any) -> Any:
    compilation, outer = None, CURRENT.get()
    with surviving(_GRAPH):
        call = inspect.signature(original).bind(*given, **options)
        call.apply_defaults()
        module, inputs = call.args[:2]
        if outer is None or outer.module is not module:  # it calls itself to apply its options
            outer = None
            if all(x.device.type == "cpu" for x in inputs if isinstance(x, torch.Tensor)):
                compilation = Compilation(guard, stages, module, guard.cures)
    if compilation is None:
        return _compile_within(outer, original, *given, **options)
    try:
        compiled = _compile_guarded(compilation, original, call)
    except Exception as error:
        if private.is_restart(error) or isinstance(error, SafecastWarning):
            raise
        if isinstance(error, KnownFaultError):
            return _raising(error)
        if problem := _problem(compilation):
            return _raising(problem)
        if not (compilation.cures and compilation.findings):
            raise
        # If this fails too, then a cure was not to blame, and the error is the user's to see.
        compiled = _compile_within(None, original, *given, **options)
        warn_unguarded(_GRAPH, error)
        return compiled
    problem = _problem(compilation)
    return _raising(problem) if problem else compiled


def _compile_within(compilation: Compilation | None, original: Function, *a: Any, **k: Any) -> Any:
    token = CURRENT.set(compilation)
    try:
        return original(*a, **k)
    finally:
        CURRENT.reset(token)


def _compile_guarded(compilation: Compilation, original: Function, call: Any) -> Any:
    with surviving(_GRAPH):
        _match_source(compilation)
    if compilation.leaves_uncompiled:
        return compilation.module.forward
    given = call.arguments
    given["inner_compile"] = functools.partial(_compile_part, compilation, given["inner_compile"])
    if compilation.options:
        given["config_patches"] = {**(given["config_patches"] or {}), **compilation.options}
    with contextlib.ExitStack() as stack:
        stack.enter_context(private.cache_tag(compilation.tag))
        stack.enter_context(compilation.running(is_tracing=True))
        for setting in compilation.settings:
            stack.enter_context(setting())
        compiled = original(*call.args, **call.kwargs)
    compilation.has_returned = True
    if compilation.overlapping and private.is_called_by_dynamo():
        return while_overlap_holds(compilation, compiled, call.args[1])
    return compiled


def _problem(compilation: Compilation) -> Exception | None:
    """Reports the findings, and gives what the user's settings make of them, if an error."""
    try:
        compilation.report()
    except (KnownFaultError, SafecastWarning) as error:
        return error
    return None


def _raising(error: Exception) -> Callable[..., Any]:
    """Dynamo would wrap an error of the compiler in its own, or even suppress it."""
    if not private.is_called_by_dynamo():
        raise error

    def refuse(*inputs: Any) -> Any:
        raise type(error)(*error.args)

    return refuse


def _trace(node: Any) -> Any:
    return node.meta.get("stack_trace")


def _match_source(compilation: Compilation) -> None:
    for module in graph_modules(compilation.module):
        matches = compilation.find("source", SourceGraph(module.graph), _trace)
        for node, rule in matches:
            compilation.cure(rule, node, rule)
        if matches:
            module.recompile()


def _decompose(
    named: frozenset[str], original: Function, mode: Any, op: Any, arguments: Any, options: Any
) -> Any:
    """An op that is about to be decomposed is matched alone, since no graph will hold it."""
    compilation = CURRENT.get()
    if compilation and compilation.is_tracing and private.is_operator(op):
        twin = None
        if op in compilation.kept_whole or op_name(op) in named:
            with surviving(_GRAPH):
                if op in compilation.kept_whole or _is_to_stay_whole(mode, op, arguments, options):
                    twin = compilation.twin(op, arguments, options, to_kernel=True)
        if twin is not None:
            with mode:
                return twin(*arguments, **options)
    return original(mode, op, arguments, options)


def _is_to_stay_whole(mode: Any, op: Any, arguments: Any, options: Any) -> bool:
    if not (private.decomposes(mode, op) and (compilation := CURRENT.get())):
        return False
    call = Call(op_name(op), named_arguments(op, arguments, options))
    trace = torch.fx.traceback.get_current_meta().get("stack_trace")
    return bool(compilation.find("whole", call, lambda _: trace))


def _joint_passes(original: Function, module: Any, *arguments: Any, **options: Any) -> Any:
    """These are the first of Inductor's passes over ATen ops, for inference as well."""
    if (compilation := CURRENT.get()) is None:
        return original(module, *arguments, **options)
    with compilation.running(is_tracing=False):
        with surviving(_GRAPH):
            matches = compilation.find("graph", AtenGraph(module.graph), _trace)
            for node, rule in matches:
                if stage_of(rule) == "kernels":  # the eager stage then gets the call
                    fallback(compilation, node)
                else:
                    compilation.cure(rule, node)
            if matches:
                module.recompile()
        return _passes_then_reveal(original, module, *arguments, **options)


def _passes_then_reveal(original: Function, module: Any, *arguments: Any, **options: Any) -> Any:
    result = original(module, *arguments, **options)
    if (compilation := CURRENT.get()) and compilation.twins:
        reveal(module if result is None else result)
    return result


def _choose_saved(original: Function, graph: Any, nodes: Any, *rest: Any, **options: Any) -> Any:
    saved = original(graph, nodes, *rest, **options)
    if (compilation := CURRENT.get()) and compilation.saves_random:
        with surviving(_GRAPH):
            drawn = filter(nodes.is_required_fw, random_values(graph))
            return list(dict.fromkeys([*saved, *drawn]))
    return saved


def _compile_part(
    compilation: Compilation, inner: Function, module: Any, *arguments: Any, **options: Any
) -> Any:
    """Compiles the forward or the backward graph."""
    with surviving(_GRAPH):
        for part in graph_modules(module) if compilation.twins else ():
            conceal_again(compilation, part)
    # The findings are stored with the code, so graphs that differ only in them must not share it.
    tag = f"{compilation.tag}-{sorted(map(tuple, compilation.findings))}"
    with private.cache_tag(tag), compilation.running(is_tracing=False):
        compiled = inner(module, *arguments, **options)
    if compilation.has_returned:
        compilation.report()
    return compiled


def _generate_code(original: Function, *arguments: Any, **options: Any) -> Any:
    code = original(*arguments, **options)
    if (compilation := CURRENT.get()) and compilation.findings:
        with surviving(_GRAPH):
            setattr(code, _RECORD, compilation.record())
    return code


def _finish_code(original: Function, code: Any, *arguments: Any, **options: Any) -> Any:
    """This runs for code from either cache too."""
    if (compilation := CURRENT.get()) and (record := getattr(code, _RECORD, None)):
        with surviving(_GRAPH):
            compilation.replay(record)
    return original(code, *arguments, **options)
