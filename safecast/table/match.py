"""Finds the ops of a graph that rules' patterns describe, in time linear in the graph."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from safecast.table.graph import UNKNOWN, GraphView
from safecast.table.model import DYNAMIC, Pattern, Rule, TensorType
from safecast.table.ranges import Range

Types = tuple[TensorType, ...]


def patterns_of(rule: Rule) -> list[Pattern]:
    """The rule's patterns, each with the preconditions of its remedy."""
    needs = rule.remedy.preconditions
    return [replace(p, attrs=p.attrs + needs) if needs else p for p in rule.match]


class Matcher:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        self._by_op: dict[str, list[tuple[Rule, Pattern]]] = {}
        for rule in self.rules:
            for pattern in patterns_of(rule):
                for op in pattern.ops:
                    self._by_op.setdefault(op, []).append((rule, pattern))
        # Programs repeat few signatures, so a long table costs little more than a short one.
        self._for_results = functools.lru_cache(maxsize=2048)(self._fitting_results)
        self._for_signature = functools.lru_cache(maxsize=2048)(self._fitting_signature)

    def find(self, graph: GraphView) -> list[tuple[Any, Rule]]:
        """Each (op, rule) once, in the order of the ops and then of the rules."""
        search = Search(graph)
        matches: dict[tuple[Any, Rule], None] = {}
        for op in graph.ops if self.rules else ():
            if (name := graph.name(op)) not in self._by_op:
                continue
            results = tuple(map(graph.type_of, graph.results(op)))
            if not self._for_results(name, results):
                continue
            operands = tuple(map(graph.type_of, graph.operands(op)))
            for rule, pattern in self._for_signature(name, results, operands):
                if search.op_fits(op, pattern):
                    matches[op, rule] = None
        return list(matches)

    def _fitting_results(self, name: str, results: Types) -> list[tuple[Rule, Pattern]]:
        entries, results = self._by_op[name], results or (TensorType("", ()),)
        return [(r, p) for r, p in entries if any(type_fits(result, p) for result in results)]

    def _fitting_signature(
        self, name: str, results: Types, operands: Types
    ) -> list[tuple[Rule, Pattern]]:
        return [
            (rule, pattern)
            for rule, pattern in self._for_results(name, results)
            if all(
                inner.through or _elements_fit(operand, inner)
                for operand, inner in zip(operands, pattern.operands, strict=False)
            )
        ]


def type_fits(tensor: TensorType, pattern: Pattern) -> bool:
    return _elements_fit(tensor, pattern) and (
        pattern.rank is None or len(tensor.shape) in pattern.rank
    )


def _elements_fit(tensor: TensorType, pattern: Pattern) -> bool:
    return (not pattern.dtypes or tensor.dtype in pattern.dtypes) and (
        pattern.size is None or tensor.size == DYNAMIC or tensor.size in pattern.size
    )


def passes(attribute: Iterable[float | str], test: Range | frozenset[str]) -> bool:
    if isinstance(test, Range):
        return any(item == UNKNOWN if isinstance(item, str) else item in test for item in attribute)
    return any(item == UNKNOWN or item in test for item in attribute)


class Search:
    """Tests patterns on one graph, and remembers what it has seen."""

    def __init__(self, graph: GraphView) -> None:
        self._graph = graph
        self._verdicts: dict[Pattern, dict[Any, bool]] = defaultdict(dict)
        self._feeders: dict[Pattern, set[Any]] = {}

    def op_fits(self, op: Any, pattern: Pattern) -> bool:
        """Tests all but the op's name and result type."""
        if pattern.feeds in self._feeders and not self.feeds(op, pattern.feeds):
            return False  # the dearest test, but the cheapest once it has been made
        for name, test in pattern.attrs:
            if not passes(self._graph.attribute(op, name), test):
                return False
        operands = self._graph.operands(op)
        if len(operands) < len(pattern.operands):
            return False
        if not all(map(self.is_fed_by, operands, pattern.operands)):
            return False
        inner = pattern.any_operand
        if inner and not any(self.is_fed_by(operand, inner) for operand in operands):
            return False
        return pattern.feeds is None or self.feeds(op, pattern.feeds)

    def feeds(self, op: Any, pattern: Pattern) -> bool:
        """True if `op` reaches an op that fits, directly or by the ops it may look through."""
        graph = self._graph
        if pattern not in self._feeders:
            found = self._feeders[pattern] = set()
            pending = [
                operand
                for user in graph.ops
                if _is_named(graph.name(user), pattern)
                and any(type_fits(graph.type_of(r), pattern) for r in graph.results(user))
                and self.op_fits(user, pattern)
                for operand in graph.operands(user)
            ]
            while pending:
                if (value := pending.pop()) not in found:
                    found.add(value)
                    pending.extend(self._upstream(value, graph.producer(value), pattern))
        return not self._feeders[pattern].isdisjoint(graph.results(op))

    def is_fed_by(self, start: Any, pattern: Pattern) -> bool:
        """True if `start`, or a value upstream of it that the pattern may look at, fits."""
        if not pattern.tests_op and not pattern.through:
            return type_fits(self._graph.type_of(start), pattern)
        graph = self._graph

        def step(value: Any) -> Sequence[Any] | None:
            op = graph.producer(value)
            return (
                None if self._value_fits(value, op, pattern) else self._upstream(value, op, pattern)
            )

        return reaches(start, step, self._verdicts[pattern])

    def _value_fits(self, value: Any, op: Any, pattern: Pattern) -> bool:
        graph = self._graph
        if not pattern.tests_op:
            return type_fits(graph.type_of(value), pattern)
        return (
            op is not None
            and _is_named(graph.name(op), pattern)
            and type_fits(graph.type_of(value), pattern)
            and self.op_fits(op, pattern)
        )

    def _upstream(self, value: Any, op: Any, pattern: Pattern) -> Sequence[Any]:
        aliases = self._graph.aliases(value) or ()
        if op is not None and (
            (name := self._graph.name(op)) in pattern.through or name == UNKNOWN
        ):
            return (*aliases, *self._graph.operands(op))
        return aliases


def reaches(
    start: Any, step: Callable[[Any], Sequence[Any] | None], verdicts: dict[Any, bool]
) -> bool:
    """True if a goal lies upstream. `step` gives a value's sources, or None at a goal.

    It explores all that is new, then spreads each hit back down. Every value thus gets its verdict
    once, even within loops.
    """
    consumers: dict[Any, list[Any]] = defaultdict(list)
    hits, pending = [], [start]
    while pending:
        value = pending.pop()
        if value in verdicts:
            if verdicts[value]:
                hits.append(value)
            continue
        verdicts[value] = False
        if (sources := step(value)) is None:
            hits.append(value)
        for source in sources or ():
            consumers[source].append(value)
            pending.append(source)
    while hits:
        value = hits.pop()
        verdicts[value] = True
        hits.extend(consumers.pop(value, ()))
    return verdicts[start]


def _is_named(name: str, pattern: Pattern) -> bool:
    return not pattern.ops or name in pattern.ops or name == UNKNOWN
