"""Checks JAX's compiled programs while they run, and heals those that XLA gets wrong."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from safecast.frameworks.jax import private
from safecast.frameworks.jax.hook import clear_caches
from safecast.frameworks.jax.self_check.watched import Watched
from safecast.guard.self_check.watch import Checker

_HOOK = private.CompileHook()


def check_programs(checker: Checker) -> Callable[[], None]:
    # By the id of the executable, which cannot be referred to weakly. Each holds its executable.
    programs = weakref.WeakValueDictionary[int, Watched]()

    def compile_and_watch(request: private.Compile, module: Any, options: Any) -> Any:
        watched = Watched(checker, request, module, options)
        programs[id(watched.executable)] = watched
        # JAX may use the executable again for as long as it has the module.
        weakref.finalize(module, id, watched).atexit = False
        return watched.executable

    def call(invocation: private.Invocation) -> list[Any]:
        if watched := programs.get(id(invocation.executable)):
            return watched.call(invocation)
        checker.count_unchecked(invocation.name, "it was not compiled here for the CPU")
        return invocation.run()

    def for_fast_path(executable: Any) -> Any:
        watched = programs.get(id(executable))
        return watched.for_fast_path() if watched else executable

    unwatch = private.watch_calls(call, for_fast_path, lambda e: programs.get(id(e)))
    _HOOK.set(compile_and_watch)
    if private.backend_has_started():
        clear_caches()

    def detach() -> None:
        _HOOK.clear()
        unwatch()
        if programs:
            clear_caches()

    return detach
