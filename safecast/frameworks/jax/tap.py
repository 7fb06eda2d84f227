"""Shows an observer, the self-check or the recorder, each program that JAX compiles and calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any, Protocol

import jax
from jaxlib.mlir import ir

from safecast.adapter import Detach
from safecast.frameworks.jax import private
from safecast.frameworks.jax.guard.hook import clear_caches
from safecast.frameworks.jax.private import CompileOptions, Executable
from safecast.guard.settings import why_unguarded


class Observed(Protocol):
    """One compiled program."""

    executable: Executable
    """The one for JAX to hold."""

    def call(self, call: private.Invocation) -> list[jax.Array]: ...

    def for_fast_path(self) -> Executable | None:
        """The executable that JAX may call without the observer from now on, if there is one."""


def attach(
    compile: Callable[[private.CompileRequest, ir.Module, CompileOptions], Observed],
    skip: Callable[[str, str, str], None],
    devices: Collection[str] = ("cpu",),
) -> Detach:
    """`skip` gets the name of a program that cannot be observed, the reason, and its device."""
    # By the id of the executable, which cannot be referred to weakly. Each holds its executable.
    programs = weakref.WeakValueDictionary[int, Observed]()

    def compile_and_keep(
        request: private.CompileRequest, module: ir.Module, options: CompileOptions
    ) -> Any:
        program = compile(request, module, options)
        programs[id(program.executable)] = program
        # JAX may use the executable again for as long as it has the module.
        weakref.finalize(module, id, program).atexit = False
        return program.executable

    def call(invocation: private.Invocation) -> list[jax.Array]:
        if program := programs.get(id(invocation.executable)):
            return program.call(invocation)
        device = invocation.device
        skip(invocation.name, why_unguarded(device, devices) or "it was not compiled here", device)
        return invocation.run()

    def for_fast_path(executable: Executable) -> Executable | None:
        program = programs.get(id(executable))
        return program.for_fast_path() if program else executable

    untap = private.tap_calls(call, for_fast_path, lambda e: programs.get(id(e)))
    hook = private.CompileHook(private.refuse_compile_under_no_tracing)
    hook.set(compile_and_keep, devices)
    if private.backend_has_started():
        clear_caches()

    def detach() -> None:
        hook.clear()
        untap()
        if programs:
            clear_caches()

    return detach
