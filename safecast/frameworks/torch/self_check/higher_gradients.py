"""The self-check for gradients of gradients. It reads the graph as `create_graph=True` begins,
so a program that takes none pays nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from safecast import _clock
from safecast._events import fail_open
from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.run import higher_gradients
from safecast.frameworks.torch.run.derivative_routes import PARTS
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.run.saved_call import SavedCall, saved_call, saved_calls
from safecast.frameworks.torch.self_check.derivatives import Fault
from safecast.frameworks.torch.self_check.watch import KernelWatch, Kind, Watched
from safecast.self_check.check import Variants

_HOOKED = "safecast"


class WatchedHigherGradients(Watched):
    layer = "derivative"

    def __init__(self, watch: KernelWatch) -> None:
        super().__init__(watch, "cpu")
        self._faults: dict[Kind, Fault] = {}
        self._undo: Callable[[], None] = lambda: None

    def _turn(self, is_in_sight: bool) -> None:
        self._undo()
        if is_in_sight:
            self._undo = private_autograd.before_graph_of_gradients(
                self._look, private.never_compile
            )

    def _look(self, outputs: Sequence[Any]) -> None:
        if THREAD.is_checking_kernel or THREAD.is_at_own_work:
            return
        if not private_autograd.CAN_READ_SAVED:
            reason = "each gradient of a gradient", "that takes torch 2.10"
            self._watch.self_check.count_unchecked(*reason, layer="kernel")
            return
        start, found = _clock.now(), []
        with self._checking(), fail_open("the check of higher gradients"):
            found = [(node, call, self._kind_of(call)) for node, call in saved_calls(outputs)]
        self.seconds += (seconds := _clock.now() - start)
        for _, call, kind in found:
            if kind and kind not in self._faults and self._is_due(kind, ()):
                with self._pausing():
                    self._examine(kind, call)
        for node, _, kind in found:
            if kind and kind in self._faults and _HOOKED not in node.metadata:
                node.register_hook(functools.partial(self._hook, kind))
                node.metadata[_HOOKED] = True
        self._watch.pay(seconds)

    def _kind_of(self, call: SavedCall) -> Kind | None:
        kind = self._kinds.get(key := call.kind)
        kind = kind or self._add_kind(key, call.name, higher_gradients.bytes_for(call))
        return None if kind is None or (kind.check.is_over and kind not in self._faults) else kind

    def _examine(self, kind: Kind, call: SavedCall) -> None:
        check, verdict = kind.check, None
        with self._accounting(kind), check.charged(), check.or_unchecked():
            verdict = higher_gradients.judge(call, self._watch.self_check.is_thorough)
        if verdict is None:
            return
        cure = Variants([PARTS], lambda _: True, functools.partial(setattr, kind, "route"))
        report = functools.partial(check.judge, [lambda: verdict], cure)
        if verdict.is_wrong:
            self._faults[kind], self.is_convicted = Fault(report), True
        else:
            report()

    def _hook(self, kind: Kind, own: Any, given: Any) -> tuple[Any, ...] | None:
        if not (torch.is_grad_enabled() and private_autograd.is_plain(given)):
            return None
        with self._checking():
            call = saved_call(private_autograd.running_node())
        choose = functools.partial(self._choose, kind)
        return higher_gradients.rerouted(call, own, given, choose) if call else None

    def _choose(self, kind: Kind, by_parts: Callable[[], Any]) -> Any:
        self._faults[kind].report()
        kind.check.refuse_if_wrong()
        with self._pausing():
            return by_parts() if kind.route else None


private.never_compile(WatchedHigherGradients._hook)
