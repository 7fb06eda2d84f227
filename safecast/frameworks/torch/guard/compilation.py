"""What the guard finds and decides while one of Dynamo's graphs is compiled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from safecast._events import warn_unguarded
from safecast.adapter import Guard, Where
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.opaque_ops import OpaqueOp
from safecast.frameworks.torch.guard.stages import EAGER_STAGES, Stages, active_rules, remedy_of
from safecast.frameworks.torch.ir.fx_view import (
    FxView,
    graph_modules,
    line_of,
    node_name,
)
from safecast.frameworks.torch.private import Operator
from safecast.table import Rule
from safecast.table.graph import GraphView

GRAPH = "this graph of torch.compile"
CURRENT: ContextVar[Compilation | None] = ContextVar("safecast.torch", default=None)


class Match(NamedTuple):
    rule: str
    site: int
    """A position among the nodes of Dynamo's graph, or -1. Compiled code is cached by its graph,
    so the line that it once came from may since have moved, or be in another file."""


@dataclass(eq=False)
class Compilation:
    guard: Guard
    stages: Stages
    module: GraphModule
    cures: bool
    users_options: Mapping[str, Any]
    devices: Sequence[str]
    """Where its ops run, with the CPU last."""
    matches: set[Match] = field(default_factory=set)
    opaque_ops: set[OpaqueOp] = field(default_factory=set)
    is_tracing: bool = True
    """False while passes run, since they trace their own patterns."""
    has_returned: bool = False
    """The backward graph is compiled later, when it is first needed."""
    leaves_uncompiled: bool = False
    overlapping: list[int] = field(default_factory=list)
    """The positions of the inputs whose overlap each call must check."""
    attached: dict[int, int] = field(default_factory=dict)
    """By the position of a result, that of the input whose memory it must share."""
    saves_random: bool = False
    kept_whole: set[Any] = field(default_factory=set)
    settings: list[Callable[[], Any]] = field(default_factory=list)
    """Each gives a context in which the graph is to be compiled."""
    options: dict[str, Any] = field(default_factory=dict)
    _reported: set[Match] = field(default_factory=set)

    def __post_init__(self) -> None:
        nodes = (node for part in graph_modules(self.module) for node in part.graph.nodes)
        self._traces = [node.meta.get("stack_trace") for node in nodes]
        self.kernels: Stages | None = None
        """The rules of the eager stages, if the code will call kernels past the dispatcher."""
        if private.inductor_option("cpp_wrapper", self.users_options) or private.is_ahead_of_time():
            self.kernels = Stages(self.guard, active_rules(self.guard), EAGER_STAGES)
        prints = (stages.fingerprint for stages in (self.stages, self.kernels) if stages)
        kind = "cured" if self.cures else "bare"
        self.tag = f"{torch.compiler.config.cache_key_tag}+safecast-{'-'.join(prints)}-{kind}"

    @contextlib.contextmanager
    def fail_open(self, what: str = GRAPH) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stages.has_failed = True
            warn_unguarded(what, error)

    @contextlib.contextmanager
    def running(self, *, is_tracing: bool) -> Iterator[None]:
        token, before = CURRENT.set(self), self.is_tracing
        self.is_tracing = is_tracing
        try:
            yield
        finally:
            self.is_tracing = before
            CURRENT.reset(token)

    def find(
        self, stage: str, graph: GraphView, trace: Callable[[Any], Any], device: str = "cpu"
    ) -> list[Any]:
        """Notes the graph's matches, and gives those to cure: (op, rule). `trace` is of an op."""
        stages = self.kernels if self.kernels and stage in EAGER_STAGES else self.stages
        matches = stages.find(stage, graph, device)
        for op, rule in matches:
            self.matches.add(Match(rule.id, self._sites.get(trace(op), -1)))
        return matches if self.cures else []

    def find_in(self, stage: str, view: Callable[[], FxView]) -> list[Any]:
        """As `find`, for an FX graph. Nothing, if the guard fails on it."""
        with self.fail_open():
            return self.find(stage, view(), lambda node: node.meta.get("stack_trace"))
        return []

    def refuse(self, advice: str, rule: Rule | None = None) -> None:
        """Raises KnownFaultError at the first match, of that rule if one is given."""
        found = min(x for x in self.matches if rule is None or x.rule == rule.id)
        rule = next(rule for rule in self._rules if rule.id == found.rule)
        self.guard.refuse(rule, advice, self._lines([found.site])[0])

    def cure(self, rule: Rule, *subject: Any) -> Any:
        return remedy_of(rule)(self, *subject, **rule.remedy.arguments)

    @functools.cached_property
    def run_uncompiled(self) -> Callable[..., Any]:
        """Dynamo's graph, op by op. Its mark of a checkpoint is meant for tracing, and if run would
        draw other random numbers in the backward pass. So the real one takes its place."""
        for part in graph_modules(self.module):
            marks = [x for x in part.graph.nodes if node_name(x) == "tag_activation_checkpoint"]
            for node in marks:
                private.retarget(node, checkpoint)
                node.kwargs = {**node.kwargs, "use_reentrant": False}
            if marks:
                part.recompile()
        forward: Callable[..., Any] = self.module.forward
        return forward

    def opaque(self, op: Operator, arguments: Any, options: Any, *, to_kernel: bool) -> Any:
        opaque = OpaqueOp.of(op, arguments, options, to_kernel=to_kernel)
        self.opaque_ops.add(opaque)
        return opaque.define()

    def record(self) -> Mapping[str, list[tuple[Any, ...]]]:
        """To be cached with the code, since nothing is traced when that is loaded."""
        return {
            "matches": sorted(map(tuple, self.matches)),
            "opaque_ops": sorted(map(tuple, self.opaque_ops)),
        }

    def replay(self, record: Mapping[str, list[tuple[Any, ...]]]) -> None:
        self.matches.update(Match(*match) for match in record["matches"])
        for opaque in record["opaque_ops"]:
            OpaqueOp(*opaque).define()  # compiled autograd traces the stored backward graph

    def report(self) -> None:
        """Fires each rule that has new matches, which may warn or raise."""
        new, self._reported = sorted(self.matches - self._reported), set(self.matches)
        for rule in self._rules:
            if sites := [match.site for match in new if match.rule == rule.id]:
                self.guard.fire(rule, *self._lines(sites), device=self.devices[0])

    def last_line(self) -> str | None:
        return line_of(next(filter(None, reversed(self._traces)), None))

    def _lines(self, sites: list[int]) -> list[Where]:
        known = [self._traces[site] for site in sites if 0 <= site < len(self._traces)]
        return [functools.partial(line_of, trace) for trace in known] or [self.last_line]

    @property
    def _rules(self) -> list[Rule]:
        return list(dict.fromkeys(self.stages.rules + (self.kernels.rules if self.kernels else ())))

    @functools.cached_property
    def _sites(self) -> dict[str, int]:
        return {trace: n for n, trace in reversed(list(enumerate(self._traces))) if trace}
