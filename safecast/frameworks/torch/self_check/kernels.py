"""The self-check for eager and library kernels, which compiled and uncompiled runs share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from safecast import _clock
from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER, as_tensor_beside, takes_numbers
from safecast.frameworks.torch.guard.eager import forms_of, outs_of, signature_of
from safecast.frameworks.torch.ir.calls import (
    flattened,
    may_overlap_itself,
    named_arguments,
    op_name,
)
from safecast.frameworks.torch.private import Function, Operator
from safecast.frameworks.torch.run import kernel_call
from safecast.frameworks.torch.run.kernel_call import KernelCall
from safecast.frameworks.torch.run.kernel_ops import IN_PLACE, ON_CUDA, WATCHED
from safecast.frameworks.torch.run.kernels import kind_of
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.run.snapshot import address, written_by
from safecast.frameworks.torch.self_check.watch import KernelWatch, Kind, Watched, seconds_since
from safecast.judge import RIGHT
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import Variants

_MOST_SIGNATURES = 1024
"""For each op."""


def watched_kernels(watch: KernelWatch) -> Iterator[WatchedOp]:
    for device in filter(private.key_of, watch.self_check.guard.devices):
        names = *WATCHED, *ON_CUDA * (device == "cuda")
        forms = [pair for name in names for pair in forms_of(name, device.upper())]
        forms += [(private.overloads(f"{x}_")[0], private.overloads(x)[0]) for x in IN_PLACE]
        own = (pair for pair in forms if private.has_own_kernel(pair[0]))
        yield from (WatchedOp(watch, device, device.upper(), *pair) for pair in own)


class WatchedOp(Watched):
    """The kernel at the dispatch key `key`. `pure` is the op's form that returns new tensors."""

    def __init__(
        self, watch: KernelWatch, device: str, key: str, op: Operator, pure: Operator
    ) -> None:
        super().__init__(watch, device)
        self._op, self._pure, self._name, self._key = op, pure, op_name(pure), key
        self._by_signature: dict[Any, Kind | None] = {}
        self._takes_numbers = takes_numbers(op)

    def _turn(self, is_in_sight: bool) -> None:
        DISPATCHER.watch((self._op, self._key), self._call if is_in_sight else None)

    def _call(self, kernel: Function, keys: Any, arguments: Any, options: Any) -> Any:
        watch, start = self._watch, _clock.now()
        if THREAD.is_checking_kernel or (THREAD.is_at_own_work and not self.is_convicted):
            return kernel(keys, *arguments, **options)
        if watch.gate.closed:
            watch.gate.wait()
        if (kind := self._kind_of(arguments, options)) is None:
            seconds, result = seconds_since(start), kernel(keys, *arguments, **options)
        elif kind.route or kind.check.program.verdict == "wrong" or self._is_due(kind, arguments):
            return self._checked(kind, kernel, keys, arguments, options)
        else:
            seconds = seconds_since(start)
            result, start = kernel(keys, *arguments, **options), _clock.now()
            if self._op is self._pure and kind.lookout.sees_in(result) and not BUDGET.is_paused:
                with self._checking():
                    self._judge(kind, self._call_of(arguments, options), result)
                watch.wake()
            else:
                seconds += _clock.now() - start
        self.seconds += seconds
        watch.pay(seconds)
        return result

    def _kind_of(self, arguments: Any, options: Any) -> Kind | None:
        signature = signature_of(arguments, options)
        if signature not in self._by_signature:
            if len(self._by_signature) >= _MOST_SIGNATURES:
                self._by_signature.clear()
            self._by_signature[signature] = self._find_kind(arguments, options)
        return self._by_signature.get(signature)

    def _find_kind(self, arguments: Any, options: Any) -> Kind | None:
        given = self._inputs(arguments, options)
        # A reference computes on a copy, in which a write no longer shows in other elements.
        is_shared = any(map(may_overlap_itself, written_by(self._op, arguments, options)))
        outs = self._strided_outs(options)
        key = is_shared, *outs, *map(kind_of, flattened(given.values()))
        if not (kind := self._kinds.get(key)):
            has_route = not is_shared and kernel_call.has_route(self._name, given | outs)
            size = kernel_call.bytes_for(self._name, given) if has_route else None
            kind = self._add_kind(key, self._name, size)
        return None if kind is None or kind.check.is_over else kind

    def _checked(
        self, kind: Kind, kernel: Function, keys: Any, arguments: Any, options: Any
    ) -> Any:
        kind.check.refuse_if_wrong()
        call = None
        # A copy of an operand may find no memory, which must not stop a call that may be right.
        with (
            self._checking(),
            contextlib.nullcontext() if kind.route else kind.check.or_unchecked(),
        ):
            call = self._call_of(arguments, options)
        result = kernel(keys, *arguments, **options)
        if call is None:
            return result
        with self._checking():
            if kind.route:
                call.heal(result, kind.route)
            elif not kind.check.is_over:
                self._judge(kind, call, result)
            kind.lookout.sees_in(result)
        return result

    def _call_of(self, arguments: Any, options: Any) -> KernelCall:
        given = self._inputs(arguments, options)
        if self._op is not self._pure:
            written = {address(x) for x in written_by(self._op, arguments, options)}
            overlaps = (
                name for name, x in given.items() if torch.is_tensor(x) and address(x) in written
            )
            given |= {name: given[name].clone() for name in overlaps}
        return KernelCall(self._pure, given, self._strided_outs(options).values())

    def _strided_outs(self, options: Any) -> dict[str, Any]:
        outs = {name: options[name] for name in outs_of(self._op)}
        return {name: x for name, x in outs.items() if not x.is_contiguous()}

    def _inputs(self, arguments: Any, options: Any) -> dict[str, Any]:
        given, outs = named_arguments(self._op, arguments, options), outs_of(self._op)
        if self._takes_numbers:
            for name, other in (("self", "other"), ("other", "self")):
                if not torch.is_tensor(given[name]):
                    given[name] = as_tensor_beside(given[name], given[other])
        if outs and self._name in kernel_call.IN_RESULT_TYPE:
            given["dtype"] = given["dtype"] or given["out"].dtype
        return {name: x for name, x in given.items() if name not in outs}

    def _judge(self, kind: Kind, call: KernelCall, result: Any) -> None:
        devices.wait_for(call.device)  # earlier work, which the budget need not pay for
        results, is_thorough = flattened([result]), self._watch.self_check.is_thorough

        def is_right(route: str) -> bool:
            return route == kernel_call.EXACT or call.judge(call.results_by(route), True) == RIGHT

        def use(route: str) -> None:
            kind.route = route
            call.heal(result, route)

        with self._accounting(kind):
            cures = Variants(call.routes, is_right, use, call.results_by)
            kind.check.judge(
                [lambda: call.judge(results, is_thorough)],
                cures,
                repeats=lambda: self._op is not self._pure or call.repeats(results),
            )
