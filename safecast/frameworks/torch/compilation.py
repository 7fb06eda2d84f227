"""What the guard finds and decides while one of Dynamo's graphs is compiled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from safecast.frameworks import Guard
from safecast.frameworks.torch.fx_view import graph_modules, line_of
from safecast.frameworks.torch.stages import Stages, remedy_of
from safecast.frameworks.torch.twins import Twin
from safecast.table import Rule
from safecast.table.graph import GraphView

CURRENT: ContextVar[Compilation | None] = ContextVar("safecast.torch", default=None)


class Sighting(NamedTuple):
    rule: str
    site: int
    """A position among the nodes of Dynamo's graph, or -1. Compiled code is cached by its graph,
    so the line that it once came from may since have moved, or be in another file."""


@dataclass(eq=False)
class Compilation:
    guard: Guard
    stages: Stages
    module: Any
    cures: bool
    findings: set[Sighting] = field(default_factory=set)
    twins: set[Twin] = field(default_factory=set)
    is_tracing: bool = True
    """False while passes run, since they trace their own patterns."""
    has_returned: bool = False
    """The backward graph is compiled later, when it is first needed."""
    leaves_uncompiled: bool = False
    overlapping: list[int] = field(default_factory=list)
    """The positions of the inputs whose overlap each call must check."""
    saves_random: bool = False
    kept_whole: set[Any] = field(default_factory=set)
    settings: list[Callable[[], Any]] = field(default_factory=list)
    """Each gives a context in which the graph is to be compiled."""
    options: dict[str, Any] = field(default_factory=dict)
    _reported: set[Sighting] = field(default_factory=set)

    def __post_init__(self) -> None:
        nodes = (node for part in graph_modules(self.module) for node in part.graph.nodes)
        self._traces = [node.meta.get("stack_trace") for node in nodes]
        kind = "cured" if self.cures else "bare"
        self.tag = (
            f"{torch.compiler.config.cache_key_tag}+safecast-{self.stages.fingerprint}-{kind}"
        )

    @contextlib.contextmanager
    def running(self, *, is_tracing: bool) -> Iterator[None]:
        token, before = CURRENT.set(self), self.is_tracing
        self.is_tracing = is_tracing
        try:
            yield
        finally:
            self.is_tracing = before
            CURRENT.reset(token)

    def find(self, stage: str, graph: GraphView, trace: Callable[[Any], Any]) -> list[Any]:
        """Notes the graph's matches, and gives those to cure: (op, rule). `trace` is of an op."""
        matches = self.stages[stage].find(graph)
        for op, rule in matches:
            self.findings.add(Sighting(rule.id, self._sites.get(trace(op), -1)))
        return matches if self.cures else []

    def cure(self, rule: Rule, *subject: Any) -> Any:
        return remedy_of(rule)(self, *subject, **rule.remedy.arguments)

    def twin(self, op: Any, arguments: Any, options: Any, *, to_kernel: bool) -> Any:
        twin = Twin.of(op, arguments, options, to_kernel=to_kernel)
        self.twins.add(twin)
        return twin.define()

    def record(self) -> Mapping[str, list[tuple[Any, ...]]]:
        """To be cached with the code, since nothing is traced when that is loaded."""
        return {
            "findings": sorted(map(tuple, self.findings)),
            "twins": sorted(map(tuple, self.twins)),
        }

    def replay(self, record: Mapping[str, list[tuple[Any, ...]]]) -> None:
        self.findings.update(Sighting(*finding) for finding in record["findings"])
        for twin in record["twins"]:
            Twin(*twin).define()  # compiled autograd traces the stored backward graph

    def report(self) -> None:
        """Fires each rule that has new findings, which may warn or raise."""
        new, self._reported = sorted(self.findings - self._reported), set(self.findings)
        for rule in self.stages.rules:
            if sites := [finding.site for finding in new if finding.rule == rule.id]:
                known = [site for site in sites if 0 <= site < len(self._traces)]
                traces = [self._traces[site] for site in known] or [self._last_trace]
                self.guard.fire(rule, *(functools.partial(line_of, trace) for trace in traces))

    @functools.cached_property
    def _sites(self) -> dict[str, int]:
        return {trace: n for n, trace in reversed(list(enumerate(self._traces))) if trace}

    @property
    def _last_trace(self) -> str | None:
        return next(filter(None, reversed(self._traces)), None)
