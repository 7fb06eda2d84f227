"""The self-check for the kernels of fused optimizers. Each parameter counts as a call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from safecast import _clock
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.eager import call_by_name
from safecast.frameworks.torch.guard.remedies.kernels import Arguments
from safecast.frameworks.torch.ir.calls import flattened, named_arguments
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.run.kernels import kind_of
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.run.snapshot import is_ordinary
from safecast.frameworks.torch.run.step_call import MOST_ELEMENTS, ROUTES, StepCall, share_of
from safecast.frameworks.torch.self_check.kernels import WatchedOp
from safecast.frameworks.torch.self_check.watch import KernelWatch, Kind, seconds_since
from safecast.frameworks.torch.vocabulary import FUSED_STEPS
from safecast.judge import RIGHT
from safecast.self_check.check import Variants

_BYTES_OF_AN_ELEMENT = 100
"""What a check goes through."""


def watched_steps(watch: KernelWatch) -> Iterator[WatchedStep]:
    ops = (op for name in FUSED_STEPS for op in private.overloads(name))
    return (WatchedStep(watch, "cpu", "CPU", op, op) for op in ops)


class WatchedStep(WatchedOp):
    def _call(self, kernel: Function, keys: Any, arguments: Any, options: Any) -> Any:
        watch, start = self._watch, _clock.now()
        if THREAD.is_checking_kernel or (THREAD.is_at_own_work and not self.is_convicted):
            return kernel(keys, *arguments, **options)
        if watch.gate.closed:
            watch.gate.wait()
        if len({len(x) for x in arguments if x}) != 1:  # for the kernel to refuse
            return kernel(keys, *arguments, **options)
        places: dict[Kind | None, list[int]] = defaultdict(list)
        for n, tensors in enumerate(zip(*filter(None, arguments), strict=True)):
            places[self._kind_of(tensors, options)].append(n)
        given, seconds = named_arguments(self._op, arguments, options), seconds_since(start)
        with self._checking():
            for kind, own in places.items():
                if kind and self._is_due(kind, own) and not kind.check.is_over:
                    self._judge_step(kind, share_of(given, [own[kind.checks % len(own)]]))
        routes = {n: kind.route for kind, own in places.items() if kind and kind.route for n in own}
        for kind in filter(None, places):
            kind.check.refuse_if_wrong()
        if others := [n for n in range(len(arguments[0])) if n not in routes]:
            call_by_name(self._op, lambda *x, **y: kernel(keys, *x, **y), share_of(given, others))
        with self._checking():
            for n, route in routes.items():
                StepCall(self._op, share_of(given, [n])).run(route)
        self.seconds += seconds
        watch.pay(seconds)
        return None

    def _find_kind(self, arguments: Any, options: Any) -> Kind | None:
        flags = (x for name, x in options.items() if name != "lr")
        key = tuple(map(kind_of, (*arguments, *flags)))
        if not (kind := self._kinds.get(key)):
            first = arguments[0]
            tensors = filter(torch.is_tensor, flattened([arguments, *options.values()]))
            has_route = (
                first.numel() and first.is_floating_point() and all(map(is_ordinary, tensors))
            )
            size = _BYTES_OF_AN_ELEMENT * min(first.numel(), MOST_ELEMENTS) if has_route else None
            kind = self._add_kind(key, self._name, size)
        return None if kind is None or kind.check.is_over else kind

    def _judge_step(self, kind: Kind, given: Arguments) -> None:
        call = StepCall(self._op, given)

        def use(route: str) -> None:
            kind.route = route

        with self._accounting(kind):
            cures = Variants(ROUTES, lambda route: call.judge(route) == RIGHT, use)
            kind.check.judge([lambda: call.judge(kind.route)], cures)
