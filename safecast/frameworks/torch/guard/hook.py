"""Attaches the eager stage now, and the compile stage once a program imports Inductor."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from safecast._events import fail_open
from safecast.adapter import Guard
from safecast.frameworks.torch import private
from safecast.frameworks.torch.facts import FAST_MATH
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER
from safecast.frameworks.torch.guard.stages import (
    COMPILE_STAGES,
    EAGER_STAGES,
    Stages,
    active_rules,
)
from safecast.frameworks.torch.private import Function


def attach(guard: Guard) -> Callable[[], None]:
    now, rules = guard.facts(), active_rules(guard)
    with contextlib.ExitStack() as undo:
        undo.callback(DISPATCHER.remove)
        DISPATCHER.apply(guard, Stages(guard, rules, EAGER_STAGES))
        fast = dataclasses.replace(now, features=now.features | {FAST_MATH})
        conditions = (condition for rule in guard.active_rules(fast) for condition in rule.when)
        if FAST_MATH in now.features or any(FAST_MATH in x.features | x.lacks for x in conditions):
            _follow_fast_math(guard, undo)
        if (stages := Stages(guard, rules, COMPILE_STAGES)).rules:
            undo.callback(_CompileHook(guard, stages).detach)
        return undo.pop_all().close


def _follow_fast_math(guard: Guard, undo: contextlib.ExitStack) -> None:
    def set_and_follow(original: Function, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        with fail_open("torch"):
            DISPATCHER.apply(guard, Stages(guard, active_rules(guard), EAGER_STAGES))

    with contextlib.suppress(AttributeError):  # before 2.9, nothing can switch it at run time
        undo.callback(private.wrap(private.SET_PRECISION, set_and_follow))


class _CompileHook:
    """Wraps each function once its module is imported, and imports none itself."""

    def __init__(self, guard: Guard, stages: Stages) -> None:
        self._guard, self._stages = guard, stages
        self._undo: list[Callable[[], None]] | None = []
        self._lock = threading.RLock()
        private.forget_compiled_code()
        private.after_import(private.PACKAGE_KEY, self._keep_from_packages)
        private.after_import(private.LOAD_SAVED, self._watch_saved_code)
        private.after_import(private.COMPILE, self._wrap_all)

    def detach(self) -> None:
        with self._lock:
            undo, self._undo = self._undo, None
        for step in undo or ():
            step()
        if undo:
            private.forget_compiled_code()

    def _keep_from_packages(self) -> None:
        """Dynamo's precompile cache loads code past `compile_fx`. So under the guard nothing is
        loaded from it, and what is saved gets a key that no unguarded process looks for."""
        if private.exists(private.LOAD_PACKAGE):  # since 2.9
            self._wrap(private.LOAD_PACKAGE, lambda *_: None)
            self._wrap(private.PACKAGE_KEY, lambda original, fn: f"{original(fn)}-safecast")

    def _watch_saved_code(self) -> None:
        def load(original: Function, *arguments: Any, **options: Any) -> Function:
            from safecast.frameworks.torch.guard.saved_code import watch_saved

            return watch_saved(self._guard, self._stages, original(*arguments, **options))

        if private.exists(private.LOAD_SAVED):
            self._wrap(private.LOAD_SAVED, load)

    def _wrap_all(self) -> None:
        if self._undo is None:
            return
        with fail_open("torch.compile"):
            from safecast.frameworks.torch.guard.inductor_hook import wrappers

            found: Mapping[str, Function] = wrappers(self._guard, self._stages)
            for place in found:
                private.after_import(place, functools.partial(self._wrap, place, found[place]))

    def _wrap(self, place: str, wrapper: Function) -> None:
        with self._lock, fail_open(f"a step of torch.compile, {place}"):
            if self._undo is not None:
                wrap = private.wrap_in_place if place == private.COMPILE else private.wrap
                self._undo.append(wrap(place, wrapper))
