"""Whether a rule applies, as a pure function of facts."""

from __future__ import annotations

from safecast.table.model import Condition, Facts, Rule
from safecast.table.ranges import parse_version


def why_unaffected(rule: Rule, facts: Facts) -> str | None:
    """None if the fault is present; else what the closest of the rule's conditions misses."""
    misses = min((_misses(condition, facts) for condition in rule.when), key=len)
    return "; ".join(misses) or None


def _misses(condition: Condition, facts: Facts) -> list[str]:
    misses = []
    if not condition.versions.holds(parse_version(facts.version)):
        misses.append(f"release {facts.version} is outside {condition.versions.text}")
    for wanted, actual in ((condition.arch, facts.arch), (condition.os, facts.os)):
        if wanted and actual not in wanted:
            misses.append(f"{actual} is not {' or '.join(sorted(wanted))}")
    if absent := condition.features - facts.features:
        misses.append(f"the target lacks {', '.join(sorted(absent))}")
    if present := condition.lacks & facts.features:
        misses.append(f"the target has {', '.join(sorted(present))}")
    if condition.virtual not in (None, facts.virtual):
        misses.append("this is a virtual machine" if facts.virtual else "not a virtual machine")
    return misses
