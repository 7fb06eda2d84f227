"""All contact with JAX's private modules. Tested on every release by tools/matrix.py."""

from __future__ import annotations

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import wrapt
from jaxlib.mlir import ir

from safecast._errors import SafecastError, SafecastWarning

_MODULE = "jax._src.compiler"
_FUNCTION = "compile_or_get_cached"
_BRIDGE = "jax._src.xla_bridge"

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
        """Finds its arguments by what they are, since releases rename and reorder them."""
        handler = self._handler
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        platforms = {value.platform for value in given.values() if hasattr(value, "platform")}
        if handler is None or (platforms and "cpu" not in platforms):
            return wrapped(*args, **kwargs)
        modules = [key for key, value in given.items() if isinstance(value, ir.Module)]
        options = [key for key, value in given.items() if hasattr(value, "env_option_overrides")]
        if not platforms or len(modules) != 1 or len(options) != 1:
            problem = f"{_FUNCTION} got no client, module and options; upgrade safecast"
            warnings.warn(f"safecast is NOT guarding jax: {problem}", SafecastWarning, stacklevel=1)
            return wrapped(*args, **kwargs)

        def compile_module(module: Any, changed_options: Any) -> Any:
            changed = {**given, modules[0]: module, options[0]: changed_options}
            return wrapped(*[changed.pop(position) for position in range(len(args))], **changed)

        return handler(compile_module, given[modules[0]], given[options[0]])


def _check_signature(function: Any) -> None:
    if callable(function):
        parameters = inspect.signature(function).parameters.values()
        # Another library's wrapper may hide them behind *args.
        if len(parameters) >= 3 or any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return
    raise SafecastError(f"this jax has no {_MODULE}.{_FUNCTION} of a known form; upgrade safecast")


def backend_has_started() -> bool:
    """True if anything may have been compiled. Starts no backend."""
    return bool(getattr(importlib.import_module(_BRIDGE), "_backends", True))


@functools.cache
def at_backend_start(callback: Callable[[], None]) -> None:
    """Calls back once, and at once if a backend has started. Never, if JAX has moved the place."""
    bridge: Any = importlib.import_module(_BRIDGE)
    if getattr(bridge, "_backends", None):
        callback()
    elif start := getattr(bridge, "_init_backend", None):

        def start_once(*args: Any, **kwargs: Any) -> Any:
            if bridge._init_backend is start_once:
                bridge._init_backend = start
            callback()
            return start(*args, **kwargs)

        bridge._init_backend = start_once


class Invocation:
    """One call of an executable, about to happen."""

    def __init__(self, runner: Any, args: tuple[Any, ...], proceed: Callable[..., Any]) -> None:
        self.executable = runner.xla_executable
        self.runner = runner
        """Lives as long as the executable, and unlike it can be referred to weakly."""
        self._args, self._proceed = args, proceed

    def inputs(self) -> list[Any]:
        """One array for each tensor parameter of the module."""
        runner = self.runner
        kept = [arg for position, arg in enumerate(self._args) if position in runner.kept_var_idx]
        return list(runner.in_handler(kept + list(runner.mut.in_mut if runner.mut else ())))

    def run(self) -> list[Any]:
        return list(self._proceed(self.runner, *self._args))

    def arrays(self, results: list[Any]) -> list[Any] | None:
        """The module's results, without the wrappers of random keys; None if refs took some."""
        return None if self.runner.mut else [getattr(r, "_base_array", r) for r in results]


def intercept_calls(handler: Callable[[Invocation], list[Any]]) -> None:
    """For the rest of the process. Turns off C++ dispatch, which would bypass the handler."""
    pxla: Any = importlib.import_module("jax._src.interpreters.pxla")
    pjit: Any = importlib.import_module("jax._src.pjit")
    proceed = pxla.ExecuteReplicated.__call__
    for owner, name in ((pjit, "_get_fastpath_data"), (pxla.MeshExecutable, "create_cpp_call")):
        getattr(owner, name)  # fails if it has moved
        setattr(owner, name, lambda *args, **kwargs: None)
    pxla.ExecuteReplicated.__call__ = lambda runner, *args: handler(
        Invocation(runner, args, proceed)
    )


Call = Invocation
