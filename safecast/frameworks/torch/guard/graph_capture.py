"""Collects the graphs that the hook shows to the matcher while a function runs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from safecast import table
from safecast.adapter import Where, adapters, vocabularies
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard import hook
from safecast.frameworks.torch.guard.stages import stage_of
from safecast.frameworks.torch.ir.calls import Call
from safecast.frameworks.torch.ir.fx_view import FxView
from safecast.frameworks.torch.vocabulary import OPS, WIDENED
from safecast.host import detect, target_device
from safecast.table import Facts, Pattern, Rule
from safecast.table.graph import GraphView
from safecast.table.match import Matcher


def graphs_seen(function: Callable[[], object], more_ops: Iterable[str] = ()) -> list[GraphView]:
    watcher = _WatchingGuard(more_ops)
    detach = hook.attach(watcher)
    try:
        with private.inductor_settings({"fx_graph_cache": False}), private.no_autograd_cache():
            function()
    finally:
        detach()
    return watcher.graphs


class _WatchingGuard:
    """A guard that applies only the cures without which a probe might end the process."""

    cures = True

    def __init__(self, more_ops: Iterable[str]) -> None:
        self._ops = (*OPS, *more_ops)
        self.devices = (target_device(),)
        self.graphs: list[GraphView] = []
        shipped = table.load(vocabularies()).of("torch")
        self._rules = tuple(
            rule
            for rule in shipped
            if rule.can_be_probed_on(target_device())
            and (
                stage_of(rule) in ("calls", "kernels", "loops")
                or any(probe.get("corrupts_memory") for probe in rule.probes)
            )
        )

    def facts(self, device: str = "cpu") -> Facts:
        framework = adapters()["torch"]
        return framework.describe(detect(), framework.installed_version() or "0")

    def active_rules(self, facts: Facts) -> tuple[Rule, ...]:
        """Two of them match nothing, and only name ops, so that the hook looks at those."""
        by_remedy = {"fallback": self._ops, "widen": WIDENED}
        return self._rules + tuple(
            dataclasses.replace(
                self._rules[0],
                id=f"watch-{remedy}",
                match=(Pattern(frozenset(ops), frozenset({"none"})),),
                remedy=dataclasses.replace(self._rules[0].remedy, name=remedy, arguments={}),
            )
            for remedy, ops in by_remedy.items()
        )

    def matcher(self, rules: Iterable[Rule]) -> Matcher:
        return _Noting(rules, self.graphs)

    def fire(self, rule: Rule, *sites: Where | None, device: str = "cpu") -> bool:
        return True

    def refuse(self, rule: Rule, advice: str, where: Where | None) -> None:
        raise NotImplementedError(advice)


class _Noting(Matcher):
    def __init__(self, rules: Iterable[Rule], graphs: list[GraphView]) -> None:
        super().__init__(rules)
        self._graphs = graphs

    def find(self, graph: GraphView) -> list[tuple[Any, Rule]]:
        kept = graph
        if isinstance(graph, FxView):  # passes will change it
            kept = type(graph)(copy.deepcopy(graph.graph))
        elif isinstance(graph, Call) and any(type(x) is torch.Tensor for x in graph.tensors):
            kept = Call(graph.op, {k: _frozen(x) for k, x in graph.arguments.items()})
        self._graphs.append(kept)
        return super().find(graph)


def _frozen(argument: Any) -> Any:
    """A call in place is about to overwrite what patterns read."""
    return argument.clone() if torch.is_tensor(argument) else argument
