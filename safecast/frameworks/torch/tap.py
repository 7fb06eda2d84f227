"""Shows an observer each graph that Dynamo hands to Inductor, and each frame that it traces."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from safecast._errors import error_summary
from safecast._events import fail_open
from safecast._signals import handlers_errors_pass
from safecast.adapter import Detach
from safecast.frameworks.torch import private, private_frames
from safecast.frameworks.torch.ir.fx_view import copy_of, devices_of
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.private_frames import Trace
from safecast.guard.settings import why_unguarded

_IS_HIDDEN = ContextVar("safecast.torch.tap", default=False)
Skip = Callable[[str, str, str], None]
"""Gets the name of a graph whose calls cannot be observed, the reason, and its device."""


@dataclass(frozen=True)
class CompileRequest:
    module: torch.fx.GraphModule
    inputs: Sequence[Any]
    options: dict[str, Any]
    """The user's, for Inductor."""
    build: Callable[[], Function]
    """Compiles it in the usual way."""
    device: torch.device


def attach(
    compile: Callable[[CompileRequest], Function], skip: Skip, devices: Collection[str] = ("cpu",)
) -> Detach:
    lock, is_on = threading.Lock(), True
    undo: list[Detach] = []

    def wrap() -> None:
        with lock, fail_open("torch.compile with the self-check"):
            if is_on:
                undo.append(
                    private.wrap(private.COMPILE, functools.partial(_show, compile, skip, devices))
                )

    def detach() -> None:
        nonlocal is_on
        with lock:
            is_on = False
        if undo:
            undo.pop()()
            private.forget_compiled_code()

    if private.COMPILE.partition(":")[0] in sys.modules:
        private.forget_compiled_code()
    private.after_import(private.COMPILE, wrap)
    return detach


def attach_to_frames(observe: Callable[[Trace], CodeType | None]) -> Detach:
    """`observe` may give other code to run in the place of Dynamo's."""
    undo: list[Detach] | None = []
    thread = threading.local()

    def trace() -> Trace:
        """A compile that is restarted or given up leaves its notes behind."""
        if getattr(thread, "compile", None) != (current := private.compile_attempt()):
            thread.compile, thread.trace = current, Trace()
        found: Trace = thread.trace
        return found

    def call_backend(original: Function, output: Any, module: Any, *rest: Any, **more: Any) -> Any:
        with _noting(trace()):
            trace().graphs.append(copy_of(module))
        noted = thread.compile, thread.trace
        try:
            return original(output, module, *rest, **more)
        finally:
            thread.compile, thread.trace = noted  # a backend may compile frames of its own

    def replay_effects(original: Function, effects: Any, code: Any, *rest: Any, **more: Any) -> Any:
        with _noting(trace()):
            trace().note_effects(effects, code.tx.output)
        return original(effects, code, *rest, **more)

    def fold_call(original: Function, *arguments: Any, **options: Any) -> Any:
        trace().obstacle = "it assumes that a call's result is constant"
        return original(*arguments, **options)

    def hook(original: CodeType, transformed: CodeType) -> CodeType | None:
        found, thread.compile, thread.trace = getattr(thread, "trace", None), None, None
        if found and found.graphs and not (found.is_for_torch or _IS_HIDDEN.get()):
            found.original, found.transformed = original, transformed
            with fail_open("this frame of torch.compile with the self-check"):
                return observe(found)
        return None

    def wrap() -> None:
        with fail_open("Dynamo's tracing with the self-check"):
            if undo is not None:
                undo.append(private_frames.add_bytecode_hook(hook))
                undo.append(private.wrap(private_frames.CALL_BACKEND, call_backend))
                undo.append(private.wrap(private_frames.REPLAY_EFFECTS, replay_effects))
                undo.append(private.wrap(private_frames.FOLD_CALL, fold_call))

    def detach() -> None:
        nonlocal undo
        steps, undo = undo, None
        for step in steps or ():
            step()
        if steps:
            private.forget_compiled_code()

    private.forget_compiled_code()
    private.after_import(private_frames.CONVERT, wrap)
    return detach


@contextlib.contextmanager
def _noting(trace: Trace) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        trace.obstacle = f"reading its trace raised {error_summary(error)}"


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """No observer sees what is compiled within."""
    token = _IS_HIDDEN.set(True)
    try:
        yield
    finally:
        _IS_HIDDEN.reset(token)


def why_unobserved(places: Sequence[torch.device], devices: Collection[str]) -> str | None:
    several = "it runs on several devices" if len(places) > 1 else None
    return why_unguarded(places[0].type, devices) or several


def _show(
    compile: Callable[[CompileRequest], Function],
    skip: Skip,
    devices: Collection[str],
    original: Function,
    *given: Any,
    **options: Any,
) -> Any:
    build, request = functools.partial(original, *given, **options), None
    with fail_open("this graph of torch.compile with the self-check"):
        if not _IS_HIDDEN.get() and private.is_called_by_dynamo():
            call = inspect.signature(original).bind(*given, **options)
            module, inputs = call.args[:2]
            places = devices_of(module, inputs)
            if reason := why_unobserved(places, devices):
                skip(private.compiled_name(), reason, places[0].type)
            else:
                patches = dict(call.arguments.get("config_patches") or {})
                request = CompileRequest(module, inputs, patches, build, places[0])
    if request is None:
        return build()
    with hidden(), handlers_errors_pass():
        return compile(request)
