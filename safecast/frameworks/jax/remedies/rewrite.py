"""Applies remedies to a copy of a module until no rule has anything left to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks import all_frameworks
from safecast.frameworks.jax.ir.builder import Site
from safecast.frameworks.jax.ir.graph import Graph, uncured_matches
from safecast.frameworks.jax.ir.ops import attributes_of
from safecast.frameworks.jax.vocabulary import VOCABULARY
from safecast.table import Rule
from safecast.table.match import Matcher

# Each op remembers the rules behind it, so rounds end by themselves; this only bounds a bug.
_MAX_ROUNDS = 32
REWRITES = frozenset(name for name, spec in VOCABULARY.remedies.items() if spec.scope == "op")


def rewrite(module: Any, matcher: Matcher, matched: Iterable[Rule]) -> tuple[Any, list[Rule]]:
    """The cured module and each rule that matched on the way. `module` is left as it is."""
    rules = dict.fromkeys(matched)
    if not any(rule.remedy.name in REWRITES for rule in rules):
        return module, list(rules)
    with module.context, ir.Location.unknown():
        cured = _clone(module)
        for _ in range(_MAX_ROUNDS):
            if not _run_round(cured, matcher, rules):
                cured.operation.verify()
                return cured, list(rules)
    raise RuntimeError(f"the rules {', '.join(rule.id for rule in rules)} never settle")


def _run_round(module: Any, matcher: Matcher, rules: dict[Rule, None]) -> bool:
    """One remedy per op. What it leaves is matched afresh, so that no cure brings in a fault."""
    sites: dict[Any, Site] = {}
    for op, rule in uncured_matches(Graph(module), matcher):
        rules[rule] = None
        if rule.remedy.name in REWRITES and op not in sites:
            site = sites[op] = Site(op, rule.id)
            all_frameworks()["jax"].remedy(rule.remedy.name)(site, **rule.remedy.arguments)
    for site in reversed(sites.values()):  # inner ops first
        site.finish()
    return bool(sites)


def _clone(module: Any) -> Any:
    # Operation.clone gives an op, and JAX's compiler takes only a Module.
    copy = ir.Module.create(module.operation.location)
    for name, value in attributes_of(module.operation).items():
        copy.operation.attributes[name] = value
    for op in module.body.operations:
        op.operation.clone(ir.InsertionPoint(copy.body))
    return copy
