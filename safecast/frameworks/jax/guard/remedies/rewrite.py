"""Applies remedies to a copy of a module until no rule has anything left to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jaxlib.version
from jaxlib.mlir import ir

from safecast.frameworks.jax.guard.remedies.reductions import (
    cone,
    inline_reducers,
    is_worth_fusing,
    keep_fused,
)
from safecast.frameworks.jax.ir.builder import Site, finish
from safecast.frameworks.jax.ir.graph import Graph, uncured_matches
from safecast.frameworks.jax.ir.ops import all_ops, clone, cured_by
from safecast.frameworks.jax.vocabulary import VOCABULARY
from safecast.table import Rule, parse_version
from safecast.table.match import Matcher

# Each op remembers the rules behind it, so rounds end by themselves; this only bounds a bug.
_MAX_ROUNDS = 32
_YNNPACK_REDUCES_SINCE = parse_version("0.10.2")
_LEAVING_YNNPACK = ("disguise-operands", "isolate", "keep-nan", "keep-nan-by-order", "widen")
_READING_REDUCERS = ("disguise-reducer", "keep-nan", "keep-zero-sign")
_CUTTING = ("and", "clamp", "select")
_LEAST_ELEMENTS = 2**16  # of an operand whose place in memory matters
REWRITES = frozenset(name for name, spec in VOCABULARY.remedies.items() if spec.scope == "op")
Matches = list[tuple[Any, Rule]]


def rewrite(module: ir.Module, matcher: Matcher, matches: Matches) -> tuple[Any, list[Rule]]:
    """The cured module and each rule that matched on the way. `module` is left as it is."""
    rules = dict.fromkeys(rule for _, rule in matches)
    if not any(rule.remedy.name in REWRITES for rule in rules):
        return module, list(rules)
    with module.context, ir.Location.unknown():
        cured = clone(module)
        graph = Graph(cured)
        twins = dict(zip(all_ops(module), graph.ops, strict=True))
        matches = [(twins[op], rule) for op, rule in matches]
        for _ in range(_MAX_ROUNDS):
            if not _run_round(graph, matches, rules):
                _keep_reductions_fused(graph, rules)
                cured.operation.verify()
                return cured, list(rules)
            graph = Graph(cured)
            matches = uncured_matches(graph, matcher)
    raise RuntimeError(f"the rules {', '.join(rule.id for rule in rules)} never settle")


def _run_round(graph: Graph, matches: Matches, rules: dict[Rule, None]) -> bool:
    """One remedy per op. What it leaves is matched afresh, so that no cure brings in a fault."""
    chosen: dict[Any, Rule] = {}  # before any remedy, since an op's hash changes with it
    for op, rule in matches:
        rules[rule] = None
        if rule.remedy.name in REWRITES:
            chosen.setdefault(op, rule)
    if not chosen:
        return False
    sites = [Site(graph, op, rule.id) for op, rule in chosen.items()]
    reducing = [site for site in sites if chosen[site.op].remedy.name in _READING_REDUCERS]
    if calls := inline_reducers(reducing):  # a round of its own, since it erases ops
        finish(graph, calls)
        return True
    for site, rule in zip(sites, chosen.values(), strict=True):
        VOCABULARY.remedy(__package__, rule.remedy.name)(site, **rule.remedy.arguments)
    finish(graph, sites)
    return True


def _keep_reductions_fused(graph: Graph, rules: Iterable[Rule]) -> None:
    """An op that a remedy keeps from YNNPACK would cut its fusion, and be written to memory."""
    if parse_version(jaxlib.version.__version__) < _YNNPACK_REDUCES_SINCE:
        return
    ids = {rule.id for rule in rules if rule.remedy.name in _LEAVING_YNNPACK}
    sites = []
    for op in graph.ops if ids else ():
        if not is_worth_fusing(graph, op) or graph.type_of(op.operands[0]).size < _LEAST_ELEMENTS:
            continue
        cuts = (each for each in cone(graph, op.operands[0])[0] if graph.name(each) in _CUTTING)
        if marks := [mark for each in cuts for mark in cured_by(each) if mark in ids]:
            sites.append(Site(graph, op, marks[0]))
    for site in sites:
        keep_fused(site)
    finish(graph, sites)
