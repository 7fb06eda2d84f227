"""Stands in front of the CPU kernels that active rules name, and of no others.

Wrapping `torch.fmod` and the like would be cheaper, but it would miss methods, names bound earlier,
TorchScript, the calls of compiled graphs, and those that autograd makes itself.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from safecast._errors import SafecastError
from safecast.frameworks import Guard
from safecast.frameworks.torch import private
from safecast.frameworks.torch.calls import Call, named_arguments
from safecast.frameworks.torch.convolutions import Padding
from safecast.frameworks.torch.mishaps import warn_unguarded
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.remedies.kernels import SCREENS, Arguments, Kernel
from safecast.frameworks.torch.stages import Stages, remedy_of

Layer = Callable[[Function], Function]
"""Makes a kernel, f(keys, ...), from the one behind it."""


@dataclass
class _Slot:
    """A registered kernel, which calls `front`."""

    behind: Function
    front: Function
    unregister: Callable[[], None] | None = None


class Dispatcher:
    """There is one dispatcher in a process, so there is one of these."""

    def __init__(self) -> None:
        self._slots: dict[tuple[Any, str], _Slot] = {}
        self._lock = threading.RLock()

    def apply(self, guard: Guard, stages: Stages) -> None:
        with self._lock:
            try:
                fronts: dict[tuple[Any, str], Function] = {}
                padding = Padding(stages["convolution"], guard.fire)
                for op, key, layer in (*padding.layers(), *self._layers(guard, stages)):
                    fronts[op, key] = layer(fronts.get((op, key)) or self._slot(op, key).behind)
            except (RuntimeError, AttributeError, TypeError) as error:
                self.remove()
                raise SafecastError(f"torch's dispatcher refuses a kernel: {error}") from error
            for place, slot in self._slots.items():
                slot.front = fronts.get(place, slot.behind)

    def remove(self) -> None:
        with self._lock:
            for slot in self._slots.values():
                slot.front = slot.behind
            # The dispatcher would free a kernel that another thread is entering.
            while self._slots and threading.active_count() == 1:
                if unregister := self._slots.popitem()[1].unregister:
                    unregister()

    def _slot(self, op: Any, key: str) -> _Slot:
        if (op, key) not in self._slots:
            behind = private.kernel_behind(op, key)
            if _takes_two_tensors(op):
                behind = _taking_numbers(behind)
            slot = _Slot(behind, behind)

            def kernel(*arguments: Any, **options: Any) -> Any:
                return slot.front(*arguments, **options)

            slot.unregister = private.register_kernel(op, key, kernel)
            self._slots[op, key] = slot
        return self._slots[op, key]

    def _layers(self, guard: Guard, stages: Stages) -> Iterator[tuple[Any, str, Layer]]:
        for name in sorted(stages.ops("kernels")):
            forms = [*private.overloads(name), *private.overloads(f"{name}_")]
            # The other forms are written in terms of those that have a kernel for the CPU.
            ops = [op for op in forms if private.has_kernel(op, "CPU")] or forms[:1]
            for op in ops:
                pure = _pure_form(op, ops)
                run_pure = self._slot(pure, "CPU").behind
                yield (
                    op,
                    "CPU",
                    functools.partial(_guarding, guard, stages, name, op, pure, run_pure),
                )


def _takes_two_tensors(op: Any) -> bool:
    return _inputs(op)[:2] == [("self", "Tensor"), ("other", "Tensor")]


def _taking_numbers(behind: Function) -> Function:
    """A number that torch had wrapped in a tensor arrives bare, and must be wrapped again."""

    def kernel(keys: Any, first: Any, second: Any, *rest: Any, **options: Any) -> Any:
        if not isinstance(second, torch.Tensor):
            second = _wrapped(second, first)
        elif not isinstance(first, torch.Tensor):
            first = _wrapped(first, second)
        return behind(keys, first, second, *rest, **options)

    return kernel


def _wrapped(number: Any, beside: Any) -> Any:
    dtype = torch.result_type(beside, number)
    try:
        return torch.scalar_tensor(number, dtype=dtype, device="cpu")
    except RuntimeError:  # it does not fit, and a kernel would cast it without complaint
        exact = torch.float64 if isinstance(number, float) else None
        return torch.tensor(number, dtype=exact, device="cpu").to(dtype)


def _inputs(op: Any) -> list[tuple[str, str]]:
    return [(p.name, str(p.type)) for p in private.schema(op).arguments if not p.is_out]


def _pure_form(op: Any, forms: list[Any]) -> Any:
    """Of an in-place or `out=` form, the one that returns a new tensor."""
    pure = (form for form in forms if not private.schema(form).is_mutable)
    found = next((form for form in pure if _inputs(form) == _inputs(op)), None)
    if found is None:
        raise TypeError(f"{op} has no form that returns a new tensor")
    return found


def _by_name(op: Any, run: Function, keys: Any) -> Kernel:
    parameters = private.schema(op).arguments
    return lambda given: run(
        keys,
        *(given[p.name] for p in parameters if not p.kwarg_only),
        **{p.name: given[p.name] for p in parameters if p.kwarg_only},
    )


def _guarding(
    guard: Guard,
    stages: Stages,
    name: str,
    op: Any,
    pure: Any,
    run_pure: Function,
    behind: Function,
) -> Function:
    matcher = stages["kernels"]
    named = [rule for rule in stages.of("kernels") if any(name in p.ops for p in rule.match)]
    screens = list({SCREENS[rule.remedy.name]: None for rule in named})

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        matches = []
        try:
            for screen in screens:
                if screen(arguments, options):
                    given: Arguments = named_arguments(op, arguments, options)
                    given = {
                        key: value for key, value in given.items() if key != "out" or op is pure
                    }
                    matches = matcher.find(Call(name, given))
                    break
        except Exception as error:
            warn_unguarded(f"this call of {name}", error)
        if not matches or not (rules := [rule for _, rule in matches if guard.fire(rule)]):
            return behind(keys, *arguments, **options)
        cured = _by_name(pure, behind if op is pure else run_pure, keys)
        for rule in rules:
            cured = functools.partial(remedy_of(rule), cured, **rule.remedy.arguments)
        result = cured(given)
        # The form that was called checks and resizes the destination, as ever.
        return result if op is pure else behind(keys, *arguments, **options).copy_(result)

    return kernel


DISPATCHER = Dispatcher()
