"""All contact with JAX's private modules. Tested on every release by tools/matrix.py."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import wrapt

from safecast._errors import SafecastError

_MODULE = "jax._src.compiler"
_FUNCTION = "compile_or_get_cached"
_PARAMETERS = ("backend", "computation", "devices", "compile_options")

Compile = Callable[[Any, Any], Any]
"""Takes a module and its compile options, and gives the executable."""
Handler = Callable[[Compile, Any, Any], Any]


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[misc]
    def __reduce_ex__(self, protocol: object) -> str:
        """Pickles by name, as the function itself does."""
        return _FUNCTION


class CompileHook:
    """Sends each CPU compile through a handler, above the persistent cache.

    Another library may wrap the same function after us. We cannot leave its chain then, so the
    wrapper stays there and does nothing until the next `set`.
    """

    def __init__(self) -> None:
        self._handler: Handler | None = None
        self._wrapper: Any = None

    def set(self, handler: Handler) -> None:
        compiler = importlib.import_module(_MODULE)
        current = getattr(compiler, _FUNCTION, None)
        _check_signature(current)
        self._handler = handler
        if self._wrapper is None or current is self._wrapper.__wrapped__:
            self._wrapper = _Wrapper(current, self._call)
            setattr(compiler, _FUNCTION, self._wrapper)

    def clear(self) -> None:
        self._handler = None
        compiler = importlib.import_module(_MODULE)
        if self._wrapper is not None and getattr(compiler, _FUNCTION) is self._wrapper:
            setattr(compiler, _FUNCTION, self._wrapper.__wrapped__)
            self._wrapper = None

    def _call(self, wrapped: Any, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handler = self._handler
        given = {**dict(zip(_PARAMETERS, args, strict=False)), **kwargs}
        if handler is None or given["backend"].platform != "cpu":
            return wrapped(*args, **kwargs)

        def compile_module(module: Any, options: Any) -> Any:
            changed = {**given, "computation": module, "compile_options": options}
            leading = [changed.pop(name) for name in _PARAMETERS[: len(args)]]
            return wrapped(*leading, *args[len(_PARAMETERS) :], **changed)

        return handler(compile_module, given["computation"], given["compile_options"])


def _check_signature(function: Any) -> None:
    if callable(function):
        leading = list(inspect.signature(function).parameters.values())[: len(_PARAMETERS)]
        # Another library's wrapper may hide the names behind *args.
        is_opaque = any(p.kind is p.VAR_POSITIONAL for p in leading)
        if is_opaque or tuple(p.name for p in leading) == _PARAMETERS:
            return
    raise SafecastError(
        f"this jax has no {_MODULE}.{_FUNCTION}({', '.join(_PARAMETERS)}, ...); upgrade safecast"
    )


def backend_has_started() -> bool:
    """True if anything may have been compiled. Starts no backend."""
    return bool(getattr(importlib.import_module("jax._src.xla_bridge"), "_backends", True))
