"""Runs in a sandbox: what the guard would see of a case, as matches and as patterns."""

from __future__ import annotations

import contextlib
import math
import pickle
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.graph_capture import graphs_seen
from safecast.frameworks.torch.guard.stages import is_matched_in
from safecast.frameworks.torch.ir.aten_graph import AtenGraph
from safecast.frameworks.torch.ir.calls import Call, named_arguments, op_name
from safecast.frameworks.torch.ir.source_graph import SourceGraph
from safecast.frameworks.torch.run import compiler
from safecast.frameworks.torch.run.observing import observe
from safecast.frameworks.torch.run.program import TorchCase
from safecast.frameworks.torch.vocabulary import ARGUMENTS, OPS, VOCABULARY
from safecast.table import Rule
from safecast.table.graph import UNKNOWN, GraphView
from safecast.table.match import Matcher
from safecast.table.vocabulary import DTYPES

Pattern = dict[str, Any]
_TELL_NOTHING = {
    "weight",
    "stores",
    "finite",
    "channels",
    "memory_budget",
    "origin",
    "equal_strides",
}
_KEPT_CASES = 4
_seen: dict[int, list[GraphView]] = {}


class KernelCalls(private.DispatchMode):  # type: ignore[misc]
    def __init__(self, stop_at: str | None = None) -> None:
        """The op `stop_at` is noted but not run, and raises."""
        super().__init__()
        self._stop_at = stop_at
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = named_arguments(op, args, kwargs or {})
        if private.schema(op).is_mutable:  # it is about to overwrite what patterns read
            given = private.tree_map(_copied, given)
        self.calls.append(Call(op_name(op).removesuffix("_"), given))
        if op_name(op) == self._stop_at:
            raise InterruptedError
        return op(*args, **(kwargs or {}))


def _copied(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


def _graphs(case: TorchCase) -> list[GraphView]:
    if (key := hash(pickle.dumps(case))) not in _seen:
        if len(_seen) == _KEPT_CASES:
            del _seen[next(iter(_seen))]
        _seen[key] = _watched(case)
    return _seen[key]


def _watched(case: TorchCase) -> list[GraphView]:
    with compiler.surroundings(case.program):
        if not case.program.is_compiled:
            return list(_eager_calls(case))
        return graphs_seen(lambda: _run(compiler.compiled(case), case), _eager_ops(case))


def _run(function: Any, case: TorchCase) -> None:
    with contextlib.suppress(Exception):  # what was seen before a compile error counts
        observe(function, compiler.snapshot_of(case), "made up")


def _eager_calls(case: TorchCase) -> list[Call]:
    program = case.program
    is_one_kernel = not program.is_compiled and len(program.steps) == 1
    eager = KernelCalls(program.steps[0].op if is_one_kernel else None)  # it may be fatal
    function, snapshot = compiler.function_of(program), compiler.snapshot_of(case)
    with contextlib.suppress(Exception):
        observe(function, snapshot, "made up", within=eager)
    return eager.calls


def _eager_ops(case: TorchCase) -> list[str]:
    return sorted({call.op for call in _eager_calls(case)})


def _stage(graph: GraphView) -> str:
    if isinstance(graph, Call):
        return "whole" if private.is_traced(graph.tensors) else "kernels"
    if isinstance(graph, SourceGraph):
        return "source"
    return "graph" if isinstance(graph, AtenGraph) else "loops"


def matched(graphs: Sequence[GraphView], rules: Sequence[Rule]) -> list[str]:
    found: set[str] = set()
    for stage in {*map(_stage, graphs)}:
        matcher = Matcher(rule for rule in rules if is_matched_in(rule, stage))
        own = (graph for graph in graphs if _stage(graph) == stage)
        found.update(rule.id for graph in own for _, rule in matcher.find(graph))
    return [rule.id for rule in rules if rule.id in found]


def matching(case: TorchCase, rules: Sequence[Rule]) -> list[str]:
    return matched(_graphs(case), rules)


def candidates(case: TorchCase) -> list[tuple[str, str, list[Pattern]]]:
    """For each op, the last first: its stage, its name, and patterns from narrow to wide."""
    found = []
    for graph in _graphs(case):
        for op in reversed(list(graph.ops)):
            name = graph.name(op)
            if re.fullmatch(r"[a-z0-9_]+", name) and name != "getitem":
                patterns = [*{repr(p): p for p in _patterns(graph, op)}.values()]
                if (entry := (_stage(graph), name, patterns)) not in found:
                    found.append(entry)
    if case.program.is_compiled:  # the ops that the tracer takes apart before any stage sees them
        found += [("eager", name, []) for name in _eager_ops(case)]
    return found


def _word(name: str) -> str:
    return name if name in OPS else VOCABULARY.any_op_prefix + name


def _patterns(graph: GraphView, op: Any) -> Iterator[Pattern]:
    bare: Pattern = {"op": _word(graph.name(op))}
    dtype = graph.type_of(graph.results(op)[0]).dtype
    typed = {**bare, "dtype": dtype} if dtype in DTYPES else bare
    attributes = dict(_attributes(graph, op))
    described = {**typed, "attrs": attributes} if attributes else typed
    operands = [_operand(graph, value) for value in graph.operands(op)[:3]]
    if any(operands):
        yield {**described, "operands": operands}
    yield from (described, typed, bare)


def _operand(graph: GraphView, value: Any) -> Pattern:
    if (producer := graph.producer(value)) is not None:
        return {"op": _word(graph.name(producer).lower())}
    dtype = graph.type_of(value).dtype
    return {"dtype": dtype} if dtype in DTYPES else {}


def _attributes(graph: GraphView, op: Any) -> Iterator[tuple[str, Any]]:
    for name, spec in VOCABULARY.attrs.items():
        if name in _TELL_NOTHING or (spec.ops and graph.name(op) not in spec.ops):
            continue
        try:
            values = [x for x in graph.attribute(op, name) if x != UNKNOWN]
        except Exception:  # it is defined only for the ops that rules ask it of
            continue
        if not values or (values in (["false"], ["plain"]) and not spec.ops):
            continue
        if name in ("magnitude", "quotient"):
            if isinstance(size := values[0], float) and 50 < size < math.inf:
                yield name, f">{size / 2:.0e}"
        elif all(isinstance(x, str) and x != "plain" for x in values):
            yield name, values[0] == "true" if values[0] in ("true", "false") else values[0]
        elif isinstance(n := values[0], float) and n.is_integer() and (name in ARGUMENTS or n > 1):
            yield name, int(n)
