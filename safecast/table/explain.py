"""Says how near a rule came to matching a graph, and what stood in the way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from safecast.table.graph import GraphView
from safecast.table.match import Search, passes, patterns_of
from safecast.table.model import Pattern, Rule
from safecast.table.ranges import Range

Test = tuple[bool, str]
"""Whether it held, and if not, why."""


@dataclass(frozen=True)
class Approach:
    op: str
    line: str | None
    pattern: int
    """Counting from 1."""
    misses: list[str]
    """Empty for a match."""
    held: int
    """How many of the pattern's tests."""

    @property
    def distance(self) -> tuple[bool, int, int]:
        return bool(self.misses), -self.held, len(self.misses)


def nearest(rule: Rule, graph: GraphView) -> Approach | None:
    """None if the graph has no op that one of the patterns names."""
    explainer, best = _Explainer(graph), None
    for number, pattern in enumerate(patterns_of(rule), start=1):
        for op in (op for op in graph.ops if graph.name(op) in pattern.ops):
            for result in graph.results(op):
                tests = list(explainer.tests(result, op, pattern, "it"))
                misses = [why for held, why in tests if not held]
                found = Approach(graph.name(op), None, number, misses, len(tests) - len(misses))
                if best is None or found.distance < best[0].distance:
                    best = found, op
    return best and Approach(**{**vars(best[0]), "line": graph.line(best[1])})


class _Explainer:
    def __init__(self, graph: GraphView) -> None:
        self._graph, self._search = graph, Search(graph)

    def tests(self, value: Any, op: Any, pattern: Pattern, who: str) -> Iterator[Test]:
        """All but that of the op's name."""
        graph, tensor = self._graph, self._graph.type_of(value)
        if pattern.dtypes:
            why = f"{who} is {tensor.dtype}, not {_spelled(pattern.dtypes)}"
            yield tensor.dtype in pattern.dtypes, why
        sizes = (("size", tensor.size, pattern.size), ("rank", len(tensor.shape), pattern.rank))
        for key, number, wanted in sizes:
            if wanted:
                yield number < 0 or number in wanted, f"{who} has {key} {number}, not {wanted.text}"
        if op is None:
            return
        for name, test in pattern.attrs:
            found = graph.attribute(op, name)
            has = f"{name} {', '.join(map(str, found))}" if found else f"no {name}"
            yield passes(found, test), f"{who} has {has}, where {_spelled(test)} is wanted"
        operands, whose = graph.operands(op), "" if who == "it" else f" of {who}"
        for position, inner in enumerate(pattern.operands):
            if position < len(operands):
                yield from self._of_operand(operands[position], inner, f"operand {position}{whose}")
            else:
                yield False, f"{who} has no operand {position}"
        if (any_operand := pattern.any_operand) is not None:
            is_fed = any(self._search.is_fed_by(operand, any_operand) for operand in operands)
            yield is_fed, f"no operand{whose} comes from {_builder(any_operand)}"
        if pattern.feeds:
            why = f"{who} does not feed {_builder(pattern.feeds)}"
            yield self._search.feeds(op, pattern.feeds), why

    def _of_operand(self, value: Any, pattern: Pattern, who: str) -> Iterator[Test]:
        if self._search.is_fed_by(value, pattern):
            yield True, ""
            return
        graph, seen = self._graph, {value}
        # Follow the one road that the pattern may take, to the op that ends it.
        while (op := graph.producer(value)) is None or graph.name(op) not in pattern.ops:
            is_passed = op is not None and graph.name(op) in pattern.through
            sources = graph.aliases(value) or (graph.operands(op) if is_passed else ())
            if not pattern.ops or not sources or sources[0] in seen:
                break
            seen.add(value := sources[0])
        source = "an input" if op is None else graph.name(op)
        if (pattern.ops and source not in pattern.ops) or (op is None and pattern.tests_op):
            yield False, f"{who} comes from {source}, not from {_builder(pattern)}"
        else:
            yield from self.tests(value, op, pattern, who)


def _spelled(test: Range | frozenset[str]) -> str:
    if isinstance(test, Range):
        return test.text
    return " or ".join(sorted(test)[:6]) + " or the like" * (len(test) > 6)


def _builder(pattern: Pattern) -> str:
    parts = [_spelled(pattern.ops) or "a value"]
    parts += [f"of {_spelled(pattern.dtypes)}"] * bool(pattern.dtypes)
    parts += [f"of size {pattern.size.text}"] if pattern.size else []
    parts += [f"with {name} {_spelled(test)}" for name, test in pattern.attrs]
    is_deeper = pattern.operands or pattern.any_operand or pattern.feeds
    return " ".join(parts) + " in the setting that the pattern describes" * bool(is_deeper)
