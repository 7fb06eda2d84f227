"""For `safecast rules explain`: notes, in the user's process, how near a rule comes to a match."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from safecast.guard.user_line import best_line
from safecast.table import Rule
from safecast.table.explain import nearest
from safecast.table.graph import GraphView
from safecast.table.match import Matcher


class ExplainingMatcher(Matcher):
    """`request` is the rule's id and, after a space, the file to add a line to for each graph."""

    def __init__(self, rules: Iterable[Rule], request: str) -> None:
        super().__init__(rules)
        identifier, _, self._path = request.partition(" ")
        self._explained = [rule for rule in self.rules if rule.id == identifier]

    def find(self, graph: GraphView) -> list[tuple[Any, Rule]]:
        for rule in self._explained:
            approach = nearest(rule, graph)
            note = approach and {**asdict(approach), "line": best_line(approach.line)}
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(json.dumps(note) + "\n")
        return super().find(graph)
