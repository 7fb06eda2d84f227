"""Finds the ops of a module that rules' patterns describe, in time linear in the module."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.dtypes import TensorType
from safecast.frameworks.jax.graph import Graph
from safecast.frameworks.jax.ops import attribute, name_of, producer
from safecast.frameworks.jax.traits import trait
from safecast.table import Pattern, Range, Rule

CURED_BY = "safecast.cured_by"
"""On an op that remedies made or handled: their rules' ids. Those rules leave it alone."""

_DIALECTS = ("stablehlo", "chlo", "mhlo")
Types = tuple[TensorType, ...]


def cured_by(op: Any) -> list[str]:
    mark = attribute(op, CURED_BY)
    return [] if mark is None else ir.StringAttr(mark).value.split()


class Matcher:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        self._by_op: dict[str, list[tuple[Rule, Pattern]]] = defaultdict(list)
        for rule in self.rules:
            for pattern in rule.match:
                for op in pattern.ops:
                    self._by_op[op].append((rule, pattern))
        self._short_names = {f"{d}.{op}": op for op in self._by_op for d in _DIALECTS}
        # Programs repeat few signatures, so a long table costs little more than a short one.
        self._for_results = functools.lru_cache(maxsize=2048)(self._fitting_results)
        self._for_signature = functools.lru_cache(maxsize=2048)(self._fitting_signature)

    def find(self, module: Any) -> list[tuple[Any, Rule]]:
        """Each (op, rule) once, in the order of the ops and then of the rules."""
        if not self.rules:
            return []
        graph = Graph(module)
        search = _Search(graph)
        matches: dict[tuple[Any, Rule], None] = {}
        for op in graph.ops:
            if (name := self._short_names.get(op.name)) is None:
                continue
            results = tuple(map(graph.type_of, op.results))
            if not self._for_results(name, results):
                continue
            operands = tuple(map(graph.type_of, op.operands))
            for rule, pattern in self._for_signature(name, results, operands):
                if search.op_fits(op, pattern) and rule.id not in cured_by(op):
                    matches[op, rule] = None
        return list(matches)

    def _fitting_results(self, name: str, results: Types) -> list[tuple[Rule, Pattern]]:
        entries = self._by_op[name]
        return [(r, p) for r, p in entries if any(_type_fits(result, p) for result in results)]

    def _fitting_signature(
        self, name: str, results: Types, operands: Types
    ) -> list[tuple[Rule, Pattern]]:
        return [
            (rule, pattern)
            for rule, pattern in self._for_results(name, results)
            if all(
                inner.through or _type_fits(operand, inner)
                for operand, inner in zip(operands, pattern.operands, strict=False)
            )
        ]


def _type_fits(tensor: TensorType, pattern: Pattern) -> bool:
    return (
        (not pattern.dtypes or tensor.dtype in pattern.dtypes)
        and (pattern.size is None or tensor.size in pattern.size)
        and (pattern.rank is None or len(tensor.shape) in pattern.rank)
    )


def _passes(item: float | str, test: Range | frozenset[str]) -> bool:
    if isinstance(test, Range):
        return not isinstance(item, str) and item in test
    return item in test


class _Search:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._verdicts: dict[Pattern, dict[Any, bool]] = defaultdict(dict)
        self._feeders: dict[Pattern, set[Any]] = {}

    def op_fits(self, op: Any, pattern: Pattern) -> bool:
        """Tests all but the op's name and result type."""
        for name, test in pattern.attrs:
            if not any(_passes(item, test) for item in trait(self._graph, op, name)):
                return False
        operands = op.operands
        if len(operands) < len(pattern.operands):
            return False
        if not all(map(self._is_fed_by, operands, pattern.operands)):
            return False
        inner = pattern.any_operand
        if inner and not any(self._is_fed_by(operand, inner) for operand in operands):
            return False
        return pattern.feeds is None or not self._feeding(pattern.feeds).isdisjoint(op.results)

    def _feeding(self, pattern: Pattern) -> set[Any]:
        """All values that reach an op that fits, directly or by the ops it may look through."""
        if pattern not in self._feeders:
            graph = self._graph
            found = self._feeders[pattern] = set()
            pending = [
                operand
                for op in graph.ops
                if (not pattern.ops or name_of(op) in pattern.ops)
                and any(_type_fits(graph.type_of(result), pattern) for result in op.results)
                and self.op_fits(op, pattern)
                for operand in op.operands
            ]
            while pending:
                if (value := pending.pop()) not in found:
                    found.add(value)
                    op = producer(value)
                    passes = op is not None and name_of(op) in pattern.through
                    pending.extend(graph.aliases(value) or (op.operands if passes else ()))
        return self._feeders[pattern]

    def _is_fed_by(self, start: Any, pattern: Pattern) -> bool:
        """True if `start`, or a value upstream of it that the pattern may look at, fits."""
        tests_op = any(
            (pattern.ops, pattern.attrs, pattern.operands, pattern.any_operand, pattern.feeds)
        )
        if not tests_op and not pattern.through:
            return _type_fits(self._graph.type_of(start), pattern)
        # Explore all that is new upstream, then spread each hit back down. Every value thus gets
        # its verdict once, even within loops.
        verdicts = self._verdicts[pattern]
        consumers: dict[Any, list[Any]] = defaultdict(list)
        hits, pending = [], [start]
        while pending:
            value = pending.pop()
            if value in verdicts:
                if verdicts[value]:
                    hits.append(value)
                continue
            verdicts[value] = False
            fits, upstream = self._inspect(value, pattern, tests_op)
            if fits:
                hits.append(value)
                continue
            for source in upstream:
                consumers[source].append(value)
            pending.extend(upstream)
        while hits:
            value = hits.pop()
            verdicts[value] = True
            hits.extend(consumers.pop(value, ()))
        return verdicts[start]

    def _inspect(self, value: Any, pattern: Pattern, tests_op: bool) -> tuple[bool, list[Any]]:
        fits = _type_fits(self._graph.type_of(value), pattern)
        aliases = self._graph.aliases(value)
        op = producer(value)
        if aliases is not None or op is None:
            return fits and not tests_op, aliases or []
        name = name_of(op)
        fits = fits and (not pattern.ops or name in pattern.ops) and self.op_fits(op, pattern)
        return fits, list(op.operands) if name in pattern.through else []
