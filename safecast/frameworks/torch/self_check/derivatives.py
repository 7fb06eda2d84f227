"""The self-check for autograd's formulas. It stands above autograd, and samples as for kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from safecast import _clock
from safecast._signals import handlers_errors_pass
from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.ir.calls import flattened
from safecast.frameworks.torch.private import Function, Operator
from safecast.frameworks.torch.run import derivative_ops
from safecast.frameworks.torch.run.derivative_call import DerivativeCall
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.run.written_out import FORMULAS
from safecast.frameworks.torch.self_check.kernels import WatchedOp
from safecast.frameworks.torch.self_check.watch import KernelWatch, Kind, seconds_since
from safecast.self_check.check import Variants


@dataclass(eq=False)
class Fault:
    unsent_report: Callable[[], object] | None
    """Until a derivative is taken. A program may ask for gradients, and never compute them."""
    route: str = ""
    outputs: Sequence[int] = ()

    def report(self) -> None:
        report, self.unsent_report = self.unsent_report, None
        if report:
            report()


def watched_derivatives(watch: KernelWatch) -> Iterator[WatchedOp]:
    return (WatchedDerivative(watch, op) for op in derivative_ops.watched_ops())


class WatchedDerivative(WatchedOp):
    layer = "derivative"

    def __init__(self, watch: KernelWatch, op: Operator) -> None:
        super().__init__(watch, "cpu", private_autograd.KEY, op, op)
        self._faults: dict[Kind, Fault] = {}

    def _call(self, kernel: Function, keys: Any, arguments: Any, options: Any) -> Any:
        if private_autograd.is_overridden(self._op):
            return (private_autograd.hidden_kernel(self._op) or kernel)(keys, *arguments, **options)
        if THREAD.is_checking_kernel:
            return kernel(keys, *arguments, **options)
        if self._watch.gate.closed:
            self._watch.gate.wait()
        start, found = _clock.now(), derivative_ops.mode_of(arguments)
        kind = found and self._kind_in_mode(arguments, options, *found)
        if found and kind and (kind in self._faults or self._is_due(kind, arguments)):
            kind.check.refuse_if_wrong()
            result = kernel(keys, *arguments, **options)
            with handlers_errors_pass():
                return self._mended(kind, result, arguments, options, *found)
        self.seconds += (seconds := seconds_since(start))
        self._watch.pay(seconds)
        return kernel(keys, *arguments, **options)

    def _kind_in_mode(self, arguments: Any, options: Any, mode: str, places: Any) -> Kind | None:
        if mode == "gradient" and self._name in FORMULAS:  # its backward kernel is checked
            return None
        key = derivative_ops.kind_of_call(arguments, options, mode, places)
        name, size = f"the {mode} of {self._name}", derivative_ops.bytes_for(arguments)
        kind = self._kinds.get(key) or self._add_kind(key, name, size)
        return None if kind is None or (kind.check.is_over and not kind.route) else kind

    def _mended(self, kind: Kind, result: Any, arguments: Any, options: Any, *how: Any) -> Any:
        call = DerivativeCall(self._op, arguments, options, *how)
        if kind not in self._faults:
            self._examine(kind, call, result)
        if not (fault := self._faults.get(kind)):
            return result
        if call.mode != "gradient":
            call.outputs = fault.outputs
            fault.report()
            return call.with_tangents(kind.route, result) if kind.route else result
        copies = [x.detach().clone() if torch.is_tensor(x) else x for x in arguments]
        call, results = DerivativeCall(self._op, copies, options, *how), flattened([result])
        call.outputs = fault.outputs
        shapes = {results[n].output_nr: results[n].shape for n in fault.outputs}
        node = results[fault.outputs[0]].grad_fn
        edges = [n for n, (edge, _) in enumerate(node.next_functions) if edge]
        node.register_hook(functools.partial(self._right_gradients, kind, call, shapes, edges))
        return result

    def _examine(self, kind: Kind, call: DerivativeCall, result: Any) -> None:
        check, verdict = kind.check, None
        with self._accounting(kind), check.charged(), check.or_unchecked():
            verdict, route = call.judge(result, self._watch.self_check.is_thorough)
        if verdict is None:
            return
        cure = Variants(
            [route], lambda _: True, functools.partial(setattr, kind, "route"), call.repeat
        )
        report = functools.partial(check.judge, [lambda: verdict], cure)
        if verdict.is_wrong:
            self._faults[kind], self.is_convicted = Fault(report, route, call.outputs), True
        else:
            report()

    def _right_gradients(
        self, kind: Kind, call: DerivativeCall, shapes: Any, edges: Any, own: Any, given: Any
    ) -> tuple[Any, ...] | None:
        """A hook of the op's node. It replaces the gradients wherever the route's are finite."""
        self._faults[kind].report()
        kind.check.refuse_if_wrong()
        if not kind.route or all(x is None for x in given):
            return None
        like, found = next(x for x in given if x is not None), list(own)
        cotangents = [
            like.new_zeros(x) if given[n] is None else given[n] for n, x in shapes.items()
        ]
        with self._pausing():
            gradients = call.gradients(kind.route, cotangents, [own[n] for n in edges])
        for n, right in zip(edges, gradients, strict=True):
            if (ours := own[n]) is not None:
                # The first term is zero, and keeps the way to a second derivative open.
                mended = (ours - ours.detach()).nan_to_num(0) + right.to(ours.dtype)
                found[n] = torch.where(right.isfinite(), mended, ours)
        return tuple(found)


private.never_compile(WatchedDerivative._right_gradients)
