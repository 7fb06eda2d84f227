"""Stands around Inductor's `compile_fx`, and decides what Dynamo gets back from it.

The hooks that Inductor offers would not do: they are lost in other threads and in its lite mode,
and a user's own pass would replace ours.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from safecast._errors import KnownFaultError, SafecastWarning
from safecast._events import fail_open, warn_unguarded
from safecast._signals import handlers_errors_pass
from safecast.adapter import Guard
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard import loops, steps
from safecast.frameworks.torch.guard.compilation import CURRENT, GRAPH, Compilation
from safecast.frameworks.torch.guard.compiled_calls import watch_calls
from safecast.frameworks.torch.guard.remedies.source import while_overlap_holds
from safecast.frameworks.torch.guard.remedies.writes import with_results_attached
from safecast.frameworks.torch.guard.stages import Stages
from safecast.frameworks.torch.ir.fx_view import devices_of, graph_modules
from safecast.frameworks.torch.ir.source_graph import SourceGraph
from safecast.frameworks.torch.private import Function


def wrappers(guard: Guard, stages: Stages) -> Mapping[str, Function]:
    return {
        private.COMPILE: functools.partial(_compile, guard, stages),
        **steps.wrappers(stages),
        **(loops.WRAPPERS if stages.of("loops") else {}),
    }


@handlers_errors_pass()
def _compile(guard: Guard, stages: Stages, original: Function, *given: Any, **options: Any) -> Any:
    compilation, outer = None, CURRENT.get()
    with fail_open(GRAPH):
        call = inspect.signature(original).bind(*given, **options)
        call.apply_defaults()
        module, inputs = call.args[:2]
        if outer is None or outer.module is not module:  # it calls itself to apply its options
            outer = None
            devices = [device.type for device in devices_of(module, inputs)]
            if any(map(stages.by_device.get, devices)):
                patches = call.arguments["config_patches"] or {}
                compilation = Compilation(guard, stages, module, guard.cures, patches, devices)
    if compilation is None:
        return _compile_within(outer, original, *given, **options)
    try:
        compiled = _compile_guarded(compilation, original, call)
    except Exception as error:
        if private.is_meant_for_dynamo(error) or isinstance(error, SafecastWarning):
            raise
        if isinstance(error, KnownFaultError):
            return _raising(error)
        if problem := _problem(compilation):
            return _raising(problem)
        if not (compilation.cures and compilation.matches):
            raise
        # A cure may be to blame. Without it the code might be wrong, and the graph op by op is not.
        if private.is_ahead_of_time():
            compilation.refuse(f"Its cure does not compile ahead of time: {error}"[:300])
        warn_unguarded(f"{GRAPH}, which now runs uncompiled", error)
        return _uncompiled(compilation)
    problem = _problem(compilation)
    return _raising(problem) if problem else compiled


def _compile_within(compilation: Compilation | None, original: Function, *a: Any, **k: Any) -> Any:
    token = CURRENT.set(compilation)
    try:
        return original(*a, **k)
    finally:
        CURRENT.reset(token)


def _compile_guarded(compilation: Compilation, original: Function, call: Any) -> Any:
    _match_source(compilation)
    if compilation.leaves_uncompiled:
        return _uncompiled(compilation)
    given = call.arguments
    given["inner_compile"] = functools.partial(
        steps.compile_part, compilation, given["inner_compile"]
    )
    if compilation.options:
        given["config_patches"] = {**(given["config_patches"] or {}), **compilation.options}
    with contextlib.ExitStack() as stack:
        stack.enter_context(private.cache_tag(compilation.tag))
        stack.enter_context(compilation.running(is_tracing=True))
        for setting in compilation.settings:
            stack.enter_context(setting())
        compiled = original(*call.args, **call.kwargs)
    compilation.has_returned = True
    if compilation.leaves_uncompiled:
        return _uncompiled(compilation)
    if not private.is_called_as_by_dynamo(compilation.module):
        return compiled
    compiled = watch_calls(compilation, compiled, call.args[1])
    if compilation.overlapping:
        compiled = while_overlap_holds(compilation, compiled, call.args[1])
    needs_python = compilation.overlapping or compilation.attached
    return _finished_in_python(compilation, compiled) if needs_python else compiled


def _uncompiled(compilation: Compilation) -> Function:
    return _finished_in_python(compilation, lambda *inputs: compilation.run_uncompiled(*inputs))


def _finished_in_python(compilation: Compilation, run: Function) -> Function:
    def serialize() -> None:
        compilation.refuse("Its cure runs in Python, so the code cannot be saved.")

    run = with_results_attached(compilation, run) if compilation.attached else run
    return _with_serialize(run, serialize)


def _with_serialize(function: Function, serialize: Callable[[], Any]) -> Function:
    """`aot_compile` asks for it at once, and calls it to save the code."""
    vars(function)["serialize"] = serialize
    return function


def _problem(compilation: Compilation) -> Exception | None:
    """Reports the matches, and gives what the user's settings make of them, if an error."""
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

    return _with_serialize(refuse, refuse)


def _match_source(compilation: Compilation) -> None:
    for module in graph_modules(compilation.module):
        matches = compilation.find_in("source", functools.partial(SourceGraph, module.graph))
        for node, rule in matches:
            compilation.cure(rule, node, rule)
        if matches:
            module.recompile()
