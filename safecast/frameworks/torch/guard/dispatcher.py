"""Stands in front of the kernels that active rules name or the self-check watches.

Wrapping `torch.fmod` and the like would be cheaper, but it would miss methods, names bound earlier,
TorchScript, the calls of compiled graphs, and those that autograd makes itself.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from safecast._errors import SafecastError
from safecast.adapter import Guard
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.convolutions import Padding
from safecast.frameworks.torch.guard.eager import GuardedKernel, Screen, forms_of
from safecast.frameworks.torch.guard.stages import Stages
from safecast.frameworks.torch.private import CPU_KEY, Function, Operator

Place = tuple[Any, str]
"""An op and a dispatch key."""
Watcher = Callable[[Function, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Gets the kernel, and the keys, arguments and options to call it with."""


@dataclass
class _Slot:
    """A registered kernel. A call that passes the screen is guarded, and others go `behind`."""

    behind: Function
    guarded: tuple[Screen, Function] | None = None
    unregister: Function | None = None
    watcher: Watcher | None = None
    is_for_rules: bool = False
    """Cures hold `behind`, so it must stay registered."""

    def call(self, keys: Any, *arguments: Any, **options: Any) -> Any:
        if (guarded := self.guarded) and guarded[0](arguments, options):
            return guarded[1](keys, *arguments, **options)
        return self.behind(keys, *arguments, **options)


class Dispatcher:
    """There is one dispatcher in a process, so there is one of these."""

    def __init__(self) -> None:
        self._slots: dict[Place, _Slot] = {}
        self._removed: dict[Place, Function] = {}
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def apply(self, guard: Guard, stages: Stages) -> None:
        with self._lock:
            try:
                fronts = self._fronts(guard, stages)
            except (RuntimeError, AttributeError, TypeError) as error:
                self.remove()
                raise SafecastError(f"torch's dispatcher refuses a kernel: {error}") from error
            for place, slot in self._slots.items():
                slot.guarded = fronts.get(place)

    def remove(self) -> None:
        with self._lock:
            for slot in self._slots.values():
                slot.guarded, slot.is_for_rules = None, False
            if threading.active_count() == 1:
                self.unregister_idle()

    def watch(self, place: Place, watcher: Watcher | None) -> None:
        """It may register a kernel, as `unregister_idle` removes some. For both, no other thread
        must be entering that op: the dispatcher's table has no lock."""
        with self._lock:
            if watcher or place in self._slots:
                self._registered(*place).watcher = watcher

    def unregister_idle(self) -> None:
        with self._lock:
            for place, slot in reversed(list(self._slots.items())):
                if slot.unregister and not (slot.watcher or slot.is_for_rules):
                    # A thread may still be within the kernel, which this keeps from being freed.
                    self._removed[place] = private.kernel_behind(*place)
                    slot.unregister()
                    del self._slots[place]

    def _fronts(self, guard: Guard, stages: Stages) -> dict[Place, tuple[Screen, Function]]:
        fronts: dict[Place, tuple[Screen, Function]] = {}
        for device in stages.by_device:
            if (key := private.key_of(device)) is None:
                continue
            for name in sorted(stages.ops("kernels", device)):
                for op, pure in forms_of(name, device.upper()):
                    behind = self._slot(op, key).behind, self._slot(pure, key).behind
                    kernel = GuardedKernel(guard, stages, device, name, op, pure, *behind)
                    fronts[op, key] = kernel.screen, _on_cpu(kernel.run, behind[0])
        if not stages.of("convolution", "cpu"):
            return fronts
        padding = Padding(
            lambda x: any(guard.fire(rule) for _, rule in stages.find("convolution", x, "cpu"))
        )
        for op, key, layer in padding.layers():
            slot = self._slot(op, key)
            below = _Slot(slot.behind, fronts.get((op, key))).call
            fronts[op, key] = lambda arguments, options: True, layer(below)
        return fronts

    def _slot(self, op: Operator, key: str) -> _Slot:
        (slot := self._registered(op, key)).is_for_rules = True
        return slot

    def _registered(self, op: Operator, key: str) -> _Slot:
        if (op, key) not in self._slots:
            behind = private.kernel_behind(op, key)
            if takes_numbers(op):
                behind = _taking_numbers(behind)
            slot = _Slot(behind)
            slot.unregister = private.register_kernel(op, key, _calling(slot))
            self._slots[op, key] = slot
        return self._slots[op, key]


def _calling(slot: _Slot) -> Function:
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        if watcher := slot.watcher:
            return watcher(slot.call, keys, arguments, options)
        if (guarded := slot.guarded) and guarded[0](arguments, options):
            return guarded[1](keys, *arguments, **options)
        return slot.behind(keys, *arguments, **options)

    return kernel


def _on_cpu(guarded: Function, behind: Function) -> Function:
    """Before torch 2.9, the guard's key also gets the calls of other devices and layouts."""

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        return (guarded if private.is_for_dense_cpu(keys) else behind)(keys, *arguments, **options)

    return guarded if CPU_KEY == "CPU" else kernel


def takes_numbers(op: Operator) -> bool:
    return private.parameter_types(op)[:2] == [("self", "Tensor"), ("other", "Tensor")]


def _taking_numbers(behind: Function) -> Function:
    """A number that torch had wrapped in a tensor arrives bare, and must be wrapped again."""

    def kernel(keys: Any, first: Any, second: Any, *rest: Any, **options: Any) -> Any:
        if not isinstance(second, torch.Tensor):
            second = as_tensor_beside(second, first)
        elif not isinstance(first, torch.Tensor):
            first = as_tensor_beside(first, second)
        return behind(keys, first, second, *rest, **options)

    return kernel


def as_tensor_beside(number: Any, beside: Any) -> Any:
    return as_scalar(number, torch.result_type(beside, number))


def as_scalar(number: Any, dtype: torch.dtype) -> Any:
    return _scalar(number, dtype) if number else _scalar.__wrapped__(number, dtype)  # 0.0 == -0.0


@functools.lru_cache(maxsize=256, typed=True)
def _scalar(number: Any, dtype: torch.dtype) -> Any:
    """By way of a cast, which is how a kernel takes a number that does not fit."""
    exact = {float: torch.float64, complex: torch.complex128}.get(type(number))
    return torch.tensor(number, dtype=exact, device="cpu").to(dtype)


DISPATCHER = Dispatcher()
