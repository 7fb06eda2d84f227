"""Stands around Inductor's `compile_fx`, and gives Dynamo a watched function in place of its."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.mishaps import surviving
from safecast.frameworks.torch.self_check.child import death_of
from safecast.frameworks.torch.self_check.judge import is_compilers, summary
from safecast.frameworks.torch.self_check.variants import IS_COMPILING
from safecast.frameworks.torch.self_check.watched import WatchedGraph
from safecast.guard.self_check.watch import Checker


def graph_to_check(
    original: private.Function, given: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Any, Sequence[Any], dict[str, Any]] | None:
    """Of a call of `compile_fx` that is Dynamo's and for the CPU: graph, inputs and options."""
    if IS_COMPILING.get() or not private.is_called_by_dynamo():
        return None
    call = inspect.signature(original).bind(*given, **options)
    module, inputs = call.args[:2]
    if not all(x.device.type == "cpu" for x in inputs if torch.is_tensor(x)):
        return None
    return module, inputs, dict(call.arguments.get("config_patches") or {})


def compile_watched(
    checker: Checker, original: private.Function, given: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    graph = None
    with surviving("this graph of torch.compile with the self-check"):
        if found := graph_to_check(original, given, options):
            graph = WatchedGraph(checker, *found)
    if graph is None:
        return original(*given, **options)
    token = IS_COMPILING.set(True)
    try:
        if private.is_exporting_code():
            graph.watch.give_up("its code is to be saved, which a watched function cannot be")
            return original(*given, **options)
        if not graph.watch.variant:
            _compile(checker, graph, lambda: original(*given, **options))
    finally:
        IS_COMPILING.reset(token)
    return graph.entry()


def _compile(checker: Checker, graph: WatchedGraph, build: private.Function) -> None:
    """What fails is left to the first call: Dynamo would wrap an error, or even suppress it."""
    watch = graph.watch
    if watch.died_in("compile") and (death := death_of(build, in_new_thread=False)):
        graph.failure, graph.is_suspect = f"compiling it is fatal: {death}", True
        if checker.heals or checker.settings.mode == "raise":
            return
        watch.convict(graph.failure, "")
    # The backward pass that `safecast.verify` makes up must not rule out retain_graph.
    keeping = private.no_donation() if checker.is_on_demand else contextlib.nullcontext()
    try:
        with watch.at_risk("compile"), keeping:
            graph.function, graph.failure = build(), None
    except Exception as error:
        if private.is_meant_for_dynamo(error) or not is_compilers(error):
            raise
        graph.failure = f"compiling it raises {summary(error)}"
        if not (checker.heals or checker.settings.mode == "raise"):
            watch.convict(graph.failure, "")
            raise
