"""The recorder's contact with JAX's private modules: how it sees a compiled program run."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


class Call:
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


def intercept_calls(handler: Callable[[Call], list[Any]]) -> None:
    """For the rest of the process. Turns off C++ dispatch, which would bypass the handler."""
    pxla: Any = importlib.import_module("jax._src.interpreters.pxla")
    pjit: Any = importlib.import_module("jax._src.pjit")
    proceed = pxla.ExecuteReplicated.__call__
    for owner, name in ((pjit, "_get_fastpath_data"), (pxla.MeshExecutable, "create_cpp_call")):
        getattr(owner, name)  # fails if it has moved
        setattr(owner, name, lambda *args, **kwargs: None)
    pxla.ExecuteReplicated.__call__ = lambda runner, *args: handler(Call(runner, args, proceed))
