"""Stands in front of the CPU kernels that active rules name, and of no others.

Wrapping `torch.fmod` and the like would be cheaper, but it would miss methods, names bound earlier,
TorchScript, the calls of compiled graphs, and those that autograd makes itself.
"""

from __future__ import annotations

import cmath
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
from safecast.frameworks.torch.mishaps import surviving, warn_unguarded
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
    return _scalar(number, dtype) if number else _scalar.__wrapped__(number, dtype)  # 0.0 == -0.0


@functools.lru_cache(maxsize=256, typed=True)
def _scalar(number: Any, dtype: Any) -> Any:
    """By way of a cast, which is how a kernel takes a number that does not fit."""
    exact = {float: torch.float64, complex: torch.complex128}.get(type(number))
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
    named = [(r, p) for r in stages.of("kernels") for p in r.match if name in p.ops]
    screens = list({SCREENS[rule.remedy.name]: None for rule, _ in named})
    needs_non_finite = all(("finite", {"false"}) in pattern.attrs for _, pattern in named)

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        for screen in screens:
            if screen(arguments, options):
                break
        else:
            return behind(keys, *arguments, **options)
        # Looking at the result costs far less than matching does.
        if needs_non_finite and op is pure:
            result = behind(keys, *arguments, **options)
            if cmath.isfinite(result.sum().item()):
                return result
        elif needs_non_finite and not options.keys() - {"out"}:
            result, destination = run_pure(keys, *arguments), options.get("out", arguments[0])
            fits = (result.dtype, result.shape) == (destination.dtype, destination.shape)
            if fits and cmath.isfinite(result.sum().item()):
                return destination.copy_(result)
        return matched(keys, arguments, options)

    def matched(keys: Any, arguments: tuple[Any, ...], options: Arguments) -> Any:
        given = named_arguments(op, arguments, options)
        if op is not pure:
            given.pop("out", None)
        matches = []
        with surviving(f"this call of {name}"):
            matches = stages["kernels"].find(Call(name, given))
        if rules := [rule for _, rule in matches if guard.fire(rule)]:
            cured = _by_name(pure, behind if op is pure else run_pure, keys)
            for rule in rules:
                cured = functools.partial(remedy_of(rule), cured, **rule.remedy.arguments)
            try:
                result = cured(given)
            except Exception as error:
                result = behind(keys, *arguments, **options)  # a bad call raises its own error
                warn_unguarded(f"this call of {name}", error)
                return result
            # The form that was called checks and resizes the destination, as ever.
            return result if op is pure else behind(keys, *arguments, **options).copy_(result)
        return behind(keys, *arguments, **options)

    return kernel


DISPATCHER = Dispatcher()
