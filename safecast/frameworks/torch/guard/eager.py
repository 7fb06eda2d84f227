"""Matches the calls of one eager kernel, and cures those that meet a rule."""

from __future__ import annotations

import cmath
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from safecast._events import fail_open, warn_unguarded
from safecast._signals import handlers_errors_pass
from safecast.adapter import Guard
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.remedies.kernels import SCREENS, Arguments, Kernel
from safecast.frameworks.torch.guard.stages import Stages, remedy_of
from safecast.frameworks.torch.ir.calls import FROM_DATA, Call, named_arguments
from safecast.frameworks.torch.private import Function, Operator
from safecast.frameworks.torch.vocabulary import FUSED_STEPS
from safecast.table import Pattern, Rule

Screen = Callable[[tuple[Any, ...], Arguments], bool]
_MOST_SIGNATURES = 1024
_NON_FINITE = "finite", frozenset({"false"})


def forms_of(name: str, key: str) -> Iterator[tuple[Any, Any]]:
    """Each form of an op that has a kernel, in place and `out=` too, with the form that returns a
    new tensor. The others are written in terms of these. A fused step stands for itself."""
    if name in FUSED_STEPS:
        return ((op, op) for op in private.overloads(name))
    forms = [*private.overloads(name), *private.overloads(f"{name}_")]
    ops = [op for op in forms if private.has_kernel(op, key)]
    ops = forms[:1] if all(private.schema(op).is_mutable for op in ops) else ops
    ops = [op for op in ops if private.can_run_on(op, key)]
    pure = {inputs_of(op): op for op in ops if not private.schema(op).is_mutable}
    return ((op, pure[inputs_of(op)]) for op in ops if inputs_of(op) in pure)


@functools.cache
def outs_of(op: Operator) -> list[str]:
    return [p.name for p in private.schema(op).arguments if p.kwarg_only and p.alias_info]


def inputs_of(op: Operator) -> tuple[tuple[str, str], ...]:
    return tuple(entry for entry in private.parameter_types(op) if entry[0] not in outs_of(op))


def cured_kernel(kernel: Kernel, rules: Iterable[Rule]) -> Kernel:
    for rule in rules:
        kernel = functools.partial(remedy_of(rule), kernel, **rule.remedy.arguments)
    return kernel


def call_by_name(op: Operator, function: Function, given: Arguments) -> Any:
    parameters = private.schema(op).arguments
    arguments = [given[p.name] for p in parameters if not p.kwarg_only]
    return function(*arguments, **{p.name: given[p.name] for p in parameters if p.kwarg_only})


class GuardedKernel:
    def __init__(
        self,
        guard: Guard,
        stages: Stages,
        device: str,
        name: str,
        op: Operator,
        pure: Any,
        behind: Function,
        behind_pure: Function,
    ) -> None:
        self._guard, self._stages, self._device, self._name = guard, stages, device, name
        self._op, self._pure, self._behind, self._behind_pure = op, pure, behind, behind_pure
        self._outs = outs_of(op)
        named = [(r, p) for r in stages.of("kernels", device) for p in r.match if name in p.ops]
        screens = list({SCREENS[rule.remedy.name]: None for rule, _ in named})
        self.screen: Screen = functools.reduce(_either, screens)
        self._reads_data = any(_reads_data(pattern) for _, pattern in named)
        # To read a GPU's result would wait for it.
        self._needs_non_finite = device == "cpu" and all(
            _NON_FINITE in pattern.attrs for _, pattern in named
        )
        self._healthy: set[Any] = set()

    def run(self, keys: Any, *arguments: Any, **options: Any) -> Any:
        """Matching costs many times what a small kernel does, so most calls find a way round it."""
        result = self._finite_result(keys, arguments, options) if self._needs_non_finite else None
        if result is not None:
            return result
        signature = None if self._reads_data else signature_of(arguments, options)
        if signature not in self._healthy:
            given = named_arguments(self._op, arguments, options)
            given = {name: x for name, x in given.items() if name not in self._outs}
            rules = self._match(given)
            if cures := [rule for rule in rules if self._guard.fire(rule, device=self._device)]:
                return self._cured(cures, given, keys, arguments, options)
            if signature and not rules and len(self._healthy) < _MOST_SIGNATURES:
                self._healthy.add(signature)
        return self._behind(keys, *arguments, **options)

    def _finite_result(self, keys: Any, arguments: tuple[Any, ...], options: Arguments) -> Any:
        if self._op is self._pure:
            result = self._behind(keys, *arguments, **options)
            return result if cmath.isfinite(result.sum().item()) else None
        destination = options.get("out", arguments[0])
        try:
            result = self._behind_pure(keys, *arguments)
        except RuntimeError:
            return None  # the form that was called has its own words for this
        fits = result.dtype == destination.dtype and result.shape == destination.shape
        return destination.copy_(result) if fits and cmath.isfinite(result.sum().item()) else None

    @handlers_errors_pass()
    def _match(self, given: Arguments) -> list[Rule]:
        with fail_open(f"this call of {self._name}"):
            call = Call(self._name, given)
            return [rule for _, rule in self._stages.find("kernels", call, self._device)]
        return []

    @handlers_errors_pass()
    def _cured(
        self, rules: list[Rule], given: Arguments, keys: Any, arguments: Any, options: Arguments
    ) -> Any:
        behind = functools.partial(self._behind_pure, keys)
        kernel = cured_kernel(functools.partial(call_by_name, self._pure, behind), rules)
        try:
            result = kernel(given)
        except Exception as error:
            result = self._behind(keys, *arguments, **options)  # a bad call raises its own error
            warn_unguarded(f"this call of {self._name}", error)
            return result
        if self._op is self._pure:
            return result
        if len(self._outs) > 1:
            pairs = zip(self._outs, result, strict=True)
            return tuple(options[name].resize_(x.shape).copy_(x) for name, x in pairs)
        # The form that was called checks and resizes the destination, as ever.
        return self._behind(keys, *arguments, **options).copy_(result)


def _either(one: Screen, other: Screen) -> Screen:
    return lambda arguments, options: one(arguments, options) or other(arguments, options)


def _reads_data(pattern: Pattern) -> bool:
    return any(name in FROM_DATA for name, _ in pattern.attrs)


def signature_of(arguments: tuple[Any, ...], options: Arguments) -> tuple[Any, ...]:
    """All that a pattern can see of a call, but for its data."""
    parts: list[Any] = [*options]
    for x in (*arguments, *options.values()):
        if type(x) is list:
            parts.append(signature_of(tuple(x), {}) if x and type(x[0]) is not int else tuple(x))
        elif isinstance(x, torch.Tensor):
            parts.append((x.dtype, x.shape, x.stride(), x.is_conj() or x.is_neg()))
        else:
            parts.append(x)
    return tuple(parts)
