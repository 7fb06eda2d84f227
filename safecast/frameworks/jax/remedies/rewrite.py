"""Applies remedies to a copy of a module until no rule has anything left to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jaxlib.version
from jaxlib.mlir import ir

from safecast.frameworks import all_frameworks
from safecast.frameworks.jax.ir.builder import Site
from safecast.frameworks.jax.ir.graph import Graph, uncured_matches
from safecast.frameworks.jax.ir.ops import clone, cured_by
from safecast.frameworks.jax.remedies.reductions import (
    cone,
    is_worth_fusing,
    keep_fused,
)
from safecast.frameworks.jax.vocabulary import VOCABULARY
from safecast.table import Rule, parse_version
from safecast.table.match import Matcher

# Each op remembers the rules behind it, so rounds end by themselves; this only bounds a bug.
_MAX_ROUNDS = 32
_YNNPACK_REDUCES_SINCE = parse_version("0.10.2")
_LEAVING_YNNPACK = ("disguise-operands", "isolate", "keep-nan", "keep-nan-by-order", "widen")
_CUTTING = ("and", "clamp", "select")
_LEAST_ELEMENTS = 2**16  # of an operand whose place in memory matters
REWRITES = frozenset(name for name, spec in VOCABULARY.remedies.items() if spec.scope == "op")


def rewrite(module: Any, matcher: Matcher, matched: Iterable[Rule]) -> tuple[Any, list[Rule]]:
    """The cured module and each rule that matched on the way. `module` is left as it is."""
    rules = dict.fromkeys(matched)
    if not any(rule.remedy.name in REWRITES for rule in rules):
        return module, list(rules)
    with module.context, ir.Location.unknown():
        cured = clone(module)
        for _ in range(_MAX_ROUNDS):
            if not _run_round(cured, matcher, rules):
                _keep_reductions_fused(cured, rules)
                cured.operation.verify()
                return cured, list(rules)
    raise RuntimeError(f"the rules {', '.join(rule.id for rule in rules)} never settle")


def _run_round(module: Any, matcher: Matcher, rules: dict[Rule, None]) -> bool:
    """One remedy per op. What it leaves is matched afresh, so that no cure brings in a fault."""
    sites: dict[Any, Site] = {}
    graph = Graph(module)
    for op, rule in uncured_matches(graph, matcher):
        rules[rule] = None
        if rule.remedy.name in REWRITES and op not in sites:
            site = sites[op] = Site(graph, op, rule.id)
            all_frameworks()["jax"].remedy(rule.remedy.name)(site, **rule.remedy.arguments)
    for site in reversed(sites.values()):  # inner ops first
        site.finish()
    return bool(sites)


def _keep_reductions_fused(module: Any, rules: Iterable[Rule]) -> None:
    """An op that a remedy keeps from YNNPACK would cut its fusion, and be written to memory."""
    if parse_version(jaxlib.version.__version__) < _YNNPACK_REDUCES_SINCE:
        return
    ids = {rule.id for rule in rules if rule.remedy.name in _LEAVING_YNNPACK}
    graph, sites = Graph(module), []
    for op in graph.ops if ids else ():
        if not is_worth_fusing(graph, op) or graph.type_of(op.operands[0]).size < _LEAST_ELEMENTS:
            continue
        cuts = (each for each in cone(graph, op.operands[0])[0] if graph.name(each) in _CUTTING)
        if marks := [mark for each in cuts for mark in cured_by(each) if mark in ids]:
            sites.append(Site(graph, op, marks[0]))
    for site in sites:
        keep_fused(site)
    for site in sites:
        site.finish()
