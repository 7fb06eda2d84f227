"""Whether a rule's bounds say that it applies: to a release, or to those that stand for it."""

from __future__ import annotations

import os
from dataclasses import replace

from safecast.table.load import SHIPPED
from safecast.table.measurements import Measurement, release_before, shipped_record
from safecast.table.model import Condition, Facts, Rule
from safecast.table.ranges import is_prerelease, parse_version


def why_unaffected(rule: Rule, facts: Facts) -> str | None:
    """None if the fault is present; else what the closest of the rule's conditions misses."""
    releases = [facts.version]
    # A nightly is named after the next release, and may have the faults of either neighbour.
    if is_prerelease(facts.version) and (last := release_before(rule.framework, facts.version)):
        releases.append(last)
    misses = _fewest_misses(rule, facts, releases)
    if misses and is_shipped(rule):  # where it was not measured, it is unknown and never absent
        record = shipped_record(rule.framework, facts.device)
        nearest = record.nearest(rule.id, facts)
        seen = (record.measurements(rule.id, replace(facts, version=each)) for each in nearest)
        # Devices share much of a compiler, so on a GPU the record switches on rules of the CPU.
        if facts.device != "cpu" and any(Measurement.CURED in marks for marks in seen):
            return None
        misses = _fewest_misses(rule, facts, releases + nearest)
    return "; ".join(misses) or None


def is_shipped(rule: Rule) -> bool:
    return os.path.dirname(rule.source) == str(SHIPPED)


def is_known_absent(rule: Rule, facts: Facts) -> bool:
    """True only if a probe was seen to be right on this release and architecture."""
    record = shipped_record(rule.framework, facts.device)
    seen = record.measurements(rule.id, facts) if is_shipped(rule) else ()
    return Measurement.ABSENT in seen and why_unaffected(rule, facts) is not None


def _fewest_misses(rule: Rule, facts: Facts, releases: list[str]) -> list[str]:
    return min((_misses(condition, facts, releases) for condition in rule.when), key=len)


def _misses(condition: Condition, facts: Facts, releases: list[str]) -> list[str]:
    misses = []
    if not any(condition.versions.holds(parse_version(release)) for release in releases):
        misses.append(f"release {facts.version} is outside {condition.versions.text}")
    places = (condition.arch, condition.os, {condition.device})
    for wanted, actual in zip(places, (facts.arch, facts.os, facts.device), strict=True):
        if wanted and actual not in wanted:
            misses.append(f"{actual} is not {' or '.join(sorted(wanted))}")
    if absent := condition.features - facts.features:
        misses.append(f"the target lacks {', '.join(sorted(absent))}")
    if present := condition.lacks & facts.features:
        misses.append(f"the target has {', '.join(sorted(present))}")
    for key, versions in condition.gpu.items():
        found = facts.gpu.get(key, ())  # one that is unknown rules nothing out
        if found and not any(versions.holds(parse_version(each)) for each in found):
            misses.append(f"{key} {' or '.join(found)} is outside {versions.text}")
    if condition.virtual not in (None, facts.virtual):
        misses.append("this is a virtual machine" if facts.virtual else "not a virtual machine")
    return misses
