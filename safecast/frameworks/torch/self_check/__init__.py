"""The self-check for torch.compile: each of Dynamo's graphs against the same graph run op by op."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safecast.frameworks.torch import private
from safecast.frameworks.torch.mishaps import surviving

if TYPE_CHECKING:
    from safecast.guard.self_check.watch import Checker


def check_programs(checker: Checker) -> Callable[[], None]:
    def compile_checked(original: private.Function, *given: Any, **options: Any) -> Any:
        from safecast.frameworks.torch.self_check.compiling import compile_watched

        return compile_watched(checker, original, given, options)

    return around_compiles(compile_checked)


def around_compiles(wrapper: private.Function) -> Callable[[], None]:
    """Wraps Inductor's entry once a program has imported it, and gives what undoes that."""
    import wrapt

    inductor = private.COMPILE.partition(":")[0]
    lock, is_on = threading.Lock(), True
    undo: list[Callable[[], None]] = []

    def wrap(_module: object) -> None:
        with lock, surviving("torch.compile with the self-check"):
            if is_on:
                undo.append(private.wrap(private.COMPILE, wrapper))

    def detach() -> None:
        nonlocal is_on
        with lock:
            is_on = False
        if undo:
            undo.pop()()
            private.forget_compiled_code()

    if inductor in sys.modules:
        private.forget_compiled_code()
    wrapt.register_post_import_hook(wrap, inductor)
    return detach
