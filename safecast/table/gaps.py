"""Faults that are known, and that no shipped rule cures."""

from __future__ import annotations

import json

from safecast.table.load import SHIPPED
from safecast.table.ranges import Range, parse_version


def all_gaps() -> dict[str, list[dict[str, str]]]:
    """By framework. Each has a `symptom`, the `versions` that it was seen on, and a `reason`."""
    return dict(json.loads((SHIPPED / "without_a_rule.json").read_bytes()))


def gaps_of(framework: str, version: str) -> list[dict[str, str]]:
    point, known = parse_version(version), all_gaps().get(framework, [])
    return [gap for gap in known if Range.of_versions(gap["versions"]).holds(point)]
