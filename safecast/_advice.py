"""Compares releases by their known faults."""

from __future__ import annotations

from collections.abc import Sequence

from safecast.frameworks import all_frameworks
from safecast.host import Host
from safecast.table import Rule, Table, parse_version, why_unaffected


def is_measured(table: Table, framework: str, version: str) -> bool:
    return parse_version(version) in map(parse_version, table.measured.get(framework, ()))


def faults_of(table: Table, framework: str, host: Host, version: str) -> list[Rule]:
    facts = all_frameworks()[framework].describe(host, version)
    rules = (rule for rule in table.rules.values() if rule.framework == framework)
    return [rule for rule in rules if why_unaffected(rule, facts) is None]


def nearest_without(
    table: Table, faults: Sequence[Rule], host: Host, version: str
) -> tuple[str | None, str | None]:
    """The closest measured releases, older and newer, that have none of `faults`."""
    if not faults:
        return None, None
    framework = all_frameworks()[faults[0].framework]
    clean = [
        release
        for release in table.measured.get(framework.name, ())
        if all(why_unaffected(rule, framework.describe(host, release)) for rule in faults)
    ]
    older = [release for release in clean if parse_version(release) < parse_version(version)]
    newer = [release for release in clean if parse_version(release) > parse_version(version)]
    return older[-1] if older else None, newer[0] if newer else None
