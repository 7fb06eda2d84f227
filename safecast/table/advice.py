"""Compares releases by their known faults."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from safecast.table.measurements import shipped_record
from safecast.table.model import Facts, Rule
from safecast.table.ranges import parse_version
from safecast.table.select import why_unaffected


def nearest_without(
    faults: Sequence[Rule], version: str, facts_of: Callable[[str], Facts]
) -> tuple[str | None, str | None]:
    """The closest measured releases, older and newer, that have none of `faults`."""
    if not faults:
        return None, None
    clean = [
        release
        for release in shipped_record(faults[0].framework).releases
        if all(why_unaffected(rule, facts_of(release)) for rule in faults)
    ]
    older = [release for release in clean if parse_version(release) < parse_version(version)]
    newer = [release for release in clean if parse_version(release) > parse_version(version)]
    return older[-1] if older else None, newer[0] if newer else None
