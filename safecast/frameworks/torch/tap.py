"""Shows an observer, the self-check or the recorder, each graph that Dynamo hands to Inductor."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from safecast._events import fail_open
from safecast.adapter import Detach
from safecast.frameworks.torch import private
from safecast.frameworks.torch.private import Function

_IS_HIDDEN = ContextVar("safecast.torch.tap", default=False)


@dataclass(frozen=True)
class CompileRequest:
    module: torch.fx.GraphModule
    inputs: Sequence[Any]
    options: dict[str, Any]
    """The user's, for Inductor."""
    build: Callable[[], Function]
    """Compiles it in the usual way."""


def attach(
    compile: Callable[[CompileRequest], Function], skip: Callable[[str, str], None]
) -> Detach:
    """`skip` gets the name of a graph whose calls cannot be observed, and the reason."""
    lock, is_on = threading.Lock(), True
    undo: list[Detach] = []

    def wrap() -> None:
        with lock, fail_open("torch.compile with the self-check"):
            if is_on:
                undo.append(private.wrap(private.COMPILE, functools.partial(_show, compile, skip)))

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


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """No observer sees what is compiled within."""
    token = _IS_HIDDEN.set(True)
    try:
        yield
    finally:
        _IS_HIDDEN.reset(token)


def _show(
    compile: Callable[[CompileRequest], Function],
    skip: Callable[[str, str], None],
    original: Function,
    *given: Any,
    **options: Any,
) -> Any:
    build, request = functools.partial(original, *given, **options), None
    with fail_open("this graph of torch.compile with the self-check"):
        if not _IS_HIDDEN.get() and private.is_called_by_dynamo():
            call = inspect.signature(original).bind(*given, **options)
            module, inputs = call.args[:2]
            if all(x.device.type == "cpu" for x in inputs if torch.is_tensor(x)):
                patches = dict(call.arguments.get("config_patches") or {})
                request = CompileRequest(module, inputs, patches, build)
            else:
                skip(private.compiled_name(), "it was not compiled for the CPU")
    if request is None:
        return build()
    with hidden():
        return compile(request)
