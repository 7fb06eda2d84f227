"""Enters the dispatcher once a rule is active, which fast math can make it at any time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safecast.frameworks import Guard
from safecast.frameworks.torch import facts
from safecast.frameworks.torch.dispatcher import KERNELS
from safecast.table import Facts

_PRECISION_SETTER = "_set_fp32_precision_setter"


def attach(guard: Guard) -> Callable[[], None]:
    if not guard.active_rules(_with_fast_math(guard.facts())):
        return lambda: None
    shield = _Shield(guard)
    with contextlib.ExitStack() as undo:
        undo.callback(shield.close)
        shield.refresh()
        undo.enter_context(_after_each_call(os, "putenv", shield.note_variable))
        if hasattr(torch._C, _PRECISION_SETTER):
            undo.enter_context(_after_each_call(torch._C, _PRECISION_SETTER, shield.refresh))
        return undo.pop_all().close


class _Shield:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        # oneDNN reads its variable once, so unsetting it later may change nothing.
        self._variable_was_on = bool(facts.variable_that_is_on())
        self._closed = False

    def note_variable(self, name: str | bytes, value: str | bytes) -> None:
        if os.fsdecode(name) in facts.VARIABLES and facts.allows_bf16(os.fsdecode(value)):
            self._variable_was_on = True
            self.refresh()

    def refresh(self, *_: Any) -> None:
        if self._closed:
            return
        now = self._guard.facts()
        rules = self._guard.active_rules(_with_fast_math(now) if self._variable_was_on else now)
        KERNELS.apply(rules, self._guard.fire)

    def close(self) -> None:
        self._closed = True
        KERNELS.remove()


def _with_fast_math(now: Facts) -> Facts:
    return dataclasses.replace(now, features=now.features | {facts.FAST_MATH})


@contextlib.contextmanager
def _after_each_call(owner: Any, name: str, notify: Callable[..., None]) -> Iterator[None]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*arguments: Any) -> Any:
        result = original(*arguments)
        notify(*arguments)
        return result

    setattr(owner, name, watched)
    try:
        yield
    finally:
        if getattr(owner, name) is watched:  # else another library has wrapped ours
            setattr(owner, name, original)
