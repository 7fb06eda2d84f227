"""Compares releases by their known faults."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from safecast.table.measurements import shipped_record
from safecast.table.model import Facts, Rule
from safecast.table.ranges import parse_version
from safecast.table.select import is_known_absent


def nearest_without(
    faults: Sequence[Rule], version: str, facts_of: Callable[[str], Facts]
) -> tuple[str | None, str | None]:
    """The closest releases, older and newer, on which each of `faults` was seen to be absent."""
    if not faults:
        return None, None
    clean = [
        release
        for release in shipped_record(faults[0].framework, facts_of(version).device).releases
        if all(is_known_absent(rule, facts_of(release)) for rule in faults)
    ]
    older = [release for release in clean if parse_version(release) < parse_version(version)]
    newer = [release for release in clean if parse_version(release) > parse_version(version)]
    return older[-1] if older else None, newer[0] if newer else None
