"""A logbook in figures: the JSON report, which the page and the terminal show too."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from safecast.hunt.logbook import Logbook
from safecast.hunt.model import (
    CAUGHT,
    CURED,
    DISPUTED,
    FINDINGS,
    OFF,
    RIGHT,
    UNJUDGED,
    Encounter,
)

VERDICTS = (RIGHT, CURED, OFF, *FINDINGS, UNJUDGED)


def summarize(logbook: Logbook) -> dict[str, Any]:
    encounters = sorted(logbook.encounters.values(), key=lambda each: each.seconds)
    verdicts, reasons = Counter[str](), Counter[str]()
    cured, groups = defaultdict[str, list[Encounter]](list), defaultdict[str, list[Encounter]](list)
    for each in encounters:
        verdict, reason = each.verdict, each.detail
        if verdict == CAUGHT:
            catch = logbook.catches.get(each.key)
            if catch and catch.verdict != DISPUTED:
                verdict = catch.verdict
                groups[each.key].append(each)
            else:
                verdict, reason = UNJUDGED, catch.detail if catch else "its diagnosis was cut short"
        elif verdict == CURED and len(each.rules) == 1:
            cured[each.rules[0]].append(each)
        verdicts[verdict] += 1
        reasons[reason] += verdict == UNJUDGED
    caught = [{**asdict(logbook.catches[key]), **_tally(own)} for key, own in groups.items()]
    return {
        **logbook.header,
        "seconds": logbook.seconds,
        "programs": len(encounters),
        "guarded_runs": sum(each.is_guarded for each in encounters),
        "verdicts": {verdict: verdicts[verdict] for verdict in VERDICTS},
        "findings": [group for group in caught if group["verdict"] in FINDINGS],
        "rules_off": [group for group in caught if group["verdict"] == OFF],
        "cured": [{"rule": rule, **_tally(own)} for rule, own in cured.items()],
        "not_judged": dict((+reasons).most_common()),
    }


def _tally(encounters: list[Encounter]) -> dict[str, Any]:
    return {"programs": len(encounters), "first_seen": encounters[0].seconds}
